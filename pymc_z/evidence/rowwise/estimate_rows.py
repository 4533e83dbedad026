"""`estimate_rows`: the evidence of each row of a latent-variable model."""

import math
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.limits import of_limit, of_limits
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.diagnostics.rows import CHECKS, HARDER, UNDEFINED, worst_faults
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.errors import InputError, positive_number, quoted
from pymc_z.evidence.driver import Effort
from pymc_z.evidence.rowwise.integrals import Integrals, integrate
from pymc_z.evidence.rowwise.starts import start_for
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.audit import Audit, audit, with_whole_data
from pymc_z.graph.priors.repairs import repaired
from pymc_z.graph.rowwise.model import RowModel
from pymc_z.graph.space import Space, model_in_use
from pymc_z.results.row_evidence import RowEvidence
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Flags
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

_NO_DENSITY = Problem(
    "zero_density",
    "no point with any density was found, so the data may be impossible.",
    "Check them against the likelihood's support, or give a reference= that lies where the density is.",
)


@serialised
def estimate_rows(
    model: pm.Model | None = None,
    *,
    reference: Any = None,
    prior: Any = None,
    target_se: float = 0.02,
    max_evaluations: int = 2_000_000,
    max_seconds: float | None = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> RowEvidence:
    """Estimate log p(xᵢ) = log ∫ p(xᵢ | zᵢ) p(zᵢ) dzᵢ for every row i of a model, in one run.

    Each row is annealed, as in `ais`, from a heavy-tailed reference fitted to its own posterior, through as
    many temperatures as it needs: often one, which is importance sampling. A search and pilots choose the
    settings, and the final run holds them fixed, so each row's weights have mean p(xᵢ).

    Parameters
    ----------
    model
        A model of all the rows. Every free variable, observed variable and potential has them on its first
        axis, and no row's density may depend on another's latent values; fix shared parameters with `pm.do`.
        A row may have up to 128 continuous latent values, and discrete ones with up to 64 joint states.
    reference
        A guess at the posteriors, such as an encoder's ``pm.Normal.dist(mu, sd)``, or a dict of them by
        variable. Part of the search starts there, unless the variable's prior scale is itself latent.
    prior
        The potentials that belong to each row's prior, as in `estimate_z`. A constraint beside data needs it.
    target_se
        The standard error wanted of each row's log Z.
    max_evaluations
        Of the density, for each row and each of its discrete states. The search may take a few thousand more.
    max_seconds
        A limit on the whole call's wall time, compiling aside, which the rows share. Any row that it, or
        Ctrl-C, leaves unreached is NaN and flagged.
    random_seed, cores, progressbar
        As in `pm.sample`. A seed gives the same result on any number of cores.

    Returns
    -------
    RowEvidence
        Arrays ``log_z``, ``se``, ``ess`` and ``pareto_k``, shaped (rows,); ``mean`` and ``mean_se``;
        ``reliable`` and ``problems``; and ``summary()``, a DataFrame with a verdict for each row.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pm.Normal("z", shape=(len(X), 8))
    ...     pm.Bernoulli("x", logit_p=decoder(z), observed=X)
    ...     rows = pz.estimate_rows()
    >>> rows.mean, rows.mean_se
    """
    budget = int(positive_number("max_evaluations", max_evaluations, 2_000_000))
    effort, rng = Effort(positive_number("target_se", target_se, 0.02), budget), generator(random_seed)
    repair = repaired(with_whole_data(model_in_use(model)))
    model = repair.model
    with threads(cores), limits.limited(max_seconds, counted=False), progress.showing(progressbar):
        progress.stage("Compiling the model")
        with limits.compiling():
            space = Space(model, integrable=False)
            rows = RowModel(space)
            target = rows.target(model.basic_RVs + model.potentials)
            masses, start = _audited(space, prior), start_for(space, rows, reference, rng)
        shared_out = effort.aiming_at(effort.target_se * (math.sqrt(0.5) if masses.factors else 1.0))
        progress.stage("Annealing the rows", rows.count * len(rows.states))
        found = integrate(rows, target, start, shared_out, 0.5 if masses.factors else 1.0, rng)
        known = {name: log_mass / rows.count for name, log_mass in masses.log_masses.items()}
        notes = repair.notes + [
            f"The density of {name!r} has log mass {log_mass:.4f} in each row, which was subtracted."
            for name, log_mass in known.items()
        ]
        found = found._replace(log_z=found.log_z - sum(known.values()))
        if masses.factors:
            named = [p for p in model.potentials if any(p in factor.terms for factor in masses.factors)]
            with limits.compiling(), limits.lifted():
                target = rows.target(model.free_RVs + named)
            progress.stage("Normalising the rows' priors", rows.count * len(rows.states))
            mass = integrate(rows, target, start, shared_out, 1.0, rng)
            left = mass.log_z - sum(known.get(rv.name, 0.0) for rv in model.free_RVs)
            log_z, se = found.log_z - np.where(np.isinf(left), 0.0, left), np.hypot(found.se, mass.se)
            k = np.fmax(found.pareto_k, mass.pareto_k)
            found = Integrals(log_z, se, found.ess, k, worst_faults(np.array([found.faults, mass.faults])))
            labels = ", ".join(factor.label for factor in masses.factors)
            notes.append(
                f"The log mass of the prior of {labels} was estimated in each row, as {left.mean():.3f} on "
                "average, and subtracted."
            )
        if np.isnan(found.log_z).all():
            limits.Stop().give_up()
        return _judged(found, effort.target_se, _labels(model, rows.count), notes, masses.problems)


def _audited(space: Space, prior: Any) -> Audit:
    model = space.model
    if improper := [rv.name for rv in model.free_RVs if prior_kinds.is_improper(rv)]:
        raise InputError(
            f"The prior of {quoted(improper)} is improper, so each row's evidence is fixed only up to an "
            "arbitrary constant. Give it a proper prior."
        )
    masses = audit(space, prior, False)
    for factor in masses.factors:
        if factor.parents:
            raise InputError(
                f"PyMC's density for {factor.label} may not have mass 1, and its mass may change with "
                f"{quoted(parent.name for parent in factor.parents)}. Use one of PyMC's own distributions "
                "with its default transform, or a non-centred form."
            )
    return masses


def _labels(model: pm.Model, count: int) -> pd.Index:
    for rv in model.observed_RVs + model.free_RVs:
        if dim := model.named_vars_to_dims.get(rv.name, [None])[0]:
            labels = model.coords.get(dim)
            # After pm.set_data a dim's labels may no longer fit.
            index = pd.Index(labels if labels is not None and len(labels) == count else range(count))
            return index if isinstance(index, pd.MultiIndex) else index.rename(dim)
    return pd.RangeIndex(count, name="row")


def _judged(
    found: Integrals, target_se: float, labels: pd.Index, notes: list[str], of_all_rows: list[Problem]
) -> RowEvidence:
    empty, unreached, limit = np.isinf(found.log_z), np.isnan(found.log_z), thresholds.IMPRECISION * target_se
    imprecise = (
        ~(found.se <= limit) & np.isnan(found.faults[:, :UNDEFINED]).all(axis=1) & np.isfinite(found.log_z)
    )
    cause = f"the standard error is well above target_se={target_se:g}."
    checks = _NO_DENSITY, *CHECKS, Problem("imprecise", cause, HARDER, limit=limit)
    failed = np.column_stack([empty, ~np.isnan(found.faults), imprecise])
    values = np.column_stack([found.log_z, found.faults, found.se])
    problems = [
        Problem(check.code, f"In {_which(rows, labels)}, {check.cause}", check.remedy, value[0], check.limit)
        for check, rows, column in zip(checks, failed.T, values.T, strict=True)
        if (value := column[rows]).size
    ]
    shared = of_all_rows + of_compiled_code()
    problems += [of_limit(f"before {_which(unreached, labels)} had an estimate")] if unreached.any() else []
    problems += of_limits(problems)
    sound = ~failed.any(axis=1) & ~unreached & (not shared)
    result = RowEvidence(
        *found[:3], (*problems, *shared), tuple(notes), pareto_k=found.pareto_k, _sound=sound, _labels=labels
    )
    warn_unreliable(result.problems, "Some rows' estimates of log Z are not reliable.")
    return result


def _which(rows: Flags, labels: pd.Index) -> str:
    count, first = int(rows.sum()), quoted(labels[rows][:3].tolist())
    return f"row {first}" if count == 1 else f"{count:,} rows ({first}{', …' * (count > 3)})"
