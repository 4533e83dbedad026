"""Evaluate a density along whole coordinate lines, and over whole sets of discrete states."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import even_slices

_PROBE_POINTS, _LINES = 128, 128
_MORE_PROBES = 4
_RUGGED = 8  # peaks on one line; a mixture's mean or an angle has fewer
_CLOSE = 4  # points between two peaks; at random heights they are three apart
_NEARBY = 2.0 ** -np.arange(2, 18)  # of the prior's scale
_NUMBERS_AT_ONCE = 2**21
_STATES_KEPT = 8
NEARBY_POINTS = 2 * _NEARBY.size


@dataclass(frozen=True, eq=False)
class Scanner:
    """``centre`` and ``scale`` give each coordinate's range. A discrete one is read at its bins' middles."""

    density: Batched
    bins: Dequantisation
    centre: Floats
    scale: Floats

    def heights(self, x: Floats) -> Floats:
        """The log density, with each discrete coordinate's bin counted whole."""
        return self.density.log_density(x) + self.bins.log_volume(x)

    def _across(self, j: int, lines: int, points: int, rng: np.random.Generator) -> Floats:
        """Rising values, (lines, points or fewer): every level, or quantiles that differ by line."""
        if 0 < (levels := self.bins.levels[j]) <= points:
            return np.tile(logit((np.arange(levels) + 0.5) / levels), (lines, 1))
        shares = (np.arange(points) + rng.uniform(0.01, 0.99, (lines, points))) / points
        student_2 = (2 * shares - 1) / np.sqrt(2 * shares * (1 - shares))
        return self.centre[j] + self.scale[j] * student_2

    def _along(self, x: Floats, axes: list[int], values: Floats) -> Floats:
        """The heights, (n, points), with these ``axes`` of each of ``x`` at ``values``, (n, points, axes)."""
        own, parts = self.bins.of(axes), []
        for rows in even_slices(len(x), max(_NUMBERS_AT_ONCE // (values.shape[1] * x.shape[1]), 1)):
            points = np.repeat(x[rows], values.shape[1], axis=0)
            points[:, axes] = values[rows].reshape(-1, len(axes))
            parts.append(self.density.log_density(points) + own.log_volume(points[:, axes]))
        others = self.bins.log_volume(x) - own.log_volume(x[:, axes])
        return np.concatenate(parts).reshape(values.shape[:2]) + others[:, None]

    def _maxima(self, x: Floats, j: int, line: Floats) -> list[tuple[Floats, Floats]]:
        """For each of ``x``, the places and the heights of the local maxima as coordinate j runs the line."""
        line = self.bins.of([j]).middle(line[..., None])
        found = []
        for places, heights in zip(line[..., 0], self._along(x, [j], line), strict=True):
            padded = np.concatenate([[-np.inf], heights, [-np.inf]]).clip(-1e300)  # an end may be a maximum
            changes = np.diff(padded)
            real = np.flatnonzero(np.abs(changes) > 1e-3 + 1e-7 * np.abs(padded[1:]))  # not rounding
            tops = real[1:][np.diff(np.sign(changes[real])) < 0] - 1
            found.append((places[tops], heights[tops]))
        return found

    def rugged_axes(self, x: Floats, rng: np.random.Generator) -> Flags:
        """The coordinates along which the density has many peaks, on a line through one of ``x``."""
        x, rugged = self.bins.middle(x[: max(_LINES // x.shape[1], 2)]), np.zeros(x.shape[1], bool)
        for j in np.flatnonzero(~self.bins.few_valued).tolist():
            maxima = self._maxima(x, j, self._across(j, len(x), _PROBE_POINTS, rng))
            rugged[j] = max(places.size for places, _ in maxima) >= _RUGGED
        return rugged

    def all_rugged_axes(self, x: Floats, known: Flags) -> Flags:
        """With those that only a few lines show, as one end of an interval does only beside the other."""
        rng = np.random.default_rng(0)
        for _ in range(_MORE_PROBES):
            known = known | self.rugged_axes(rng.permutation(x), rng)
        return known

    def unresolved(self, x: Floats, axes: Flags, points: int, rng: np.random.Generator) -> float:
        """The greatest share of any of these lines in which peaks lie too close for so many points."""
        share = 0.0
        for j in np.flatnonzero(axes & ~((self.bins.levels > 0) & (self.bins.levels <= points))).tolist():
            line = self._across(j, len(x), points, rng)
            for own, (places, _) in zip(line, self._maxima(x, j, line), strict=True):
                gaps = np.diff(np.searchsorted(own, places))
                share = max(share, gaps[gaps <= _CLOSE].sum() / points)
        return share

    def neighbours(self, peaks: Floats, known: Floats, count: int, rng: np.random.Generator) -> Floats:
        """The highest other local maxima, up to ``count``, on the coordinate lines through ``peaks``.

        The lines pass through the places of all ``known`` peaks, which may lie far out in the prior's tails.
        Each of ``peaks`` also comes back with all its gains taken at once.
        """
        peaks, found = self.bins.middle(peaks), []
        best, heights = peaks.copy(), self.heights(peaks)
        for j in np.flatnonzero(~self.bins.few_valued).tolist():
            places = np.hstack([peaks[:, [j]], np.tile(known[:, j], (len(peaks), 1))])
            lines = np.sort(np.hstack([self._across(j, len(peaks), _PROBE_POINTS, rng), places]))
            for k, (places, tops) in enumerate(self._maxima(peaks, j, lines)):
                others = np.argsort(np.abs(places - peaks[k, j]))[1:]
                found += [(-tops[i], k, j, places[i]) for i in others]
                if tops.size and tops.max() > heights[k]:
                    best[k, j] = places[tops.argmax()]
        chosen = sorted(found)[:count]
        x = peaks[[k for _, k, _, _ in chosen]]
        for row, (_, _, j, place) in zip(x, chosen, strict=True):
            row[j] = place
        return np.concatenate([x, best]) if chosen else x

    def to_highest(self, x: Floats, axes: Flags, points: int, rng: np.random.Generator) -> Floats:
        """Each of ``x``, moved along each of ``axes`` in turn to the highest point seen on that line.

        Pairs of them are then moved together, as the two ends of an interval must be to slide.
        """
        x, rows, order = x.copy(), np.arange(len(x)), rng.permutation(np.flatnonzero(axes)).tolist()
        for moving in [*([j] for j in order), *(order[k : k + 2] for k in range(0, len(order) - 1, 2))]:
            j = moving[0]
            line = self._across(j, len(x), points, rng)
            if line.shape[1] == points:
                steps = self.scale[j] * _NEARBY * rng.uniform(0.5, 1, (len(x), 1))
                line = np.hstack([line, x[:, [j]] + steps, x[:, [j]] - steps])
            shifts = np.hstack([np.zeros((len(x), 1)), line - x[:, [j]]])
            values = self.bins.of(moving).middle(x[:, None, moving] + shifts[..., None])
            heights = self._along(x, moving, values)
            heights[:, 0] += 1e-9  # a tie moves nothing
            x[:, moving] = values[rows, heights.argmax(axis=1)]
        return x

    def best_states(self, x: Floats, axes: Integers) -> Floats:
        """For each of ``x``, the highest few among all joint values of these bounded discrete coordinates."""
        levels = self.bins.levels[axes].astype(int)

        def states(point: Floats, numbers: Integers) -> Floats:
            points = np.tile(point, (numbers.size, 1))
            points[:, axes] = logit((np.transpose(np.unravel_index(numbers, levels)) + 0.5) / levels)
            return points

        numbers, best = np.arange(math.prod(levels)), []
        cuts = even_slices(numbers.size, max(_NUMBERS_AT_ONCE // x.shape[1], 1))
        for point in self.bins.middle(x):
            heights = np.concatenate([self.heights(states(point, numbers[cut])) for cut in cuts])
            best.append(states(point, np.argsort(-heights)[:_STATES_KEPT]))
        return np.concatenate(best)
