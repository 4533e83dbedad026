"""A model's densities at all the swept values, in the coordinates of one estimate's draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.job import Job
from pymc_z.graph.discrete import units_of
from pymc_z.graph.space import Space
from pymc_z.graph.swept import Swept
from pymc_z.montecarlo.annealing import Target, stationary_moves
from pymc_z.montecarlo.carrying import ISLANDS, Population
from pymc_z.montecarlo.discrete import chains
from pymc_z.montecarlo.discrete.field import Field
from pymc_z.montecarlo.discrete.probing import by_local_terms
from pymc_z.montecarlo.mcmc.step_size import LONGEST_TYPICAL_STEP, adapted
from pymc_z.montecarlo.references.centring import fit_pooling
from pymc_z.montecarlo.references.mixture import Component, Mixture, move_cost
from pymc_z.montecarlo.references.mixture_fit import fit_clipped, fit_mixture
from pymc_z.montecarlo.weights import resample, spread_sample
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property

_FEWEST_DRAWS, _MOST_NUMBERS = 4 * ISLANDS, 2**23
_TRIAL_DRAWS, _MOST_TRIALS, _MOST_LEAPFROGS = 128, 12, 16
_MOST_FOR_A_COVARIANCE, _MOST_FOR_A_MIXTURE = 256, 24  # dimensions
_SHORT_STEP = 0.4  # of the usual one; a single shape then fits the draws poorly
_SWEEPS_IN_A_MOVE = 2  # as keeping a state costs about as much as a sweep
_SCOUTS, _MOST_FOR_SCOUTS, _LOWEST_HEIGHT = 8192, 12, -1e9  # below that, a difference is mostly rounding


@dataclass(frozen=True, eq=False)
class _Hamiltonian:
    target: Target
    metric: Mixture
    step: float

    @property
    def cost(self) -> float:
        leapfrogs = min(1.4 / self.step + 1, _MOST_LEAPFROGS) if self.target.has_gradient else 1
        return (1 + leapfrogs + self.target.discrete.sum()) * (self.target.density.cost + move_cost(self.metric))

    def __call__(self, x: Floats, moves: int, rng: np.random.Generator) -> Floats:
        return stationary_moves(self.target, self.metric, x, np.full(moves, self.step), rng, _MOST_LEAPFROGS).x

    def tuned(self, x: Floats, rng: np.random.Generator) -> _Hamiltonian:
        x, step, wanted = spread_sample(x, _TRIAL_DRAWS), self.step, self.target.target_accept
        for _ in range(_MOST_TRIALS):
            trial = stationary_moves(self.target, self.metric, x, np.array([step]), rng, 4)
            step, before = min(adapted(step, trial.acceptance.mean(), wanted), LONGEST_TYPICAL_STEP), step
            if abs(step / before - 1) < 0.1:
                break
        return replace(self, step=float(step))


@dataclass(frozen=True, eq=False)
class _Gibbs:
    field: Field

    @property
    def cost(self) -> float:
        return _SWEEPS_IN_A_MOVE * self.field.evaluations * self.field.cost

    def __call__(self, x: Any, moves: int, rng: np.random.Generator) -> Any:
        chains.sweep(self.field, states := x.T.copy(), _SWEEPS_IN_A_MOVE * moves, rng)
        return states.T


@dataclass(eq=False)
class ModelFamily:
    """``space`` was made at ``value``. ``names`` are of the variables whose moments are wanted."""

    space: Space
    swept: Swept
    value: float
    names: Sequence[str]

    def _at(self, value: float, build: Callable[[Space], Any]) -> Any:
        with self.swept.at(value):
            return build(self.space.recipe()())

    def _with_value(self, x: Any, value: float) -> Floats:
        return np.column_stack([x, np.full(len(x), value)])

    @cached_property
    def _natural(self) -> Any:
        return self.swept.natural(self.space, [self.space.model[name] for name in self.names], self.value)

    def features(self, x: Any, value: float) -> Floats:
        return self._natural(self._with_value(x, value))[1] if self.names else np.zeros((len(x), 0))

    def scouted(self, values: Floats, rng: np.random.Generator) -> list[Floats]:
        """For each value, log weights with mean Z, of draws that owe nothing to any posterior; or none."""
        return []


@dataclass(eq=False)
class Continuous(ModelFamily):
    """``broad`` is where the search for modes began."""

    broad: Mixture | None = None
    _step: float = 0.0

    @cached_property
    def _heights(self) -> Any:
        return self.swept.heights(self.space, self.value)

    @property
    def cost(self) -> float:
        return self._heights.cost

    def heights(self, x: Floats, value: float) -> Floats:
        return self._heights.log_density(self._with_value(x, value))

    def kernel(self, x: Floats, value: float, rng: np.random.Generator) -> _Hamiltonian:
        target = self._at(value, Space.target)
        diagonal = Component(1.0, 5.0, x.mean(axis=0), x.std(axis=0) + 1e-150)
        shape = fit_clipped(x) if target.dim <= _MOST_FOR_A_COVARIANCE else diagonal
        kernel = _Hamiltonian(target, Mixture([shape]), self._step or target.first_step).tuned(x, rng)
        self._step = kernel.step
        if kernel.step < _SHORT_STEP * target.first_step and target.dim <= _MOST_FOR_A_MIXTURE:
            x = spread_sample(x, 8 * _TRIAL_DRAWS)
            return _Hamiltonian(target, fit_mixture(x, np.ones(len(x)), rng), target.first_step).tuned(x, rng)
        return kernel

    def scouted(self, values: Floats, rng: np.random.Generator) -> list[Floats]:
        if self.broad is None or self.space.dim > _MOST_FOR_SCOUTS:
            return []
        x, density = self.broad.draw(_SCOUTS, rng), self._at(self.value, Space.target).density
        own = self.heights(x, self.value)
        rest = np.where(own > _LOWEST_HEIGHT, density.log_density(x) - own - self.broad.log_density(x), -np.inf)
        return [rest + self.heights(x, value) for value in values]


@dataclass(eq=False)
class Discrete(ModelFamily):
    """Its draws are levels."""

    _fields: dict[float, Field] = field(default_factory=dict)

    def _field(self, value: float) -> Field:
        if value not in self._fields:
            self._fields[value] = self._at(value, units_of).field
        return self._fields[value]

    @property
    def cost(self) -> float:
        own = self._field(self.value)
        return own.cost * min(own.evaluations, 1 + own.size / 2048)

    def heights(self, x: Any, value: float) -> Floats:
        return self._field(value).log_density(np.ascontiguousarray(x.T))

    def features(self, x: Any, value: float) -> Floats:
        return super().features(self._alphabet.values(x) if self.names else x, value)

    @cached_property
    def _alphabet(self) -> Any:
        return self._at(self.value, units_of).alphabet

    def kernel(self, x: Any, value: float, rng: np.random.Generator) -> _Gibbs:
        return _Gibbs(by_local_terms(self._field(value)))


def population_of(
    job: Job, estimate: Estimate, swept: Swept, value: float, names: Sequence[str]
) -> tuple[Continuous | Discrete, Population] | None:
    """An estimate's own weighted draws, while the data are still at its ``value``; if it has enough."""
    count = min(len(estimate.x), _MOST_NUMBERS // job.prior_space.dim) if estimate.x is not None else 0
    if estimate.x is None or estimate.log_weights is None or count < _FEWEST_DRAWS:
        return None
    x, log_weights = estimate.x[:count], estimate.log_weights[:count]
    family: Continuous | Discrete
    if job.is_discrete:
        family = Discrete(job.plain_space, swept, value, names)
    elif estimate.as_written:
        space, x = _pooled(job, estimate.as_written(x, job.rng), log_weights)
        family = Continuous(space, swept, value, names)
    else:
        family = Continuous(job.space, swept, value, names, job.integrand.start())
    population = Population.of(family, x, log_weights, value)
    return (family, population) if np.isfinite(population.log_weights).any() else None


def _pooled(job: Job, x: Floats, log_weights: Floats) -> tuple[Space, Floats]:
    """A reduced model's draws are as written, where a hierarchy has a funnel that no move could follow."""
    space, written = job.prior_space, job.written_space
    if not space.pooled.any():
        return space, x
    values = written.to_values(written.to_natural(x))
    drawn = values[resample(log_weights, 1024, job.rng)]
    space = space.pooled_by(fit_pooling(drawn[:, space.pooled], *space.pooled_priors(drawn)))
    return space, np.where(space.pooled, space.from_values(values, job.rng), x)
