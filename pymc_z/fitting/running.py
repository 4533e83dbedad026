"""Hand a method to the estimators of its kind of energy."""

from typing import Any

from pymc_z.fitting import methods, minima
from pymc_z.fitting.discrete.estimators import DiscreteEstimators
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.estimators import Estimators, Outcome
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.starts import first_theta


def run_method(optimiser: Optimiser, method: methods.Method, initvals: Any) -> Outcome:
    problem = optimiser.problem
    if isinstance(problem, DiscreteProblem):
        found = minima.of_discrete(optimiser, initvals)
        start = initvals if found.theta is None else problem.space.point(found.theta)
        outcome = DiscreteEstimators(problem, optimiser).run(method, start)
        outcome.doubts += found.problems
        return outcome
    first = first_theta(problem, initvals, optimiser.linear, optimiser.rng)
    return Estimators(optimiser).run(method, first, trusted=bool(initvals))
