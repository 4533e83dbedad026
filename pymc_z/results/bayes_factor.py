"""`BayesFactor`: a ratio of two evidences, with its error and its verdict."""

import math
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from pymc_z.diagnostics.problem import Problem
from pymc_z.results import storage
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged

METHODS = {
    "ais": "annealed importance sampling (AIS)",
    "smc": "sequential Monte Carlo (SMC)",
    "bridge": "bridge sampling",
    "importance": "importance sampling",
    "exact": "exact numerical integration",
    "pooled": "pooled runs of several methods",
}
_LARGEST_EXPONENT = 1e10  # past it, a double's logarithm does not fix three figures


@dataclass(frozen=True, repr=False)
class BayesFactor(Judged):
    """Z_a / Z_b: how many times as probable the data are under one model or statement as under another.

    Attributes
    ----------
    bf
        The Bayes factor. Past a float's range, about 10^±308, it is infinity or 0; it still prints in full.
    log_bf, se
        Its natural logarithm, and the standard error of that. Above 0 it favours the first of ``names``.
    names
        Of the numerator and the denominator.
    methods
        Those of the estimates behind it.
    reliable, problems, notes
        As for an `Evidence`.

    Examples
    --------
    >>> factor = pz.bayes_factor(with_effect, without, names=("effect", "null"))
    >>> print(factor.report())
    """

    log_bf: float
    se: float
    problems: tuple[Problem, ...]
    notes: tuple[str, ...] = ()
    names: tuple[str, str] = ("a", "b")
    methods: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(log_bf=float(self.log_bf), se=float(self.se))
        vars(self).update(names=tuple(map(str, self.names)), methods=tuple(self.methods))
        if math.isnan(self.log_bf) and not self.problems:
            vars(self).update(problems=(Problem("unspecified", "The ratio is not a number."),))

    @property
    def bf(self) -> float:
        return float(bf_of(self.log_bf))

    def _summary(self) -> list[str]:
        a, b = told_apart(self.names)
        return [
            f'Bayes factor = {bf_text(self.log_bf)} for "{a}" over "{b}"',
            f"log Bayes factor = {_log_text(self.log_bf, self.se)}",
        ]

    def report(self) -> str:
        """A sentence for a paper: the Bayes factor, its error and its method, and what it favours.

        If the result is not reliable, the text begins by saying so, and ends with the causes.
        """
        a, b = (f'"{name}"' for name in told_apart(self.names))
        methods = [METHODS.get(method, method) for method in dict.fromkeys(self.methods) if method != "given"]
        by = f", estimated by {' and '.join(methods)}" if methods else ""
        if math.isnan(self.log_bf):
            text = f"The Bayes factor for {a} over {b} could not be estimated"
        else:
            text = (
                f"The Bayes factor for {a} over {b} is {bf_text(self.log_bf)} (natural logarithm "
                f"{_log_text(self.log_bf, self.se)}, one standard error{by})"
            )
        if not self.reliable:
            causes = " ".join(problem.cause for problem in self.problems)
            return f"This result is not reliable, and should not be reported. {text}. {causes}"
        if not abs(self.log_bf) > 2 * self.se:
            return f"{text}: within that error, the data favour neither."
        first, second = (a, b) if self.log_bf > 0 else (b, a)
        if math.isinf(self.log_bf):
            return (
                f"The Bayes factor for {a} over {b} is {self.bf:g}: the data are impossible under {second}."
            )
        return f"{text}: the data favour {first} over {second} by a factor of {bf_text(abs(self.log_bf))}."

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        """Save it to one netCDF file, for `load`. A failed write leaves an older file whole."""
        storage.write(path, "BayesFactor", {item.name: getattr(self, item.name) for item in fields(self)}, {})

    @classmethod
    def restored(cls, values: dict[str, Any], groups: dict[str, xr.Dataset]) -> "BayesFactor":
        return cls(**values)


def bf_of(log_bf: Any) -> Any:
    """The exponential, which is infinity or 0 past a float's range, with no warning."""
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(log_bf)


def bf_text(log_bf: float) -> str:
    """exp(``log_bf``) to three figures, at any size: 0.0498, 17.3, 4.98e+12, 1.00e-10000."""
    if not math.isfinite(log_bf):
        return f"{bf_of(log_bf):g}"
    log10 = log_bf / math.log(10)
    if abs(log10) > _LARGEST_EXPONENT:
        return f"10^({log10:.6g})"
    figures, carry = f"{10 ** (log10 % 1):.2e}".split("e")
    exponent = math.floor(log10) + int(carry)
    if -3 <= exponent <= 3:
        return f"{float(figures) * 10**exponent:.{max(2 - exponent, 0)}f}"
    return f"{figures}e{exponent:+03d}"


def told_apart(names: tuple[str, str]) -> tuple[str, str]:
    a, b = names
    return (f"{a} (first)", f"{b} (second)") if a == b else (a, b)


def _log_text(log_bf: float, se: float) -> str:
    return with_error(log_bf, se) if abs(log_bf) < 1e15 else f"{log_bf:.6g} ± {se:.2g}"
