"""Hand a method to the estimators of its kind of energy."""

from typing import Any

from pymc_z.fitting import methods
from pymc_z.fitting.discrete.estimators import DiscreteEstimators
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.estimators import Estimators, Outcome
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.starts import first_thetas


def run_method(optimiser: Optimiser, method: methods.Method, initvals: Any) -> Outcome:
    problem = optimiser.problem
    if isinstance(problem, DiscreteProblem):
        return DiscreteEstimators(problem, optimiser).run(method, initvals)
    return Estimators(optimiser).run(method, first_thetas(problem, initvals, optimiser.linear, optimiser.rng))
