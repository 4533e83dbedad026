"""Train a flow with Adam, in stages of doubling length: towards a known density, or on rows alone."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from pymc_z.flows.network import network_for
from pymc_z.flows.options import Flow
from pymc_z.flows.reference import FlowReference, blend, whitening_of
from pymc_z.montecarlo.annealing import Annealer
from pymc_z.montecarlo.optimisers import Adam
from pymc_z.montecarlo.pilot import moved
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.weights import effective_size, log_mean, log_sum, resample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.blocks import even_slices, in_parallel

BATCH = 128
_FIRST_STAGE, _WARM_UP = 250, 20
_RATE, _MEMORY, _EPSILON = 0.02, 0.99, 1e-6
_LONGEST_GRADIENT = 3.0  # times the typical one
_HEAVY, _HEAVY_IN_TRAINING = 0.05, 0.02
_SHARES = 0.05, 0.1, 0.2, 0.35, 0.5
_FRESH, _FRESH_SHARE, _FRESH_HEAVY = 4096, 0.2, 0.3
_OUTLYING, _SETTLING_MOVES = 1024, 3
_GOOD_ENOUGH, _AT_BEST = 1 / 3, 0.05  # relative variances
_WORTHWHILE_GAIN = 0.15
_NO_CEILING = 1e6
_PATIENCE = 4


class _Trainer:
    def __init__(self, flow: Flow, x: Floats, mixture: Mixture, rng: np.random.Generator) -> None:
        network = network_for(flow, x.shape[1])
        self._first = FlowReference(network, network.start(rng), whitening_of(x), _HEAVY, mixture, _SHARES[0])
        settings = np.append(self._first.theta, _HEAVY_IN_TRAINING)
        self._adam = Adam(settings, np.ones(settings.size), _MEMORY, _EPSILON)
        self._mask, self._rng, self._typical = np.append(network.mask, 0.0), rng, math.inf

    @property
    def reference(self) -> FlowReference:
        return replace(self._first, theta=self._adam.point[:-1].copy())

    def descend(self, x: Floats, log_heights: Floats, rates: Floats) -> None:
        """Move q(x) towards these heights, with a step for each rate."""
        network, whitening = self._first.network, self._first.whitening
        cases, loss = np.vstack([whitening(x).T, log_heights + whitening.log_volume]), network.loss
        for rate in rates:
            batch = cases[:, self._rng.integers(len(x), size=BATCH)]
            parts = [batch[:, cut] for cut in even_slices(BATCH, max(loss.block, BATCH // 4))]
            sums = in_parallel(partial(loss, self._adam.point), parts)
            self._step(np.sum([part[2] for part in sums], axis=0) * self._mask, rate)
            progress.advance(1)

    @np.errstate(all="ignore")
    def _step(self, gradient: Floats, rate: float) -> None:
        if 0 < (length := math.sqrt(gradient @ gradient)) < math.inf:
            allowed = min(length, _LONGEST_GRADIENT * self._typical)
            self._typical = 0.95 * self._typical + 0.05 * allowed if self._adam.taken else allowed
            self._adam.step(gradient * (allowed / length), rate)


def _lengths(steps: int) -> Iterator[int]:
    length = _FIRST_STAGE
    while length := min(length, steps):
        yield length
        steps, length = steps - length, 2 * length


def _rates(length: int, highest: float) -> Floats:
    """They rise briefly and fall to nothing, so every stage ends in a usable flow."""
    step = np.arange(length)
    return highest * np.minimum((step + 1) / _WARM_UP, 1) * (1 - step / length)


class FlowTrainer:
    """A flow that learns the target of ``mover``, whose reference is the mixture to blend it with.

    It starts from ``x``, rough draws of the target, and from the Z of some earlier run's ``log_weights``.
    ``efficiency`` is the ESS that ``reference`` should have for each draw, and ``evaluations`` counts the
    target's.
    """

    def __init__(
        self, flow: Flow, mover: Annealer, x: Floats, log_weights: Floats, rng: np.random.Generator
    ) -> None:
        progress.stage("Compiling the flow")
        self._flow, self._mover, self._log_weights, self._rng = flow, mover, log_weights, rng
        self._x, self._log_p, self.evaluations = x[:0], np.zeros(0), 0
        self._remember(x)
        self._trainer = _Trainer(flow, self._x, cast(Mixture, mover.reference), rng)
        self.reference, self.efficiency = replace(self._trainer.reference, share=_SHARES[-1]), 0.0

    def _log_density(self, x: Floats) -> Floats:
        self.evaluations += len(x)
        return self._mover.target.density.log_density(x)

    def _remember(self, x: Floats) -> None:
        inside = (log_p := self._log_density(x)) > -np.inf
        self._x, self._log_p = np.concatenate([self._x, x[inside]]), np.append(self._log_p, log_p[inside])

    def train(self, patience: float) -> None:
        """A relative variance of 1 in the weights is worth as much as ``patience`` steps."""
        for stage, length in enumerate(_lengths(self._flow.steps), 1):
            before = self.efficiency
            self._stage(length)
            excess = 1 / max(self.efficiency, 1e-9) - 1
            stalled = stage > 2 and self.efficiency < before + _WORTHWHILE_GAIN * before * (1 - before)
            if stalled or (stage > 1 and excess < max(min(_GOOD_ENOUGH, 4 * length / patience), _AT_BEST)):
                break

    def revise(self, x: Floats) -> None:
        """One more stage, with these draws of the target, which the flow has been found to miss."""
        self._remember(x)
        self.efficiency = 0.0
        self._stage(min(4 * _FIRST_STAGE, self._flow.steps))

    def _stage(self, length: int) -> None:
        progress.stage("Training the flow", length)
        # With no Z to go by, the loss is the likelihood's.
        log_z = max(log_mean(self._log_weights), self._log_p.min() - _NO_CEILING)
        self._trainer.descend(self._x, self._log_p - log_z, _rates(length, _RATE))
        trial = replace(self._trainer.reference, heavy=_FRESH_HEAVY, share=_FRESH_SHARE)
        x = trial.draw(_FRESH, self._rng)
        inside = (log_p := self._log_density(x)) > -np.inf
        if not inside.any():
            return
        x, log_p = x[inside], log_p[inside]
        log_q = trial.log_density(x)
        log_weights = np.append(log_p - log_q, np.full(_FRESH - len(x), -np.inf))
        self._log_weights = max(self._log_weights, log_weights, key=effective_size)
        # Z² / ∫ p²/q, for each share of the mixture. A run that has missed some of Z gets no credit for it.
        own, other = self._trainer.reference.log_densities(x)
        with np.errstate(over="ignore"):  # a log density near the least float doubles to -inf
            squares = [log_sum(2 * log_p - log_q - blend(own, other, share)) for share in _SHARES]
        log_z, known = log_mean(log_weights), log_mean(self._log_weights)
        efficiency = _FRESH * math.exp(2 * log_z - min(squares) + 2 * min(log_z - known + 0.05, 0.0))
        if efficiency >= self.efficiency:
            self.reference = replace(self._trainer.reference, share=_SHARES[int(np.argmin(squares))])
            self.efficiency = min(efficiency, 1.0)
        # Learn where the flow is too thin; and, from draws that have settled onto the target, past its ends.
        kept = np.unique(resample(np.minimum(log_p - log_q - log_z, 2.0) / 2, _FRESH, self._rng))
        self._x, self._log_p = np.concatenate([self._x, x[kept]]), np.append(self._log_p, log_p[kept])
        outlying = x[np.argsort(log_q)[len(x) // 100 : len(x) // 100 + _OUTLYING]]
        settled = moved(self._mover, outlying, _SETTLING_MOVES, self._rng)
        self.evaluations += len(outlying) * _SETTLING_MOVES * int(self._mover.leapfrogs[-1])
        log_p = self._log_density(settled)
        near = log_p - self._trainer.reference.log_density(settled) > log_z - 2
        self._x, self._log_p = np.concatenate([self._x, settled[near]]), np.append(self._log_p, log_p[near])


def on_rows(flow: Flow, x: Floats, mixture: Mixture, share: float, rng: np.random.Generator) -> FlowReference:
    """By maximum likelihood on rows in random order, for as long as that raises it on a fifth held out."""
    held, x = np.split(x, [min(len(x) // 5, _FRESH)])
    trainer, ceilings = _Trainer(flow, x, mixture, rng), np.full(len(x), _NO_CEILING)
    # Few rows are soon overfitted, so they are checked often, and learned slowly.
    length = int(np.clip(len(x) // 16, _WARM_UP // 2, _FIRST_STAGE))
    rates = _rates(length, _RATE)
    best, score, misses = trainer.reference, -math.inf, 0
    for _ in range(max(flow.steps // length, 1)):
        trainer.descend(x, ceilings, rates / 2**misses)
        trial = replace(trainer.reference, share=share)
        if (trial_score := trial.log_density(held).mean()) > score + 0.002:
            best, score, misses = trial, trial_score, 0
        elif (misses := misses + 1) == _PATIENCE:
            break
    return best
