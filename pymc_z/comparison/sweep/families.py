"""A model's densities at all the swept values, in the coordinates of one estimate's draws."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.job import Job
from pymc_z.graph.discrete import units_of
from pymc_z.graph.space import Space
from pymc_z.graph.swept import Swept
from pymc_z.montecarlo.annealing import Annealer, Target, stationary_moves
from pymc_z.montecarlo.carrying import ISLANDS, Population
from pymc_z.montecarlo.discrete import chains
from pymc_z.montecarlo.discrete.field import Alphabet, Field
from pymc_z.montecarlo.discrete.probing import by_local_terms
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.mcmc.step_size import LONGEST_TYPICAL_STEP, adapted
from pymc_z.montecarlo.references.centring import fit_pooling
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_clipped, fit_mixture
from pymc_z.montecarlo.weights import resample, spread_sample
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property

_FEWEST_DRAWS, _MOST_NUMBERS = 4 * ISLANDS, 2**23
_TRIAL_DRAWS, _MOST_TRIALS = 128, 12
_NO_WIDTH = 1e-100
_MOST_FOR_A_COVARIANCE, _MOST_FOR_A_MIXTURE = 256, 24  # dimensions
_SHORT_STEP = 0.4  # of the usual one; a single shape then fits the draws poorly
_SWEEPS_IN_A_MOVE = 2  # as keeping a state costs about as much as a sweep
_MOST_SCOUTS, _FOR_SCOUTS, _MOST_FOR_SCOUTS = 8192, 5e7, 12  # draws, operations and dimensions
_LOWEST_HEIGHT = -1e9  # below it, a difference of heights is mostly rounding


def _with_value(x: Any, value: float) -> Floats:
    return np.column_stack([x, np.full(len(x), value)])


@dataclass(frozen=True, eq=False)
class _Hamiltonian:
    """The ``target``'s last coordinate is the ``value``, along which the ``metric`` has no width."""

    target: Target
    value: float
    metric: Mixture
    step: float

    @classmethod
    def tuned(
        cls, target: Target, value: float, shapes: Sequence[Component], x: Floats, rng: np.random.Generator
    ) -> _Hamiltonian:
        def pinned(shape: Component) -> Component:
            centre, scale = np.append(shape.centre, value), np.append(shape.scale, _NO_WIDTH)
            basis = _with_value(shape.basis, 0.0) if shape.stretch.size else shape.basis
            return replace(shape, centre=centre, scale=scale, basis=basis)

        metric, step = Mixture(list(map(pinned, shapes))), target.first_step
        x = _with_value(spread_sample(x, _TRIAL_DRAWS), value)
        for _ in range(_MOST_TRIALS):
            acceptance = stationary_moves(target, metric, x, np.array([step]), rng, 4).acceptance.mean()
            step, before = min(adapted(step, acceptance, target.target_accept), LONGEST_TYPICAL_STEP), step
            if abs(step / before - 1) < 0.1:
                break
        return cls(target, value, metric, float(step))

    @property
    def cost(self) -> float:
        move = Annealer(self.target, self.metric, self.metric, np.ones(2), np.array([self.step]))
        return move.evaluations * move.cost

    def __call__(self, x: Floats, moves: int, rng: np.random.Generator) -> Floats:
        steps = np.full(moves, self.step)
        return stationary_moves(self.target, self.metric, _with_value(x, self.value), steps, rng).x[:, :-1]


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

    @cached_property
    def _natural(self) -> Any:
        return self.swept.natural(self.space, [self.space.model[name] for name in self.names], self.value)

    def features(self, x: Any, value: float) -> Floats:
        return self._natural(_with_value(x, value))[1] if self.names else np.zeros((len(x), 0))

    def scouted(self, values: Floats, rng: np.random.Generator) -> Iterable[Floats]:
        """For each value, log weights with mean Z, of draws that owe nothing to any posterior; or none."""
        return []


@dataclass(eq=False)
class Continuous(ModelFamily):
    """``integrand`` is the estimate's own, unless that was of a reduced model."""

    integrand: Integrand | None = None

    @cached_property
    def _target(self) -> Target:
        return self.swept.target(self.space, self.value)

    @cached_property
    def _heights(self) -> Any:
        return self.swept.heights(self.space, self.value)

    @property
    def cost(self) -> float:
        return self._heights.cost

    def heights(self, x: Floats, value: float) -> Floats:
        return self._heights.log_density(_with_value(x, value))

    def kernel(self, x: Floats, value: float, rng: np.random.Generator) -> _Hamiltonian:
        target, dim = self._target, self.space.dim
        diagonal = Component(1.0, 5.0, x.mean(axis=0), x.std(axis=0) + _NO_WIDTH)
        shapes = [fit_clipped(x) if dim <= _MOST_FOR_A_COVARIANCE else diagonal]
        kernel = _Hamiltonian.tuned(target, value, shapes, x, rng)
        if kernel.step >= _SHORT_STEP * target.first_step or dim > _MOST_FOR_A_MIXTURE:
            return kernel
        x = spread_sample(x, 4 * _TRIAL_DRAWS)
        return _Hamiltonian.tuned(target, value, fit_mixture(x, np.ones(len(x)), rng).components, x, rng)

    def scouted(self, values: Floats, rng: np.random.Generator) -> Iterable[Floats]:
        """From where the search for modes began."""
        if self.integrand is None or self.space.dim > _MOST_FOR_SCOUTS:
            return []
        density, broad = self.integrand.target.density, self.integrand.start()
        own = self.heights(
            x := broad.draw(int(min(_FOR_SCOUTS / density.cost, _MOST_SCOUTS)) + 2, rng), self.value
        )
        rest = np.where(own > _LOWEST_HEIGHT, density.log_density(x) - own - broad.log_density(x), -np.inf)
        return (rest + self.heights(x, value) for value in values)


@dataclass(eq=False)
class Discrete(ModelFamily):
    """Its draws are levels."""

    alphabet: Alphabet
    _fields: dict[float, Field] = field(default_factory=dict)

    def _field(self, value: float) -> Field:
        if value not in self._fields:
            with self.swept.at(value):
                self._fields[value] = units_of(self.space.recipe()()).field
        return self._fields[value]

    @property
    def cost(self) -> float:
        own = self._field(self.value)
        return own.cost * min(own.evaluations, 1 + own.size / 2048)

    def heights(self, x: Any, value: float) -> Floats:
        return self._field(value).log_density(np.ascontiguousarray(x.T))

    def features(self, x: Any, value: float) -> Floats:
        return super().features(self.alphabet.values(x) if self.names else x, value)

    def kernel(self, x: Any, value: float, rng: np.random.Generator) -> _Gibbs:
        self._fields[value] = by_local_terms(self._field(value))
        return _Gibbs(self._fields[value])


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
        family = Discrete(job.plain_space, swept, value, names, job.units.alphabet)
    elif estimate.as_written:
        space, x = _pooled(job, estimate.as_written(x, job.rng), log_weights)
        family = Continuous(space, swept, value, names)
    else:
        family = Continuous(job.space, swept, value, names, job.integrand)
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
