"""CPU seconds of the default pz.estimate_z beside pm.sample(chains=4, cores=1), and their growth with size.

Each call has a fresh process. Its time is that of all its threads and children, compiling included, imports
and the building of the model left out. BLAS has one thread, as idle ones spin.

pm.sample gets its default NUTS, which on PyMC 6 is nutpie where that is installed and applies. It is spared
its progress bar and its convergence checks. Both sides find PyTensor's and Numba's disk caches in one state:

primed  as on a machine in use: both have run on three textbook models, but neither has seen this one
empty   as just after installing
kept    the user's own, so a second run of a model finds its code there
"""

import argparse
import inspect
import json
import logging
import os
import resource
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import known_models
import numpy as np
import pandas as pd
import pymc as pm
from applied_models import APPLIED
from applied_variants import VARIANTS

import pymc_z as pz

Row = dict[str, Any]
MODELS = {known.name: known for known in APPLIED + VARIANTS}
PRIMERS = known_models.pima, known_models.eight_schools, known_models.mixture_labels
GROWTH = {
    "many_rows": 100_000,
    "centred": 60,
    "normal_means": 500,
    "crossed": 24,
    "item_response": 1000,
    "poisson_intercepts": 200,
    "logistic_slopes": 200,
    "labelled_mixture": 200,
    "volatility": 300,
    "ar_counts": 200,
    "hidden_markov": 80,
    "tree_labels": 127,
    "scanned_ode": 100,
}


def estimate(model: pm.Model, seed: int, _: str | None = None) -> Row:
    found = pz.estimate_z(model, random_seed=seed, progressbar=False)
    verdict = ", ".join(problem.code for problem in found.problems) or "reliable"
    return {"log_z": found.log_z, "se": found.se, "verdict": verdict, "method": found.method}


def sample(model: pm.Model, seed: int, nuts: str | None = None) -> Row:
    options: Row = {"progressbar": False, "compute_convergence_checks": False}
    if nuts and not model.discrete_value_vars:
        options["nuts_sampler"] = nuts
    trace = pm.sample(chains=4, cores=1, model=model, random_seed=seed, **options)
    return {"sampler": trace["posterior"].attrs.get("inference_library", "")}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def work(task: str, name: str, sizes: list[int], seed: int, nuts: str | None) -> Row:
    """In a process of its own. So is each answer, as a child's peak memory starts from its parent's."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if task == "answer":
        return dict(zip(("truth", "its error"), MODELS[name](*sizes)[1:], strict=True))
    if task == "prime":
        call = {"estimate": estimate, "sample": sample}[name]
        return {recipe.__name__: call(known_models.build(recipe)[0], 0, nuts) for recipe in PRIMERS}
    model = MODELS[name].model(*sizes)
    before, start = peak_mb(), sum(os.times()[:4])
    found = {"estimate": estimate, "sample": sample}[task](model, seed, nuts)
    return found | {
        "seconds": sum(os.times()[:4]) - start,
        "peak MB": peak_mb(),
        "added MB": peak_mb() - before,
    }


class Runner:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch

    def _spawn(self, task: str, name: str, sizes: list[int], seed: int) -> Row:
        variables = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        if self.options.caches != "kept":
            folder = self.scratch / "caches"
            variables |= {"NUMBA_CACHE_DIR": str(folder), "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        job = json.dumps([task, name, sizes, seed, self.options.nuts])
        try:
            done = subprocess.run(
                [sys.executable, __file__, "--work", job],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                timeout=None if task in ("prime", "answer") else self.options.timeout,
            )
        except subprocess.TimeoutExpired:
            return {"verdict": "timed out"}
        return {"verdict": "crashed"} if done.returncode else json.loads(done.stdout.splitlines()[-1])

    def timed(self, task: str, name: str, sizes: list[int], seed: int) -> Row:
        """The caches always have one path, since what they hold refers to it."""
        caches, primed = self.scratch / "caches", self.scratch / task
        shutil.rmtree(caches, ignore_errors=True)
        if self.options.caches == "primed" and primed.exists():
            shutil.copytree(primed, caches)
        elif self.options.caches == "primed":
            self._spawn("prime", task, [], 0)
            shutil.copytree(caches, primed)
        return self._spawn(task, name, sizes, seed)

    def estimates(self, name: str, sizes: list[int], seeds: list[int]) -> Iterator[Row]:
        answer = self._spawn("answer", name, sizes, 0)
        for seed in seeds:
            found = self.timed("estimate", name, sizes, seed)
            error = found.pop("log_z", np.nan) - answer["truth"]
            yield {"model": name, "seed": seed, "error": error, "answer's": answer["its error"], **found}


def beside_sampling(runner: Runner) -> Iterator[Row]:
    options = runner.options
    for name in options.models or [known.name for known in APPLIED]:
        seeds = [] if options.skip_sampling else options.seeds[: options.sampling_runs]
        runs = [runner.timed("sample", name, [], seed) for seed in seeds]
        theirs = np.median([run.get("seconds", np.nan) for run in runs] or [np.nan])
        for row in runner.estimates(name, [], options.seeds):
            sampler = runs and runs[0].get("sampler", runs[0].get("verdict"))
            ratio = row.get("seconds", np.nan) / theirs
            yield row | ({"pm.sample": theirs, "sampler": sampler, "ratio": ratio} if runs else {})


def growth(runner: Runner) -> Iterator[Row]:
    """The added memory is what the call adds to the peak, so the libraries themselves do not flatter it."""
    for name in runner.options.models or GROWTH:
        if not (parameters := list(inspect.signature(MODELS[name].recipe).parameters.values())):
            continue
        size = GROWTH.get(name, parameters[0].default)
        small, large = (next(runner.estimates(name, [n], runner.options.seeds)) for n in (size, 10 * size))
        yield small | {"size": size}
        ratios = {
            f"× {key}": large.get(key, np.nan) / small.get(key, np.nan) for key in ("seconds", "peak MB")
        }
        added = large.get("added MB", np.nan) / max(small.get("added MB", np.nan), 1)
        yield large | {"size": 10 * size, **ratios, "× added MB": added}


def main() -> None:
    sections = {"sampling": beside_sampling, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sections", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "variants"], metavar="MODEL")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="growth takes the first")
    parser.add_argument("--skip-sampling", action="store_true", help="do not run pm.sample")
    parser.add_argument("--sampling-runs", type=int, default=1, help="the seeds that pm.sample also gets")
    parser.add_argument("--nuts", choices=["pymc", "nutpie", "numpyro"], help="for continuous models")
    parser.add_argument("--caches", choices=["primed", "empty", "kept"], default="primed")
    parser.add_argument("--timeout", type=float, default=900, help="wall seconds for each process")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return print(json.dumps(work(*json.loads(options.work))))
    if "variants" in (options.models or []):
        options.models = [name for name in options.models if name in MODELS] + [k.name for k in VARIANTS]
    with TemporaryDirectory() as scratch:
        for section in options.sections:
            rows = []
            for row in sections[section](Runner(options, Path(scratch))):
                rows.append(row)
                print(
                    *(f"{k}={v:.3g}" if isinstance(v, float) else v for k, v in row.items()), file=sys.stderr
                )
            table = pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="{:.3g}".format)
            print(table, "\n", flush=True)


if __name__ == "__main__":
    main()
