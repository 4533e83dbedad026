"""The rate–distortion curve, as users call it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_z.diagnostics.limits import of_limits, of_skipped_checks
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.errors import InputError, quoted
from pymc_z.evidence.driver import drive
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.integrand import integrand_of
from pymc_z.evidence.job import Job, job_for
from pymc_z.evidence.variational.curve_annealing import CurveAnnealing, Search
from pymc_z.evidence.variational.curve_verdict import Point, judge, point_at, without_unknown_errors
from pymc_z.evidence.variational.parts import Split, imputed_jointly, split_of, without_a_prior
from pymc_z.graph.curve_densities import Tempered
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.montecarlo.curve.run import CurveRun
from pymc_z.montecarlo.weights import power_for_size
from pymc_z.results.curve import RateDistortion
from pymc_z.runtime import limits, so_far
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import serialised

_FIRST_OCTAVES, _LAST_OCTAVE = (-30, -5), 1
_NEARLY_THE_PRIOR = 0.7  # the share of its draws that stay effective
_FURTHEST_LOGARITHM = 100
_SEARCH_SHARE, _RUN_SHARE = 0.25, 0.8  # of what the limits leave


@serialised
def rate_distortion(
    model: pm.Model | None = None,
    *,
    betas: Any = None,
    target_se: float = 0.05,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> RateDistortion:
    """Estimate the least distortion that any distribution can have at each rate, from one annealing run.

    Of all q, the one that minimises rate + β distortion is p_β = prior × likelihood^β / Z(β). So the curve is

        D(β) = -E_β log likelihood,    R(β) = KL(p_β ‖ prior) = -log Z(β) - β D(β).

    β = 0 is the prior, and β = 1 the posterior, where log Z(β) is the log evidence. Weighted particles pass
    through every β in turn, with moves fixed by pilots. Separate estimates at 1 and at the last β check them.

    Parameters
    ----------
    betas
        The likelihood's weights, each at least 0. By default, the powers of √2 from where p_β is close to the
        prior, up to 2. That leaves out 0, where a prior as mild as a half-normal scale makes D infinite.
    target_se
        The standard error wanted of each log Z(β).

    The other parameters are those of `estimate_z`. The model needs proper priors and a likelihood.

    Examples
    --------
    >>> curve = pz.rate_distortion(model)
    >>> pz.plot_rate_distortion(curve, points={"ADVI": pz.elbo(approx)})
    """
    wanted = None if betas is None else _checked(betas)
    with (
        job_for(
            model,
            prior=prior,
            allow_improper=True,  # refused below, with remedies that hold here
            target_se=target_se,
            max_evaluations=max_evaluations,
            max_seconds=max_seconds,
            random_seed=random_seed,
            cores=cores,
            progressbar=progressbar,
        ) as job,
        so_far.aside(),
    ):  # its integrals are not the model's Z
        split = _required_split(job)
        family = Tempered(job.space, split.prior, split.likelihood)
        wanted, first = _default_betas(job, family) if wanted is None else (wanted, None)
        curve = _curve(job, split, family, wanted, first)
    warn_unreliable(curve.problems, "This rate–distortion curve is not reliable.")
    return curve


def _checked(betas: Any) -> Floats:
    try:
        values = np.atleast_1d(np.asarray(betas, dtype=float))
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim != 1 or not values.size or not np.all((values >= 0) & (values < np.inf)):
        raise InputError(f"betas must be finite numbers, each at least 0; got {betas!r}. Try [0.01, 0.1, 1].")
    return np.unique(values)


def _required_split(job: Job) -> Split:
    if imputed := imputed_jointly(job):
        raise InputError(
            f"A rate is measured from the prior, and the missing values {quoted(imputed)} have none apart "
            "from the likelihood. Give the observed values their marginal distribution."
        )
    if loose := without_a_prior(job):
        raise InputError(
            f"A rate is measured from the prior, and {quoted(loose)} has no proper one. Give it one; or, if "
            "an Energy or a pm.Potential is its prior, name that in prior=."
        )
    if not (split := split_of(job)).likelihood:
        raise InputError(
            "The model has no likelihood, so it has no distortion. Add an observed variable, or a "
            "pm.Potential that prior= does not name."
        )
    return split


def _searched(job: Job, family: Tempered, beta: float) -> Search:
    integrand = replace(integrand_of(family.space(beta)), target=family.target(beta, beta))
    with limits.share(_SEARCH_SHARE):
        return Search(integrand, explore(integrand, job.rng))


def _default_betas(job: Job, family: Tempered) -> tuple[Floats, Search]:
    """With the search at the first of them."""
    x = prior_draws(space := family.space(0.0))
    x = np.where(np.isnan(x), space.initial + job.rng.standard_normal(x.shape), x)
    log_likelihoods = family.log_likelihoods(x, 0.0)
    first = power_for_size(log_likelihoods, _NEARLY_THE_PRIOR * np.isfinite(log_likelihoods).sum())
    lowest = int(np.clip(math.floor(math.log2(first)), *_FIRST_OCTAVES))
    for octave in [*range(lowest, _FIRST_OCTAVES[1], 3), _FIRST_OCTAVES[1]]:
        integrand, found = search = _searched(job, family, 2.0**octave)
        if not np.any(np.abs(found.x[:, integrand.transformed]) > _FURTHEST_LOGARITHM):
            break
    if octave > lowest:
        job.notes.append(
            f"The curve begins at β = {2.0**octave:.3g}, as below that a vague prior spreads its variable "
            "towards the limits of floating point."
        )
    return 2.0 ** (np.arange(2 * octave, 2 * _LAST_OCTAVE + 1) / 2), search


def _curve(job: Job, split: Split, family: Tempered, betas: Floats, first: Search | None) -> RateDistortion:
    # The run is checked at the posterior if it passes it, and needs some length.
    marks = np.union1d(betas, [1.0] if betas[0] < 1 < betas[-1] else [])
    marks = marks if marks.size > 1 else np.union1d(marks, marks / 2 if marks[0] else [2.0**-30])
    first = first or _searched(job, family, marks[0])
    later = {beta: _searched(job, family, beta) for beta in marks[1:] if beta in (1, marks[-1])}
    curve = CurveAnnealing(family, marks, {marks[0]: first, **later}, job.rng)
    problems, nodes_se, effort = list[Problem](), 0.0, job.remaining_effort()
    with limits.Stop() as stop:
        with limits.share(_RUN_SHARE):
            problems = drive(curve, effort).problems
        if curve.findings:
            problems, nodes_se = judge(job, family, curve, _points(marks, curve.readings), problems)
    if curve.findings:
        points, shared_se = _points(marks, curve.readings), curve.shared_se()
    else:
        runs = [run for run in effort.runner.runs if isinstance(run.sampler, CurveRun) and run.size > 1]
        if not runs:
            stop.give_up()
        points, shared_se = _points(marks, runs[-1].x), np.zeros(marks.size)
        points = {beta: without_unknown_errors(point) for beta, point in points.items()}
    problems += of_skipped_checks("The curve has not been checked.") if stop else []
    problems += job.correction.problems
    mass_se = np.hypot(shared_se[np.isin(marks, betas)], job.correction.se)
    return RateDistortion(
        table=_table({beta: points[beta] for beta in betas}, split, mass_se, nodes_se),
        problems=(*problems, *of_limits(problems), *of_compiled_code()),
        notes=(*job.notes, *job.correction.notes),
    )


def _points(marks: Floats, readings: Floats) -> dict[float, Point]:
    return {beta: point_at(beta, *rows) for beta, *rows in zip(marks, *readings.T, strict=True)}


def _table(points: dict[float, Point], split: Split, mass_se: Floats, likelihood_se: float) -> pd.DataFrame:
    """With both parts normalised, and with the errors that the weights' spread does not show."""
    table = pd.DataFrame(list(points.values()), index=pd.Index(list(points), name="beta"))
    betas = table.index.to_numpy()
    shift, errors = split.prior_shift * (betas > 0), np.hypot(mass_se * (betas > 0), betas * likelihood_se)
    return table.assign(
        rate=table["rate"] - shift,
        rate_se=np.hypot(table["rate_se"], errors),
        distortion=table["distortion"] - split.likelihood_shift,
        distortion_se=np.hypot(table["distortion_se"], likelihood_se),
        log_z=table["log_z"] + shift + betas * split.likelihood_shift,
        log_z_se=np.hypot(table["log_z_se"], errors),
    )
