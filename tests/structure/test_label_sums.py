"""Sums over labels, their gradients and their draws, against enumeration of PyMC's own density."""

import itertools
import math

import graph_cases as cases
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from graph_cases import density_of, model_of
from scipy import special, stats

from pymc_z.graph.compiler.lowering import performer
from pymc_z.graph.compiler.stepping import evaluator
from pymc_z.graph.flat_graphs import derivative, never_raising
from pymc_z.graph.layout import flatten
from pymc_z.graph.space import Space
from pymc_z.structure.density import places_of
from pymc_z.structure.elimination import Factor, plan
from pymc_z.structure.labels import summed

QUICK = cases.chain, cases.unequal, cases.invalid_scales
VALUES = {"energy": [[-1, 1]] * 6, "unequal": [[0, 1], range(4), [0], [-2, -1, 0], [1, 2], [5, 6]]}


def enumerated(build, model, found, x):
    """The log density of every combination of the labels, in the order of ``found.parts``."""
    counts = np.concatenate([part.levels for part in found.parts]).astype(int)
    point = {part.name: x[part.places] for part in found.density.parts}
    example = Space(model, integrable=True, as_written=True).slots
    inputs = [model.rvs_to_values[slot.variable] for slot in example]
    function, log_p = evaluator(inputs, [never_raising(model.logp())], performer), []
    for labels in itertools.product(*VALUES.get(build.__name__, map(range, counts))):
        pieces = np.split(np.array(labels), np.cumsum([part.size for part in found.parts])[:-1])
        point |= {part.name: piece for part, piece in zip(found.parts, pieces, strict=True)}
        values = [np.reshape(point.get(slot.name, []), slot.shape) for slot in example]
        with np.errstate(all="ignore"):
            log_p += function([value.astype(v.dtype) for value, v in zip(values, inputs, strict=True)])
    return np.reshape(log_p, counts)


@pytest.mark.parametrize(
    "build", [pytest.param(b, marks=() if b in QUICK else pytest.mark.slow) for b in cases.LABELLED]
)
def test_sum_gradient_and_draws(build):
    model, rng = model_of(build), np.random.default_rng(0)
    found = summed(whole := density_of(model))
    density, rest = found.density, places_of(found.density.parts)
    assert all(part.is_real for part in density.parts)
    slopes = flatten([derivative(density.log_p, part.input) for part in density.parts])
    function = density.compiled(density.log_p, slopes, density.parts, rest.size)
    point = rng.normal(size=whole.probe.size)
    for x in (point, -point, np.full(point.size, -1.0)):
        log_p = enumerated(build, model, found, x)
        (value,), (gradient,) = function(x[None, rest])
        assert value == pytest.approx(special.logsumexp(log_p), abs=1e-6)  # PyMC's constants may be single
        assert found.gap_at(x, rng) < 1e-10
        up, down = (function(x[rest] + step * np.eye(rest.size))[0] for step in (1e-5, -1e-5))
        np.testing.assert_allclose(gradient, (up - down) / 2e-5, rtol=1e-5, atol=1e-6)

    found.draw_into(draws := np.tile(x, (20_000, 1)), rng)
    levels = (log_p.shape * special.expit(draws[:, places_of(found.parts)])).astype(int)
    seen = np.bincount(np.ravel_multi_index(levels.T, log_p.shape), minlength=log_p.size)
    chances = special.softmax(log_p).ravel()
    tails = stats.binom.cdf(seen, len(draws), chances), stats.binom.sf(seen - 1, len(draws), chances)
    assert np.min(tails) > 1e-4 / log_p.size


def test_many_labels_that_a_rare_state_couples_are_not_summed():
    assert summed(density_of(model_of(cases.rarely_coupled, 30))) is None


def test_an_index_that_is_too_large_at_some_setting_is_left_to_the_general_route():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5, 0.0], shape=4)
        pm.Normal("y", pm.Normal("mean", shape=2)[z], observed=np.zeros(4))
    assert summed(density_of(model)) is None


def test_a_term_that_occurs_twice_counts_twice():
    with pm.Model() as model:
        wave = pt.sin(pm.Normal("x"))
        pm.Bernoulli("z", 0.3)
        pm.Potential("twice", pt.stack([wave, wave]))
    value = summed(density_of(model)).density.at(np.array([1.0, 0.0]))
    assert value == pytest.approx(stats.norm.logpdf(1) + 2 * math.sin(1))


@pytest.mark.parametrize(
    ("scope", "levels"),
    [
        (lambda k: (k,), 3),
        (lambda k: (k, k + 1), 8),
        (lambda k: (k, k + 1, k + 2), 2),
        (lambda k: (0, k + 1), 2),
        (lambda k: (k // 2, k + 1), 3),
    ],
)
def test_stages_are_few_and_tables_grow_linearly(scope, levels):
    factors = [Factor(scope(k), 0, k, (0,) * len(scope(k))) for k in range(3000)]
    stages = plan(factors, np.full(3002, levels), 3002 * levels ** (2 * len(scope(0))))
    assert len(stages) < 6 * math.log2(3000)
    assert sorted(np.concatenate([stage.scopes[:, 0] for stage in stages])) == list(range(3002))


def test_a_large_lattice_has_no_plan():
    grid = np.arange(900).reshape(30, 30)
    pairs = [
        *zip(grid[1:].flat, grid[:-1].flat, strict=True),
        *zip(grid.T[1:].flat, grid.T[:-1].flat, strict=True),
    ]
    assert plan([Factor(pair, 0, 0, (0, 0)) for pair in pairs], np.full(900, 2), 2**22) is None


@pytest.mark.slow
def test_a_long_chain_of_scalar_variables():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3)
        for step in range(35):
            z = pm.Bernoulli(f"z{step}", 0.1 + 0.8 * z)
        pm.Bernoulli("y", z, observed=0)
    density = summed(density_of(model)).density
    assert density.at(density.probe) == pytest.approx(math.log(0.5 + 0.2 * 0.8**35))
