"""Importance sampling of a few outer coordinates, with any field drawn and weighed given each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.diagnostics.validity import of_density, of_failures
from pymc_z.evidence.block_runner import KEPT, Run
from pymc_z.evidence.driver import Effort, Estimator, Plan
from pymc_z.evidence.estimate import Estimate
from pymc_z.montecarlo.adaptive.marginal import Marginal, walked
from pymc_z.montecarlo.adaptive.proposal import Blend
from pymc_z.montecarlo.adaptive.rounds import Adaptation
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.laplace.collapsed import Collapsed
from pymc_z.montecarlo.missed_mass import share_above
from pymc_z.montecarlo.weights import resample
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import NO_ALARMS, Callback

_FEWEST_PARTICLES, _FEWEST_KEPT, _NUMBERS_KEPT = 1024, 2048, 2**23
_SPARE_OPERATIONS, _MOST_SPARE_PARTICLES = 2e9, 2**15
_WALKERS, _PROBES = 256, 32
_FIRST_WASTE = 8  # particles for each effective one; past that, a run does more good as a pilot
_MOST_REFINEMENTS = 3
_DIMENSIONS_FOR_A_WALKER = 12
_ROUNDING = 0.01
_FAR_IN_THE_PRIOR = 30.0  # in log density, below the lowest of the posterior's draws


@dataclass(frozen=True, eq=False)
class Outer:
    """A `Collapsed` density, of points whose discrete coordinates hold their levels."""

    collapsed: Collapsed
    bins: Dequantisation

    def coordinates(self, x: Floats) -> Floats:
        """As the model's flat vector has them."""
        u, discrete = x.copy(), self.bins.discrete
        u[:, discrete] = self._finite.of_levels(x[:, discrete])
        return u

    def points(self, u: Floats) -> Floats:
        x, discrete = u.copy(), self.bins.discrete
        x[:, discrete] = self._finite.levels_at(u[:, discrete])
        return x

    @property
    def _finite(self) -> Dequantisation:
        return self.bins.of(np.flatnonzero(self.bins.discrete))

    def approximated(self, x: Floats) -> Floats:
        u = self.coordinates(x)
        return self.collapsed.approximated(u) - self._finite.log_slope(u[:, self.bins.discrete])

    def weighed(self, x: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        fields, log_p = self.collapsed.weighed(u := self.coordinates(x), rng)
        return fields, log_p - self._finite.log_slope(u[:, self.bins.discrete])

    def marginal(self, scale: Floats) -> Marginal:
        return Marginal(self.approximated, self.bins, scale, self.collapsed.cost * self.collapsed.evaluations)


@dataclass(frozen=True, eq=False)
class NestedSampler:
    """A particle is its outer point, its field, and whether its weight failed and was taken as 0.

    With no outer coordinates there is no ``proposal``.
    """

    outer: Outer
    proposal: Blend | None
    batch = 64
    alarms = NO_ALARMS

    @property
    def evaluations(self) -> int:
        return self.outer.collapsed.evaluations

    @property
    def cost(self) -> float:
        return self.outer.collapsed.cost

    def _weighed(self, x: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        fields, log_p = self.outer.weighed(x, rng)
        with np.errstate(invalid="ignore"):
            log_weights = log_p - self.log_proposal(x)
        return np.column_stack([x, fields, ~(log_p < np.inf)]), np.where(
            log_weights < np.inf, log_weights, -np.inf
        )

    def log_proposal(self, x: Floats) -> Floats:
        return self.proposal.log_density(x) if self.proposal else np.zeros(len(x))

    def forward(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        return self._weighed(self.proposal.draw(count, rng) if self.proposal else np.zeros((count, 0)), rng)

    def backward(self, x: Floats, rng: np.random.Generator) -> Floats:
        """At these outer points, with their fields drawn afresh."""
        return self._weighed(x, rng)[1]


@dataclass(eq=False)
class Nested(Estimator):
    """``integrand`` describes the outer coordinates, and ``draws`` are any of a trace's there.

    ``finer`` gives the density again with ever dearer corrections for its field.
    """

    sampler: NestedSampler
    dim: int
    integrand: Integrand
    adaptation: Adaptation | None
    finer: Iterator[Collapsed]
    draws: Floats | None
    rng: np.random.Generator
    refinements: int = 0
    method = "importance"
    remedy = "Raise max_evaluations, or use pz.ais, which makes no use of the model's structure."

    def plan(self, effort: Effort) -> Plan:
        return self._plan(self.adaptation.log_weights[-1:] if self.adaptation else [], effort)

    def _plan(self, pilots: list[Floats], effort: Effort) -> Plan:
        sampler = self.sampler
        # Unasked, it claims no more than the walks can vouch for, which is the less the more dimensions.
        self._unseen = effort.generous * min(self._outer_dim / _DIMENSIONS_FOR_A_WALKER, 2) / _WALKERS
        spare = min(_SPARE_OPERATIONS / 2 / sampler.cost / sampler.evaluations, _MOST_SPARE_PARTICLES)
        fewest = max(_FEWEST_PARTICLES, int(spare) * effort.generous, 128 * self._outer_dim)
        waste = _FIRST_WASTE * 2**self.refinements
        most = max(int(min(waste / effort.target_se**2, Plan.most)), fewest)
        kept = int(np.clip(_NUMBERS_KEPT // self.dim, _FEWEST_KEPT, KEPT))
        checking = (_WALKERS * (self._moves + 2) + _PROBES) * sampler.evaluations
        return Plan(sampler, self.dim, fewest, 0.0, pilots, None, most, kept, True, checking)

    @property
    def _outer_dim(self) -> int:
        return self.integrand.target.dim

    @property
    def _moves(self) -> int:
        spare = _SPARE_OPERATIONS / self.sampler.cost / self.sampler.evaluations / _WALKERS
        return math.ceil(max(min(spare, 8 * self._outer_dim), 1 + math.sqrt(self._outer_dim)))

    def _resampled(self, run: Run, count: int) -> Floats:
        x = run.x[:, : self._outer_dim]
        return x[self.rng.permutation(resample(run.log_weights[: len(x)], count, self.rng))]

    def missed_share(self, run: Run) -> float:
        """By the run's own particles after a walk, and by a trace's draws."""
        if not self.adaptation:
            return 0.0
        self._witnesses = [
            walked(self.adaptation.marginal, self._resampled(run, _WALKERS), self._moves, self.rng)
        ]
        self._witnesses += [] if self.draws is None else [self.draws]
        top = run.log_weights.max() + _ROUNDING
        return max(self._unseen, *(share_above(self.sampler, x, top, self.rng) for x in self._witnesses))

    def complete(self, run: Run, estimate: Estimate) -> None:
        outer, dim = self.sampler.outer, self._outer_dim
        density = Callback(dim, 0, lambda u: (outer.weighed(outer.points(u), self.rng)[1], u[:, :0]))
        integrand = replace(self.integrand, target=Target(density, outer.bins, False))
        draws, x = self._resampled(run, _WALKERS), run.x
        # Far out, where overflow is common, a failure loses nothing.
        is_typical = self.sampler.log_proposal(x[:, :dim]) >= self.sampler.log_proposal(draws).min()
        if (suspects := np.flatnonzero(is_typical & (x[:, -1] > 0))).size:
            terms = outer.collapsed.outer_terms(outer.coordinates(np.vstack([x[suspects, :dim], draws])))
            is_typical[suspects] = ~(
                terms[: suspects.size] < terms[suspects.size :].min() - _FAR_IN_THE_PRIOR
            )
        failures = of_failures(int(x[is_typical, -1].sum()), int(is_typical.sum()))
        estimate.problems += failures or of_density(integrand, outer.coordinates(draws), self.rng, _PROBES)

    def coordinates(self, x: Floats) -> Floats:
        """Particles as the model's flat vector has them: the outer coordinates, and then the field's."""
        return np.hstack(
            [self.sampler.outer.coordinates(x[:, : self._outer_dim]), x[:, self._outer_dim : -1]]
        )

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """With a finer correction, and a proposal that also covers wherever the walks went."""
        self.refinements, sampler = self.refinements + 1, self.sampler
        if any(problem.code == "undefined_density" for problem in estimate.problems):
            return None
        finer = next(self.finer, None) if estimate.problems else None
        if self.refinements > (_MOST_REFINEMENTS if estimate.problems else 1) or not (
            finer or self.adaptation
        ):
            return None
        sampler = replace(sampler, outer=replace(sampler.outer, collapsed=finer or sampler.outer.collapsed))
        if self.adaptation and sampler.proposal:
            x = run.x[:, : self._outer_dim]
            self.adaptation.add(
                sampler.proposal, x, run.log_weights[: len(x)], sampler.proposal.log_density(x)
            )
            sampler = replace(sampler, proposal=self.adaptation.refitted(self._witnesses))
        self.sampler = sampler
        return self._plan([], effort)
