"""Checks on Markov chains."""

from collections.abc import Sequence

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.statistics import effective_draws, r_hat
from pymc_z.runtime.arrays import Floats

_MOST_CHECKED = 24
_PLAINLY_MIXED = 0.012  # a series of only 100 effective draws seems this even once in a million


def of_r_hat(value: float, what: str, remedy: str) -> list[Problem]:
    if not value > thresholds.R_HAT:
        return []
    cause = f"The chains have not mixed: R-hat is {value:.2f} for {what}."
    return [Problem("not_mixed", cause, remedy, value, thresholds.R_HAT)]


def of_divergences(count: int, draws: int, remedy: str) -> list[Problem]:
    if count <= thresholds.DIVERGENCES * draws:
        return []
    cause = f"The sampler diverged in {count:,} of {draws:,} draws, so it may have missed part of the mass."
    return [Problem("divergences", cause, remedy, count / draws, thresholds.DIVERGENCES)]


def _unevenness(x: Floats) -> Floats:
    """The share of each coordinate's variance that lies between 16 or more stretches: about 16 / ESS."""
    cuts = np.array_split(x, min(max(16 // len(x), 4), x.shape[1]), axis=1)
    return np.concatenate([cut.mean(axis=1) for cut in cuts]).var(axis=0) / (x.var(axis=(0, 1)) + 1e-300)


def of_chains(x: Floats, labels: Sequence[str], remedy: str) -> list[Problem]:
    """By the least mixed coordinates of ``x``, (chain, draw, dim)."""
    if x.shape[1] < thresholds.SHORTEST_CHAIN:
        cause = f"The chains are too short to be checked: each has {x.shape[1]} draws."
        return [Problem("few_draws", cause, remedy, x.shape[1], thresholds.SHORTEST_CHAIN)]
    low, lower, middle, upper, high = np.quantile(x, [0.01, 0.1, 0.5, 0.9, 0.99], axis=(0, 1))
    x, tamed = np.clip(x, low, high), np.clip(x, lower, upper) - middle
    # ArviZ is slow, so it sees only the coordinates whose stretches of chain differ in place or in spread.
    scores: Floats = np.nan_to_num(np.max([_unevenness(part) for part in (x, tamed, np.abs(tamed))], axis=0))
    suspects = {0, *(j for j in np.argsort(-scores)[:_MOST_CHECKED] if scores[j] > _PLAINLY_MIXED)}
    worst, name = max((np.nan_to_num(r_hat(x[..., j]), nan=1.0), labels[j]) for j in suspects)
    fewest, scarce = min((effective_draws(x[..., j]), labels[j]) for j in suspects)
    if (problems := of_r_hat(worst, name, remedy)) or fewest >= thresholds.FEWEST_EFFECTIVE:
        return problems
    cause = f"The trace holds only {fewest:.0f} effective draws of {scarce}."
    return [Problem("few_draws", cause, remedy, fewest, thresholds.FEWEST_EFFECTIVE)]
