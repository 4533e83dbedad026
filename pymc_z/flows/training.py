"""Train a flow with Adam, in stages of doubling length: towards a known density, or on rows alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_z import progress
from pymc_z.flows.network import network_for
from pymc_z.flows.options import Flow
from pymc_z.flows.reference import FlowReference, blend, whitening_of
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.batched import Batched
from pymc_z.numerics.blocks import even_slices, in_parallel
from pymc_z.numerics.mixture import Mixture
from pymc_z.numerics.weights import effective_size, log_mean, log_sum, resample

BATCH = 128
_FIRST_STAGE, _WARM_UP = 250, 20
_RATE, _MOMENTUM, _MEMORY = 0.02, 0.9, 0.99
_LONGEST_GRADIENT = 3.0  # times the typical one
_HEAVY, _HEAVY_IN_TRAINING = 0.05, 0.02
_SHARES = 0.05, 0.1, 0.2, 0.35, 0.5
_FRESH, _FRESH_SHARE = 4096, 0.25
_GOOD_ENOUGH, _WORTHWHILE_GAIN = 0.75, 1.1
_NO_CEILING = 1e6
_PATIENCE = 4


class _Trainer:
    def __init__(self, flow: Flow, x: Floats, mixture: Mixture, rng: np.random.Generator) -> None:
        network = network_for(flow, x.shape[1])
        self._first = FlowReference(network, network.start(rng), whitening_of(x), _HEAVY, mixture, _SHARES[0])
        self._settings, self._rng = np.append(self._first.theta, _HEAVY_IN_TRAINING), rng
        self._momentum, self._energy = np.zeros((2, network.size))
        self._taken, self._typical = 0, math.inf

    @property
    def reference(self) -> FlowReference:
        return replace(self._first, theta=self._settings[:-1].copy())

    def descend(self, x: Floats, log_heights: Floats, rates: Floats) -> None:
        """Move q(x) towards these heights, with a step for each rate."""
        network, whitening = self._first.network, self._first.whitening
        cases, loss = np.vstack([whitening(x).T, log_heights + whitening.log_volume]), network.loss
        for rate in rates:
            batch = cases[:, self._rng.integers(len(x), size=BATCH)]
            parts = [batch[:, cut] for cut in even_slices(BATCH, max(loss.block, BATCH // 4))]
            gradient = np.sum([sums[2] for sums in in_parallel(self._loss, parts)], axis=0)[:-1]
            self._step(gradient * network.mask, rate)

    def _loss(self, cases: Floats) -> tuple[Floats, Floats, Floats]:
        return self._first.network.loss(self._settings, cases)

    @np.errstate(all="ignore")
    def _step(self, gradient: Floats, rate: float) -> None:
        if not 0 < (length := math.sqrt(gradient @ gradient)) < math.inf:
            return
        self._taken, allowed = self._taken + 1, min(length, _LONGEST_GRADIENT * self._typical)
        self._typical = allowed if self._taken == 1 else 0.95 * self._typical + 0.05 * allowed
        gradient *= allowed / length
        self._momentum += (1 - _MOMENTUM) * (gradient - self._momentum)
        self._energy += max(1 - _MEMORY, 1 / self._taken) * (gradient**2 - self._energy)
        self._settings[:-1] -= rate * self._momentum / (np.sqrt(self._energy) + 1e-6)


def _stages(steps: int) -> Iterator[Floats]:
    """The rates of each. They rise briefly and fall to nothing, so every stage ends in a usable flow."""
    length = _FIRST_STAGE
    while length := min(length, steps):
        step = np.arange(length)
        yield _RATE * np.minimum((step + 1) / _WARM_UP, 1) * (1 - step / length)
        steps, length = steps - length, 2 * length


@dataclass(frozen=True, eq=False)
class Trained:
    """``efficiency`` is a rough ESS for each draw, and ``evaluations`` counts those of the target."""

    reference: FlowReference
    efficiency: float
    evaluations: int


def _best_share(drawn_from: FlowReference, x: Floats, log_p: Floats, log_z: float) -> tuple[float, float]:
    """The efficiency Z² / ∫ p²/q at the mixture's best share, and that share."""
    own, other = drawn_from.log_densities(x)
    blends = np.array([blend(own, other, share) for share in (drawn_from.share, *_SHARES)])
    squares = log_sum(2 * (log_p - log_z) - blends[0] - blends[1:]) - math.log(_FRESH)
    return math.exp(-max(squares.min(), 0.0)), _SHARES[int(np.argmin(squares))]


def towards_density(
    flow: Flow, density: Batched, x: Floats, log_weights: Floats, mixture: Mixture, rng: np.random.Generator
) -> Trained:
    """Start from ``x``, rough draws of the density, and from the Z of some earlier run's ``log_weights``.

    After each stage the flow's own draws join ``x``, most often where they show that it is too thin.
    """
    progress.stage("Compiling the flow")
    log_p = density.log_density(x)
    trainer, spent = _Trainer(flow, x[log_p > -np.inf], mixture, rng), len(x)
    x, log_p = x[log_p > -np.inf], log_p[log_p > -np.inf]
    best = Trained(replace(trainer.reference, share=_SHARES[-1]), 0.0, spent)
    for stage, rates in enumerate(_stages(flow.steps), 1):
        # With no Z to go by, the loss is the likelihood's.
        log_z = max(log_mean(log_weights), log_p.min() - _NO_CEILING)
        trainer.descend(x, log_p - log_z, rates)
        progress.stage(f"Training the flow, stage {stage + 1}")
        trial = replace(trainer.reference, share=_FRESH_SHARE)
        fresh = trial.draw(_FRESH, rng)
        heights, spent = density.log_density(fresh), spent + _FRESH
        fresh, heights = fresh[heights > -np.inf], heights[heights > -np.inf]
        if not len(fresh):
            continue
        ratios = np.append(heights - trial.log_density(fresh), np.full(_FRESH - len(fresh), -np.inf))
        log_weights = max(log_weights, ratios, key=effective_size)
        efficiency, share = _best_share(trial, fresh, heights, max(log_mean(ratios), log_mean(log_weights)))
        efficiency = min(efficiency, 2 * effective_size(ratios) / _FRESH)
        stalled = stage > 2 and efficiency < _WORTHWHILE_GAIN * best.efficiency
        if efficiency >= best.efficiency:
            best = Trained(replace(trial, share=share), efficiency, spent)
        if efficiency > _GOOD_ENOUGH or stalled:
            break
        kept = np.unique(resample(np.minimum(ratios - log_mean(ratios), 2.0) / 2, 2 * _FRESH, rng))
        x, log_p = np.concatenate([x, fresh[kept]]), np.concatenate([log_p, heights[kept]])
    return replace(best, evaluations=spent)


def on_rows(flow: Flow, x: Floats, mixture: Mixture, share: float, rng: np.random.Generator) -> FlowReference:
    """By maximum likelihood on rows in random order, for as long as that raises it on a fifth held out."""
    held, x = np.split(x, [min(len(x) // 5, _FRESH)])
    trainer, ceilings = _Trainer(flow, x, mixture, rng), np.full(len(x), _NO_CEILING)
    # Few rows are soon overfitted, so they are checked often, and learned slowly.
    length = int(np.clip(len(x) // 16, _WARM_UP // 2, _FIRST_STAGE))
    rates = _RATE * min(1.0, length / (5 * _WARM_UP)) ** 0.5 * np.sin(np.linspace(0, np.pi, length + 2)[1:-1])
    best, score, misses = trainer.reference, -math.inf, 0
    for _ in range(max(flow.steps // length, 1)):
        trainer.descend(x, ceilings, rates / 2**misses)
        trial = replace(trainer.reference, share=share)
        if (trial_score := trial.log_density(held).mean()) > score + 0.002:
            best, score, misses = trial, trial_score, 0
        elif (misses := misses + 1) == _PATIENCE:
            break
    return best
