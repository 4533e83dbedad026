"""Distributions over u that can be drawn from and evaluated: NCE's noise, and proposals for chains."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import i0e

from pymc_z.errors import InputError
from pymc_z.fitting.problem import FitProblem
from pymc_z.flows.options import Flow, flow_in
from pymc_z.flows.training import on_rows
from pymc_z.graph.given_distributions import given_distribution
from pymc_z.models.rows import first_of
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_mixture, fit_moments
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats, Integers

_WIDE_SHARE = 0.25
_ROWS_FITTED = 2048
_MOST_DIMENSIONS_MIXED = 20
_FEWEST_FOR_A_FLOW, _MOST_FOR_A_FLOW = 100, 2**16


def dequantised(u: Floats, rng: np.random.Generator) -> Floats:
    """Rounded values are spread over their step, or a flexible density would shrink onto them."""
    steps = [np.median(np.diff(values)) if values.size > 1 else 1.0 for values in map(np.unique, u.T)]
    return u + steps * rng.uniform(-0.5, 0.5, u.shape)


class RowNoise(ABC):
    """It may differ from row to row."""

    @abstractmethod
    def draw_for(self, rows: Integers, rng: np.random.Generator) -> Floats:
        """A draw for each entry of ``rows``. One outside the support is NaN."""

    @abstractmethod
    def log_density_for(self, rows: Integers, u: Floats) -> Floats: ...


class Noise(RowNoise):
    """The same for every row."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """(count, dim). A draw outside the support is NaN."""

    @abstractmethod
    def log_density(self, u: Floats) -> Floats: ...

    def draw_for(self, rows: Integers, rng: np.random.Generator) -> Floats:
        return self.draw(rows.size, rng)

    def log_density_for(self, rows: Integers, u: Floats) -> Floats:
        return self.log_density(u)


class FittedNoise(Noise):
    """A Student-t mixture like the data, with a wide share that reaches wherever an energy might leak."""

    def __init__(self, problem: FitProblem, rng: np.random.Generator) -> None:
        u = problem.u[rng.permutation(problem.some_rows(_ROWS_FITTED))]
        # Blurred, so that no component shrinks onto rounded values, or onto the plane of a few rows.
        blur, (centre, spread) = min(max(2 * problem.dim / len(u), 0.05), 1.0), problem.centre_and_spread
        u = np.tile(u - centre, (-(-max(64, min(40 * problem.dim, 8192)) // len(u)), 1))
        u = centre + math.sqrt(1 - blur**2) * u + blur * spread * rng.standard_normal(u.shape)
        weights = np.full(len(u), 1 / len(u))
        wide = fit_moments(u, weights, 4.0 + problem.dim / 2)
        close = [replace(wide, dof=30.0 + problem.dim)]
        self.close = fit_mixture(u, weights, rng) if problem.dim <= _MOST_DIMENSIONS_MIXED else Mixture(close)
        wide = replace(wide, weight=_WIDE_SHARE, scale=wide.scale * (1 + 0.3 / problem.dim))
        self.mixture = Mixture([*self.close.with_share(1 - _WIDE_SHARE), wide])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self.mixture.draw(count, rng)

    def log_density(self, u: Floats) -> Floats:
        return self.mixture.on_columns(u.T)[0]


class CircularNoise(Noise):
    """For each angle, a von Mises density like the data's, with a uniform share."""

    def __init__(self, problem: FitProblem) -> None:
        self._centre, spread = problem.centre_and_spread
        self._kappa, self._share = 1 / spread**2, _WIDE_SHARE / math.sqrt(problem.dim)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return rng.vonmises(self._centre, self._kappa * (rng.random((count, self._kappa.size)) > self._share))

    def log_density(self, u: Floats) -> Floats:
        peaked = np.exp(self._kappa * (np.cos(u - self._centre) - 1)) / i0e(self._kappa)
        return np.log(((1 - self._share) * peaked + self._share) / math.tau).sum(axis=1)


def default_noise(problem: FitProblem, rng: np.random.Generator) -> Noise:
    return CircularNoise(problem) if problem.support.periodic else FittedNoise(problem, rng)


class GivenNoise(Noise):
    """The user's, in the data's own coordinates. Angles are taken over the turn in which it draws them."""

    def __init__(self, problem: FitProblem, noise: Any) -> None:
        self._support, label = problem.support, f"noise for {problem.name!r}"
        self._given = given_distribution(noise, problem.shape, label, False)
        self._low, self._high = self._support.low, self._support.high
        if self._support.periodic and np.min(self._given.draw(2000, np.random.default_rng(0))) >= 0:
            self._low, self._high = 0.0, math.tau
        for start in range(0, problem.n, 2**16):
            zero = ~(self.log_density(problem.u[start : start + 2**16]) > -np.inf)
            if zero.any():
                raise InputError(
                    f"The {label} has no density where there are data, in "
                    f"{first_of(np.append(np.zeros(start, bool), zero))}, so nothing there can be learned. "
                    "Give noise that covers the data, or leave noise= out."
                )

    @np.errstate(all="ignore")
    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        x = np.reshape(self._given.draw(count, rng), (count, -1)).astype(float)
        return self._support.to_real(np.where((x > self._low) & (x < self._high), x, np.nan))

    @np.errstate(all="ignore")
    def log_density(self, u: Floats) -> Floats:
        x = (u - self._low) % math.tau + self._low if self._support.periodic else self._support.from_real(u)
        log_q = np.reshape(self._given.log_density(x), (len(u), -1)).sum(axis=1)
        return log_q + self._support.log_slope(u).sum(axis=1)


class FlowNoise(RowNoise):
    """Two flows, each trained on half of the rows and serving the other half.

    A flow is too high at the rows that it has seen, which would bias the fit and its log Z.
    """

    def __init__(self, problem: FitProblem, flow: Flow, rng: np.random.Generator) -> None:
        if problem.n < _FEWEST_FOR_A_FLOW:
            raise InputError(
                f"A flow needs at least {_FEWEST_FOR_A_FLOW} rows to learn from; got {problem.n}. Leave "
                "noise= out."
            )
        progress.stage("Training the noise")
        mixture, order = FittedNoise(problem, rng).mixture, rng.permutation(problem.n)
        self._half, self._bound = np.argsort(order) % 2, math.pi if problem.support.periodic else math.inf
        u = dequantised(problem.u[order[:_MOST_FOR_A_FLOW]], rng)
        self._flows = [on_rows(flow, u[1 - half :: 2], mixture, _WIDE_SHARE, rng) for half in (0, 1)]
        self._dim = problem.dim

    def draw_for(self, rows: Integers, rng: np.random.Generator) -> Floats:
        u = np.empty((rows.size, self._dim))
        for half, flow in enumerate(self._flows):
            served = self._half[rows] == half
            u[served] = flow.draw(int(served.sum()), rng)
        return np.where(np.abs(u) <= self._bound, u, np.nan)

    def log_density_for(self, rows: Integers, u: Floats) -> Floats:
        log_q = np.empty(rows.size)
        for half, flow in enumerate(self._flows):
            served = self._half[rows] == half
            log_q[served] = flow.log_density(u[served])
        return log_q


def chosen_noise(problem: FitProblem, noise: Any, rng: np.random.Generator) -> RowNoise:
    flow = flow_in("noise", noise, problem.dim)
    return FlowNoise(problem, flow, rng) if flow else GivenNoise(problem, noise)
