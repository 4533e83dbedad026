"""`Evidence`: an estimate of log Z with its error and its verdict."""

import math
from dataclasses import dataclass, field, fields
from os import PathLike

import numpy as np

from pymc_z import compat
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.errors import InputError, whole_number
from pymc_z.results import storage
from pymc_z.results.judged import Judged
from pymc_z.runtime.arrays import Floats

IMPROPER_DIMENSIONS = "improper_prior_dimensions"
"""The attribute of ``observed_data`` that counts the dimensions whose prior was left improper."""

BAMBI_PRIORS = "bambi_priors"
"""The attribute of ``observed_data`` that says, as JSON, which priors Bambi chose."""

ROLES = "variables"
"""The attribute of ``observed_data`` that says, as JSON, what `average` must know of the variables."""

SEEDS, FINGERPRINT = "seeds", "fingerprint"
"""Attributes by which `pool` tells that runs are independent, and of one density."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Judged):
    """log Z: the log integral of a model's density, with every prior normalised.

    Attributes
    ----------
    log_z, se
        The estimate and its standard error.
    se_parts
        A read-only mapping of what ``se`` is made of, which adds to it in quadrature: ``sampling``, ``tail``,
        ``missed_mass``, ``prior_mass``, and any others. Error of no known source is ``unspecified``.
    reliable
        False if any check failed; ``se`` may then be far too small.
    problems
        A `Problem` for each failed check: the cause, then the remedy.
    method
        ``"ais"``, ``"smc"``, ``"bridge"``, ``"importance"`` or ``"exact"``; ``"pooled"`` for a mixed pool.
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
    evaluations
        Of the density, in the whole call: the search, the pilots, the final run and the checks. None where
        they were not counted, as in an exact sum.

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
    evaluations: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        numbers = "log_z", "se", "correction", "ess", "pareto_k"
        vars(self).update({name: float(getattr(self, name)) for name in numbers})
        if self.se < 0:
            raise InputError(f"se must not be negative; got {self.se}.")
        vars(self).update(
            reliable=bool(self.reliable) and not self.problems and math.isfinite(self.log_z + self.se),
            se_parts=_adding_to(self.se, SeParts(**self.se_parts)),
            bounds=None if self.bounds is None else tuple(map(float, self.bounds)),
            evaluations=None if self.evaluations is None else whole_number("evaluations", self.evaluations),
        )

    @property
    def schedule(self) -> Floats | None:
        """From annealing: the inverse temperatures, from 0 to 1."""
        annealing = compat.trace_groups(self.idata).get("annealing")
        return None if annealing is None else np.concatenate([[0.0], annealing["beta"]])

    def _summary(self) -> list[str]:
        work = [f"{self.evaluations:,} evaluations of the density"] if self.evaluations else []
        return [f"log Z = {with_error(self.log_z, self.se)}", *work]

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        """Save everything to one netCDF file, for `load`. A failed write leaves an older file whole."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "idata"}
        storage.write(path, "Evidence", values, compat.trace_groups(self.idata))


def _adding_to(se: float, parts: SeParts) -> SeParts:
    """Parts that fall short of ``se`` are kept beside the rest. Parts that exceed it cannot be its own."""
    if math.isclose(total := parts.total, se):
        return parts
    if 0 < total < se:
        return parts + SeParts(unspecified=se * math.sqrt(1 - (total / se) ** 2))
    return SeParts(unspecified=se)


def problems_of(evidence: Evidence) -> tuple[Problem, ...]:
    """At least one if it is not reliable, for a result that rests on it."""
    unexplained = Problem("unspecified", "An estimate is marked as not reliable, or is not finite.")
    return evidence.problems or (() if evidence.reliable else (unexplained,))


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
