"""A point of the rate–distortion curve from weighted particles, and the checks that only a curve needs."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.validity import of_density
from pymc_z.evidence.ais import annealed
from pymc_z.evidence.job import Job
from pymc_z.evidence.variational.curve_annealing import CurveAnnealing, Search, at_beta
from pymc_z.evidence.variational.tails import tail_of
from pymc_z.graph.curve_densities import Tempered
from pymc_z.montecarlo.weights import effective_size, log_mean, normalised, standard_error
from pymc_z.results.evidence import with_error
from pymc_z.runtime.arrays import Floats

_REMEDY = CurveAnnealing.remedy


class Point(NamedTuple):
    rate: float
    rate_se: float
    distortion: float
    distortion_se: float
    log_z: float
    log_z_se: float
    ess: float


@np.errstate(over="ignore", invalid="ignore")
def _pulls(log_weights: Floats, log_likelihoods: Floats) -> tuple[float, Floats]:
    """The distortion, and each particle's part in its error."""
    weights = normalised(log_weights)
    losses = np.where(weights > 0, -log_likelihoods, 0.0)
    distortion = float(np.sum(weights * losses))
    return distortion, weights * (losses - distortion) if distortion < np.inf else np.zeros(weights.size)


def point_at(beta: float, log_weights: Floats, log_likelihoods: Floats) -> Point:
    """The errors are by the delta method, which holds as the particles are independent."""
    distortion, pulls = _pulls(log_weights, log_likelihoods)
    error, ess = math.hypot(*pulls, tail_of(pulls * pulls.size).error), effective_size(log_weights)
    if beta == 0:
        return Point(0.0, 0.0, distortion, error, 0.0, 0.0, ess)
    log_z, shares = log_mean(log_weights), normalised(log_weights) - 1 / log_weights.size
    rate = -log_z - beta * distortion, math.hypot(*(shares + beta * pulls))
    return Point(*rate, distortion, error, log_z, standard_error(log_weights), ess)


def without_unknown_errors(point: Point) -> Point:
    """For a run that was not checked. The spread of a few effective particles is no measure of its error."""
    if point.ess >= thresholds.FEWEST_EFFECTIVE:
        return point
    return point._replace(rate_se=math.inf, distortion_se=math.inf, log_z_se=math.inf)


def judge(
    job: Job, family: Tempered, curve: CurveAnnealing, points: dict[float, Point], earlier: list[Problem]
) -> tuple[list[Problem], float]:
    """The ``earlier`` problems with the curve's own; and the error of an observed energy's own Z."""
    first, last, nodes_se = curve.marks[0], curve.marks[-1], 0.0
    integrand, found = curve.searches[first]
    problems = earlier + _of_distortions(curve) + at_beta(first, of_density(integrand, found.x, job.rng))
    for beta, search in curve.searches.items():
        if job.normalised:
            error, of_nodes = job.normalised.judged(family.space(beta).to_natural(search.found.x))
            nodes_se, problems = max(nodes_se, error), problems + at_beta(beta, of_nodes)
        if beta in (1, last) and not problems:
            problems += at_beta(beta, _of_agreement(job, family, beta, points[beta], search))
    return problems, nodes_se


def _of_distortions(curve: CurveAnnealing) -> list[Problem]:
    """At the highest β where the weights are sound and the distortion is not."""
    cause = (
        "The distortion rests on a few particles of very low likelihood, so its error is unknown; under a "
        "vague prior it can be infinite at β = 0."
    )
    for mark, beta in reversed(list(enumerate(curve.marks))):
        tail = tail_of(_pulls(*curve.readings[:, mark].T)[1] * len(curve.readings))
        # Above 0, the density itself gives the log-likelihood an exponential tail, which few draws may reach.
        if not curve.findings[mark].problems and (tail.lone if beta else tail.heavy):
            return at_beta(beta, [tail.problem(cause, "Begin betas= higher.")])
    return []


def _of_agreement(job: Job, family: Tempered, beta: float, point: Point, search: Search) -> list[Problem]:
    """With the usual estimate, which anneals from the modes found and passes through no lower β."""
    usual = annealed(search.integrand, job.remaining_effort(), job.rng, found=search.found)
    if usual.problems or usual.x is None or usual.log_weights is None:
        context = "The separate estimate that checks the curve is not reliable."
        problems = usual.problems or [Problem("low_ess", "Its first particles have no weight.", _REMEDY)]
        return [problem.within(context) for problem in problems]
    other = point_at(beta, usual.log_weights[: len(usual.x)], family.log_likelihoods(usual.x, beta))
    other = other._replace(log_z=usual.log_z, log_z_se=usual.se)
    for name, label in (("log_z", "log Z"), ("distortion", "the distortion")):
        ours, theirs = ((getattr(p, name), getattr(p, f"{name}_se")) for p in (point, other))
        gap, error = abs(ours[0] - theirs[0]), math.hypot(ours[1], theirs[1])
        cause = (
            f"The curve and a separate estimate disagree by {with_error(gap, error)} in {label}, so one "
            "missed a mode, or the curve crossed a phase transition too fast."
        )
        rounding = thresholds.LOG_DENSITY_ROUNDING * (1 + abs(ours[0]))
        if problems := of_gap(gap, error, cause, _REMEDY, rounding):
            return problems
    return []
