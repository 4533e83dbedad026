"""`estimate_z` on models with structure: the right answer, by the reduction that their mathematics allows."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import applied_models as applied
import applied_variants as variants
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp
from verdicts import codes

import pymc_z as pz
from pymc_z import compat
from pymc_z.errors import InputError, SamplingError
from pymc_z.evidence.driver import Effort
from pymc_z.evidence.reduced.routes import Routes
from pymc_z.graph.space import Space
from pymc_z.structure import fields
from pymc_z.structure.curvature import Form, form_in, has_steps
from pymc_z.structure.density import read

CLOSED, LAPLACE, GROUPS = "in closed form", "by a Laplace approximation", "independent groups"
DRAWN, SUMMED = "adaptive importance sampling.", "Summed out"


def estimated(model, **options):
    return pz.estimate_z(model, random_seed=0, progressbar=False, **options)


def case(known, size, how, *marks):
    return pytest.param(known, size, how, id=known.name, marks=marks)


def posterior_of(evidence):
    return compat.trace_groups(evidence.idata)["posterior"]


@pytest.mark.parametrize(
    ("known", "size", "how"),
    [
        case(applied.latent_gp, 25, CLOSED),
        case(applied.volatility, 60, LAPLACE),
        case(applied.spike_and_slab, 60, CLOSED),
        case(applied.scanned_ode, 30, DRAWN),
        case(variants.centred, 20, CLOSED),
        case(variants.logistic_intercepts, 60, GROUPS),
        case(variants.coupled_groups, 40, LAPLACE),
        case(variants.one_factor, 100, CLOSED),
        case(variants.n_mixture, 20, SUMMED),
        *(case(known, None, "", pytest.mark.slow) for known in applied.APPLIED + variants.VARIANTS),
    ],
)
def test_the_answer_and_the_wording_of_its_reduction(known, size, how):
    model, log_z, error = known() if size is None else known(size)
    evidence = estimated(model)
    assert evidence.se <= 0.05
    assert evidence.log_z == pytest.approx(log_z, abs=4 * np.hypot(evidence.se, error))
    assert how in " ".join(evidence.notes)
    assert {rv.name for rv in model.free_RVs} <= set(posterior_of(evidence))


Y = np.random.default_rng(0).normal(1, 2, 30)


@cache
def normal_means():
    """With log Z, and each mean's posterior mean and variance."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, pm.HalfNormal("tau", 2), shape=Y.size), 1, observed=Y)
    tau = np.linspace(0.005, 10, 1000)[:, None]
    log_p = stats.norm.logpdf(Y, 0, np.hypot(tau, 1)).sum(axis=1) + stats.halfnorm.logpdf(tau[:, 0], 0, 2)
    weights, kept = np.exp(log_p - logsumexp(log_p)), tau**2 / (1 + tau**2)
    mean = weights @ (kept * Y)
    return (
        model,
        logsumexp(log_p) + np.log(tau[1, 0] - tau[0, 0]),
        mean,
        weights @ (kept + (kept * Y) ** 2) - mean**2,
    )


def test_the_draws_of_what_was_integrated_out_follow_the_posterior():
    model, _, mean, variance = normal_means()
    draws = posterior_of(estimated(model))["mean"].to_numpy().reshape(-1, Y.size)
    scores = (draws - mean) / np.sqrt(variance)
    assert np.abs(scores.mean(axis=0)).max() < 4.5 / len(draws) ** 0.5
    assert np.abs(scores.var(axis=0) - 1).max() < 4.5 * (2 / len(draws)) ** 0.5


class Pickling(ThreadPoolExecutor):
    def submit(self, function, /, *arguments):
        return super().submit(*pickle.loads(pickle.dumps((function, *arguments))))


def test_a_seed_gives_one_result_wherever_it_runs(tmp_path):
    model = variants.logistic_intercepts.model(40)
    with Pickling(2) as executor:
        ways = [{"cores": 1}, {"cores": 2}, {"executor": executor}, *[{"checkpoint": tmp_path / "run"}] * 2]
        assert len({estimated(model, **way).log_z for way in ways}) == 1


def test_a_trace_is_used_and_a_wrong_one_refused():
    model, log_z, *_ = normal_means()
    trace = estimated(model).idata
    evidence = estimated(model, idata=trace)
    assert evidence.method == "importance"
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)
    with pytest.raises(InputError):
        estimated(variants.centred.model(20), idata=trace)


def test_log_z_follows_new_data_and_new_groups():
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        group, y = pm.Data("group", np.arange(40) % 20), pm.Data("data", np.zeros(40))
        pm.Normal("y", pm.Normal("effect", shape=20)[group], 1, observed=y)
    for _ in range(2):
        pm.set_data({"group": (g := rng.integers(20, size=40)), "data": (d := rng.normal(size=40))}, model)
        log_z = stats.multivariate_normal.logpdf(d, cov=np.eye(40) + (g[:, None] == g))
        assert estimated(model).log_z == pytest.approx(log_z, abs=1e-8)


@pytest.mark.parametrize("budget", [300, 3000, 8000, 12_000, 16_000])
def test_any_budget_gives_a_result_that_is_right_or_flagged(budget):
    model, log_z, *_ = normal_means()
    with warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
        evidence = estimated(model, max_evaluations=budget)
    assert "out_of_evaluations" in codes(evidence) or abs(evidence.log_z - log_z) < 4 * evidence.se


def test_an_infinite_z_is_refused():
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: pt.softplus(x).sum(), shape=20)
    with pytest.raises(SamplingError):
        estimated(model)


def groups_log_z(log_group, locations, scales, effects):
    """Over a normal location, a half-normal scale and each group's normal effect, by grids."""
    each = log_group(effects)[:, None, None] + stats.norm.logpdf(
        effects, locations[:, None, None], scales[:, None]
    )
    log_p = (logsumexp(each, axis=-1) + np.log(np.diff(effects)[0])).sum(axis=0)
    log_p += stats.norm.logpdf(locations)[:, None] + stats.halfnorm.logpdf(scales)
    return logsumexp(log_p) + np.log(np.diff(locations)[0] * np.diff(scales)[0])


def risks_with_a_wall():
    """Probabilities on a log link. The field that suits one scale has no density at another."""
    rng = np.random.default_rng(0)
    y = rng.binomial(400, np.exp(np.minimum(rng.normal(-0.5, 0.35, 24), -0.01)))
    with pm.Model() as model:
        log_risk = pm.Normal("location") + pm.HalfNormal("scale") * pm.Normal("z", shape=y.size)
        pm.Binomial("y", 400, pt.exp(log_risk), observed=y)
    grids = np.linspace(-1, 0.6, 50), np.linspace(0.1, 1.2, 40), np.linspace(-2, 0, 401)[:-1] + 0.0025
    return model, groups_log_z(lambda effects: stats.binom.logpmf(y[:, None], 400, np.exp(effects)), *grids)


def shrunken_outlier():
    """A narrow prior with heavy tails. One mean has its main mode at its datum, far from any prior draw."""
    y, grid = np.append(np.zeros(13), 8.0), np.linspace(-8, 16, 48_001)
    with pm.Model() as model:
        pm.Normal("y", pm.StudentT("mean", nu=4, sigma=0.03, shape=y.size), 1, observed=y)
    each = stats.norm.logpdf(y[:, None], grid) + stats.t.logpdf(grid, 4, scale=0.03)
    return model, np.sum(logsumexp(each, axis=1) + np.log(grid[1] - grid[0]))


def suppressors():
    """Six of 12 columns explain the rows together, and fewer of them explain next to nothing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 12))
    x[:, 5] = 0.05 * x[:, 5] - x[:, :5].sum(axis=1)
    y = 5 * x[:, :6].sum(axis=1) + rng.normal(0, 0.1, 200)
    with pm.Model() as model:
        pm.Normal(
            "y", x @ (pm.Bernoulli("on", 0.2, shape=12) * pm.Normal("b", 0, 5, shape=12)), 0.1, observed=y
        )
    on = (np.arange(2**12)[:, None] >> np.arange(12)) & 1
    precision, pull = 2500 * x.T @ x * on[:, :, None] * on[:, None] + np.eye(12), 500 * on * (x.T @ y)
    log_p = np.sum(pull * np.linalg.solve(precision, pull[..., None])[..., 0], axis=1) / 2
    log_p += stats.bernoulli.logpmf(on, 0.2).sum(axis=1) - np.linalg.slogdet(precision)[1] / 2
    return model, logsumexp(log_p) + stats.norm.logpdf(y, 0, 0.1).sum()


def spikes_beside_a_field():
    """Half of each coefficient's prior is far narrower than its likelihood, and half far wider."""
    y = np.array([3.0, 3.5])
    with pm.Model() as model:
        b = pm.NormalMixture("b", [0.5, 0.5], 0, [1e-6, 100], shape=2)
        pm.Normal("y", b, 1, observed=y)
        pm.Normal("v", pm.Normal("u", b[0], shape=20) - b[0], 1, observed=np.zeros(20))
    each = (stats.norm.pdf(y) + stats.norm.pdf(y, 0, np.hypot(1, 100))) / 2
    return model, np.log(each).sum() + 20 * stats.norm.logpdf(0, 0, 2**0.5)


TRAPS = [risks_with_a_wall, shrunken_outlier, suppressors, spikes_beside_a_field]


@pytest.mark.parametrize("trap", TRAPS)
def test_a_reduction_that_would_lose_mass_is_right_or_set_aside(trap):
    (model, log_z), notes = trap(), []
    space, effort = Space(model, integrable=True).as_written(), Effort(0.02, 10**7)
    sound = [
        e for e in Routes(space, effort, None, np.random.default_rng(0), notes).estimates() if not e.problems
    ]
    assert sound or notes
    assert all(abs(estimate.log_z - log_z) < 4 * estimate.se for estimate in sound)


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS)
def test_such_a_model_comes_out_right(trap):
    model, log_z = trap()
    evidence = estimated(model)
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


@pytest.mark.parametrize("size", [20, 100])
def test_a_field_with_heavy_tails_is_set_aside(size):
    """Draws from a normal, or a lattice, come out low by a few of their own errors."""
    with pm.Model() as model:
        pm.StudentT("x", nu=3, shape=size)
    space, notes = Space(model, integrable=True).as_written(), []
    assert not list(Routes(space, Effort(0.02, 10**7), None, np.random.default_rng(0), notes).estimates())
    assert "heavy tails" in notes[0]


def test_peaks_made_of_rounding_do_not_end_the_search():
    """Far out, the Beta's log normaliser is a difference of numbers near 1e30."""
    rng = np.random.default_rng(3)
    y = rng.binomial(30, rng.beta(2, 12, 71))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean"), pt.exp(pm.Exponential("log_size", 1 / 1.5))
        pm.Binomial("y", 30, pm.Beta("rate", mean * size, (1 - mean) * size, shape=y.size), observed=y)
    means, logs = np.linspace(0.05, 0.3, 51)[:, None], np.linspace(0.5, 9, 171)
    log_p = stats.betabinom.logpmf(y[:, None, None], 30, means * np.exp(logs), (1 - means) * np.exp(logs))
    log_z = logsumexp(log_p.sum(axis=0) + stats.expon.logpdf(logs, scale=1.5)) + np.log(0.005 * 0.05)
    evidence = estimated(model)
    assert evidence.method == "importance"
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def test_a_constraint_on_the_outer_variables_is_no_failure():
    with pm.Model() as model:
        shift = pm.Normal("shift") * pm.HalfNormal("size")
        pm.Potential("positive", pt.switch(model["size"] > 1, 0.0, -np.inf))
        pm.Normal("y", pm.Normal("mean", shift, shape=Y.size), 1, observed=Y)
    sizes = np.linspace(1, 8, 1401)[:-1] + 0.0025
    each = [stats.multivariate_normal.logpdf(Y, cov=2 * np.eye(Y.size) + size**2) for size in sizes]
    evidence = estimated(model, prior=[])
    assert evidence.method == "importance"
    log_z = logsumexp(each + stats.halfnorm.logpdf(sizes)) + np.log(0.005)
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def density_of(potential, size=10):
    with pm.Model() as model:
        pm.Potential("p", potential(pm.Normal("x", shape=size), pm.Normal("s")).sum())
    return read(Space(model, integrable=True).as_written())


MATRIX, INDEX = np.random.default_rng(2).normal(size=(10, 10)), np.arange(10) // 2
FORMS = {
    "scaled square": (Form.QUADRATIC, lambda x, s: -(((x[INDEX] - s) / pt.exp(s)) ** 2)),
    "quadratic form": (Form.QUADRATIC, lambda x, s: -x @ (MATRIX @ MATRIX.T) @ x),
    "sum of steps": (Form.QUADRATIC, lambda x, s: -pt.sqr(pt.cumsum(x) * s - 1)),
    "counts": (Form.BENT, lambda x, s: pm.logp(pm.Poisson.dist(pt.exp(x + s)), INDEX)),
    "overdispersed": (Form.BENT, lambda x, s: pm.logp(pm.NegativeBinomial.dist(pt.exp(x), pt.exp(s)), INDEX)),
    "probit": (Form.BENT, lambda x, s: pm.logp(pm.Bernoulli.dist(pm.math.invprobit(x)), INDEX > 1)),
    "heavy tails": (Form.HEAVY, lambda x, s: pm.logp(pm.StudentT.dist(4, x), INDEX)),
    "ordinal": (Form.BENT, lambda x, s: pm.logp(pm.OrderedLogistic.dist(x, [-1.0, 1.0]), INDEX % 3)),
    "stopping ratio": (Form.BENT, lambda x, s: pt.log(pt.prod(1 - pt.sigmoid(x[:, None] - INDEX), axis=1))),
    "bump beside a normal's tail": (
        Form.WILD,
        lambda x, s: pt.switch(x > 0, pt.log(pt.erfcx(x) + pt.exp(9 - 400 * (x - 5) ** 2)), -x),
    ),
    "sum of zero": (Form.QUADRATIC, lambda x, s: pm.logp(pm.ZeroSumNormal.dist(shape=10), x - x.mean())),
    "mixture": (Form.WILD, lambda x, s: pt.logaddexp(-(x**2), -1e8 * x**2 + 9)),
    "wave": (Form.WILD, lambda x, s: pt.cos(x)),
    "step": (Form.WILD, lambda x, s: pt.switch(x > 3, 50.0, 0.0)),
    "counted steps": (Form.WILD, lambda x, s: 50.0 * (x > 3)),
    "quartic": (Form.WILD, lambda x, s: -((x**2 - 1) ** 2)),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_graph_shows_where_a_peak_could_hide(name):
    form, potential = FORMS[name]
    density = density_of(potential)
    assert form_in(density, density.parts[:1]) == form


def test_a_censored_normal_hides_no_peak():
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("x", shape=10)), 0, 4, observed=INDEX.astype(float))
    density = read(Space(model, integrable=True))
    assert form_in(density, density.parts) == Form.BENT


def test_a_scale_is_never_in_the_field_that_it_scales():
    density = density_of(lambda x, s: INDEX * x * pt.exp(s) - pt.exp(x * pt.exp(s)))
    assert [part.name for part in fields.latent_field(density).parts] == ["x"]


@pytest.mark.parametrize(
    ("potential", "expected"),
    [
        (lambda x, s: pt.switch(np.arange(10) > s, x, -x), True),
        (lambda x, s: x * pt.floor(s), True),
        (lambda x, s: pm.logp(pm.Normal.dist(x, pt.exp(s + x)), INDEX), False),
    ],
    ids=["change point", "floor", "parameter check"],
)
def test_steps_in_an_outer_variable_are_seen(potential, expected):
    density = density_of(potential)
    assert has_steps(density, density.parts[1:]) == expected
