"""Time each loss and its gradient beside the same in jitted JAX, and as the rows and the dimension grow."""

import argparse
import time
import tracemalloc
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_z as pz
from pymc_z.fitting import nce, quadrature
from pymc_z.fitting.methods.cd import contrast
from pymc_z.fitting.methods.denoising_score_matching import Denoising
from pymc_z.fitting.methods.score_matching import Exact
from pymc_z.fitting.methods.sliced_score_matching import Sliced
from pymc_z.fitting.noise import default_noise
from pymc_z.fitting.problem import FitProblem
from pymc_z.runtime.blocks import threads

jax.config.update("jax_enable_x64", True)
SIGMA, RATIO = 0.1, 2


def quartic(xp, x, t):
    return (t[0] * x + t[1] * x**2 + t[2] * x**3 + t[3] * x**4).sum()


def pairwise(xp, x, w):
    return x @ w @ x / 2 + (x**4).sum() / 4


def network(xp, x, w1, b1, w2, b2, w3):
    return xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + (x**2).sum() / 2


def chain(xp, x, a, b):
    return (a * x**2).sum() / 2 + b * xp.cos(x[1:] - x[:-1]).sum()


# The energy, the dimension, and the parameters' shapes.
ENERGIES = {
    "quartic": (quartic, 1, [(4,)]),
    "pairwise": (pairwise, 20, [(20, 20)]),
    "network": (network, 2, [(2, 32), (32,), (32, 32), (32,), (32,)]),
}


def problem_of(energy, dim, shapes, rows):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        params = [pm.Flat(f"p{i}", shape=shape) for i, shape in enumerate(shapes)]
        pz.Energy("x", *params, energy=lambda *a: energy(pt, *a), observed=rng.normal(size=(rows, dim)))
    problem = FitProblem(model)
    return problem, rng.uniform(0.01, 0.2, problem.space.dim)


def our_objectives(problem):
    rng, widths = np.random.default_rng(0), np.ones(problem.dim)
    return {
        "exact": Exact(problem, widths, rng),
        "sliced": Sliced(problem, widths, 1, rng),
        "denoising": Denoising(problem, widths, np.array([SIGMA]), 1, rng),
        "nce": nce.Binary(problem, default_noise(problem, rng), RATIO, rng),
    }


def jax_loss(name, objective, energy):
    """The loss, and its inputs, which are the very cases that ours runs on, drawn beforehand."""
    cases = np.concatenate([objective._fixed_cases(rows) for rows in objective._chunks], axis=2)
    dim, scale = objective.problem.dim, None if objective.scale is None else objective.scale[0]
    cases = cases.reshape(len(cases), -1).T

    def of_a_case(theta, x, extra):
        slope = jax.grad(energy, 1)
        if name == "nce":
            return extra[2] * jax.nn.softplus(extra[1] * (energy(theta, x) + theta[-1] + extra[0]))
        if name == "denoising":
            step, z = extra[0] * scale, extra[1:]
            return ((step * slope(theta, x + step * z) - z) ** 2 - z**2).sum() / 2
        if name == "sliced":
            first, second = jax.jvp(lambda x: slope(theta, x), (x,), (extra,))
            return scale**2 * (first @ first / 2 - second @ extra)
        return scale**2 * ((slope(theta, x) ** 2).sum() / 2 - jnp.trace(jax.jacfwd(slope, 1)(theta, x)))

    def loss(theta, x, extra):
        return (
            jax.vmap(of_a_case, (None, 0, 0))(theta, x, extra).sum() * objective.weight / objective.problem.n
        )

    return loss, (cases[:, :dim], cases[:, dim:])


def pairs(energy, dim, shapes, rows):
    """For each loss: its name, θ, our function, and JAX's with its inputs."""
    problem, theta = problem_of(energy, dim, shapes, rows)

    def flat(theta, x):
        return energy(jnp, x, *(theta[slot.span].reshape(slot.shape) for slot in problem.space.slots))

    for name, objective in our_objectives(problem).items():
        yield name, np.append(theta, [0.5] * objective.own), objective.total, *jax_loss(name, objective, flat)
    each, moved, every = jax.vmap(flat, (None, 0)), problem.u[::-1] * 1.1, np.arange(rows)
    yield (
        "cd",
        theta,
        lambda theta: contrast(problem, theta, problem.parameters.at(theta), every, moved),
        lambda theta, x, y: each(theta, x).mean() - each(theta, y).mean(),
        (problem.u, moved),
    )
    if grid := quadrature.first_grid(problem):
        likelihood = quadrature.likelihood(problem, grid)
        yield (
            "mle",
            theta,
            likelihood.total,
            lambda theta, x, y, b: each(theta, x).mean() + jax.nn.logsumexp(b - each(theta, y)),
            (problem.u, likelihood._nodes, likelihood._log_weights),
        )


def seconds(*runs, repeats=9):
    """The median of each, run in turn."""
    times = np.zeros((repeats + 1, len(runs)))
    for turn, j in np.ndindex(times.shape):
        start = time.perf_counter()
        runs[j]()
        times[turn, j] = time.perf_counter() - start
    return np.median(times[1:], axis=0)


def beside_jax(rows):
    print("| Energy | Loss | Ours, ms | JAX, ms | Ratio |")
    for label, recipe in ENERGIES.items():
        for name, theta, ours, loss, inputs in pairs(*recipe, rows):
            jitted, inputs = jax.jit(jax.value_and_grad(loss)), jax.device_put(inputs)

            def theirs(theta=theta, jitted=jitted, inputs=inputs):
                return jax.block_until_ready(jitted(theta, *inputs))

            np.testing.assert_allclose(np.append(*ours(theta)), np.append(*theirs()), rtol=1e-6, atol=1e-9)
            a, b = seconds(partial(ours, theta), theirs, repeats=15)
            print(f"| {label} | {name} | {a * 1e3:.2f} | {b * 1e3:.2f} | {b / a:.1f} |", flush=True)


def measured(run):
    """Seconds, and the most megabytes held at once."""
    taken = seconds(run, repeats=3)[0]
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return taken, peak


def show_growth(name, runs):
    (a, low), (b, high) = map(measured, runs)
    print(f"| {name} | {a:.3f} | {b:.3f} | {b / a:.1f} | {low:.0f} | {high:.0f} |", flush=True)


def in_rows():
    print("| Loss, or whole fit | Seconds at 10⁵ rows | at 10⁶ | Ratio | MB at 10⁵ rows | at 10⁶ |")
    problems = [problem_of(*ENERGIES["pairwise"], rows) for rows in (10**5, 10**6)]
    # Noise is drawn afresh at both sizes, though the smaller would keep it.
    with mock.patch("pymc_z.fitting.objective._NUMBERS_KEPT", 0):
        sized = [(our_objectives(problem), theta) for problem, theta in problems]
        for name, first in sized[0][0].items():
            show_growth(
                name, [partial(each[name].total, np.append(t, [0.5] * first.own)) for each, t in sized]
            )
    models = [problem_of(*ENERGIES["quartic"], rows)[0].model for rows in (10**5, 10**6)]
    for method in ("score_matching", "nce", "mle"):
        options = {"check_density": False, "random_seed": 0, "progressbar": False}
        show_growth(f'`fit("{method}")`', [partial(pz.fit, method, model=m, **options) for m in models])


def in_dimension():
    print("| Dimension | Sliced, ms | ns for each number |")
    for dim in (10, 30, 100, 300, 1000):
        problem, theta = problem_of(chain, dim, [(dim,), ()], 10_000)
        taken = seconds(partial(Sliced(problem, np.ones(dim), 1, np.random.default_rng(0)).total, theta))[0]
        print(f"| {dim} | {taken * 1e3:.1f} | {taken / problem.u.size * 1e9:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="for the comparison with JAX")
    parser.add_argument("--only", choices=["jax", "rows", "dimension"])
    arguments = parser.parse_args()
    parts = {"jax": lambda: beside_jax(arguments.rows), "rows": in_rows, "dimension": in_dimension}
    with threads(None):
        for name in [arguments.only] if arguments.only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
