"""One lock serialises the calls of several threads.

PyMC, PyTensor, Numba, pandas and ArviZ change process-wide settings for a moment and then put back what they
found, as `warnings.catch_warnings` and `config.change_flags` do. Of two threads that overlap in that, one
puts back the other's change, for good. So one call runs at a time, and releases the lock only between its
blocks of particles, where none of those libraries is at work.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Thread(threading.local):
    is_in_a_call = False


class _CallLock:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._queue, self.thread = threading.RLock(), threading.Lock(), _Thread()

    def acquire(self) -> None:
        with self._queue:  # or a thread that releases the lock would have it back before any other woke
            self._lock.acquire()

    def release(self) -> bool:
        """Whether this thread held it. The lock is asked, as Ctrl-C could leave a flag out of date."""
        try:
            self._lock.release()
        except RuntimeError:
            return False
        return True


def after_fork(reset: Callable[[], None]) -> None:
    """A child has its parent's locks, without the threads that would release them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


_calls = _CallLock()
after_fork(_calls.reset)


@contextmanager
def part_of_a_call() -> Iterator[None]:
    """Work that a call is waiting for, and which so must not wait for the lock."""
    thread = _calls.thread
    before, thread.is_in_a_call = thread.is_in_a_call, True
    try:
        yield
    finally:
        thread.is_in_a_call = before


def serve_a_call() -> None:
    """As `part_of_a_call`, for the rest of this thread's life."""
    _calls.thread.is_in_a_call = True


@contextmanager
def call_lock() -> Iterator[None]:
    if _calls.thread.is_in_a_call:
        yield
        return
    try:
        _calls.acquire()
        with part_of_a_call():
            yield
    finally:
        _calls.release()


def serialised(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For every public call."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with call_lock():
            return function(*arguments, **options)

    return call


@contextmanager
def call_lock_released() -> Iterator[None]:
    """Let other calls run meanwhile. The caller must hold no lock that they may need."""
    was_held = _calls.release()
    try:
        yield
    finally:
        if was_held:
            _calls.acquire()


class cached_property(functools.cached_property[_Result]):
    """Python 3.11's holds one lock for all instances, on which two serialised calls would deadlock."""

    def __init__(self, function: Callable[[Any], _Result]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
