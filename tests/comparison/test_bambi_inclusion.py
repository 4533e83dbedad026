"""`inclusion` and `average` on Bambi models, against closed forms and Bambi's own `predict`."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pymc_z as pz

bmb = pytest.importorskip("bambi")

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
ERRORS = 4.5
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"x": RNG.normal(5, 1, 60), "site": np.tile(list("abc"), 20), "g": np.repeat(range(10), 6)}
)
DATA["y"] = (
    0.4 * DATA["x"] + 0.5 * (DATA["site"] == "b") + RNG.normal(0, 0.5, 10)[DATA["g"]] + RNG.normal(size=60)
)


def fitted(model, idata):
    """Bambi's mean of each row in each draw, (draws, rows)."""
    found = model.predict(idata, inplace=False)
    group = found.posterior if "mu" in found.posterior else found.predictions
    return group["mu"].transpose("chain", "draw", ...).to_numpy().reshape(-1, len(DATA))


def test_a_formulas_terms():
    priors = {"common": bmb.Prior("Normal", mu=0, sigma=1), "Intercept": bmb.Prior("Normal", mu=0, sigma=5)}
    model = bmb.Model("y ~ x * site", DATA, priors=priors | {"sigma": 1})
    result = pz.inclusion(model=model, **QUIET)
    assert list(result.table.index) == ["x", "site", "x:site"]
    assert list(result.table["prior_probability"]) == pytest.approx([3 / 5, 3 / 5, 1 / 5])
    x, site = DATA[["x"]].to_numpy(), pd.get_dummies(DATA["site"], dtype=float).to_numpy()[:, 1:]
    columns = [own - own.mean(axis=0) for own in (x, site, x * site)]
    masks = result.included.to_numpy()
    signals = [
        25 + np.zeros((60, 60)) + sum(c @ c.T * on for c, on in zip(columns, m, strict=True)) for m in masks
    ]
    log_z = np.array([stats.multivariate_normal(cov=own + np.eye(60)).logpdf(DATA["y"]) for own in signals])
    truth = [
        special.logsumexp(log_z[on], b=1 / on.sum()) - special.logsumexp(log_z[~on], b=1 / (~on).sum())
        for on in masks.T
    ]
    assert np.all(np.abs(result.table["log_bf"] - truth) < ERRORS * result.table["log_bf_se"])
    mean = special.softmax(log_z) @ [own @ np.linalg.solve(own + np.eye(60), DATA["y"]) for own in signals]
    mu = fitted(model, result.idata)
    assert np.all(np.abs(mu.mean(axis=0) - mean) < ERRORS * mu.std(axis=0) / math.sqrt(len(mu) / 2))


@pytest.mark.slow
def test_a_mixed_model_by_inclusion_and_by_average():
    priors = {"Intercept": bmb.Prior("Normal", mu=0, sigma=5), "x": bmb.Prior("Normal", mu=0, sigma=1)}
    priors |= {"sigma": bmb.Prior("HalfNormal", sigma=2)}
    mixed = priors | {"1|g": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=3))}
    models = {
        "1|g": bmb.Model("y ~ x + (1|g)", DATA, priors=mixed),
        "(none)": bmb.Model("y ~ x", DATA, priors=priors),
    }
    evidences = {name: pz.estimate_z(model, **QUIET) for name, model in models.items()}
    result, factor = pz.inclusion(["1|g"], model=models["1|g"], **QUIET), pz.bayes_factor(*evidences.values())
    row = result.table.loc["1|g"]
    assert abs(row["log_bf"] - factor.log_bf) < ERRORS * math.hypot(row["log_bf_se"], factor.se)
    each = [fitted(models[name], evidence.idata).mean(axis=0) for name, evidence in evidences.items()]
    mean = special.softmax([factor.log_bf, 0]) @ each
    for idata in result.idata, pz.average(evidences, random_seed=1):
        mu = fitted(models["1|g"], idata)
        assert np.all(np.abs(mu.mean(axis=0) - mean) < ERRORS * mu.std(axis=0) / math.sqrt(len(mu) / 4))
        is_out = idata.sample_stats["model"] == "(none)"
        assert is_out.any()
        assert ((idata.posterior["1|g"] == 0) == is_out).all()
