"""Find priors whose parents can put a parameter out of its range, where the density has no mass at all."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import ancestors

from pymc_z.graph.cache import shelf_for
from pymc_z.graph.prior_draws import prior_draws
from pymc_z.graph.space import Space

_POINTS, _MOST_NUMBERS = 2048, 2**22
_CONJUNCTIONS = {"All", "AND", "MakeVector", "DimShuffle", "ScalarFromTensor"}
_STRICT_OPPOSITES = {"GT": pt.lt, "GE": pt.lt, "LT": pt.gt, "LE": pt.gt}


def _kind(variable: Any) -> str:
    op = variable.owner and variable.owner.op
    return type(op.scalar_op if isinstance(op, pt.elemwise.Elemwise) else op).__name__


def _comparisons(condition: Any) -> Iterator[Any]:
    if _kind(condition) in _STRICT_OPPOSITES:
        yield condition
    elif _kind(condition) in _CONJUNCTIONS:
        for part in condition.owner.inputs:
            yield from _comparisons(part)


def _violations(rv: Any, model: pm.Model) -> Iterator[Any]:
    """A scalar for each of PyMC's checks on the parameters that other variables could make fail."""
    value = rv.type()
    with warnings.catch_warnings(action="ignore"):  # of the parents in the graph, which are meant
        log_p = pm.logp(rv, value)
    for variable in ancestors([log_p], blockers=model.basic_RVs):
        if variable.owner and isinstance(variable.owner.op, CheckParameterValue):
            for check in _comparisons(variable.owner.inputs[1]):
                sources = set(ancestors([check], blockers=model.basic_RVs))
                parents = sources.intersection(model.free_RVs)
                if parents and value not in sources:
                    # A continuous parent meets a bound only by underflow, which loses no real mass.
                    continuous = all(np.dtype(parent.dtype).kind == "f" for parent in parents)
                    failed = _STRICT_OPPOSITES[_kind(check)](*check.owner.inputs) if continuous else ~check
                    yield failed.any()


def out_of_range(space: Space, candidates: list[Any]) -> list[Any]:
    """Those of ``candidates`` that fail a check somewhere in a sample much wider than the prior."""
    model = space.model
    checks = shelf_for(model).for_structure(
        ("range checks", *candidates),
        lambda: [(rv, failed) for rv in candidates for failed in _violations(rv, model)],
    )
    if not checks:
        return []
    with warnings.catch_warnings(action="ignore"):  # a variable with no draws is all NaN
        low, high = np.nanquantile(prior_draws(space), [0.1, 0.9], axis=0)
    points = int(np.clip(_MOST_NUMBERS // space.dim, 16, _POINTS))
    known, noise = high > low, np.random.default_rng(0).normal(size=(points, space.dim))
    x = np.where(known, (low + high) / 2, space.initial) + np.where(known, high - low, 1.0) * noise
    failures = space.natural_function([failed for _, failed in checks])[0](x)[1]
    return [rv for (rv, _), column in zip(checks, failures.T, strict=True) if (column == 1).any()]
