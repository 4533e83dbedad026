"""An energy's log Z, its normalised likelihood and its draws, as graphs of its parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from pymc_z.errors import InputError
from pymc_z.graph.energy_ops import EnergyFunction
from pymc_z.montecarlo.discrete.field import all_states
from pymc_z.montecarlo.discrete.structures import IsingStructure, RbmStructure
from pymc_z.normalising.rules import MOST, Rule
from pymc_z.normalising.staleness import Snapshot
from pymc_z.objectives._rows import over_rows

_LARGEST_OUTER_SHARE, _RAMP = 0.01, 1000.0
_FEWEST_NODES = 1.4
_BEYOND_THE_NODES = (
    "At these parameters the energy has mass beyond its nodes, or between them, as they were placed about "
    "the data. It cannot be drawn from. Give it those values in a pz.Energy with no data, and sample that."
)
_STALE = (
    "The data have changed since pz.normalised_model placed its nodes for Z. Call pm.set_data on the "
    "original model, and make a new normalised model from that."
)


def for_each_row(
    function: Callable[..., Any], energy: EnergyFunction, parameters: Sequence[Any], *batches: Any
) -> Any:
    """``function(*row, *parameters)`` for each row of ``batches``, with that row's own parameters."""
    count, places = batches[0].shape[0], [i for i, flag in enumerate(energy.by_row or ()) if flag]
    own = [pt.broadcast_to(parameters[i], (count, *tuple(parameters[i].shape)[1:])) for i in places]

    def of_row(*row: Any) -> Any:
        given = dict(enumerate(parameters)) | dict(zip(places, row[len(batches) :], strict=True))
        return function(*row[: len(batches)], *given.values())

    return over_rows(of_row, *batches, *own)


def _bits(count: int, low: int) -> Any:
    """(states, units), with the last unit changing fastest."""
    return np.where(all_states(np.full(count, 2))[::-1].T, 1.0, low)


def _smaller_layer(structure: RbmStructure, W: Any, b: Any, c: Any) -> tuple[Any, Any, Any]:
    """Its states, its biases, and the other layer's inputs in each state."""
    if structure.visible <= structure.hidden:
        return (x := _bits(structure.visible, 0)), b, c + x @ W
    return (x := _bits(structure.hidden, 0)), c, b + x @ W.T


def _ising_table(structure: IsingStructure, h: Any, J: Any) -> Any:
    """By the two halves of the units, so that the states cost one matrix product and are never stored."""
    size, (first, second), cut = (
        structure.graph.size,
        np.sort(structure.graph.edges).T,
        structure.graph.size // 2,
    )
    upper, h = pt.zeros((size, size))[first, second].set(J), h.ravel()
    a, b = _bits(cut, structure.low), _bits(size - cut, structure.low)
    own = [
        x @ h[s] + (x * (x @ upper[s, s])).sum(axis=1) for x, s in ((a, slice(cut)), (b, slice(cut, None)))
    ]
    return (own[0][:, None] + own[1] + a @ upper[:cut, cut:] @ b.T).ravel()


def log_terms(rule: Rule, energy: EnergyFunction, *parameters: Any) -> Any:
    """For one row's parameters, the logs of the terms that add up to Z."""
    if isinstance(rule.structure, IsingStructure) and rule.dim > 1:
        return _ising_table(rule.structure, *parameters)
    if isinstance(rule.structure, RbmStructure):
        x, biases, inputs = _smaller_layer(rule.structure, *parameters)
        return x @ biases + pt.softplus(inputs).sum(axis=1)
    x, (points, log_weights, _) = energy.inputs[0], rule.nodes()
    nodes = pt.constant(points.reshape(-1, *x.type.shape).astype(x.dtype))
    terms = log_weights - over_rows(lambda point: energy.at(point, *parameters), nodes)
    return pt.switch(pt.isnan(terms), -np.inf, terms)  # far out, an energy may overflow


def log_z(rule: Rule, energy: EnergyFunction, *parameters: Any) -> Any:
    """Where the terms have not died away, Z may be infinite, and a steep ramp is added.

    A wall would stall an optimiser's line search.
    """
    terms = log_terms(rule, energy, *parameters)
    top = terms.max()
    shares = pt.exp(pt.maximum(terms - top, -200))  # subnormal numbers are very slow
    total = shares.sum()
    result = top + pt.log(total)
    if not rule.is_finite and (outer := np.flatnonzero(rule.nodes()[2])).size:
        result += _RAMP * pt.maximum(shares[outer].sum() / total - _LARGEST_OUTER_SHARE, 0)
    # On too coarse a grid, a peak that narrows between two nodes gains likelihood without end.
    return (
        pt.switch(total > _FEWEST_NODES, result, np.inf)
        if rule.on_trial and not rule.support.step
        else result
    )


def log_z_of_rows(rule: Rule, energy: EnergyFunction, data: Any, parameters: Sequence[Any]) -> Any:
    if not any(energy.by_row or ()):
        return pt.broadcast_to(log_z(rule, energy, *parameters), data.shape[:1])
    return for_each_row(lambda x, *own: log_z(rule, energy, *own), energy, parameters, data)


def _picked(terms: Any, uniform: Any, outer: Any, smooth: bool) -> Any:
    """A node's place; or -1 if the nodes end before the mass does, or miss a ``smooth`` peak."""
    shares = pt.exp(terms - terms.max())
    edges = pt.cumsum(shares)
    place = (
        pt.searchsorted(edges, uniform * edges[-1]) if uniform.ndim else (edges < uniform * edges[-1]).sum()
    )
    place = place.astype("int64")
    place = pt.switch(edges[-1] > _FEWEST_NODES, place, -1) if smooth else place
    return (
        pt.switch(shares[outer].sum() < _LARGEST_OUTER_SHARE * edges[-1], place, -1) if outer.size else place
    )


@dataclass(frozen=True)
class Sums:
    """``rules`` are by the name of each observed energy. They suit the data of any ``snapshot``."""

    rules: Mapping[str, Rule]
    snapshot: Snapshot | None = None

    def log_likelihood(self, energy: EnergyFunction, data: Any, parameters: Sequence[Any]) -> Any:
        if self.snapshot and not self.rules[energy.variable].is_finite:
            data = CheckAndRaise(InputError, _STALE)(data, self.snapshot.holds([data, *parameters]))
        data = pt.specify_shape(data.astype(energy.inputs[0].dtype), (None, *energy.inputs[0].type.shape))
        heights = -for_each_row(energy.at, energy, parameters, data)
        return heights - log_z_of_rows(self.rules[energy.variable], energy, data, parameters)

    def draws(self, energy: EnergyFunction, uniform: Any, parameters: Sequence[Any]) -> Any:
        """A node by its share of Z, then a point in its cell."""
        rule = self.rules[energy.variable]
        rule = rule if rule.support.step else replace(rule, fineness=rule.fineness * (8 // rule.dim**2))
        rule = rule.wider if rule.wider and rule.wider.cost <= MOST else rule
        smooth = not rule.support.step
        outer = np.zeros(0, int) if rule.is_finite else np.flatnonzero(rule.nodes()[2])
        if any(energy.by_row or ()):
            picked = for_each_row(
                lambda u, *own: _picked(log_terms(rule, energy, *own), u, outer, smooth),
                energy,
                parameters,
                uniform[:, 0],
            )
        else:
            picked = _picked(log_terms(rule, energy, *parameters), uniform[:, 0], outer, smooth)
        picked = CheckAndRaise(InputError, _BEYOND_THE_NODES)(picked, (picked >= 0).all())
        if isinstance(rule.structure, RbmStructure) and rule.structure.visible > rule.structure.hidden:
            return uniform[:, 1:] < pt.sigmoid(_smaller_layer(rule.structure, *parameters)[2][picked])
        columns, sizes = [], [len(nodes) for nodes, _ in rule.axes]
        for j, (nodes, log_widths) in enumerate(rule.axes):
            index = picked // math.prod(sizes[j + 1 :]) % sizes[j]
            offset = (
                0 if rule.support.step else pt.constant(np.exp(log_widths))[index] * (uniform[:, 1 + j] - 0.5)
            )
            columns.append(pt.constant(nodes)[index] + offset)
        return rule.support.from_real(pt.stack(columns, axis=1))
