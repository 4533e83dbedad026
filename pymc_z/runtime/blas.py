"""Hold BLAS to one thread while any of this process's threads needs that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock, Thread

from threadpoolctl import ThreadpoolController

from pymc_z.runtime.locking import after_fork


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _on_its_own_thread(action: Callable[[], None]) -> None:
    (thread := Thread(target=action)).start()
    thread.join()


class _ProcessWideLimit:
    """Set by the first holder and lifted by the last, which may be another thread.

    Both happen on a passing thread, so that limits which are each thread's own, as MKL's, are not touched.
    """

    def __init__(self) -> None:
        self._holders = 0
        self.new_lock()

    def new_lock(self) -> None:
        self._lock = Lock()

    def _set(self) -> None:
        self._limiter = _libraries().limit(limits=1)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                _on_its_own_thread(self._set)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                _on_its_own_thread(self._limiter.restore_original_limits)


_process_wide = _ProcessWideLimit()
after_fork(_process_wide.new_lock)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _process_wide, _libraries().limit(limits=1):
        yield
