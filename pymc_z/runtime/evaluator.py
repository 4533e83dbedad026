"""Where the batches of a dear function are computed: from memory, from a checkpoint, on workers, or here.

A function's value at a point is the same wherever it is computed. So this serves every stage of a call with
no change to any algorithm, and the clock may choose the place without deciding a result.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from pymc_z.errors import InputError
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched, Evaluate
from pymc_z.runtime.checkpoints import Checkpoint
from pymc_z.runtime.executors import Workers, packed_size

_POINTS_IN_A_BATCH, _TASKS_IN_A_BATCH = 1024, 128
# A task must be worth its trip, and the function goes with each one.
_SECONDS_IN_A_TASK, _BYTES_SENT_A_SECOND = 0.005, 2e7
_SECONDS_SAVED_BY_A_BYTE = 1e-6  # so gradients fill at most a megabyte for each second of work
_SLOW_SECONDS = 0.002
_BYTES_REMEMBERED, _BYTES_OF_AN_ENTRY = 2**26, 150


class _Memory:
    """The results at the latest points, in two generations."""

    def __init__(self, function: Batched) -> None:
        self._size = _BYTES_REMEMBERED // (8 * (function.inputs + function.outputs) + _BYTES_OF_AN_ENTRY)
        self._new: dict[bytes, bytes] = {}
        self._old: dict[bytes, bytes] = {}

    def get(self, point: bytes) -> bytes:
        return self._new.get(point) or self._old.get(point, b"")

    def add(self, points: list[bytes], table: Floats) -> int:
        """How many of them were new."""
        count = sum(not self.get(point) for point in set(points))
        self._new.update(zip(points, _rows(table), strict=True))
        if len(self._new) > self._size:
            self._old, self._new = self._new, {}
        return count


@dataclass
class _Facts:
    """What has been learnt of a function."""

    seconds: float | None = None  # for each point, in its latest batch
    packed_size: int = 0
    digest: bytes = b""
    replays: int = 0


@dataclass(eq=False)
class Evaluator:
    """For one call, on all its threads. ``calls`` counts the points given to black boxes, once each."""

    workers: Workers = field(default_factory=Workers)
    checkpoint: Checkpoint | None = None
    calls: int = 0
    _facts: WeakKeyDictionary[Batched, _Facts] = field(default_factory=WeakKeyDictionary)
    _memories: WeakKeyDictionary[Batched, _Memory] = field(default_factory=WeakKeyDictionary)
    _digests: Counter[str] = field(default_factory=Counter)
    _lock: Lock = field(default_factory=Lock)

    def apart(self) -> "Evaluator":
        """With a count and a memory of its own, as it would have on a worker."""
        return replace(self, calls=0, _memories=WeakKeyDictionary())

    def add(self, calls: int) -> None:
        with self._lock:
            self.calls += calls

    def takes(self, function: Batched) -> bool:
        return bool(
            function.dear and (function.dear.is_black_box or self.workers.executor or self.checkpoint)
        )

    @property
    def is_slow(self) -> bool:
        """Whether a few points of some density are enough to keep a worker busy."""
        with self._lock:
            return any(f.is_counted and (own.seconds or 0) > _SLOW_SECONDS for f, own in self._facts.items())

    def __call__(self, function: Batched, here: Evaluate, x: Floats) -> tuple[Floats, Floats]:
        """``here(x)``, where ``here`` computes ``function`` in this process."""
        table = np.full((len(x), 1 + function.outputs), np.nan)
        # A draw beyond a prior's wall, or a move that diverged, is NaN. A user's code may hang on that.
        points = np.flatnonzero(~np.isnan(x).any(axis=1))
        with self._lock:
            facts = self._facts.setdefault(function, _Facts())
        with limits.evaluated_by(None), limits.uncounted():
            for first in range(0, points.size, _POINTS_IN_A_BATCH):
                limits.check()
                rows = points[first : first + _POINTS_IN_A_BATCH]
                table[rows] = self._batch(function, facts, here, np.ascontiguousarray(x[rows], float))
        return table[:, 0].copy(), table[:, 1:].copy()

    def _batch(self, function: Batched, facts: _Facts, here: Evaluate, x: Floats) -> Floats:
        """A row for each point: its value, and then its vector."""
        assert function.dear
        compute = partial(self._computed, function, facts, here)
        if not function.dear.is_black_box:
            return self._filed(function, facts, here, x, partial(compute, x))
        points = _rows(x)
        with self._lock:
            memory = self._memories.setdefault(function, _Memory(function))
            known = {point: memory.get(point) for point in points}
        new = [point for point, row in known.items() if not row]

        def completed() -> Floats:
            if new:
                known.update(zip(new, _rows(compute(_joined(new))), strict=True))
            return _joined([known[point] for point in points])

        table = self._filed(function, facts, here, x, completed) if new else completed()
        with self._lock:
            self.calls += memory.add(points, table)
        return table

    def _filed(
        self, function: Batched, facts: _Facts, here: Evaluate, x: Floats, compute: Callable[[], Floats]
    ) -> Floats:
        if not (self.checkpoint and function.dear):
            return compute()
        with self._lock:
            if not facts.digest:
                # Graphs that differ only inside a user's Op share a digest. Their order tells them apart.
                self._digests[digest := function.dear.digest()] += 1
                facts.digest = f"{digest} {self._digests[digest]} ".encode()
        key = hashlib.sha1(facts.digest + x.tobytes()).digest()
        if (table := self.checkpoint.read_evaluations(key, len(x), 1 + function.outputs)) is not None:
            facts.replays += 1
            if facts.replays.bit_count() == 1:
                _require_the_same(here, x, table)
            return table
        table = compute()
        seconds = (facts.seconds or 0.0) * len(x)
        if not table[:, 1:].view(np.int64).any():  # there is no gradient
            self.checkpoint.write_evaluations(key, table[:, :1], seconds)
        elif seconds >= _SECONDS_SAVED_BY_A_BYTE * table.nbytes:
            self.checkpoint.write_evaluations(key, table, seconds)
        return table

    def _computed(self, function: Batched, facts: _Facts, here: Evaluate, x: Floats) -> Floats:
        if self.workers.executor and facts.seconds is None and len(x) > 1:  # one point shows the pace
            return np.vstack([self._computed(function, facts, here, part) for part in (x[:1], x[1:])])
        if len(x) < (fewest := self._fewest_in_a_task(function, facts)):
            done = [_timed(here, x)]
        else:
            count = int(min(len(x) / fewest, self.workers.count, _TASKS_IN_A_BATCH))
            tasks, parts = dict(enumerate(np.array_split(x, count))), {}
            with closing(self.workers.finished(partial(_timed, function), tasks)) as results:
                for key, parts[key] in results:  # noqa: B007
                    limits.check()
            done = [parts[key] for key in tasks]
        # A worker's first task also loads its kernels.
        facts.seconds = float(np.median([seconds / len(table) for table, seconds in done]))
        return np.vstack([table for table, _ in done])

    def _fewest_in_a_task(self, function: Batched, facts: _Facts) -> float:
        if not (self.workers.executor and facts.seconds):
            return math.inf
        facts.packed_size = facts.packed_size or packed_size(function)
        return max((_SECONDS_IN_A_TASK + facts.packed_size / _BYTES_SENT_A_SECOND) / facts.seconds, 1.0)


def _rows(table: Floats) -> list[bytes]:
    whole, width = table.tobytes(), 8 * table.shape[1]
    return [whole[k * width : (k + 1) * width] for k in range(len(table))]


def _joined(rows: list[bytes]) -> Floats:
    return np.frombuffer(bytearray().join(rows)).reshape(len(rows), -1)


def _timed(evaluate: Evaluate, x: Floats) -> tuple[Floats, float]:
    start = perf_counter()
    return np.column_stack(evaluate(x)), perf_counter() - start


def _require_the_same(here: Evaluate, x: Floats, stored: Floats) -> None:
    """No digest sees into the code of a user's Op, so now and then a stored value is computed again."""
    k = int(np.argmax(np.nan_to_num(stored[:, 0], nan=-np.inf)))
    if not np.isclose(now := here(x[k : k + 1])[0][0], stored[k, 0], rtol=1e-8, equal_nan=True):
        raise InputError(
            f"The checkpoint is of another density: it holds {stored[k, 0]:.9g} at a point where the model "
            f"now gives {now:.9g}. Undo the change to the model's code, or name another file."
        )
