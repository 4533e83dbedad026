"""`RowEvidence`: log Z for each row of a model, with errors and verdicts."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pymc_z.diagnostics.problem import Problem
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged
from pymc_z.runtime.arrays import Flags, Floats


@dataclass(frozen=True, eq=False, repr=False)
class RowEvidence(Judged):
    """log p(x) for each row x, with that row's latent variables integrated out.

    Attributes
    ----------
    log_z, se, ess
        For each row: the estimate, its standard error, and the effective number of weighted draws. The rows'
        errors are independent. A row that was summed exactly has no error and an infinite ``ess``.
    pareto_k
        For each row, the shape of its weights' upper tail; NaN where there is none to fit. Past 0.5 it widens
        ``se``, and past 0.7 it is a problem, unless the largest weight is too small to matter.
    mean, mean_se
        The mean of ``log_z``, and its Monte Carlo error, bias included. It is the error for these rows; how
        the mean would vary with other rows is ``log_z.std() / √rows``.
    reliable
        False if any row failed a check. `summary` tells which.
    problems
        For each failed check: the rows, the cause, then the remedy. Its ``value`` is of the first row named.
    notes
        What was done on the way, such as a correction for a prior's mass.

    Examples
    --------
    >>> rows = pz.estimate_rows(model)
    >>> rows.mean, rows.mean_se, rows.reliable
    >>> rows.summary().nsmallest(5, "log_z")
    """

    log_z: Floats
    se: Floats
    ess: Floats
    problems: tuple[Problem, ...]
    notes: tuple[str, ...] = ()
    pareto_k: Floats = field(kw_only=True)
    _sound: Flags = field(kw_only=True)
    _labels: pd.Index = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for array in (self.log_z, self.se, self.ess, self.pareto_k, self._sound):
            array.setflags(write=False)

    @property
    def mean(self) -> float:
        return float(self.log_z.mean())

    @property
    def mean_se(self) -> float:
        """Two errors make every row low, and no mean over rows takes them away.

        The log of an unbiased estimate is low by about se² / 2, and a run cannot see mass that is less than
        one of its effective draws.
        """
        with np.errstate(divide="ignore"):
            bias = np.mean(self.se**2 / 2 + 1 / self.ess)
        return math.sqrt(np.mean(self.se**2) / self.se.size) + float(bias)

    def summary(self) -> pd.DataFrame:
        """The arrays, and ``reliable`` for each row, labelled by the rows' coordinate."""
        columns = {name: getattr(self, name) for name in ("log_z", "se", "ess", "pareto_k")}
        return pd.DataFrame(columns | {"reliable": self._sound}, self._labels.copy())

    def _summary(self) -> list[str]:
        count, low, high = self.log_z.size, np.nanmin(self.log_z), np.nanmax(self.log_z)
        failed = "" if self.reliable else f"; {count - self._sound.sum():,} not reliable"
        return [
            f"mean log Z = {with_error(self.mean, self.mean_se)} over {count:,} row{'s' * (count > 1)}",
            f"Rows: log Z from {low:.2f} to {high:.2f}, with se up to {self.se.max():.2g}{failed}",
        ]
