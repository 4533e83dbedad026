"""The errors and warnings raised on purpose, and the checks on simple arguments."""

import math
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from sys import _getframe
from typing import Any


class PymcZError(Exception):
    """The base of every error that pymc_z raises on purpose."""


class ReliabilityWarning(UserWarning):
    """A result should not be trusted as it stands. The message gives the cause and a remedy."""


class InputError(PymcZError, ValueError):
    """An argument, a model or a file cannot be used as given."""


class SamplingError(PymcZError, RuntimeError):
    """A run could not start, or could not go on."""


def warn_unreliable(message: str) -> None:
    """Warn, pointing at the user's call however deep in the package the cause was found."""
    package = str(Path(__file__).parent)
    level = 1
    while _getframe(level - 1).f_code.co_filename.startswith(package):
        level += 1
    warnings.warn(message, ReliabilityWarning, stacklevel=level)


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


def quoted(names: Iterable[object]) -> str:
    return ", ".join(repr(name) for name in names)
