"""A new loss is one file: this one defines a method, and hands it to `pz.fit`."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import fit, normal_model
from scipy import stats

import pymc_z as pz
from pymc_z.fitting.methods.base import CONTINUOUS, Method, minimised
from pymc_z.fitting.objective import CaseObjective

Y = np.random.default_rng(0).normal(3, 2, 200)


class SquaredSlope(CaseObjective):
    local, random = True, False

    @staticmethod
    def loss(case):
        return (pt.grad(case.energy(case.u), case.u) ** 2).sum()


@dataclass(frozen=True)
class LeastSlopes(Method):
    """For the location of a normal, it is least squares."""

    name, energies, local = "least_slopes", CONTINUOUS, True

    def run(self, problem, theta, optimiser):
        return minimised(SquaredSlope(problem, optimiser.rng), theta, optimiser)


@pytest.mark.parametrize("optimizer", ["scipy", "adam"])
def test_a_new_method_gets_the_optimisers_the_errors_and_the_checks(optimizer):
    with pm.Model():
        pz.Energy("x", pm.Flat("mean"), energy=lambda x, m: (x - m) ** 2 / 2, observed=Y)
        result = fit(LeastSlopes(), optimizer=optimizer)
    assert (result.method, result.reliable) == ("least_slopes", True)
    assert result.params["mean"] == pytest.approx(Y.mean(), abs=stats.sem(Y) / 20)
    assert result.se["mean"] == pytest.approx(stats.sem(Y), rel=0.01)


def test_it_says_which_energies_it_suits():
    with pm.Model():
        pz.Ising("s", 0, pm.Flat("J"), observed=[[1, -1], [1, 1]])
        with pytest.raises(pz.PymcZError, match="'least_slopes' cannot fit a discrete energy"):
            fit(LeastSlopes)


@pytest.mark.parametrize("method", [None, 3, pz.Flow(), pz.MALA, stats.norm, print, ["nce"], Method])
def test_what_is_no_method_is_refused(method):
    with pytest.raises(pz.PymcZError, match=r"method must be one of .* or an options object"):
        fit(method, normal_model(Y))
