"""Cheap fits on tame losses, which bring a start to the data's scale."""

from dataclasses import replace

import numpy as np

from pymc_z.fitting import nce
from pymc_z.fitting.discrete.conditional import conditional, log_score
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo import optimisers
from pymc_z.runtime.arrays import Floats

_MOST_DIMENSIONS, _CASES = 100, 2**16


def by_nce(problem: FitProblem, theta: Floats, optimiser: Optimiser) -> Floats | None:
    """Its loss is tame however poor the energy. None if it would be dear, or learned nothing."""
    if not optimiser.dense or problem.dim > _MOST_DIMENSIONS:
        return None
    if problem.n > _CASES and not problem.parameters.by_row:
        some, posterior_of = problem.x[problem.some_rows(_CASES)], problem.parameters.posterior_of
        problem = FitProblem(problem.model, some, posterior_of=posterior_of, backend=problem.backend)
    ranking = nce.Ranking(problem, optimiser.noise, int(np.clip(_CASES // problem.n, 1, 30)), optimiser.rng)
    steps = int(np.clip(300 * _CASES // problem.n, 20, 300))
    own = replace(optimiser, history=[], max_steps=steps)
    try:
        rough = own.by_scipy(ranking, theta)[0]
    finally:
        optimiser.latest = own.latest
    return None if nce.too_easy(ranking, rough, 1.0) else rough


def by_pseudolikelihood(problem: DiscreteProblem, theta: Floats, optimiser: Optimiser) -> Floats:
    """With a ridge worth a tenth of a row, so that there always is a minimum."""
    if problem.has_hidden_units:
        return theta
    loss, axes = conditional(problem, log_score), optimiser.axes(theta, 0, 0.0)

    def ridged(z: Floats) -> tuple[float, Floats]:
        value, gradient = loss(theta + axes @ z)
        pull = 0.1 / problem.n / max(problem.dim / z.size, 1) * z
        return value + float(pull @ z) / 2, axes.T @ gradient + pull

    zeros = np.zeros(axes.shape[1])
    return theta + axes @ optimisers.lbfgs(ridged, zeros, optimisers.Diagonal(zeros + 1), 100, [])[0]
