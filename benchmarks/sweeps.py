"""Sweeps against closed forms: what 20 values cost beside one estimate, and whether their errors are honest.

python sweeps.py                      # the cost of each case, warm and with compiling
python sweeps.py --seeds 10           # coverage
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from lattices import kaufman, torus
from scipy import stats
from scipy.special import gammaln, log_ndtr, logsumexp

import pymc_z as pz

SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])  # Cushny and Peebles (1905)


@dataclass
class Case:
    """``model`` has a pm.Data called "v". ``truth`` gives, for one value, entries of the table by column."""

    model: pm.Model
    values: np.ndarray
    truth: Callable[[float], dict[str, float]]
    options: dict = field(default_factory=dict)
    var_names: tuple[str, ...] = ()

    def swept(self, seed, **options):
        options = self.options | {"var_names": self.var_names, "progressbar": False} | options
        return pz.sweep("v", self.values, model=self.model, random_seed=seed, **options)

    def errors(self, table):
        """In standard errors, by column."""
        truths = [self.truth(value) for value in table.index]
        se = {column: table["se" if column == "log_z" else f"{column}_se"] for column in truths[0]}
        return {c: ((table[c] - [truth[c] for truth in truths]) / se[c]).to_numpy() for c in se}


def t_test_log_z(y, width):
    """With a flat prior on log σ². A Cauchy prior on δ is a normal one whose variance g is inverse gamma."""
    n = len(y)

    def given(g):
        squares = y @ y - y.sum() ** 2 * g / (1 + n * g)
        return gammaln(n / 2) - n / 2 * np.log(np.pi * squares) - np.log1p(n * g) / 2

    if not width:
        return given(0.0)
    log_g = np.linspace(-30, 50, 8001)
    log_prior = stats.invgamma.logpdf(np.exp(log_g), 0.5, scale=width**2 / 2) + log_g
    return logsumexp(log_prior + given(np.exp(log_g))) + np.log(log_g[1] - log_g[0])


def t_test_model(y, effect=True):
    with pm.Model() as model:
        sigma = pm.math.exp(pm.Flat("log_variance") / 2)
        delta = pm.Cauchy("delta", 0, pm.Data("v", 2**-0.5)) if effect else 0
        pm.Normal("y", delta * sigma, sigma, observed=y)
    return model


def t_test(values=None):
    values = np.linspace(0.1, 2, 20) if values is None else values
    return Case(
        t_test_model(SLEEP), values, lambda v: {"log_z": t_test_log_z(SLEEP, v)}, {"allow_improper": True}
    )


def vast_t_test():
    return t_test(np.geomspace(0.01, 100, 20))


def regression_data(rows=60, columns=6):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    return x, x @ rng.normal(0, 0.3, columns) + rng.normal(size=rows)


def regression_truth(x, y, width):
    covariance = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / width**2)
    log_z = stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + width**2 * x @ x.T)
    return {"log_z": log_z, "b[0]_mean": (covariance @ x.T @ y)[0], "b[0]_var": covariance[0, 0]}


def regression(centred=True):
    x, y = regression_data()
    with pm.Model() as model:
        v = pm.Data("v", 1.0)
        b = pm.Normal("b", 0, v, shape=6) if centred else pm.Deterministic("b", v * pm.Normal("z", shape=6))
        pm.Normal("y", x @ b, 1, observed=y)
    return Case(model, np.geomspace(0.01, 100, 20), lambda v: regression_truth(x, y, v), var_names=("b",))


def non_centred():
    return regression(centred=False)


def mixed(of_slope=True, centred=True):
    """40 groups of 8 rows. The prior of the slope, or else that of the groups' scale, is swept."""
    rng, group = np.random.default_rng(2), np.repeat(np.arange(40), 8)
    x = rng.normal(size=group.size)
    y = 0.2 * x + rng.normal(0, 0.6, 40)[group] + rng.normal(size=group.size)
    with pm.Model() as model:
        v = pm.Data("v", 1.0)
        slope, tau = pm.Normal("slope", 0, v if of_slope else 1), pm.HalfNormal("tau", 1 if of_slope else v)
        u = pm.Normal("u", 0, tau, shape=40) if centred else tau * pm.Normal("z", shape=40)
        pm.Normal("y", slope * x + u[group], pm.HalfNormal("sigma", 2), observed=y)
    taus, sigmas = np.geomspace(1e-5, 4, 1200)[:, None], np.geomspace(0.6, 2, 200)
    shrunk = taus**2 / (sigmas**2 + 8 * taus**2)

    def form(a, b):
        return (a @ b - shrunk * (np.bincount(group, a) @ np.bincount(group, b))) / sigmas**2

    def truth(v):
        width, scale = (v, 1) if of_slope else (1, v)
        gain = 1 + width**2 * form(x, x)
        log_det = 320 * np.log(2 * np.pi * sigmas**2) + 40 * np.log1p(8 * taus**2 / sigmas**2) + np.log(gain)
        log_p = -(log_det + form(y, y) - width**2 * form(x, y) ** 2 / gain) / 2
        log_p += stats.halfnorm.logpdf(taus, 0, scale) + stats.halfnorm.logpdf(sigmas, 0, 2)
        cell = np.log(taus[1, 0] / taus[0, 0]) * np.log(sigmas[1] / sigmas[0])
        return {"log_z": logsumexp(log_p + np.log(taus * sigmas * cell))}

    return Case(model, np.geomspace(0.05, 5, 20), truth)


def mixed_non_centred():
    return mixed(centred=False)


def mixed_scale():
    return mixed(of_slope=False)


def lattice(side=16):
    edges = torus(side)
    with pm.Model() as model:
        spins = pz.Ising("s", 0, 1 / pm.Data("v", 2.3), edges=edges)
        pm.Deterministic("energy", -pt.sum(spins[edges[:, 0]] * spins[edges[:, 1]]))

    def truth(temperature, step=1e-4):
        below, at, above = (kaufman(side, 1 / temperature + k * step) for k in (-1, 0, 1))
        slope, curvature = (above - below) / (2 * step), (above - 2 * at + below) / step**2
        return {"log_z": at, "energy_mean": -slope, "energy_var": curvature}

    return Case(model, np.linspace(1.5, 3.5, 20), truth, var_names=("energy",))


def uniform():
    """The support changes with the value."""
    with pm.Model() as model:
        v = pm.Data("v", 1.0)
        pm.Normal("y", pm.Uniform("x", -v, v, shape=3), 0.5, observed=(y := np.array([0.3, -0.8, 1.1])))

    def truth(v):
        masses = stats.norm.cdf(v, y, 0.5) - stats.norm.cdf(-v, y, 0.5)
        return {"log_z": np.log(masses / (2 * v)).sum()}

    return Case(model, np.geomspace(0.1, 30, 20), truth)


def truncated():
    """The prior's mass changes with the value, and so does its support in PyMC's coordinates."""
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("above", pt.switch(x > pm.Data("v", 0.0), 0, -np.inf))
        pm.Normal("y", x, 1, observed=1.0)

    def truth(v):
        return {"log_z": stats.norm.logpdf(1, 0, 2**0.5) + log_ndtr((0.5 - v) * 2**0.5) - log_ndtr(-v)}

    return Case(model, np.linspace(-2, 2, 20), truth, {"prior": ["above"]})


def ordered():
    """The prior's mass changes with the value."""
    with pm.Model() as model:
        order = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
        x = pm.Normal("x", [-0.5, 0.5], pm.Data("v", 1.0), **order)
        pm.Normal("y", x, 1, observed=(y := np.array([0.4, 0.1])))

    def truth(v):
        gap, variance = (1 + v**2 * (y[1] - y[0])) / (1 + v**2), 2 * v**2 / (1 + v**2)
        free = stats.norm.logpdf(y, [-0.5, 0.5], np.hypot(1, v)).sum()
        return {"log_z": free + log_ndtr(gap / variance**0.5) - log_ndtr(1 / v / 2**0.5)}

    return Case(model, np.geomspace(0.2, 5, 20), truth)


def two_peaks(values, width, log_height):
    """The likelihood has narrow peaks at 0 and 6. The prior's width and the second's height depend on v."""
    with pm.Model() as model:
        v = pm.Data("v", 1.0)
        peaks = pm.logp(pm.Normal.dist([0, 6], 0.2), pm.Normal("x", 0, width(v)))
        pm.Potential("peaks", pt.logaddexp(peaks[0], peaks[1] + log_height(v)))
        pm.Normal("y", pm.Normal("rest", shape=2), 1, observed=[0, 0])

    def truth(v):
        near, far = stats.norm.logpdf([0, 6], 0, np.hypot(width(v), 0.2))
        return {"log_z": np.logaddexp(near, far + log_height(v)) - np.log(4 * np.pi)}

    return Case(model, values, truth)


def bimodal():
    """As the prior widens, the mass moves to the far peak."""
    return two_peaks(np.geomspace(0.3, 10, 20), lambda v: v, lambda v: 4)


def passing_mode():
    """The far peak has mass at neither end."""
    return two_peaks(np.linspace(-5, 7, 20), lambda v: 5, lambda v: 2 - v**2)


TIMED = [t_test, vast_t_test, regression, non_centred, mixed, mixed_non_centred, mixed_scale, lattice]
CASES = {case.__name__: case for case in [*TIMED, uniform, truncated, ordered, bimodal, passing_mode]}


def timed(call, *arguments, **options):
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def cost(name):
    """Each side's first call is on a model built for it. A single estimate is at the middle values."""
    single, swept = CASES[name](), CASES[name]()

    def one(value):
        pm.set_data({"v": value}, model=single.model)
        return timed(
            pz.estimate_z, single.model, random_seed=0, cores=1, progressbar=False, **single.options
        )[1]

    cold, new_value, same_value = map(one, single.values[[9, 10, 10]])
    (_, first), (result, second) = (timed(swept.swept, seed, cores=1) for seed in (0, 1))
    seconds = (
        cold,
        first,
        first / cold,
        new_value,
        second,
        second / new_value,
        same_value,
        second / same_value,
    )
    print(
        f"| `{name}`",
        result.estimates,
        f"{result.table['se'].max():.3f}",
        *(f"{s:.2f}" for s in seconds),
        sep=" | ",
    )


def coverage(name, seeds):
    case = CASES[name]()
    results, seconds = timed(lambda: [case.swept(seed, cores=1) for seed in range(seeds)])
    errors = [case.errors(result.table[result.table["reliable"]]) for result in results]
    rows, estimates = sum(r.table["reliable"].sum() for r in results), np.mean([r.estimates for r in results])
    largest = max(result.table["se"].max() for result in results)
    for column in errors[0]:
        z = np.abs(np.concatenate([own[column] for own in errors]))
        print(
            f"| `{name}` | {column} | {rows} | {estimates:.1f} | {largest:.3f} | {np.mean(z < 1.96):.0%} | "
            f"{np.sqrt(np.mean(z**2)):.2f} | {z.max():.1f} | {seconds / seeds:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pz.ReliabilityWarning)
    if arguments.seeds:
        print("Case, column, reliable rows, estimates, largest se, 95% coverage, RMS z, worst z, seconds")
        for name in arguments.cases or CASES:
            coverage(name, arguments.seeds)
    else:
        for case in uniform(), mixed(), lattice(6):  # Numba loads its kernels
            case.swept(0, cores=1)
        print(
            "Case, estimates, largest se; one, the sweep and their ratio, with compiling; the same compiled,"
        )
        print("at a new value; one repeated at the same value, and that ratio")
        for name in arguments.cases or [case.__name__ for case in TIMED]:
            cost(name)
