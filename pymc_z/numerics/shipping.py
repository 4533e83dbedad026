"""Run tasks on this process's threads or on a user's executor, whose workers build what they need once."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextvars import Context
from functools import cached_property, partial
from itertools import islice
from pickle import PicklingError
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from pymc_z.errors import InputError
from pymc_z.numerics.blocks import pool_for, threads

Results = Generator[tuple[int, Any], None, None]

_MOST_IN_FLIGHT, _BYTES_IN_FLIGHT = 1024, 2**28

_known: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
_recent: deque[Any] = deque(maxlen=8)  # keeps what a worker has built alive between its tasks
_building = RLock()


def _built(packed: bytes) -> Any:
    with _building:
        if (built := _known.get(packed)) is None:
            built = _known[packed] = cloudpickle.loads(packed)()
            _recent.append(built)
        return built


class Shipped(ABC):
    """Pickled as the way to make it, which each process then follows once."""

    @abstractmethod
    def recipe(self) -> Callable[[], Any]: ...

    @cached_property
    def _packed(self) -> bytes:
        return cloudpickle.dumps(self.recipe())

    def __reduce__(self) -> tuple[Any, ...]:
        _known[self._packed] = self
        return _built, (self._packed,)


def _on_a_worker(packed: bytes, task: Any) -> Any:
    def run() -> Any:
        with threads(1):  # the executor decides how many cores are used
            return _built(packed)(task)

    return Context().run(run)  # a forked worker must not draw on its parent's progress bar


def require_executor(executor: Any) -> None:
    if not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor; got {type(executor).__name__}. Pass one such "
            "as ProcessPoolExecutor() or Dask's client.get_executor(). For threads, cores= is enough."
        )
    try:
        executor.submit(int).cancel()
    except RuntimeError as error:
        raise InputError(f"The executor takes no tasks ({error}). Pass one that is still open.") from error


def as_finished(work: Callable[[Any], Any], tasks: Mapping[int, Any], executor: Executor | None) -> Results:
    """Each task's key with its result, in any order. Closing the iterator cancels those not yet begun."""
    window = _MOST_IN_FLIGHT
    if executor is not None:
        try:
            packed = cloudpickle.dumps(partial(partial, work))
        except (TypeError, ValueError, PicklingError) as error:
            raise InputError(
                f"executor= sends the model to its workers, and part of it cannot be pickled ({error}). "
                "Take that part out of your Op or reference, or leave executor= out."
            ) from error
        work, window = partial(_on_a_worker, packed), max(min(_BYTES_IN_FLIGHT // len(packed), window), 16)
    elif (executor := pool_for(len(tasks))) is None:
        yield from ((key, work(task)) for key, task in tasks.items())
        return
    waiting, running = iter(tasks.items()), dict[Future[Any], int]()
    try:
        while True:
            for key, task in islice(waiting, window - len(running)):
                running[executor.submit(work, task)] = key
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()
