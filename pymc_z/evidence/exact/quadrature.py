"""log Z by quadrature, checked against a second set of nodes and against importance sampling."""

import math

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.coverage import of_coverage, of_search
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.validity import near_cut_off, of_density
from pymc_z.errors import InputError, quoted
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.montecarlo.importance import Importance
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.missed_mass import BY_CHANCE, RESOLUTION, missed_after_walk
from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.pilot import covering_reference
from pymc_z.montecarlo.quadrature.adaptive import integrate
from pymc_z.montecarlo.references.mixture_fit import fit_single
from pymc_z.montecarlo.weights import log_mean, normalised, record_weights, resample, standard_error
from pymc_z.runtime import limits, progress

_MOST_DIMENSIONS = 2
_MOST_PEAKS = {1: 64, 2: 12}
_DRAWS = 16_384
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


def by_quadrature(
    integrand: Integrand, rng: np.random.Generator, found: ModeSearch | None = None
) -> Estimate:
    target, found = integrand.target, found or explore(integrand, rng)
    progress.stage("Integrating")
    reference, metric = covering_reference(target, found, rng)
    sampler = Importance(target.density, reference)
    x, log_weights = sampler.forward(int(np.clip(limits.left(sampler.cost) / 2, 16, _DRAWS)), rng)
    record_weights("importance sampling", log_weights, "importance")
    sampled = log_mean(log_weights)
    heaviest = np.argsort(-found.modes.log_masses)[: _MOST_PEAKS[target.dim]]
    peaks = [found.modes.peaks[k] for k in heaviest] or metric.components
    frame = fit_single(found.x, np.full(len(found.x), 1 / len(found.x)))
    first, error = integrate(target.density, frame, peaks, sampled, stagger=0.0)
    second, other = integrate(target.density, frame, peaks, sampled, stagger=0.37)
    log_z = first if error <= other else second
    se = max(min(error, other), abs(first - second), _SMALLEST_ERROR, 1e-14 * abs(log_z))

    gap, limit, missed = abs(log_z - sampled), thresholds.QUADRATURE_ERROR, 0.0
    cause = f"Quadrature and importance sampling disagree by {gap:.2g}."
    problems = of_gap(gap, standard_error(log_weights), cause, _REMEDY, limit)
    if not se < limit or math.isnan(gap):
        cause = f"The quadrature did not converge: its error is {se:.2g}."
        problems = [Problem("unconverged_quadrature", cause, _REMEDY, se, limit)]
    elif found.crowded and not problems:
        problems = [Problem("unfinished_search", "The density has more modes than could be listed.", _REMEDY)]
    elif not problems:  # nodes and draws can both miss the same part, such as the thin end of a ridge
        missed = missed_after_walk(sampler, target, found, x, log_weights, rng)
        problems += of_coverage(missed, standard_error(log_weights), "the nodes", _REMEDY)
        problems += of_search(integrand, found)
    problems += of_density(integrand, x[resample(log_weights, 2048, rng)], rng)
    # What lies just inside the reach of floating point is a measure of what lies beyond it.
    beyond = float(normalised(log_weights) @ near_cut_off(integrand, x).any(axis=1))
    missed = beyond + (missed if missed > BY_CHANCE * RESOLUTION else 0.0)
    parts = SeParts(numerical=se if se >= 0 else math.inf, missed_mass=missed)
    return Estimate("exact", log_z, parts, problems, x=x, log_weights=log_weights)
