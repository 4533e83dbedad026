"""Where a fit begins."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_z.errors import InputError, SamplingError, quoted
from pymc_z.fitting.problem import Problem
from pymc_z.graph.prior_draws import prior_draws
from pymc_z.models.rows import first_of
from pymc_z.numerics.arrays import Flags, Floats

_TRIES = 20
_OTHER_STARTS, _MOST_FOR_MANY_STARTS = 11, 30


def theta_of(problem: Problem, values: Mapping[Any, Any]) -> Floats:
    """The model's initial point, with these values in their own coordinates."""
    if not isinstance(values, Mapping):
        raise InputError(f"initvals must be a dict of names and values; got {type(values).__name__}.")
    space = problem.space
    natural = space.to_natural(space.initial[None])
    given = {getattr(key, "name", key): value for key, value in values.items()}
    if unknown := [name for name in given if name not in natural]:
        raise InputError(f"initvals names {quoted(unknown)}, and takes the free variables {quoted(natural)}.")
    for name, value in given.items():
        try:
            natural[name] = np.broadcast_to(np.asarray(value, float), natural[name].shape)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"initvals for {name!r} must be numbers of shape {natural[name].shape[1:]}."
            ) from error
    with np.errstate(all="ignore"):
        theta = space.from_natural(natural, None)[0]
    if not np.isfinite(theta).all():
        name = space.names[int(np.argmin(np.isfinite(theta)))]
        raise InputError(f"initvals must put {name!r} strictly inside the support of its prior.")
    return theta


def first_thetas(problem: Problem, initvals: Any, linear: bool, rng: np.random.Generator) -> Floats:
    """(starts, size). Where no value was given, a start that has no finite energy is jittered.

    So is one on a symmetry, such as a mixture's. That has local minima too, so it brings other starts.
    """
    space, model = problem.space, problem.model
    theta = start = space.initial if initvals is None else theta_of(problem, initvals)
    named = {getattr(key, "name", key) for key in initvals or ()}
    free = space.coordinates(
        [rv for rv in model.free_RVs if rv.name not in named and model.rvs_to_initial_values[rv] is None]
    )
    free &= problem.parameters.moving
    rows, symmetric = problem.some_rows(256), False
    # Where parameters vary by row, each start is tried on all the rows, and not on a sample.
    affordable = theta.size <= _MOST_FOR_MANY_STARTS and (not problem.parameters.by_row or problem.n <= 2**13)
    for turn in range(_TRIES):
        slopes = problem.energy_slopes(theta, problem.u[rows], rows)
        bad = ~np.isfinite(problem.energies(problem.parameters.at(theta), problem.u, np.arange(problem.n)))
        sound = (
            not bad.any() and np.isfinite(slopes).all() and np.isfinite(problem.parameters.penalty(theta)[0])
        )
        if sound and symmetric and affordable:
            draws = prior_draws(space)[:_OTHER_STARTS]
            wide = start + 10 ** rng.uniform(0, 1, (len(draws), 1)) * rng.standard_normal(draws.shape)
            return np.vstack([theta, np.where(free, np.where(np.isnan(draws), wide, draws), theta)])
        if sound and (turn or linear or not (symmetric := _is_symmetric(slopes, free))):
            return theta[None]
        theta = start + free * _jitter(problem) * rng.standard_normal(theta.size)
    where = f" in {first_of(bad)}" if bad.any() else ", or its gradient, or the prior"
    raise SamplingError(
        f"The energy of {problem.name!r} is not finite{where}, at any start that was tried. Give initvals= "
        "at which it is, or keep its parameters in range with priors such as pm.HalfFlat."
    )


def _is_symmetric(slopes: Floats, free: Flags) -> bool:
    """Whether some parameter has no effect, or the very same effect as another, as in a network of zeros."""
    slopes = slopes[:, free]
    return bool(np.any(~slopes.any(axis=0)) or np.unique(slopes.round(12), axis=1).shape != slopes.shape)


def _jitter(problem: Problem) -> Floats:
    """No wider than the prior and, for a matrix of weights, such that a layer keeps its input's scale."""
    space = problem.space
    widths = np.concatenate(
        [np.full(s.size, min(s.shape) ** -0.5 if len(s.shape) > 1 else 0.5) for s in space.slots]
    )
    return np.fmin(widths, prior_draws(space).std(axis=0))
