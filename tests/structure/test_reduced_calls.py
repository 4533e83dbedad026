"""Summed labels and independent blocks through the public call, against closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from graph_cases import density_of
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.structure.reduction import independent_blocks

Y = np.random.default_rng(0).normal(1, 1.2, 30)
GRID = np.linspace(-8, 8, 3201)[:, None]


def estimate(model, log_z, note):
    evidence = pz.estimate_z(model, random_seed=0, progressbar=False)
    assert abs(evidence.log_z - log_z) < 4 * evidence.se + 1e-5
    assert any(note in line for line in evidence.notes)
    assert {rv.name for rv in model.free_RVs} <= set(evidence.idata.posterior.data_vars)
    return evidence.idata.posterior


def log_integral(log_f):
    return special.logsumexp(log_f + stats.norm.logpdf(GRID[:, 0])) + np.log(GRID[1, 0] - GRID[0, 0])


def test_labels_alone_follow_new_data():
    with pm.Model() as model:
        data, gap = pm.Data("data", Y), pm.Data("gap", 2.0)
        pm.Normal("y", gap * pm.Bernoulli("z", 0.25, shape=data.shape), observed=data)
    for y, distance in (Y, 2.0), (Y[::-1], 0.0), (Y[:20], 1.0):
        pm.set_data({"data": y, "gap": distance}, model=model)
        off, on = 0.75 * stats.norm.pdf(y), 0.25 * stats.norm.pdf(y, distance)
        z = estimate(model, np.log(off + on).sum(), "Summed out")["z"].values.reshape(-1, y.size)
        chance = on / (off + on)  # the draws are resampled, which at most doubles the variance
        assert np.all(np.abs(z.mean(axis=0) - chance) < 4.5 * np.sqrt(0.5 / min(len(z), 2048)))


@pytest.mark.slow
def test_a_setting_with_an_invalid_scale_does_not_take_the_others_with_it():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=30)
        pm.Normal("y", 1, 1.2 + z * pm.Normal("b") * 3, observed=Y)
    on = np.nan_to_num(stats.norm.pdf(Y, 1, np.where(GRID > -0.399, 1.2 + 3 * GRID, np.nan)))
    estimate(model, log_integral(np.log((stats.norm.pdf(Y, 1, 1.2) + on) / 2).sum(axis=1)), "Summed out")


@pytest.mark.slow
def test_a_density_that_is_undefined_at_some_labels_is_still_reported():
    with pm.Model() as model:
        z = pm.DiscreteUniform("z", 0, 2, shape=13, initval=np.full(13, 2))
        pm.Potential("root", pt.sqrt(z - 0.5).sum())
    with flagged("undefined_density"):
        pz.estimate_z(model, random_seed=0, progressbar=False)


def two_blocks(coupled=False):
    with pm.Model() as model:
        a = pm.Laplace("a", 0, 1, shape=13)
        pm.Potential("tilt", -abs(a).sum() + 2.5)
        mean = pm.Normal("mean")
        pm.Normal("y", mean * pm.Bernoulli("z", 0.5, shape=30), observed=Y)
        pm.Normal("nothing", shape=0)
        if coupled:
            pm.Potential("wall", pt.switch(a[0] + mean > 9, -np.inf, 0.0))
    return model


def test_blocks_add_up_and_a_distant_wall_joins_them():
    density, x = density_of(two_blocks()), np.random.default_rng(0).normal(size=44)
    blocks = independent_blocks(density)
    assert [[part.name for part in block.parts] for block in blocks] == [["a"], ["mean", "z"]]
    assert sum(block.at(x) for block in blocks) == pytest.approx(density.at(x))
    assert len(independent_blocks(density_of(two_blocks(coupled=True)))) == 1


@pytest.mark.slow
def test_blocks_multiply():
    mixture = log_integral(np.log((stats.norm.pdf(Y) + stats.norm.pdf(Y, GRID)) / 2).sum(axis=1))
    estimate(two_blocks(), mixture + 2.5 - 13 * np.log(2), "independent blocks")
