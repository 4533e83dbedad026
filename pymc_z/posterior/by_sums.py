"""`sample_posterior` where Z(θ) is a sum in the graph."""

from contextlib import suppress
from functools import partial
from typing import Any

import pymc as pm

from pymc_z import compat
from pymc_z.normalising.model import normalised, refined
from pymc_z.posterior.hierarchies import whitened
from pymc_z.posterior.sampler import Run, Sample, Sampler, pooled
from pymc_z.runtime import limits

_OF_THE_MODELS_VARIABLES = "init", "nuts", "callback", "idata_kwargs"


def run(model: pm.Model, sampler: Sampler) -> Run:
    as_written = sampler.initvals is not None or sampler.options.keys() & _OF_THE_MODELS_VARIABLES
    return checked(model, sampler, sampler.sample if as_written else partial(_whitening, sampler))


def _whitening(sampler: Sampler, model: pm.Model, starts: Any) -> compat.Trace:
    """In better coordinates, for a model with random effects."""
    with sampler.working():
        found = whitened(model, sampler.rng.spawn(1)[0])
    return found.sampled(sampler.sample, model) if found else sampler.sample(model, starts)


def checked(model: pm.Model, sampler: Sampler, sample: Sample) -> Run:
    """If the posterior reaches past what the pilot saw, the nodes are mended and it is sampled again."""
    with sampler.working():
        current = normalised(model)[0]
    trace = sample(current.model, sampler.initvals)
    with limits.lifted():
        problems = current.judged(draws := pooled(trace, model))[1]
    with suppress(limits.LimitReached):  # then the first trace stands, with its problems
        if problems and (better := refined(model, current, draws)) is not current:
            starts = sampler.initvals or {name: v[-1] for name, v in draws.items()}
            current, trace = better, sample(better.model, starts)
            with limits.lifted():
                problems = current.judged(pooled(trace, model))[1]
    return Run(trace, current.model, problems)
