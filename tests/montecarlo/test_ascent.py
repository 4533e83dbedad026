"""Climbs, in a kernel and from Python."""

import numpy as np
import pymc as pm
import pytest

from pymc_z.graph.space import Space
from pymc_z.montecarlo.mode_search.ascent import InPython, climb, narrowed
from pymc_z.runtime import limits
from pymc_z.runtime.batched import Callback
from pymc_z.runtime.blocks import threads


@pytest.fixture(scope="module")
def banana():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 1, 1) ** 2, 0.1)
    return Space(model, integrable=False).target().density


def climbed(density, cores):
    starts = np.random.default_rng(0).normal(size=(700, 2))
    with threads(cores), limits.limited() as call:
        return *climb(density, starts, np.ones(2), 1e-12), call.evaluations


def test_climbs_and_their_count_are_the_same_wherever_they_run(banana):
    def uncounted(x):
        with limits.lifted():
            return banana(x)

    ends, *_ = expected = climbed(Callback(2, 2, uncounted).counted(), 1)
    np.testing.assert_allclose(ends, 1, atol=1e-3)
    for cores in 1, 2:
        for found, wanted in zip(climbed(banana, cores), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.filterwarnings("error")
def test_a_step_out_of_the_support_raises_no_warning():
    gamma = InPython(lambda x: (np.log(x[:, 0]) - x[:, 0], 1 / x - 1))
    np.testing.assert_allclose(climb(gamma, np.array([[3.0]]), np.array([100.0]))[0], 1, atol=1e-2)


def test_climbs_keep_to_the_budget(banana):
    with threads(2), limits.limited(max_evaluations=5000) as call, limits.Stop() as stop:
        climb(banana, np.random.default_rng(0).normal(size=(700, 2)), np.ones(2))
    assert stop
    assert 5000 - 700 < call.evaluations <= 5000


def test_scales_narrow_to_each_spike_along_its_own_axes():
    widths = np.array([3e-6, 1.0, 3e-4])
    density = Callback(3, 3, lambda x: (-np.sum((x / widths) ** 2, axis=1) / 2, -x / widths**2))
    scales = narrowed(density, np.array([[0.0, 0, 0], [1, 0, 1]]), np.ones(3))
    np.testing.assert_allclose(scales, [[1e-6, 1, 1e-4], [1, 1, 1]])
