"""With no initvals, `pz.sample_chains` gives each mode its share of the chains, or warns."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from lattices import torus
from verdicts import flagged

import pymc_z as pz
from pymc_z.chains import api

SHARE = 0.9


def last(model, **options):
    options = {"tune": 50, "random_seed": 0, "progressbar": False} | options
    x = pz.sample_chains(1, model=model, **options).posterior["x"].to_numpy()
    return x.reshape(len(x), -1)


def assert_share(inside, share=SHARE):
    """The weighted particles add about as much variance as the chains' own."""
    assert inside.mean() == pytest.approx(share, abs=4.5 * np.sqrt(2 * share * (1 - share) / inside.size))


def model_of(energy, **options):
    with pm.Model() as model:
        pz.Energy("x", energy=energy, **options)
    return model


def two_normals(dim, width=1.0, **options):
    def energy(x):
        far = np.log(SHARE) - dim * np.log(width) - (((x - 30) / width) ** 2).sum() / 2
        return -pt.logaddexp(np.log(1 - SHARE) - (x**2).sum() / 2, far)

    return model_of(energy, shape=dim, **options)


@pytest.mark.parametrize(
    ("dim", "width", "kernel", "chains"),
    [(1, 1, "hmc", 30_000), (2, 0.1, "mala", 1000), (10, 3, "ula", 1000)],
)
def test_separated_modes_get_their_shares(dim, width, kernel, chains):
    x = last(two_normals(dim, width), kernel=kernel, chains=chains)[:, 0]
    assert_share(x > 15)
    assert x[x > 15].std() == pytest.approx(width, rel=4.5 / np.sqrt(chains) + 0.02)


@pytest.mark.slow
def test_the_shares_on_jax():
    pytest.importorskip("jax")
    assert_share(last(two_normals(1), backend="jax") > 15)


def test_a_models_own_initval_does_not_hold_the_chains():
    """The model of a fit has one."""
    assert_share(last(two_normals(1, initval=np.zeros(1))) > 15)


def test_modes_on_a_circle():
    model = model_of(lambda x: -pt.logaddexp(200 * pt.cos(x), np.log(9) - 200 * pt.cos(x)), support="circle")
    assert_share(np.abs(last(model)) > 2)


@pytest.mark.slow
def test_modes_of_a_hierarchy():
    with pm.Model() as model:
        mean = pm.NormalMixture("x", [1 - SHARE, SHARE], [-15, 15], 1)
        pm.Normal("y", abs(pm.Normal("group", mean, pm.HalfNormal("s"), shape=3)), observed=[14.0, 15, 16])
    assert_share(last(model) > 0)


def test_phases_of_a_magnet():
    """Flipping all spins maps one phase on the other, and nearly every spin agrees with its phase."""
    with pm.Model() as model:
        pz.Ising("x", np.log(9) / 72, 1.5, edges=torus(6), shape=(6, 6))
    assert_share(last(model).mean(axis=1) > 0)


def test_modes_of_a_general_discrete_energy():
    def energy(x):
        return -pt.logaddexp(-((x - 2.0) ** 2).sum(), np.log(9) - ((x - 17.0) ** 2).sum())

    assert_share(last(model_of(energy, support=range(20), shape=4))[:, 0] > 10)


@pytest.mark.slow
def test_modes_in_many_dimensions_and_units():
    assert_share(last(two_normals(100), chains=500)[:, 0] > 15)
    with pm.Model() as model:
        pz.Ising("x", np.log(9) / 512, 1.5, edges=torus(16), shape=(16, 16))
    assert_share(last(model, chains=500).mean(axis=1) > 0)


def test_large_models_with_one_mode_need_no_annealing(monkeypatch):
    monkeypatch.delattr("pymc_z.chains.weighted_starts.annealed")
    monkeypatch.delattr("pymc_z.chains.weighted_starts.discrete")
    last(model_of(lambda x: (x**2).sum() / 2, shape=1000), chains=8)
    with pm.Model() as model:
        pz.Ising("x", 0, 0.25, edges=torus(32), shape=(32, 32))
    last(model, chains=8)


@pytest.fixture(scope="module")
def too_many_dimensions():
    with flagged("unweighed_modes") as problems:
        last(two_normals(1000), chains=8)
    return problems[0]


@pytest.fixture(scope="module")
def no_finite_z():
    with flagged("infinite_z") as problems:
        x = last(model_of(lambda x: pt.sin(x)), chains=8)
    return x, problems[0]


def test_modes_that_cannot_be_weighed_raise_a_warning(too_many_dimensions):
    assert (too_many_dimensions.value, too_many_dimensions.limit) == (1000, 256)


def test_a_density_with_no_finite_z_raises_a_warning(no_finite_z):
    assert no_finite_z[0].shape == (8, 1)


def test_the_wording_of_a_failed_search_offers_initvals(too_many_dimensions, no_finite_z):
    assert "initvals" in too_many_dimensions.remedy
    assert "initvals" in no_finite_z[1].remedy


@pytest.mark.parametrize("initvals", [{"x": 0}, {}])
def test_initvals_skip_the_search(monkeypatch, initvals):
    monkeypatch.delattr(api, "continuous_starts")
    assert np.mean(last(two_normals(1), initvals=initvals) < 15) > 0.99


def test_chains_do_not_stay_in_a_negligible_mode_at_the_initial_point():
    model = model_of(lambda x: -pt.logaddexp(-500 - (x**2).sum() / 2, -((x - 30) ** 2).sum() / 2), shape=65)
    assert np.all(last(model, chains=16) > 15)
