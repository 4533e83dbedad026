"""Checks that a density is defined, integrable, and computed as written."""

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import quoted
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.spot_checks import first_mismatch

IF_UNDEFINED = (
    "If that is meant, make it explicit with pm.math.switch and an infinity, or with a bounded distribution; "
    "if not, look for a log or a root of a negative number, or a division by zero."
)


def of_compiled_code() -> list[Problem]:
    """Of the code that has run since the last such check."""
    if not (found := first_mismatch()):
        return []
    cause = f"The compiled model differs from PyTensor's own Python code at a point that was used: {found}."
    remedy = (
        "Look for an index out of range, an integer beyond 2^53, or a floor or a comparison of a number that "
        "is within rounding of a step, and write that part another way."
    )
    return [Problem("compiled_mismatch", cause, remedy)]


def of_states(met_nan: bool) -> list[Problem]:
    cause = "The energy is NaN or -inf at some states. They were counted as impossible."
    return [Problem("undefined_density", cause, IF_UNDEFINED)] if met_nan else []


def near_cut_off(integrand: Integrand, x: Floats) -> Flags:
    """The elements of ``x`` so far out that, a little further, floating point makes the density zero."""
    far = (np.abs(x) > np.where(integrand.transformed, 30, 1e100)) & np.isfinite(x)
    rows = far.any(axis=1)
    far[rows] &= integrand.target.density.log_density(np.where(far, 1.3 * x, x)[rows])[:, None] == -np.inf
    return far


def of_failures(undefined: int, points: int) -> list[Problem]:
    if not undefined > (limit := thresholds.HARMLESS_SHARE) * points:
        return []
    cause = (
        f"The density is NaN or infinite at {undefined} of {points} points near its mass. They were counted "
        "as zero density."
    )
    return [Problem("undefined_density", cause, IF_UNDEFINED, undefined / points, limit)]


def of_density(
    integrand: Integrand, x: Floats, rng: np.random.Generator, probes: int = 2048
) -> list[Problem]:
    """Probe around ``x``, draws from the density, for NaNs and for mass that floating point cuts off."""
    density, limit = integrand.target.density, thresholds.HARMLESS_SHARE
    pairs = rng.integers(len(x), size=(3, probes))
    nearby = x[pairs[0]] + (x[pairs[1]] - x[pairs[2]]) * rng.uniform(0, 0.5, (pairs.shape[1], 1))
    moderate = np.all(np.abs(nearby[:, integrand.transformed]) < 30, axis=1)
    undefined = int(np.sum(~(density(nearby[moderate])[0] < np.inf)))
    problems = of_failures(undefined, len(nearby))
    cut_off = near_cut_off(integrand, x)
    if (share := cut_off.any(axis=1).mean()) > limit:
        names = quoted(dict.fromkeys(integrand.names[j] for j in np.flatnonzero(cut_off.any(axis=0))))
        cause = (
            f"The mass of {names} reaches the limits of floating point, where it is cut off; Z may even be "
            "infinite."
        )
        remedy = "Give it a prior or an energy with lighter tails, or model its logarithm."
        problems.append(Problem("floating_point_limit", cause, remedy, share, limit))
    return problems + (_of_endless_ridges(integrand, x) or _of_scale_free_mass(integrand, x))


def _of_scale_free_mass(integrand: Integrand, x: Floats) -> list[Problem]:
    """Where Z diverges as a logarithm, each power of ten holds the same mass, as far as the particles got."""
    offsets = np.abs(x - np.median(x, axis=0))[:, integrand.improper]
    decades = [np.unique(column, return_counts=True)[1] for column in np.floor(np.log10(offsets.T + 1e-300))]
    spanned = [np.sum(counts > 0.02 * len(x)) for counts in decades]
    if max(spanned, default=0) < thresholds.MOST_DECADES:
        return []
    name = integrand.names[np.flatnonzero(integrand.improper)[np.argmax(spanned)]]
    cause = f"The mass of {name!r} is spread over {max(spanned)} powers of ten, so Z may be infinite."
    remedy = (
        "Add a term that confines it or, if that spread is meant, write it as a scale times a standardised "
        "variable."
    )
    return [Problem("infinite_z", cause, remedy, int(max(spanned)), thresholds.MOST_DECADES)]


def _of_endless_ridges(integrand: Integrand, x: Floats) -> list[Problem]:
    """A ridge of infinite length need not follow any line that was tried, but particles spread along it."""
    loose = np.flatnonzero(integrand.improper)
    if loose.size < 2:
        return []
    centred = x[:, loose] - np.median(x[:, loose], axis=0)
    spreads = np.linalg.svd(centred / (np.abs(centred).max(axis=0) + 1e-300), compute_uv=False)
    if len(x) < 4 * loose.size or spreads[-1] > thresholds.THINNEST_RIDGE * spreads[0]:
        return []
    names = quoted(dict.fromkeys(integrand.names[j] for j in loose))
    cause = f"The mass of {names} lies along a ridge with no end in sight, so Z may be infinite."
    remedy = "Look for a combination of them that the energy leaves free, and confine it."
    return [Problem("infinite_z", cause, remedy, spreads[-1] / (spreads[0] or 1), thresholds.THINNEST_RIDGE)]
