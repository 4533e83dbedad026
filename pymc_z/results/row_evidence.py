"""`RowEvidence`: log Z for each row of a model, with errors and verdicts."""

import math
from dataclasses import dataclass, field
from html import escape

import numpy as np
import pandas as pd

from pymc_z.results.evidence import with_error
from pymc_z.runtime.arrays import Flags, Floats


@dataclass(frozen=True, eq=False, repr=False)
class RowEvidence:
    """log p(x) for each row x, with that row's latent variables integrated out.

    Attributes
    ----------
    log_z, se, ess
        For each row: the estimate, its standard error, and the effective number of weighted draws. The rows'
        errors are independent. A row that was summed exactly has no error and an infinite ``ess``.
    mean, mean_se
        The mean of ``log_z``, and its Monte Carlo error, bias included. It is the error for these rows; how
        the mean would vary with other rows is ``log_z.std() / √rows``.
    reliable
        False if any row failed a check. `summary` tells which.
    problems
        For each failed check: the rows, the cause, then the remedy.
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
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    _sound: Flags = field(kw_only=True)
    _labels: pd.Index = field(kw_only=True)

    def __post_init__(self) -> None:
        for array in (self.log_z, self.se, self.ess, self._sound):
            array.setflags(write=False)

    @property
    def reliable(self) -> bool:
        return not self.problems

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
        """``log_z``, ``se``, ``ess`` and ``reliable`` for each row, labelled by the rows' coordinate."""
        columns = {"log_z": self.log_z, "se": self.se, "ess": self.ess, "reliable": self._sound}
        return pd.DataFrame(columns, self._labels.copy())

    def _headline(self) -> str:
        count = self.log_z.size
        verdict = "reliable" if self.reliable else f"NOT RELIABLE in {count - self._sound.sum():,}"
        rows = f"{count:,} row{'s' * (count > 1)}"
        return f"mean log Z = {with_error(self.mean, self.mean_se)} over {rows}, {verdict}"

    def _remarks(self) -> list[str]:
        low, high = self.log_z.min(), self.log_z.max()
        return [
            f"Rows: log Z from {low:.2f} to {high:.2f}, with se up to {self.se.max():.2g}",
            *(f"Problem: {text}" for text in self.problems),
            *(f"Note: {text}" for text in self.notes),
        ]

    def __repr__(self) -> str:
        return "\n  ".join([self._headline(), *self._remarks()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(remark)}</li>" for remark in self._remarks())
        return f"<p><strong>{escape(self._headline())}</strong></p><ul>{items}</ul>"
