"""Find priors whose parents can put a parameter out of its range, where the density has no mass at all."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import ancestors

from pymc_z.graph.cache import cache_for
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.priors.prior_draws import wide_draws
from pymc_z.graph.priors.wrappers import op_name, with_siblings
from pymc_z.graph.space import Space

_CONJUNCTIONS = {"All", "AND", "MakeVector", "DimShuffle", "ScalarFromTensor"}
_STRICT_OPPOSITES = {"GT": pt.lt, "GE": pt.lt, "LT": pt.gt, "LE": pt.gt}


def _comparisons(condition: Any) -> Iterator[Any]:
    if op_name(condition) in _STRICT_OPPOSITES:
        yield condition
    elif op_name(condition) in _CONJUNCTIONS:
        for part in condition.owner.inputs:
            yield from _comparisons(part)


def _violations(rv: Any, model: pm.Model) -> Iterator[Any]:
    """A scalar for each of PyMC's checks on the parameters that other variables could make fail."""
    # pm.logp would copy the parents of a wrapper, such as a random walk, and so lose sight of them.
    value, log_p = model.rvs_to_values[rv], model.logp(with_siblings(rv, model), jacobian=False, sum=False)
    for variable in ancestors(log_p):
        if variable.owner and isinstance(variable.owner.op, CheckParameterValue):
            for check in (c for condition in variable.owner.inputs[1:] for c in _comparisons(condition)):
                parents = set(ancestors([check])).intersection(model.value_vars)
                if parents and value not in parents:
                    # A continuous parent meets a bound only by underflow, which loses no real mass.
                    continuous = all(map(is_real, parents))
                    failed = _STRICT_OPPOSITES[op_name(check)](*check.owner.inputs) if continuous else ~check
                    yield failed.any()


def out_of_range(space: Space, candidates: list[Any]) -> list[Any]:
    """Those of ``candidates`` that fail a check somewhere in a sample much wider than the prior."""
    model = space.model
    checks = cache_for(model).for_structure(
        ("range checks", *candidates),
        lambda: [(rv, failed) for rv in candidates for failed in _violations(rv, model)],
    )
    if not checks:
        return []
    x = wide_draws(space)
    build = partial(space.graphs.natural, model, [failed for _, failed in checks])
    failures = space.compiled(("range failures", *candidates), build, len(checks))(x)[1]
    return [rv for (rv, _), column in zip(checks, failures.T, strict=True) if (column == 1).any()]
