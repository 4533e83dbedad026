"""Effective draws a second, by each method of `pz.sample_posterior`, on an Ising model with all pairs."""

import argparse
import logging
import time

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_z as pz


def simulated(size=9, rows=464):
    rng = np.random.default_rng(0)
    with pm.Model():
        pz.Ising("s", rng.normal(0, 0.3, size), rng.normal(0.15, 0.2, size * (size - 1) // 2))
        return (
            pz.sample_chains(1, chains=rows, random_seed=0, progressbar=False).posterior["s"][:, 0].to_numpy()
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--votes", help="a CSV file, whose columns of 0 and 1 are used; by default, simulated"
    )
    path = parser.parse_args().votes
    spins = simulated() if path is None else 2 * pd.read_csv(path).loc[:, lambda t: t.isin([0, 1]).all()] - 1
    logging.getLogger("pymc").setLevel(logging.ERROR)
    with pm.Model():
        size = spins.shape[1]
        pz.Ising(
            "s", pm.Normal("h", shape=size), pm.Normal("J", shape=size * (size - 1) // 2), observed=spins
        )
        rows, exact = {}, None
        for method in ("auto", "exchange", "pseudolikelihood"):
            start = time.perf_counter()
            bare = {"log_likelihood": False, "posterior_predictive": False}
            idata = pz.sample_posterior(method=method, random_seed=0, progressbar=False, **bare)
            seconds, table = time.perf_counter() - start, az.summary(idata, round_to=6)
            exact = table if exact is None else exact
            rows[idata.posterior.attrs["method"]] = {
                "seconds": seconds,
                "least bulk ESS": table["ess_bulk"].min(),
                "ESS a second": table["ess_bulk"].min() / seconds,
                "worst R-hat": table["r_hat"].max(),
                "worst mean, in sds": np.abs((table["mean"] - exact["mean"]) / exact["sd"]).max(),
                "median sd ratio": (table["sd"] / exact["sd"]).median(),
            }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4g}".format))
    print("Whole calls with 4 chains of 1,000 draws. The last two columns are against the first row.")


if __name__ == "__main__":
    main()
