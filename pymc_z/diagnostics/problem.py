"""`Problem`: one failed check, as text for people and as fields for programs."""

import math
from collections.abc import Iterable
from dataclasses import FrozenInstanceError
from typing import Any, Self

from pymc_z.errors import ReliabilityWarning, warn_at_caller


class Problem(str):
    """Why a result is not reliable. As a string it reads ``cause``, then ``remedy``.

    Attributes
    ----------
    code
        The name of the check, such as ``"heavy_tail"``. Codes are stable, and the wording is not.
    cause, remedy
        What was found, and what to do about it.
    value, limit
        What the check measured, and the threshold that it crossed; NaN where it has none.

    Examples
    --------
    >>> "imprecise" in {problem.code for problem in evidence.problems}
    """

    code: str
    cause: str
    remedy: str
    value: float
    limit: float

    def __new__(
        cls, code: str, cause: str, remedy: str = "", value: float = math.nan, limit: float = math.nan
    ) -> Self:
        self = super().__new__(cls, f"{cause} {remedy}" if remedy else cause)
        vars(self).update(code=code, cause=cause, remedy=remedy, value=float(value), limit=float(limit))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.code, self.cause, self.remedy, self.value, self.limit)

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def within(self, context: str) -> "Problem":
        """The same problem, with words before it that say where it arose."""
        return Problem(self.code, f"{context} {self.cause}", self.remedy, self.value, self.limit)


def as_problems(texts: Iterable[str]) -> tuple[Problem, ...]:
    """Plain text, from a user or from a file that kept no codes, gets the code ``"unspecified"``."""
    return tuple(text if isinstance(text, Problem) else Problem("unspecified", text) for text in texts)


def warn_unreliable(problems: Iterable[Problem], headline: str = "") -> None:
    """One warning for all of ``problems``, and none if there are none."""
    if problems := tuple(problems):
        warning = ReliabilityWarning(" ".join([headline, *problems]).lstrip())
        warning.problems = problems
        warn_at_caller(warning)
