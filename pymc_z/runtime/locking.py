"""Calls on several threads take turns.

PyMC, PyTensor, Numba, pandas and ArviZ change process-wide settings for a moment and then put back what they
found, as `warnings.catch_warnings` and `config.change_flags` do. Of two threads that overlap in that, one
puts back the other's change, for good. So one call runs at a time, and gives way only between its blocks of
particles, where none of those libraries is at work.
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


class _Turns:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._queue, self.thread = threading.RLock(), threading.Lock(), _Thread()

    def take(self) -> None:
        with self._queue:  # or a thread that gives way would have the lock back before any other woke
            self._lock.acquire()

    def give(self) -> bool:
        """Whether this thread had the turn. The lock is asked, as Ctrl-C could leave a flag out of date."""
        try:
            self._lock.release()
        except RuntimeError:
            return False
        return True


def after_fork(reset: Callable[[], None]) -> None:
    """A child has its parent's locks, without the threads that would release them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


_turns = _Turns()
after_fork(_turns.reset)


@contextmanager
def part_of_a_call() -> Iterator[None]:
    """Work that a call is waiting for, and which so must not wait for the turn."""
    thread = _turns.thread
    before, thread.is_in_a_call = thread.is_in_a_call, True
    try:
        yield
    finally:
        thread.is_in_a_call = before


def serve_a_call() -> None:
    """As `part_of_a_call`, for the rest of this thread's life."""
    _turns.thread.is_in_a_call = True


@contextmanager
def turn() -> Iterator[None]:
    if _turns.thread.is_in_a_call:
        yield
        return
    try:
        _turns.take()
        with part_of_a_call():
            yield
    finally:
        _turns.give()


def in_turn(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For every public call."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with turn():
            return function(*arguments, **options)

    return call


@contextmanager
def giving_way() -> Iterator[None]:
    """Let other calls run meanwhile. The caller must hold no lock that they may need."""
    had_the_turn = _turns.give()
    try:
        yield
    finally:
        if had_the_turn:
            _turns.take()


class cached_property(functools.cached_property[_Result]):
    """Python 3.11's holds one lock for all instances, on which two calls that take turns would deadlock."""

    def __init__(self, function: Callable[[Any], _Result]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
