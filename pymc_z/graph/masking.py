"""One model for all those in which some terms are 0, and its density with the choice among them as an input.

An element that is switched off is 0 in everything that depends on it, as after `pm.do`. It stays a free
variable, whose prior integrates to 1. Under a joint normal prior, the other elements are conditioned on its
0. A variable whose scale is switched off equals its location.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_z.errors import InputError
from pymc_z.graph import elements
from pymc_z.graph.closures import is_users_distribution
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.precision import in_double_precision
from pymc_z.graph.flat_graphs import gradient_if_any, never_raising
from pymc_z.graph.layout import Slot, as_type_of, flatten, lay_out
from pymc_z.graph.rebuilding import rebuilt
from pymc_z.graph.rewriting import replaced
from pymc_z.graph.space import Space
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched

_OFF_ZERO = 0.137  # moves the initial point off the zeros that would pass for a term's doing


@dataclass(frozen=True, eq=False)
class Term:
    """``elements`` marks, in each of some variables, what is 0 when the term is out."""

    name: str
    elements: dict[Any, Flags]
    needs: tuple[str, ...] = ()


def _scale_place(rv: Any) -> int | None:
    """Among the inputs of its node. The location, if it has one, comes just before."""
    if isinstance(rv.owner.op, (*elements.LOCATION_SCALE, pm.LogNormal, pm.MvNormal, pm.MvStudentT)):
        return len(rv.owner.inputs) - 1
    return 2 if isinstance(rv.owner.op, ZeroSumNormalRV) else None


def _collapsing(rv: Any, terms: Sequence[Term], example: dict[Any, Any]) -> Flags:
    """The elements whose scale is 0 when each term is out, (*shape, terms)."""
    found = np.zeros((*np.shape(example[rv]), len(terms)), bool)
    if (place := _scale_place(rv)) is None:
        return found
    scale, op = rv.owner.inputs[place], rv.owner.op
    sources = set(ancestors([scale], blockers=list(example)))
    for j, term in enumerate(terms):
        if own := [variable for variable in term.elements if variable in sources]:
            values = zip(own, interpret(own, example), strict=True)
            zeroed = {v: np.where(term.elements[v], 0, value).astype(v.dtype) for v, value in values}
            with np.errstate(all="ignore"):
                is_zero = interpret([scale], example | zeroed)[0] == 0
            found[..., j] = is_zero.all() if op.ndim_supp else is_zero
    return found


def _location(op: Any, inputs: list[Any]) -> Any:
    if isinstance(op, ZeroSumNormalRV):
        return 0
    return pt.exp(inputs[-2]) if isinstance(op, pm.LogNormal) else inputs[-2]


def _is_joint(rv: Any, model: pm.Model, zeroed: Flags) -> bool:
    """Whether some elements can go out while others stay, whose prior then changes."""
    op, by_element = rv.owner.op, zeroed.reshape(-1, zeroed.shape[-1])
    if rv not in model.free_RVs or np.all(by_element == by_element[0]) or elements.are_independent(rv, model):
        return False
    if is_users_distribution(op) and not op.ndim_supp and not model.rvs_to_transforms[rv]:
        return False
    is_normal = isinstance(op, pm.MvNormal) and not model.rvs_to_transforms[rv]
    if is_normal or (isinstance(op, ZeroSumNormalRV) and op.ndim_supp == 1):
        return True
    raise InputError(
        f"The elements of {rv.name!r} have a joint prior that is not normal, so it is not known what the others' "
        f"prior is when one is 0. Make it one term, as in terms={{{rv.name!r}: {rv.name!r}}}, or give its "
        "elements priors of their own."
    )


def _given_zeros(mean: Any, covariance: Any, is_on: Any) -> list[Any]:
    """A normal's parameters given that the elements which are off are 0. Those become standard normal."""
    on = is_on.astype(covariance.dtype)
    off, unit = 1 - on, pt.eye(on.shape[-1], dtype=on.dtype)
    rows = off[..., None] * covariance
    gain = pt.linalg.solve(rows * off[..., None, :] + unit * on[..., None], rows, b_ndim=2)
    left = covariance - pt.matrix_transpose(rows) @ gain
    mean = on * (mean - (gain * mean[..., None]).sum(axis=-2))
    return [mean, left * on[..., None] * on[..., None, :] + unit * off[..., None]]


class Masked:
    """``model`` is a copy with no dims or deterministics, whose ``switches`` choose a submodel.

    A switch is on if all the terms in its row of ``patterns`` are in. By name, ``index`` gives the switch of
    each element of a variable, and ``values`` what each variable of the source then stands for. Those that
    are ``joint`` are conditioned.
    """

    def __init__(self, source: pm.Model, terms: Sequence[Term], example: dict[Any, Any]) -> None:
        example = {v: x + _OFF_ZERO if v.dtype.startswith("float") else x for v, x in example.items()}
        collapsing = {rv: _collapsing(rv, terms, example) for rv in source.free_RVs}
        collapsing, zeroed = {rv: own for rv, own in collapsing.items() if own.any()}, dict[Any, Flags]()
        for j, term in enumerate(terms):
            for variable, flags in term.elements.items():
                zeroed.setdefault(variable, np.zeros((*flags.shape, len(terms)), bool))[..., j] = flags
        self.joint = {v.name for v, flags in zeroed.items() if _is_joint(v, source, flags)}
        either = {v: zeroed.get(v, False) | collapsing.get(v, False) for v in zeroed | collapsing}
        kinds = either, zeroed, collapsing
        rows = [np.reshape(flags, (-1, len(terms))) for kind in kinds for flags in kind.values()]
        self.patterns: Flags = np.unique(np.concatenate(rows), axis=0)
        self.switches = pytensor.shared(np.ones(len(self.patterns)), shape=(len(self.patterns),))
        self.index, self._zeroed, self._collapsing = (
            {variable.name: self._index(flags) for variable, flags in kind.items()} for kind in kinds
        )
        self._raw: dict[Any, Any] = dict.fromkeys([*source.basic_RVs, *zeroed])
        named = [*source.basic_RVs, *source.potentials, *source.deterministics]
        values = zip(named, rebuilt(named, self._rule), strict=True)
        self.values = {old.name: new for old, new in values}
        self.model = self._copy(source)

    def _index(self, flags: Any) -> Any:
        return np.argmax((flags[..., None, :] == self.patterns).all(axis=-1), axis=-1)

    def is_on(self, index: Any) -> Any:
        """A graph of this shape or, if one switch serves it all, a scalar."""
        own = np.unique(index)
        return (self.switches[int(own[0])] if own.size == 1 else self.switches[pt.constant(index)]) > 0

    def _rule(self, node: Any, inputs: list[Any]) -> list[Any] | None:
        if (old := next((v for v in node.outputs if v in self._raw), None)) is None:
            return None
        name, op, own = old.name, node.op, list(inputs)
        if name in self._collapsing and (place := _scale_place(old)):
            scale = inputs[place]
            unit = pt.eye(scale.shape[-1]) if isinstance(op, pm.MvNormal | pm.MvStudentT) else 1
            own[place] = pt.switch(self.is_on(self._collapsing[name]), scale, unit).astype(scale.dtype)
        if name in self.joint and isinstance(op, pm.MvNormal):
            own[-2:] = _given_zeros(own[-2], own[-1], self.is_on(self.index[name]))
        outputs = list(op.make_node(*own).outputs)
        value = self._raw[old] = outputs[old.index]
        if name in self.joint and isinstance(op, ZeroSumNormalRV):
            on = self.is_on(self._zeroed[name])
            value = value - (value * on).sum(-1, keepdims=True) / pt.maximum(on.sum(-1, keepdims=True), 1)
        if name in self._collapsing:
            value = pt.switch(self.is_on(self._collapsing[name]), value, _location(op, inputs))
        if name in self._zeroed:
            value = pt.switch(self.is_on(self._zeroed[name]), value, 0)
        outputs[old.index] = as_type_of(old, value)
        return outputs

    def _copy(self, source: pm.Model) -> pm.Model:
        """It shares the source's data, value variables and transforms, and changes none of them."""
        model = pm.Model(model=None, check_bounds=source.check_bounds)
        copies = {rv: self._raw[rv] for rv in source.basic_RVs}
        copies |= {old: self.values[old.name].copy() for old in source.potentials}
        for old, new in copies.items():
            new.name, new.tag = old.name, copy(old.tag)
        for role in "data_vars", "free_RVs", "observed_RVs", "potentials":
            for old in getattr(source, role):
                getattr(model, role).append(copies.get(old, old))
                model.add_named_variable(copies.get(old, old))
        for old in source.basic_RVs:
            transform, value = source.rvs_to_transforms[old], source.rvs_to_values[old]
            model.create_value_var(copies[old], transform=transform, default_transform=None, value_var=value)
        for old, initval in source.rvs_to_initial_values.items():
            model.rvs_to_initial_values[copies[old]] = None if isinstance(initval, Variable) else initval
        return model

    def switched(self, masks: Flags) -> Floats:
        """From (..., terms), True where a term is in, to (..., switches)."""
        return 1.0 - (~masks @ self.patterns.T)

    def choose(self, mask: Flags) -> None:
        self.switches.set_value(self.switched(mask))


class MaskedSpace:
    """Batched functions of a flat vector of ``space`` followed by the switches.

    The density leaves out the prior of each element that is off, where that is a factor of mass 1, and does
    not then depend on its coordinate. The priors of the variables that are ``unnormalised`` always stay.
    """

    def __init__(self, masked: Masked, space: Space, unnormalised: set[str]) -> None:
        self.masked, self.space = masked, space
        self._terms: dict[Any, Any] = {}
        self._switch_of = np.full(space.dim, -1)
        for slot in space.slots:
            index = masked.index.get(slot.name)
            if index is None or slot.name in unnormalised or (log_p := self._log_prior(slot, index)) is None:
                continue
            self._terms[slot.variable] = log_p.sum()
            self._switch_of[slot.span] = np.resize(index, slot.size)

    def _log_prior(self, slot: Slot, index: Any) -> Any:
        """Of the coordinates of a variable's elements that are on, if that can be told from the rest."""
        model, graphs, rv, is_on = self.space.model, self.space.graphs, slot.variable, self.masked.is_on(index)
        (log_p,), value = model.logp([rv], sum=False), model.rvs_to_values[rv]
        log_widths = graphs.log_widths.get(rv, 0.0)
        if not is_on.ndim:
            return pt.switch(is_on, graphs.of_x([log_p])[0].sum() + graphs.jacobians.get(rv, 0.0), 0)
        if slot.name in self.masked.joint and isinstance(rv.owner.op, pm.MvNormal):
            (log_p,) = replaced([log_p], {value: as_type_of(value, value * is_on)})
            return graphs.of_x([log_p])[0].sum() + pt.switch(is_on, log_widths, math.log(2 * math.pi) / 2).sum()
        if elements.are_independent(rv, model) and (rv in graphs.log_widths or rv not in graphs.jacobians):
            return pt.switch(is_on, graphs.of_x([log_p])[0] + log_widths, 0)
        return None

    def free(self, masks: Flags) -> Flags:
        """The coordinates to integrate over, (models, dim)."""
        return (self.masked.switched(masks)[:, self._switch_of] > 0) | (self._switch_of < 0)

    def inputs(self, x: Floats, masks: Flags) -> Floats:
        switches = self.masked.switched(masks)
        return np.hstack([np.broadcast_to(x, (len(masks), self.space.dim)), switches])

    def _bound(self, value: Any, vector: Any, outputs: int) -> Batched:
        space, switches = self.space, self.masked.switches
        x = pt.tensor("x", shape=(space.dim + len(self.masked.patterns),), dtype="float64")
        cuts = {space.graphs.x: x[: space.dim], switches: x[space.dim :]}
        graphs = clone_replace([value, vector], {v: v.type.filter_variable(cut) for v, cut in cuts.items()})
        probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
        probe = np.append(probe, np.ones(len(self.masked.patterns)))
        return GraphFunction(x, *graphs).bind(probe, outputs, space.pooling_inputs())

    @limits.compiling()
    def density(self) -> Batched | None:
        """With its gradient in the flat vector, or None if it has none."""
        model, graphs = self.space.model, self.space.graphs
        others = [term for term in model.basic_RVs + model.potentials if term not in self._terms]
        log_p = graphs.log_density(model, others) if others else pt.zeros(())
        if self._terms:
            log_p += never_raising(in_double_precision(pt.add(pt.zeros(()), *self._terms.values())))
        gradient, exists = gradient_if_any(log_p, graphs.x)
        return self._bound(log_p, gradient, self.space.dim).counted() if exists else None

    @limits.compiling()
    def natural(self, slots: Sequence[Slot]) -> tuple[Batched, list[Slot]]:
        """A function whose vector holds what these variables of the source stand for, and its layout."""
        values = self.space.model.replace_rvs_by_values([self.masked.values[slot.name] for slot in slots])
        layout = lay_out([slot.variable for slot in slots], [slot.shape for slot in slots])
        return self._bound(
            pt.zeros(()), flatten(self.space.graphs.of_x(values)), layout[-1].span.stop
        ), layout
