"""Small models that between them use most of what the compiler can express."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt

rng = np.random.default_rng(0)
Y, X, GROUP = rng.normal(size=30), rng.normal(size=(30, 4)), rng.integers(5, size=30)


def logistic():
    pm.Bernoulli("y", logit_p=X @ pm.Normal("b", 0, 10, shape=4), observed=Y > 0)


def hierarchy():
    a = pm.Normal("a", pm.Normal("m"), pm.HalfNormal("s"), shape=5)
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), a[GROUP], sigma=pm.HalfCauchy("t", 1), observed=Y)


def mixture():
    weights, means = pm.Dirichlet("w", np.ones(3)), pm.Normal("m", shape=3)
    pm.NormalMixture("y", weights, means, pt.sqrt(pm.InverseGamma("v", 3, 20)), observed=Y)


def covariance():
    factor, _, _ = pm.LKJCholeskyCov("c", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.MvNormal("m", np.zeros(4), X.T @ X), chol=factor, observed=X)


def gaussian_process():
    kernel = pm.HalfNormal("e") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("l", 2, 1))
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X[:, :1], Y, sigma=pm.HalfNormal("s"))


def constraints():
    pm.Normal("o", shape=3, transform=pm.distributions.transforms.ordered, initval=[0, 1, 2.0])
    z = pm.ZeroSumNormal("z", shape=5)
    pm.Categorical("y", logit_p=z, observed=GROUP)
    pm.TruncatedNormal("t", z[0], 1, lower=0)
    pm.Uniform("b", 0, pm.Uniform("a", 0, 1))
    pm.StickBreakingWeights("w", 1.0, 3)
    pm.GaussianRandomWalk("g", steps=5, init_dist=pm.Normal.dist())


def special_functions():
    rate = pm.Weibull("r", pm.LogNormal("k"), 2)
    pm.NegativeBinomial("n", mu=rate, alpha=pm.Beta("p", 2, 3), observed=GROUP)
    pm.Bernoulli("y", pm.math.invprobit(pm.Logistic("c") * pt.tanh(Y * rate) / 9), observed=Y > 0)
    pm.VonMises("v", pm.Laplace("l", 0, 1), pm.HalfNormal("h"), observed=np.tanh(Y))
    pm.OrderedLogistic("o", pm.Gumbel("g", 0, 1), cutpoints=np.arange(4.0), observed=GROUP, compute_p=False)


def discrete_latents():
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=30)
    pm.Normal("y", pm.Normal("m", shape=3)[z], observed=Y)
    change = pm.DiscreteUniform("s", 0, 29)
    pm.Poisson("n", pt.switch(np.arange(30) <= change, pm.Exponential("r", 1), 2), observed=GROUP)
    with warnings.catch_warnings(action="ignore"):
        pm.Normal("q", pm.Bernoulli("on", 0.3), observed=np.ma.masked_greater(Y, 1))


def network():
    hidden = pt.tanh(X @ pm.Normal("w1", shape=(4, 6)) + pm.Normal("b1", shape=6))
    out = pt.maximum(hidden, 0.1 * hidden) @ pm.Normal("w2", shape=(6, 2))
    pm.Normal("y", pt.logsumexp(out, axis=1) + pt.cumprod(pt.sigmoid(out[:, 0]))[::-1], observed=Y)


ZOO = [
    logistic,
    hierarchy,
    mixture,
    covariance,
    gaussian_process,
    constraints,
    special_functions,
    discrete_latents,
    network,
]


def build(recipe):
    with pm.Model() as model:
        recipe()
    return model
