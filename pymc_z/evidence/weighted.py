"""Annealed and plain importance sampling: a final run with fixed settings, and the verdict on it."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_z import progress
from pymc_z.errors import SamplingError
from pymc_z.evidence import verdict
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.integrand import Integrand
from pymc_z.numerics import pilot
from pymc_z.numerics.annealing import Annealer, Passage
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.mixture import Reference
from pymc_z.numerics.schedule import profile_of, respaced
from pymc_z.numerics.survey import Survey
from pymc_z.numerics.weights import log_mean, log_sum, resample, spread_sample, standard_error
from pymc_z.numerics.witnesses import Weigher, unseen_share
from pymc_z.results import traces
from pymc_z.results.diagnostics import pareto_k

_NUMBERS_IN_A_BATCH = 2**21
_MOST_PARTICLES = 2**24
_KEPT_PARTICLES = 8192
_FEWEST_DIRECT_DRAWS = 8192
_BOUND_GROUP = 16

_MORE_ANNEALING = (
    "Raise max_evaluations, pass a trace as idata=, or make the model easier, by non-centring a hierarchy, "
    "summing out discrete variables or ordering the components of a mixture."
)
_OWN_REFERENCE = "Give a reference that is wider than the density everywhere, or leave reference= out."


@dataclass(frozen=True)
class Effort:
    target_se: float
    max_evaluations: int


def _run_to_target(
    weigher: Weigher, dim: int, fewest: int, expected: Floats | None, effort: Effort, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """The first particles, and all log weights. ``expected`` are weights like them, which size the run."""
    most = int(np.clip(effort.max_evaluations // weigher.evaluations, 64, _MOST_PARTICLES))
    batch = max(_NUMBERS_IN_A_BATCH // (dim + weigher.evaluations), 256)

    def needed(log_weights: Floats | None) -> int:
        if log_weights is None:
            return min(fewest, most)
        ratio = min(standard_error(log_weights) / effort.target_se, 1e4)
        return int(min(max(1.2 * log_weights.size * ratio**2, fewest), most))

    kept, parts, done = [], [], 0
    wanted = min(needed(expected), 4 * fewest)
    while True:
        progress.stage(f"Running {wanted:,} particles", wanted - done)
        while done < wanted:
            x, part = weigher.forward(min(batch, wanted - done), rng)
            kept.append(x[: max(_KEPT_PARTICLES - done, 0)].copy())
            parts.append(part)
            done += part.size
            progress.advance(part.size)
        log_weights = np.concatenate(parts)
        if standard_error(log_weights) <= effort.target_se or done >= most:
            break
        wanted = min(needed(log_weights), 8 * done)
    x = np.concatenate(kept)
    if not np.isfinite(log_weights).any():
        raise SamplingError(f"None of {done:,} draws from the reference has any density. {_OWN_REFERENCE}")
    return x, log_weights


def _judged(
    method: str,
    integrand: Integrand,
    found: Survey,
    run: tuple[Floats, Floats],
    unseen: float,
    earlier: list[Floats],
    effort: Effort,
    remedy: str,
    rng: np.random.Generator,
) -> Estimate:
    progress.stage("Checking the result")
    x, log_weights = run
    log_z, se, k = log_mean(log_weights), standard_error(log_weights), pareto_k(log_weights)
    problems = verdict.of_weights(log_weights, k, remedy) or verdict.of_precision(
        se, effort.target_se, remedy
    )
    problems += verdict.of_replicates(log_weights, earlier, remedy)
    problems += verdict.of_coverage(unseen, se, "the particles", remedy)
    alive = np.isfinite(log_weights[: len(x)]).any()
    draws = x[resample(log_weights[: len(x)], 2048, rng)] if alive else found.x
    problems += verdict.of_density(integrand, draws, rng)
    ess = log_weights.size / (1 + se**2 * (log_weights.size - 1))
    se = math.hypot(se, unseen)  # the weights' own spread cannot tell of mass that no particle reached
    return Estimate(
        method, log_z, se, problems, ess=ess, pareto_k=k, x=x if alive else None, log_weights=log_weights
    )


def annealed(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    draws: Floats | None = None,
    reference: Reference | None = None,
    found: Survey | None = None,
) -> Estimate:
    found = found or explore(integrand, rng, draws).joined_by(draws)
    plan = pilot.plan(integrand.target, found, reference, effort.max_evaluations, rng)
    annealer, earlier, left = plan.annealer, plan.rounds, effort.max_evaluations - plan.evaluations
    expected: Floats | None = earlier[-1]
    while True:
        run = _run_to_target(
            annealer,
            integrand.target.dim,
            pilot.FEWEST_PARTICLES,
            expected,
            Effort(effort.target_se, left),
            rng,
        )
        left -= run[1].size * annealer.evaluations
        witnesses = found, pilot.wandered(annealer, found, *run, rng)
        unseen = max(unseen_share(annealer, witness, run[1], rng) for witness in witnesses)
        passage = Passage.join(list(annealer.run(annealer.reference.draw(256, rng), rng)))
        profile = profile_of(annealer.betas, passage)
        # Mass or a heavy tail that the pilot was too small to show calls for a better path, and a fresh run.
        steps = 3 * annealer.steps.size
        if expected is None or pilot.affordable_steps(annealer, left) < steps:
            break
        if unseen < effort.target_se / 2 and not verdict.tail_is_heavy(run[1], pareto_k(run[1]), 0.5):
            break
        if not (reference or found.crowded):
            annealer = pilot.refitted(annealer, found.joined_by(witnesses[1].x), *run, rng)
        annealer, earlier, expected = respaced(annealer, profile, steps), [*earlier, run[1]], None
    remedy = _OWN_REFERENCE if reference else _MORE_ANNEALING
    estimate = _judged("ais", integrand, found, run, unseen, earlier, effort, remedy, rng)
    estimate.bounds = _bounds(annealer, run[1], found.x if draws is None else draws, rng)
    along = {
        "beta": annealer.betas[1:],
        "barrier": profile.barriers,
        "acceptance_rate": profile.acceptance,
        "ess_share": profile.ess_share,
        "step_size": annealer.steps**2,
        "n_steps": annealer.leapfrogs,
    }
    steps_taken = np.arange(1, annealer.betas.size)
    estimate.groups["annealing"] = traces.dataset(along, None, ["step"]).assign_coords(step=steps_taken)
    return estimate


def _bounds(
    annealer: Annealer, forward: Floats, draws: Floats, rng: np.random.Generator
) -> tuple[float, float]:
    """By Jensen, E log mean(w) ≤ log Z forwards, and E -log mean(1/w) ≥ log Z backwards from exact draws.

    Both hold among the particles that start inside the support, whose share is then added back.
    """
    alive = np.isfinite(forward)
    backward = annealer.backward(rng.permutation(spread_sample(draws, 512)), rng)
    share_error = math.sqrt((1 - alive.mean()) / alive.sum())

    def lower(log_weights: Floats) -> float:
        groups = log_weights.size // _BOUND_GROUP
        means = log_sum(log_weights[: groups * _BOUND_GROUP].reshape(-1, _BOUND_GROUP)) - math.log(
            _BOUND_GROUP
        )
        if groups < 4 or not np.isfinite(means).all():
            return -math.inf
        return float(means.mean() - 3 * math.hypot(means.std(ddof=1) / math.sqrt(groups), share_error))

    log_share = math.log(alive.mean())
    return log_share + lower(forward[alive]), log_share - lower(-backward[backward > -np.inf])


def direct(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    draws: Floats | None = None,
    reference: Reference | None = None,
    found: Survey | None = None,
) -> Estimate:
    found = found or explore(integrand, rng, draws).joined_by(draws)
    remedy = (
        f"{_OWN_REFERENCE} Or use pz.ais." if reference else "Use pz.ais, which copes with a poor reference."
    )
    earlier, left = [], effort.max_evaluations
    if reference is None:
        plan = pilot.plan(integrand.target, found, None, effort.max_evaluations // 4, rng)
        reference, left = plan.annealer.reference, left - plan.evaluations
        earlier = plan.rounds
    weigher = Importance(integrand.target.density, reference)
    earlier = [*earlier, weigher.forward(pilot.FEWEST_PARTICLES, rng)[1]]
    # Past this many draws, annealing is both quicker and safer.
    limited = Effort(effort.target_se, min(left, max(int(400 / effort.target_se**2), 2**20)))
    run = _run_to_target(weigher, integrand.target.dim, _FEWEST_DIRECT_DRAWS, earlier[-1], limited, rng)
    unseen = unseen_share(weigher, found, run[1], rng)
    return _judged("importance", integrand, found, run, unseen, earlier, effort, remedy, rng)
