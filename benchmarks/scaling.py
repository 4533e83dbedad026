"""The engine's speed beside JAX's vmap, and how it scales with threads, particles, rows and parameters."""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
import warnings
from functools import cache, partial
from timeit import timeit

import numpy as np
import pandas as pd
import pymc as pm
from applied_models import APPLIED
from estimators import MODELS, built
from known_models import LOG_2PI, log_integral
from scipy import stats

import pymc_z as pz
from pymc_z.evidence.block_runner import BlockRunner
from pymc_z.evidence.exploration import explore, fitted_space
from pymc_z.evidence.integrand import integrand_of
from pymc_z.graph.space import Space
from pymc_z.montecarlo import pilot
from pymc_z.runtime.blocks import threads

APPLIED_MODELS = {known.name: known for known in APPLIED}
QUIET = {"random_seed": 1, "progressbar": False}


def in_turn(runs):
    return [timeit(run, "gc.enable()", number=1) for run in runs]


def medians(runs, repeats):
    """Each is run in turn, once more than it is timed."""
    return np.median([in_turn(runs) for _ in range(repeats + 1)][1:], axis=0)


def show(rows):
    print(pd.DataFrame(rows).set_index("model").to_string(float_format="{:.3g}".format), "\n", flush=True)


def density(name, particles=8192):
    """The same density of the same flat vector, as PyMC hands it to JAX samplers."""
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    model = built(name)[0]
    space, log_p = Space(model, integrable=False), get_jaxified_logp(model)
    theirs = jax.jit(jax.vmap(jax.value_and_grad(lambda x: log_p([s.cut_from(x) for s in space.slots]))))
    x = space.initial + np.random.default_rng(0).normal(0, 0.3, (particles, space.dim))
    ours, on_device = space.target().density, jax.device_put(x)
    for mine, other in zip(ours(x), theirs(on_device), strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-8, atol=1e-8)
    with threads(None):
        seconds = medians([lambda: ours(x), lambda: jax.block_until_ready(theirs(on_device))], 21)
    nanoseconds = seconds / particles * 1e9
    return {"model": name, "ns": nanoseconds[0], "JAX's": nanoseconds[1], "ratio": seconds[1] / seconds[0]}


def backends(name):
    model, truth = built(name)
    runs = [partial(pz.ais, model, backend=backend, **QUIET) for backend in ("numba", "jax")]
    ours, theirs = medians(runs, 1)
    return {"model": name, "seconds": ours, "on JAX": theirs, "its error": runs[1]().log_z - truth}


def two_threads(name):
    model, rng = built(name)[0], np.random.default_rng(0)
    with threads(None):
        integrand = integrand_of(fitted_space(Space(model, integrable=True)))
        annealer = pilot.run_pilots(integrand.target, explore(integrand, rng), None, 10**8, rng).annealer
    function = integrand.target.density
    count = int(1e9 / (function.operations + annealer.reference.operations))
    x = annealer.reference.draw(count, rng)

    def densities(cores):
        with threads(cores):
            function(x)

    def final_run(cores):
        with threads(cores):
            BlockRunner().begin(annealer, function.inputs, rng).extend_to(4 * count // annealer.evaluations)

    runs = {"density": (densities, 7), "final run": (final_run, 5)}
    ratios = {
        key: np.divide(*medians([partial(run, 1), partial(run, 2)], n)) for key, (run, n) in runs.items()
    }
    return {"model": name, **ratios}


def whole_call(name):
    """The default `estimate_z` on one core and on two, once it has compiled."""
    model = APPLIED_MODELS[name].model() if name in APPLIED_MODELS else built(name)[0]
    runs = [partial(pz.estimate_z, model, cores=cores, **QUIET) for cores in (1, 2)]
    runs[1]()
    seconds = []
    while np.sum(seconds) < 4:
        seconds.append(in_turn(runs))
    one, two = np.median(seconds, axis=0)
    return {"model": name, "one core": one, "two": two, "gain": one / two}


@cache
def evaluations_each(model):
    return 1 + int(pz.ais(model, **QUIET).idata["annealing"]["n_steps"].sum())


def run_of(model, particles, **options):
    """A run that only its budget ends, of about this many particles."""
    budget = particles * evaluations_each(model)
    with warnings.catch_warnings(action="ignore"):
        return pz.ais(model, target_se=1e-9, max_evaluations=budget, **QUIET, **options)


def long_regression(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    y = x @ rng.normal(size=5) + rng.normal(size=rows)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", shape=5), 1, observed=y)
    precision, moment = x.T @ x + np.eye(5), x.T @ y
    square = y @ y - moment @ np.linalg.solve(precision, moment)
    return model, -(rows * LOG_2PI + np.linalg.slogdet(precision)[1] + square) / 2


def wide_hierarchy(parameters):
    """Group means about a mean and a scale. Given the scale it is normal, which leaves one quadrature."""
    rng, n = np.random.default_rng(0), parameters - 2
    sigma = rng.uniform(0.5, 2, n)
    y = rng.normal(rng.normal(1, 1, n), sigma)
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=n)
        pm.Normal("y", theta, sigma, observed=y)

    @np.vectorize
    def log_f(u):
        weights = 1 / (sigma**2 + math.exp(2 * u))
        spread = 1 + 25 * weights.sum()
        square = weights @ y**2 - 25 * (weights @ y) ** 2 / spread
        normal = (np.log(weights).sum() - math.log(spread) - square - n * LOG_2PI) / 2
        return normal + u + stats.halfnorm.logpdf(math.exp(u), 0, 2)

    return model, log_integral(log_f, (-3, 2))


def grown(kind, size):
    """In a process of its own, whose peak memory is then this run's."""
    if kind == "particles":
        model, truth = built("pima")
        run = partial(run_of, model, size)
        run_of(model, 4096)
    else:
        model, truth = (long_regression if kind == "rows" else wide_hierarchy)(size)
        run = partial(pz.ais, model, **QUIET)
        pz.ais(built("pima")[0], **QUIET)
        Space(model, integrable=True).target()
    start = time.perf_counter()
    evidence = run()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    found = {"error": evidence.log_z - truth, "se": evidence.se, "problems": len(evidence.problems)}
    return {"model": f"{size:,} {kind}", "seconds": seconds, "peak GB": peak, **found}


def growth():
    for case in (
        ("particles", 10**5),
        ("particles", 10**6),
        ("rows", 10**4),
        ("rows", 10**5),
        ("parameters", 1000),
    ):
        command = [sys.executable, __file__, "--grown", json.dumps(case)]
        yield json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    sections = {
        "growth": growth,  # first, as a child's peak memory starts from its parent's
        "density": lambda: map(density, MODELS),
        "backends": lambda: map(backends, MODELS),
        "threads": lambda: map(two_threads, MODELS),
        "calls": lambda: map(whole_call, [*MODELS, *APPLIED_MODELS]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--grown", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.grown:
        return print(json.dumps(grown(*json.loads(arguments.grown))))
    for name in arguments.sections:
        show(list(sections[name]()))


if __name__ == "__main__":
    main()
