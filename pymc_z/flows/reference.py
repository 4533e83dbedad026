"""A trained flow as a normalised density with draws, alone or mixed with Student-t components."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from pymc_z.flows.inverse import inverted
from pymc_z.flows.network import HEAVY_DOF, Network
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched, Callback, Handle
from pymc_z.runtime.blocks import even_slices, in_parallel
from pymc_z.runtime.locking import cached_property

_DRAWN_TOGETHER = 2048


@dataclass(frozen=True, eq=False)
class Whitening:
    """z = (x - centre) @ ``forward``, and x = centre + z @ ``backward``."""

    centre: Floats
    forward: Floats
    backward: Floats
    log_volume: float

    def __call__(self, x: Floats) -> Floats:
        return (x - self.centre) @ self.forward


def whitening_of(x: Floats) -> Whitening:
    """Triangular, which keeps an autoregressive structure, and with the most nearly normal coordinates first.

    A scale, or the axis of a ridge, is as a rule nearer to normal than the coordinates that it governs.
    """
    offsets = x - np.median(x, axis=0)
    spread = np.abs(offsets).mean(axis=0) + 1e-14 * np.abs(x[0]) + 1e-150
    sizes = np.abs(offsets / spread).max(axis=1)
    body = x[sizes <= np.quantile(sizes, 0.99)]
    centre, scale = body.mean(axis=0), np.maximum(body.std(axis=0), 1e-6 * spread)
    scores = ndtri((np.arange(len(x)) + 0.5) / len(x))[:, None]
    order = np.argsort(-np.sum(np.sort(offsets, axis=0) * scores, axis=0) / (x.std(axis=0) + 1e-150))
    standard = ((body - centre) / scale)[:, order]
    ridge = 1e-12 if len(body) > 4 * x.shape[1] else 0.1
    root = np.linalg.cholesky(standard.T @ standard / len(body) + ridge * np.eye(x.shape[1])).T
    restore = np.argsort(order)
    log_volume = float(np.log(scale).sum() + np.log(np.diag(root)).sum())
    forward = np.linalg.inv(root)[restore] / scale[:, None]
    return Whitening(centre, forward, root[:, restore] * scale, log_volume)


@np.errstate(divide="ignore", invalid="ignore")
def blend(own: Floats, other: Floats, share: float) -> Floats:
    return np.logaddexp(own + math.log1p(-share), other + np.log(share))


@dataclass(frozen=True, eq=False)
class FlowReference(Reference):
    """(1 - ``share``) of the flow, and ``share`` of ``mixture``.

    A ``heavy`` part of the flow's base is a Student-t, whose tails then bend as the flow does.
    """

    network: Network
    theta: Floats
    whitening: Whitening
    heavy: float
    mixture: Mixture
    share: float

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return self.network.dim

    outputs = inputs

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        own = rng.random(count) >= self.share
        x, y = np.empty((count, self.inputs)), rng.standard_normal((self.inputs, own.sum()))
        heavy = rng.random(y.shape[1]) < self.heavy
        y[:, heavy] *= np.sqrt(HEAVY_DOF / rng.chisquare(HEAVY_DOF, np.count_nonzero(heavy)))
        if own.any():
            cuts = even_slices(y.shape[1], _DRAWN_TOGETHER)
            z = np.hstack(list(in_parallel(lambda cut: inverted(self.network, self.theta, y[:, cut]), cuts)))
            x[own] = self.whitening.centre + z.T @ self.whitening.backward
        x[~own] = self.mixture.draw(count - y.shape[1], rng)
        return x

    @cached_property
    def _density(self) -> Batched:
        return self.network.density.at(np.append(self.theta, self.heavy))

    @cached_property
    def _heights(self) -> Batched:
        return self.network.heights.at(np.append(self.theta, self.heavy))

    def _unwhitened(self, log_q: Floats) -> Floats:
        """Where the flow overflows, it is far beyond all its mass."""
        return np.where(log_q < np.inf, log_q, -np.inf) - self.whitening.log_volume

    @np.errstate(all="ignore")
    def log_densities(self, x: Floats) -> tuple[Floats, Floats]:
        """Of the flow, and of the mixture."""
        return self._unwhitened(self._heights(self.whitening(x))[0]), self.mixture.log_density(x)

    def log_density(self, x: Floats) -> Floats:
        return blend(*self.log_densities(x), self.share)

    def _evaluate(self, x: Floats) -> tuple[Floats, Floats]:
        own, own_slope = self._density.on_columns(self.whitening(x).T)
        other, other_slope = self.mixture.on_columns(x.T)
        log_q = blend(self._unwhitened(own), other, self.share)
        pull = self.share * np.exp(other - log_q)
        return log_q, ((1 - pull) * (self.whitening.forward @ own_slope) + pull * other_slope).T

    def opened(self) -> AbstractContextManager[Handle]:
        self._density  # noqa: B018  compiled here, and not inside a kernel
        return Callback(self.inputs, self.outputs, self._evaluate).opened()
