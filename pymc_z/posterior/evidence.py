"""The `Evidence` of any model, with an observed energy's Z(θ) summed or estimated."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.errors import InputError, one_of
from pymc_z.evidence.job import job_for
from pymc_z.evidence.methods import best_evidence
from pymc_z.graph.copies import without_energies
from pymc_z.graph.energy_ops import observed_energies
from pymc_z.normalising.model import is_summed
from pymc_z.posterior import reweighted
from pymc_z.posterior.estimated import estimated_evidence
from pymc_z.results import traces
from pymc_z.results.evidence import Evidence
from pymc_z.runtime import limits, progress
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.random import generator

_AIMED_SE = 0.035
_FOR_ONE_INTEGRAL = "reference", "backend", "executor", "checkpoint"


def is_estimated(model: pm.Model, normaliser: str = "auto") -> bool:
    """Whether the model has an observed energy whose Z(θ) is to be estimated, and not summed."""
    if one_of("normaliser", normaliser, ("auto", "exact", "estimated")) == "exact":
        return False
    return bool(observed_energies(model)) and (normaliser == "estimated" or not is_summed(model))


def evidence_of(
    model: pm.Model, normaliser: str = "auto", *, idata: compat.Trace = None, **options: Any
) -> Evidence:
    """The ``options`` are those of `best_evidence`."""
    if not is_estimated(model, normaliser):
        return best_evidence(model, idata=idata, **options)
    for name in _FOR_ONE_INTEGRAL:
        if options.pop(name, None) is not None:
            raise InputError(
                f"{name}= needs a Z that can be summed, as with normaliser='exact'. Leave it out."
            )
    if idata is not None:  # it adds nothing, but a wrong one should not pass in silence
        traces.posterior_draws(idata, model, {})
    return _by_ratios(model, normaliser == "auto", **options)


def _by_ratios(
    model: pm.Model, is_unasked: bool, target_se: float | None, random_seed: Any, **options: Any
) -> Evidence:
    rng = generator(random_seed)
    aimed, accepted = (_AIMED_SE, thresholds.ACCEPTED_SE) if target_se is None else (target_se, target_se)
    own_limits = options.pop("max_seconds", None), options.get("max_evaluations")
    open_job: Any = partial(job_for, target_se=aimed, random_seed=rng, **options)
    with threads(options["cores"]), limits.limited(*own_limits), progress.showing(options["progressbar"]):
        # Bad arguments and improper priors are refused here, before the long work.
        with open_job(without_energies(model)) as job, np.errstate(all="ignore"):
            if reweighted.family_of(model):
                observed = reweighted.observed_in(model)
                return job.finished_or_not(lambda: reweighted.evidence(job, observed, accepted))
        with np.errstate(all="ignore"):
            return estimated_evidence(model, open_job, is_unasked, accepted, rng)
