"""The best estimate of log Z so far: for the progress bar, and for a call that is stopped.

Call `record`, or `montecarlo.weights.record_weights`, whenever a stage has one. It is of the plain integral
of the model's whole density, so work on a part of it, or on any other integral, goes in ``with aside():``.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from pymc_z.runtime.arrays import Floats


class Rough(NamedTuple):
    """``source`` follows the words "the estimate from". A ``guess`` may be out by any amount."""

    source: str
    log_z: float
    se: float = math.inf
    guess: bool = False
    method: str = "rough"
    log_weights: Floats | None = None

    @property
    def rank(self) -> int:
        return 0 if self.guess else 1 + (self.se < math.inf)


@dataclass
class SoFar:
    """``shift`` is what the priors' masses add, once that is known."""

    best: Rough | None = None
    shift: float | None = None


_so_far: ContextVar[SoFar | None] = ContextVar("so_far", default=None)


def current() -> SoFar | None:
    return _so_far.get()


@contextmanager
def aside() -> Iterator[SoFar]:
    """A fresh record, for another integral."""
    token = _so_far.set(record := SoFar())
    try:
        yield record
    finally:
        _so_far.reset(token)


def record(
    source: str,
    log_z: float,
    se: float = math.inf,
    *,
    guess: bool = False,
    method: str = "rough",
    log_weights: Floats | None = None,
) -> None:
    """Leave ``se`` out unless it is known. This replaces any earlier estimate that is of no better kind."""
    new, own = Rough(source, float(log_z), float(se), guess, method, log_weights), _so_far.get()
    if own and math.isfinite(log_z) and (own.best is None or new.rank >= own.best.rank):
        own.best = new
