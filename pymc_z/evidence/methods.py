"""The estimators of log Z, as users call them."""

from concurrent.futures import Executor
from dataclasses import replace
from os import PathLike
from typing import Any

import pymc as pm

from pymc_z import compat
from pymc_z.errors import InputError, one_of
from pymc_z.evidence import discrete, discrete_bridge
from pymc_z.evidence.bridged import PROPOSALS, bridged, too_short
from pymc_z.evidence.by_quadrature import by_quadrature, require_reach
from pymc_z.evidence.by_series import by_series, checked
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.job import Job, job_for
from pymc_z.evidence.prior_mass import best_estimate
from pymc_z.evidence.trace_draws import TraceDraws
from pymc_z.evidence.weighted import annealed, cheapest, direct
from pymc_z.graph.discrete import first_counts, has_few_values
from pymc_z.results.evidence import Evidence
from pymc_z.turns import in_turn

_TARGET_SE = 0.02
_BRIDGE_TARGET_SE = 0.05
MAX_EVALUATIONS = 100_000_000


@in_turn
def estimate_z(
    model: pm.Model | None = None,
    *,
    idata: compat.Trace = None,
    target_se: float | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    reference: Any = None,
    prior: Any = None,
    allow_improper: bool = False,
    backend: str | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """The public `estimate_z`, for any model but one whose observed energy cannot be summed."""
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=_TARGET_SE if target_se is None else target_se,
        max_evaluations=max_evaluations,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
        backend=backend,
        executor=executor,
        checkpoint=checkpoint,
        method="estimate_z",
    ) as job:
        return job.finished_or_not("ais", lambda: _best(job, idata, reference, target_se is None))


def _weighted(job: Job, method: str, idata: compat.Trace, reference: Any) -> Estimate:
    if job.is_discrete and reference is None:
        field, states = job.units.field, job.states(idata)
        return discrete.weighted(method, field, job.remaining_effort(), job.rng, states)
    draws, own = job.draws(idata), job.reference(reference)
    estimator = annealed if method == "ais" else direct
    return _against_series(job, estimator(job.integrand, job.remaining_effort(), job.rng, draws, own))


def _against_series(job: Job, estimate: Estimate) -> Estimate:
    head = first_counts(job.plain_space)
    return estimate if head is None else checked(estimate, by_series(head)[1])


def _best(job: Job, idata: compat.Trace, reference: Any, any_precision: bool) -> Estimate:
    if job.is_discrete and reference is None and discrete.is_quick_to_sum(job.units.field):
        job.states(idata)  # a trace adds nothing, but a wrong one should not pass in silence
        return discrete.summed(job.units.field)
    if job.is_discrete or reference is not None:
        return _weighted(job, "ais", idata, reference)
    trace = None if idata is None else job.trace(idata)
    if (head := first_counts(job.plain_space)) is None:
        return _by_density(job, trace, any_precision)
    summed, total = by_series(head)
    if not summed.problems:
        return summed
    other = checked(_by_density(job, trace, any_precision), total)
    return summed if other.problems else other


def _by_density(job: Job, trace: TraceDraws | None, any_precision: bool) -> Estimate:
    effort = replace(job.remaining_effort(), generous=any_precision)
    if trace is None:
        return best_estimate(job.integrand, effort, job.rng)
    found, causes = explore(job.integrand, job.rng, trace.flat), ["Its chains are too short."]
    if not too_short(trace):
        accepted = effort.aiming_at(_BRIDGE_TARGET_SE) if any_precision else effort
        estimate = bridged(job.integrand, trace, PROPOSALS[0], accepted, found, job.rng)
        if not estimate.problems and estimate.se <= accepted.target_se:
            return estimate
        causes = [text.split(". ")[0] + "." for text in estimate.problems]
        causes = causes or [f"Its error was {estimate.se:.2g}."]
    job.notes.append(" ".join(["A bridge from the trace was set aside.", *causes]))
    # The bounds' reverse run starts from the search's draws, which a doubted trace cannot stand in for.
    return cheapest(job.integrand, effort, job.rng, found.joined_by(trace.seeds), found.x)


@in_turn
def ais(
    model: pm.Model | None = None,
    *,
    idata: compat.Trace = None,
    target_se: float = _TARGET_SE,
    max_evaluations: int = MAX_EVALUATIONS,
    reference: Any = None,
    prior: Any = None,
    allow_improper: bool = False,
    backend: str | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate log Z by annealed importance sampling, with no tuning.

    Particles drawn from a reference q move through the densities q^(1-β) p^β, and each gathers
    log w = Σₜ (βₜ₊₁ - βₜ) log(p/q)(xₜ). The mean of w is Z. A search from a broad start and some pilot
    rounds choose q, the βs and the moves; the final run holds them fixed. A trace, if given, adds to what
    the search finds, and starts the reverse run behind ``bounds``.

    For a discrete energy, q is a mixture of independent units, one for each phase that the search finds,
    and the moves are Gibbs sweeps. Only the 2-core of an `Ising` graph is annealed; the rest is summed.

    The parameters are those of `estimate_z`. The result holds 4 × 500 resampled posterior draws.

    Examples
    --------
    >>> evidence = pz.ais(model, target_se=0.005)
    >>> pz.plot_annealing(evidence)
    """
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=target_se,
        max_evaluations=max_evaluations,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
        backend=backend,
        executor=executor,
        checkpoint=checkpoint,
        method="ais",
    ) as job:
        return job.finished_or_not("ais", lambda: _weighted(job, "ais", idata, reference))


@in_turn
def importance(
    model: pm.Model | None = None,
    *,
    idata: compat.Trace = None,
    target_se: float = _TARGET_SE,
    max_evaluations: int = MAX_EVALUATIONS,
    reference: Any = None,
    prior: Any = None,
    allow_improper: bool = False,
    backend: str | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate log Z as the log mean of p(x) / q(x) over draws from a reference q.

    It suits a few dimensions, or a ``reference`` known to be close. ``pareto_k`` judges the weights' tail.
    The parameters are those of `estimate_z`.

    Examples
    --------
    >>> pz.importance(well, reference=scipy.stats.t(4))
    >>> pz.importance(funnel, reference="flow")
    """
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=target_se,
        max_evaluations=max_evaluations,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
        backend=backend,
        executor=executor,
        checkpoint=checkpoint,
        method="importance",
    ) as job:
        return job.finished_or_not("importance", lambda: _weighted(job, "importance", idata, reference))


@in_turn
def bridge(
    model: pm.Model | None = None,
    *,
    idata: compat.Trace,
    proposal: str = "warp3",
    check_modes: bool = True,
    target_se: float = _BRIDGE_TARGET_SE,
    reference: Any = None,
    prior: Any = None,
    allow_improper: bool = False,
    backend: str | None = None,
    executor: Executor | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate log Z from a trace, by Meng and Wong's bridge between the posterior p/Z and a proposal q.

    Z = E_q[p h] / E_posterior[q h], with the h of least variance. Each third of the trace is bridged to a
    proposal fitted to another third, and the error counts the chains' autocorrelation. For a discrete
    energy the bridge joins short annealing runs to their reverses from the trace; ``proposal`` and
    ``check_modes`` then play no part.

    Parameters
    ----------
    idata
        A trace from PyMC, nutpie or NumPyro, or one read from a file, with every free variable.
    proposal
        ``"warp3"``, a normal bridged to the posterior averaged with its mirror image, or ``"normal"``.
    check_modes
        Search the density from a broad start for mass that the trace missed. This is most of the time
        taken; without it, a trace that sits in one of several modes goes unnoticed.
    target_se
        The trace limits the error, so this only sets the point past which the result is flagged.
    reference
        The user's own proposal, in place of a fitted one; or ``"flow"``, which is trained on the first
        quarter of each chain and bridged to the rest.

    The other parameters are those of `estimate_z`.

    Examples
    --------
    >>> pz.bridge(model, idata=pm.sample(model=model))
    """
    one_of("proposal", proposal, PROPOSALS)
    if idata is None:
        raise InputError("bridge needs a trace as idata=. Without one, use pz.ais.")
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=target_se,
        max_evaluations=MAX_EVALUATIONS,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
        backend=backend,
        executor=executor,
    ) as job:
        if job.is_discrete and reference is None:
            field, states, effort = job.units.field, job.states(idata), job.remaining_effort()
            return job.evidence(discrete_bridge.bridged(field, states, effort, job.rng))
        trace, chosen = job.trace(idata), job.reference(reference) or proposal
        effort = job.remaining_effort()
        found = explore(job.integrand, job.rng, trace.flat) if check_modes else None
        return job.evidence(
            _against_series(job, bridged(job.integrand, trace, chosen, effort, found, job.rng))
        )


@in_turn
def exact(
    model: pm.Model | None = None,
    *,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = 0,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Compute log Z by adaptive quadrature in one or two continuous dimensions, or by enumeration.

    For quadrature, ``se`` is the larger of its own error bound and the gap between two sets of nodes. The
    seed only steers the search that places them, and the posterior draws.

    Enumeration takes a model whose variables all have finitely many values, and makes no draws. It sums up
    to 2^28 states of a general energy; an `Ising` model with up to 32 units in each connected part of its
    2-core, so a tree of any size; and an `RBM` over its smaller layer, up to 784 × 25. More is refused.
    One or two counts are summed as a series, out to 2^48.

    The parameters are those of `estimate_z`.

    Examples
    --------
    >>> pz.exact(well).log_z
    """
    with job_for(
        model,
        prior=prior,
        allow_improper=allow_improper,
        target_se=_TARGET_SE,
        max_evaluations=MAX_EVALUATIONS,
        random_seed=random_seed,
        cores=cores,
        progressbar=progressbar,
    ) as job:
        if head := first_counts(job.plain_space):
            return job.evidence(by_series(head)[0])
        if all(has_few_values(rv, job.prior_space) for rv in job.prior_space.model.free_RVs):
            return job.evidence(discrete.summed(job.units.field))
        require_reach(
            job.prior_space.names, [value.name for value in job.prior_space.model.discrete_value_vars]
        )
        job.remaining_effort()
        return job.evidence(by_quadrature(job.integrand, job.rng))
