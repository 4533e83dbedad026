"""The evidence lower bound, as users call it."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.limits import of_limit, of_limits
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.diagnostics.validity import of_compiled_code, of_density
from pymc_z.errors import InputError, quoted, whole_number
from pymc_z.evidence import flow_reference
from pymc_z.evidence.driver import MAX_EVALUATIONS
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.job import Job, job_for
from pymc_z.evidence.user_reference import UserReference
from pymc_z.evidence.variational.parts import split_of, without_a_prior
from pymc_z.evidence.variational.tails import tail_of
from pymc_z.flows.options import flow_in
from pymc_z.graph.approximation import is_approximation, model_of
from pymc_z.graph.space import Space
from pymc_z.montecarlo.importance import Importance
from pymc_z.montecarlo.references.mixture import Reference, move_cost
from pymc_z.montecarlo.references.normal import best_normal
from pymc_z.montecarlo.references.screening import Screened
from pymc_z.montecarlo.weights import log_sum
from pymc_z.results import same_data
from pymc_z.results.bound import Elbo
from pymc_z.results.evidence import FINGERPRINT, Evidence
from pymc_z.results.same_data import Match
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.locking import serialised

_FEWEST_DRAWS, _FEWEST_GROUPS = 100, 64
_USUAL_DRAWS, _MANY_DIMENSIONS = 16_384, 512
_NUMBERS_AT_A_TIME = 2**20
_FITTING_SHARE = 0.6  # of what the limits leave
_MASS_SE = 0.01  # the masses of the priors get a third of this


@serialised
def elbo(
    model: Any = None,
    *,
    reference: Any = None,
    evidence: Evidence | None = None,
    draws: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Elbo:
    """Estimate the evidence lower bound of a reference q, such as the approximation that `pm.fit` returns.

    With p the model's density, and every prior normalised as in `estimate_z`,

        ELBO = E_q log(p/q) = -KL(q ‖ prior) + E_q log likelihood = log Z - KL(q ‖ posterior).

    The first term is minus the rate, the second minus the distortion, and the last KL is the gap. The
    importance-weighted bound, E log of the mean of k weights p/q, rises from the ELBO to log Z as k grows.

    Parameters
    ----------
    model
        A model or, in its place, an approximation from `pm.fit`. By default, the model in context; failing
        that, the one that ``reference`` was fitted to.
    reference
        An approximation from `pm.fit`, or any other ``reference`` that `estimate_z` takes. By default, a
        normal in unconstrained coordinates, fitted to make the bound high.
    evidence
        An `Evidence` of the same model, from which to measure the gap.
    draws
        The number of draws from q: by default 16,384, or 4,096 past 512 dimensions.
        ``tightened`` has each power of two up to k = draws / 64.

    The other parameters are those of `estimate_z`.

    Examples
    --------
    >>> pz.elbo(pm.fit(model=model), evidence=pz.estimate_z(model)).gap
    >>> pz.elbo(model, reference=pm.Normal.dist(mu, sd)).rate
    """
    model, reference = _model_and_reference(model, reference)
    count = None if draws is None else whole_number("draws", draws, _FEWEST_DRAWS)
    if not isinstance(evidence, Evidence | None):
        raise InputError(
            f"evidence must be an Evidence, as pz.estimate_z(model) returns; got {type(evidence).__name__}."
        )
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=_MASS_SE,
        max_seconds=max_seconds,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
    ) as job:
        # A sum over many dimensions is near normal, so fewer draws show its tail.
        count = count or _USUAL_DRAWS // (4 if job.prior_space.dim > _MANY_DIMENSIONS else 1)
        bound = _bound(job, *_reference_and_density(job, reference), count)
        with limits.lifted():
            bound = bound if evidence is None else _with_gap(job, bound, evidence)
            bound = replace(
                bound, problems=(*bound.problems, *of_limits(bound.problems), *of_compiled_code())
            )
    warn_unreliable(bound.problems, "This ELBO is not reliable.")
    return bound


def _model_and_reference(model: Any, reference: Any) -> tuple[Any, Any]:
    if is_approximation(model):
        if reference is not None:
            raise InputError(
                "An approximation in the model's place is the reference. Leave reference= out, or pass the "
                "model first."
            )
        return model_of(model), model
    if model is None and is_approximation(reference) and pm.Model.get_context(error_if_none=False) is None:
        return model_of(reference), reference
    return model, reference


def _reference_and_density(job: Job, reference: Any) -> tuple[Reference, Batched]:
    flow = flow_in("reference", reference, job.prior_space.dim)
    if reference is not None and not flow:
        # The bound is the same in any coordinates, so no search for good ones is needed.
        job.space = job.prior_space
        return UserReference(job.space, reference), _values_of(job.space, None)
    found, target = explore(job.integrand, job.rng), job.integrand.target
    kind = "flow" if flow else "normal"
    job.notes.append(f"The reference is a {kind} in unconstrained coordinates, fitted to the posterior.")
    if job.space.discrete.any():
        job.notes.append(
            "It gives each integer an interval, which loosens the bound. A discrete reference= does not."
        )
    if flow:
        plan = flow_reference.rough_pilots(target, found, MAX_EVALUATIONS, job.rng)
        trained = flow_reference.from_pilots(flow, plan, found, _MASS_SE, job.rng).reference
        alone = replace(trained, heavy=0.0, share=0.0)
        return Screened(Importance(target.density, alone), job.rng), target.density
    progress.stage("Fitting a normal")
    with limits.share(_FITTING_SHARE):
        return best_normal(target.density, found, job.rng), target.density


def _values_of(space: Space, terms: list[Any] | None) -> Batched:
    """With no gradient, if it can be: `Space.heights` leaves out a discrete energy's dequantisation."""
    return space.target(terms).density if space.discrete.any() else space.heights(terms).counted()


def _log_densities(
    reference: Reference, densities: list[Batched], count: int, rng: np.random.Generator
) -> Floats:
    """The reference's own and then the others', (1 + densities, count), at draws that are not kept.

    A limit or Ctrl-C leaves fewer.
    """
    most, parts, done = max(_NUMBERS_AT_A_TIME // reference.inputs, 128), list[Floats](), 0
    cost = move_cost(reference) + sum(density.cost for density in densities)
    progress.stage(f"Weighing {count:,} draws", count)
    with limits.Stop() as stop:
        while done < count:
            size = int(min(most, count - done, max(limits.left(cost) / 4, _FEWEST_DRAWS)))
            # So few draws take no time, and make a bound of all the work before.
            with limits.lifted() if size <= _FEWEST_DRAWS and not parts else nullcontext():
                parts.append(_at_draws(reference, densities, size, rng))
            done += size
            progress.advance(size)
    if not parts:
        stop.give_up()
    return np.concatenate(parts, axis=1)


def _at_draws(reference: Reference, densities: list[Batched], count: int, rng: np.random.Generator) -> Floats:
    x = reference.draw(count, rng)
    inside = np.isfinite(x).all(axis=1)
    values = np.full((1 + len(densities), len(x)), -np.inf)
    values[:, inside] = [density.log_density(x[inside]) for density in (reference, *densities)]
    return values


@np.errstate(invalid="ignore", over="ignore")
def _bound(job: Job, reference: Reference, density: Batched, count: int) -> Elbo:
    correction, loose, split = job.correction, without_a_prior(job), split_of(job)
    priors = [] if loose else [_values_of(job.space, split.prior)]
    log_q, log_p, *log_prior = _log_densities(reference, [density, *priors], count, job.rng)
    log_weights = _log_ratio(log_p, log_q) + correction.value
    with limits.lifted():
        nodes_se, problems = _of_nodes(job, reference)
        masses_se = correction.se
        if isinstance(reference, Screened):  # it never draws where the density is NaN, which would hide that
            masses_se = math.hypot(masses_se, reference.se)
            problems += of_density(job.integrand, reference.draw(2048, job.rng), job.rng)
    if log_q.size < count:
        problems.append(of_limit(f"after {log_q.size:,} of the {count:,} draws"))
    shared_se, series, parts = math.hypot(masses_se, nodes_se), [log_weights], {}
    if loose:
        job.notes.append(f"There is no rate or distortion, as {quoted(loose)} has no prior of mass 1.")
    else:
        rates = -_log_ratio(log_prior[0], log_q) - split.prior_shift
        distortions = -_log_ratio(log_p, log_prior[0]) - split.likelihood_shift
        series += [rates, distortions]
        parts["rate"], parts["rate_se"] = _mean(rates, masses_se)
        parts["distortion"], parts["distortion_se"] = _mean(distortions, nodes_se)
    value, se = _mean(log_weights, shared_se)
    return Elbo(
        value=value,
        se=se,
        tightened=_tightened(log_weights, shared_se),
        problems=(*_of_draws(series), *problems, *correction.problems),
        notes=(*job.notes, *correction.notes),
        **parts,
    )


def _log_ratio(above: Floats, below: Floats) -> Floats:
    return np.where((above > -np.inf) & (below > -np.inf), above - below, -np.inf)


def _mean(draws: Floats, shared_se: float, with_tail: bool = True) -> tuple[float, float]:
    """With its error. One infinite draw settles that the mean is infinite."""
    if math.isinf(mean := float(draws.mean())):
        return mean, 0.0
    se = float(draws.std(ddof=1)) / math.sqrt(draws.size)
    return mean, math.hypot(se, tail_of(draws).error if with_tail else 0.0, shared_se)


def _tightened(log_weights: Floats, shared_se: float) -> pd.DataFrame:
    sizes = [2**power for power in range((log_weights.size // _FEWEST_GROUPS).bit_length())]
    means = {k: log_sum(log_weights[: log_weights.size // k * k].reshape(-1, k)) - math.log(k) for k in sizes}
    # A mean of several weights is low only if all are, so its tail is light.
    rows = [_mean(means[k], shared_se, with_tail=k == 1) for k in sizes]
    return pd.DataFrame(rows, index=pd.Index(sizes, name="k"), columns=["value", "se"])


def _of_draws(series: list[Floats]) -> list[Problem]:
    """The first of ``series`` holds the log weights."""
    if outside := int(np.isinf(series[0]).sum()):
        cause = (
            f"The bound is -inf, as {outside:,} of {series[0].size:,} draws of the reference lie where the "
            "model's density is zero or NaN, or round onto the edge of its support."
        )
        remedy = (
            "Give a reference= that stays inside the support, or write a constraint as a transform in place "
            "of a pm.Potential."
        )
        return [Problem("zero_density", cause, remedy, outside / series[0].size, 0)]
    cause = "The log weights have a heavy tail, so the error is unknown and the bound may be far lower."
    remedy = "Give a narrower or lighter-tailed reference, fit an approximation for longer, or raise draws."
    return [tail.problem(cause, remedy) for tail in map(tail_of, series) if tail.heavy][:1]


def _of_nodes(job: Job, reference: Reference) -> tuple[float, list[Problem]]:
    """The error and the problems of the sum for an observed energy's own Z."""
    if job.normalised is None:
        return 0.0, []
    x = reference.draw(512, job.rng)
    x = x[np.isfinite(x).all(axis=1)]
    return job.normalised.judged(job.space.to_natural(x)) if len(x) else (0.0, [])


def _with_gap(job: Job, bound: Elbo, evidence: Evidence) -> Elbo:
    gap, se = evidence.log_z - bound.value, math.hypot(evidence.se, bound.se)
    doubts = evidence.problems or (Problem("unspecified", "It gives no cause."),) * (not evidence.reliable)
    problems = [doubt.within("The evidence is not reliable, so neither is the gap.") for doubt in doubts]
    problems, notes = [*bound.problems, *problems, *_of_evidence(job, evidence, gap, se)], list(bound.notes)
    weights = compat.trace_groups(evidence.idata).get("weights")
    mark = None if weights is None else weights.attrs.get(FINGERPRINT)
    if mark is not None and not math.isclose(
        mark, job.fingerprint(), rel_tol=thresholds.LOG_DENSITY_ROUNDING
    ):
        notes.append(
            "The evidence is of a model written differently. The gap holds only if its Z is the same."
        )
    se = 0.0 if math.isinf(gap) else se
    return replace(bound, gap=gap, gap_se=se, problems=tuple(problems), notes=tuple(notes))


def _of_evidence(job: Job, evidence: Evidence, gap: float, se: float) -> list[Problem]:
    """The first sign that it is not of this model."""
    own, theirs, remedy = job.data_groups(), compat.trace_groups(evidence.idata), "Pass that of this model."
    same = evidence.idata is None or same_data.may_be_of_one_model(own, theirs)
    data = Match.SAME if same else same_data.match(own, theirs)
    if data is Match.UNCHECKED:
        cause = (
            f"The potential {same_data.potentials_in(own, theirs)} is a likelihood, so it could not be "
            "checked that the evidence is of these data."
        )
        return [Problem("unchecked_data", cause, remedy)]
    if data in (Match.DIFFERENT, Match.UNMATCHED_ROWS, Match.OTHER_MEASURE):
        return [Problem("different_data", "The evidence is of other data, so the gap means nothing.", remedy)]
    rounding = thresholds.LOG_DENSITY_ROUNDING * (1 + abs(evidence.log_z))
    shift = 0.0 if evidence.idata is None else abs(evidence.correction - job.correction.value)
    cause = "The evidence normalises its priors differently, so the gap means nothing."
    if problems := of_gap(shift, se, cause, f"{remedy} Give both the same prior=.", rounding):
        return problems
    cause = f"The lower bound lies {-gap:.2g} above the evidence, far beyond their errors."
    remedy = "If the evidence is of this model, it missed mass: estimate it again with this reference=."
    return of_gap(-gap, se, cause, remedy, rounding)
