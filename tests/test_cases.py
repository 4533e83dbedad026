"""Marginal likelihoods of real data, where the reference data sets lie beside the checkout."""

import math
from functools import cache

import cases
import pymc as pm
import pytest
from zoo import build

import pymc_z as pz

pytestmark = pytest.mark.skipif(not cases.FOLDER.is_dir(), reason="the reference data sets are absent")
ANSWER_ERROR = 0.001


@cache
def model_of(name):
    return build(cases.CASES[name][0])


def assert_right(name, method, **options):
    evidence = method(
        model_of(name), allow_improper="sleep" in name, random_seed=1, progressbar=False, **options
    )
    assert evidence.reliable
    assert evidence.se <= 0.05
    assert abs(evidence.log_z - cases.CASES[name][1]) < 4 * math.hypot(evidence.se, ANSWER_ERROR)


@pytest.mark.parametrize("name", cases.CASES)
def test_without_a_trace(name):
    assert_right(name, pz.estimate_z)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_with_a_trace_from_pymc(name):
    idata = pm.sample(chains=4, cores=1, model=model_of(name), random_seed=1, progressbar=False)
    assert_right(name, pz.estimate_z, idata=idata)
