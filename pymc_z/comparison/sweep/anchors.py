"""The full estimates of a sweep, and the time that all its parts share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_z import compat
from pymc_z.comparison.sweep.families import Continuous, Discrete, population_of
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import ReliabilityWarning, quiet
from pymc_z.evidence import methods
from pymc_z.evidence.driver import TARGET_SE
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.job import Job, job_for
from pymc_z.evidence.prior_mass import Correction
from pymc_z.graph.swept import Swept
from pymc_z.montecarlo.carrying import ISLANDS, Population, Tally
from pymc_z.posterior.evidence import evidence_of, is_estimated
from pymc_z.results import bambi_traces
from pymc_z.results.evidence import Evidence, problems_of
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.blocks import threads

_UNCOUNTED, _FOR_A_REDUCTION = 1e9, 3e9  # operations that any estimate takes in Python, and a reduced one


@dataclass(eq=False)
class Settings:
    """``options`` are those of `job_for` that every estimate shares."""

    options: dict[str, Any]
    target_se: float | None
    max_seconds: float
    rng: np.random.Generator
    seconds: float = 0.0
    interrupted: bool = False
    reserved: float = 0.0
    """The share of ``max_seconds`` that is kept for a later curve."""

    @property
    def aimed_se(self) -> float:
        return TARGET_SE if self.target_se is None else self.target_se

    @property
    def must_stop(self) -> bool:
        return self.interrupted or self._seconds_left <= 0

    @property
    def _seconds_left(self) -> float:
        return (1 - self.reserved) * self.max_seconds - self.seconds

    @contextmanager
    def part(self, share: float, counted: bool = True) -> Iterator[limits.Call]:
        """A call of its own, with the default limits on work, and this share of the time that is left."""
        seconds = max(share * self._seconds_left, 1e-9) if self.max_seconds < math.inf else None
        most = self.options["max_evaluations"] if counted else None
        with threads(self.options["cores"]), limits.limited(seconds, most, counted) as call:
            call.max_seconds = self.max_seconds
            try:
                with progress.showing(self.options["progressbar"]), quiet(ReliabilityWarning):
                    yield call
            finally:
                self.seconds += call.clock.seconds
                self.interrupted |= call.stopped

    def job(self, model: pm.Model, prior: Any) -> Any:
        return job_for(model, prior=prior, target_se=self.aimed_se, random_seed=self.rng, **self.options)


@dataclass
class Row:
    """``moments`` is (features, 4), as from a `Tally`."""

    log_z: float = math.nan
    se: float = math.nan
    problems: Sequence[Problem] = ()
    moments: Floats | None = None
    is_anchor: bool = False
    is_infinite: bool = False


@dataclass(eq=False)
class Anchor:
    """An estimate; with a ``family`` and its ``draws`` if other values can share its work.

    ``plain`` is before the priors were normalised, and ``cost`` is in operations.
    """

    row: Row
    evidence: Evidence | None = None
    plain: Row = field(default_factory=Row)
    family: Continuous | Discrete | None = None
    draws: Population | None = None
    correction: Correction = field(default_factory=Correction)
    has_varying_mass: bool = False
    cost: float = 0.0


@dataclass(frozen=True, eq=False)
class Subject:
    """A model, its ``prior=``, and the ``names`` of the variables whose moments are wanted."""

    model: pm.Model
    prior: Any
    swept: Swept
    names: Sequence[str]
    settings: Settings

    def anchor(self, value: float, share: float, to_carry: bool) -> Anchor:
        """It may take this ``share`` of the time."""
        settings, model = self.settings, self.model
        with self.swept.at(value), settings.part(share) as call:
            if is_estimated(model):
                options: Any = settings.options | {"prior": self.prior, "random_seed": settings.rng}
                anchor = Anchor(Row(), evidence_of(model, target_se=settings.target_se, **options))
            else:
                with settings.job(model, self.prior) as job:
                    anchor = self._from(job, value, to_carry and self.swept.is_real and not job.normalised)
            evidence = anchor.evidence
            assert evidence is not None
            anchor.row = Row(evidence.log_z, evidence.se, problems_of(evidence), is_anchor=True)
            anchor.cost += call.operations + _UNCOUNTED
            anchor.row.moments = self._moments(evidence)
        return anchor

    def _from(self, job: Job, value: float, to_carry: bool) -> Anchor:
        found: list[Estimate] = []

        def find() -> Estimate:
            estimate = methods.best_for(job, None, None, self.settings.target_se is None)
            if self.names and estimate.method == "exact" and estimate.x is None:  # a sum has no draws
                run = methods.weighted_for(job, "ais", None, None)
                problems = estimate.problems + run.problems
                estimate = replace(estimate, x=run.x, log_weights=run.log_weights, problems=problems)
            found.append(estimate)
            # A trace of the draws, and the weights that `pool` needs, would cost a quarter as much again.
            return estimate if self.names or job.normalised else replace(estimate, x=None, log_weights=None)

        anchor = Anchor(Row(), evidence := job.finished_or_not(find), correction=job.correction)
        if not (to_carry and found) or set(evidence.problems) - set(job.correction.problems):
            return anchor
        anchor.cost = _FOR_A_REDUCTION * bool(found[0].as_written)
        swept = self.swept.joined_by(job.prior_space.model)  # which may be a repaired copy
        with limits.lifted(), np.errstate(all="ignore"):
            if shared := population_of(job, found[0], swept, value, self.names):
                (anchor.family, anchor.draws), anchor.plain = shared, Row(found[0].log_z, found[0].se)
        masses = {term.name for factor in job.audit.factors for term in factor.terms} | {
            *job.audit.log_masses
        }
        anchor.has_varying_mass = bool(masses) and any(t.name in masses for t in swept.terms(job.prior_space))
        return anchor

    def _moments(self, evidence: Evidence) -> Floats | None:
        """A draw's copies are its neighbours, so runs of draws are nearly independent."""
        if not self.names or (posterior := compat.trace_groups(evidence.idata).get("posterior")) is None:
            return None
        posterior = bambi_traces.read(posterior, self.model)
        stored = [name if name in posterior else name.replace("/", "|") for name in self.names]
        arrays = [posterior[name].transpose("chain", "draw", ...).to_numpy() for name in stored]
        draws = np.hstack([array.reshape(array.shape[0] * array.shape[1], -1) for array in arrays])
        groups = min(ISLANDS, len(draws))
        draws = draws[: len(draws) // groups * groups].reshape(groups, -1, draws.shape[1]).astype(float)
        with np.errstate(all="ignore"):
            return Tally.of(np.zeros(draws.shape[:2]), draws).moments()

    def correction(self, value: float, share: float) -> Correction:
        with (
            self.swept.at(value),
            self.settings.part(share),
            self.settings.job(self.model, self.prior) as job,
        ):
            return job.correction
