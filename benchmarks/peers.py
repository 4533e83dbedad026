"""The cost of log Z, mean squared error × wall seconds, beside what users would take instead."""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import bridge_peer
import numpy as np
import pandas as pd
import pymc as pm
from estimators import ESTIMATORS, MODELS, built

OURS, NUTS = "pz.estimate_z", "pm.sample"


def timed(run, *arguments):
    start = time.perf_counter()
    return run(*arguments), time.perf_counter() - start


def work(estimator, name, seeds):
    """In a fresh process. Its first run, which compiles, is the cold one."""
    model, truth = built(name)
    if estimator == NUTS:
        return [{"cold": timed(lambda: pm.sample(model=model, random_seed=0, progressbar=False))[1]}]
    run = ESTIMATORS[estimator][0](name)
    compiles = estimator != "dynesty"  # whose likelihood takes a second, among runs of minutes
    cold = timed(run, 10**6)[1] if compiles else np.nan
    found = [timed(run, seed) for seed in seeds]
    return [{"cold": cold, "error": log_z - truth, "seconds": seconds} for log_z, seconds in found]


def from_empty_caches(estimator, name, seeds):
    """dynesty uses one core, so its seeds are shared out, and its times divided as if it scaled perfectly."""
    shares = os.cpu_count() if estimator == "dynesty" else 1
    with TemporaryDirectory() as folder:
        variables = {"NUMBA_CACHE_DIR": folder, "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if shares > 1 else {}
        processes = [
            subprocess.Popen(
                [sys.executable, __file__, "--work", json.dumps([estimator, name, seeds[k::shares]])],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
            )
            for k in range(shares)
        ]
        rows = [row for process in processes for row in json.loads(process.communicate()[0].splitlines()[-1])]
    runs = pd.DataFrame(rows, columns=["cold", "error", "seconds"], dtype=float)
    return runs.assign(model=name, estimator=estimator, seconds=runs["seconds"] / shares)


def measure(estimators, names, seeds, path):
    """Each model's runs are appended to ``path`` as they end, and those already there are not repeated."""
    for name in names:
        for estimator in estimators:
            done = pd.read_csv(path)[["model", "estimator"]].to_numpy().tolist() if path.exists() else []
            if [name, estimator] not in done:
                runs = from_empty_caches(estimator, name, list(range(seeds)))
                runs.to_csv(path, mode="a", header=not done, index=False)
    runs = pd.read_csv(path)
    return runs[runs["model"].isin(names) & runs["estimator"].isin(estimators)]


def summary(runs, ours):
    groups = runs.assign(square=runs["error"] ** 2).groupby(["model", "estimator"], sort=False)
    table = pd.DataFrame({"bias": groups["error"].mean(), "RMSE": groups["square"].mean() ** 0.5})
    table["seconds"] = groups["seconds"].mean()
    table["cost"] = table["RMSE"] ** 2 * table["seconds"]
    if "cold" in runs:
        table["cold seconds"] = groups["cold"].mean()
    for column in table.columns.intersection(["seconds", "cost", "cold seconds"]):
        table[f"{column} / ours"] = table[column].div(table[column].xs(ours, level=1), level=0)
    return table.to_string(float_format="{:.3g}".format, na_rep="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--peers", nargs="*", choices=(peers := [NUTS, *list(ESTIMATORS)[1:], "R"]), default=peers
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--results", type=Path, default="peers.csv", help="delete it to start afresh")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        return print(json.dumps(work(*json.loads(arguments.work))))
    estimators = [OURS]
    for peer in arguments.peers:
        if peer in ESTIMATORS and not find_spec(package := ESTIMATORS[peer][1]):
            print(f"{peer} is skipped: pip install {package}.")
        elif peer != "R":
            estimators.append(peer)
    if estimators != [OURS] or "R" not in arguments.peers:
        print(
            summary(measure(estimators, arguments.models, arguments.seeds, arguments.results), OURS),
            flush=True,
        )
    if "R" in arguments.peers and len(runs := bridge_peer.measure(arguments.models, arguments.seeds)):
        print(summary(runs, "pz.bridge"))


if __name__ == "__main__":
    main()
