"""Fit a reference to a pilot's particles, and keep the kind that unseen particles favour."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.mode_search.modes import Modes
from pymc_z.montecarlo.mode_search.search import ModeSearch, missing_peaks, unsearched
from pymc_z.montecarlo.pilot import covering_reference
from pymc_z.montecarlo.references.box import Box, InBox
from pymc_z.montecarlo.references.independent_axes import unmixing
from pymc_z.montecarlo.references.marginals import fit_marginals
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.montecarlo.references.mixture_fit import fit_clipped
from pymc_z.montecarlo.smc.pilot import Pilot
from pymc_z.montecarlo.smc.population import Tempered, joined, log_ratios
from pymc_z.montecarlo.weights import log_sum, resample, spread_sample
from pymc_z.runtime.arrays import Floats

MOST_DIMENSIONS = 128  # past this, a population's fits at every stage cost more than they save
_SNAPSHOTS, _WALKS = 4, 12
_MOST_FITTED = 2048
_LUCK = 0.2  # in log Z, by which the modes may outweigh a pilot that has lost none
_PRODUCT_MARGIN = 0.5  # in nats; a mixture also holds the search's peaks, so it wins a tie
_STRAIGHT_TAILS = 0.05  # in nats, for what a mean log density hardly shows
# A path's length follows the KL divergence left. A reference whose moves cost more must cut a share of that.
_DEARER, _LONG_PATH, _SINGLE_DOF = 0.5, 10.0, 6.0


@dataclass(frozen=True, eq=False)
class Cloud:
    """A ``pilot``'s particles at a few times along a walk, (n, times, dim), with their log p/q."""

    pilot: Pilot
    x: Floats
    log_ratios: Floats

    @classmethod
    def of(cls, pilot: Pilot, rng: np.random.Generator) -> "Cloud":
        states, walks = [pilot.state], pilot.affordable_walks(len(pilot.x) // 2, _WALKS)
        for _ in range(count := min(walks, _SNAPSHOTS - 1)):
            states.append(
                pilot.path.moved(states[-1], 1.0, pilot.stages[-1].moves * (walks // count), rng)[0]
            )
        state, shape = joined(states), (len(states), len(pilot.x))
        return cls(pilot, state.x.reshape(-1, *shape).T, log_ratios(state).reshape(shape).T)

    def beyond(self, top: float) -> float:
        """The share whose log p/q passes that of the heaviest draw of q, as in a funnel's neck."""
        return float(np.mean(self.log_ratios > top))

    def fitted(
        self, found: ModeSearch, box: Box, rng: np.random.Generator, missed: Floats | None = None
    ) -> tuple[Tempered, float]:
        """With the fall in KL divergence from the pilot's own reference. ``missed`` are more to cover."""
        pilot, target = self.pilot, self.pilot.path.target
        log_z = float(np.fmax(pilot.log_z - pilot.bias, found.log_z))
        modes = found.modes.evened()  # or a fit would close in on copies of one heavy draw
        seen, score = self._seen(modes, missed, rng), self._score(modes, log_z)
        known = replace(found, x=spread_sample(seen, _MOST_FITTED), log_z=log_z)
        mixture, metric = covering_reference(target, known, rng)
        best = Tempered(target, mixture, metric if len(metric.components) > 1 and not found.crowded else None)
        perfect = score(pilot.path.reference) + float(self.log_ratios.mean()) - pilot.log_z
        left = perfect - score(mixture)
        if left > _LONG_PATH and missed is None and not found.crowded:
            single = _single(target, known)
            best = Tempered(target, single) if score(single) > score(mixture) - _DEARER * left else best
        if box.sides.any() and left <= _LONG_PATH and not found.crowded:
            inside = replace(best, reference=_mixture_in(box, target, known, rng))
            margin = math.log(inside.cost / best.cost) - _STRAIGHT_TAILS
            best = inside if score(inside.reference) > score(mixture) + margin else best
        for product in fit_marginals(seen), *_unmixed_product(target, box, seen):
            margin = _PRODUCT_MARGIN + _DEARER * max(perfect - score(product), 0.0)
            if score(product) > score(best.reference) + margin:
                best = Tempered(target, product)
        return best, score(best.reference) - score(pilot.path.reference)

    @property
    def _fitted_count(self) -> int:
        """The rest judge the fits. Relatives lie side by side, so the last have few among the first."""
        return len(self.x) * 7 // 8

    def _seen(self, modes: Modes, missed: Floats | None, rng: np.random.Generator) -> Floats:
        """The points to fit. The least covered count over again, so that fits creep out along a tail."""
        seen = np.concatenate(self.x[: self._fitted_count])
        worst = np.argsort(-self.log_ratios.ravel()[: len(seen)])[: len(seen) // 64]
        again = [np.repeat(seen[worst], 4, axis=0)] if len(self.pilot.stages) <= 2 else []
        again += [] if missed is None else [np.repeat(missed, self.x.shape[1], axis=0)]
        seen, excess = np.vstack([seen, *again]), float(log_sum(modes.log_weights)) - self.pilot.log_z
        if lost := int(len(seen) * math.expm1(np.clip(excess - _LUCK, 0, 2))):
            return np.vstack([seen, modes.x[resample(modes.log_weights, lost, rng)]])
        return seen

    def _score(self, modes: Modes, log_z: float) -> Callable[[Reference], float]:
        """The mean log density of unseen points. The search's modes count too, as a pilot may lose some."""
        unseen = np.concatenate(self.x[self._fitted_count :])
        weights = np.exp(modes.log_weights - max(log_z, float(log_sum(modes.log_weights))))
        judges = np.vstack([unseen, modes.x[weights > 0]])
        weights = np.append(np.full(len(unseen), 1 / len(unseen)), weights[weights > 0])

        @cache
        def score(reference: Reference) -> float:
            return float(np.average(np.maximum(reference.log_density(judges), -1e100), weights=weights))

        return score


def _single(target: Target, found: ModeSearch) -> Mixture:
    """One Student-t. Where the search found several modes, they keep their own components."""
    single = Mixture([replace(fit_clipped(found.x), dof=_SINGLE_DOF)])
    peaks = missing_peaks(single, target, found.modes, found.log_z)
    return Mixture([*single.components, *peaks]) if len(peaks) > 1 else single


def _mixture_in(box: Box, target: Target, found: ModeSearch, rng: np.random.Generator) -> Reference:
    """A ridge that meets a uniform prior's wall just ends there. In logits it bends, and goes on for ever."""
    fitted = covering_reference(target, unsearched(box.inside(found.x)), rng)[0]
    peaks = [
        replace(peak, centre=box.inside(peak.centre), scale=peak.scale * np.exp(box.log_slopes(peak.centre)))
        for peak in missing_peaks(InBox(fitted, box), target, found.modes, found.log_z)
    ]
    return InBox(Mixture([*fitted.components, *peaks]), box)


def _unmixed_product(target: Target, box: Box, x: Floats) -> list[Reference]:
    if not target.has_gradient or target.discrete.any() or not 1 < target.dim <= MOST_DIMENSIONS:
        return []
    t = box.inside(x)
    if (
        matrix := unmixing(partial(box.gradients_inside, target.density), spread_sample(t, _MOST_FITTED))
    ) is None:
        return []
    return [InBox(fit_marginals(t, matrix), box) if box.sides.any() else fit_marginals(t, matrix)]
