"""log Z by quadrature, checked against a second set of nodes and against importance sampling."""

import math

import numpy as np

from pymc_z import progress
from pymc_z.errors import InputError, quoted
from pymc_z.evidence import verdict
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.integrand import Integrand
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.mixture_fit import fit_single
from pymc_z.numerics.pilot import covering_reference
from pymc_z.numerics.quadrature import integrate
from pymc_z.numerics.survey import Survey
from pymc_z.numerics.weights import log_mean, normalised, resample, standard_error
from pymc_z.numerics.witnesses import BY_CHANCE, RESOLUTION, unseen_after_walk

_MOST_DIMENSIONS = 2
_MOST_PEAKS = {1: 64, 2: 12}
_WORST_ERROR = 0.002
_SMALLEST_ERROR = 1e-10
_REMEDY = "The density may have jumps, poles, ridges or very many peaks. Use pz.ais."


def within_reach(dim: int, discrete: bool) -> bool:
    return dim <= _MOST_DIMENSIONS and not discrete


def require_reach(names: list[str], discrete: list[str]) -> None:
    if not within_reach(len(names), bool(discrete)):
        cause = f"{quoted(discrete)} is discrete" if discrete else f"this model has {len(names)}"
        raise InputError(
            "exact integrates over one or two continuous dimensions, or sums over variables that all have "
            f"finitely many values, and {cause}. Use pz.ais."
        )


def by_quadrature(integrand: Integrand, rng: np.random.Generator, found: Survey | None = None) -> Estimate:
    target, found = integrand.target, found or explore(integrand, rng)
    progress.stage("Integrating")
    weights = np.full(len(found.x), 1 / len(found.x))
    reference, metric = covering_reference(target, found, found.x, weights, found.log_z, rng)
    weigher = Importance(target.density, reference)
    x, log_weights = weigher.forward(16384, rng)
    sampled = log_mean(log_weights)
    heaviest = np.argsort(-found.modes.log_masses)[: _MOST_PEAKS[target.dim]]
    peaks = [found.modes.peaks[k] for k in heaviest] or metric.components
    frame = fit_single(found.x, weights)
    (first, error), (second, other) = (
        integrate(target.density, frame, peaks, sampled, s) for s in (0.0, 0.37)
    )
    log_z = first if error <= other else second
    se = max(min(error, other), abs(first - second), _SMALLEST_ERROR, 1e-14 * abs(log_z))

    problems = []
    if not se < _WORST_ERROR:
        problems.append(f"The quadrature did not converge: its error is {se:.2g}. {_REMEDY}")
    elif not abs(log_z - sampled) < 5 * standard_error(log_weights) + 0.002:
        problems.append(
            f"Quadrature and importance sampling disagree by {abs(log_z - sampled):.2g}. {_REMEDY}"
        )
    elif found.crowded:
        problems.append(f"The density has more modes than could be listed. {_REMEDY}")
    else:  # nodes and draws can agree because both miss the same part, such as the thin end of a ridge
        unseen = unseen_after_walk(weigher, target, found, x, log_weights, rng)
        problems += verdict.of_coverage(unseen, standard_error(log_weights), "the nodes", _REMEDY)
        problems += verdict.of_search(integrand, found)
        se += unseen if unseen > BY_CHANCE * RESOLUTION else 0.0
    problems += verdict.of_density(integrand, x[resample(log_weights, 2048, rng)], rng)
    # What lies just inside the reach of floating point is a measure of what lies beyond it.
    se += float(normalised(log_weights) @ verdict.near_cut_off(integrand, x).any(axis=1))
    return Estimate("exact", log_z, se if se >= 0 else math.inf, problems, x=x, log_weights=log_weights)
