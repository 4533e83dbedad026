"""A bridge for a discrete field: between annealing runs, and their reverses from a trace's draws."""

import math

import numpy as np

from pymc_z import compat, progress
from pymc_z.errors import InputError
from pymc_z.evidence import verdict
from pymc_z.evidence.discrete import of_definition, summed
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.runs import Effort
from pymc_z.graph.discrete import Units
from pymc_z.graph.space import Space
from pymc_z.numerics.bridging import solve_bridge
from pymc_z.numerics.discrete import chains, pilot
from pymc_z.numerics.discrete.field import Field, States
from pymc_z.numerics.weights import effective_size, log_mean, standard_error
from pymc_z.results import traces
from pymc_z.results.diagnostics import effective_draws, r_hat

_MOST_DRAWS, _FEWEST_DRAWS, _FEWEST_OVERLAPPING = 4000, 12, 50
_WORST_R_HAT = 1.05
_REMEDY = "Sample for longer, or use pz.ais."


def read_states(space: Space, units: Units, idata: compat.Trace) -> States:
    """(chain, draw, units), thinned to what can be used."""
    natural = traces.posterior_draws(idata, space.model, {slot.name: slot.shape for slot in units.slots})
    count, length = next(iter(natural.values())).shape[:2]
    count = min(count, max(_MOST_DRAWS // min(length, _FEWEST_DRAWS), 1))
    thinned = [values[:count, :: max(count * length // _MOST_DRAWS, 1)] for values in natural.values()]
    values = np.concatenate([part.reshape(*part.shape[:2], -1) for part in thinned], axis=2)
    if units.alphabet.holds(values).all():
        x = units.alphabet.levels(values)
        if np.isfinite(units.field.log_density(x.reshape(-1, x.shape[2]).T)).all():
            return x
    raise InputError(
        "Some of the trace's draws are outside this model's support, so they were not sampled from it. Pass "
        "the trace of this model."
    )


def bridged(whole: Field, x: States, effort: Effort, rng: np.random.Generator) -> Estimate:
    core = whole.core()
    if not core.field.size:
        return summed(whole)
    field, shape, flat = core.field, x.shape[:2], x.reshape(-1, x.shape[2])
    plan = pilot.plan(field, flat[:, core.kept], effort.target_se, effort.max_evaluations / 8, rng)
    (run := effort.ledger.begin(plan.annealer, field.size, rng)).extend_to(_MOST_DRAWS)
    progress.stage("Bridging")
    forward = run.log_weights
    backward = plan.annealer.backward(flat[:, core.kept], rng).reshape(shape)
    log_p = whole.log_density(flat.T).reshape(shape)
    problems = []
    # Chains may stay in different phases, as the runs weigh those afresh; their weights must agree, though.
    if shape[1] >= _FEWEST_DRAWS and (worst := r_hat(backward)) > _WORST_R_HAT:
        problems.append(
            f"The trace's chains have not mixed: R-hat is {worst:.2f} for their weights. {_REMEDY}"
        )
    problems += _of_drift(whole, flat, log_p, rng) + of_definition(whole)
    bridge = solve_bridge(backward.ravel(), forward, _independent(backward))
    if bridge is None:
        cause = "The trace and the annealing runs do not overlap, so the bridge has no solution."
        return Estimate("bridge", math.nan, math.inf, [*problems, f"{cause} {_REMEDY}"])
    independent = _independent(bridge.at_posterior.reshape(shape))
    se = math.sqrt(bridge.at_posterior.var() / independent + bridge.at_proposal.var() / forward.size)
    with np.errstate(divide="ignore"):
        sizes = [effective_size(np.log(terms)) for terms in (bridge.at_posterior, bridge.at_proposal)]
    if (overlap := min(sizes[0] * independent / backward.size, sizes[1])) < _FEWEST_OVERLAPPING:
        problems.append(
            f"Only about {overlap:.0f} draws lie where the trace and the proposal overlap. {_REMEDY}"
        )
    else:
        problems += verdict.of_precision(se, effort.target_se, _REMEDY)
    # The forward runs owe nothing to the trace, so a gap to them is what a trace that missed a phase costs.
    gap, error = abs(log_mean(forward) - bridge.log_z), standard_error(forward)
    if gap > 4 * math.hypot(se, error) + 0.005:
        problems.append(
            f"Annealing alone puts log Z {gap:.2g} away, so the trace misweighs its phases. Use pz.ais."
        )
    unseen = plan.unseen(plan.annealer, np.append(forward, backward), rng)
    problems += verdict.of_coverage(unseen, se, "the trace", "Use pz.ais.")
    se = math.sqrt(se**2 + unseen**2 + max(gap**2 - error**2, 0.0))
    return Estimate("bridge", bridge.log_z, se, problems, ess=overlap)


def _independent(series: np.ndarray) -> float:
    """Chains too short to show their autocorrelation count as one draw each."""
    return effective_draws(series) if series.shape[1] >= _FEWEST_DRAWS else float(len(series))


def _of_drift(field: Field, x: States, log_p: np.ndarray, rng: np.random.Generator) -> list[str]:
    """Sweeps leave this model's distribution as it is, and so the mean log density of its draws."""
    moved = x.T.copy()
    chains.sweep(field, moved, 4, rng)
    changes = field.log_density(moved).reshape(log_p.shape) - log_p
    if abs(changes.mean()) * math.sqrt(_independent(changes)) <= 5 * changes.std() + 1e-6:
        return []
    return [
        "The trace does not follow this model's posterior: the log density drifts when its draws are moved "
        "under the model. Sample this model again, with more tuning, or use pz.ais."
    ]
