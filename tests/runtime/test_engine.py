"""What is kept for each model, when it is built again, and how particles are kept apart."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import zoo
from scipy import stats

import pymc_z as pz
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.space import Space
from pymc_z.montecarlo.references.centring import Pooling
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.simd.jit import MachineCode

QUIET = {"random_seed": 0, "progressbar": False}
POINTS = np.random.default_rng(0).normal(size=(13, 3))


def density_of(model):
    return Space(model, integrable=False).target().density


def regression(group=(0, 1, 1, 2), y=(0.5, 1.0, -1.0, 2.0)):
    with pm.Model() as model:
        group = pm.Data("group", np.array(group))
        mean = pm.Normal("a", shape=3)[group]
        pm.Normal("y", mean, observed=pm.Data("data", np.array(y)), shape=group.shape)
    return model


def assert_is_regression(model, group, y):
    value, gradient = density_of(model)(POINTS)
    residuals = np.array(y) - POINTS[:, group]
    np.testing.assert_allclose(value, stats.norm.logpdf(np.c_[POINTS, residuals]).sum(axis=1))
    np.testing.assert_allclose(gradient, residuals @ np.eye(3)[group] - POINTS, atol=1e-12)


@pytest.fixture
def built(monkeypatch):
    """The graphs rewritten and the modules compiled since the list was last cleared."""
    names = []
    for kind in (GraphFunction, MachineCode):

        def counted(self, *arguments, original=kind.__init__):
            names.append(type(self).__name__)
            original(self, *arguments)

        monkeypatch.setattr(kind, "__init__", counted)
    return names


@pytest.mark.parametrize(
    "run",
    [
        lambda model: pz.sample_chains(2, chains=8, tune=2, model=model, **QUIET),
        lambda model: pz.MALA(model=model),
        lambda model: pz.ais(model, **QUIET),
    ],
    ids=["sample_chains", "MALA", "ais"],
)
def test_a_model_is_compiled_once_and_then_freed(built, run):
    model = regression()
    run(model)
    assert built
    built.clear()
    run(model)
    pm.set_data({"data": [3.0, 1.0, 2.0, 0.0]}, model)
    run(model)
    assert not built

    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_the_density_follows_new_values_indices_and_shapes():
    model = regression()
    for group, y in [
        ([0, 1, 1, 2], [0.5, 1.0, -1.0, 2.0]),
        ([0, 1, 1, 2], [7.0, 7.0, 7.0, 7.0]),
        ([2, 2, 2, 2], [1.0, 2.0, 3.0, 4.0]),
        ([2, 0, 1, 0, 0, 2], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
        ([1], [4.0]),
        ([], []),
    ]:
        pm.set_data({"group": np.array(group, int), "data": np.array(y)}, model)
        assert_is_regression(model, group, y)


def test_the_density_follows_data_that_resize_a_free_variable():
    with pm.Model() as model:
        means = pm.Data("means", np.zeros(2))
        pm.Normal("x", means, shape=means.shape)
        for values in (np.zeros(2), np.array([1.0, 2.0, 3.0]), np.ones(1), np.ones(2)):
            pm.set_data({"means": values})
            x = POINTS[:, : values.size]
            np.testing.assert_allclose(density_of(model)(x)[0], stats.norm.logpdf(x, values).sum(axis=1))


def test_the_density_follows_additions_to_the_model():
    with pm.Model() as model:
        a = pm.Normal("a", shape=2)
        expected = stats.norm.logpdf(POINTS[:, :2]).sum(axis=1)
        np.testing.assert_allclose(density_of(model)(POINTS[:, :2])[0], expected)
        b = pm.Laplace("b", a[0], 1)
        expected += stats.laplace.logpdf(POINTS[:, 2], POINTS[:, 0])
        np.testing.assert_allclose(density_of(model)(POINTS)[0], expected)
        pm.Potential("tilt", 3 * b)
        np.testing.assert_allclose(density_of(model)(POINTS)[0], expected + 3 * POINTS[:, 2])


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_an_invalid_particle_touches_no_other(bad):
    with pm.Model() as model:
        sigma = pm.Flat("sigma")
        pm.Normal("y", 0, sigma, observed=zoo.Y)
        pm.MvNormal("z", cov=sigma * np.eye(4), observed=zoo.X)
    x = np.linspace(0.5, 2, 19)[:, None]
    clean, invalid = density_of(model)(x), np.isin(np.arange(19), [0, 11, 18])
    np.testing.assert_allclose(
        clean[0], stats.norm.logpdf(zoo.Y, 0, x).sum(1) + stats.norm.logpdf(zoo.X.ravel(), 0, x**0.5).sum(1)
    )
    x[invalid] = bad
    for before, after in zip(clean, density_of(model)(x), strict=True):
        np.testing.assert_array_equal(after[~invalid], before[~invalid])
    np.testing.assert_array_equal(density_of(model).log_density(x)[invalid], -np.inf)


def test_an_integer_outside_its_support_has_zero_density_even_as_an_index():
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor([1.0, 2.0])[pm.Bernoulli("k", 0.5)], observed=0.0)
    value = density_of(model)(np.array([[0.0], [1.0], [2.0]]))[0]
    np.testing.assert_allclose(value, [*np.log(0.5 * stats.norm.pdf([1, 2])), -np.inf])


def test_memory_follows_the_block_and_not_particles_times_rows():
    rows = particles = 5000
    rng = np.random.default_rng(0)
    density = density_of(regression(rng.integers(3, size=rows), rng.normal(size=rows)))
    x = rng.normal(size=(particles, 3))
    density(x[:8])
    tracemalloc.start()
    try:
        density(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * rows * particles / 50


def test_the_same_density_on_any_number_of_cores():
    density = density_of(zoo.build(zoo.logistic))
    x = np.random.default_rng(0).normal(size=(5003, 4))
    with threads(1):
        serial = density(x)
    with threads(2):
        for one, two in zip(serial, density(x), strict=True):
            np.testing.assert_array_equal(one, two)


def test_threads_may_use_one_model_in_different_coordinates():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("s"), shape=2), observed=[1.0, 2.0])

    def evaluate(precision):
        pooling = Pooling(np.full(2, precision), np.ones(2))
        return Space(model, integrable=True, pooling=pooling).target().density(POINTS)[0]

    precisions = np.arange(12.0)
    serial = [evaluate(precision) for precision in precisions]
    assert len({values[0] for values in serial}) == len(precisions)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(evaluate, precisions)), serial)
