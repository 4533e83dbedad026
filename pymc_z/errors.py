"""The errors and warnings raised on purpose, and the checks on simple arguments."""

import math
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from pathlib import Path
from sys import _getframe
from typing import Any, cast


class PymcZError(Exception):
    """The base of every error that pymc_z raises on purpose."""


class ReliabilityWarning(UserWarning):
    """A result should not be trusted as it stands. The message gives the cause and a remedy.

    ``problems`` holds the same as a `Problem` each.
    """

    problems: tuple[Any, ...] = ()


class InputError(PymcZError, ValueError):
    """An argument, a model or a file cannot be used as given."""


class SamplingError(PymcZError, RuntimeError):
    """A run could not start, or could not go on."""


class WriteError(PymcZError, OSError):
    """A file could not be written."""


class _OnOneThread(threading.local):
    """As a filter's pattern, it matches only on a thread that has given it another ``match``."""

    match: Any = re.compile("(?!)").match


@contextmanager
def quiet(category: type[Warning] = Warning, message: str = "") -> Iterator[None]:
    """Ignore warnings on this thread alone.

    `warnings.catch_warnings` would silence every thread, and undo what the others do to the filters.
    """
    pattern, filters = _OnOneThread(), cast(list[Any], warnings.filters)
    entry = "ignore", pattern, category, None, 0
    try:
        pattern.match = re.compile(message).match
        filters.insert(0, entry)
        yield
    finally:
        pattern.match = _OnOneThread.match  # another thread may hold a copy of the list
        for holder in filters, cast(list[Any], warnings.filters):
            with suppress(ValueError):
                holder.remove(entry)


def warn_at_caller(warning: Warning) -> None:
    """Point at the user's call, however deep in the package the cause was found."""
    package = str(Path(__file__).parent)
    level = 1
    while _getframe(level - 1).f_code.co_filename.startswith(package):
        level += 1
    warnings.warn(warning, stacklevel=level)


def positive_number(name: str, value: Any, example: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive, finite number; got {value!r}. Try {name}={example}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be a number between 0 and 1, such as 0.8; got {value!r}.")
    return float(value)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {quoted(choices)}; got {value!r}.")
    return value


def file_to_write(name: str, value: Any) -> Path:
    """The file itself, past any "~" and links."""
    if isinstance(value, str | os.PathLike):
        path = Path(os.path.realpath(os.path.expanduser(value)))
        if os.path.isfile(path) or (os.path.isdir(path.parent) and not os.path.lexists(path)):
            return path
    raise InputError(f"{name} must name an ordinary file in a folder that exists; got {value!r}.")


def quoted(names: Iterable[object]) -> str:
    return ", ".join(repr(name) for name in names)
