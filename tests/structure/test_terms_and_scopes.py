"""Terms add up to the density, and scopes hold every dependence that changing a coordinate shows."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from graph_cases import EXPRESSIONS, Identity, density_of, with_expression
from pytensor.scan.utils import until

from pymc_z.graph.compiler.lowering import interpret, performer
from pymc_z.graph.compiler.stepping import evaluator
from pymc_z.graph.space import Space
from pymc_z.structure.labels import summed
from pymc_z.structure.reduction import is_small
from pymc_z.structure.scopes import scopes_of
from pymc_z.structure.terms import terms_of

QUICK = "parted indices", "increment at labels", "dot", "sparse row", "user's Op", "empty", "scaled sums"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in EXPRESSIONS]
)
def test_terms_scopes_and_sums(name):
    model, rng = with_expression(name), np.random.default_rng(0)
    density = density_of(model)
    terms = terms_of(density)
    scopes = scopes_of(density, terms, density.parts).toarray()
    function = evaluator([part.input for part in density.parts], [term.graph for term in terms], performer)
    inputs, log_p = Space(model, integrable=True, as_written=True).by_variable()

    def elements(x):
        values = function(np.split(x, 2))
        assert [np.shape(value) for value in values] == [term.shape for term in terms]
        return np.concatenate([np.ravel(value) for value in values])

    for x in rng.normal(0, 1.5, (4, 12)):
        before = elements(x)
        (whole,) = interpret([log_p], dict(zip(inputs, np.split(x, 2), strict=True)))
        assert before.sum() == pytest.approx(whole, rel=1e-6 if name == "single precision" else 1e-11)
        for coordinate, level in np.ndindex(12, 2):
            moved = np.where(np.arange(12) == coordinate, (-2, 2)[level], x)
            assert scopes[elements(moved) != before, coordinate].all()
    found = summed(density)
    assert found or name in NOT_SUMMED
    for x in rng.normal(size=(4 if found else 0, 12)):
        assert found.gap_at(x, rng) < (1e-6 if name == "single precision" else 1e-11)


NOT_SUMMED = "index by a real", "sort", "sparse", "sparse row", "varying sparse", "scan", "user's Op"


@pytest.mark.parametrize(
    ("name", "widest"), [("slices", 3), ("masking product", 3), ("sparse", 4), ("one hot", 4)]
)
def test_scopes_are_narrow(name, widest):
    density = density_of(with_expression(name))
    assert scopes_of(density, terms_of(density), density.parts).sum(axis=1).max() == widest


def test_too_wide_a_scope_is_not_listed():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=40).sum(), observed=1.0)
    density = density_of(model)
    assert scopes_of(density, terms_of(density), density.parts) is None
    assert scopes_of(density, [], density.parts).shape == (0, 40)


def until_large(x, _):
    return pytensor.scan(lambda old: (old + 1, until(old > 2)), outputs_info=[x[0]], n_steps=9)[0]


@pytest.mark.parametrize(
    "sized",
    [
        lambda x, k: x[x > 0],
        lambda x, k: x[:k],
        lambda x, k: x[0] * pt.arange(k),
        lambda x, k: x[0] * pt.eye(k),
        lambda x, k: pytensor.scan(pt.sin, outputs_info=[x[0]], n_steps=k)[0],
        until_large,
        lambda x, k: Identity(lambda values: values[values > 0])(x),
    ],
)
def test_a_shape_that_varies_is_not_frozen(sized):
    with pm.Model() as model:
        values = sized(pm.Normal("x", shape=4), pm.DiscreteUniform("k", 1, 3))
        pm.Potential("mean", values.sum() / (1 + values.size))
    assert density_of(model) is None


def test_a_check_that_fails_at_the_start_leaves_the_model_unread():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("fit", pm.logp(pm.Normal.dist(0, pytensor.raise_op.Assert()(x, x > 0.5)), 1.0))
    assert density_of(model) is None
    assert not is_small(Space(model, integrable=True, as_written=True))
