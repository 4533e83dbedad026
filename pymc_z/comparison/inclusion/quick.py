"""The quick way to many submodels' evidence: importance sampling around each one's peak, in batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.rows import of_row_weights
from pymc_z.graph.masking import MaskedSpace
from pymc_z.montecarlo import subspaces
from pymc_z.montecarlo.missed_mass import UNSEEN
from pymc_z.montecarlo.rowwise.weights import Tally
from pymc_z.montecarlo.weights import resample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import in_parallel

_FIRST_DRAWS, _GROWTH = 256, 4
_NUMBERS_IN_A_TASK, _MOST_NUMBERS = 2**19, 2**23
_MOST_ADAPTING_DRAWS = 8192


class Estimates(NamedTuple):
    """An estimate is ``sound`` if its weights passed their checks."""

    log_z: Floats
    se: Floats
    ess: Floats
    sound: Flags


def draws_at(level: Any) -> Any:
    return _FIRST_DRAWS * _GROWTH**level


class Quick:
    """``draws`` are flat vectors from the full model's posterior, where every climb starts.

    Each ``level`` has four times the draws of the one before. Above 0, the proposal is first adapted.
    """

    def __init__(self, space: MaskedSpace, density: Batched, draws: Floats) -> None:
        self._space, self._density = space, density
        draws = draws[np.isfinite(draws).all(axis=1)]
        scale = np.maximum(draws.std(axis=0), 1e-12)
        standard = (draws - draws.mean(axis=0)) / scale
        correlation = standard.T @ standard / len(draws) + 1e-10 * np.eye(scale.size)
        self._precision = np.linalg.inv(correlation) / np.outer(scale, scale)
        self._start = draws[np.argmin(np.sum(standard**2, axis=1))]
        self.top_level = max(int(np.log(_MOST_NUMBERS / _FIRST_DRAWS / density.inputs) / np.log(_GROWTH)), 0)

    def _in_batches(
        self, masks: Flags, levels: Integers, finish: Callable[..., Any], rng: np.random.Generator
    ) -> Iterator[tuple[Integers, Any]]:
        """The rows of each batch, with ``finish(rows, frames, z, log_weights, rng)``."""
        free, density = self._space.free(masks), self._density
        sizes, batches = free.sum(axis=1), []
        for k, level in np.unique(np.column_stack([sizes, levels]), axis=0).tolist():
            rows = np.flatnonzero((sizes == k) & (levels == level))
            numbers = rows.size * max(draws_at(level), 2 * k) * density.inputs
            batches += np.array_split(rows, min(-(-numbers // _NUMBERS_IN_A_TASK), rows.size))

        @np.errstate(all="ignore")
        def work(task: tuple[Integers, np.random.Generator]) -> Any:
            rows, own = task
            points, level = self._space.inputs(self._start, masks[rows]), int(levels[rows[0]])
            frames = subspaces.at_peaks(density, subspaces.Frames.of(points, free[rows], self._precision))
            for _ in range(min(level, 2) + (level > 0)):
                frames = subspaces.adapted(density, frames, min(draws_at(level), _MOST_ADAPTING_DRAWS), own)
            return finish(rows, frames, *subspaces.weighted_draws(density, frames, draws_at(level), own), own)

        results = in_parallel(work, list(zip(batches, rng.spawn(len(batches)), strict=True)))
        for rows, result in zip(batches, results, strict=True):
            progress.advance(rows.size)
            yield rows, result

    def estimates(self, masks: Flags, levels: Integers, rng: np.random.Generator) -> Estimates:
        """Of the plain integrals."""

        def judged(rows: Integers, _: Any, __: Any, log_weights: Floats, ___: Any) -> Estimates:
            tally = Tally(rows.size).add(log_weights)
            tally.fit_tails(np.arange(rows.size))
            se, faults, _ = of_row_weights(tally, np.full((rows.size, 1), -np.inf))
            sound = np.isnan(faults).all(axis=1) & (tally.ess >= thresholds.LEAST_EFFICIENCY * tally.count)
            return Estimates(tally.log_mean, np.hypot(se, UNSEEN), tally.ess, sound)

        found = Estimates(*np.zeros((3, len(masks))), np.zeros(len(masks), bool))
        for rows, own in self._in_batches(masks, levels, judged, rng):
            for whole, part in zip(found, own, strict=True):
                whole[rows] = part
        return found

    def draws(
        self, masks: Flags, levels: Integers, counts: Integers, rng: np.random.Generator
    ) -> list[Floats]:
        """So many flat vectors from each model's posterior."""

        def picked(rows: Integers, frames: Any, z: Floats, log_weights: Floats, rng: Any) -> list[Floats]:
            x = frames.at(z)[..., : self._density.outputs]
            return [x[i, resample(log_weights[i], counts[row], rng)] for i, row in enumerate(rows)]

        found: dict[int, Floats] = {}
        for rows, own in self._in_batches(masks, levels, picked, rng):
            found |= dict(zip(rows.tolist(), own, strict=True))
        return [found[row] for row in range(len(masks))]
