"""Data for Bambi's models, and the evidence of the Gaussian ones by quadrature over their scales."""

import numpy as np
import pandas as pd
from scipy import special, stats

from pymc_z import compat

QUIET = {"random_seed": 1, "progressbar": False}


def _data(rows=48):
    rng = np.random.default_rng(0)
    x, z, group = rng.normal(size=rows), rng.normal(1, 1, rows), np.arange(rows) % 6
    columns = {
        "y": 1 + 0.4 * x + rng.normal(0, 0.6, 6)[group] + rng.normal(0, 0.7, rows),
        "x": x + 50,
        "z": z,
        "w": rng.uniform(size=rows),
        "g": pd.Categorical(np.array(list("abcdef"))[group]),
        "f": pd.Categorical(rng.choice(["low", "mid", "top"], rows)),
        "pair": pd.Categorical(rng.choice(["left", "right"], rows)),
        "choice": pd.Categorical(rng.choice(["bus", "car", "tram"], rows)),
        "grade": pd.Categorical(rng.integers(4, size=rows), ordered=True),
    }
    return pd.DataFrame(columns | {name: rng.poisson(3, rows) for name in "nkm"})


DATA = _data()


def assert_right(evidence, truth):
    assert evidence.reliable
    assert evidence.se < 0.05
    assert abs(evidence.log_z - truth) < 4.5 * evidence.se + 1e-5


def gaussian_log_z(model, without=()):
    """Of y ~ numeric terms + (1|g), at the priors that the model lists, with some terms left out."""
    parts, data = compat.bambi_parameters(model), model.data
    terms = {name: term for name, term in parts["mu"].terms.items() if name not in without}
    columns = {name: data[name] - data[name].mean() for name in terms if name in data}
    columns["Intercept"] = np.ones(len(data))
    fixed = sum(terms[name].prior.args["sigma"] ** 2 * np.outer(c, c) for name, c in columns.items())
    residuals = data["y"].to_numpy() - terms["Intercept"].prior.args["mu"]

    def nodes(density, low, high, count):
        logs, step = np.linspace(low, high, count, retstep=True)
        return np.exp(logs), density.logpdf(np.exp(logs)) + logs + np.log(2 * step)

    sigmas, weights = np.array([parts["sigma"].prior]), 0.0
    if hasattr(prior := parts["sigma"].prior, "args"):
        sigmas, weights = nodes(stats.t(prior.args["nu"], scale=prior.args["sigma"]), -3, 2, 200)
    by_group = [(0.0, 0.0)]
    if "1|g" in terms:
        width = terms["1|g"].prior.args["sigma"].args["sigma"]
        by_group = zip(*nodes(stats.norm(0, width), -16, 7, 200), strict=True)
    codes, heights = data["g"].cat.codes.to_numpy(), []
    for scale, weight in by_group:
        variances, axes = np.linalg.eigh(fixed + scale**2 * (codes[:, None] == codes))
        spreads = np.sqrt(np.maximum(variances, 0) + sigmas[:, None] ** 2)
        heights.append(stats.norm.logpdf(residuals @ axes, 0, spreads).sum(axis=1) + weights + weight)
    return special.logsumexp(heights)
