"""Weighted states of an observed energy at some θ, from a search that does not start on the data."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pymc as pm

from pymc_z.errors import SamplingError
from pymc_z.evidence.ais import annealed
from pymc_z.evidence.driver import Effort
from pymc_z.evidence.integrand import integrand_of
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.layout import as_type_of
from pymc_z.graph.space import Space
from pymc_z.models.declaration import add_energy
from pymc_z.montecarlo.discrete import chains
from pymc_z.montecarlo.discrete.annealing import Tempered
from pymc_z.montecarlo.discrete.field import Field, States
from pymc_z.montecarlo.discrete.independent import fit_phases
from pymc_z.montecarlo.weights import effective_size, log_mean
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.locking import cached_property

Wanted = Callable[[Floats], Flags]
"""Which of some points u are of interest."""

_CHAINS, _SNAPSHOTS = 16, 4
_PARTICLES, _FEWEST_EFFECTIVE, _MOST_STEPS = 128, 32, 1024
_SEARCH_BUDGET, _RUN_BUDGET = 2e4, 1e6  # in evaluations
_EFFORT = 0.1, 10**6


class PhaseSearch:
    def __init__(self, problem: FitProblem, rng: np.random.Generator) -> None:
        self._problem, self._rng = problem, rng
        self.failed = False
        """Whether any θ had no finite Z, or no density that could be found."""

    def states(self, theta: Floats, row: int, wanted: Wanted) -> tuple[Floats, Floats, float]:
        """The ``wanted`` points u, log weights whose sum estimates their part of Z, and a rough log Z."""
        problem = self._problem
        if isinstance(problem, DiscreteProblem):
            u, log_weights = self._of_units(problem, problem.field(theta, row), wanted)
        else:
            u, log_weights = self._of_reals(theta, row)
        if not len(u):
            return u, log_weights, -np.inf
        kept = np.isfinite(log_weights) & np.isfinite(u).all(axis=1) & wanted(u)
        return u[kept], log_weights[kept] - np.log(len(u)), log_mean(log_weights)

    def _of_units(self, problem: DiscreteProblem, field: Field, wanted: Wanted) -> tuple[Floats, Floats]:
        def among(x: States) -> Flags:
            u = problem.alphabet.values(x).astype(float)
            return wanted(u) & (field.log_density(x.T.copy()) > -np.inf)

        walks = _walks(field, self._rng)
        if not (found := np.flatnonzero(among(walks[-1].T))).size:
            return np.zeros((0, field.size)), np.zeros(0)
        # Each chain comes twice, as the mixture is fitted to every other one and judged on the rest.
        reference = fit_phases(walks[:, :, np.repeat(found, 2)], field.counts)
        annealer = Tempered(field, reference, np.linspace(0, 1, 17))
        while True:
            run = annealer.run(_PARTICLES, self._rng)
            size = effective_size(np.where(among(run.x), run.log_weights, -np.inf))
            dear = 4 * _PARTICLES * annealer.evaluations > _RUN_BUDGET or annealer.steps >= _MOST_STEPS
            if size >= _FEWEST_EFFECTIVE or dear:
                return problem.alphabet.values(run.x).astype(float), run.log_weights
            annealer = annealer.respaced(run, 4 * annealer.steps)

    def _values(self, theta: Floats, row: int) -> dict[str, Floats]:
        problem = self._problem
        pairs = enumerate(zip(problem.parameters.as_given(theta), problem.op.by_row, strict=True))
        return {f"parameter_{i}": np.array(v[row % len(v)] if flag else v) for i, (v, flag) in pairs}

    @cached_property
    def _model(self) -> pm.Model:
        """The energy as a free variable, whose parameters are data so that it is compiled once."""
        problem = self._problem
        start = problem.support.from_real(problem.u[0]).reshape(problem.shape)
        with pm.Model(model=None) as model:
            data = [pm.Data(name, value) for name, value in self._values(problem.space.initial, 0).items()]
            tensors = list(map(as_type_of, problem.op.inputs[1:], data))
            options = {"shape": problem.shape, "dims": None, "observed": None, "initval": start}
            add_energy("x", tensors, problem.op.at, problem.support, None, **options)
        return model

    def _of_reals(self, theta: Floats, row: int) -> tuple[Floats, Floats]:
        problem, rng = self._problem, self._rng
        pm.set_data(self._values(theta, row), model=self._model)
        space = Space(self._model, integrable=True)
        rows = space.from_natural({"x": problem.support.from_real(problem.u[problem.some_rows(256)])}, rng)
        integrand = integrand_of(space)
        if not problem.support.periodic:
            integrand = replace(integrand, centre=problem.centre_and_spread[0], scale=problem.extent)
        try:
            found = annealed(integrand, Effort(*_EFFORT), rng, np.resize(rows, (256, problem.dim)))
        except SamplingError:
            found, self.failed = None, True
        if found is None or found.x is None or found.log_weights is None:
            return np.zeros((0, problem.dim)), np.zeros(0)
        x = space.to_natural(found.x)["x"].reshape(-1, problem.dim)
        return problem.support.to_real(x), found.log_weights[: len(x)]


def _walks(field: Field, rng: np.random.Generator) -> States:
    """Snapshots, (snapshots, units, chains), of chains that were cooled, quenched, or started in order."""
    sweeps = int(np.clip(_SEARCH_BUDGET / (4 * _CHAINS * field.evaluations), 12, 200))
    cooled, quenched = (chains.scattered(field.counts, _CHAINS, rng) for _ in range(2))
    chains.cool(field, cooled, np.linspace(0, 1, sweeps), rng)
    chains.cool(field, quenched, np.geomspace(1e8, 1, sweeps), rng)
    levels = np.linspace(0, field.counts.max() - 1, _CHAINS).round()
    ordered = np.minimum(levels, field.counts[:, None] - 1).astype(np.int16)
    x, walks = np.hstack([cooled, quenched, ordered, field.hints(cooled, rng)[0][:, :_CHAINS]]), []
    for _ in range(_SNAPSHOTS + 1):
        chains.sweep(field, x, sweeps // 8, rng)
        walks.append(x.copy())
    return np.array(walks[1:])
