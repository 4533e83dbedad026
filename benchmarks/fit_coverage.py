"""Do a fit's 95% intervals cover the truth? Fit many simulated data sets, with default settings."""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_z as pz

ROWS = 500
PAIRS = np.triu_indices(3)
PRECISION = np.array([[2.0, -0.8, 0.0], [-0.8, 1.5, 0.5], [0.0, 0.5, 1.0]])


def quartic_draws(rng):
    """By inverting the distribution function on a fine grid."""
    x = np.linspace(-4, 4, 80_001)
    mass = np.cumsum(np.exp(0.3 * x + 0.5 * x**2 - 0.5 * x**4))
    return np.interp(rng.random(ROWS), mass / mass[-1], x)


# The features of exp(θ · features), the support, the true θ, and exact draws.
FAMILIES = {
    "quartic": (lambda x: [x, x**2, x**4], "real", [0.3, 0.5, -0.5], quartic_draws),
    "gamma": (lambda x: [pt.log(x), x], "positive", [2, -0.5], lambda rng: rng.gamma(3, 2, ROWS)),
    "beta": (lambda x: [pt.log(x), pt.log1p(-x)], (0, 1), [1, 3], lambda rng: rng.beta(2, 4, ROWS)),
    "von_mises": (lambda a: [pt.cos(a), pt.sin(a)], "circle", [2, 0], lambda rng: rng.vonmises(0, 2, ROWS)),
    "normal_3": (
        lambda x: [-x[i] * x[j] / (1 + (i == j)) for i, j in zip(*PAIRS, strict=True)],
        "real",
        PRECISION[PAIRS],
        lambda rng: stats.multivariate_normal(cov=np.linalg.inv(PRECISION)).rvs(ROWS, rng),
    ),
}


def measure(family, method, data_sets):
    """A row for each data set and parameter. A fit that is flagged still counts."""
    features, support, truth, draws = FAMILIES[family]
    rng, rows = np.random.default_rng(0), []
    with pm.Model(), warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
        theta, data = pm.Flat("theta", shape=len(truth)), pm.Data("data", draws(rng))
        pz.Energy("x", energy=lambda x: -theta @ pt.stack(features(x)), support=support, observed=data)
        for seed in range(data_sets):
            pm.set_data({"data": draws(rng)})
            start = time.perf_counter()
            fit = pz.fit(method, check_density=False, random_seed=seed, progressbar=False)
            z, seconds = (fit.params["theta"] - truth) / fit.se["theta"], time.perf_counter() - start
            rows += [(j, z_j, fit.reliable, seconds) for j, z_j in enumerate(z)]
    return pd.DataFrame(rows, columns=["parameter", "z", "reliable", "seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["score_matching", "nce"])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--data-sets", type=int, default=200)
    arguments = parser.parse_args()
    print("| Method | Family | Coverage | Least and most, by parameter | Reliable | Seconds |")
    for method in arguments.methods:
        for family in arguments.families:
            runs = measure(family, method, arguments.data_sets)
            covered = (runs["z"].abs() < 1.96).groupby(runs["parameter"]).mean()
            print(
                f"| `{method}` | {family} | {covered.mean():.1%} | {covered.min():.1%}, {covered.max():.1%} "
                f"| {runs['reliable'].mean():.1%} | {runs['seconds'].median():.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
