"""Where a fit begins."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pymc_z.errors import InputError, SamplingError, quoted
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.models.labels import Axis, broadcastable, held_axes, is_labelled
from pymc_z.models.rows import first_of
from pymc_z.runtime.arrays import Flags, Floats

_TRIES = 20


def theta_of(problem: FitProblem, values: Mapping[Any, Any]) -> Floats:
    """The model's initial point, with these values in their own coordinates."""
    if not isinstance(values, Mapping):
        raise InputError(f"initvals must be a dict of names and values; got {type(values).__name__}.")
    space = problem.space
    natural = space.to_natural(space.initial[None])
    given = {getattr(key, "name", key): value for key, value in values.items()}
    if unknown := [name for name in given if name not in natural]:
        raise InputError(f"initvals names {quoted(unknown)}, and takes the free variables {quoted(natural)}.")
    for name, value in given.items():
        if is_labelled(value):
            value = broadcastable(value, _axes_of(problem, name))
        try:
            natural[name] = np.broadcast_to(np.asarray(value, float), natural[name].shape)
        except (TypeError, ValueError) as error:
            shape = natural[name].shape[1:]
            raise InputError(f"initvals for {name!r} must be numbers of shape {shape}.") from error
    with np.errstate(all="ignore"):
        theta = space.from_natural(natural, None)[0]
    if not np.isfinite(theta).all():
        name = space.names[int(np.argmin(np.isfinite(theta)))]
        raise InputError(f"initvals must put {name!r} strictly inside the support of its prior.")
    return theta


def _axes_of(problem: FitProblem, name: str) -> list[Axis]:
    """As a fit labels this variable's estimate."""
    point = problem.space.point(problem.space.initial)
    estimates = problem.labelled(point)
    axes = held_axes(dict(zip(point, estimates.values(), strict=True))[name])
    return [Axis() if axis.names[0].startswith(f"{name}_dim_") else axis for axis in axes]


def first_theta(problem: FitProblem, initvals: Any, linear: bool, rng: np.random.Generator) -> Floats:
    """A family's energy is always finite, and its slopes can be too many to search for a symmetry."""
    if not (isinstance(problem, DiscreteProblem) and problem.family):
        return checked_theta(problem, initvals, linear, rng)
    theta = problem.space.initial if initvals is None else theta_of(problem, initvals)
    if (spread := problem.family.jitter(problem.flat(problem.parameters.at(theta)), rng)) is None:
        spread = 0.0 if linear or initvals else 0.1
    return theta + spread * rng.standard_normal(theta.size) if spread else theta


def checked_theta(problem: FitProblem, initvals: Any, linear: bool, rng: np.random.Generator) -> Floats:
    """Where no value was given, a start with no finite energy is jittered. So is one on a symmetry."""
    space, model = problem.space, problem.model
    theta = start = space.initial if initvals is None else theta_of(problem, initvals)
    named = {getattr(key, "name", key) for key in initvals or ()}
    unset = [rv for rv in model.free_RVs if rv.name not in named and model.rvs_to_initial_values[rv] is None]
    free = space.coordinates(unset) & problem.parameters.moving
    rows = problem.some_rows(256)
    for turn in range(_TRIES):
        slopes = problem.energy_slopes(theta, problem.u[rows], rows)
        bad = ~np.isfinite(problem.row_energies(theta, np.arange(problem.n)))
        sound = not bad.any() and np.isfinite(np.append(slopes, problem.parameters.penalty(theta)[0])).all()
        if sound and (turn or linear or not _is_symmetric(slopes, free)):
            return theta
        theta = start + free * _jitter(problem) * rng.standard_normal(theta.size)
    where = f" in {first_of(bad)}" if bad.any() else ", or its gradient, or the prior"
    raise SamplingError(
        f"The energy of {problem.name!r} is not finite{where}, at any start that was tried. Give initvals= "
        "at which it is, or keep its parameters in range with priors such as pm.HalfFlat."
    )


def other_starts(
    problem: FitProblem, first: Floats, small: bool, rng: np.random.Generator
) -> Iterator[Floats]:
    """Without end: draws of the priors or, where those are flat, points scattered about the ``first`` start.

    With few parameters, every second start puts each variable that could be a location on rows of the data.
    """
    space, draws = problem.space, prior_draws(problem.space)
    plain = [slot for slot in space.slots if not space.model.rvs_to_transforms[slot.variable]]
    locations = [s for s in plain if s.shape[len(s.shape) - len(problem.shape) :] == problem.shape]
    for turn in itertools.count():
        near = first + _jitter(problem) * rng.standard_normal(first.size)
        draw = draws[rng.integers(len(draws), size=len(space.slots))]
        draw = np.concatenate([row[slot.span] for row, slot in zip(draw, space.slots, strict=True)])
        start = np.where(np.isnan(draw), first + 10 ** rng.uniform(0, 1) * (near - first), draw)
        if not small:  # a vague prior's draw saturates a network
            start = first + np.clip(start - first, -8 * _jitter(problem), 8 * _jitter(problem))
        elif locations and turn % 2 == 0:
            start = near
            for slot in locations:
                start[slot.span] = problem.x[_far_apart(problem, slot.size // problem.dim, rng)].ravel()
        yield np.where(problem.parameters.moving, start, first)


def _far_apart(problem: FitProblem, count: int, rng: np.random.Generator) -> list[int]:
    """Rows chosen as k-means++ chooses them."""
    rows = problem.some_rows(2048)
    u, chosen, squares = problem.u[rows] / problem.centre_and_spread[1], [], np.ones(rows.size)
    for turn in range(count):
        chosen.append(place := rng.choice(rows.size, p=squares / squares.sum()))
        squares = np.minimum(squares if turn else np.inf, np.sum((u - u[place]) ** 2, axis=1) + 1e-12)
    return list(rows[chosen])


def _is_symmetric(slopes: Floats, free: Flags) -> bool:
    """Whether some parameter has no effect, or the very same effect as another, as in a network of zeros."""
    slopes = slopes[:, free]
    return bool(np.any(~slopes.any(axis=0)) or np.unique(slopes.round(12), axis=1).shape != slopes.shape)


def _jitter(problem: FitProblem) -> Floats:
    """No wider than the prior and, for a matrix of weights, such that a layer keeps its input's scale."""
    space = problem.space
    widths = [np.full(s.size, min(s.shape) ** -0.5 if len(s.shape) > 1 else 0.5) for s in space.slots]
    return np.fmin(np.concatenate(widths), prior_draws(space).std(axis=0))
