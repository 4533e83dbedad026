"""A user's own distribution, or an approximation from `pm.fit`, as a reference on the flat vector."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context
from threading import Lock
from typing import Any

import numpy as np

from pymc_z.errors import InputError, quoted
from pymc_z.graph.approximation import flat_density, is_approximation, normal_of
from pymc_z.graph.given_distributions import Given, given_distribution
from pymc_z.graph.layout import Slot, unflatten
from pymc_z.graph.space import Space
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.montecarlo.references.mixture_fit import fit_single
from pymc_z.montecarlo.references.normal import BlockNormal
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Callback, Handle
from pymc_z.runtime.executors import Portable

_TRIAL_DRAWS, _FEWEST_INSIDE = 2048, 10


class UserReference(Reference, Portable):
    """Draws that fall outside the model's support are NaN: they count, and have no weight."""

    def __init__(self, space: Space, reference: Any) -> None:
        self._space, self.inputs, self.outputs = space, space.dim, space.dim
        self._given = normal_of(reference, space) if is_approximation(reference) else reference
        kind = _OnTransformedValues if isinstance(self._given, BlockNormal) else _InOwnCoordinates
        self._flat: Reference = kind(space, self._given)

    def recipe(self) -> Callable[[], "UserReference"]:
        space, given = self._space.recipe(), self._given
        return lambda: UserReference(space(), given)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self._flat.draw(count, rng)

    def log_density(self, x: Floats) -> Floats:
        return self._flat.log_density(x)

    def opened(self) -> AbstractContextManager[Handle]:
        return self._flat.opened()


class _OnTransformedValues(Reference):
    """Compiled, with its exact gradient."""

    def __init__(self, space: Space, normal: BlockNormal) -> None:
        self._space, self._normal, self._density = space, normal, flat_density(normal, space)
        self.inputs, self.outputs, self.operations = space.dim, space.dim, self._density.operations
        self.costing(self._density.cost)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self._space.from_values(self._normal.draw(count, rng), rng)

    def opened(self) -> AbstractContextManager[Handle]:
        return self._density.opened()


class _InOwnCoordinates(Reference):
    """The gradient is that of a fitted Student-t, as any force that depends on x alone leaves a move exact.

    That fit costs dim³, so it waits until a move asks for it.
    """

    def __init__(self, space: Space, reference: Any) -> None:
        self._space, self.inputs, self.outputs = space, space.dim, space.dim
        self._parts = self._match(reference)
        self._natural = space.natural_function(space.model.free_RVs)[0]
        self._jacobians = space.log_jacobians()
        self._stand_in: Mixture | None = None
        self._fitting = Lock()
        if all(len(self._inside(count)) < _FEWEST_INSIDE for count in (4 * _FEWEST_INSIDE, _TRIAL_DRAWS)):
            raise InputError(
                "The reference's draws lie outside the model's support. Give one that covers it."
            )

    def _match(self, reference: Any) -> list[tuple[slice, Given]]:
        space = self._space
        slots = {slot.name: slot for slot in space.natural}

        def part(dist: Any, slot: Slot) -> tuple[slice, Given]:
            discrete = np.dtype(slot.variable.dtype).kind != "f"
            return slot.span, given_distribution(dist, slot.shape, f"reference for {slot.name!r}", discrete)

        if isinstance(reference, Mapping):
            given = {getattr(key, "name", key): dist for key, dist in reference.items()}
            if set(given) != set(slots):
                raise InputError(
                    f"reference must have exactly the keys {quoted(slots)}; got {quoted(given)}."
                )
            return [part(given[name], slot) for name, slot in slots.items()]
        if len(slots) == 1:
            return [part(reference, space.natural[0])]
        size = space.natural[-1].span.stop
        if space.discrete.any():
            raise InputError(
                f"For a model with discrete variables, reference must be a dict for {quoted(slots)}."
            )
        label = f"reference for {quoted(slots)} in one vector"
        return [(slice(0, size), given_distribution(reference, (size,), label, False))]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        values = np.concatenate([np.reshape(p.draw(count, rng), (count, -1)) for _, p in self._parts], axis=1)
        x = self._space.from_natural(unflatten(values, self._space.natural), rng)
        # An angle past π, or a vector off the simplex, would come back as another point.
        x[~np.isclose(self._natural(x)[1], values, rtol=1e-5, atol=1e-8).all(axis=1)] = np.nan
        return x

    def _inside(self, count: int) -> Floats:
        x = self.draw(count, np.random.default_rng(0))
        return x[np.isfinite(x).all(axis=1)]

    def _log_q(self, x: Floats) -> Floats:
        values = self._natural.on_columns(x.T)[1].T
        valid = np.isfinite(values).all(axis=1)
        log_q = np.where(valid, self._jacobians.on_columns(x.T)[1].sum(axis=0), -np.inf)
        for span, part in self._parts if valid.any() else ():
            log_q[valid] += np.reshape(part.log_density(values[valid, span]), (valid.sum(), -1)).sum(axis=1)
        return log_q

    def log_density(self, x: Floats) -> Floats:
        return Callback(self.inputs, 1, lambda x: (self._log_q(x), np.zeros((len(x), 1)))).log_density(x)

    def opened(self) -> AbstractContextManager[Handle]:
        with self._fitting:
            if self._stand_in is None:
                # Without the pool of threads, as those may all be waiting for this lock.
                x = Context().run(self._inside, _TRIAL_DRAWS)
                self._stand_in = Mixture([fit_single(x, np.ones(len(x)))])
            stand_in = self._stand_in
        dim = self.inputs
        return Callback(dim, dim, lambda x: (self._log_q(x), stand_in.on_columns(x.T)[1].T)).opened()
