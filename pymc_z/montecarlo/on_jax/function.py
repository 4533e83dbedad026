"""A JAX function of one particle as a `Batched` one, with the moves that keep particles on its device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pymc_z.montecarlo.annealing import Annealer, Passage
from pymc_z.montecarlo.mcmc.chains import Record
from pymc_z.montecarlo.mcmc.hamiltonian import State
from pymc_z.montecarlo.on_jax import mixtures, moves
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import OnDevice
from pymc_z.runtime.executors import Portable
from pymc_z.runtime.random import Streams, fill_uniform, streams

# XLA compiles for each number of particles, so only these are used.
_BATCHES = 64, 1024, 16384, 262144
_NUMBERS_IN_AN_ARRAY = 2**25
_MOVES_AT_ONCE = 32
_in_double_precision = jax.enable_x64(True)


class JaxCode(Portable):
    """``build()`` gives ``core(x, *data) -> (value, vector)``. All that is jitted from it lives here."""

    @_in_double_precision
    def __init__(self, build: Callable[[], Callable[..., Any]]) -> None:
        self._build, core = build, build()

        def evaluate(data: Any, x: Any) -> Any:
            return tuple(jax.vmap(lambda one: core(one, *data), 1, -1)(x))

        def summed(data: Any, x: Any, live: Any, outputs: int) -> Any:
            value, vector = evaluate(data, x)
            totals = jnp.where(jnp.arange(value.size) < live, vector[outputs:], 0).sum(1)
            return value, vector[:outputs], totals

        def refresh(data: Any, reference: Any, x: Any) -> State:
            value, gradient = evaluate(data, x)
            if reference is None:
                return State(x, value, gradient, jnp.zeros_like(value), jnp.zeros_like(x))
            return State(x, value, gradient, *reference(x))

        def on_path(move: Callable[..., Any], *static: str) -> Callable[..., Any]:
            def run(data: Any, reference: Any, *arguments: Any, **options: Any) -> Any:
                return move(partial(refresh, data, reference), *arguments, **options)

            return jax.jit(run, static_argnames=static)

        self.evaluate, self.summed = jax.jit(evaluate), jax.jit(summed, static_argnames="outputs")
        self.refresh, self.anneal = jax.jit(refresh), on_path(moves.anneal)
        self.adjusted, self.unadjusted = on_path(moves.adjusted, "rows"), on_path(moves.unadjusted, "rows")

    def recipe(self) -> Callable[[], "JaxCode"]:
        return partial(JaxCode, self._build)


def _key(random: Streams) -> Any:
    fill_uniform(random, uniform := np.empty(1))
    return jax.random.key(int(uniform[0] * 2**52))


def _padded(values: Any, size: int) -> Any:
    """Along the last axis, with copies of the last entry."""
    return values[..., np.minimum(np.arange(size), values.shape[-1] - 1)]


def _room_for(count: int) -> int:
    return 4 ** -(-max(count - 1, 0).bit_length() // 2)


@dataclass(frozen=True)
class _OnHost:
    """A user's reference, which the device must call back to."""

    reference: Any

    def __call__(self, x: Any) -> Any:
        shapes = jax.ShapeDtypeStruct(x.shape[1:], x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: self.reference.on_columns(np.asarray(x)), shapes, x)


@dataclass(frozen=True, eq=False)
class JaxFunction(OnDevice):
    """``widest`` is the size of the largest array that one particle is likely to need."""

    inputs: int
    outputs: int
    code: JaxCode
    data: tuple[Any, ...]
    widest: int

    @staticmethod
    @_in_double_precision
    def with_data(inputs: int, outputs: int, code: JaxCode, data: Any, widest: int) -> "JaxFunction":
        return JaxFunction(inputs, outputs, code, jax.device_put(tuple(data)), widest)

    def __reduce__(self) -> tuple[Any, ...]:
        # JAX would unpickle its own arrays in single precision, unless the worker had chosen otherwise.
        data = [np.asarray(array) for array in self.data]
        return JaxFunction.with_data, (self.inputs, self.outputs, self.code, data, self.widest)

    @property
    def batch(self) -> int:  # type: ignore[override]
        return self._batch_for(_BATCHES[-1], 0)

    def _batch_for(self, count: int, least: int) -> int:
        most = min(max(count, least), _NUMBERS_IN_AN_ARRAY // max(self.widest, self.inputs, self.outputs, 1))
        return max((size for size in _BATCHES if size <= most), default=_BATCHES[0])

    def _batches(self, x: Floats, least: int = 0) -> Iterator[tuple[Floats, int]]:
        """Columns in batches of one size, each with the number that are not padding."""
        size = self._batch_for(x.shape[1], least)
        for first in range(0, x.shape[1], size):
            part = np.asarray(x[:, first : first + size], np.float64)
            yield _padded(part, size), part.shape[1]

    @_in_double_precision
    def on_columns(self, x: Floats) -> tuple[Floats, Floats]:
        results = [self.code.evaluate(self.data, part) for part, _ in self._batches(x)]
        values, vectors = zip(*results, (np.zeros(0), np.zeros((self.outputs, 0))), strict=True)
        return np.concatenate(values)[: x.shape[1]], np.hstack(vectors)[:, : x.shape[1]]

    @_in_double_precision
    def summed(self, x: Floats, outputs: int) -> tuple[Floats, Floats, Floats]:
        results = [self.code.summed(self.data, *batch, outputs=outputs) for batch in self._batches(x)]
        values, vectors, totals = zip(*results, strict=True)
        count = x.shape[1]
        return np.concatenate(values)[:count], np.hstack(vectors)[:, :count], np.sum(totals, axis=0)

    @_in_double_precision
    def anneal(self, annealer: Annealer, x: Floats, rng: np.random.Generator) -> list[Passage]:
        if isinstance(annealer.reference, Mixture):
            reference = jax.tree_util.Partial(mixtures.density, mixtures.padded(annealer.reference))
        else:
            reference = jax.tree_util.Partial(_OnHost(annealer.reference))
        shape = mixtures.padded(annealer.metric), np.flatnonzero(annealer.target.discrete)
        count, passages = annealer.steps.size, []
        schedule = np.arange(1, count + 1), annealer.betas[1:], annealer.steps, annealer.leapfrogs
        for start, live in self._batches(x.T, 1024):
            state, key = self.code.refresh(self.data, reference, start), _key(streams(rng))
            pieces = [(moves.log_ratio_of(state)[None], np.zeros((0, start.shape[1])))]
            for first in range(0, count, _MOVES_AT_ONCE):
                limits.check()
                piece = tuple(_padded(array[first:], _MOVES_AT_ONCE) for array in schedule)
                length = min(count - first, _MOVES_AT_ONCE)
                state, *recorded = self.code.anneal(self.data, reference, state, key, *shape, piece, length)
                pieces.append(tuple(recorded))
            log_ratios, acceptance = (np.vstack(arrays)[:, :live] for arrays in zip(*pieces, strict=True))
            passages.append(Passage(np.array(state.x).T[:live], log_ratios[: count + 1], acceptance[:count]))
        return passages

    @_in_double_precision
    def run_adjusted(
        self,
        state: State,
        random: Streams,
        step_size: Floats,
        scale: Floats,
        leapfrogs: Integers,
        gains: Floats,
        target_accept: float,
        moments: Floats,
        thin: int,
        record: Record,
    ) -> State:
        room, moments = max(_room_for(leapfrogs.size), 1024), moments if gains.size else np.zeros(0)
        schedule = _padded(leapfrogs, room), _padded(np.append(gains, 0.0), room)
        chains = moves.Chains(state, _key(random), step_size, scale, leapfrogs.size, thin)
        state, step_size[:], moments[:], kept = self.code.adjusted(
            self.data, None, chains, *schedule, target_accept, moments, rows=_room_for(len(record.log_p))
        )
        _fetch(kept, record)
        return state

    @_in_double_precision
    def run_unadjusted(
        self,
        state: State,
        random: Streams,
        step_size: Floats,
        scale: Floats,
        best: Floats,
        steps: int,
        thin: int,
        record: Record,
    ) -> tuple[State, int]:
        chains = moves.Chains(state, _key(random), step_size, scale, steps, thin)
        rows = _room_for(len(record.log_p))
        state, best[:], sound, kept = self.code.unadjusted(self.data, None, chains, best, rows=rows)
        _fetch(kept, record)
        sound = np.asarray(sound)
        return state, -1 if sound.all() else int(np.argmin(sound))


def _fetch(kept: Record, record: Record) -> None:
    for source, target in zip(kept, (record.x.swapaxes(0, 1), *record[1:]), strict=True):
        if len(target):
            target[:] = np.asarray(source)[: len(target)]
