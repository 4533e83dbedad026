"""The limits on a call's time and work, which any code can ask about.

Most code needs none of this. The calls of a `Target`'s density or any other that is `Batched.counted`,
annealing, sweeps and the blocks of final runs are counted where they are made, on any thread of
`in_parallel`. Past a limit they raise `LimitReached`, and the call returns what `so_far.record` has kept.

| To | Write |
|---|---|
| plan | ``left(density.cost)``: the evaluations that all the limits still allow |
| stop here if a limit has passed | ``check()`` |
| count work that no density sees | ``with paid(evaluations, cost):`` |
| keep a stage from using everything | ``with suppress(LimitReached), share(0.5):`` |
| flag the result for a stage that was skipped | ``cut_short("the search")`` |
| stop the clock | ``with compiling():``, or as a decorator |

Costs are in the operations of `Batched.cost`. A density that wraps another is counted once, at its own cost.
Counts do not depend on the number of cores, so only the clock can make two runs of a seed differ. Outside a
limited call, nothing is counted and nothing is raised.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from numba.core import event

from pymc_z.errors import positive_number
from pymc_z.runtime.clock import Clock

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

OPERATIONS_A_SECOND = 1e10
"""About what two cores do."""
DEFAULT_EVALUATIONS, DEFAULT_OPERATIONS = 100_000_000, 100 * OPERATIONS_A_SECOND
SECONDS, EVALUATIONS, COST, INTERRUPT = "max_seconds", "max_evaluations", "cost", "interrupt"
"""What can stop a call. The limit on its ``COST`` is the default one."""

_SECONDS_FOR_A_RATE = 0.05


class LimitReached(BaseException):
    """Like `KeyboardInterrupt`, it passes ``except Exception``. Public calls never let it out."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        self.limit = limit


@dataclass
class Call:
    """What all the threads and stages of a call share. Its totals lag and lead, so only reports use them."""

    max_seconds: float
    max_evaluations: float
    max_operations: float
    clock: Clock = field(default_factory=Clock)
    evaluations: float = 0.0
    operations: float = 0.0
    stopped: bool = False
    reached: str | None = None
    unfinished: list[str] = field(default_factory=list)

    @property
    def rate(self) -> float:
        """Operations a second, so far."""
        seconds = self.clock.seconds
        is_known = seconds > _SECONDS_FOR_A_RATE and self.operations > 0
        return self.operations / seconds if is_known else OPERATIONS_A_SECOND


@dataclass
class Allowance:
    """A call's, a stage's or a task's. Only one thread changes it."""

    call: Call
    deadline: float
    most_evaluations: float
    most_operations: float
    counts: bool = True
    stoppable: bool = True
    evaluations: float = 0.0
    operations: float = 0.0

    def part(self, fraction: float = 1.0) -> "Allowance":
        """Of what is left."""
        deadline = self.deadline
        if fraction < 1 and deadline < math.inf:
            deadline -= (1 - fraction) * max(deadline - self.call.clock.seconds, 0.0)
        evaluations = fraction * (self.most_evaluations - self.evaluations)
        operations = fraction * (self.most_operations - self.operations)
        return Allowance(self.call, deadline, evaluations, operations, self.counts, self.stoppable)

    def add(self, part: "Allowance") -> None:
        self.evaluations += part.evaluations
        self.operations += part.operations

    def by_limit(self, cost: float) -> dict[str, float]:
        """The evaluations that each limit leaves."""
        seconds = self.deadline - self.call.clock.seconds
        return {
            EVALUATIONS: self.most_evaluations - self.evaluations,
            COST: (self.most_operations - self.operations) / cost,
            SECONDS: seconds * self.call.rate / cost,
        }

    def check(self, evaluations: float = 0.0, cost: float = 0.0) -> None:
        if self.call.stopped and self.stoppable:
            raise LimitReached(INTERRUPT)
        if self.deadline < math.inf and self.call.clock.seconds > self.deadline:
            limit = SECONDS
        elif self.counts and self.evaluations + evaluations > self.most_evaluations:
            limit = EVALUATIONS
        elif self.counts and self.operations + evaluations * cost > self.most_operations:
            limit = COST
        else:
            return
        self.call.reached = limit
        raise LimitReached(limit)


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def current() -> Allowance | None:
    return _allowance.get()


@contextmanager
def _within(part: Allowance | None) -> Iterator[Any]:
    whole, token = _allowance.get(), _allowance.set(part)
    try:
        yield part
    finally:
        _allowance.reset(token)
        if whole and part:
            whole.add(part)


@contextmanager
def limited(max_seconds: Any = None, max_evaluations: Any = None, counted: bool = True) -> Iterator[Call]:
    """For a public call, from its user's arguments. Only time limits one that is not ``counted``.

    A call that another makes keeps to the limits of both, and to no default.
    """
    seconds = math.inf if max_seconds is None else positive_number(SECONDS, max_seconds, 60)
    evaluations, operations, outer = math.inf, math.inf, current()
    if max_evaluations is not None:
        evaluations = int(positive_number(EVALUATIONS, max_evaluations, 10**8))
    elif counted and not outer:
        evaluations, operations = DEFAULT_EVALUATIONS, DEFAULT_OPERATIONS if seconds == math.inf else math.inf
    call = outer.call if outer else Call(seconds, evaluations, operations)
    part = outer.part() if outer else Allowance(call, math.inf, evaluations, operations)
    part.deadline = min(part.deadline, seconds + (call.clock.seconds if outer else 0.0))
    part.most_evaluations = min(part.most_evaluations, evaluations)
    try:
        with _within(part):
            yield call
    finally:
        call.stopped |= not outer  # tasks that were abandoned end too


def share(fraction: float) -> AbstractContextManager[Allowance | None]:
    """Inside, the limits are this fraction of what was left."""
    return _within((whole := current()) and whole.part(fraction))


def uncounted() -> AbstractContextManager[object]:
    """For work that has been paid for already. The clock still holds."""
    if part := (whole := current()) and whole.part():
        part.counts = False
    return _within(part)


def lifted() -> AbstractContextManager[object]:
    """For the little that it takes to report a result."""
    whole, never = current(), math.inf
    return _within(whole and Allowance(whole.call, never, never, never, counts=False, stoppable=False))


def left(cost: float) -> float:
    """The evaluations, at this cost each, that the limits leave. What the clock leaves is a guess."""
    return max(min(own.by_limit(cost).values()), 0.0) if (own := current()) else math.inf


def check(evaluations: float = 0.0, cost: float = 0.0) -> None:
    """Raise `LimitReached` if a limit has passed, or if so many more evaluations would pass one."""
    if own := current():
        own.check(evaluations, cost)


def paid(evaluations: float, cost: float) -> AbstractContextManager[object]:
    """`check` and `count` them. The block that then does them is `uncounted`."""
    check(evaluations, cost)
    count(evaluations, cost)
    return uncounted()


def count(evaluations: float, cost: float) -> None:
    """For work that is done, and was checked beforehand."""
    if (own := current()) and own.counts:
        for tally in own, own.call:
            tally.evaluations += evaluations
            tally.operations += evaluations * cost


def cut_short(stage: str) -> None:
    """A limit kept ``stage`` from ending, and the result must say so."""
    if (own := current()) and stage not in own.call.unfinished:
        own.call.unfinished.append(stage)


def stop() -> None:
    """After Ctrl-C: every thread of the call, and of any call that made it, stops at its next check."""
    if own := current():
        own.call.stopped = True


def on_any_thread(work: Callable[[_Task], _Result]) -> Callable[[_Task], _Result]:
    """``work`` under the present clock, and `uncounted`."""
    whole = current()

    def run(task: _Task) -> _Result:
        return _in_a_task(whole and replace(whole.part(), counts=False), work, task)[0]

    return run


def mapped(each: Callable[..., Any], work: Callable[[_Task], _Result], tasks: Any) -> Iterator[_Result]:
    """``each(work, tasks)``, on whichever threads it uses.

    A task is held to what was left before the first began, and counts once its result is taken. So what a
    task may do does not depend on when the others ran.
    """
    if not (whole := current()):
        return each(work, tasks)
    before = whole.part()
    results = each(lambda task: _in_a_task(before.part(), work, task), tasks)

    def counted() -> Iterator[_Result]:
        for number, (result, part) in enumerate(results, 1):
            whole.add(part)
            if number < len(tasks) and part.evaluations:
                whole.check()
            yield result

    return counted()


def _in_a_task(part: Allowance | None, work: Callable[[_Task], _Result], task: _Task) -> tuple[_Result, Any]:
    token = _allowance.set(part)
    try:
        check()
        return work(task), part
    finally:
        _allowance.reset(token)


@contextmanager
def compiling() -> Iterator[None]:
    _PAUSES.on_start(None)
    try:
        yield
    finally:
        _PAUSES.on_end(None)


class _Pauses(event.Listener):
    """Numba holds its lock to compile a kernel or to load one, which it does at the kernel's first use."""

    def on_start(self, _: Any) -> None:
        if own := current():
            own.call.clock.pause()

    def on_end(self, _: Any) -> None:
        if own := current():
            own.call.clock.resume()


event.register("numba:compiler_lock", _PAUSES := _Pauses())
