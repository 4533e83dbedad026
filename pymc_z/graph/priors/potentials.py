"""What a `pm.Potential` seems to be: a constraint, or a likelihood whose data PyMC cannot see."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_z.diagnostics import thresholds
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.priors.prior_draws import wide_draws
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats

_WIDTHS = np.geomspace(0.03, 30, 16)  # in many dimensions, a wide sample misses what a narrow one meets


def mark_as_prior(potential: Any, given: Iterable[str] = ()) -> None:
    """As if ``prior=`` named it. Its mass must not depend on the variables that are ``given``."""
    potential.tag.prior_given = frozenset(given)


def given_in_prior(potential: Any) -> frozenset[str] | None:
    """None unless it is marked."""
    return getattr(potential.tag, "prior_given", None)


def is_constraint(space: Space, potential: Any) -> bool:
    """Whether it rules some values out and is the same at all the others. Its values say so, not its code."""

    def judge() -> bool:
        if not _has_only_jumps(_near_the_start(space, potential)):  # most are settled with nothing compiled
            return False
        x = np.vstack([space.initial, space.initial + 1e-9, wide_draws(space, _WIDTHS)])
        values = space.heights([potential]).log_density(x)
        finite = values[np.isfinite(values)]
        levels = np.unique(finite)
        rules_out = np.isneginf(values).any() or (levels.size and np.ptp(levels) >= thresholds.RULED_OUT)
        # Every step of a very steep likelihood is a jump too, but none of its values comes twice.
        return bool(rules_out and _has_only_jumps(finite) and levels.size <= max(finite.size / 2, 1))

    return space.kept(("is constraint", potential), judge)


def _has_only_jumps(values: Floats) -> bool:
    levels = np.unique(values[np.isfinite(values)])
    steps = np.diff(levels)
    return bool(np.all((steps >= thresholds.RULED_OUT) | (steps <= 1e-13 * np.abs(levels[1:]))))


def _near_the_start(space: Space, potential: Any) -> Floats:
    """At pairs of close points, between which anything smooth takes a small step."""
    noise = np.random.default_rng(0).normal(size=(2, space.dim))
    points = space.examples_at(space.initial + np.vstack([0.3 * noise, 0.30001 * noise]))
    values = np.full(len(points), -np.inf)
    for i, point in enumerate(points):
        try:
            values[i] = np.sum(interpret([potential], point)[0], dtype=float)
        except Exception:  # a failed check, or a user's Op, has its own way of saying that there is no value
            continue
    return values


def numbers_in(model: pm.Model, term: Any) -> list[Any]:
    """The constants and the `pm.Data` that a term reads, other than through a random variable."""
    inputs = ancestors([term], blockers=[rv for rv in model.basic_RVs if rv is not term])
    fixed = [v for v in inputs if isinstance(v, Constant | SharedVariable)]
    held = [v for v in fixed if isinstance(v.type, pt.TensorType)]
    return [np.asarray(value) for value in interpret(held)]


def declares_data(model: pm.Model, potential: Any) -> bool:
    """Whether it reads a `pm.Data`, or a distribution's log density, as a likelihood would."""
    return any(
        v in model.data_vars or (v.owner and isinstance(v.owner.op, CheckParameterValue))
        for v in ancestors([potential], blockers=model.basic_RVs)
    )


def holds_an_array(model: pm.Model, potential: Any) -> bool:
    return any(values.size > 1 for values in numbers_in(model, potential))
