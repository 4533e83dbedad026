"""Fits of discrete energies, against losses and estimates worked out by NumPy and SciPy."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET, ising_to_fit, small, states
from fits import assert_within, fit
from lattices import kaufman, torus
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, logsumexp, softmax
from sklearn.datasets import load_digits
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.graph.compiler.lowering import interpret

METHODS = ["pseudolikelihood", "ratio_matching", "mle", "cd", "pcd"]
slow = pytest.mark.slow


def features(s):
    i, j = np.triu_indices(s.shape[-1], 1)
    return np.concatenate([s, s[..., i] * s[..., j]], axis=-1)


def direct_loss(method, heights, data, values, blocks=None):
    """From the table of all states' log densities, by the definition of each loss."""
    every, total = states(data.shape[1], values), 0.0
    for block in [range(data.shape[1])] if method == "mle" else blocks or np.arange(data.shape[1])[:, None]:
        rest = np.setdiff1d(np.arange(data.shape[1]), block)
        reachable = (data[:, None, rest] == every[:, rest]).all(axis=2)
        own = (data[:, None] == every).all(axis=2)
        log_p = log_softmax(np.where(reachable, heights, -np.inf), axis=1)
        total += np.sum((np.exp(log_p) - own) ** 2) if method == "ratio_matching" else -log_p[own].sum()
    return total / len(data)


@cache
def direct_estimate(method, support, blocks=None):
    data, values = small(support, size=4).draws(300), (-1, 1) if support == "spin" else (0, 1)
    table = features(states(4, values))
    return minimize(
        lambda t: direct_loss(method, table @ t, data, values, blocks), np.zeros(10), jac="3-point", tol=1e-9
    ).x


@cache
def four_units(support, general):
    return ising_to_fit(small(support, size=4).draws(300), general, support)


def flat(result, part="params"):
    return np.concatenate([np.ravel(value) for value in getattr(result, part).values()])


@pytest.mark.parametrize(("support", "general"), [("spin", False), ("binary", False), ("spin", True)])
def test_each_method_finds_the_minimum_of_its_loss(support, general):
    model = four_units(support, general)
    for method in METHODS[:3]:
        np.testing.assert_allclose(flat(fit(method, model)), direct_estimate(method, support), atol=1e-5)
    blocks = (0, 1, 2), (1, 3)
    found = fit(pz.Pseudolikelihood(blocks=blocks), model)
    np.testing.assert_allclose(flat(found), direct_estimate("pseudolikelihood", support, blocks), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "support", "general"),
    [
        ("cd", "spin", False),
        ("pcd", "spin", False),
        ("pcd", "binary", False),
        ("pcd", "spin", True),
        pytest.param("cd", "binary", False, marks=slow),
        pytest.param("cd", "spin", True, marks=slow),
    ],
)
def test_chains_land_beside_maximum_likelihood(method, support, general):
    result = fit(method, four_units(support, general))
    assert np.all(np.abs(flat(result) - direct_estimate("mle", support)) < 0.5 * flat(result, "se"))


@pytest.mark.parametrize("method", METHODS)
def test_two_spins_get_the_sandwich_error(method):
    """The Hessian of the pseudolikelihood would give an error too small by √2."""
    data = small("spin", size=2).draws(400)
    with pm.Model():
        pz.Ising("s", 0, pm.Flat("J"), observed=data)
        result = fit(method)
    mean, exact = data.prod(axis=1).mean(), method in METHODS[:3]
    se = 1 / np.sqrt(399 * (1 - mean**2))
    assert result.params["J"] == pytest.approx(np.arctanh(mean), abs=1e-6 if exact else se / 4)
    assert result.se["J"] == pytest.approx(se, rel=1e-4 if exact else 0.1)


def test_a_potts_model_with_a_prior():
    data, every = small("potts", size=3).draws(200), states(3, range(3))
    with pm.Model() as model:
        parameters = pm.Normal("J", 0, 0.2), pm.Flat("tilt")
        pz.Energy(
            "x",
            *parameters,
            energy=lambda x, J, t: -J * pt.eq(x[1:], x[:-1]).sum() - t * x.sum(),
            support=range(3),
            observed=data,
        )
    table = np.column_stack([(every[:, 1:] == every[:, :-1]).sum(axis=1), every.sum(axis=1)])
    for method in METHODS[:3]:

        def loss(t, method=method):
            return direct_loss(method, table @ t, data, range(3)) + (t[0] / 0.2) ** 2 / 2 / 200

        np.testing.assert_allclose(
            flat(fit(method, model)), minimize(loss, [0, 0], jac="3-point", tol=1e-10).x, atol=1e-5
        )


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("hidden", [2, 5])
def test_an_rbms_fast_paths_minimise_its_losses(method, hidden):
    rng, data, every = np.random.default_rng(0), small("rbm", size=4).draws(200), states(4, (0, 1))
    centre = rng.normal(size=(4, hidden))
    with pm.Model():
        pz.RBM(
            "v",
            pm.Normal("W", centre, 0.3),
            pm.Normal("b", shape=4),
            pm.Normal("c", shape=hidden),
            observed=data,
        )
        result = fit(method)

    def loss(t):
        W, b, c = t[: centre.size].reshape(4, -1), t[centre.size : -hidden], t[-hidden:]
        penalty = np.sum(((W - centre) / 0.3) ** 2) + b @ b + c @ c
        return (
            direct_loss(method, every @ b + np.logaddexp(0, every @ W + c).sum(axis=1), data, (0, 1))
            + penalty / 400
        )

    slopes = [
        (loss(flat(result) + step) - loss(flat(result) - step)) / 2e-5
        for step in 1e-5 * np.eye(flat(result).size)
    ]
    np.testing.assert_allclose(slopes, 0, atol=1e-6)


@slow
@pytest.mark.parametrize("prior", [pm.Normal, pm.Laplace])
def test_an_rbm_learns_the_digits_from_a_symmetric_start(prior):
    images = load_digits().data > 7
    with pm.Model():
        W, b, c = (
            prior(name, 0, 2, shape=shape) for name, shape in zip("Wbc", [(64, 16), 64, 16], strict=True)
        )
        pz.RBM("v", W, b, c, observed=images[:1500])
        result = fit("pcd")
    assert result.log_likelihood(images[1500:]).value > -18.8
    annealed = pz.ais(result.model, **QUIET)
    assert abs(annealed.log_z - pz.exact(result.model, **QUIET).log_z) < 4 * annealed.se


@pytest.mark.parametrize("method", ["mle", "pcd", "pseudolikelihood"])
def test_one_lattice_against_kaufman(method):
    with pm.Model():
        pz.Ising("s", 0, 0.35, edges=torus(8))
        data = pz.sample_chains(1, chains=1, initvals={}, **QUIET).posterior["s"][0]
    with pm.Model():
        pz.Ising("s", 0, pm.Flat("J"), edges=torus(8), observed=data)
        result = fit(method)
    agreement = data.to_numpy()[0, torus(8)].prod(axis=1).sum()
    best = minimize_scalar(lambda J: kaufman(8, J) - J * agreement, bounds=(0.05, 1)).x
    se = 1e-3 / np.sqrt(kaufman(8, best + 1e-3) - 2 * kaufman(8, best) + kaufman(8, best - 1e-3))
    if method == "pseudolikelihood":  # it is less efficient, and the same data move both
        assert se < result.se["J"] < 2 * se
        assert_within(result, "J", best, 3)
    else:
        assert result.params["J"] == pytest.approx(best, abs=se / 4)
        assert result.se["J"] == pytest.approx(se, rel=0.15)


@pytest.mark.parametrize("method", ["pseudolikelihood", "mle", pytest.param("pcd", marks=slow)])
def test_fields_that_vary_by_row(method):
    rng, every = np.random.default_rng(0), states(3, (-1, 1))
    dose, pairs = rng.normal(size=300), features(every)[:, 3:].sum(axis=1)

    def log_p(slope, J, dose):
        return log_softmax(slope * np.outer(dose, every.sum(axis=1)) + J * pairs, axis=1)

    picked = np.argmax(log_p(0.8, 0.3, dose) + rng.gumbel(size=(300, 8)), axis=1)
    with pm.Model():
        pz.Ising("s", pm.Flat("slope") * pm.Data("dose", dose)[:, None], pm.Flat("J"), observed=every[picked])
        result = fit(method)
    best = minimize(lambda t: -log_p(*t, dose)[np.arange(300), picked].mean(), [0, 0], tol=1e-9).x
    assert np.all(np.abs(flat(result) - best) < (1e-3 if method == "mle" else 1) * flat(result, "se"))
    expected = log_p(*flat(result), np.array([2.0, -1.0]))
    held_out = result.log_likelihood(every[[7, 2]], given={"dose": [2.0, -1.0]})
    np.testing.assert_allclose(held_out.pointwise, expected[[0, 1], [7, 2]], atol=1e-9)
    filled = result.impute([[1, 1, np.nan]], given={"dose": [2.0]}, fill="mean")
    assert filled[0, 2] == pytest.approx(np.tanh((expected[0, 7] - expected[0, 6]) / 2))


FLAWS = {
    "is constant": lambda s: np.ones(len(s)),
    "always agree": lambda s: s[:, 1],
    "never take one": lambda s: s[:, :2].max(axis=1),
}


@cache
def flawed(flaw, prior=pm.Flat):
    data = small("binary", size=3).draws(200) * 2 - 1
    data[:, 0] = FLAWS[flaw](data)
    return ising_to_fit(data, prior=prior)


@pytest.mark.parametrize(
    ("method", "flaw"),
    [
        pytest.param(method, flaw, marks=[slow] * (method in METHODS[3:] and flaw != "is constant"))
        for method in METHODS
        for flaw in FLAWS
    ],
)
def test_an_estimate_that_does_not_exist_says_so_and_a_prior_mends_it(method, flaw):
    with flagged("no_estimate"):
        result = fit(method, flawed(flaw))
    assert not result.converged
    assert np.isinf(flat(result, "se")).any()
    assert np.isfinite(flat(fit(method, flawed(flaw, pm.Normal)), "se")).all()


@pytest.mark.parametrize("flaw", FLAWS)
def test_the_wording_names_the_flaw_in_the_data_and_the_remedy(flaw):
    with pytest.warns(pz.ReliabilityWarning, match=f"No estimate exists.*{flaw}.*prior"):
        fit("pseudolikelihood", flawed(flaw))


def test_the_wording_names_a_constant_column_among_many_parameters_and_in_an_rbm():
    data = np.random.default_rng(0).integers(2, size=(400, 600))
    data[:, 7] = 1
    with pm.Model():
        chain = np.column_stack([np.arange(599), np.arange(1, 600)])
        pz.Ising(
            "s",
            pm.Flat("h", shape=600),
            pm.Normal("J", shape=599),
            edges=chain,
            support="binary",
            observed=data,
        )
        with pytest.warns(pz.ReliabilityWarning, match="Column 7 is constant"):
            assert codes(fit("pseudolikelihood")) == {"no_estimate"}
    with pm.Model():
        pz.RBM("v", pm.Normal("W", shape=(40, 3)), pm.Flat("b", shape=40), 0, observed=data[:, :40])
        with pytest.warns(pz.ReliabilityWarning, match="No estimate exists for 'b'"):
            assert codes(fit("pcd", max_steps=50)) == {"no_estimate"}


def test_missing_entries_follow_the_fits_conditionals(tmp_path):
    data = pd.DataFrame(small("binary", size=4).draws(300), columns=list("abcd"))
    model, every = ising_to_fit(data, support="binary"), states(4, (0, 1))
    fit("mle", model).to_netcdf(tmp_path / "fit.nc")
    result = pz.load(tmp_path / "fit.nc", model=model)
    gappy = pd.DataFrame([[1, None, None, 0], [0, 1, 1, 1]], ["p", "q"], list("abcd"), dtype="Int64")
    p = softmax(np.where((every[:, 0] == 1) & (every[:, 3] == 0), features(every) @ flat(result), -np.inf))
    means = result.impute(gappy[list("dcba")], fill="mean")
    np.testing.assert_allclose(means[list("abcd")], [p @ every, [0, 1, 1, 1]])
    assert list(means.index) + list(means.columns) == list("pqdcba")
    np.testing.assert_array_equal(result.impute(gappy).loc["p"], (p @ every).round())
    draws = result.impute(np.tile([1, np.nan, np.nan, 0], (1000, 1)), fill="draw", random_seed=1)
    assert abs(draws[:, 1:3].prod(axis=1).mean() - p @ every[:, 1:3].prod(axis=1)) < 4 * 0.5 / np.sqrt(1000)


def test_many_missing_entries_of_an_rbm_are_sampled():
    rng, hidden = np.random.default_rng(0), states(3, (0, 1))
    W, data = rng.normal(size=(30, 3)), rng.integers(2, size=(50, 30))
    with pm.Model():
        pz.RBM("v", W, pm.Flat("b"), 0, observed=data)
        result = fit("mle")
    inputs, seen = result.params["b"] + hidden @ W.T, data[0, :4]
    heights = inputs[:, :4] @ seen + np.logaddexp(0, inputs[:, 4:]).sum(axis=1)
    filled = result.impute([[*seen, *[np.nan] * 26]], fill="mean", random_seed=1)
    expected = np.exp(heights - logsumexp(heights)) @ expit(inputs[:, 4:])
    np.testing.assert_allclose(filled[0, 4:], expected, atol=4 * 0.5 / np.sqrt(400))


def test_a_method_of_the_wrong_kind_is_refused():
    with ising_to_fit(small("spin", size=3).draws(50)):
        with pytest.raises(pz.PymcZError, match=r"cannot fit a discrete energy.*'pseudolikelihood'"):
            fit("score_matching")
        with pytest.raises(pz.PymcZError, match="blocks names 7"):
            fit(pz.Pseudolikelihood(blocks=[[0, 7]]))
    with pm.Model():
        pz.Energy("x", pm.Flat("m"), energy=lambda x, m: (x - m) ** 2, observed=[0.1, 0.5])
        with pytest.raises(pz.PymcZError, match="cannot fit a continuous energy"):
            fit("ratio_matching")


@pytest.mark.parametrize(("kind", "values"), [("spin", (-1, 1)), ("potts", range(3))])
def test_the_losses_as_graphs(kind, values):
    data, every = small(kind, size=3).draws(20), states(3, values)
    heights = 0.4 * every[:, 0] * every[:, 1] - 0.3 * every[:, 2] ** 3
    for method, scale in (("pseudolikelihood", 1), ("ratio_matching", 2)):
        loss = getattr(pz.objectives, method)
        rows = loss(
            lambda x: 0.3 * x[2] ** 3 - 0.4 * x[0] * x[1], data, support="spin" if kind == "spin" else values
        )
        assert scale * interpret([rows])[0].mean() == pytest.approx(
            direct_loss(method, heights, data, values)
        )


def test_ratio_matching_is_not_sure_of_itself_when_it_gives_up_on_a_row():
    data = np.ones((8, 6))
    data[0, 0] = data[1, 1] = data[6, 1] = data[4, :5] = data[5] = -1
    with pm.Model():
        pz.Ising("s", pm.Flat("h"), pm.Flat("J"), observed=data)
        assert_within(fit("ratio_matching"), "J", fit("mle").params["J"], 3)
