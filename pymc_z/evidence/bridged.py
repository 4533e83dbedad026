"""Bridge sampling from a trace, cross-fitted, and the verdict on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from pymc_z import progress
from pymc_z.errors import InputError
from pymc_z.evidence import learned, necks, verdict
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.integrand import Integrand
from pymc_z.evidence.runs import Effort
from pymc_z.evidence.trace_draws import TraceDraws, health, stationarity
from pymc_z.flows.options import Flow
from pymc_z.flows.reference import FlowReference
from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.batched import Batched
from pymc_z.numerics.bridging import Bridge, solve_bridge
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.mixture import Mixture, Reference
from pymc_z.numerics.mixture_fit import fit_moments
from pymc_z.numerics.survey import Survey
from pymc_z.numerics.weights import effective_size
from pymc_z.numerics.witnesses import share_beyond
from pymc_z.results.diagnostics import effective_draws

PROPOSALS = ("warp3", "normal")
# With two folds, each fitted on the other, the two errors are correlated. In a cycle of three they are not.
_FOLDS = 3
_FEWEST_DRAWS = 12
_PROPOSALS_A_DRAW = 2
_NORMAL_DOF = 1e6  # a Student-t that no sample can tell from a normal, with its own exact density
_FEWEST_OVERLAPPING = 50
_LEAST_DISTINCT = 0.4
_MOST_COARSE = 0.015
_REMEDY = "Sample for longer, or use pz.ais."


@dataclass(frozen=True, eq=False)
class _Fold:
    """Warp-III bridges to ½ [p(x) + p(2μ - x)], which has the same Z and no skew; ``mirror`` is μ."""

    log_density: Callable[[Floats], Floats]
    proposal: Reference
    mirror: Floats | None
    draws: TraceDraws

    def log_ratios(self, x: Floats, beyond_bound: float) -> Floats:
        """The bridge is taken over the points that a trace can store; the rest get ``beyond_bound``."""
        images = [x] if self.mirror is None else [x, 2 * self.mirror - x]
        with np.errstate(invalid="ignore"):
            log_p = np.logaddexp.reduce([self.log_density(image) for image in images])
            ratios = np.where(log_p > -np.inf, log_p - self.proposal.log_density(x), -np.inf)
        if not self.draws.usable.all():
            ratios[~np.all([self.draws.storable(image) for image in images], axis=0)] = beyond_bound
        return ratios - math.log(len(images))


def too_short(draws: TraceDraws) -> bool:
    return draws.x.shape[1] < _FEWEST_DRAWS


def bridged(
    integrand: Integrand,
    draws: TraceDraws,
    proposal: str | Reference | Flow,
    effort: Effort,
    found: Survey | None,
    rng: np.random.Generator,
) -> Estimate:
    """``found``, if given, is an independent search against which the trace's coverage is checked."""
    if too_short(draws):
        raise InputError(f"A bridge needs at least {_FEWEST_DRAWS} draws in each chain. {_REMEDY}")
    density, (problems, notes), first = integrand.target.density, health(draws), 0
    if isinstance(proposal, Flow):
        first = draws.x.shape[1] // 4
        x = draws.x[:, :first][draws.usable[:, :first]]
        pupil = learned.from_draws(proposal, integrand.target, x if len(x) > 1 else draws.flat, found, rng)
        proposal, notes = pupil.reference, [*notes, learned.note_on(pupil)]
    progress.stage("Bridging")
    cuts = np.array_split(np.arange(first, draws.x.shape[1]), _FOLDS)
    bridges = []
    for k, judging in enumerate(cuts):
        fitting = draws.x[:, cuts[k - 1]][draws.usable[:, cuts[k - 1]]]
        fold = _fold(
            partial(effort.ledger.log_density, density),
            draws,
            fitting if len(fitting) > 1 else draws.flat,
            proposal,
        )
        bridges.append(_bridge(fold, draws.x[:, judging], draws.usable[:, judging], rng))
    solved = [bridge for bridge in bridges if bridge]
    if len(solved) < _FOLDS:
        problems.append(
            f"The trace and the proposal do not overlap, so the bridge has no solution. {_REMEDY}"
        )
        return Estimate("bridge", math.nan, math.inf, problems, notes)

    estimates = np.array([bridge.log_z for bridge in solved])
    posterior = np.concatenate([b.at_posterior.reshape(len(draws.x), -1) for b in solved], axis=1)
    proposed = np.concatenate([bridge.at_proposal for bridge in solved])
    independent = effective_draws(posterior) * (distinct := _distinct_share(draws.flat))
    if distinct < _LEAST_DISTINCT:
        problems.append(
            f"Only {distinct:.0%} of the trace's draws are distinct, as after resampling, so the same ones "
            "fit and judge the proposal. Pass the chains as they were sampled, or use pz.ais."
        )
    se = math.sqrt(posterior.var() / independent + proposed.var() / proposed.size)
    with np.errstate(divide="ignore"):
        overlap = effective_size(np.log(posterior.ravel())) * independent / posterior.size
        overlap = min(overlap, effective_size(np.log(proposed)))
    if overlap < _FEWEST_OVERLAPPING:
        problems.append(
            f"Only about {overlap:.0f} draws lie where the trace and the proposal overlap. {_REMEDY}"
        )
    else:
        problems += verdict.of_precision(se, effort.target_se, _REMEDY)
    if np.ptp(estimates) > 6 * math.sqrt(_FOLDS) * se + 0.01:
        problems.append(f"The thirds of the trace disagree by {np.ptp(estimates):.2g} in log Z. {_REMEDY}")
    progress.stage("Checking the result")
    drifts, unseen, coarse = stationarity(integrand, draws, rng)
    problems += drifts + verdict.of_density(integrand, draws.flat, rng)
    unseen = max(unseen, necks.share_past(integrand.target, draws, rng))
    if isinstance(proposal, FlowReference):
        weigher, log_p = Importance(density, proposal), draws.log_p[draws.usable]
        missed = learned.beyond_trace(weigher, log_p, float(estimates.mean()), rng)
        unseen = max(unseen, min(learned.unseen_error(missed, effort.target_se), 1.0))
    if found:
        unseen = max(unseen, _unseen_share(density, draws, found, float(estimates.mean()), rng))
        problems += verdict.of_search(integrand, found)
    if coarse > _MOST_COARSE:  # the mass that was rounded away would also pass for mass that was missed
        problems.append(
            f"{coarse:.0%} of the trace's draws lie on a bound, far more than floating point explains, so "
            "they were rounded, as in a text file. Pass the draws with all their digits, or use pz.ais."
        )
    else:
        problems += verdict.of_coverage(unseen, se, "the trace", "Use pz.ais, which searches for every mode.")
    se = math.hypot(se, max(unseen, coarse))  # a share too small to be a problem is still an error
    if not draws.usable.all():
        notes.append(
            f"{np.sum(~draws.usable)} draws were rounded onto a bound. They count, by their number alone."
        )
    folds = xr.Dataset({"log_z": ("fold", estimates)}, {"fold": np.arange(_FOLDS)})
    return Estimate(
        "bridge", float(estimates.mean()), se, problems, notes, ess=overlap, groups={"bridge": folds}
    )


def _normal_fit(x: Floats) -> Mixture:
    # Neighbouring draws are alike, so there are fewer to tell eigenvalues apart with than it seems.
    return Mixture([fit_moments(x, np.ones(len(x)), _NORMAL_DOF, size=len(x) / 2)])


def _fold(
    density: Callable[[Floats], Floats], draws: TraceDraws, fitting: Floats, proposal: str | Reference
) -> _Fold:
    if not isinstance(proposal, str):
        return _Fold(density, proposal, None, draws)
    normal = _normal_fit(fitting)
    return _Fold(density, normal, normal.components[0].centre if proposal == "warp3" else None, draws)


def _bridge(fold: _Fold, x: Floats, usable: Flags, rng: np.random.Generator) -> Bridge | None:
    at_posterior = np.full(usable.shape, np.inf)
    at_posterior[usable] = fold.log_ratios(x[usable], np.inf)
    at_proposal = fold.log_ratios(
        fold.proposal.draw(max(_PROPOSALS_A_DRAW * usable.size, 2000), rng), -np.inf
    )
    finite = at_posterior[np.isfinite(at_posterior)]
    if not finite.size:
        return None
    independent = effective_draws(np.clip(at_posterior, *np.quantile(finite, [0.02, 0.98])))
    return solve_bridge(at_posterior.ravel(), at_proposal, independent)


def _unseen_share(
    density: Batched, draws: TraceDraws, found: Survey, log_z: float, rng: np.random.Generator
) -> float:
    x = draws.flat
    weigher = Importance(density, _normal_fit(x))
    if not draws.usable.all():
        found = replace(found, x=found.x[draws.storable(found.x)])
    # One draw far out in a heavy tail can top a whole missed mode, so lower marks are tried as well. Of what
    # lies beyond such a mark, the trace's own share and a margin for chance are no news.
    tops = np.quantile(weigher.backward(x, rng), [1, 0.99, 0.9], method="higher") + 0.5
    witnesses = found, *[replace(found, modes=found.modes.trimmed())] * 2
    shares = [share_beyond(weigher, w, top, log_z, rng) for w, top in zip(witnesses, tops, strict=True)]
    return float(np.max(np.subtract(shares, [0, 0.05, 0.2])))


def _distinct_share(x: Floats) -> float:
    """Of the draws that differ from the one before. Autocorrelation cannot see copies that lie apart."""
    moves = 1 + np.any(x[1:] != x[:-1], axis=1).sum()
    return len(set(map(bytes, np.ascontiguousarray(x)))) / moves
