"""A generalised posterior: a loss that needs no Z stands in for minus the log-likelihood.

A loss with Hessian A, whose gradient has covariance B over data sets, would give the covariance A⁻¹ where its
minimum has A⁻¹ B A⁻¹. So it is evaluated at θ̂ + C (θ - θ̂), with Cᵀ A C = A B⁻¹ A: the curvature adjustment of
Chandler and Bate (2007) and Ribatet, Cooley and Davison (2012).
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import graph_replace

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError
from pymc_z.fitting import methods, verdict
from pymc_z.fitting.discrete.expected import as_if_whole
from pymc_z.fitting.errors import sandwich
from pymc_z.fitting.methods.score_matching import scaled_loss
from pymc_z.fitting.optimiser import curvature_along
from pymc_z.graph.copies import parameters_of, without_energies
from pymc_z.graph.layout import Slot, flatten
from pymc_z.normalising.sums import for_each_row
from pymc_z.objectives._conditional import log_conditionals
from pymc_z.posterior import extras
from pymc_z.posterior.centre import Centre, centre_of, problem_of
from pymc_z.posterior.sampler import Run, Sampler
from pymc_z.results import traces
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats

_MOST_PARAMETERS, _MOST_NUMBERS = 1000, 2**25


def run(model: pm.Model, name: str, sampler: Sampler) -> Run:
    with sampler.working():
        sampled, centre, problems = _calibrated(model, name, sampler.first_initvals, sampler.rng)
    start = centre.problem.space.point(centre.theta) if sampler.initvals is None else sampler.initvals
    trace = sampler.sample(sampled, start)
    return Run(
        trace, sampled, problems, added=partial(extras.around, centre), groups=_announced(centre, name)
    )


def _calibrated(
    model: pm.Model, name: str, initvals: Any, rng: np.random.Generator
) -> tuple[pm.Model, Centre, list[Problem]]:
    """The model to sample, the point that it was calibrated at, and the problems there."""
    problem, method = problem_of(model, takes_gaps=True), methods.METHODS[name]()
    centre = centre_of(problem, method, _MOST_PARAMETERS, initvals, rng)
    objective, theta, axes = centre.outcome.objective(), centre.theta, centre.axes
    if problem.gaps is None:
        hessian = curvature_along(objective.total, theta, axes)
        meat = problem.n * objective.gradient_covariance(theta, axes)
        gradient = own = axes.T @ objective.total(theta)[1]
    else:  # the loss of one completion gives the shape, and all of them the centre and the spread
        hessian, own, meat, gradient = as_if_whole(objective, theta, axes)
    stretch, tilt = _adjustment(hessian, meat, gradient)
    tilt += stretch.T @ (gradient - own)
    back = np.linalg.pinv(axes)
    rest, moving = without_energies(model), problem.parameters.moving
    slots = [slot for slot in problem.space.slots if moving[slot.span].any()]
    change = (np.eye(theta.size) + axes @ (stretch - np.eye(len(stretch))) @ back)[np.ix_(moving, moving)]
    offset = _unconstrained(rest, slots) - theta[moving]
    parameters = _at(rest, slots, theta[moving] + pt.dot(change, offset), parameters_of(rest[problem.name]))
    loss = _total_loss(problem, objective, parameters) + problem.n * pt.dot((back.T @ tilt)[moving], offset)
    with rest:
        pm.Potential(f"{problem.name}_loss", -loss)
    problems = centre.outcome.problems + centre.other_modes(rng)
    if not problem.support.step and problem.n < (fewest := thresholds.FEWEST_CALIBRATING_ROWS):
        cause = f"The calibration rests on the spread of {problem.n} rows, which is too few."
        problems.append(Problem("few_rows", cause, "Use 'exchange'.", problem.n, fewest))
    if not centre.outcome.settled:
        cause = "The loss has no clear minimum to be calibrated at."
        problems.append(Problem("not_converged", cause, "Give initvals, or tighter priors."))
    elif not problem.support.step and theta.size <= 100:
        problems += verdict.of_rows(problem, sandwich(centre.outcome.objective, theta))
    return rest, centre, problems


def _announced(centre: Centre, name: str) -> dict[str, xr.Dataset]:
    """Log that this loss stood in for the likelihood, and give a group whose name says so.

    A trace prints its groups' names on either version of ArviZ, and keeps them in a file.
    """
    text = (
        f"This is a generalised posterior: {name.replace('_', ' ')} stood in for the likelihood, stretched "
        "to match its sandwich errors. It is an approximation, and gives no Bayes factor."
    )
    logging.getLogger("pymc").warning(text)
    with limits.lifted():
        estimate = traces.dataset(centre.problem.space.point(centre.theta), centre.problem.model, ())
    return {f"{name}_in_place_of_likelihood": estimate.assign_attrs(note=text)}


def _adjustment(hessian: Floats, meat: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """C, and a linear term that adjusts the gradient alike, as a prior holds θ̂ off the loss's own minimum."""
    values, vectors = np.linalg.eigh(hessian)
    curved = values > thresholds.FLAT_CURVATURE * values.max(initial=0)
    roots = np.sqrt(values[curved])
    whiten, colour = vectors[:, curved] / roots, vectors[:, curved] * roots
    spreads, turn = np.linalg.eigh(whiten.T @ meat @ whiten)
    # A direction in which the rows do not vary, as for a constant column, would seem to be known exactly.
    varying = spreads > thresholds.FLAT_CURVATURE * spreads.max(initial=0)
    typical = np.median(spreads[varying]) if spreads.any() else 1.0
    spreads = np.where(spreads > 0.02 * typical, spreads, typical)
    stretch = np.eye(len(values)) + whiten @ turn * (spreads**-0.5 - 1) @ turn.T @ colour.T
    return stretch, colour @ turn * (1 / spreads - spreads**-0.5) @ turn.T @ whiten.T @ gradient


def _unconstrained(model: pm.Model, slots: list[Slot]) -> Any:
    rvs = [model[slot.name] for slot in slots]
    transforms = model.rvs_to_transforms
    return flatten([transforms[rv].forward(rv, *rv.owner.inputs) if transforms[rv] else rv for rv in rvs])


def _at(model: pm.Model, slots: list[Slot], flat: Any, graphs: Sequence[Any]) -> list[Any]:
    """The graphs, with these variables at other unconstrained values."""
    graphs, moved, first = list(graphs), {}, 0
    for slot in slots:
        rv, value = model[slot.name], flat[first : (first := first + slot.size)].reshape(slot.shape)
        if transform := model.rvs_to_transforms[rv]:
            value = transform.backward(value, *rv.owner.inputs)
        moved[rv] = rv.type.filter_variable(value.astype(rv.dtype))
    # Through stand-ins, so that the variables inside the new values are not replaced in turn.
    stand_ins = {rv: rv.type() for rv in moved}
    graphs = [graph_replace(graph, stand_ins, strict=False) for graph in graphs]
    values = {stand_ins[rv]: moved[rv] for rv in moved}
    return [graph_replace(graph, values, strict=False) for graph in graphs]


def _total_loss(problem: Any, objective: Any, parameters: list[Any]) -> Any:
    energy, support = problem.op, problem.support
    if not support.step:
        scale = objective.scale.reshape(problem.shape)

        def of_row(u: Any, *own: Any) -> Any:
            given = list(zip(energy.inputs[1:], own, strict=True))
            return graph_replace(scaled_loss(problem.energy_of_u, u, scale), given, strict=False)

        return for_each_row(of_row, energy, parameters, pt.constant(problem.u.reshape(problem.x.shape))).sum()
    rows, counts = problem.u.reshape(problem.x.shape), np.ones(problem.n)
    if not any(energy.by_row):
        rows, counts = np.unique(rows, return_counts=True, axis=0)
    losses = energy.family and energy.family.pseudolikelihood(rows.reshape(len(rows), -1), *parameters)
    if losses is not None:
        return (counts * losses).sum()
    if rows.size * problem.dim * (support.count - 1) > _MOST_NUMBERS:
        raise InputError(
            "The pseudolikelihood of so many rows and units is too large a graph. Use pz.Ising, or pz.fit."
        )

    def loss(x: Any, *own: Any) -> Any:
        return -log_conditionals(lambda y: energy.at(y, *own), x, support)[0].sum()

    return (counts * for_each_row(loss, energy, parameters, pt.constant(rows.astype(np.int64)))).sum()
