"""What a statement says of a model: the values that it fixes, and the relations that must hold."""

import datetime
import difflib
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_z.comparison.hypothesis import syntax
from pymc_z.comparison.hypothesis.relations import Relation
from pymc_z.comparison.hypothesis.syntax import Chain, Label, Name, Node, Number, StatementError
from pymc_z.errors import InputError
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.priors.wrappers import op_name
from pymc_z.graph.probes import space_of
from pymc_z.graph.rewriting import variables_read
from pymc_z.runtime.arrays import Floats, Integers

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_MOST_LISTED, _WIDEST_SHOWN = 40, 70


@dataclass
class Reading:
    """``fixed`` has an array for each free variable that it fixes, with NaN where that stays free."""

    fixed: dict[Any, Floats] = field(default_factory=dict)
    relations: list[Relation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Value:
    """Either a ``number``, or a graph; which may be just the flat ``places`` of a named ``variable``."""

    graph: Any
    shape: tuple[int, ...]
    is_count: bool
    number: float | None = None
    variable: Any = None
    places: Integers | None = None


def read(statement: Any, model: pm.Model) -> Reading:
    if not isinstance(statement, str):
        raise InputError(f'A statement must be text, such as "delta > 0"; got {type(statement).__name__}.')
    if len(statement) > syntax.MOST_CHARACTERS:
        raise InputError(
            f"A statement may have {syntax.MOST_CHARACTERS:,} characters; got {len(statement):,}."
        )
    try:
        return _Reader(statement, model).reading
    except StatementError as error:
        raise InputError(f"{error}\n{_pointing(statement, error.span)}\n{_names(model)}") from None


def _pointing(statement: str, span: syntax.Span) -> str:
    start = max(span[0] - _WIDEST_SHOWN, 0)
    shown = re.sub(r"\s", " ", statement[start : span[0] + _WIDEST_SHOWN])
    return f"    {shown}\n    {' ' * (span[0] - start)}{'^' * min(max(span[1] - span[0], 1), _WIDEST_SHOWN)}"


def _spelled(name: str) -> str:
    return name if re.fullmatch(syntax.PLAIN_NAME, name) else f"`{name}`"


def _listed(texts: Iterable[Any]) -> str:
    texts = list(map(str, texts))
    return ", ".join(texts[:_MOST_LISTED] + ["…"] * (len(texts) > _MOST_LISTED))


def _names(model: pm.Model) -> str:
    return (
        f"The model's names are {_listed(_spelled(v.name) for v in model.free_RVs + model.deterministics)}."
    )


def _place_of(text: str, labels: Sequence[Any]) -> int | None:
    """By its text, or else by its value as a number or a date."""
    if text in (texts := list(map(str, labels))):
        return texts.index(text)
    for place, label in enumerate(labels):
        value = pd.Timestamp if isinstance(label, datetime.date | np.datetime64) else float
        with suppress(ValueError):
            if value(texts[place]) == value(text):
                return place
    return None


def _are_numbers(labels: Sequence[Any]) -> bool:
    return bool(len(labels)) and all(re.fullmatch(r"-?[0-9.]+", str(label)) for label in labels)


def _is_integer(label: Label) -> bool:
    return not label.is_quoted and bool(re.fullmatch(r"-?[0-9]{1,18}", label.text))


class _Reader:
    def __init__(self, statement: str, model: pm.Model) -> None:
        self._statement, self._model, self.reading = statement, model, Reading()
        claims, space = syntax.parse(statement), space_of(model)
        self._shapes = {slot.variable: slot.shape for slot in space.natural + space.deterministics()}
        self._shapes |= {data: np.shape(interpret([data])[0]) for data in model.data_vars}
        self._by_position = set()  # the dims of which some integer is no label, so that none is taken for one
        for name in (name for claim in claims for name in syntax.names_in(claim)):
            for label, (dim, labels) in zip(name.labels, self._axes(self._variable(name)), strict=False):
                if _is_integer(label) and _place_of(label.text, labels) is None:
                    self._by_position.add(dim)
        for claim in claims:
            self._add(claim)

    def _variable(self, name: Name) -> Any:
        variable = self._model.named_vars.get(name.text)
        if variable in self._shapes:
            return variable
        if variable is not None:
            cause = f"{name.text!r} is not a parameter of the model, or a function of its parameters."
            raise StatementError(cause, name.span)
        close = difflib.get_close_matches(name.text, [v.name for v in self._shapes], 1)
        hint = "".join(f" Did you mean {_spelled(text)}?" for text in close)
        raise StatementError(f"The model has no variable {name.text!r}.{hint}", name.span)

    def _axes(self, variable: Any) -> list[tuple[Any, Sequence[Any]]]:
        """Each one's dim, and its labels if it has any."""
        shape = self._shapes[variable]
        dims = self._model.named_vars_to_dims.get(variable.name) or [None] * len(shape)
        labels = [self._model.coords.get(dim) for dim in dims]
        return [
            (d, own if own is not None and len(own) == n else ())
            for d, own, n in zip(dims, labels, shape, strict=False)
        ]

    def _index(self, name: Name, label: Label, dim: Any, labels: Sequence[Any], length: int) -> int | slice:
        place = _place_of(label.text, labels)
        position = int(label.text) if _is_integer(label) and -length <= int(label.text) < length else None
        if position is not None and place is not None and position % length != place:
            kind = "positions" if dim in self._by_position else "labels"
            note = f"The integers that index {dim!r} could be labels or positions, and were read as {kind}."
            self.reading.notes += [note] * (note not in self.reading.notes)
        elif position is not None and position >= 0 and place is None and _are_numbers(labels):
            self.reading.notes.append(
                f"{name.text!r} has no label {position}, so that was read as the position of the label "
                f"{labels[position]}."
            )
        if (chosen := position if _is_integer(label) and dim in self._by_position else place) is not None:
            return chosen
        if not label.is_quoted and (
            ends := re.fullmatch(r"(-?[0-9]{1,18})?\s*:\s*(-?[0-9]{1,18})?", label.text)
        ):
            chosen_range = slice(*(int(end) if end else None for end in ends.groups()))
            if range(length)[chosen_range]:
                return chosen_range
        options = (
            f"the labels {_listed(repr(str(own)) for own in labels)}, or " * bool(len(labels))
            + f"the positions 0 to {length - 1}"
        )
        mixed = " A statement's integers for one dim are all labels or all positions." * (place is not None)
        reference = " A factor's reference level has no coefficient." * bool(formula_of(self._model))
        raise StatementError(
            f"{name.text!r} has no element {label.text!r}: use {options}.{mixed or reference}", label.span
        )

    def _named(self, name: Name) -> _Value:
        variable = self._variable(name)
        shape = self._shapes[variable]
        if 0 < len(shape) < len(name.labels):  # the last label may hold commas, as Bambi's interactions do
            *before, first = name.labels[: len(shape)]
            span = first.span[0], name.labels[-1].span[1]
            if _place_of(text := self._statement[slice(*span)], self._axes(variable)[-1][1]) is not None:
                name = replace(name, labels=(*before, Label(text, True, span)))
        if len(name.labels) > len(shape):
            cause = f"{name.text!r} has the shape {shape}, so it takes at most {len(shape)} indices."
            raise StatementError(cause, name.labels[len(shape)].span)
        axes = zip(name.labels, self._axes(variable), shape, strict=False)
        index = tuple(self._index(name, label, *axis, length) for label, axis, length in axes)
        places = np.asarray(np.arange(np.prod(shape, dtype=int)).reshape(shape)[index])
        is_count = not is_real(variable) or not any(map(is_real, variables_read(self._model, [variable])))
        return _Value(variable[index].astype("float64"), places.shape, is_count, None, variable, places)

    def _shape(self, a: _Value, b: _Value, node: Node) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(a.shape, b.shape)
        except ValueError:
            raise StatementError(f"The shapes {a.shape} and {b.shape} do not match.", node.span) from None

    def _value(self, node: Node) -> _Value:
        if isinstance(node, Name):
            return self._named(node)
        if isinstance(node, Number):
            return _Value(pt.constant(node.value, dtype="float64"), (), True, node.value)
        a = self._value(node.operands[0])
        for symbol, operand in zip(node.operators, node.operands[1:], strict=True):
            b, apply = self._value(operand), _ARITHMETIC[symbol]
            if symbol == "/" and b.number == 0:
                raise StatementError("This divides by zero.", operand.span)
            if a.number is not None and b.number is not None:
                if not np.isfinite(number := apply(a.number, b.number)):
                    raise StatementError("This number is too large.", node.span)
                a = self._value(Number(number, node.span))
            else:
                shape = self._shape(a, b, node)
                a = _Value(apply(_spread(a, shape), _spread(b, shape)), shape, a.is_count and b.is_count)
        return a

    def _add(self, claim: Chain) -> None:
        values = [self._value(operand) for operand in claim.operands]
        if all(value.number is not None for value in values):
            raise StatementError("This names no variable.", claim.span)
        text, at = self._statement[slice(*claim.span)], 0
        for symbol, run in itertools.groupby(claim.operators):
            members = values[at : (at := at + len(list(run))) + 1]
            pairs = list(itertools.pairwise(members))
            # "a = b = 0" is "a = 0 & b = 0".
            if symbol == "=" and (number := next((v for v in members if v.number is not None), None)):
                pairs = [(value, number) for value in members if value is not number]
            for a, b in pairs:
                if not (symbol == "=" and b.number is not None and self._fix(a, b.number, claim)):
                    shape = self._shape(a, b, claim)
                    a, b = (b, a) if symbol.startswith("<") else (a, b)
                    kind, is_count = symbol.replace("<", ">"), a.is_count and b.is_count
                    sides = _spread(a, shape), _spread(b, shape)
                    self.reading.relations.append(Relation(*sides, kind, text, is_count))

    def _fix(self, value: _Value, number: float, claim: Chain) -> bool:
        if value.variable in self._model.deterministics and number == 0:
            value = replace(value, variable=self._own_factor(value.variable))
        if value.places is None or value.variable not in self._model.free_RVs:
            return False
        values = self.reading.fixed.setdefault(value.variable, np.full(self._shapes[value.variable], np.nan))
        before = np.asarray(values.flat[value.places])
        if np.any(~np.isnan(before) & (before != number)):
            raise StatementError(f"This contradicts another value for {value.variable.name!r}.", claim.span)
        values.flat[value.places] = number
        return True

    def _own_factor(self, product: Any) -> Any:
        """The z of a non-centred b = scale × z, if the model reads it only through b. Then b = 0 is z = 0."""
        model, factors, stack = self._model, [], [product]
        while stack:
            if op_name(top := stack.pop()) in ("Mul", "Identity", "ViewOp"):
                stack += top.owner.inputs
            elif top in model.free_RVs and is_real(top) and self._shapes[top] == self._shapes[product]:
                factors.append(top)
        # pm.Deterministic returns a view, and the model may read either.
        views = [product, *product.owner.inputs[: op_name(product) in ("Identity", "ViewOp")]]
        read = set(ancestors([*model.observed_RVs, *model.potentials], blockers=views))
        own = [rv for rv in factors if rv not in read and not read.isdisjoint(views)]
        return min(own, key=lambda rv: bool(model.rvs_to_transforms[rv]), default=None)


def _spread(value: _Value, shape: tuple[int, ...]) -> Any:
    return value.graph if value.shape == shape else pt.broadcast_to(value.graph, shape)
