"""Annealed and plain importance sampling: a final run with fixed settings, and the verdict on it."""

import math
from dataclasses import replace

import numpy as np

from pymc_z import progress
from pymc_z.evidence import learned, verdict
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.integrand import Integrand
from pymc_z.evidence.runs import OWN_REFERENCE, Effort, bounds, run_to_target
from pymc_z.flows.options import Flow
from pymc_z.flows.training import Pupil
from pymc_z.numerics import pilot
from pymc_z.numerics.annealing import Annealer, Passage
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.mixture import Reference
from pymc_z.numerics.schedule import profile_of, respaced
from pymc_z.numerics.survey import PARTICLES, Survey
from pymc_z.numerics.weights import log_mean, resample, spread_sample, standard_error
from pymc_z.numerics.witnesses import BY_CHANCE, RESOLUTION, unseen_after_walk, unseen_share
from pymc_z.results import traces
from pymc_z.results.diagnostics import pareto_k

_FEWEST_DIRECT_DRAWS = 8192
_SPARE_OPERATIONS, _MOST_SPARE_PARTICLES = 3e9, 2**18

_MORE_ANNEALING = (
    "Raise max_evaluations, pass a trace as idata=, or make the model easier, by non-centring a hierarchy, "
    "summing out discrete variables or ordering the components of a mixture."
)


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
    problems += verdict.of_coverage(unseen, se, "the particles", remedy) + verdict.of_search(integrand, found)
    alive = np.isfinite(log_weights[: len(x)]).any()
    draws = x[resample(log_weights[: len(x)], 2048, rng)] if alive else found.x
    problems += verdict.of_density(integrand, draws, rng)
    ess = log_weights.size / (1 + se**2 * (log_weights.size - 1))
    unseen = math.hypot(unseen, verdict.share_past_the_tail(log_weights, k))
    if effort.generous:  # unasked, it claims no more precision than the search for missed mass can vouch for
        unseen = max(unseen, RESOLUTION)
    se = math.hypot(se, unseen)  # the weights' own spread cannot tell of mass that no particle reached
    return Estimate(
        method,
        log_z,
        se,
        problems,
        ess=ess,
        pareto_k=k,
        x=x if alive else None,
        log_weights=log_weights,
        shared_se=unseen,
    )


def _nearly_free(annealer: Annealer) -> int:
    """The particles that take about as long as a search and a pilot do, some tenths of a second.

    It counts operations, as a clock would make the result depend on more than the seed.
    """
    each = annealer.target.density.operations + pilot.move_operations(annealer.reference)
    return int(min(_SPARE_OPERATIONS / each / annealer.evaluations, _MOST_SPARE_PARTICLES))


def annealed(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    draws: Floats | None = None,
    reference: Reference | Flow | None = None,
    found: Survey | None = None,
) -> Estimate:
    found = found or explore(integrand, rng, draws).joined_by(draws)
    target, budget = integrand.target, effort.max_evaluations
    if not isinstance(reference, Flow):
        plan = pilot.plan(target, found, reference, budget, rng)
        remedy = OWN_REFERENCE if reference else _MORE_ANNEALING
        return _by_plan(integrand, plan, found, draws, effort, rng, remedy, refit=reference is None)
    rough = learned.rough_plan(target, found, budget, rng)
    pupil = learned.from_pilot(reference, rough, found, effort.target_se, rng)
    effort = effort.within(budget - pupil.evaluations)
    plan = pilot.plan(target, found, pupil.reference, effort.max_evaluations, rng, rough.annealer.metric)
    estimate = _by_plan(integrand, plan, found, draws, effort, rng, _MORE_ANNEALING, refit=False)
    estimate.notes.append(learned.note_on(pupil))
    return estimate


def cheapest(
    integrand: Integrand, effort: Effort, rng: np.random.Generator, found: Survey, draws: Floats | None = None
) -> Estimate:
    """Annealing or, where its pilot shows that this would take far longer, draws from a flow."""
    plan, notes = pilot.plan(integrand.target, found, None, effort.max_evaluations, rng), []
    choice = learned.Choice(plan, effort.target_se)
    if choice.is_worth_training():
        pupil = learned.from_pilot(Flow(), plan, found, effort.target_se, rng)
        if choice.is_worth_using(pupil):
            estimate = _from_flow(integrand, pupil, plan, found, effort, rng)
            if not estimate.problems:
                return estimate
        notes = ["A flow was trained, and set aside for annealing."]
    estimate = _by_plan(integrand, plan, found, draws, effort, rng, _MORE_ANNEALING, refit=True)
    estimate.notes += notes
    return estimate


def _by_plan(
    integrand: Integrand,
    plan: pilot.Plan,
    found: Survey,
    draws: Floats | None,
    effort: Effort,
    rng: np.random.Generator,
    remedy: str,
    *,
    refit: bool,
) -> Estimate:
    annealer, earlier, left = plan.annealer, plan.rounds, effort.max_evaluations - plan.evaluations
    expected: Floats | None = earlier[-1]
    while True:
        run = run_to_target(
            annealer,
            integrand.target.dim,
            max(pilot.FEWEST_PARTICLES, _nearly_free(annealer) * effort.generous),
            expected,
            effort.within(left),
            rng,
        )
        left -= run[1].size * annealer.evaluations
        walked = pilot.wandered(annealer, found, *run, rng)
        if (unseen := unseen_share(annealer, found, run[1], rng)) > BY_CHANCE * RESOLUTION:
            # The search's draws come in clumps. Moves scatter one in a tail, but not one in a missed mode.
            found = replace(found, x=pilot.moved(annealer, found.x, pilot.WALK, rng))
            unseen = unseen_share(annealer, found, run[1], rng)
        unseen = max(unseen, unseen_share(annealer, walked, run[1], rng))
        passage = Passage.join(list(annealer.run(annealer.reference.draw(256, rng), rng)))
        profile = profile_of(annealer.betas, passage)
        # Mass or a heavy tail that the pilot was too small to show calls for a better path, and a fresh run.
        steps = 3 * annealer.steps.size
        if expected is None or pilot.affordable_steps(annealer, left) < steps:
            break
        if unseen < effort.target_se / 2 and not verdict.tail_is_heavy(run[1], pareto_k(run[1]), 0.5):
            break
        if refit and not found.crowded:
            annealer = pilot.refitted(annealer, found.joined_by(walked.x), *run, rng)
        annealer, earlier, expected = respaced(annealer, profile, steps), [*earlier, run[1]], None
    estimate = _judged("ais", integrand, found, run, unseen, earlier, effort, remedy, rng)
    starts = rng.permutation(spread_sample(found.x if draws is None else draws, 512))
    estimate.bounds = bounds(run[1], annealer.backward(starts, rng))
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


def direct(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    draws: Floats | None = None,
    reference: Reference | Flow | None = None,
    found: Survey | None = None,
) -> Estimate:
    found = found or explore(integrand, rng, draws).joined_by(draws)
    if isinstance(reference, Flow):
        plan = learned.rough_plan(integrand.target, found, effort.max_evaluations, rng)
        return _from_flow(
            integrand,
            learned.from_pilot(reference, plan, found, effort.target_se, rng),
            plan,
            found,
            effort,
            rng,
        )
    remedy = (
        f"{OWN_REFERENCE} Or use pz.ais." if reference else "Use pz.ais, which copes with a poor reference."
    )
    earlier, left = [], effort.max_evaluations
    if reference is None:
        plan = pilot.plan(integrand.target, found, None, effort.max_evaluations // 4, rng)
        reference, left = plan.annealer.reference, left - plan.evaluations
        earlier = plan.rounds
    weigher = Importance(integrand.target.density, reference)
    run, earlier = _drawn(weigher, earlier, effort.within(left), rng)
    unseen = unseen_after_walk(weigher, integrand.target, found, *run, rng)
    return _judged("importance", integrand, found, run, unseen, earlier, effort, remedy, rng)


def _drawn(
    weigher: Importance, earlier: list[Floats], effort: Effort, rng: np.random.Generator
) -> tuple[tuple[Floats, Floats], list[Floats]]:
    """The final run, and the earlier ones with the trial that sized it."""
    trial = weigher.forward(pilot.FEWEST_PARTICLES, rng)[1]
    # Past this many draws, annealing is both quicker and safer.
    limited = effort.within(min(effort.max_evaluations, max(int(400 / effort.target_se**2), 2**20)))
    run = run_to_target(weigher, weigher.target.inputs, _FEWEST_DIRECT_DRAWS, trial, limited, rng)
    return run, [*earlier, trial]


def _from_flow(
    integrand: Integrand,
    pupil: Pupil,
    plan: pilot.Plan,
    found: Survey,
    effort: Effort,
    rng: np.random.Generator,
) -> Estimate:
    earlier, left = plan.rounds, effort.max_evaluations - pupil.evaluations
    for last in (False, True):
        weigher = Importance(integrand.target.density, pupil.reference)
        run, earlier = _drawn(weigher, earlier, effort.within(left), rng)
        witnesses = [
            found,
            pilot.wandered(plan.annealer, found, *run, rng),
            learned.strangers(plan, found, rng),
        ]
        unseen = max(unseen_share(weigher, witness, run[1], rng) for witness in witnesses)
        unseen = learned.unseen_error(unseen, effort.target_se)
        estimate = _judged("importance", integrand, found, run, unseen, earlier, effort, learned.REMEDY, rng)
        earlier, left = [*earlier, run[1]], left - run[1].size
        # Setting a run aside for its largest weights biases the next one low, so only a failure does that.
        if last or not estimate.problems or left < 2 * run[1].size or estimate.x is None:
            break
        missed = [
            pilot.clouds(plan.annealer, *run, PARTICLES, rng),
            *(witness.x for witness in witnesses[1:]),
        ]
        pupil.revise(np.concatenate(missed))
    estimate.notes.append(learned.note_on(pupil))
    return estimate
