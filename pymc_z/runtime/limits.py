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
| flag the result for a stage that was skipped | ``cut_short("The search")`` |
| stop the clock | ``with compiling():``, or as a decorator |

Costs are in the operations of `Batched.cost`. A density that wraps another is counted once, at its own cost.
Counts do not depend on the number of cores, so only the clock can make two runs of a seed differ. Outside a
limited call, nothing is counted and nothing is raised.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from numba.core import event

from pymc_z.errors import SamplingError, positive_number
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


class Need(NamedTuple):
    """Of a whole call. Unless it ``is_known``, this is the least that it could be."""

    evaluations: float
    operations: float
    is_known: bool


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
    needed: Need | None = None

    @property
    def limit_in_words(self) -> str:
        """The one that was reached."""
        if self.reached == SECONDS:
            return f"The time, max_seconds={self.max_seconds:g},"
        if self.reached == COST:
            return "The default budget, a few minutes' work,"
        return f"The budget, max_evaluations={self.max_evaluations:_.0f},"

    @property
    def what_to_raise(self) -> str:
        if self.reached == COST:
            return "Pass max_seconds= or max_evaluations= to allow more."
        return f"Raise {self.reached}."

    @property
    def seconds_left(self) -> float:
        """At most, if the work goes on as it has; a search's small batches set no pace."""
        if self.max_seconds < math.inf:
            return self.max_seconds - self.clock.seconds
        cost = self.operations / self.evaluations if self.evaluations else math.inf
        operations = min(
            self.max_operations - self.operations, (self.max_evaluations - self.evaluations) * cost
        )
        return operations / max(self.rate, OPERATIONS_A_SECOND / 4)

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
    evaluator: Any = None  # of dear functions; it is here as a call's threads are handed nothing else

    def part(self, fraction: float = 1.0) -> "Allowance":
        """Of what is left."""
        deadline = self.deadline
        if fraction < 1 and deadline < math.inf:
            deadline -= (1 - fraction) * max(deadline - self.call.clock.seconds, 0.0)
        evaluations = fraction * (self.most_evaluations - self.evaluations)
        operations = fraction * (self.most_operations - self.operations)
        flags = self.counts, self.stoppable
        return Allowance(self.call, deadline, evaluations, operations, *flags, evaluator=self.evaluator)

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


def call() -> Call:
    """Outside any, one that has no limits."""
    return own.call if (own := current()) else Call(math.inf, math.inf, math.inf)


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

    A call that another makes keeps to the limits of both, and to no default. If a limit is reached and the
    call has nothing to return, that becomes an error.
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
    except LimitReached as reached:
        if outer:
            raise
        if reached.limit == INTERRUPT:
            raise KeyboardInterrupt from None
        message = f"{call.limit_in_words} ran out before there was any result. {call.what_to_raise}"
        raise SamplingError(message) from None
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
    return _within(
        whole and Allowance(whole.call, never, never, never, False, False, evaluator=whole.evaluator)
    )


@contextmanager
def evaluated_by(evaluator: Any) -> Iterator[None]:
    """Inside, this `Evaluator` takes the batches of dear functions. With None, they are simply computed."""
    with nullcontext() if current() else limited(counted=False), share(1.0) as part:
        assert part
        part.evaluator = evaluator
        yield


def left(cost: float) -> float:
    """The evaluations, at this cost each, that the limits leave. What the clock leaves is a guess."""
    return max(min(own.by_limit(cost).values()), 0.0) if (own := current()) else math.inf


def seconds_left() -> float:
    return max(own.deadline - own.call.clock.seconds, 0.0) if (own := current()) else math.inf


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


def paid_each_time(keep: Callable[[Any], Any], work: Callable[[], _Result], cost: float) -> _Result:
    """``keep(work)``, for a cache. A call pays the same whether or not the result was kept already.

    Otherwise a seed's result would depend on the calls before. If the work is too much, it pays all it has.
    """
    with nullcontext() if current() else limited(counted=False):
        whole = current()
        assert whole
        totals = whole.call.evaluations, whole.call.operations

        def measured() -> tuple[_Result, float, float]:
            token = _allowance.set(part := replace(whole.part(), counts=True))
            try:
                return work(), part.evaluations, part.operations
            finally:
                _allowance.reset(token)
                whole.call.evaluations, whole.call.operations = totals

        try:
            result, evaluations, operations = keep(measured)
            paid(evaluations, operations / max(evaluations, 1))
        except LimitReached as reached:
            if reached.limit in (EVALUATIONS, COST):
                room = whole.by_limit(cost)
                count(min(room[EVALUATIONS], room[COST]), cost)
            raise
        return result


def fell_short(cost: float) -> None:
    """The plan has less work at this cost than was wanted, for the tightest limit's sake."""
    if own := current():
        room = own.by_limit(cost)
        own.call.reached = min(room, key=room.__getitem__)


def out_of_time() -> None:
    """As `fell_short`, for work that is planned by the clock alone."""
    call().reached = SECONDS


def foresee(evaluations: float, cost: float, is_known: bool) -> None:
    """So many more would reach the target."""
    own = call()
    if own.unfinished:  # there is no telling how long a search would have gone on
        evaluations, is_known = max(evaluations, 4 * own.evaluations), False
    own.needed = Need(own.evaluations + evaluations, own.operations + evaluations * cost, is_known)


def cut_short(stage: str) -> None:
    """A limit kept ``stage`` from ending, and the result must say so."""
    if (own := current()) and stage not in own.call.unfinished:
        own.call.unfinished.append(stage)


@dataclass
class Stop:
    """``with Stop() as stop:`` ends its block at a limit or at Ctrl-C, and is then true.

    After Ctrl-C, every thread of the call and of any call that made it stops at its next check.
    """

    cause: BaseException | None = None

    def __enter__(self) -> "Stop":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, KeyboardInterrupt | LimitReached):
            self.cause = error
            call().stopped |= isinstance(error, KeyboardInterrupt)
        return bool(self)

    def __bool__(self) -> bool:
        return self.cause is not None

    def give_up(self) -> NoReturn:
        """There is nothing to return."""
        raise self.cause or LimitReached(INTERRUPT if call().stopped else call().reached or INTERRUPT)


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

    def held(task: _Task) -> tuple[_Result, Any]:
        return _in_a_task(before.part(), work, task)

    def counted() -> Iterator[_Result]:
        # No name holds the iterator, or an error's traceback would keep its tasks running.
        for number, (result, part) in enumerate(each(held, tasks), 1):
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
