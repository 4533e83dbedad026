"""log Z of a discrete field: by enumeration, by annealing, and by importance sampling."""

import math
from dataclasses import replace

import numpy as np

from pymc_z import progress
from pymc_z.errors import InputError
from pymc_z.evidence import verdict
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.runs import Effort, bounds, run_to_target
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.discrete import chains, pilot
from pymc_z.numerics.discrete.annealing import Tempered
from pymc_z.numerics.discrete.field import Field, States
from pymc_z.numerics.weights import effective_size, log_mean, log_sum, resample, spread_sample, standard_error
from pymc_z.results import traces
from pymc_z.results.diagnostics import pareto_k

_QUICK_SUM = 2.0**-4
_REVERSE_RUNS = 256
_MOST_NUMBERS_DRAWN = 2**24
_REMEDY = "Raise max_evaluations. If the energy has hard constraints, write them as large finite penalties."


def of_definition(field: Field) -> list[str]:
    if not field.met_nan:
        return []
    return [
        "The energy is NaN or -inf at some states. They were counted as impossible. If that is meant, make "
        "it explicit with pm.math.switch and inf; if not, look for a log of zero or a division by it."
    ]


def nothing_to_sum() -> InputError:
    return InputError("The energy is infinite or undefined at every state. Check it, as model.debug() does.")


def summed(field: Field) -> Estimate:
    if field.sum_cost > 1:
        raise InputError(
            f"exact enumerates up to {field.limit}, and this model has "
            f"2^{field.core().field.log2_states:.0f} states. Use pz.ais."
        )
    progress.stage("Enumerating", 1)
    log_z = field.log_sum()
    if log_z == -math.inf:
        raise nothing_to_sum()
    return Estimate("exact", log_z, max(1e-10, 1e-13 * abs(log_z)), of_definition(field))


def is_quick_to_sum(field: Field) -> bool:
    return field.sum_cost <= _QUICK_SUM


def best_estimate(field: Field, effort: Effort, rng: np.random.Generator) -> Estimate:
    return summed(field) if is_quick_to_sum(field) else weighted("ais", field, effort, rng)


def weighted(
    method: str, field: Field, effort: Effort, rng: np.random.Generator, draws: States | None = None
) -> Estimate:
    """By ``"ais"`` or ``"importance"``, on what is left once all but the core has been summed out."""
    core = field.core()
    if core.field.size:
        draws = None if draws is None else draws.reshape(-1, field.size)[:, core.kept]
        estimate = (_annealed if method == "ais" else _direct)(core.field, effort, rng, draws)
    else:
        estimate = replace(summed(field), x=np.zeros((2000, 0)), log_weights=np.zeros(2000))
    if peeled := field.size - core.field.size:
        estimate.notes.append(
            f"{peeled:,} of the {field.size:,} units lie outside the graph's 2-core, and were summed out "
            "exactly."
        )
    if estimate.x is not None:
        kept = estimate.x[: max(_MOST_NUMBERS_DRAWN // field.size, 16)]
        estimate.x = core.expand(np.ascontiguousarray(kept.T, np.int16), rng).T
    return estimate


def _annealed(field: Field, effort: Effort, rng: np.random.Generator, draws: States | None) -> Estimate:
    """What the pilot was too small to show calls for a longer path, while the budget lasts."""
    left, fewest_steps = float(effort.max_evaluations), 0
    earlier: list[Floats] = []
    while True:
        plan = pilot.plan(field, draws, effort.target_se, left, rng, fewest_steps)
        annealer, earlier = plan.annealer, earlier + plan.rounds
        left -= plan.evaluations + 2 * _REVERSE_RUNS * annealer.evaluations
        run = run_to_target(annealer, field.size, pilot.FEWEST_PARTICLES, None, effort.within(left), rng)
        left, fewest_steps = left - run[1].size * annealer.evaluations, 4 * annealer.steps
        estimate = _judged(
            "ais", run, plan.unseen(annealer, run[1], rng), [*earlier, run[1]], effort, _REMEDY
        )
        if estimate.x is not None:
            _reverse(estimate, *run, annealer, draws, rng)
        doubted = estimate.problems or verdict.tail_is_heavy(run[1], estimate.pareto_k, 0.5)
        if not doubted or len(earlier) > 20 or left < 16 * pilot.FEWEST_PARTICLES * annealer.evaluations:
            break
        earlier.append(run[1])
    estimate.problems += of_definition(field)
    _describe_path(estimate, annealer, rng)
    return estimate


def _direct(field: Field, effort: Effort, rng: np.random.Generator, draws: States | None) -> Estimate:
    plan = pilot.plan(field, draws, 0.05, effort.max_evaluations / 8, rng)
    annealed = plan.annealer.run(2 * pilot.FEWEST_PARTICLES, rng)
    weigher = pilot.for_importance(field, annealed, rng)
    # Past this many draws, annealing is both quicker and safer.
    limited = effort.within(min(effort.max_evaluations, max(int(400 / effort.target_se**2), 2**20)))
    run = run_to_target(weigher, field.size, 8 * pilot.FEWEST_PARTICLES, None, limited, rng)
    remedy, earlier = "Use pz.ais, which copes with a poor reference.", [*plan.rounds, annealed.log_weights]
    unseen = max(plan.unseen(weigher, run[1], rng), pilot.unseen_share(weigher, run[1], annealed, rng))
    estimate = _judged("importance", run, unseen, earlier, effort, remedy)
    estimate.problems += of_definition(field)
    return estimate


def _judged(
    method: str,
    run: tuple[States, Floats],
    unseen: float,
    earlier: list[Floats],
    effort: Effort,
    remedy: str,
) -> Estimate:
    x, log_weights = run
    se, k = standard_error(log_weights), pareto_k(log_weights)
    problems = verdict.of_weights(log_weights, k, remedy) or verdict.of_precision(
        se, effort.target_se, remedy
    )
    problems += verdict.of_replicates(log_weights, earlier, remedy)
    problems += verdict.of_coverage(unseen, se, "the particles", remedy)
    kept = x if np.isfinite(log_weights[: len(x)]).any() else None
    log_z, ess = log_mean(log_weights), effective_size(log_weights)
    return Estimate(
        method,
        log_z,
        math.hypot(se, unseen),
        problems,
        ess=ess,
        pareto_k=k,
        x=kept,
        log_weights=log_weights,
        shared_se=unseen,
    )


def _reverse(
    estimate: Estimate,
    x: States,
    forward: Floats,
    annealer: Tempered,
    draws: States | None,
    rng: np.random.Generator,
) -> None:
    """Run back from the trace or else from resampled particles, moved on. The mean of 1 / w is 1 / Z."""
    field = annealer.field
    if draws is None:
        starts = x[rng.permutation(resample(forward[: len(x)], _REVERSE_RUNS, rng))].T.copy()
        chains.sweep(field, starts, annealer.steps // 4 + 1, rng)
    else:
        starts = rng.permutation(spread_sample(draws, _REVERSE_RUNS)).T
    backward = annealer.backward(starts.T, rng)
    estimate.bounds = bounds(forward, backward)
    estimate.groups["reverse"] = traces.dataset({"log_weight": backward}, None, ["particle"])
    reverse, se = math.log(np.isfinite(forward).mean()) - log_mean(-backward), standard_error(-backward)
    # A run that strays from its component's phase has a tiny weight, which reverse runs seldom meet.
    strays = -math.log(np.mean(forward > backward.min() - 1) / np.isfinite(forward).mean() + 1e-300)
    margin = 5 * math.hypot(se, estimate.se) + 0.01
    if draws is None and reverse - estimate.log_z > margin + strays and not estimate.problems:
        estimate.problems.append(
            f"The reverse run puts log Z higher, by {reverse - estimate.log_z:.2g}, so the forward run "
            f"misses part of the mass. {_REMEDY}"
        )


def _describe_path(estimate: Estimate, annealer: Tempered, rng: np.random.Generator) -> None:
    run, marks = annealer.run(64, rng), annealer.marks
    so_far: Floats = np.cumsum(run.gains, axis=0)
    with np.errstate(invalid="ignore"):
        # Each component's weights have a scale of their own, which the claims settle only at the end.
        groups = [so_far[:, run.labels == c] for c in np.unique(run.labels)]
        sizes = np.nansum([np.exp(2 * log_sum(group) - log_sum(2 * group)) for group in groups], axis=0)
    lengths, steps = np.diff(marks), np.arange(1, annealer.steps + 1)
    along = {
        "beta": annealer.betas[1:],
        "barrier": np.repeat(np.sqrt(annealer.variances(run) / lengths), lengths),
        "acceptance_rate": np.ones(steps.size),
        "ess_share": np.interp(steps, marks[1:], sizes / run.labels.size),
    }
    estimate.groups["annealing"] = traces.dataset(along, None, ["step"]).assign_coords(step=steps)
