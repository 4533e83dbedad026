"""The checks behind ``reliable``. Each returns its problems, as a cause followed by a remedy."""

import math

import numpy as np

from pymc_z.errors import quoted
from pymc_z.evidence.estimate import Imprecision
from pymc_z.evidence.integrand import Integrand
from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.survey import Survey
from pymc_z.numerics.weights import effective_size, log_mean, normalised, standard_error

_FEWEST_EFFECTIVE = 100
_WORST_PARETO_K = 0.7
_HARMLESS_WEIGHT = 0.005  # a tail whose largest weight is a smaller share than this is fitted to noise
_HARMLESS_SHARE = 0.003
_TOLERATED_MISS = 1.5
_DISAGREEMENT = 5.0
_MOST_DECADES = 8


def tail_is_heavy(log_weights: Floats, pareto_k: float, limit: float = _WORST_PARETO_K) -> bool:
    return bool(pareto_k > limit and normalised(log_weights).max() > _HARMLESS_WEIGHT)


def share_past_the_tail(log_weights: Floats, pareto_k: float) -> float:
    """Past the largest weight, a Pareto tail holds k / (1 - k) times that weight more than a run has seen.

    Below k = ½ that is small beside the standard error. Above, it shrinks more slowly as the run grows.
    """
    if not pareto_k > 0.5:
        return 0.0
    k = min(pareto_k, 0.8)  # a larger fit is mostly noise, or else is a problem of its own
    return float(normalised(log_weights).max()) * k / (1 - k)


def of_weights(log_weights: Floats, pareto_k: float, remedy: str) -> list[str]:
    if (ess := effective_size(log_weights)) < _FEWEST_EFFECTIVE:
        return [
            f"The weights rest on few particles (ESS {ess:.0f} of {log_weights.size}), so the error is "
            f"unknown and log Z is probably too low. {remedy}"
        ]
    if tail_is_heavy(log_weights, pareto_k):
        return [
            f"The weights have a heavy tail (Pareto k = {pareto_k:.2f}), so the error is understated. "
            f"{remedy}"
        ]
    return []


def of_precision(se: float, target_se: float, remedy: str) -> list[str]:
    if se <= _TOLERATED_MISS * target_se:
        return []
    return [Imprecision(f"The standard error, {se:.2g}, is well above target_se={target_se:g}. {remedy}")]


def of_replicates(log_weights: Floats, earlier: list[Floats], remedy: str) -> list[str]:
    """Each earlier run has mean Z too. A poor one comes out low, which is excused in all but the last."""
    log_z, se = log_mean(log_weights), standard_error(log_weights)
    for other in earlier:
        gap = log_mean(other) - log_z
        error = math.hypot(se, max(standard_error(other), se * math.sqrt(log_weights.size / other.size)))
        if (abs(gap) if other is earlier[-1] else gap) > _DISAGREEMENT * error + 0.01:
            return [
                f"Independent runs disagree by {abs(gap):.2g} in log Z, far beyond their errors, so one of "
                f"them missed part of the density. {remedy}"
            ]
    return []


def of_coverage(share: float, se: float, what: str, remedy: str) -> list[str]:
    if share <= np.clip(2 * se, 0.015, 0.04):
        return []
    return [
        f"A separate search found about {share:.0%} of the density's mass where {what} never went, such as "
        f"in another mode or a funnel's neck, so log Z is too low. {remedy}"
    ]


def of_search(integrand: Integrand, found: Survey) -> list[str]:
    if not found.unfinished:
        return []
    names = quoted(dict.fromkeys(integrand.names[j] for j in found.unfinished))
    return [
        f"The search did not finish: it was still finding new peaks along {names}, so a higher one may have "
        "been missed, and log Z may be too low. Narrow that prior; or cut its range into parts, estimate "
        "each, and add their Zs; or, if the variable is discrete, sum it out."
    ]


def near_cut_off(integrand: Integrand, x: Floats) -> Flags:
    """The elements of ``x`` so far out that, a little further, floating point makes the density zero."""
    far = (np.abs(x) > np.where(integrand.transformed, 30, 1e100)) & np.isfinite(x)
    rows = far.any(axis=1)
    far[rows] &= integrand.target.density.log_density(np.where(far, 1.3 * x, x)[rows])[:, None] == -np.inf
    return far


def of_density(integrand: Integrand, x: Floats, rng: np.random.Generator) -> list[str]:
    """Probe around ``x``, draws from the density, for NaNs and for mass that floating point cuts off."""
    density, problems = integrand.target.density, []
    pairs = rng.integers(len(x), size=(3, 2048))
    nearby = x[pairs[0]] + (x[pairs[1]] - x[pairs[2]]) * rng.uniform(0, 0.5, (pairs.shape[1], 1))
    moderate = np.all(np.abs(nearby[:, integrand.transformed]) < 30, axis=1)
    undefined = int(np.sum(~(density(nearby[moderate])[0] < np.inf)))
    if undefined > _HARMLESS_SHARE * len(nearby):
        problems.append(
            f"The density is NaN or infinite at {undefined} of {len(nearby)} points near its mass. They "
            "were counted as zero density. If that is meant, make it explicit with pm.math.switch and -inf, "
            "or with a bounded distribution; if not, look for a log or a root of a negative number."
        )
    cut_off = near_cut_off(integrand, x)
    if cut_off.any(axis=1).mean() > _HARMLESS_SHARE:
        names = dict.fromkeys(integrand.names[j] for j in np.flatnonzero(cut_off.any(axis=0)))
        problems.append(
            f"The mass of {quoted(names)} reaches the limits of floating point, where it is cut off; Z may "
            "even be infinite. Give it a prior or an energy with lighter tails, or model its logarithm."
        )
    return problems + (_of_runaways(integrand, x) or _of_scale_free_mass(integrand, x))


def _of_scale_free_mass(integrand: Integrand, x: Floats) -> list[str]:
    """Where Z diverges as a logarithm, each power of ten holds the same mass, as far as the particles got."""
    offsets = np.abs(x - np.median(x, axis=0))[:, integrand.improper]
    decades = [np.unique(column, return_counts=True)[1] for column in np.floor(np.log10(offsets.T + 1e-300))]
    spanned = [np.sum(counts > 0.02 * len(x)) for counts in decades]
    if max(spanned, default=0) < _MOST_DECADES:
        return []
    name = integrand.names[np.flatnonzero(integrand.improper)[np.argmax(spanned)]]
    return [
        f"The mass of {name!r} is spread over {max(spanned)} powers of ten, so Z may be infinite. Add a term "
        "that confines it or, if that spread is meant, write it as a scale times a standardised variable."
    ]


def _of_runaways(integrand: Integrand, x: Floats) -> list[str]:
    """A ridge of infinite length need not follow any ray that was tried, but particles spread along it."""
    loose = np.flatnonzero(integrand.improper)
    if loose.size < 2:
        return []
    centred = x[:, loose] - np.median(x[:, loose], axis=0)
    spreads = np.linalg.svd(centred / (np.abs(centred).max(axis=0) + 1e-300), compute_uv=False)
    if len(x) < 4 * loose.size or spreads[-1] > 1e-5 * spreads[0]:
        return []
    names = dict.fromkeys(integrand.names[j] for j in loose)
    return [
        f"The mass of {quoted(names)} lies along a ridge with no end in sight, so Z may be infinite. "
        "Look for a combination of them that the energy leaves free, and confine it."
    ]
