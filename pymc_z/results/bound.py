"""`Elbo`: a lower bound on log Z, with its parts, its errors and its verdict."""

from dataclasses import dataclass

import pandas as pd

from pymc_z.diagnostics.problem import Problem
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elbo(Judged):
    """The evidence lower bound of a reference q: E_q log(p/q) = -rate - distortion = log Z - gap.

    Attributes
    ----------
    value, se
        The bound and its standard error.
    rate, rate_se
        KL(q ‖ prior). None where the model has no proper prior.
    distortion, distortion_se
        -E_q log likelihood. None where ``rate`` is.
    gap, gap_se
        KL(q ‖ posterior). None unless ``evidence=`` was given.
    tightened
        The importance-weighted bound, in the columns ``value`` and ``se``, indexed by its number of draws k.
    reliable, problems, notes
        As in `Evidence`.

    Examples
    --------
    >>> bound = pz.elbo(approx)
    >>> bound.value, bound.rate, bound.tightened.loc[64, "value"]
    """

    value: float
    se: float
    tightened: pd.DataFrame
    rate: float | None = None
    rate_se: float | None = None
    distortion: float | None = None
    distortion_se: float | None = None
    gap: float | None = None
    gap_se: float | None = None
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    def _summary(self) -> list[str]:
        parts = {
            "rate (KL from the prior)": (self.rate, self.rate_se),
            "distortion (expected negative log-likelihood)": (self.distortion, self.distortion_se),
            "gap (KL from the posterior)": (self.gap, self.gap_se),
        }
        if (most := self.tightened.index[-1]) > 1:
            parts[f"tightened by {most} draws"] = tuple(self.tightened.loc[most])
        details = [
            f"{name} = {_figure(value, se)}" for name, (value, se) in parts.items() if value is not None
        ]
        return [f"ELBO = {_figure(self.value, self.se)}", *details]


def _figure(value: float, se: float | None) -> str:
    if abs(value) < 1e12:
        return with_error(value, se or 0.0)
    return f"{value:.3g}" + (f" ± {se:.2g}" if abs(value) < float("inf") else "")
