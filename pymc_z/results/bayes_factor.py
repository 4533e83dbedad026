"""`BayesFactor`: a ratio of two evidences, with its error and its verdict."""

from dataclasses import dataclass
from typing import Any

import xarray as xr

from pymc_z.diagnostics.problem import Problem
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged


@dataclass(frozen=True, repr=False)
class BayesFactor(Judged):
    """``log_bf`` = log Z_a - log Z_b, with its standard error and the verdict on both."""

    log_bf: float
    se: float
    problems: tuple[Problem, ...]
    notes: tuple[str, ...] = ()
    names: tuple[str, str] = ("a", "b")
    methods: tuple[str, ...] = ()

    def _summary(self) -> list[str]:
        return [f"log Bayes factor = {with_error(self.log_bf, self.se)}"]

    @classmethod
    def restored(cls, values: dict[str, Any], groups: dict[str, xr.Dataset]) -> "BayesFactor":
        return cls(**values)
