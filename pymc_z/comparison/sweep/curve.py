"""log Z at each of some values: by full estimates at a few, the anchors, and by draws carried between them.

Draws set out from one anchor and must arrive at the other's log Z. Where they do not, or cannot be carried
at a small cost, a new anchor splits the stretch. At worst, every value has an estimate of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_z.comparison.sweep.anchors import Anchor, Row, Subject
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.errors import SamplingError
from pymc_z.evidence.exploration import InfiniteMassError
from pymc_z.evidence.prior_mass import Correction
from pymc_z.montecarlo.carrying import ISLANDS, Carrier, StuckError, Tally, log_ratios
from pymc_z.montecarlo.weights import log_mean, normalised, standard_error
from pymc_z.results.evidence import Evidence
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_SHARE_OF_TIME = 0.4  # of what is left, for an anchor that others may follow
_FOR_EACH_ROW = 0.5  # of an anchor's cost: the most that carrying may spend
_MOST_WASTED = 1 / 3  # likewise, on draws that did not arrive; past it, every value left is an anchor
_FOR_PRECISION = 0.5  # of an anchor's cost: what it spends to go from the accepted error to the target


@dataclass(eq=False)
class Curve:
    """``values`` ascend. ``evidence`` is that of a reliable anchor, if there is one."""

    subject: Subject
    values: Floats
    rows: dict[int, Row] = field(default_factory=dict)
    evidence: Evidence | None = None
    error: SamplingError | None = None
    _anchors: dict[int, Anchor] = field(default_factory=dict)
    _wasted: float = 0.0

    def fill(self) -> None:
        """A limit or Ctrl-C leaves some ``rows`` out."""
        settings, stretches = self.subject.settings, [(0, len(self.values) - 1)]
        try:
            while stretches and not settings.must_stop:
                low, high = stretches.pop()
                self._anchors = {i: anchor for i, anchor in self._anchors.items() if i >= low}
                stretches += self._left_of(low, high)
        except KeyboardInterrupt:
            settings.interrupted = True
        self._anchors.clear()

    def _left_of(self, low: int, high: int) -> list[tuple[int, int]]:
        """Work on a stretch of values, and give the parts that remain, the next one last."""
        first, last, middle = self._anchor(low), self._anchor(high), (low + high) // 2
        if high - low < 2:
            return []
        if not first.family:
            return [(low + 1, high)]
        if not last.family:
            return [(low, high - 1)]
        is_worth_trying = (
            self._wasted < _MOST_WASTED * len(self.values) and not self.subject.settings.must_stop
        )
        return [] if is_worth_trying and self._carried(low, high) else [(middle, high), (low, middle)]

    def _anchor(self, index: int) -> Anchor:
        if index not in self._anchors:
            if self.subject.settings.must_stop:
                return Anchor(Row())
            try:
                anchor = self.subject.anchor(self.values[index], _SHARE_OF_TIME, len(self.values) > 2)
            except SamplingError as error:
                self.error, anchor = self.error or error, Anchor(_failed(error))
            self._anchors[index], self.rows[index] = anchor, anchor.row
            if evidence := anchor.evidence:
                self.evidence = self.evidence if self.evidence and self.evidence.reliable else evidence
        return self._anchors[index]

    def _carried(self, low: int, high: int) -> bool:
        settings, indices = self.subject.settings, list(range(low, high + 1))
        start, end = self._anchors[low], self._anchors[high]
        cost, carrier = (start.cost + end.cost) / 2, None
        try:
            with settings.part(1.0, counted=False), np.errstate(all="ignore"):
                if not _is_within(end, start):
                    start, end, indices = end, start, indices[::-1]
                assert start.family and start.draws  # noqa: PT018
                values, budget = self.values[indices], max(_FOR_EACH_ROW * (len(indices) - 2), 1) * cost
                carrier = Carrier(start.family, start.draws, values, _is_tame, budget, settings.rng)
                tallies = self._tallies(carrier, start, end, cost)
                log_z, se, _ = _pinned(tallies, start.plain, end.plain)
                if _scouts_find_more(start, end, values, log_z, se, settings.rng) or of_compiled_code():
                    raise StuckError
        except (StuckError, SamplingError):
            self._wasted += carrier.spent / cost if carrier else 1.0
            return False
        shared = self._shared_correction(low, high)
        for index, tally, plain in zip(indices, tallies, map(Row, log_z, se), strict=True):
            if index in (low, high):  # the carried draws are the more numerous
                self.rows[index].moments = tally.moments()
            elif not settings.must_stop:
                self.rows[index] = self._normalised(index, plain, tally, shared)
        return True

    def _tallies(self, carrier: Carrier, start: Anchor, end: Anchor, cost: float) -> list[Tally]:
        """By as many passes as the errors need."""
        settings = self.subject.settings
        aimed = max(settings.aimed_se, start.plain.se, end.plain.se)
        accepted = max(thresholds.CARRIED_SE, aimed) if settings.target_se is None else aimed
        progress.stage("Carrying draws between estimates", len(carrier.values))
        tallies, passes = carrier.first_pass(min(settings.aimed_se**-2, 2048)), 1
        budget, carrier.budget, most = carrier.budget, math.inf, math.inf
        while True:
            _, se, surprise = _pinned(tallies, start.plain, end.plain)
            spread = max(np.sum(ISLANDS * tally.shares.sum(axis=0) ** 2) - 1 for tally in tallies)
            shortfall = max((se.max() / accepted) ** 2, spread / thresholds.ISLANDS_SPREAD)
            # An error that does not fall as it should is that of the anchor's draws, or of rare heavy ones.
            most, each = min(most, 2 * shortfall * passes + 1), carrier.spent / passes
            if not surprise <= thresholds.ARRIVAL:
                raise StuckError
            if shortfall <= 1 and (se.max() <= aimed or carrier.spent + each > _FOR_PRECISION * cost):
                return tallies
            if not (shortfall <= 1 or max(shortfall * passes, passes + 1) <= min(most, budget / each)):
                raise StuckError
            progress.stage("Carrying more draws")
            tallies, passes = list(map(Tally.__add__, tallies, carrier.another_pass())), passes + 1

    def _shared_correction(self, low: int, high: int) -> Correction | None:
        """The priors' masses, unless they change along the stretch. Most, as that of delta > 0, do not."""
        ends = self._anchors[low], self._anchors[high]
        if not any(anchor.has_varying_mass for anchor in ends):
            return ends[0].correction
        try:
            found = [anchor.correction for anchor in ends]
            found += [self.subject.correction(self.values[(low + high) // 2], _SHARE_OF_TIME)]
        except SamplingError:
            return None
        spread, se = float(np.ptp([own.value for own in found])), max(own.se for own in found)
        if spread > thresholds.ARRIVAL * se + thresholds.CONSTANT_MASS or any(own.problems for own in found):
            return None
        return replace(found[-1], se=math.hypot(se, spread / 2))

    def _normalised(self, index: int, plain: Row, tally: Tally, shared: Correction | None) -> Row:
        try:
            correction = shared or self.subject.correction(self.values[index], _SHARE_OF_TIME)
        except SamplingError as error:
            return _failed(error)
        se = math.hypot(plain.se, correction.se, thresholds.LEAST_CARRIED_SE)
        return Row(plain.log_z + correction.value, se, correction.problems, tally.moments())


def _failed(error: SamplingError) -> Row:
    return Row(
        problems=[Problem("no_estimate", f"There is no estimate. {error}")],
        is_infinite=isinstance(error, InfiniteMassError),
    )


def _is_tame(log_weights: Floats) -> bool:
    is_harmless = normalised(log_weights).max() <= thresholds.HARMLESS_WEIGHT
    return bool(is_harmless or not pareto_k(log_weights) > thresholds.DOUBTFUL_TAIL)


def _is_within(inner: Anchor, outer: Anchor) -> bool:
    """Whether KL(inner ‖ outer) is the lesser. Weights have the lighter tails from the wider density."""

    def divergence(one: Anchor, other: Anchor) -> float:
        assert one.family and one.draws and other.draws  # noqa: PT018
        weights = normalised(one.draws.log_weights)
        losses = one.draws.heights - one.family.heights(one.draws.x, other.draws.value)
        return float(weights[weights > 0] @ losses[weights > 0]) + other.plain.log_z - one.plain.log_z

    return not divergence(inner, outer) > divergence(outer, inner)


def _pinned(tallies: list[Tally], start: Row, end: Row) -> tuple[Floats, Floats, float]:
    """log Z and its error at each value, given both anchors; and the gap on arrival, in its own errors.

    The gap is shared out among the values by their errors' covariance with it, which is least squares. A gap
    of several errors shows that those are understated, and widens them as much.
    """
    ratios, pulls = log_ratios(tallies)
    covariances = start.se**2 + pulls @ pulls[-1]
    gap, variance = end.log_z - start.log_z - ratios[-1], covariances[-1] + end.se**2
    variances = start.se**2 + np.sum(pulls**2, axis=1) - covariances**2 / variance
    se = np.sqrt(np.maximum(variances, (start.se**-2 + end.se**-2) ** -1))
    surprise = abs(gap) / math.sqrt(variance)
    return start.log_z + ratios + gap * covariances / variance, se * max(surprise, 1.0), surprise


def _scouts_find_more(
    start: Anchor, end: Anchor, values: Floats, log_z: Floats, se: Floats, rng: np.random.Generator
) -> bool:
    """A mode may have mass only between the anchors, where neither's draws would show it."""
    return any(
        of_gap(log_mean(weights) - log_z[i], math.hypot(se[i], standard_error(weights)), "", "")
        for anchor in (start, end)
        if anchor.family
        for i, weights in enumerate(anchor.family.scouted(values[1:-1], rng), 1)
    )
