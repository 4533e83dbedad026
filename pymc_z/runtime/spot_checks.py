"""Keep a few of the points at which each compiled function is used, to check it there afterwards."""

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_z.runtime.arrays import Floats

_LAST_CALLS, _GROWTH = 6, 1.5


@dataclass(frozen=True, eq=False)
class Source:
    """What a function was compiled from. Functions that differ only in their data share a ``graph``.

    ``difference(function, x, whole)`` says how the two differ at a point, if they do. It may leave out the
    vector unless ``whole``. A call can afford it at this many ``points``.
    """

    graph: Hashable
    points: int
    difference: Callable[[Any, Floats, bool], str | None]


@dataclass
class _Calls:
    """Calls at growing intervals, which are mostly of the search, and the last few."""

    count: int = 0
    due: float = 0.0
    early: list[tuple[Any, Floats]] = field(default_factory=list)
    late: deque[tuple[Any, Floats]] = field(default_factory=lambda: deque(maxlen=_LAST_CALLS))


class Record(dict[Hashable, _Calls]):
    """The calls made inside a ``with`` block, and on the threads that `join` it."""

    def join(self) -> None:
        _record.set(self)

    def __enter__(self) -> None:
        self._token = _record.set(self)

    def __exit__(self, *error: object) -> None:
        _record.reset(self._token)
        if (outer := _record.get()) is not None:
            outer.update(self | outer)


_record: ContextVar[Record | None] = ContextVar("record", default=None)


def note(function: Any, columns: Floats) -> None:
    """``function`` is being evaluated at these points, (inputs, n)."""
    if function.source is None or (record := _record.get()) is None:
        return
    calls = record.get(function.source.graph) or record.setdefault(function.source.graph, _Calls())
    call = function, columns[:, :: columns.shape[1] // 9 + 1].copy()
    calls.count += 1
    if calls.count > calls.due:
        calls.due = _GROWTH * calls.count
        calls.early.append(call)
    else:
        calls.late.append(call)


def routes_taken() -> set[str]:
    """Those of the code that has run since the last check."""
    return {calls.early[0][0].route for calls in (_record.get() or {}).values() if calls.early}


def _chosen(calls: _Calls) -> list[tuple[Any, Floats]]:
    """Distinct points from all over the run, the latest first.

    Some are the latest with no finite value: particles shun a place where that is a mistake.
    """
    groups = [*calls.early, *calls.late][::-1]
    count, points = groups[0][0].source.points, dict[bytes, tuple[Any, Floats, bool]]()
    for function, columns in groups:
        for x, value in zip(columns.T, function.on_columns(columns)[0], strict=True):
            if np.isfinite(x).all():
                points.setdefault(x.tobytes(), (function, x, np.isfinite(value)))
    void = [point[:2] for point in points.values() if not point[2]][: count // 4]
    rest = [point[:2] for point in points.values() if point[2]]
    spread = np.linspace(0, len(rest) - 1, min(count - len(void), len(rest))).astype(int)
    return [rest[k] for k in spread] + void


def _first_difference(calls: _Calls) -> str | None:
    for k, (function, x) in enumerate(_chosen(calls)):
        if found := function.source.difference(function, x, k % 8 == 0):
            return str(found)
    return None


def first_mismatch() -> str | None:
    """How code that has run since the last check differs from its source, if it does."""
    record = _record.get()
    while record:
        # In a context of its own, the check's calls are not recorded.
        if found := Context().run(_first_difference, record.popitem()[1]):
            record.clear()
            return found
    return None
