"""Set up the exchange algorithm from a point fit, and check its inner chains afterwards."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.limits import of_skipped_checks
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError
from pymc_z.fitting import methods
from pymc_z.fitting.optimiser import curvature_along
from pymc_z.graph.copies import without_energies
from pymc_z.montecarlo.weights import effective_size, normalised, resample
from pymc_z.posterior import far_mass
from pymc_z.posterior.centre import Centre, centre_of, problem_of
from pymc_z.posterior.exchange import RowsExchange
from pymc_z.posterior.extras import Normaliser, around
from pymc_z.posterior.phases import REMEDY
from pymc_z.posterior.sampler import EXCHANGE_SHARE, Run, Sampler, picked, pooled
from pymc_z.posterior.simulator import Simulator, correlation_after
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats

_MOST_PARAMETERS = 200
_HARMLESS_SHARE = 0.02  # of the draws; resampling to move fewer would only add noise


@dataclass(frozen=True, eq=False)
class Laplace:
    """A normal approximation to the posterior, at the centre and with this covariance ``root``."""

    centre: Centre
    root: Floats
    simulator: Simulator


def laplace(model: pm.Model, initvals: Any, rng: np.random.Generator, takes_gaps: bool = False) -> Laplace:
    if (problem := problem_of(model, takes_gaps=True)).gaps is not None and not takes_gaps:
        raise InputError(
            f"The data of {problem.name!r} have missing entries, and an estimated Z needs whole rows. Up to "
            "about 20 binary units, pass normaliser='exact'; otherwise drop those rows."
        )
    centre = centre_of(problem, methods.MLE(), _MOST_PARAMETERS, initvals, rng)
    objective, moving = centre.outcome.objective(), problem.parameters.moving
    # The energy's own axes, and the prior's in the directions that the energy does not feel.
    basis = np.linalg.svd(centre.axes[moving])[0][:, centre.axes.shape[1] :]
    axes = np.hstack([centre.axes, np.eye(moving.size)[:, moving] @ basis])
    values, vectors = np.linalg.eigh(problem.n * curvature_along(objective, centre.theta, axes))
    root = axes @ vectors / np.sqrt(np.maximum(np.abs(values), 1e-3))
    return Laplace(centre, root, Simulator.untuned(problem, rng))


def run(model: pm.Model, sampler: Sampler) -> Run:
    rng = sampler.rng
    with sampler.working():
        found = laplace(model, sampler.first_initvals, rng, takes_gaps=True)
        rest, step = _step_for(model, found, sampler.inner_steps, rng)
    centre, simulator = found.centre, found.simulator
    offsets = rng.uniform(-1, 1, (sampler.settings["chains"], found.root.shape[1]))
    starts = [centre.problem.space.point(centre.theta + found.root @ z) for z in offsets]
    with limits.share(EXCHANGE_SHARE):
        trace = sampler.sample(rest, starts if sampler.initvals is None else sampler.initvals, step=step)
    attrs = {"inner_steps": simulator.settings.steps, "inner_correlation": np.nan}
    result = Run(trace, rest, [], attrs, partial(around, centre))
    try:
        with sampler.working():
            result.added = partial(around, centre, simulator=simulator, known=_checked(result, found, rng))
    except limits.LimitReached:
        result.problems += of_skipped_checks(
            "The inner chains and the energy's other phases have not been checked."
        )
    return result


def _checked(run: Run, found: Laplace, rng: np.random.Generator) -> Normaliser:
    """Add its problems to the ``run``, and resample it if another phase rules some draws out."""
    centre, problem = found.centre, found.centre.problem
    thetas = problem.space.from_natural(pooled(run.trace, problem.model), None)
    normaliser = Normaliser(found.simulator, centre.theta, rng)
    log_weights, run.problems = _phase_weights(normaliser, thetas)
    if log_weights is not None:
        # Each chain apart and in order, so that R-hat and the effective size still see any repeats.
        by_chain = log_weights.reshape(compat.trace_groups(run.trace)["posterior"].sizes["chain"], -1)
        run.trace = picked(run.trace, np.array([resample(own, own.size, rng) for own in by_chain]))
        thetas = problem.space.from_natural(pooled(run.trace, problem.model), None)
    if not run.problems:  # longer inner chains would not mend those, and are slow to measure beside a phase
        doubted = normaliser.ratios.phases.search.failed
        run.attrs["inner_correlation"], run.problems = _inner_problems(found, thetas, doubted, rng)
    run.problems += centre.other_modes(rng)
    return normaliser


def _step_for(
    model: pm.Model, found: Laplace, inner_steps: int | None, rng: np.random.Generator
) -> tuple[pm.Model, Any]:
    """The model for PyMC's own steps, and the exchange step in it."""
    centre, simulator, size = found.centre, found.simulator, found.root.shape[1]
    # At least two sds out, as chains slow sharply towards a phase transition.
    line = found.root @ rng.choice([-1.0, 1.0], size) * max(2 / math.sqrt(size), 1.0)
    points = np.array([centre.theta + sign * line for sign in (0, 1, -1)])
    points = points[np.append(True, ~far_mass.falls_away(centre.problem, points[1:]))]
    simulator.fit_length(points[: 1 if inner_steps else 3], centre.axes, rng)
    simulator.settings.steps = inner_steps or simulator.settings.steps
    rest, moving = without_energies(model), centre.problem.parameters.moving
    values = [rest.rvs_to_values[rest[s.name]] for s in centre.problem.space.slots if moving[s.span].any()]
    options: Any = {"settings": simulator.settings, "centre": centre.theta, "root": found.root}
    return rest, RowsExchange(values, model=rest, original=model, **options)


def _phase_weights(normaliser: Normaliser, thetas: Floats) -> tuple[Floats | None, list[Problem]]:
    """Log weights for the draws, if a phase that the inner chains miss rules some out; and any problems."""
    ratios = normaliser.ratios
    problems = ratios.add_phases(thetas, normaliser.log_z)[1]
    if not ratios.phases:
        return None, problems
    found = ratios.log_likelihoods(thetas)
    weights = normalised(-found.losses)
    if np.abs(weights - 1 / len(weights)).sum() / 2 < _HARMLESS_SHARE:
        return None, problems
    left, error = effective_size(-found.losses) / len(thetas), weights @ found.errors
    if (few := left < thresholds.LEFT_BY_A_PHASE) or error > thresholds.PHASE_ERROR:
        cause = (
            "At many draws the energy's mass lies in another phase, where no simulation goes: counting it "
            f"leaves {left:.0%} of them, with their log-likelihood uncertain by {error:.2g}."
        )
        crossed = (left, thresholds.LEFT_BY_A_PHASE) if few else (error, thresholds.PHASE_ERROR)
        problems.append(Problem("missed_mass", cause, REMEDY, *crossed))
    return -found.losses, problems


def _inner_problems(
    found: Laplace, thetas: Floats, doubted: bool, rng: np.random.Generator
) -> tuple[float, list[Problem]]:
    """The most correlation left in the inner chains, 5% from each end of the posterior's longest axis."""
    simulator, axes = found.simulator, found.centre.axes
    problem, steps = simulator.problem, simulator.settings.steps
    if problems := far_mass.of_far_mass(problem, thetas, doubted, rng):
        return math.nan, problems
    along = ((thetas - thetas.mean(axis=0)) / (thetas.std(axis=0) + 1e-300))[:, problem.parameters.moving]
    order, cut = np.argsort(along @ np.linalg.svd(along, full_matrices=False)[2][0]), len(thetas) // 20
    measured = [simulator.correlations(theta, axes, rng) for theta in thetas[order[[cut, -1 - cut]]]]
    worst, needed = max(correlation_after(steps, each) for each in measured), max(map(max, measured))
    if worst > thresholds.INNER_CORRELATION:
        cause = (
            f"The inner chains are too short: after {steps:,} steps the simulated data keep a correlation of "
            f"{worst:.2f} with the observed, so the posterior is too wide and may be shifted."
        )
        stuck = "They hardly mix at any length, as between separated modes. Try method='exact'."
        remedy = f"Pass inner_steps={needed}." if needed < simulator.longest else stuck
        problems.append(Problem("short_inner_chains", cause, remedy, worst, thresholds.INNER_CORRELATION))
    return worst, problems
