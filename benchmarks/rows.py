"""Each row's log p(x) in a linear-Gaussian model: `pz.estimate_rows` beside a loop of `pz.ais`.

Both are warm, and are judged against the closed form. The lower MSE × seconds a row, the better.
"""

import argparse
import os
import time

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_z as pz

LATENT, OBSERVED, NOISE = 4, 12, 0.5
W = np.random.default_rng(0).normal(size=(LATENT, OBSERVED))
MARGINAL = stats.multivariate_normal(cov=W.T @ W + NOISE**2 * np.eye(OBSERVED))


def model_of(data):
    with pm.Model() as model:
        z = pm.Normal("z", shape=(len(data), LATENT))
        pm.Normal("x", z @ W, NOISE, observed=pm.Data("data", data))
    return model


def together(data, **options):
    model, start = model_of(data), time.perf_counter()
    rows = pz.estimate_rows(model, random_seed=1, **options)
    return rows.log_z, rows.se, time.perf_counter() - start


def one_by_one(data, **options):
    model, found = model_of(data[:1]), []
    pz.ais(model, random_seed=0, **options)  # compiles
    start = time.perf_counter()
    for seed, row in enumerate(data, 1):
        pm.set_data({"data": row[None]}, model=model)
        evidence = pz.ais(model, random_seed=seed, **options)
        found.append((evidence.log_z, evidence.se))
    return *np.transpose(found), time.perf_counter() - start


def scored(method, data, **options):
    log_z, se, seconds = method(data, **options)
    errors, each = log_z - MARGINAL.logpdf(data), seconds / len(data)
    return {
        "rows": len(data),
        "seconds": seconds,
        "seconds a row": each,
        "RMSE": np.sqrt(np.mean(errors**2)),
        "MSE × seconds a row": np.mean(errors**2) * each,
        "95% coverage": np.mean(np.abs(errors) < 1.96 * se),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, help="by default all")
    parser.add_argument("--rows", type=int, default=1000, help="for estimate_rows, which also runs 10× these")
    parser.add_argument("--looped", type=int, default=40, help="rows for the loop of ais")
    arguments = parser.parse_args()
    data = MARGINAL.rvs(max(10 * arguments.rows, arguments.looped), random_state=1)
    options = {"cores": arguments.cores, "progressbar": False}
    together(data[:8], **options)  # compiles
    loop = scored(one_by_one, data[: arguments.looped], **options)
    few, many = (scored(together, data[: factor * arguments.rows], **options) for factor in (1, 10))
    print(
        f"{LATENT} latent and {OBSERVED} observed values a row, on {arguments.cores or os.cpu_count()} cores."
    )
    table = pd.DataFrame([loop, few, many], ["loop of ais", "estimate_rows", "estimate_rows"])
    print(table.to_string(float_format="{:.3g}".format))
    cost = "MSE × seconds a row"
    print(f"The loop's {cost} is {loop[cost] / few[cost]:.3g} times that of estimate_rows.")
    print(f"10× the rows took {many['seconds'] / few['seconds']:.1f}× the time.")


if __name__ == "__main__":
    main()
