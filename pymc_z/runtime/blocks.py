"""Cut particles into blocks and run the blocks on threads."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from numba import config

from pymc_z.errors import whole_number
from pymc_z.runtime import limits
from pymc_z.runtime.blas import one_blas_thread
from pymc_z.runtime.locking import call_lock, call_lock_released, serve_a_call
from pymc_z.runtime.simd.lanes import WIDTH
from pymc_z.runtime.spot_checks import Record

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# A kernel holds about ten arrays of this many numbers, which then fit a core's own cache.
_NUMBERS_IN_A_BLOCK = 4096
_FEWEST_BLOCKS = 8
# About a millisecond, and a tenth of one. On less, threads mostly wait for Python's lock.
_OPERATIONS_IN_A_TASK, _FEWEST_OPERATIONS = 2**23, 2**20


class _Pool(ThreadPoolExecutor):
    is_open = True


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)
_count: ContextVar[int] = ContextVar("count", default=0)


def blocks(particles: int, dim: int) -> list[slice]:
    """The cut depends on the problem alone, so a seed gives the same result on any number of cores."""
    size = min(max(_NUMBERS_IN_A_BLOCK // max(dim, 1), 64), 512, -(-particles // _FEWEST_BLOCKS))
    size = WIDTH * max(-(-size // WIDTH), 1)
    return [slice(start, min(start + size, particles)) for start in range(0, particles, size)]


def even_slices(count: int, most: int) -> list[slice]:
    """Of equal length, at most ``most``; and a power of two of them, if few, to share among threads."""
    parts = -(-count // most)
    size = -(-count // (parts if parts > 16 else 1 << (parts - 1).bit_length()))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def lane_slices(count: int, most: int, operations: float) -> list[slice]:
    """As `even_slices`, in whole sets of lanes; and at least two, if each of ``count`` takes long enough."""
    sets, most = -(-count // WIDTH), max(most // WIDTH, 1)
    if count * operations > _OPERATIONS_IN_A_TASK:
        most = min(most, -(-sets // 2))
    return [slice(cut.start * WIDTH, min(cut.stop * WIDTH, count)) for cut in even_slices(sets, most)]


def tasks_of(count: int, operations: float) -> list[slice]:
    """Runs of blocks that are worth a thread's while, if each of ``count`` takes so many operations."""
    together = 1 + int(_OPERATIONS_IN_A_TASK / (operations + 1))
    if count * operations > 2 * _FEWEST_OPERATIONS:
        together = min(together, -(-count // 2))
    return even_slices(count, together)


def core_count(cores: int | None) -> int:
    return config.NUMBA_NUM_THREADS if cores is None else whole_number("cores", cores)


def _enlist(record: Record) -> None:
    serve_a_call()
    record.join()


@contextmanager
def _using(pool: _Pool | None, count: int) -> Iterator[None]:
    tokens = _pool.set(pool), _count.set(count)
    try:
        yield
    finally:
        _pool.reset(tokens[0])
        _count.reset(tokens[1])


@contextmanager
def threads(cores: int | None) -> Iterator[None]:
    """Let `in_parallel` use this many cores, by default all. BLAS gets one, or it would compete."""
    count = core_count(cores)
    with call_lock(), one_blas_thread(), (record := Record()):
        pool = _Pool(count, initializer=_enlist, initargs=(record,))
        try:
            with _using(pool if count > 1 else None, count):
                yield
        finally:
            pool.is_open = False  # a traceback may keep an abandoned iterator, and so its tasks, alive
            pool.shutdown(cancel_futures=True)


def threads_in_use() -> int:
    return max(_count.get(), 1)


def pool_for(tasks: int) -> ThreadPoolExecutor | None:
    """The threads, if these tasks can keep them busy. If not, each task does better to share its own work."""
    pool = _pool.get()
    return pool if pool and tasks >= 2 * _count.get() else None


def in_parallel(work: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> Iterator[_Result]:
    """The results in order, each as soon as it is ready. The tasks keep to the call's limits."""
    if _count.get():  # not in a step of pm.sample, which has process-wide settings of its own
        with call_lock_released():
            pass
    pool = _pool.get()
    each = map if pool is None or len(tasks) == 1 else partial(_beside_the_caller, pool)
    return limits.mapped(each, work, tasks)


def _beside_the_caller(
    pool: _Pool, work: Callable[[_Task], _Result], tasks: Sequence[_Task]
) -> Iterator[_Result]:
    """As ``pool.map``, but the caller is one of the workers: to wake a thread can take as long as a task."""
    futures = deque(Future[_Result]() for _ in tasks)
    waiting = deque(zip(futures, tasks, strict=True))

    def run_next() -> bool:
        try:
            future, task = waiting.popleft()
        except IndexError:
            return False
        try:
            with _using(None, 0):
                result = work(task)
        except BaseException as error:
            future.set_exception(error)
            if isinstance(error, KeyboardInterrupt):  # the others wait their turn, as on one core
                raise
        else:
            future.set_result(result)
        return True

    for _ in range(min(_count.get(), len(tasks)) - 1):
        pool.submit(all, iter(lambda: pool.is_open and run_next(), False))
    try:
        while futures:
            if futures[0].done() or not run_next():
                yield futures.popleft().result()
    finally:
        waiting.clear()
