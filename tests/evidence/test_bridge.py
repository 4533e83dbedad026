"""Bridge sampling against closed forms, and its checks on the trace it is given."""

import math
import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, signal, special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.compat import make_trace, trace_groups
from pymc_z.evidence.bridge.funnel_check import share_past
from pymc_z.evidence.bridge.trace_draws import read_trace
from pymc_z.graph.space import Space
from pymc_z.montecarlo.bridge import solve_bridge

COUNTS = np.array([0, 2, 1, 0])
SHAPE, RATE = 1.5 + COUNTS, 3.0
TRUTH = stats.nbinom.logpmf(COUNTS, 1.5, 2 / 3).sum()


def rates(counts=COUNTS, prior_shape=1.5):
    """Its posterior is Gamma(SHAPE, RATE), which is skewed even in logarithms."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", prior_shape, 2, shape=4), observed=counts)
    return model


RATES = rates()
with pm.Model() as FUNNEL:
    pz.Energy(
        "x", energy=lambda x: (x[0] ** 2 + 3 * x[0] + (x[1:] ** 2).sum() * pm.math.exp(-x[0])) / 2, shape=4
    )


def trace_of(diverging=None, **draws):
    def dataset(arrays):
        return xr.Dataset(
            {k: (["chain", "draw", *(f"{k}_{i}" for i in range(v.ndim - 2))], v) for k, v in arrays.items()}
        )

    extra = {} if diverging is None else {"sample_stats": dataset({"diverging": diverging})}
    return make_trace({"posterior": dataset(draws), **extra})


def rate_draws(seed=0, stickiness=0.0, chains=4, draws=1000):
    """Exact posterior draws, each chain correlated as an AR(1) series of this coefficient is."""
    noise = np.random.default_rng(seed).normal(size=(chains, draws, 4))
    noise[:, 1:] *= math.sqrt(1 - stickiness**2)
    return stats.gamma.ppf(stats.norm.cdf(signal.lfilter([1], [1, -stickiness], noise, axis=1)), SHAPE) / RATE


def bridge(model, trace, **options):
    return pz.bridge(model, idata=trace, **{"random_seed": 1, "progressbar": False, **options})


def front_door(model, trace):
    return pz.estimate_z(model, idata=trace, random_seed=1, progressbar=False)


def chains_of(model):
    return pz.sample_chains(1000, chains=4, model=model, random_seed=1, progressbar=False)


def assert_right(evidence, truth, method="bridge"):
    assert evidence.reliable
    assert evidence.method == method
    assert evidence.se < 0.05
    assert abs(evidence.log_z - truth) < 4 * evidence.se


def assert_flagged(model, trace, *expected, **options):
    with flagged(*expected):
        evidence = bridge(model, trace, **options)
    assert not evidence.reliable
    return evidence


def test_the_iteration_solves_meng_and_wongs_equation():
    rng, log_z = np.random.default_rng(0), -5000.0
    posterior, proposed = rng.normal(1, 1, 3000), rng.normal(0, 1.5, 9000)
    ratios = [log_z + stats.norm.logpdf(x, 1) - stats.norm.logpdf(x, 0, 1.5) for x in (posterior, proposed)]
    solved = solve_bridge(*ratios, 3000)
    ours, theirs = (np.exp(r - solved.log_z) for r in ratios)
    assert np.mean(theirs / (theirs + 3)) == pytest.approx(np.mean(1 / (ours + 3)))
    se = math.sqrt(solved.at_posterior.var() / 3000 + solved.at_proposal.var() / 9000)
    assert abs(solved.log_z - log_z) < 4 * se < 0.08


def test_samples_that_do_not_overlap_have_no_bridge():
    assert solve_bridge(np.zeros(10), np.full(10, -np.inf), 10) is None


def test_both_proposals_are_right_and_warping_removes_skew():
    normal, warped = (bridge(RATES, trace_of(rate=rate_draws()), proposal=p) for p in ("normal", "warp3"))
    assert_right(normal, TRUTH)
    assert_right(warped, TRUTH)
    assert warped.se < normal.se


def test_a_proposal_of_the_users():
    assert_right(bridge(RATES, trace_of(rate=rate_draws()), reference=stats.expon(scale=0.8)), TRUTH)


def test_one_chain_is_enough():
    assert_right(bridge(RATES, trace_of(rate=rate_draws(chains=1, draws=2000))), TRUTH)


@pytest.mark.parametrize("proposal", ["normal", pytest.param("warp3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stickiness", [pytest.param(0.0, marks=pytest.mark.slow), 0.8])
def test_the_error_counts_autocorrelation(stickiness, proposal):
    scores, runs = [], 40
    for seed in range(runs):
        trace = trace_of(rate=rate_draws(seed, stickiness))
        with warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
            evidence = bridge(RATES, trace, proposal=proposal, check_modes=False, random_seed=1000 + seed)
        scores.append((evidence.log_z - TRUTH) / evidence.se)
    assert abs(np.mean(scores)) < 4 / math.sqrt(runs)
    assert 1e-4 < stats.chi2.cdf(np.sum(np.square(scores)), runs) < 1 - 1e-4


@cache
def sampled(sampler):
    with warnings.catch_warnings(action="ignore"):
        return pm.sample(
            1000,
            tune=300,
            chains=2,
            cores=1,
            model=RATES,
            nuts_sampler=sampler,
            random_seed=1,
            progressbar=False,
        )


@pytest.mark.parametrize(
    "sampler", ["pymc", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nutpie", "numpyro"))]
)
def test_a_trace_from_each_sampler_and_from_its_file(sampler, tmp_path):
    pytest.importorskip(sampler)
    direct = bridge(RATES, sampled(sampler))
    assert_right(direct, TRUTH)
    sampled(sampler).to_netcdf(tmp_path / "trace.nc", engine="h5netcdf")
    assert bridge(RATES, az.from_netcdf(tmp_path / "trace.nc", engine="h5netcdf")).log_z == direct.log_z


def test_bounds_that_depend_on_another_variable():
    with pm.Model() as model:
        pm.Binomial("y", 5, pm.Uniform("b", 0, pm.Uniform("a", 0, 1)), observed=2)
    mass, _ = integrate.quad(lambda b: -math.log(b) * stats.binom.pmf(2, 5, b), 0, 1)
    assert_right(bridge(model, chains_of(model)), math.log(mass))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_simplex(dtype):
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[2, 3, 5])
    draws = np.random.default_rng(0).dirichlet([3, 4, 6], (4, 1000)).astype(dtype)
    assert_right(bridge(model, trace_of(p=draws)), -math.log(66))


def test_a_discrete_latent():
    means, rng = np.array([-1.0, 0.5, 3.0]), np.random.default_rng(0)
    with pm.Model() as model:
        label = pm.Categorical("label", [0.2, 0.3, 0.5])
        pm.Normal("y", pm.Normal("x", pm.math.constant(means)[label]), observed=1.0)
    masses = [0.2, 0.3, 0.5] * stats.norm.pdf(1, means, math.sqrt(2))
    labels = rng.choice(3, (4, 1000), p=masses / masses.sum())
    trace = trace_of(label=labels, x=rng.normal((means[labels] + 1) / 2, math.sqrt(0.5)))
    assert_right(bridge(model, trace), math.log(masses.sum()))


def test_imputed_data():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Normal("y", pm.Normal("m"), observed=np.array([0.5, np.nan, 1.5, np.nan]))
    assert_right(
        bridge(model, chains_of(model)), stats.multivariate_normal.logpdf([0.5, 1.5], cov=np.eye(2) + 1)
    )


@pytest.mark.parametrize("proposal", ["normal", "warp3"])
def test_draws_rounded_onto_a_bound_still_count(proposal):
    with pm.Model() as model:
        pm.Binomial("y", 3, pm.Beta("p", 1, 0.2), observed=3)
    draws = np.random.default_rng(0).beta(4, 0.2, (4, 1000)).astype("float32")
    assert np.mean(draws == 1) > 0.03
    evidence = bridge(model, trace_of(p=draws), proposal=proposal)
    assert_right(evidence, special.betaln(4, 0.2) - special.betaln(1, 0.2))
    assert "rounded onto a bound" in evidence.notes[0]


def test_draws_saved_with_few_digits_are_flagged():
    with pm.Model() as model:
        pm.Beta("p", 4, 0.2)
    draws = np.random.default_rng(0).beta(4, 0.2, (4, 1000)).round(6)
    assert_flagged(model, trace_of(p=draws), "rounded_trace")


@pytest.mark.parametrize("seed", range(3))
def test_a_last_share_found_by_subtraction_is_flagged(seed):
    """Stick-breaking rounds a share to 0 near 1e-16, far above the least float."""
    with pm.Model() as model:
        pm.Dirichlet("p", np.full(3, 0.05))
    rng = np.random.default_rng(seed)
    first, second = rng.beta(0.05, 0.1, (4, 1000)), rng.beta(0.05, 0.05, (4, 1000))
    draws = np.stack([first, (1 - first) * second, (1 - first) * (1 - second)], axis=-1)
    with flagged("rounded_trace"):
        evidence = bridge(model, trace_of(p=draws))
    assert abs(evidence.log_z) < 4 * evidence.se


def test_a_rounded_draw_does_not_hide_a_trace_of_another_model():
    draws = np.random.default_rng(0).gamma(SHAPE + 1, 1 / RATE, (4, 1000, 4))
    draws[0, 0, 0] = 0
    assert_flagged(RATES, trace_of(rate=draws), "trace_drift")


@pytest.mark.parametrize("seed", range(4))
def test_a_trace_that_misses_a_funnels_neck_is_flagged(seed):
    rng = np.random.default_rng(seed)
    v = stats.norm.ppf(rng.uniform(0.07, 1, (4, 1000, 1)))
    x = np.concatenate([v, np.exp(v / 2) * rng.normal(size=(4, 1000, 3))], axis=2)
    assert_flagged(FUNNEL, trace_of(x=x), "missed_mass", "trace_drift", check_modes=False)


@pytest.mark.parametrize(("dim", "bend"), [(2, 0.0), (2, 0.5), (3, 0.0)])
def test_a_missed_neck_is_measured_whichever_way_the_funnel_points(dim, bend):
    rng, rotation = np.random.default_rng(0), stats.ortho_group.rvs(dim, random_state=0)

    def energy(x):
        v, rest = (rotation @ x)[0], (rotation @ x)[1:]
        return (v**2 / 2.25 + (dim - 1) * v + ((rest - bend * v**2) ** 2).sum() * pm.math.exp(-v)) / 2

    def trace_without(share):
        v = 1.5 * stats.norm.ppf(rng.uniform(share, 1, (4, 1000, 1)))
        rest = bend * v**2 + np.exp(v / 2) * rng.normal(size=(4, 1000, dim - 1))
        return trace_of(x=np.concatenate([v, rest], axis=2) @ rotation)

    with pm.Model() as model:
        pz.Energy("x", energy=energy, shape=dim)
    truth = dim / 2 * math.log(2 * math.pi) + math.log(1.5)
    assert_right(bridge(model, trace_without(0.0), check_modes=False), truth)
    with flagged("missed_mass"):
        evidence = bridge(model, trace_without(0.1), check_modes=False)
    assert abs(evidence.log_z - truth) < 4 * evidence.se


@pytest.mark.parametrize(("normals", "banana"), [(20, False), (0, True)])
def test_the_rest_of_a_model_does_not_hide_a_missed_neck(normals, banana):
    dim = 4 + normals
    rng, rotation = np.random.default_rng(0), stats.ortho_group.rvs(dim, random_state=0)
    bend, width = (1.0, 0.1) if banana else (0.0, 1.0)

    def energy(x):
        v, mouth, along, across, rest = *((rotation @ x)[i] for i in range(4)), (rotation @ x)[4:]
        funnel = v**2 / 2.25 + v + mouth**2 * pm.math.exp(-v)
        return (funnel + along**2 + ((across - bend * along**2) / width) ** 2 + (rest**2).sum()) / 2

    x = rng.normal(size=(4, 1000, dim))
    x[..., 0] = 1.5 * stats.norm.ppf(rng.uniform(0.1, 1, (4, 1000)))
    x[..., 1] *= np.exp(x[..., 0] / 2)
    x[..., 3] = bend * x[..., 2] ** 2 + width * x[..., 3]
    with pm.Model() as model:
        pz.Energy("x", energy=energy, shape=dim)
    with flagged("missed_mass"):
        evidence = bridge(model, trace_of(x=x @ rotation), check_modes=False)
    assert abs(evidence.log_z - dim / 2 * math.log(2 * math.pi) - math.log(1.5 * width)) < 4 * evidence.se


@pytest.mark.parametrize(
    ("count", "mouth", "bend"), [(5, 1, 0.0), pytest.param(4, 2, 1.0, marks=pytest.mark.slow)]
)
def test_several_slanted_necks_are_measured_together(count, mouth, bend):
    dim = count * (mouth + 1)
    rng, rotation = np.random.default_rng(0), stats.ortho_group.rvs(dim, random_state=0)

    def energy(x):
        z = (rotation @ x).reshape((count, mouth + 1))
        v, rest = z[:, 0], z[:, 1:] - bend * pm.math.sin(z[:, :1])
        return (v**2 / 2.25 + mouth * v + (rest**2).sum(axis=1) * pm.math.exp(-v)).sum() / 2

    v = 1.5 * stats.norm.ppf(rng.uniform(0.04, 1, (4, 1000, count, 1)))
    rest = bend * np.sin(v) + np.exp(v / 2) * rng.normal(size=(4, 1000, count, mouth))
    x = np.concatenate([v, rest], axis=-1).reshape(4, 1000, dim) @ rotation
    with pm.Model() as model:
        pz.Energy("x", energy=energy, shape=dim)
    with flagged("missed_mass"):
        evidence = bridge(model, trace_of(x=x), check_modes=False)
    assert abs(evidence.log_z - dim / 2 * math.log(2 * math.pi) - count * math.log(1.5)) < 4 * evidence.se


def test_a_stuck_chain_is_not_taken_for_a_neck():
    draws = rate_draws()
    draws[0] = 8.0
    trace, space, rng = trace_of(rate=draws), Space(RATES, integrable=True), np.random.default_rng(0)
    assert share_past(space.target(), read_trace(space, trace, rng), rng) == 0
    assert_flagged(RATES, trace, "not_mixed", check_modes=False)


def test_a_trace_of_other_data_is_refused():
    with pytest.raises(pz.PymcZError, match="other data: its 'y'"):
        bridge(rates(COUNTS + 1), sampled("pymc"))


def test_a_trace_of_another_prior_is_flagged():
    assert_flagged(rates(prior_shape=2.0), sampled("pymc"), "trace_drift")


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        (trace_of(other=rate_draws()), "no draws of 'rate'"),
        (trace_of(rate=rate_draws()[..., :3]), r"shape \(3,\) in the trace"),
        (trace_of(rate=rate_draws() - 0.5), "no density under this model"),
        (trace_of(rate=rate_draws() * np.nan), "NaN"),
        (trace_of(rate=rate_draws(draws=5)), "at least 12 draws"),
        (make_trace({"prior": trace_groups(trace_of(rate=rate_draws()))["posterior"]}), "posterior group"),
        ({"rate": rate_draws()}, "posterior group"),
        (None, "needs a trace"),
    ],
)
def test_a_trace_that_cannot_be_used_is_refused(trace, cause):
    with pytest.raises(pz.PymcZError, match=cause):
        bridge(RATES, trace)


def test_chains_that_disagree_are_flagged():
    draws = np.sort(rate_draws().reshape(-1, 4), axis=0).reshape(4, 1000, 4)
    assert_flagged(RATES, trace_of(rate=np.random.default_rng(0).permuted(draws, axis=1)), "not_mixed")


def test_chains_that_differ_only_in_spread_are_flagged_unless_annealing_clears_them():
    """Two chains hold the middle of the posterior and two its tails, so that together they are right."""
    draws = rate_draws().reshape(-1, 4)
    distances = np.abs(stats.rankdata(draws[:, 0]) - len(draws) / 2)
    draws = draws[np.argsort(distances > np.median(distances), kind="stable")].reshape(4, -1, 4)
    assert_flagged(RATES, trace := trace_of(rate=draws), "not_mixed", check_modes=False)
    assert_right(annealed := bridge(RATES, trace), TRUTH)
    assert "R-hat" in annealed.notes[-1]


def test_chains_that_never_moved_are_flagged_and_set_aside():
    trace = trace_of(rate=np.ones((4, 200, 4)))
    assert_flagged(RATES, trace, "trace_drift", "not_mixed", "poor_overlap")
    assert_right(front_door(RATES, trace), TRUTH, "ais")


def test_many_divergences_are_flagged_if_no_search_clears_them_and_a_few_are_noted():
    order = np.arange(4000).reshape(4, 1000)
    trace = trace_of(order < 100, rate=rate_draws())
    (problem,) = assert_flagged(RATES, trace, "divergences", check_modes=False).problems
    assert problem.value == 100 / 4000 > problem.limit
    assert "2 divergences" in bridge(RATES, trace_of(order < 2, rate=rate_draws())).notes[0]


def test_divergences_at_a_wall_are_cleared_by_annealing():
    with pm.Model() as model:
        pm.Potential("inside", pm.math.switch((pm.Flat("x", shape=3) ** 2).sum() < 1, 0.0, -np.inf))
    evidence = bridge(model, trace := chains_of(model))
    assert_right(evidence, math.log(4 * math.pi / 3))
    assert "diverged" in evidence.notes[-1]
    assert bridge(model, trace, cores=1).log_z == evidence.log_z


def test_divergences_that_hide_a_neck_are_not_cleared():
    rng = np.random.default_rng(0)
    v = stats.norm.ppf(rng.uniform(0.07, 1, (4, 1000, 1)))
    x = np.concatenate([v, np.exp(v / 2) * rng.normal(size=(4, 1000, 3))], axis=2)
    assert_flagged(FUNNEL, trace_of(v[..., 0] < -1.3, x=x), "divergences")


def test_a_poor_overlap_is_cured_by_annealing():
    """Exact draws of a shell that is too thin for any normal."""
    rng, width = np.random.default_rng(0), 0.002
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: (((x**2).sum() - 1) / width) ** 2 / 2, shape=2)
    radius, angle = np.sqrt(rng.normal(1, width, (4, 1000, 1))), rng.uniform(0, 2 * np.pi, (4, 1000))
    trace = trace_of(x=radius * np.stack([np.cos(angle), np.sin(angle)], axis=2))
    assert_flagged(model, trace, "poor_overlap", "imprecise", reference=stats.norm(), check_modes=False)
    evidence = bridge(model, trace, check_modes=False)
    assert_right(evidence, math.log(math.pi * width * math.sqrt(2 * math.pi)))
    assert "annealed" in evidence.notes[-1]


def test_a_sound_trace_is_not_annealed():
    assert not bridge(RATES, trace_of(rate=rate_draws())).notes


def test_the_error_grows_with_the_share_that_the_proposal_does_not_reach():
    with pm.Model() as model:
        pm.Cauchy("x", 0, 1, shape=3)
    trace = trace_of(x=np.random.default_rng(0).standard_cauchy((4, 1000, 3)))
    heavy = bridge(model, trace, target_se=1.0)  # so loose that it is not annealed
    light = bridge(RATES, trace_of(rate=rate_draws()))
    assert abs(heavy.log_z) < 4 * heavy.se
    assert_right(bridge(model, trace), 0.0)
    assert heavy.se_parts["tail"] > 5 * light.se_parts["tail"] > 0


def test_a_spike_in_the_core_of_the_traces_mode_is_found():
    def energy(x):
        return -pm.math.logaddexp(-(x**2).sum() / 2, 7 * math.log(20) - 200 * ((x - 0.3) ** 2).sum())

    with pm.Model() as model:
        pz.Energy("x", energy=energy, shape=7)
    assert_flagged(model, trace_of(x=np.random.default_rng(0).normal(size=(4, 1000, 7))), "missed_mass")


def test_a_trace_in_one_of_two_modes_is_flagged_and_the_front_door_anneals():
    with pm.Model() as model:
        pm.Mixture("x", [0.7, 0.3], [pm.MvNormal.dist(np.full(3, mu), np.eye(3)) for mu in (-6.0, 6.0)])
    trace = trace_of(x=np.random.default_rng(0).normal(-6, 1, (4, 1000, 3)))
    one_mode = assert_flagged(model, trace, "missed_mass")
    assert abs(one_mode.log_z - math.log(0.7)) < 4 * one_mode.se
    evidence = front_door(model, trace)
    assert_right(evidence, 0.0, "ais")
    assert "set aside" in evidence.notes[0]
    assert one_mode.problems[0].code == "missed_mass"


def test_the_front_door_bridges_a_healthy_trace():
    assert_right(front_door(RATES, trace_of(rate=rate_draws())), TRUTH)


@pytest.mark.parametrize("draws", [3, 20])
def test_the_front_door_anneals_past_a_short_trace(draws):
    evidence = front_door(RATES, trace_of(rate=rate_draws(draws=draws)))
    assert_right(evidence, TRUTH, "smc" if evidence.method == "smc" else "ais")  # the pilots choose
    assert "set aside" in evidence.notes[0]


def test_a_missed_mode_too_small_to_flag_still_enters_the_error():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.988, 0.012], [0, 15], 1)
    with warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
        evidence = bridge(model, trace_of(x=np.random.default_rng(0).normal(size=(4, 1000))))
    assert evidence.log_z == pytest.approx(math.log(0.988), abs=0.003)
    assert abs(evidence.log_z) < 4 * evidence.se


def test_a_heavy_tail_does_not_hide_a_missed_mode():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-6, 6], 1)
        pm.Cauchy("wild", 0, 1)
    idata = trace_of(x=rng.normal(6, 1, (4, 1000)), wild=rng.standard_cauchy((4, 1000)))
    evidence = pz.estimate_z(model, idata=idata, random_seed=1, progressbar=False)
    assert evidence.method == "ais"
    assert_flagged(model, idata, "missed_mass")
    assert abs(evidence.log_z) < 4 * evidence.se


def test_a_trace_that_was_resampled_from_few_draws():
    draws = np.random.default_rng(0).choice(
        np.random.default_rng(1).gamma(SHAPE, 1 / RATE, (300, 4)), (4, 1000)
    )
    with flagged("resampled_trace"):
        pz.bridge(RATES, idata=trace_of(rate=draws), random_seed=1, progressbar=False)
