"""`Evidence`: an estimate of log Z with its error and its verdict."""

import math
from dataclasses import dataclass, field, fields
from html import escape
from os import PathLike

import numpy as np

from pymc_z import compat
from pymc_z.diagnostics.problem import Problem, as_problems
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.results import storage
from pymc_z.runtime.arrays import Floats

IMPROPER_DIMENSIONS = "improper_prior_dimensions"
"""The attribute of ``observed_data`` that counts the dimensions whose prior was left improper."""

SHARED_SE = "shared_se"
"""The attribute of ``weights`` that holds the part of the error which pooling runs does not shrink."""
SEEDS, FINGERPRINT = "seeds", "fingerprint"
"""Attributes by which `pool` tells that runs are independent, and of one density."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """log Z: the log integral of a model's density, with every prior normalised.

    Attributes
    ----------
    log_z, se
        The estimate and its standard error.
    reliable
        False if any check failed; ``se`` may then be far too small.
    problems
        One sentence or two for each failed check: the cause, then the remedy.
    method
        ``"ais"``, ``"bridge"``, ``"importance"`` or ``"exact"``; ``"pooled"`` for a pool of unlike methods.
    idata
        A trace with the method's diagnostics, the model's data and, except for a bridge, posterior draws.
    notes
        What was done on the way, such as a correction for a prior's mass, or a change of method.
    correction
        What was added to the log of the plain integral to normalise the priors.
    ess, pareto_k
        The effective number of weighted draws, and the shape of the weights' tail; NaN where there is none.
    bounds
        From annealing: a lower and an upper bound on log Z.

    Examples
    --------
    >>> evidence = pz.estimate_z(model)
    >>> evidence.log_z, evidence.se, evidence.reliable
    >>> az.summary(evidence.idata)
    """

    log_z: float
    se: float
    reliable: bool = True
    problems: tuple[Problem, ...] = ()
    method: str = "given"
    idata: compat.Trace = None
    se_parts: SeParts = field(default_factory=SeParts, kw_only=True)
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    correction: float = field(default=0.0, kw_only=True)
    ess: float = field(default=math.nan, kw_only=True)
    pareto_k: float = field(default=math.nan, kw_only=True)
    bounds: tuple[float, float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        settled = {
            name: float(getattr(self, name)) for name in ("log_z", "se", "correction", "ess", "pareto_k")
        }
        sound = bool(self.reliable) and not self.problems and math.isfinite(self.log_z + self.se)
        bounds = None if self.bounds is None else tuple(map(float, self.bounds))
        sequences = {"problems": as_problems(self.problems), "notes": tuple(self.notes), "bounds": bounds}
        for name, value in {**settled, **sequences, "reliable": sound}.items():
            object.__setattr__(self, name, value)

    @property
    def schedule(self) -> Floats | None:
        """From annealing: the inverse temperatures, from 0 to 1."""
        annealing = compat.trace_groups(self.idata).get("annealing")
        return None if annealing is None else np.concatenate([[0.0], annealing["beta"]])

    def _headline(self) -> str:
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        return f"log Z = {with_error(self.log_z, self.se)}, {verdict} ({self.method})"

    def _remarks(self) -> list[str]:
        return [f"Problem: {text}" for text in self.problems] + [f"Note: {text}" for text in self.notes]

    def __repr__(self) -> str:
        return "\n  ".join([self._headline(), *self._remarks()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(remark)}</li>" for remark in self._remarks())
        return f"<p><strong>{escape(self._headline())}</strong></p>" + (items and f"<ul>{items}</ul>")

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        """Save everything to one netCDF file, for `load`. A failed write leaves an older file whole."""
        values = {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.name not in ("idata", "se_parts")
        }
        storage.write(path, "Evidence", values, compat.trace_groups(self.idata))


def with_error(value: float, se: float) -> str:
    """Both to the place of the error's second figure, or of its first if it is below 0.01."""
    if not 0 < se < math.inf:
        return f"{value:z.6f} ± {se:g}"
    if se < 1e-6:
        return f"{value:z.6f} ± {se:.0e}"
    decimals = max(1 - math.floor(math.log10(se)), 0) if se >= 0.01 else -math.floor(math.log10(se))
    return f"{value:z.{decimals}f} ± {se:.{decimals}f}"


def improper_dimensions(evidence: Evidence) -> int | None:
    """None for a model with no data."""
    observed = compat.trace_groups(evidence.idata).get("observed_data")
    return None if observed is None else int(observed.attrs.get(IMPROPER_DIMENSIONS, 0))
