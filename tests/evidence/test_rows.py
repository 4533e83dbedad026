"""`estimate_rows` against closed forms and quadrature, row by row."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import FromFunctionOp
from scipy import special, stats
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.diagnostics.checks import WeightedRun, check_weights
from pymc_z.diagnostics.rows import CHECKS, of_row_weights, worst_faults
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.errors import InputError
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.rowwise.references import by_moments, packed
from pymc_z.montecarlo.rowwise.weights import Tally

ROWS = 40
X = np.random.default_rng(0).normal(0, 2, ROWS)


def estimate(**options):
    return pz.estimate_rows(**{"random_seed": 1, "progressbar": False, **options})


def assert_matches(result, truth):
    """Each row, their scatter and their mean, at bounds that a right answer passes 9,999 times in 10,000."""
    assert result.reliable
    scores = (result.log_z - truth) / result.se
    assert np.abs(scores).max() < stats.norm.isf(1e-5 / scores.size)
    assert np.sum(scores**2) < stats.chi2(scores.size).isf(4e-5)
    assert abs(result.mean - np.mean(truth)) < stats.norm.isf(2e-5) * result.mean_se


def integral(log_density, low, high):
    grid = np.linspace(low, high, 20_001)
    return special.logsumexp(log_density(grid), axis=-1) + np.log(grid[1] - grid[0])


def linear_gaussian(rows, latent, observed, noise):
    rng = np.random.default_rng(rows)
    W, b = rng.normal(size=(latent, observed)), rng.normal(size=observed)
    marginal = stats.multivariate_normal(b, W.T @ W + noise**2 * np.eye(observed))
    data = np.reshape(marginal.rvs(rows, random_state=rng), (rows, observed))
    pm.Normal("x", pm.Normal("z", shape=(rows, latent)) @ W + b, noise, observed=data)
    return marginal.logpdf(data)


@pytest.mark.parametrize(
    "sizes",
    [(1, 2, 3, 0.5), (5, 5, 5, 0.5), (20, 4, 2, 0.002), (10, 16, 30, 0.3)],
    ids=["one row", "every axis as long as the rows", "ill-conditioned", "wide"],
)
def test_linear_gaussian_rows_match_their_closed_form(sizes):
    with pm.Model():
        truth = linear_gaussian(*sizes)
        assert_matches(estimate(), truth)


def test_the_errors_are_calibrated_across_rows():
    with pm.Model():
        truth = linear_gaussian(1000, 2, 4, 0.5)
        result = estimate()
    assert_matches(result, truth)
    covered = np.sum(np.abs(result.log_z - truth) < 1.96 * result.se)
    assert stats.binomtest(int(covered), 1000, 0.95).pvalue > 1e-4


def gamma_with_exposures():
    exposure, counts = np.linspace(0.5, 3, ROWS), np.arange(ROWS) % 7
    pm.Poisson("x", pm.Gamma("rate", 0.7, 0.5, shape=ROWS) * pm.Data("exposure", exposure), observed=counts)
    return stats.nbinom(0.7, 0.5 / (0.5 + exposure)).logpmf(counts)


def dirichlet_with_categories():
    a, labels = np.array([0.5, 1, 2]), np.arange(ROWS) % 3
    pm.Categorical("x", pm.Dirichlet("p", a, shape=(ROWS, 3)), observed=labels)
    return np.log(a / a.sum())[labels]


def two_unequal_modes():
    pm.Normal("x", pm.Normal("z", 0.7, shape=ROWS) ** 2, 0.05, observed=np.abs(X))
    return integral(
        lambda z: stats.norm.logpdf(z, 0.7) + stats.norm.logpdf(abs(X)[:, None], z**2, 0.05), -4, 4
    )


def a_far_mode_under_heavy_tails():
    data = np.geomspace(1, 3000, ROWS)
    pm.Cauchy("x", pm.Cauchy("z", 0, 1, shape=ROWS), 3, observed=data)
    return stats.cauchy(0, 4).logpdf(data)


def a_funnel():
    data = np.outer(X**3 / 4, [1, -0.5, 0.2])
    scale = pm.LogNormal("scale", 0, 1.5, shape=ROWS)
    pm.Normal("x", pm.Normal("z", 0, scale[:, None], shape=(ROWS, 3)), observed=data)

    def joint(log_scale):
        spread = np.hypot(1, np.exp(log_scale))
        return stats.norm.logpdf(log_scale, 0, 1.5) + stats.norm.logpdf(data[..., None], 0, spread).sum(
            axis=1
        )

    return integral(joint, -10, 10)


def a_potential_that_is_a_wall():
    z = pm.Normal("z", shape=ROWS)
    pm.Potential("positive", pt.switch(z > 0, 0, -np.inf))
    pm.Normal("x", z, observed=X)
    return stats.norm.logpdf(X, 0, 2**0.5) + stats.norm.logcdf(X / 2**0.5)


def an_ordered_prior():
    start = np.tile([-1.0, 1.0], (ROWS, 1))
    z = pm.Normal("z", shape=(ROWS, 2), transform=pm.distributions.transforms.ordered, initval=start)
    pm.Normal("x", z.sum(axis=1), observed=X)
    return stats.norm.logpdf(X, 0, 3**0.5)


def a_prior_whose_mass_differs_by_row():
    mu = np.linspace(-1, 1, ROWS)
    z = pm.Normal("z", mu, transform=pm.distributions.transforms.log, initval=np.ones(ROWS))
    pm.Normal("x", z, observed=X)
    return stats.norm.logpdf(X, mu, 2**0.5) + stats.norm.logcdf((X + mu) / 2**0.5) - stats.norm.logcdf(mu)


def an_angle():
    pm.VonMises("x", pm.VonMises("z", 3.0, 1.0, shape=ROWS), 4.0, observed=X / 2)
    resultant = np.abs(np.exp(3j) + 4 * np.exp(0.5j * X))
    return np.log(special.i0(resultant) / (2 * np.pi * special.i0(1) * special.i0(4)))


def a_discrete_latent():
    weights, means = np.array([0.3, 0.5, 0.2]), np.array([-4.0, 0, 3])
    pm.Normal("x", pm.Normal("z", pt.as_tensor(means)[pm.Categorical("c", weights, shape=ROWS)]), observed=X)
    return np.log(stats.norm.pdf(X[:, None], means, 2**0.5) @ weights)


def a_design_matrix_in_each_row():
    design, data = np.random.default_rng(1).normal(size=(ROWS, 3, 2)), np.outer(X, [1, 0, -1])
    mean = pt.einsum("rtk,rk->rt", pm.Data("design", design), pm.Normal("z", shape=(ROWS, 2)))
    pm.MvNormal("x", mean, noise := np.eye(3) + 0.5, observed=data)
    return [
        stats.multivariate_normal(cov=a @ a.T + noise).logpdf(x) for a, x in zip(design, data, strict=True)
    ]


@pytest.mark.parametrize(
    "build",
    [
        gamma_with_exposures,
        dirichlet_with_categories,
        two_unequal_modes,
        a_far_mode_under_heavy_tails,
        a_funnel,
        an_ordered_prior,
        a_prior_whose_mass_differs_by_row,
        an_angle,
        a_discrete_latent,
        a_design_matrix_in_each_row,
    ],
)
def test_rows_match_an_independent_answer(build):
    with pm.Model():
        truth = build()
        assert_matches(estimate(), truth)


def test_a_constraint_is_data_or_prior_as_the_user_says():
    with pm.Model():
        as_data = a_potential_that_is_a_wall()
        assert_matches(estimate(prior=[]), as_data)
        assert_matches(estimate(prior=["positive"]), as_data + np.log(2))
        with flagged("ambiguous_constraint"):
            assert not estimate().summary()["reliable"].any()


def test_discrete_latents_alone_are_summed_exactly():
    with pm.Model():
        pm.Normal("x", pm.Bernoulli("c", 0.3, shape=(ROWS, 2)).sum(axis=1), observed=X)
        result = estimate()
    truth = np.log(stats.norm.pdf(X[:, None], [0, 1, 2]) @ stats.binom(2, 0.3).pmf([0, 1, 2]))
    assert result.log_z == pytest.approx(truth)
    assert result.reliable
    assert not result.se.any()


@pytest.fixture(scope="module")
def shifted():
    with pm.Model(coords={"unit": [f"<u{i}>" for i in range(ROWS)]}) as model:
        z = pm.Normal("z", pm.Normal("mu"), dims="unit")
        pm.Normal("x", z, observed=pm.Data("data", X, dims="unit"), dims="unit")
    return model


@pytest.fixture(scope="module")
def fixed(shifted):
    return pm.do(shifted, {"mu": 0.5})


def test_a_shared_variable_is_refused_until_it_is_fixed(shifted, fixed):
    with pytest.raises(InputError, match=r"'mu'.*share.*pm\.do.*estimate_z"):
        estimate(model=shifted)
    assert_matches(estimate(model=fixed), stats.norm.logpdf(X, 0.5, 2**0.5))


def test_imputed_values_are_refused_but_a_name_like_theirs_is_not():
    with pm.Model():
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("x", pm.Normal("z", shape=3), observed=[0.5, np.nan, 1.0])
        with pytest.raises(InputError, match=r"'x_unobserved' holds the missing values"):
            estimate()
    with pm.Model():
        pm.Normal("x", pm.Normal("z_unobserved", shape=ROWS), observed=X)
        assert_matches(estimate(), stats.norm.logpdf(X, 0, 2**0.5))


def test_new_data_are_used(shifted):
    model = pm.do(shifted, {"mu": 0.0})
    estimate(model=model)
    pm.set_data({"data": X[:7] + 1}, model=model, coords={"unit": list("abcdefg")})
    result = estimate(model=model)
    assert_matches(result, stats.norm.logpdf(X[:7] + 1, 0, 2**0.5))
    assert list(result.summary().index) == list("abcdefg")


@pytest.mark.parametrize("reference", [pm.Normal.dist(X / 2, 0.7), {"z": stats.norm(30, 1e-3)}])
def test_a_reference_good_or_bad_leaves_the_answer_right(fixed, reference):
    assert_matches(estimate(model=fixed, reference=reference), stats.norm.logpdf(X, 0.5, 2**0.5))


def test_a_reference_leads_the_search_to_a_mode_that_it_would_miss():
    with pm.Model():
        z = pm.Normal("z", shape=4)
        pm.Potential("spike", pt.logaddexp(0.0, pm.logp(pm.Normal.dist(6, 1e-4), z) + 20))
        result = estimate(reference=pm.Normal.dist(6, 1e-4))
    assert_matches(result, np.logaddexp(0, 20 + stats.norm.logpdf(6)))


def test_a_seed_gives_one_result_on_any_number_of_cores(fixed):
    one, three = (estimate(model=fixed, cores=cores) for cores in (1, 3))
    assert np.array_equal(one.log_z, three.log_z)
    assert not np.array_equal(one.log_z, estimate(model=fixed, random_seed=2).log_z)


def test_the_result_is_frozen_and_labelled(fixed):
    result = estimate(model=fixed, target_se=0.004)
    table = result.summary()
    assert list(table.columns) == ["log_z", "se", "ess", "pareto_k", "reliable"]
    assert np.array_equal(table["pareto_k"], result.pareto_k)
    pd.testing.assert_index_equal(table.index, pd.Index(fixed.coords["unit"], name="unit"))
    assert np.median(result.se) < 0.004
    assert "40 rows, reliable" in repr(result)
    assert result.mean_se >= np.sqrt(np.sum(result.se**2)) / ROWS + 0.49 * np.mean(result.se**2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.log_z = X
    with pytest.raises(ValueError, match="read-only"):
        result.log_z[0] = 0


@pytest.fixture(scope="module")
def one_bad_row():
    with pm.Model(coords={"unit": ["a", "<b>", "c"]}):
        pm.Uniform("x", 0, pm.Uniform("z", 1, 2, dims="unit"), observed=[0.5, 3.0, 1.5])
        with flagged("zero_density"):
            return estimate()


def test_only_the_bad_row_is_flagged(one_bad_row):
    result = one_bad_row
    assert codes(result) == {"zero_density"}
    assert list(result.summary()["reliable"]) == [True, False, True]
    assert result.log_z[1] == -np.inf
    assert np.all(np.abs(result.log_z[::2] - np.log(np.log([2, 4 / 3]))) < 4.5 * result.se[::2])
    assert "&lt;b&gt;" in result._repr_html_()
    assert "NOT RELIABLE" in repr(result)


@pytest.fixture(scope="module")
def too_many_modes():
    with pm.Model():
        pm.Normal("x", pm.Normal("z", shape=(4, 8)) ** 2, 0.05, observed=np.full((4, 8), 2.0))
        with flagged("low_ess", "missed_mass"):
            return estimate(max_evaluations=30_000)


def test_too_many_modes_for_the_budget_are_flagged(too_many_modes):
    assert not too_many_modes.summary()["reliable"].any()


def test_the_wording_names_the_row_and_the_remedy(one_bad_row, too_many_modes):
    assert re.search("row '<b>'.*impossible", one_bad_row.problems[0])
    assert "max_evaluations" in too_many_modes.problems[0].remedy


def test_rows_that_miss_their_target_are_flagged(fixed):
    with flagged("imprecise") as problems:
        result = estimate(model=fixed, target_se=1e-4, max_evaluations=20_000)
    assert [(p.value, p.limit) for p in problems] == [(result.se[0], 1.5 * 1e-4)]


def test_an_undefined_density_is_reported():
    with pm.Model():
        pm.Normal("x", pt.sqrt(pm.Normal("z", shape=4)), observed=np.zeros(4))
        with flagged("undefined_density"):
            estimate()


@pytest.mark.parametrize("continuous", [False, True])
def test_a_state_with_an_undefined_density_is_reported_and_an_impossible_one_is_not(continuous):
    with pm.Model():
        c, z = pm.Bernoulli("c", 0.5, shape=3), pm.Normal("z", shape=3) if continuous else 0
        pm.Normal("x", z + pt.sqrt(c - np.array([0, 0.5, 0])), observed=np.zeros(3))
        pm.Bernoulli("y", c, observed=[1, 1, 0])
        with flagged("undefined_density"):
            assert list(estimate().summary()["reliable"]) == [True, False, True]


@pytest.mark.parametrize("states", [False, True])
def test_a_density_that_is_undefined_under_most_of_the_prior_is_reported(states):
    with pm.Model():
        least = pt.switch(pm.Bernoulli("c", 0.5, shape=8), -100, 5) if states else 2
        z = pm.Normal("z", shape=8)
        pm.Normal("x", z + 1e-3 * pt.sqrt(z - least), observed=np.zeros(8))
        with flagged("undefined_density"):
            assert not estimate().summary()["reliable"].any()


def swap_two(z):
    order = np.arange(ROWS)
    order[[5, 6]] = 6, 5
    return z[order]


COUPLINGS = {
    "mean": lambda z: z - z.mean(),
    "reversal": lambda z: z[::-1],
    "two rows swapped": swap_two,
    "a product": lambda z: np.tri(ROWS) @ z,
    "only far out": lambda z: z + pt.cumsum(pt.maximum(z - 3, 0)),
    "a condition on all": lambda z: pt.switch(pt.all(z < 3), z, 0),
    "a shared vector as long as the rows": lambda z: np.ones((ROWS, 1)) * z,
}


@pytest.mark.parametrize("mean", COUPLINGS.values(), ids=COUPLINGS)
def test_coupled_rows_are_refused(mean):
    with pm.Model():
        mu = mean(pm.Normal("z", shape=ROWS))
        pm.Normal("x", mu, observed=np.outer(X, X) if mu.ndim > 1 else X)
        with pytest.raises(InputError, match=r"not independent.*estimate_z"):
            estimate()


def a_scan():
    z = pm.Normal("z", shape=ROWS)
    return pytensor.scan(pt.tanh, outputs_info=z, n_steps=3, return_updates=False)[-1]


def a_summed_potential():
    pm.Potential("p", -((z := pm.Normal("z", shape=ROWS)) ** 2).sum())
    return z


def a_custom_child():
    return pm.CustomDist("z", pm.Normal("m", shape=ROWS), logp=lambda z, m: -((z * m) ** 2), shape=ROWS)


REFUSALS = {
    "leave out the sum": a_summed_potential,
    "Python loop": a_scan,
    "may change with 'm'": a_custom_child,
    "improper": lambda: pm.Flat("z", shape=ROWS),
    "Sum it out": lambda: pm.Poisson("z", 2, shape=ROWS),
    "Sum them out": lambda: pm.Bernoulli("z", 0.5, shape=(ROWS, 7)).sum(axis=1),
    "up to 128": lambda: pm.Normal("z", shape=(ROWS, 129)).sum(axis=1),
    "out of range": lambda: pm.Normal("z", 0, X),
}


@pytest.mark.parametrize(("message", "latent"), REFUSALS.items(), ids=REFUSALS)
def test_a_refusal_names_its_cause(message, latent):
    with pm.Model():
        pm.Normal("x", latent(), observed=X)
        with pytest.raises(InputError, match=message):
            estimate()


@pytest.mark.parametrize(
    "options",
    [{"target_se": 0}, {"reference": {"y": stats.norm()}}, {"reference": pm.Normal.dist(np.zeros(3))}],
    ids=["target_se", "name", "shape"],
)
def test_a_bad_option_is_refused(fixed, options):
    with pytest.raises(InputError, match=next(iter(options))):
        estimate(model=fixed, **options)


def test_an_op_with_no_gradient_and_no_compiled_form_is_called_for_each_row():
    with pm.Model():
        copied = FromFunctionOp(np.positive, [pt.dvector], [pt.dvector], None)
        pm.Normal("x", 2 * copied(pm.Normal("z", shape=2)), observed=X[:2])
        assert_matches(estimate(), stats.norm.logpdf(X[:2], 0, 5**0.5))


def test_reverse_runs_that_outweigh_a_whole_run_enter_its_error():
    run, reverse = Tally(2).add(np.zeros((2, 1000))), np.zeros((2, 100))
    reverse[1, :25] = 50.0
    assert run.se(reverse) == pytest.approx([0, 0.5], abs=1e-6)


@pytest.fixture(scope="module")
def tails():
    """Runs of many sizes and Pareto shapes, and their tally, which was given them in two parts."""
    rng = np.random.default_rng(0)
    shapes, sizes = np.meshgrid(np.linspace(-0.5, 1.2, 18), [200, 1024, 5000, 25_000])
    runs = [
        np.log(rng.choice([0.1, 10]) + stats.genpareto(k).rvs(size, random_state=rng))
        for k, size in zip(shapes.flat, sizes.flat, strict=True)
    ] + [np.zeros(1000), np.repeat(rng.normal(size=100), 10)]
    tally = Tally(len(runs))
    for part in (slice(0, 150), slice(150, None)):
        counts = np.array([run[part].size for run in runs])
        padded = np.full((len(runs), counts.max()), -np.inf)
        padded[np.arange(counts.max()) < counts[:, None]] = np.concatenate([run[part] for run in runs])
        tally.add(padded, np.arange(len(runs)), counts)
    with np.errstate(all="ignore"):
        tally.fit_tails(np.arange(len(runs)))
    return runs, tally


def test_the_rows_pareto_k_is_that_of_arviz(tails):
    runs, tally = tails
    # ArviZ 0 rounds the tail's length up, and ArviZ 1 down.
    assert tally.pareto_k == pytest.approx(list(map(pareto_k, runs)), abs=0.05, nan_ok=True)


def test_a_row_is_judged_as_a_whole_run_is(tails):
    runs, tally = tails
    se, faults, excess = of_row_weights(tally, np.full((len(runs), 1), -np.inf))
    seen = set()
    for row, log_weights in enumerate(runs):
        run = WeightedRun(log_weights, [], None, 0.0, np.inf, "")
        vars(run)["pareto_k"] = tally.pareto_k[row]
        whole = check_weights(run)
        failed = {check.code: value for check, value in zip(CHECKS, faults[row], strict=False) if value > 0}
        assert failed == pytest.approx({p.code: p.value for p in whole.problems}, rel=1e-5)
        assert se[row] == pytest.approx(whole.se_parts.total, rel=1e-5, abs=1e-8)
        assert (excess[row] > 1) == bool(failed)
        seen.add((*failed, whole.se_parts["tail"] > 0))
    assert seen >= {(False,), (True,), ("heavy_tail", True), ("low_ess", True)}


def test_a_row_of_several_integrals_reports_its_worst_faults():
    faults = np.full((3, 1, len(CHECKS)), np.nan)
    faults[:2, 0, :2] = [[20, 0.8], [60, 0.9]]  # the ESS and Pareto k; the third integral passed
    np.testing.assert_array_equal(worst_faults(faults), [[20, 0.9, np.nan, np.nan, np.nan]])


def test_too_many_rows_are_refused():
    with pm.Model():
        pm.Normal("x", pm.Normal("z", shape=600_000), observed=np.zeros(600_000))
        with pytest.raises(InputError, match="several batches"):
            estimate()


def test_references_are_packed_as_a_mixture_packs_itself():
    shapes = by_moments(np.random.default_rng(0).normal(size=(1, 3, 20)), np.full((1, 20), 0.05))
    parts = [(0.3, 4, shapes), (0.7, 9, shapes.widened(2))]
    mixture = Mixture([Component(weight, dof, *vars(s.of(0)).values()) for weight, dof, s in parts])
    assert packed(parts)[0] == pytest.approx(mixture.packed)
