"""Solve relations for one coordinate after another, so that the region where they hold has no wall.

An equality determines a coordinate, and is then subtracted from the other rows, as by Gauss. Inequalities
bound a coordinate, and each lower bound must then lie below each upper one, as by Fourier and Motzkin. The
ends of a prior's support are rows too. All that is known of a row is its value and gradient at some probes.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import ancestors

from pymc_z.comparison.hypothesis.relations import Relation, Simplifier, is_smooth
from pymc_z.errors import InputError
from pymc_z.graph import elements
from pymc_z.graph.closures import data_of
from pymc_z.graph.compiler.lowering import performer
from pymc_z.graph.compiler.stepping import evaluator
from pymc_z.graph.probes import Point, values_at
from pymc_z.graph.rewriting import replaced, variables_read
from pymc_z.runtime.arrays import Floats

MOST_ROWS = 256
_ROUNDING, _SAME = 1e-13, 1e-9
_NONE = np.zeros(1)
_LOST_MASS = 1e-6  # of a prior, within rounding of its support's end


class Coordinate(NamedTuple):
    variable: Any
    place: int


Source = tuple[Relation, int]
"""One element of a relation."""


@dataclass(frozen=True, eq=False)
class Row:
    """A weighted sum of sources' left minus right, which is 0 or above 0. Arrays run over the probes.

    ``size`` is that of the terms in its ``values``. The first source is the one that it began as. An end
    of a prior's support has an ``owner``, the one coordinate that it bounds.
    """

    weights: dict[Source, float]
    kind: str
    values: Floats
    size: Floats
    slopes: dict[Coordinate, Floats]
    owner: Coordinate | None = None

    def plus(self, factor: float, other: "Row") -> "Row":
        weights = {
            s: self.weights.get(s, 0) + factor * other.weights.get(s, 0) for s in self.weights | other.weights
        }
        slopes = {}
        for at in self.slopes | other.slopes:
            a, b = self.slopes.get(at, _NONE), factor * other.slopes.get(at, _NONE)
            if np.any(abs(a + b) > _SAME * abs(a)):
                slopes[at] = a + b
        return Row(
            weights,
            self.kind,
            self.values + factor * other.values,
            self.size + abs(factor) * other.size,
            slopes,
        )

    def cancelled(self, at: Coordinate, other: "Row") -> "Row | None":
        """Plus the multiple of ``other`` that takes ``at`` out, if one multiple does so everywhere."""
        row = self.plus(-self.slopes[at][0] / other.slopes[at][0], other)
        return None if at in row.slopes else row

    def implies(self, other: "Row") -> bool:
        """Of two inequalities."""
        if "=" in (self.kind, other.kind) or self.slopes.keys() != other.slopes.keys():
            return False
        at = next(iter(self.slopes))
        rest = other.cancelled(at, self) if self.slopes[at][0] * other.slopes[at][0] > 0 else None
        return rest is not None and not rest.slopes and not np.any(rest.values < -_ROUNDING * rest.size)

    @property
    def text(self) -> str:
        return " & ".join(dict.fromkeys(relation.text for relation, _ in self.weights if relation.text))


@dataclass(frozen=True)
class Step:
    """``rows`` are the equality that determines a coordinate, or else all its bounds."""

    at: Coordinate
    rows: list[Row]


@dataclass
class Plan:
    """Each step reads only the coordinates of earlier steps, and those of none.

    What could not be solved is in ``walls`` or, if it has no gradient to go by, in ``opaque``.
    """

    steps: list[Step] = field(default_factory=list)
    walls: list[Row] = field(default_factory=list)
    opaque: list[Relation] = field(default_factory=list)


def impossible(text: str) -> InputError:
    return InputError(
        f"The prior gives {text!r} no probability: it contradicts itself, the rest of the statement, or the "
        "range of its variables."
    )


class _Gradients:
    """Of each element of a relation."""

    def __init__(self, relation: Relation, model: pm.Model) -> None:
        self._variables = variables_read(model, [relation.left, relation.right])
        stand_ins = {rv: rv.type() for rv in model.basic_RVs}
        left, right = replaced([relation.left, relation.right], stand_ins)
        pick, own = pt.lscalar(), [stand_ins[rv] for rv in self._variables]
        row = (left - right)[pick]
        outputs = [
            row,
            (abs(left) + abs(right))[pick],
            *(pt.grad(row, own, disconnected_inputs="ignore") if own else []),
        ]
        self._inputs, data = list(stand_ins), data_of(outputs)
        self._data = {shared: shared.get_value() for shared in data}
        self._function = evaluator([pick, *stand_ins.values(), *data], outputs, performer)

    def __call__(
        self, element: int, points: Sequence[Point]
    ) -> tuple[Floats, Floats, dict[Coordinate, Floats]]:
        found = []
        for point in points:
            data = [point.get(shared, value) for shared, value in self._data.items()]
            try:
                found.append(self._function([np.array(element), *(point[rv] for rv in self._inputs), *data]))
            except (ArithmeticError, ValueError):  # such as a Cholesky factor, far out
                found.append(
                    [np.nan, np.nan, *(np.full(np.shape(point[rv]), np.nan) for rv in self._variables)]
                )
        values, size, *arrays = (
            np.array(column, float).reshape(len(points), -1) for column in zip(*found, strict=True)
        )
        arrays = [np.where(np.isfinite(array), array, np.nan) for array in arrays]
        largest = np.fmax.reduce(abs(np.hstack([np.zeros((len(points), 1)), *arrays])), axis=1, keepdims=True)
        slopes = {
            Coordinate(rv, int(place)): array[:, place]
            for rv, array in zip(self._variables, arrays, strict=True)
            for place in np.flatnonzero(np.any(abs(array) > _ROUNDING * largest, axis=0))
        }
        return values[:, 0], size[:, 0], slopes


@np.errstate(all="ignore")
def plan(
    model: pm.Model, relations: Sequence[Relation], points: Sequence[Point], barred: Collection[Any]
) -> Plan:
    """No coordinate of a ``barred`` variable is solved for."""
    return _Elimination(model, relations, points, barred).solved()


class _Elimination:
    def __init__(
        self, model: pm.Model, relations: Sequence[Relation], points: Sequence[Point], barred: Collection[Any]
    ) -> None:
        self._model, self._points, self._plan = model, points, Plan()
        self._usable = {
            rv for rv in model.free_RVs if elements.are_independent(rv, model) and rv not in barred
        }
        self._gradients: dict[Relation, _Gradients] = {}
        self._affine: dict[tuple[Source, Coordinate], bool] = {}
        self._rows: list[Row] = []
        self._seen: set[Coordinate] = set()
        self._rounded: set[Coordinate] = set()
        self._ancestors = {rv: set(ancestors(rv.owner.inputs)) for rv in model.free_RVs}
        simplified, count = Simplifier(model, points), 0
        for relation in relations:
            size = values_at([relation.left], points[0])[0].size
            if relation.kind == "=" and not relation.is_count and count + size > MOST_ROWS:
                raise InputError(
                    f"At most {MOST_ROWS} equalities can be solved, and {relation.text!r} makes more."
                )
            if (
                is_smooth(relation, model)
                and count + size <= MOST_ROWS
                and self._enter(simplified(relation), [None] * size)
            ):
                count += size
            else:
                self._plan.opaque.append(relation)

    def _enter(self, relation: Relation, owners: Sequence[Coordinate | None]) -> bool:
        try:
            self._gradients[relation] = gradients = _Gradients(relation, self._model)
        except (NotImplementedError, NullTypeGradError):
            return False
        rows = [
            Row({(relation, k): 1.0}, relation.kind, *gradients(k, self._points), owner)
            for k, owner in enumerate(owners)
        ]
        if any(np.isnan(row.values[0]) for row in rows):
            return False
        fresh = list(dict.fromkeys(at for row in rows for at in row.slopes if at not in self._seen))
        self._seen.update(fresh)
        for rv in [rv for rv in self._model.free_RVs if rv in self._usable]:
            if places := [at.place for at in fresh if at.variable is rv]:
                self._enter_support(rv, np.array(places))
        for row in rows:
            self._add(row)
        return True

    def _enter_support(self, rv: Any, places: Any) -> None:
        point = self._points[0]
        shape = np.shape(point[rv])
        for sign, bound in zip((1, -1), elements.support(rv, self._model), strict=True):
            ends = np.broadcast_to(
                np.inf if bound is None else values_at([pt.as_tensor(bound)], point)[0], shape
            )
            if not (own := places[np.isfinite(ends.flat[places])]).size:
                continue
            x, end = rv.flatten()[own], pt.broadcast_to(bound, shape).flatten()[own].astype("float64")
            relation = Relation(x, end, ">", "") if sign > 0 else Relation(end, x, ">", "")
            owners = [Coordinate(rv, int(place)) for place in own]
            if not (is_smooth(relation, self._model) and self._enter(relation, owners)):
                self._usable.discard(rv)
            # PyMC's own transform reaches such mass by its logarithm, and a bounded coordinate could not.
            gap = np.maximum(1e-15 * abs(ends), 1e-300)
            log_p = pm.logp(rv, np.where(np.isfinite(ends), ends + sign * gap, point[rv]), warn_rvs=False)
            lost = np.broadcast_to(values_at([log_p], point)[0] + np.log(gap) > np.log(_LOST_MASS), shape)
            self._rounded.update(at for at in owners if lost.flat[at.place])

    def _add(self, row: Row) -> None:
        if not row.slopes:
            value = 0.0 if abs(row.values[0]) <= _ROUNDING * row.size[0] else row.values[0]
            if not {"=": value == 0, ">": value > 0, ">=": value >= 0}[row.kind]:
                raise impossible(row.text)
        elif not any(other.implies(row) for other in self._rows):
            self._rows = [other for other in self._rows if not row.implies(other)] + [row]

    def _is_affine(self, source: Source, at: Coordinate) -> bool:
        if (source, at) not in self._affine:
            points, moved = self._points[:6], []
            for point, other in zip(points, self._points[6:], strict=False):
                moved.append(point | {at.variable: (value := np.array(point[at.variable]))})
                value.flat[at.place] = other[at.variable].flat[at.place]
            a, b = (self._gradients[source[0]](source[1], own)[2].get(at, _NONE) for own in (points, moved))
            self._affine[source, at] = not np.any(abs(a - b) > _SAME * abs(a))
        return self._affine[source, at]

    def _can_solve(self, row: Row, at: Coordinate) -> bool:
        slope = row.slopes[at]
        if at.variable not in self._usable or (at in self._rounded and row.kind != "="):
            return False
        if not abs(slope[0]) > 0 or np.any(slope * slope[0] < 0):
            return False
        return is_constant(slope) or all(self._is_affine(source, at) for source in row.weights)

    def solved(self) -> Plan:
        current = None
        while live := [row for row in self._rows if not row.owner]:
            read = {at.variable for row in live for at in row.slopes}
            # A variable's prior needs its parents, so it must not be part of their solutions.
            last = {rv for rv in read if not any(rv in self._ancestors[other] for other in read)}
            allowed = {current} if current in read else last
            options = dict.fromkeys(
                at for row in live for at in row.slopes if at.variable in allowed and self._can_solve(row, at)
            )
            if options and len(live) <= 4 * MOST_ROWS:
                self._eliminate(at := min(options, key=self._cost))
                current = at.variable
            else:
                self._wall([row for row in live if any(at.variable in allowed for at in row.slopes)])
        self._plan.steps.reverse()
        return self._plan

    def _wall(self, rows: list[Row]) -> None:
        self._rows = [row for row in self._rows if row not in rows]
        self._plan.walls += rows

    def _reading(self, at: Coordinate) -> list[Row]:
        return [row for row in self._rows if at in row.slopes and row.owner in (None, at)]

    def _cost(self, at: Coordinate) -> tuple[Any, ...]:
        """Walls are worst, and then the kink between two bounds on one side."""
        rows = self._reading(at)
        live, solvable = (
            [row for row in rows if not row.owner],
            [row for row in rows if self._can_solve(row, at)],
        )
        is_determined = any(row.kind == "=" for row in solvable)
        lower = sum(row.slopes[at][0] > 0 for row in solvable)
        kinks = 0 if is_determined else max(lower - 1, 0) + max(len(solvable) - lower - 1, 0)
        unsolved = [row.kind for row in live if row not in solvable]
        varies = not all(is_constant(row.slopes[at]) for row in solvable)
        is_bounded = len(live) < len(rows)
        return unsolved.count("="), len(unsolved), not is_determined, kinks, len(live), is_bounded, varies

    def _eliminate(self, at: Coordinate) -> None:
        rows = self._reading(at)
        solvable = [row for row in rows if self._can_solve(row, at)]
        self._rows = [row for row in self._rows if row not in rows]
        if equality := next((row for row in solvable if row.kind == "="), None):
            self._plan.steps.append(Step(at, [equality]))
            for row in (row for row in rows if row is not equality):
                if (rest := row.cancelled(at, equality)) is None:
                    self._wall([row])
                else:
                    self._add(rest)
            return
        self._plan.steps.append(Step(at, solvable))
        self._wall([row for row in rows if row not in solvable])
        for a, b in itertools.combinations(solvable, 2):
            # Without such a row the interval may be empty, and the density is then 0.
            if a.slopes[at][0] * b.slopes[at][0] < 0 and (rest := a.cancelled(at, b)):
                self._add(replace(rest, kind=">"))


def is_constant(values: Floats) -> bool:
    return not np.any(abs(values - values[0]) > _ROUNDING * abs(values[0]))
