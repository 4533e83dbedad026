"""Each loss against its closed form, which a wrong sign or factor would miss."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode
from scipy import stats

import pymc_z as pz

rng = np.random.default_rng(0)
X, V = rng.normal(size=(2, 7, 5))
A = np.cov(rng.normal(size=(5, 20)))


def value(expression, inputs=None):
    inputs = inputs or {}
    with pytensor.config.change_flags(on_opt_error="raise"):
        return pytensor.function(list(inputs), expression, mode=Mode("py", "fast_run"))(*inputs.values())


def quadratic(x):
    return x @ A @ x / 2


@pytest.mark.parametrize("shape", [(), (2,), (5,), (2, 3)], ids=str)
def test_score_matching_of_a_quartic(shape):
    x = rng.normal(size=(7, *shape))
    expected = (x**6 / 2 - 3 * x**2).reshape(7, -1).sum(axis=1)
    np.testing.assert_allclose(value(pz.objectives.score_matching(lambda x: (x**4).sum() / 4, x)), expected)


def test_score_matching_takes_only_the_diagonal_of_the_hessian():
    expected = ((X @ A) ** 2).sum(axis=1) / 2 - np.trace(A)
    np.testing.assert_allclose(value(pz.objectives.score_matching(quadratic, pd.DataFrame(X))), expected)


def test_score_matching_on_positive_numbers_is_that_of_their_log():
    x = rng.exponential(size=7)
    losses = pz.objectives.score_matching(lambda x: 3 * x, x, support="positive")
    np.testing.assert_allclose(value(losses), (3 * x - 1) ** 2 / 2 - 3 * x)


def test_score_matching_on_an_interval_is_that_of_the_logit():
    share = rng.uniform(size=7)
    losses = pz.objectives.score_matching(lambda x: -2 * pt.log(x - 1), 1 + 4 * share, support=(1, 5))
    np.testing.assert_allclose(value(losses), (4 * share - 3) ** 2 / 2 - 4 * share * (1 - share))


def test_score_matching_on_the_circle():
    angles = rng.uniform(0, 2 * np.pi, 7)
    losses = pz.objectives.score_matching(lambda a: -2 * pt.cos(a), angles, support="circle")
    np.testing.assert_allclose(value(losses), 2 * np.sin(angles) ** 2 - 2 * np.cos(angles))


def test_sliced_score_matching():
    expected = ((X @ A) ** 2).sum(axis=1) / 2 - np.einsum("ij,jk,ik->i", V, A, V)
    np.testing.assert_allclose(value(pz.objectives.sliced_score_matching(quadratic, X, V)), expected)


@pytest.mark.parametrize("sigma", [0.3, np.linspace(0.1, 2, 7)], ids=["one level", "a ladder"])
def test_denoising_score_matching(sigma):
    column = np.reshape(sigma, (-1, 1))
    expected = ((column * ((X + column * V) @ A) - V) ** 2).sum(axis=1) / 2
    losses = pz.objectives.denoising_score_matching(quadratic, X, V, sigma)
    np.testing.assert_allclose(value(losses), expected)


@pytest.mark.parametrize("count", [3, 21])
def test_nce_is_the_log_loss_of_the_posterior_over_sources(count):
    data, noise, ratio = X[:, 0], rng.normal(0, 2, count), count / 7

    def chance_of_data(x):
        density = np.exp(-(x**4) - 0.7)
        return density / (density + ratio * stats.norm(0, 2).pdf(x))

    losses = pz.objectives.nce(
        lambda x: x**4, 0.7, data, noise, lambda x: -(x**2) / 8 - np.log(8 * np.pi) / 2
    )
    expected = -np.log(chance_of_data(data)).sum() - np.log1p(-chance_of_data(noise)).sum()
    assert value(losses).sum() == pytest.approx(expected)


def test_contrastive_divergence_holds_its_samples_fixed():
    a = pt.dscalar()
    loss = pz.objectives.contrastive_divergence(lambda x: a * x**2, X[:, 0], a * V[:, 0]).mean()
    expected = np.mean(X[:, 0] ** 2) - np.mean((2 * V[:, 0]) ** 2)
    assert value(pt.grad(loss, a), {a: 2.0}) == pytest.approx(expected)


def test_an_energy_that_is_not_scalar():
    with pytest.raises(pz.PymcZError, match="must be a scalar"):
        pz.objectives.score_matching(lambda x: x**2, X)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)], ids=str)
@pytest.mark.parametrize("name", ["score_matching", "sliced_score_matching", "denoising_score_matching"])
def test_gradients_on_symbolic_data_of_unknown_shape(name, shape):
    a, data = pt.dscalar(), pt.tensor(shape=(None,) * (len(shape) + 1))
    x, z = np.random.default_rng(0).normal(size=(2, 7, *shape))
    rest, slopes = {
        "score_matching": ((), 2 * x**2 - 1),
        "sliced_score_matching": ((z,), 2 * x**2 - z**2),
        "denoising_score_matching": ((z, 1.0), (2 * (x + z) - z) * (x + z)),
    }[name]
    loss = getattr(pz.objectives, name)(lambda x: a * (x**2).sum() / 2, data, *rest).sum()
    assert value(pt.grad(loss, a), {a: 2.0, data: x}) == pytest.approx(slopes.sum())
