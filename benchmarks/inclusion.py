"""The cost of pz.inclusion beside one pm.sample, its errors against closed forms, and its calibration.

python benchmarks/inclusion.py [cost] [errors] [calibration]
"""

import logging
import math
import sys
import time

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_z as pz

SHAPE, RATE, INTERCEPT_SCALE = 3.0, 2.0, 5.0
QUIET = {"progressbar": False, "cores": 1}


def predictors(rows, terms, correlation, rng):
    return rng.multivariate_normal(
        np.zeros(terms),
        correlation ** np.abs(np.subtract.outer(*[range(terms)] * 2)),
        rows,
        method="cholesky",
    )


def conjugate(x, y, scale=1.0):
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", SHAPE, RATE))
        a, b = pm.Normal("a", 0, INTERCEPT_SCALE * sigma), pm.Normal("b", 0, scale * sigma, shape=x.shape[1])
        pm.Normal("y", a + pm.math.dot(pm.Data("x", x), b), sigma, observed=pm.Data("outcome", y))
    return model


def conjugate_log_z(x, y, scale=1.0):
    """Of every submodel of `conjugate`, at the number whose bit j says that term j is in."""
    columns = np.column_stack([np.full(len(y), INTERCEPT_SCALE), scale * x, y])
    gram = (columns.T @ columns + np.diag([1.0] * (x.shape[1] + 1) + [0.0]))[None]
    log_det = np.zeros(1)
    for j in range(x.shape[1] + 1):
        pivot, rest = gram[:, :1, :1], gram[:, 1:, 1:]
        swept, added = rest - gram[:, 1:, :1] * gram[:, :1, 1:] / pivot, log_det + np.log(pivot.ravel())
        gram, log_det = (np.concatenate([rest, swept]), np.append(log_det, added)) if j else (swept, added)
    shape = SHAPE + len(y) / 2
    constant = (
        SHAPE * math.log(RATE) + math.lgamma(shape) - math.lgamma(SHAPE) - len(y) / 2 * math.log(2 * math.pi)
    )
    return constant - log_det / 2 - shape * np.log(RATE + gram.ravel() / 2)


def log_bayes_factors(log_z):
    """With every model as probable as any other."""
    terms = int(math.log2(log_z.size))
    sums = [special.logsumexp(log_z.reshape(-1, 2, 2**j), axis=(0, 2)) for j in range(terms)]
    return np.array([with_it - without for without, with_it in sums])


def numbers_of(result):
    return result.included.to_numpy() @ 2 ** np.arange(len(result.table))


def correlated_case(terms, seed, rows=80):
    """One overwhelming term, weak ones, two near copies, and a pair that acts only through its difference."""
    rng = np.random.default_rng(seed)
    x = predictors(rows, terms, 0.7, rng)
    x[:, 3], x[:, 6] = x[:, 2] + 0.05 * rng.normal(size=rows), x[:, 5] + 0.3 * rng.normal(size=rows)
    y = 5 * x[:, 0] + 0.6 * x[:, 2] + 1.5 * (x[:, 5] - x[:, 6]) + 0.25 * x[:, -1] + rng.normal(size=rows)
    return x, y


def regression(family, seed=0, rows=200, terms=10):
    rng = np.random.default_rng(seed)
    x = predictors(rows, terms, 0.5, rng)
    mean = x[:, :4] @ [1.0, 0.5, -0.3, 0.15]
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 5) + pm.math.dot(x, pm.Normal("b", shape=terms))
        if family == "linear":
            pm.Normal("y", eta, pm.HalfNormal("sigma", 2), observed=mean + rng.normal(size=rows))
        else:
            pm.Bernoulli("y", logit_p=eta, observed=rng.random(rows) < special.expit(mean))
    return model


def mixed(seed=0, groups=30, each=6, terms=3):
    rng = np.random.default_rng(seed)
    group, x = np.repeat(range(groups), each), predictors(groups * each, terms, 0.5, rng)
    y = x[:, :2] @ [0.5, 0.15] + rng.normal(0, 0.7, groups)[group] + rng.normal(size=len(x))
    with pm.Model() as model:
        effects = pm.HalfNormal("tau") * pm.Normal("z", shape=groups)
        mean = pm.Normal("a", 0, 5) + pm.math.dot(x, pm.Normal("b", shape=terms)) + effects[group]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


def timed(call):
    start = time.process_time()
    return call(), time.process_time() - start


def cost():
    """Processor seconds on one core, compiling included, for a new model in a process that has run both."""

    def sample(model):
        return pm.sample(chains=4, model=model, random_seed=1, compute_convergence_checks=False, **QUIET)

    def include(model, terms=("b",)):
        return pz.inclusion(terms, model=model, random_seed=1, **QUIET)

    sample(regression("linear", 1, terms=4)), include(regression("linear", 1, terms=4))
    cases = {
        "linear, 10 terms": (lambda: regression("linear"), ["b"]),
        "logistic, 10 terms": (lambda: regression("logistic"), ["b"]),
        "30 random effects, 4 terms": (mixed, ["b", "tau"]),
    }
    for name, (build, terms) in cases.items():
        sampling = timed(lambda build=build: sample(build()))[1]
        result, seconds = timed(lambda build=build, terms=terms: include(build(), terms))
        yield (
            name,
            {
                "pm.sample s": sampling,
                "inclusion s": seconds,
                "ratio": seconds / sampling,
                "largest se": result.table["log_bf_se"].max(),
                "reliable": result.reliable,
            },
        )


def errors():
    for terms in 10, 15, 20:
        x, y = correlated_case(terms, seed=terms)
        model, truth = conjugate(x, y, 3.0), log_bayes_factors(conjugate_log_z(x, y, 3.0))
        result, seconds = timed(lambda model=model: pz.inclusion(["b"], model=model, random_seed=1, **QUIET))
        gaps = result.table["log_bf"] - truth
        yield (
            f"{terms} terms, by {result.method}",
            {
                "seconds": seconds,
                "models": len(result.models),
                "largest log BF": truth.max(),
                "largest error": gaps.abs().max(),
                "rms error / se": np.sqrt(np.mean((gaps / result.table["log_bf_se"]) ** 2)),
                "reliable": result.reliable,
            },
        )


def simulated(runs, seed=0, rows=30, terms=6):
    """Every model's probability, (runs, models), and whether it was the one that gave the data.

    The model is drawn from the prior, its parameters from theirs, and the data from a logistic regression.
    """
    rng = np.random.default_rng(seed)
    x = predictors(rows, terms, 0.5, rng)
    with pm.Model() as model:
        eta = pm.Normal("a") + pm.math.dot(x, pm.Normal("b", 0, 2, shape=terms))
        pm.Bernoulli("y", logit_p=eta, observed=pm.Data("outcome", np.zeros(rows, int)))
    probabilities, truths = np.zeros((runs, 2**terms)), np.zeros((runs, 2**terms), bool)
    for run in range(runs):
        mask = rng.random(terms) < 0.3
        eta = rng.normal() + x @ (mask * rng.normal(0, 2, terms))
        pm.set_data({"outcome": (rng.random(rows) < special.expit(eta)).astype(int)}, model=model)
        result = pz.inclusion(["b"], prior_probability=0.3, model=model, random_seed=rng, **QUIET)
        probabilities[run, numbers_of(result)] = result.models["probability"]
        truths[run, mask @ 2 ** np.arange(terms)] = True
    return probabilities, truths


def by_bin(probabilities, truths, edges=(0, 0.01, 0.05, 0.2, 0.5, 1)):
    """A run has one true model, so its count in a bin is a coin whose chance is the bin's total probability."""
    for low, high in zip(edges, edges[1:], strict=False):
        inside = (probabilities > low) & (probabilities <= high)
        chances = np.sum(probabilities * inside, axis=1)
        found, expected, sd = np.sum(truths & inside), chances.sum(), np.sqrt(np.sum(chances * (1 - chances)))
        yield (
            f"probability {low} to {high}",
            {"models": inside.sum(), "expected true": expected, "true": found, "sd": sd},
        )


def calibration(runs=60):
    probabilities, truths = simulated(runs)
    yield from by_bin(probabilities, truths)
    # The mass of the models ahead of the true one, with a uniform part of its own, is uniform.
    own = probabilities[truths]
    ranks = np.sum(probabilities * (probabilities > own[:, None]), axis=1) + own * np.random.default_rng(
        0
    ).random(runs)
    print(
        f"Kolmogorov-Smirnov p of the true model's rank, in {runs} runs: {stats.kstest(ranks, 'uniform').pvalue:.2f}"
    )


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for part in cost, errors, calibration:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            print(
                pd.DataFrame.from_dict(dict(part()), orient="index").to_string(float_format="{:.3g}".format),
                "\n",
            )
