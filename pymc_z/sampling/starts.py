"""Where chains begin."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_z.errors import InputError, SamplingError, quoted
from pymc_z.graph.space import Space
from pymc_z.models.labels import broadcastable, model_axes
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched

# PyMC's own jitter first; then narrower and wider ones, for a support that is small or lies elsewhere.
_JITTERS = (1, 1, 1, 0.3, 3, 0.1, 10, 0.01, 100, 1e-4, 1e4, 0)


def starting_points(
    space: Space, density: Batched, chains: int, initvals: Any, rng: np.random.Generator
) -> Floats:
    """(chains, dim): ``initvals`` exactly where given, and else the model's initial point with jitter."""
    given = one_value_a_chain(space, chains, initvals)
    fixed = space.coordinates([slot.variable for slot in space.slots if slot.name in given])
    x, pending = np.empty((chains, space.dim)), np.arange(chains)
    for jitter in (0,) if fixed.all() else _JITTERS:
        trial = space.initial + jitter * rng.uniform(-1, 1, (pending.size, space.dim))
        if given:
            natural = space.to_natural(trial) | {name: values[pending] for name, values in given.items()}
            trial[:, fixed] = space.from_natural(natural, None)[:, fixed]
        x[pending] = trial
        pending = pending[~(np.isfinite(density.log_density(trial)) & np.isfinite(trial).all(axis=1))]
        if not pending.size:
            return x
    if given:
        raise SamplingError(
            f"The density is zero or undefined at the initvals of {pending.size} of {chains} chains, the "
            f"first being chain {pending[0]}. Start {quoted(given)} strictly inside the support."
        )
    if pending.size == chains:
        space.explain_failure()
        raise SamplingError(
            "The model has no finite density at any start that was tried. Check the energy for NaN and "
            "infinity, as model.debug() does, or pass initvals at which it is finite."
        )
    x[pending] = x[rng.choice(np.setdiff1d(np.arange(chains), pending), pending.size)]
    return x


def one_value_a_chain(space: Space, chains: int, initvals: Any) -> dict[str, Floats]:
    if initvals is None:
        return {}
    has_one_for_each = isinstance(initvals, Sequence) and len(initvals) == chains
    if has_one_for_each and all(isinstance(v, Mapping) for v in initvals):
        if any(set(start) != set(initvals[0]) for start in initvals):
            raise InputError("Every dict in initvals must name the same variables.")
        starts = [one_value_a_chain(space, 1, start) for start in initvals]
        return {name: np.concatenate([start[name] for start in starts]) for name in starts[0]}
    if not isinstance(initvals, Mapping):
        raise InputError(f'initvals must be a dict, such as {{"x": 0.5}}, or a list of {chains} such dicts.')
    shapes, given = {slot.name: slot.shape for slot in space.natural}, {}
    for key, value in initvals.items():
        name = getattr(key, "name", key)
        if name not in shapes:
            raise InputError(
                f"initvals names {name!r}, which is not one of the free variables {quoted(shapes)}."
            )
        dims = space.model.named_vars_to_dims.get(name)
        value = broadcastable(value, model_axes(space.model, dims, len(shapes[name])))
        try:
            given[name] = np.broadcast_to(np.asarray(value, float), (chains, *shapes[name]))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"initvals[{name!r}] must be numbers of shape {shapes[name]}, or {(chains, *shapes[name])} "
                f"for one start a chain: {error}"
            ) from error
    return given
