"""Search a loss that is not convex for its lowest minimum, and say if the starts leave it in doubt."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.fitting.minima.line_scans import LineScans
from pymc_z.fitting.minima.samples import Sample
from pymc_z.fitting.optimiser import Optimiser, prior_curvature
from pymc_z.montecarlo import optimisers
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property

_ENOUGH_ARRIVALS = 3
_STARTS_IF_RUGGED, _MOST_STARTS = 8, 48
_MOST_EVALUATIONS, _MOST_WORK = 8000, 2.5e10  # work is evaluations × cases × parameters
_ROUNDS, _STEPS_IN_A_ROUND = 6, 40
_LONG_ROUNDS, _STEPS_IN_A_LONG_ROUND, _FEWEST_LONG_STARTS = 8, 150, 4
_SAME_LOSS = 0.05  # summed over the rows
_FEW_PARAMETERS = 12
"""Up to this many are read one by one, so a second minimum matters even if its density is as good."""


@dataclass(eq=False)
class Minimum:
    theta: Floats
    loss: float


@dataclass(frozen=True, eq=False)
class Found:
    """``theta`` is None if the first start is at the best minimum already."""

    theta: Floats | None = None
    problems: list[Problem] = field(default_factory=list)


def tolerance(sample: Sample) -> float:
    """Fitting k parameters to n rows costs k / 2n in each new row, so a smaller gap in loss is immaterial."""
    return min(sample.problem.space.dim / (2 * sample.size), thresholds.SAME_MINIMUM)


def descended_while_it_helps(
    optimiser: Optimiser, quick: Sample, check: Sample, theta: Floats, rounds: int
) -> Minimum:
    """L-BFGS on ``quick``, stopped early by the loss on ``check``: a network can learn fixed noise."""
    best = Minimum(theta, check(theta)[0])
    for _ in range(rounds):
        axes = optimiser.axes(theta, quick.own, 0.03)
        theta = optimisers.lbfgs(quick, theta, axes, _STEPS_IN_A_LONG_ROUND, [])[0]
        before, best = best, min(best, Minimum(theta, check(theta)[0]), key=lambda minimum: minimum.loss)
        if not before.loss - best.loss > tolerance(quick) / 20:
            break
    return best


@dataclass
class Multistart:
    """Starts are descended on ``quick``. ``check`` has more rows and noise, and decides close cases.

    Minima are told apart by their losses and not by θ, so swapped labels, units or signs make no difference.
    """

    optimiser: Optimiser
    quick: Sample
    make_check: Callable[[], Sample]
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.problem, self._same = self.optimiser.problem, _SAME_LOSS / self.quick.size
        self._budget = min(_MOST_EVALUATIONS, _MOST_WORK / (self.quick.cases * self.problem.space.dim))
        self._minima: list[Minimum] = []
        self._leads_to: dict[Minimum, Minimum] = {}

    @cached_property
    def check(self) -> Sample:
        return self.make_check()

    def run(self, first: Floats, others: Iterator[Floats], *, trusted: bool) -> Found:
        """A ``trusted`` first start is the user's, and needs no second to confirm its minimum."""
        progress.stage("Trying other starts")
        if not self.optimiser.small:
            return self._among_networks(first, others, trusted)
        self._first = first
        own = self._descended(first)
        ends = [self._hopped(own)]
        while len(ends) < _MOST_STARTS and self.quick.evaluations < self._budget:
            ends.append(self._hopped(self._descended(next(others))))
            fewest = min(1 + 2 * len(self._minima), _STARTS_IF_RUGGED)
            enough = _ENOUGH_ARRIVALS if self.quick.evaluations < self._budget / 2 else 2
            if self._arrivals(ends) >= enough and len(ends) >= fewest:
                break
        if not self._minima:
            return Found()
        best, problems = self._decided()
        if self._arrivals(ends) < 2 and not (trusted and best is own):
            problems = problems or self._disagreement(ends)
        there = best is own and self.quick(first)[0] - own.loss < 10 * tolerance(self.quick)
        return Found(None if there else best.theta, problems)

    def _among_networks(self, first: Floats, others: Iterator[Floats], trusted: bool) -> Found:
        """So many parameters have minima without number, and only their losses can be expected to agree."""
        budget = min(self._budget, self.optimiser.max_steps or math.inf)
        rounds = int(min(budget / _FEWEST_LONG_STARTS / _STEPS_IN_A_LONG_ROUND, _LONG_ROUNDS))
        if not rounds:
            return Found()
        ends: list[Minimum] = []
        for _ in range(2 * _FEWEST_LONG_STARTS):
            start = next(others) if ends else first
            end = descended_while_it_helps(self.optimiser, self.quick, self.check, start, rounds)
            ends.append(end if math.isfinite(end.loss) else Minimum(start, math.inf))
            done = self._arrivals(ends) > 1 or self.quick.evaluations >= 2 * budget
            if done and len(ends) >= _FEWEST_LONG_STARTS:
                break
        best = min(ends, key=lambda end: end.loss)
        confirmed = self._arrivals(ends) > 1 or (trusted and best is ends[0])
        return Found(best.theta, [] if confirmed else self._disagreement(ends))

    def _arrivals(self, ends: list[Minimum]) -> int:
        """How many starts ended as low as the lowest."""
        losses = np.array([end.loss for end in ends])
        return int(np.sum(losses <= losses.min() + tolerance(self.quick)))

    def _settled(self, sample: Sample, theta: Floats) -> Minimum:
        loss = sample(theta)[0]
        for _ in range(_ROUNDS * math.isfinite(loss)):
            axes = self.optimiser.axes(theta, 0, 0.0)
            theta = optimisers.lbfgs(sample, theta, axes, _STEPS_IN_A_ROUND, [], gtol=1e-4)[0]
            before, loss = loss, sample(theta)[0]
            if not before - loss > self._same / 5 or (sample is self.quick and self._known(loss)):
                break
        return Minimum(theta, loss if math.isfinite(loss) and not self._collapsed(theta) else math.inf)

    def _known(self, loss: float) -> Minimum | None:
        return next((minimum for minimum in self._minima if abs(minimum.loss - loss) < self._same), None)

    def _descended(self, start: Floats) -> Minimum:
        end = self._settled(self.quick, start)
        if known := self._known(end.loss):
            # Of minima that mirror each other, the user expects the one on the side of the first start.
            known.theta = min(known.theta, end.theta, key=lambda theta: math.dist(theta, self._first))
            return known
        if math.isfinite(end.loss) and not self._ran_away(end):
            self._minima.append(end)
            return end
        return Minimum(end.theta, math.inf)

    def _ran_away(self, end: Minimum) -> bool:
        """Whether a poor start only flattened the energy, as an infinite scale does."""
        problem, rows = self.problem, self.quick.rows
        if problem.support.step or not any(other.loss < end.loss for other in self._minima):
            return False
        values = problem.parameters.at(end.theta)
        own, swapped = (problem.energies(values, problem.u[order], rows) for order in (rows, rows[::-1]))
        return bool(np.std(own - swapped) < 0.1)

    def _collapsed(self, theta: Floats) -> bool:
        """Whether a mixture's component, or a hierarchy's scale, has shrunk to nothing."""
        problem, rows = self.problem, self.quick.rows
        line = np.cos(np.arange(theta.size))[None]
        now, at_first = (np.abs(prior_curvature(problem, at, line)).max() for at in (theta, self._first))
        if now > 1e6 * (at_first + 1 / problem.n):
            return True
        if problem.support.step:
            return False
        step = 1e-3 * problem.centre_and_spread[1]
        behind, here, ahead = (problem.row_energies(theta, rows, sign * step) for sign in (-1, 0, 1))
        rises = np.minimum(behind, ahead) - here
        return bool(rises.max() > 3 + 100 * np.median(np.abs(rises)))

    def _hopped(self, minimum: Minimum) -> Minimum:
        """From basin to lower basin, for as long as scans along the parameters find one."""
        while math.isfinite(minimum.loss) and self.quick.evaluations < self._budget:
            if minimum not in self._leads_to:
                lowest = min(self._minima, key=lambda other: other.loss)
                if minimum is not lowest and self.problem.space.dim > _FEW_PARAMETERS:
                    break
                axes = self.optimiser.axes(minimum.theta, 0, 0.0)
                points = LineScans(self.quick, minimum.theta, axes, self.rng).promising(2)
                ends = [minimum, *map(self._descended, points)]
                self._leads_to[minimum] = min(ends, key=lambda end: end.loss)
            before, minimum = minimum, self._leads_to[minimum]
            if before.loss - minimum.loss < tolerance(self.quick):
                break
        return minimum

    def _decided(self) -> tuple[Minimum, list[Problem]]:
        """The best minimum, and whether another has a different density that the rows cannot rule out."""
        best, *rest = sorted(self._minima, key=lambda minimum: minimum.loss)
        close = [other for other in rest[:3] if _compared(self.quick, best, other)[0] < 4]
        if not close:
            return best, []
        refined = {minimum: self._settled(self.check, minimum.theta) for minimum in [best, *close]}
        best, *rest = sorted(refined, key=lambda minimum: refined[minimum].loss)
        size, (tie, level) = self.problem.space.dim, thresholds.RIVAL_MINIMUM
        for other in rest if size <= _FEW_PARAMETERS else []:
            gap, distance = _compared(self.check, refined[best], refined[other])
            if gap < tie and distance > stats.chi2.isf(level, size):
                return best, self._rivalry(refined[best].theta, refined[other].theta)
        return best, []

    def _rivalry(self, best: Floats, other: Floats) -> list[Problem]:
        space = self.problem.space
        moves = np.abs(best - other) / (np.linalg.norm(self.optimiser.axes(best, 0, 0.0), axis=1) + 1e-300)
        name = space.names[int(np.argmax(moves))]
        first, second = (np.array2string(space.point(theta)[name], precision=3) for theta in (best, other))
        cause = (
            f"The loss has separate minima that fit about equally well, with {name!r} near {first} and near "
            f"{second}, and the errors cover only one."
        )
        remedy = (
            "Choose between them with a narrower prior, or drop a term that the data do not need, or add one "
            "that they do."
        )
        return [Problem("other_mode", cause, remedy)]

    def _disagreement(self, ends: list[Minimum]) -> list[Problem]:
        lowest, second = sorted([end.loss for end in ends] + [math.inf])[:2]
        gap = f", and the next was {second - lowest:.2g} a row higher" if second < math.inf else ""
        cause = f"The starts disagree: only one of {len(ends)} reached the lowest loss{gap}."
        remedy = (
            "A better minimum may have been missed. Fit again with initvals=fit.params and another seed, "
            "which tries new starts against this one, or narrow the priors to where the answer can be."
        )
        return [Problem("unfinished_search", cause, remedy, second - lowest, tolerance(self.quick))]


def _compared(sample: Sample, best: Minimum, other: Minimum) -> tuple[float, float]:
    """Vuong's statistic for the gap in loss; and the squared distance between the densities, in errors."""
    distance = sample.size * np.var(sample.losses(other.theta) - sample.losses(best.theta))
    return sample.size * (other.loss - best.loss) / np.sqrt(distance + 1e-300), distance
