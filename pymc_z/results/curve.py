"""`RateDistortion`: a model's rate and distortion over the weight of its likelihood."""

from dataclasses import dataclass

import pandas as pd

from pymc_z.diagnostics.problem import Problem
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RateDistortion(Judged):
    """The curve of p_β ∝ prior × likelihood^β, on which log Z(β) = -rate - β distortion.

    Attributes
    ----------
    table
        Indexed by ``beta``, with ``rate``, ``distortion`` and ``log_z``, their standard errors ``rate_se``,
        ``distortion_se`` and ``log_z_se``, and ``ess``, the effective number of particles. The rows share
        their particles, so their errors are correlated.
    reliable, problems, notes
        As in `Evidence`.

    Examples
    --------
    >>> pz.rate_distortion(model).table.loc[1.0]
    """

    table: pd.DataFrame
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    def _summary(self) -> list[str]:
        betas, names = self.table.index, ("rate", "distortion", "log_z")
        details = [
            f"β = {beta:.3g}: "
            + ", ".join(f"{name} {with_error(row[name], row[name + '_se'])}" for name in names)
            for beta, row in self.table[betas.isin([betas[0], 1.0, betas[-1]])].iterrows()
        ]
        span = f"{len(betas)} values of β from {betas[0]:.3g} to " if len(betas) > 1 else "β = "
        return [f"Rate and distortion at {span}{betas[-1]:.3g}", *details]
