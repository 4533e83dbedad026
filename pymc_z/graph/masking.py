"""One model for all those in which some terms are 0, and its density with the choice among them as an input.

An element that is switched off is 0 in everything that depends on it, as after `pm.do`. It keeps its own
prior, which then integrates to 1. A variable whose scale is switched off equals its location.
"""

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

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.precision import in_double_precision
from pymc_z.graph.flat_graphs import gradient_if_any, never_raising
from pymc_z.graph.layout import Slot, flatten, lay_out
from pymc_z.graph.rebuilding import rebuilt
from pymc_z.graph.space import Space
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched

_LOCATION_SCALE = pm.Normal | pm.StudentT | pm.Cauchy | pm.Laplace | pm.Logistic | pm.Gumbel
_OFF_ZERO = 0.137  # moves the initial point off the zeros that would pass for a term's doing


@dataclass(frozen=True, eq=False)
class Term:
    """``elements`` marks, in each of some variables, what is 0 when the term is out."""

    name: str
    elements: dict[Any, Flags]
    needs: tuple[str, ...] = ()


def _scale_place(rv: Any) -> int | None:
    """Among the inputs of its node. The location, if it has one, comes just before."""
    if isinstance(rv.owner.op, _LOCATION_SCALE | pm.MvNormal | pm.MvStudentT):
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


class Masked:
    """``model`` is a copy with no dims or deterministics, whose ``switches`` choose a submodel.

    A switch is on if all the terms in its row of ``patterns`` are in. ``index`` gives the switch of each
    element of a variable, by name. ``values`` holds, by name, what each variable then stands for.
    """

    def __init__(self, source: pm.Model, terms: Sequence[Term], example: dict[Any, Any]) -> None:
        example = {v: x + _OFF_ZERO if v.dtype.startswith("float") else x for v, x in example.items()}
        self._collapsing = {rv: _collapsing(rv, terms, example) for rv in source.free_RVs}
        self._collapsing = {rv: flags for rv, flags in self._collapsing.items() if flags.any()}
        self._zeroed: dict[Any, Flags] = {}
        for j, term in enumerate(terms):
            for variable, flags in term.elements.items():
                self._zeroed.setdefault(variable, np.zeros((*flags.shape, len(terms)), bool))[..., j] = flags
        either = {v: self._zeroed.get(v, False) | self._collapsing.get(v, False) for v in self._affected}
        rows = [np.reshape(own, (-1, len(terms))) for own in self._all_flags(either)]
        self.patterns: Flags = np.unique(np.concatenate(rows), axis=0)
        self.switches = pytensor.shared(np.ones(len(self.patterns)), shape=(len(self.patterns),))
        self.index = {variable.name: self._index(flags) for variable, flags in either.items()}
        self._raw: dict[Any, Any] = {}
        self._free = set(source.basic_RVs)
        named = [*source.basic_RVs, *source.potentials, *source.deterministics]
        values = dict(zip(named, rebuilt(named, self._rule), strict=True))
        self.values = {old.name: new for old, new in values.items()}
        self.model = self._copy(source, values)

    @property
    def _affected(self) -> list[Any]:
        return list(self._zeroed | self._collapsing)

    def _all_flags(self, either: dict[Any, Any]) -> list[Flags]:
        return [*either.values(), *self._zeroed.values(), *self._collapsing.values()]

    def _index(self, flags: Any) -> Any:
        return np.argmax((flags[..., None, :] == self.patterns).all(axis=-1), axis=-1)

    def is_on(self, index: Any) -> Any:
        """A graph of this shape or, if one switch serves it all, a scalar."""
        own = np.unique(index)
        return (self.switches[int(own[0])] if own.size == 1 else self.switches[pt.constant(index)]) > 0

    def _rule(self, node: Any, inputs: list[Any]) -> list[Any] | None:
        if (old := next((v for v in node.outputs if v in self._free or v in self._zeroed), None)) is None:
            return None
        if old in self._collapsing:
            is_on, place = self.is_on(self._index(self._collapsing[old])), _scale_place(old)
            assert place is not None
            has_location, scale = not isinstance(node.op, ZeroSumNormalRV), inputs[place]
            unit = pt.eye(scale.shape[-1]) if node.op.ndim_supp and has_location else 1.0
            inputs = [
                *inputs[:place],
                pt.switch(is_on, scale, unit).astype(scale.dtype),
                *inputs[place + 1 :],
            ]
        outputs = list(node.op.make_node(*inputs).outputs)
        value = self._raw[old] = outputs[old.index]
        if old in self._collapsing:
            value = pt.switch(is_on, value, inputs[place - 1] if has_location else 0)
        if old in self._zeroed:
            value = pt.switch(self.is_on(self._index(self._zeroed[old])), value, 0)
        outputs[old.index] = old.type.filter_variable(value.astype(old.dtype))
        return outputs

    def _copy(self, source: pm.Model, values: dict[Any, Any]) -> pm.Model:
        model = pm.Model(model=None, check_bounds=source.check_bounds)
        for role in "data_vars", "free_RVs", "observed_RVs", "potentials":
            for old in getattr(source, role):
                new = self._raw[old] if old in self._free else values.get(old, old)
                if new is not old:
                    new = new if old in self._free or new.owner.op == old.owner.op else new.copy()
                    new.name, new.tag = old.name, copy(old.tag)
                getattr(model, role).append(new)
                model.add_named_variable(new)
                if old in self._free:
                    transform, value = source.rvs_to_transforms[old], source.rvs_to_values[old]
                    model.rvs_to_transforms[new], model.rvs_to_values[new] = transform, value
                    model.values_to_rvs[value] = new
                if role == "free_RVs":
                    initval = source.rvs_to_initial_values[old]
                    model.rvs_to_initial_values[new] = None if isinstance(initval, Variable) else initval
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
        model, graphs = space.model, space.graphs
        for slot in space.slots:
            if (index := masked.index.get(slot.name)) is None or slot.name in unnormalised:
                continue
            rv, is_whole = slot.variable, np.unique(index).size == 1
            (log_p,) = graphs.of_x(model.logp([rv], sum=False))
            if is_whole:
                log_p = log_p.sum() + graphs.jacobians.get(rv, 0.0)
            elif (
                log_p.ndim == rv.ndim
                and slot.shape == index.shape
                and (rv in graphs.log_widths) == (rv in graphs.jacobians)
            ):
                log_p = log_p + graphs.log_widths.get(rv, 0.0)
            else:
                continue
            self._terms[rv] = pt.switch(masked.is_on(index), log_p, 0).sum()
            self._switch_of[slot.span] = index.ravel()[0] if is_whole else index.ravel()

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
