"""What the routes of `sample_posterior` share: the call's settings, and the form of a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z import compat
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.errors import quiet
from pymc_z.graph.space import Space
from pymc_z.posterior.timed import timed_sample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Integers
from pymc_z.runtime.blocks import core_count, threads

EXCHANGE_SHARE = 0.8  # of the time left; its checks simulate too
_MOST_FOR_A_DENSE_METRIC = 10

Sample = Callable[..., compat.Trace]
"""From a model, its initvals and settings for `pm.sample`, to a trace."""


@dataclass
class Sampler:
    """``settings`` are for `pm.sample`. A route's own override them, and the user's ``options`` those."""

    settings: dict[str, Any]
    options: dict[str, Any]
    initvals: Any
    inner_steps: int | None
    rng: np.random.Generator
    cores: int | None
    differences: list[Problem] = field(default_factory=list)
    """Between the compiled code and PyTensor's."""

    @property
    def first_initvals(self) -> Any:
        return (
            self.initvals[0] if isinstance(self.initvals, list | tuple) and self.initvals else self.initvals
        )

    def sample(self, model: pm.Model, starts: Any, **own: Any) -> compat.Trace:
        running = {"random_seed": self.rng, "cores": min(core_count(self.cores), self.settings["chains"])}
        settings = self.settings | running | own | self.options
        if not settings.keys() & {"step", "init", "nuts_sampler"} and _suits_a_dense_metric(model):
            settings |= {"init": "jitter+adapt_full", "nuts_sampler": "pymc"}
        with quiet(message="QuadPotentialFullAdapt is an experimental"):
            return timed_sample(model=model, initvals=starts, **settings)

    @contextmanager
    def working(self) -> Iterator[None]:
        """PyMC forks, and draws its own bars, so our threads and bar must be closed while it samples."""
        with threads(self.cores), progress.showing(self.settings["progressbar"]), np.errstate(all="ignore"):
            yield
            self.differences += of_compiled_code()


def _suits_a_dense_metric(model: pm.Model) -> bool:
    """The coefficients of an energy's terms are often strongly correlated."""
    if model.discrete_value_vars:
        return False
    return 1 < Space(model, integrable=False).dim <= _MOST_FOR_A_DENSE_METRIC


@dataclass
class Run:
    """``model`` is the one that was sampled."""

    trace: compat.Trace
    model: pm.Model
    problems: list[Problem] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    added: Callable[["Run", list[str], np.random.Generator], dict[str, xr.Dataset]] | None = None
    """Makes the groups of these names, where ``model`` lacks the energy's true likelihood."""
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    """Any others, which the trace gets last."""
    caveats: list[Problem] = field(default_factory=list)
    """The problems of the log-likelihood alone."""


def pooled(trace: compat.Trace, model: pm.Model) -> dict[str, Any]:
    """The free variables' draws, chain after chain."""
    posterior = compat.trace_groups(trace)["posterior"]
    return {rv.name: np.concatenate(posterior[rv.name].to_numpy()) for rv in model.free_RVs}


def picked(trace: compat.Trace, picks: Integers) -> compat.Trace:
    """With these draws, (chain, draw), in place of each chain's own."""
    groups, within = compat.trace_groups(trace), xr.DataArray(picks, dims=("chain", "kept"))
    for name in "posterior", "sample_stats":
        taken = groups[name].drop_vars("draw").isel(draw=within).rename(kept="draw")
        groups[name] = taken.assign_coords(draw=groups[name]["draw"])
    return compat.make_trace(groups)
