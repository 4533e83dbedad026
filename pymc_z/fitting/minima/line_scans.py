"""Look along each parameter, from a minimum of the loss, for the basins of other minima."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_z.fitting.minima.samples import Sample
from pymc_z.runtime.arrays import Floats, Integers

_COARSE_POINTS, _MOST_LINES, _REACH = 96, 12, 300.0
_RUGGED, _MOST_RUGGED_LINES = 2, 3  # dips beside the minimum's own
_FINE_STEPS, _FINE_SPACING, _STEPS_ALIKE = 128, 1.0, 4


@dataclass
class LineScans:
    """Distances are in bending lengths: how far a parameter moves before ∂E/∂θ is another function of x.

    That is the width of a basin. It does not depend on a term's amplitude, which a poor fit leaves near zero.
    """

    sample: Sample
    theta: Floats
    axes: Floats
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.problem = self.sample.problem
        self._rows = self.problem.some_rows(512)

    def promising(self, count: int) -> list[Floats]:
        """Points in other basins: ``count`` from a coarse scan, and more from each rugged line."""
        problem, rows = self.problem, self._rows
        spreads = problem.energy_slopes(self.theta, problem.u[rows], rows).std(axis=0)
        sizes = np.fmin(1 / spreads, 1 + np.abs(self.theta))
        moving = self.rng.permutation(np.flatnonzero(problem.parameters.moving))
        lengths = ((j, self._bending_length(self.theta, j, sizes[j])) for j in moving)
        lines = [line for line in lengths if math.isfinite(line[1])][:_MOST_LINES]
        dips: list[tuple[float, Floats]] = []
        rugged = []
        for j, length in lines:
            each_way = min(_COARSE_POINTS // 2 // len(lines), 16)
            offsets = length * _REACH ** ((np.arange(each_way) + self.rng.random()) / each_way)
            points = self._points(j, self.theta[j] + np.r_[-offsets[::-1], 0, offsets])
            self.sample.evaluations += len(points)
            # Without the prior, whose slope would hide shallow dips.
            places = self._dips(np.array([self.sample.total(point)[0] for point in points]), each_way)
            dips += [(self.sample(point)[0], point) for point in points[places]]
            rugged += [(j, length)] * (places.size >= _RUGGED)
        best = [point for _, point in sorted(dips, key=lambda dip: np.nan_to_num(dip[0], nan=np.inf))[:count]]
        return [point for line in rugged[:_MOST_RUGGED_LINES] for point in self._fine(*line)] + best

    def _points(self, j: int, values: Floats) -> Floats:
        points = np.tile(self.theta, (values.size, 1))
        points[:, j] = values
        return points

    def _dips(self, losses: Floats, own: int) -> Integers:
        """The places lower than both their neighbours, lowest first, but for the minimum's ``own``."""
        depths = np.minimum(losses[:-2], losses[2:]) - losses[1:-1]
        places = 1 + np.flatnonzero(depths > 1e-3 / self.sample.size)
        places = places[places != own]
        return places[np.argsort(losses[places])]

    def _bending_length(self, theta: Floats, j: int, size: float) -> float:
        """Infinite if the energy is linear in this parameter, whose rough ``size`` sets the differences."""
        problem, rows, step = self.problem, self._rows, 1e-3 * size * np.eye(1, theta.size, j)[0]
        behind, here, ahead = (problem.row_energies(theta + sign * step, rows) for sign in (-1, 0, 1))
        slope, bend = np.std(ahead - behind) / 2, np.std(ahead + behind - 2 * here)
        return float(step[j] * slope / bend) if bend > 1e-7 * slope + 1e-14 * np.abs(here).max() else math.inf

    def _walk(self, j: int, length: float, sign: int) -> list[float]:
        """Values a basin's width apart, for as far as the energy bends and the prior allows."""
        values, point, penalty = [self.theta[j]], self.theta.copy(), self.problem.parameters.penalty
        most = penalty(self.theta)[0] + self.problem.n
        while len(values) < _FINE_STEPS and math.isfinite(length) and penalty(point)[0] < most:
            values += list(point[j] + sign * _FINE_SPACING * length * np.arange(1, _STEPS_ALIKE + 1))
            point[j] = values[-1]
            length = self._bending_length(point, j, length)
        return values[1:]

    def _fine(self, j: int, length: float) -> list[Floats]:
        down, up = (self._walk(j, length, sign) for sign in (-1, 1))
        points = self._points(j, np.r_[down[::-1], self.theta[j], up])
        losses, gradients = map(np.array, zip(*map(self.sample, points), strict=True))
        # A Newton step's gain shows a basin whose amplitude or phase is still wrong.
        stepped = losses - np.sum((gradients @ self.axes) ** 2, axis=1) / 2
        places = {place for values in (losses, stepped) for place in self._dips(values, len(down))[:1]}
        return list(points[sorted(places)])
