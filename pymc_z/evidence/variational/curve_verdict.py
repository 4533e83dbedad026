"""A point of the rate–distortion curve from weighted particles, and the checks on a whole curve."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics.coverage import of_coverage
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.diagnostics.validity import of_density
from pymc_z.diagnostics.weights import of_precision, of_weights
from pymc_z.evidence.ais import annealed
from pymc_z.evidence.job import Job
from pymc_z.evidence.variational.tails import ROUNDING, tail_of
from pymc_z.graph.curve_densities import Tempered
from pymc_z.montecarlo.curve.run import CurveRun, Readings
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.missed_mass import missed_share
from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.weights import effective_size, log_mean, normalised, standard_error
from pymc_z.results.evidence import with_error
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_DISAGREEMENT = 4.5
_REMEDY = (
    "Raise max_evaluations, keep betas= to a range without it, or make the model easier, by tightening vague "
    "priors, summing out discrete variables or ordering the components of a mixture."
)


class Point(NamedTuple):
    rate: float
    rate_se: float
    distortion: float
    distortion_se: float
    log_z: float
    log_z_se: float
    ess: float


class Search(NamedTuple):
    integrand: Integrand
    found: ModeSearch


class Judgement(NamedTuple):
    """With two errors that the weights do not show: of unseen mass, and of an observed energy's own Z."""

    problems: list[str]
    missed: float
    nodes_se: float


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


def judge(
    job: Job,
    family: Tempered,
    run: CurveRun,
    readings: Readings,
    points: dict[float, Point],
    searches: dict[float, Search],
) -> Judgement:
    """``searches`` are at the first β, at the last, and at 1 if it lies between."""
    progress.stage("Checking the curve")
    marks, rng, missed, nodes_se = run.marks, job.rng, 0.0, 0.0
    problems = _of_readings(marks, readings, job.effort.target_se)
    integrand, found = searches[marks[0]]
    problems += _at_beta(marks[0], of_density(integrand, found.x, rng))
    # A mode that the run passed by is narrow and tall, so its share is greatest at the end.
    for sampler, row in ((run.opening, 0), (run, -1)):
        share = missed_share(sampler, searches[marks[row]].found, readings.log_weights[row], rng)
        se, missed = points[marks[row]].log_z_se, max(missed, share)
        problems += _at_beta(marks[row], of_coverage(share, se, "the particles", _REMEDY))
    for beta, search in searches.items():
        if job.normalised:
            error, texts = job.normalised.judged(family.space(beta).to_natural(search.found.x))
            nodes_se, problems = max(nodes_se, error), problems + _at_beta(beta, texts)
        if beta in (1, marks[-1]) and not problems:
            problems += _at_beta(beta, _of_agreement(job, family, beta, points[beta], search))
    return Judgement(problems, missed, nodes_se)


def _at_beta(beta: float, problems: list[str]) -> list[str]:
    return [f"At β = {beta:.3g}: {text}" for text in problems]


def _of_readings(betas: Floats, readings: Readings, target_se: float) -> list[str]:
    """Each check reports the first β at which it fails, as the later ones inherit that β's particles."""
    weights: list[str] = []
    heavy = []
    for beta, log_weights, log_likelihoods in zip(betas, *readings, strict=True):
        found = of_weights(log_weights, pareto_k(log_weights), _REMEDY)
        found = found or of_precision(standard_error(log_weights), target_se, _REMEDY)
        weights = weights or _at_beta(beta, found)
        tail = tail_of(_pulls(log_weights, log_likelihoods)[1] * log_weights.size)
        # Above 0, the density itself gives the log-likelihood an exponential tail, which few draws may reach.
        if not found and (tail.lone if beta else tail.heavy):
            heavy.append(beta)
    if not heavy:
        return weights
    text = (
        "The distortion rests on a few particles of very low likelihood, so its error is unknown; under a "
        "vague prior it can be infinite at β = 0. Begin betas= higher."
    )
    return weights + _at_beta(heavy[-1], [text])


def _of_agreement(job: Job, family: Tempered, beta: float, point: Point, search: Search) -> list[str]:
    """With the usual estimate, which anneals from the modes found and passes through no lower β."""
    usual = annealed(search.integrand, job.remaining_effort(), job.rng, found=search.found)
    if usual.problems or usual.x is None or usual.log_weights is None:
        return [" ".join(["The separate estimate that checks the curve is not reliable.", *usual.problems])]
    other = point_at(beta, usual.log_weights[: len(usual.x)], family.log_likelihoods(usual.x, beta))
    other = other._replace(log_z=usual.log_z, log_z_se=usual.se)
    for name, label in (("log_z", "log Z"), ("distortion", "the distortion")):
        ours, theirs = ((getattr(p, name), getattr(p, f"{name}_se")) for p in (point, other))
        gap, error = abs(ours[0] - theirs[0]), math.hypot(ours[1], theirs[1])
        if gap > _DISAGREEMENT * error + ROUNDING * (1 + abs(ours[0])):
            return [
                f"The curve and a separate estimate disagree by {with_error(gap, error)} in {label}, so one "
                f"missed a mode, or the curve crossed a phase transition too fast. {_REMEDY}"
            ]
    return []
