"""A user's own distribution, given in the variables' own coordinates, as a reference on the flat vector."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import rvs_in_graph

from pymc_z.errors import InputError, quoted
from pymc_z.graph.layout import Slot, unflatten
from pymc_z.graph.lowering import drawn, interpret
from pymc_z.graph.prior_kinds import has_atoms, has_wrong_constant, is_improper
from pymc_z.graph.space import Space
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.batched import Callback, Handle
from pymc_z.numerics.mixture import Mixture, Reference
from pymc_z.numerics.mixture_fit import fit_single

_FORMS = "a frozen SciPy distribution, a PyMC .dist(), or a dict with one of these for each free variable"


@dataclass(frozen=True)
class _Part:
    """A distribution over arrays of one shape. Both functions work on (n, size)."""

    draw: Callable[[int, np.random.Generator], Any]
    log_density: Callable[[Floats], Any]


def _from_scipy(dist: Any, shape: tuple[int, ...]) -> _Part:
    log_density = getattr(dist, "logpdf", None) or dist.logpmf
    if hasattr(dist, "ppf"):  # univariate, so independent for each element
        return _Part(
            lambda n, rng: dist.rvs(size=(n, *shape), random_state=rng),
            lambda x: log_density(x.reshape(-1, *shape)),
        )
    by_column = type(dist).__name__ == "dirichlet_frozen"  # it draws rows, and takes columns
    return _Part(
        lambda n, rng: dist.rvs(size=n, random_state=rng),
        lambda x: log_density(x.T if by_column else x.reshape(-1, *shape)),
    )


def _from_pymc(dist: Any, shape: tuple[int, ...]) -> _Part:
    count, batch = pt.lscalar(), shape[: len(shape) - dist.owner.op.ndim_supp]
    many, value = change_dist_size(dist, (count, *batch)), pt.tensor(shape=(None, *shape), dtype=dist.dtype)
    log_density = pm.logp(change_dist_size(dist, batch), value, warn_rvs=False)
    return _Part(
        lambda n, rng: drawn([many], {count: np.array(n)}, rng)[0],
        lambda x: interpret([log_density], {value: x.reshape(-1, *shape).astype(dist.dtype)})[0],
    )


def _require_a_density(dist: Any, label: str, model: pm.Model) -> None:
    """Its logp must be the density of its draws, or every weight is wrong."""
    if is_improper(dist, model) or has_atoms(dist, model) or has_wrong_constant(dist, model):
        raise InputError(
            f"PyMC's density for the reference of {label} is not normalised. Use another distribution."
        )
    if rvs_in_graph(pm.logp(dist, dist.type(), warn_rvs=False)):
        raise InputError(f"The reference for {label} has random parameters. Give it fixed numbers.")


def _part(dist: Any, shape: tuple[int, ...], label: str, discrete: bool, model: pm.Model) -> _Part:
    symbolic = hasattr(getattr(getattr(dist, "owner", None), "op", None), "ndim_supp")
    if not symbolic and not (hasattr(dist, "rvs") and (hasattr(dist, "logpdf") or hasattr(dist, "logpmf"))):
        raise InputError(f"reference must be {_FORMS}; got {type(dist).__name__} for {label}.")
    if discrete != (np.dtype(dist.dtype).kind != "f" if symbolic else not hasattr(dist, "logpdf")):
        raise InputError(
            f"The reference for {label} must be {'discrete' if discrete else 'continuous'}, as it is."
        )
    if symbolic:
        _require_a_density(dist, label, model)
    try:
        part = (_from_pymc if symbolic else _from_scipy)(dist, shape)
        for count in (2, 3):  # one count alone could match the length of a parameter
            trial = np.reshape(part.draw(count, np.random.default_rng(0)), (count, *shape))
            np.reshape(part.log_density(trial.reshape(count, -1)), (count, -1))
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        raise InputError(f"The reference for {label} must give draws of shape {shape}: {error}") from error
    return part


class UserReference(Reference):
    """Draws that fall outside the model's support are NaN: they count, and have no weight.

    The gradient is that of a fitted Student-t, as any force that depends on x alone leaves a move exact.
    """

    def __init__(self, space: Space, reference: Any) -> None:
        self._space, self.inputs, self.outputs = space, space.dim, space.dim
        self._parts = self._match(reference)
        self._natural, self._jacobians = (
            space.natural_function(space.model.free_RVs)[0],
            space.log_jacobians(),
        )
        x = self.draw(2048, np.random.default_rng(0))
        x = x[np.isfinite(x).all(axis=1)]
        if len(x) < 10:
            raise InputError(
                "The reference's draws lie outside the model's support. Give one that covers it."
            )
        self._stand_in = Mixture([fit_single(x, np.ones(len(x)))])
        self._callback = Callback(space.dim, space.dim, self._evaluate)

    def _match(self, reference: Any) -> list[tuple[slice, _Part]]:
        space = self._space
        slots = {slot.name: slot for slot in space.natural}

        def part(dist: Any, slot: Slot) -> tuple[slice, _Part]:
            discrete = np.dtype(slot.variable.dtype).kind != "f"
            return slot.span, _part(dist, slot.shape, repr(slot.name), discrete, space.model)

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
        return [
            (slice(0, size), _part(reference, (size,), f"{quoted(slots)} in one vector", False, space.model))
        ]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        values = np.concatenate([np.reshape(p.draw(count, rng), (count, -1)) for _, p in self._parts], axis=1)
        x = self._space.from_natural(unflatten(values, self._space.natural), rng)
        # An angle past π, or a vector off the simplex, would come back as another point.
        x[~np.isclose(self._natural(x)[1], values, rtol=1e-5, atol=1e-8).all(axis=1)] = np.nan
        return x

    def _evaluate(self, x: Floats) -> tuple[Floats, Floats]:
        values = self._natural.on_columns(x.T)[1].T
        valid = np.isfinite(values).all(axis=1)
        log_q = np.where(valid, self._jacobians.on_columns(x.T)[1].sum(axis=0), -np.inf)
        for span, part in self._parts if valid.any() else ():
            log_q[valid] += np.reshape(part.log_density(values[valid, span]), (valid.sum(), -1)).sum(axis=1)
        return log_q, self._stand_in.on_columns(x.T)[1].T

    def opened(self) -> AbstractContextManager[Handle]:
        return self._callback.opened()
