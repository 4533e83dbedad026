"""What the tests of fitting share."""

import numpy as np
import pymc as pm

import pymc_z as pz

METHODS = ["score_matching", "sliced_score_matching", "denoising_score_matching", "nce", "cd", "pcd", "mle"]


def fit(method, model=None, **options):
    """The search of the fitted density compiles one more model, so only its own tests pay for it."""
    defaults = {"random_seed": 1, "progressbar": False, "check_density": False}
    return pz.fit(method, model=model, **defaults | options)


def linear_model(features, size, data, **options):
    """exp(θ · features(x)), with a flat prior on θ."""
    with pm.Model() as model:
        theta = pm.Flat("theta", shape=size)
        pz.Energy(
            "x",
            theta,
            energy=lambda x, t: -sum(t[j] * feature for j, feature in enumerate(features(x))),
            observed=data,
            **options,
        )
    return model


def quartic(x):
    return x, x**2, x**3, x**4


def normal_model(data):
    with pm.Model() as model:
        mean, sd = pm.Flat("mean"), pm.HalfFlat("sd")
        pz.Energy("x", mean, sd, energy=lambda x, m, s: ((x - m) / s) ** 2 / 2, observed=data)
    return model


def regression_model(covariates, y):
    with pm.Model() as model:
        slope, sd = pm.Flat("slope", shape=covariates.shape[1]), pm.HalfFlat("sd")
        mean = pm.Data("covariates", covariates) @ slope
        pz.Energy(
            "y", mean, sd, energy=lambda y, m, s: ((y - m) / s) ** 2 / 2, signature="(),()->()", observed=y
        )
    return model


def assert_within(result, name, expected, errors):
    assert np.all(np.abs(result.params[name] - expected) < errors * result.se[name]), result
