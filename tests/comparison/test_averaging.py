"""`average` against closed forms, and what it does with variables that only some models have."""

import math
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.errors import InputError

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
ERRORS = 4.5
RNG = np.random.default_rng(3)
X = dict(zip("uv", RNG.normal(size=(2, 30)), strict=True))
Y = 0.4 * X["v"] + RNG.normal(size=30)


@cache
def regression(names):
    with pm.Model(coords={"predictor": list(names)} if names else {}) as model:
        mean = pm.Normal("a", 0, pm.Data("width", 1.0))
        if names:
            b = pm.Normal("b", 0, pm.Data("slope_width", 1.0), dims="predictor")
            mean = pm.Deterministic("mu", mean + np.column_stack([X[name] for name in names]) @ b)
        pm.Normal("y", mean, observed=Y)
    return model, pz.estimate_z(model, **QUIET)


@cache
def coins():
    with pm.Model() as biased:
        pm.Binomial("heads", 10, pm.Beta("p", 1, 1), observed=7)
        pm.Normal("other", pm.Normal("m"), observed=0.0)
    with pm.Model() as fair:
        pm.Binomial("heads", 10, 0.5, observed=7)
        pm.Normal("other", pm.Normal("m"), observed=0.0)
    return [pz.estimate_z(model, **QUIET) for model in (biased, fair, pm.do(biased, {"p": 0.5}))]


def test_the_largest_model_predicts_for_all():
    names, priors = ["", "v", "uv"], {"": 1, "v": 2, "uv": 6}
    idata = pz.average({own: regression(own)[1] for own in names}, prior_probabilities=priors, random_seed=1)
    designs = [np.column_stack([np.ones(30), *(X[name] for name in own)]) for own in names]
    weights = np.array([stats.multivariate_normal(cov=np.eye(30) + x @ x.T).pdf(Y) for x in designs])
    weights *= list(priors.values()) / (weights @ list(priors.values()))
    posterior = idata.posterior
    shares = [float((posterior["model"] == own).mean()) for own in names]
    assert shares == pytest.approx(weights, abs=ERRORS * 0.02 / 4)
    assert ((posterior["b"].sel(predictor="u") != 0) == (posterior["model"] == "uv")).all()
    assert "mu" not in posterior
    assert len(az.summary(idata)) == 3
    fitted = [x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ Y) for x in designs]
    drawn = pm.sample_posterior_predictive(idata, model=regression("uv")[0], random_seed=1, progressbar=False)
    y = drawn.posterior_predictive["y"].to_numpy().reshape(-1, 30)
    assert np.all(np.abs(y.mean(axis=0) - weights @ fitted) < ERRORS * y.std(axis=0) / math.sqrt(len(y)))


def test_a_variable_that_is_not_0_where_it_is_absent():
    biased, fair, done = coins()
    with flagged("absent_variable"):
        pz.average({"biased": biased, "fair": fair})
    for null, absent in (fair, {"p": 0.5}), (done, None):
        idata = pz.average({"biased": biased, "fair": null}, absent=absent)
        assert ((idata.posterior["p"] == 0.5) == (idata.posterior["model"] == "fair")).all()
    assert pz.average({"biased": biased, "fair": fair}, absent={"p": np.nan}).posterior["p"].isnull().any()


def test_a_null_value_far_from_0_is_noticed():
    evidences = {}
    for name in "free", "fixed":
        with pm.Model():
            mean = pm.Normal("mean", 100) if name == "free" else 100
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=100 + Y)
            evidences[name] = pz.estimate_z(**QUIET)
    with flagged("absent_variable"):
        pz.average(evidences)


def test_a_bridge_takes_its_draws_from_a_trace():
    model, evidence = regression("v")
    trace = pz.sample_chains(400, chains=4, model=model, **QUIET)
    evidences = {"bridged": pz.bridge(model, idata=trace, **QUIET), "other": evidence}
    with pytest.raises(InputError, match="idata="):
        pz.average(evidences)
    posterior = pz.average(evidences, idata={"bridged": trace}).posterior
    assert np.isin(posterior["a"], trace.posterior["a"]).mean() == pytest.approx(0.5, abs=0.03)


def test_bad_input():
    evidences = {"v": regression("v")[1], "none": regression("")[1]}
    for arguments, message in [
        ({"evidences": list(evidences.values())}, "dict of names"),
        ({"evidences": {"model": regression("v")[0]}}, "must be an Evidence"),
        ({"absent": {"c": 1}}, "keys are among"),
        ({"absent": {"b": [1, 2, 3]}}, "must be a number"),
        ({"absent": {"b": "zero"}}, "must be a number"),
        ({"prior_probabilities": {"v": 1}}, "exactly the keys"),
    ]:
        with pytest.raises(InputError, match=message):
            pz.average(**{"evidences": evidences} | arguments)


def test_vectors_with_no_labels_cannot_be_matched():
    def evidence(size):
        posterior = pz.results.traces.dataset({"b": np.ones((1, 5, size))}, None)
        return pz.Evidence(0.0, 0.0, idata=pz.compat.make_trace({"posterior": posterior}))

    with pytest.raises(InputError, match="with labels"):
        pz.average({"two": evidence(2), "three": evidence(3)})
