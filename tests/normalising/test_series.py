"""Series and grids whose mass lies far beyond their first terms, or beyond the data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET
from fits import fit
from scipy import special, stats
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.evidence.exact.series import of_total
from pymc_z.montecarlo.quadrature import series

slow = pytest.mark.slow


def poisson(n, mean):
    return n * np.log(mean) - mean - pt.gammaln(n + 1)


def normal(x, centre, sd):
    return -(((x - centre) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))


def beside_a_near_mode(far):
    return lambda n: np.logaddexp(stats.poisson.logpmf(n, 20).sum(axis=1), np.log(9) + far(n).sum(axis=1))


def summed(log_terms, dim=1):
    return of_total(series.over_counts(log_terms, dim, 1.0, scans=series.THOROUGH))


@pytest.mark.parametrize(
    ("centre", "sd"),
    [
        ([1e5], 2),
        ([12_345_678], 2),
        ([1e7], 1e6),
        ([1e11], 3e3),
        ([1e11], 1e10),
        ([3e7, 50], 3),
        pytest.param([1e9, 1e6], 1e4, marks=slow),
    ],
)
def test_a_second_mode_at_any_distance_and_width(centre, sd):
    found = summed(beside_a_near_mode(lambda n: normal(n, centre, sd)), len(centre))
    assert not found.problems
    assert abs(found.log_z - np.log(10)) < 4 * found.se < 4e-3


@pytest.mark.parametrize(
    ("log_terms", "z"),
    [
        (lambda n: -1.5 * np.log1p(n), special.zeta(1.5)),
        (lambda n: -1e-9 * n, -1 / np.expm1(-1e-9)),
        (lambda n: np.where(n % 2, -np.inf, normal(n, 1e9, 1e7)), 0.5),
        (lambda n: np.logaddexp(-2 * np.log1p(n), normal(n, 7e6, 100)), special.zeta(2) + 1),
        (lambda n: special.betaln(n + 1, 2), 1.0),
    ],
)
def test_heavy_tails_and_gaps(log_terms, z):
    found = summed(lambda n: log_terms(n[:, 0]))
    assert not found.problems
    assert abs(found.log_z - np.log(z)) < 4 * found.se


@pytest.mark.parametrize(
    "log_terms",
    [
        lambda n: -np.log1p(n[:, 0]),
        lambda n: -1.05 * np.log1p(n[:, 0]),
        beside_a_near_mode(lambda n: stats.poisson.logpmf(n, 1e17)),
    ],
)
def test_what_lies_past_the_last_node_is_reported(log_terms):
    assert "unconverged_series" in codes(summed(log_terms))


@pytest.mark.parametrize(
    ("log_terms", "dim", "rate"),
    [
        (lambda n: -1e-4 * n[:, 0] + normal(n[:, 1], n[:, 0] + 30, 2), 2, 1e-4),
        (lambda n: -1e-3 * n[:, 0] + normal(n[:, 1], 3 * n[:, 0] + 30, 1.2), 2, 1e-3),
        (lambda n: np.where(n[:, 0] % 1000, -np.inf, -1e-6 * n[:, 0]), 1, 1e-3),
    ],
)
def test_thin_ridges_and_combs_are_within_the_error(log_terms, dim, rate):
    """Each adds up to a geometric series."""
    found = summed(log_terms, dim)
    assert abs(found.log_z + np.log(-np.expm1(-rate))) < 4 * found.se


@pytest.mark.parametrize(("mean", "shape"), [(1e4, ()), (1e7, ()), pytest.param(1e5, (2,), marks=slow)])
def test_a_count_energy_with_two_modes(mean, shape):
    with pm.Model():
        pz.Energy(
            "n",
            energy=lambda n: -pt.logaddexp(poisson(n, 20.0).sum(), np.log(9) + poisson(n, mean).sum()),
            support="count",
            shape=shape,
        )
        found = (pz.exact if shape else pz.estimate_z)(**QUIET)
    assert found.reliable
    assert abs(found.log_z - np.log(10)) < 4 * found.se < 4e-3


def test_a_sampler_is_checked_against_the_series():
    with pm.Model():
        pz.Energy("n", energy=lambda n: -pt.logaddexp(poisson(n, 20.0), normal(n, 3e9, 2)), support="count")
        with flagged("disagreement"):
            pz.importance(reference=stats.poisson(20), **QUIET)


def with_a_far_mode(support):
    """Half the mass is where no row lies, whatever the parameter."""
    y = np.random.default_rng(0).poisson(20, 30)
    near = poisson if support == "count" else lambda y, mean: normal(y, mean, 4)
    with pm.Model() as model:
        pz.Energy(
            "y",
            pm.Gamma("mean", 20, 1),
            energy=lambda y, mean: -pt.logaddexp(near(y, mean), normal(y, 1e7, 3)),
            support=support,
            observed=y,
        )
    return model


@pytest.mark.parametrize("support", ["count", pytest.param("real", marks=slow)])
def test_mass_far_beyond_the_nodes_is_reported(support):
    model = with_a_far_mode(support)
    code = "unconverged_series" if support == "count" else "unconverged_quadrature"
    with flagged(code) as problems:
        pz.normalised_model(model)
    assert round(problems[0].value) == 21
    with flagged(code) as problems:
        fit("mle", model, check_density=False)
    assert support == "count" or 0.69 in [round(problem.value, 2) for problem in problems]


def test_many_counts_that_run_away_together_are_reported():
    """With a positive interaction, Poisson counts have no finite Z (Besag, 1974)."""
    y = np.random.default_rng(0).poisson(1, (200, 3))

    def energy(y, a):
        return (pt.gammaln(y + 1) - a * y - 0.01 * y * y[[1, 2, 0]]).sum()

    with pm.Model():
        pz.Energy("y", pm.Flat("a"), energy=energy, support="count", observed=y)
        with flagged("unconverged_series"):
            fit("pseudolikelihood")


def regression():
    dose = np.linspace(-1, 1, 40)
    y = np.random.default_rng(0).poisson(np.exp(dose))
    with pm.Model() as model:
        pz.Energy(
            "y",
            pm.Normal("slope") * pm.Data("dose", dose),
            energy=lambda y, r: pt.gammaln(y + 1) - r * y,
            support="count",
            signature="()->()",
            observed=pm.Data("counts", y),
        )
    return model


def test_new_rows_whose_mass_lies_far_above_their_counts():
    result, dose = fit("mle", regression()), np.array([0.0, 9.0])
    expected = stats.poisson.logpmf([1, 2], np.exp(result.params["slope"] * dose))
    assert result.log_likelihood([1, 2], given={"dose": dose}).pointwise == pytest.approx(expected)


def test_a_normalised_model_never_uses_its_nodes_on_other_data():
    model, point = regression(), {"slope": 1.0}
    copy = pz.normalised_model(model)
    logp, new = (
        copy.compile_logp(mode="FAST_COMPILE"),
        {"dose": np.array([7.0, 8.0]), "counts": np.array([1100, 3000])},
    )
    before = logp(point)
    pm.set_data(new, model=model)
    assert logp(point) == before
    expected = stats.poisson.logpmf(new["counts"], np.exp(new["dose"])).sum() + stats.norm.logpdf(1)
    assert pz.normalised_model(model).compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(
        expected, abs=1e-3
    )
    clone = copy.copy()
    pm.set_data({"dose": np.linspace(5, 8, 40)}, model=clone)
    with pytest.raises(pz.PymcZError, match="data have changed"):
        pz.estimate_z(clone, **QUIET)
    pm.set_data(new, model=copy)
    with pytest.raises(pz.PymcZError, match="data have changed"):
        logp(point)
    pm.set_data({"dose": np.zeros(500), "counts": np.zeros(500, int)}, model=copy)
    assert abs(pm.draw(copy["y"], random_seed=1).mean() - 1) < 4 / np.sqrt(500)


def test_a_count_prior_is_normalised_by_its_whole_series():
    def energy(n):
        return -pt.logaddexp(poisson(n, 20), np.log(9) + poisson(n, 1e6))

    with pm.Model():
        pm.Normal("y", pz.Energy("n", energy=energy, support="count"), 5, observed=20)
        evidence = pz.estimate_z(**QUIET)
    n = np.arange(200)
    assert evidence.reliable
    assert evidence.log_z == pytest.approx(np.log(stats.poisson.pmf(n, 20) @ stats.norm.pdf(n, 20, 5) / 10))


def test_a_looped_series_stays_where_its_terms_are_cheap_and_integers_do_not_wrap():
    def log_terms(n):
        assert n.max() <= 2**20
        return beside_a_near_mode(lambda n: stats.poisson.logpmf(n, 1e4))(n)

    found = of_total(series.over_counts(log_terms, 1, np.inf))
    assert not found.problems
    assert abs(found.log_z - np.log(10)) < 4 * found.se + 1e-9
