"""Flows beside a fitted normal and default annealing, on shapes that no ellipsoid fits. Training is timed."""

import argparse
import time
import warnings
from functools import partial

import hard_shapes
import known_models
import numpy as np
from scipy import stats

import pymc_z as pz

SHAPES = {recipe.__name__: recipe for recipe in hard_shapes.SHAPES}
SHAPES |= {"ring, 3 dimensions": known_models.ring, "Student-t, 20 dimensions": known_models.student_tails}
PRECISE = ["funnel", "banana", "ring", "shell", "modes", "ring, 3 dimensions"]


def fitted_normal(model):
    """With the mean and covariance of a long run's draws, which are not timed."""
    evidence = pz.ais(model, random_seed=0, progressbar=False)
    x = np.concatenate(evidence.idata["posterior"]["x"].to_numpy())
    return stats.multivariate_normal(x.mean(axis=0), np.cov(x.T))


def efficiency(evidence):
    log_weights = evidence.idata["weights"]["log_weight"].to_numpy()
    weights = np.exp(log_weights - log_weights.max())
    return weights.sum() ** 2 / (weights @ weights) / weights.size


def measured(call, model, truth, seeds):
    rows = []
    for seed in range(seeds):
        start = time.perf_counter()
        evidence = call(model, random_seed=seed, progressbar=False)
        seconds = time.perf_counter() - start
        error = evidence.log_z - truth
        rows.append([error, error / evidence.se, evidence.reliable, efficiency(evidence), seconds])
    return np.transpose(rows)


def report(name, label, errors, scores, reliable, efficiencies, seconds):
    cost, worst = np.mean(errors**2) * np.median(seconds), np.max(np.abs(scores[reliable > 0]), initial=0)
    print(
        f"| {name} | {label} | {reliable.sum():.0f} | {np.sqrt(np.mean(errors**2)):.2g} "
        f"| {np.abs(errors).max():.2g} | {worst:.1f} | {np.median(efficiencies):.2%} "
        f"| {np.median(seconds):.1f} | {cost:.1e} | {seconds[0]:.1f} |",
        flush=True,
    )


def precise_runs():
    """One warm run of each to a standard error of 0.002, with what estimate_z chose."""
    print("| Shape | pz.ais | flow | estimate_z | which used |")
    for name in PRECISE:
        model, truth = known_models.build(SHAPES[name])
        pz.importance(model, reference=pz.Flow(steps=250), target_se=0.5, progressbar=False)  # compiles
        cells = []
        for call in pz.ais, partial(pz.importance, reference="flow"), pz.estimate_z:
            start = time.perf_counter()
            evidence = call(model, target_se=0.002, max_evaluations=10**9, random_seed=0, progressbar=False)
            error = (
                f"{evidence.log_z - truth:+.4f} ± {evidence.se:.4f}{'' if evidence.reliable else ', flagged'}"
            )
            cells.append(f"{time.perf_counter() - start:.1f} s, {error}")
        print("|", " | ".join([name, *cells, evidence.method]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore", pz.ReliabilityWarning)
    print("| Shape | Method | Reliable | RMSE | Worst error | in se | ESS a draw | Seconds | Cost | First |")
    for name, recipe in SHAPES.items():
        model, truth = known_models.build(recipe)
        normal = fitted_normal(model)
        calls = {
            "normal": lambda m, q=normal, **kw: pz.importance(m, reference=q, max_evaluations=2**16, **kw),
            "flow": lambda m, **kw: pz.importance(m, reference="flow", **kw),
            "`pz.ais`": pz.ais,
        }
        for label, call in calls.items():
            report(name, label, *measured(call, model, truth, seeds))
    precise_runs()


if __name__ == "__main__":
    main()
