"""Rewrite a model by a plan, in coordinates that range over just the region where its relations hold.

A coordinate x with bounds becomes a function of an unbounded u, and one that an equality g = 0 determines
becomes its solution. One potential holds their priors, times |dx/du| or 1 / |∂g/∂x|. Its mass is the prior's
probability of the region, or its density at the equalities.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs

from pymc_z.comparison.hypothesis.elimination import Plan, Row, Step, is_constant
from pymc_z.graph import elements
from pymc_z.graph.layout import as_type_of
from pymc_z.graph.probes import Point, space_of
from pymc_z.graph.rewriting import Rewriting, assembled, replaced
from pymc_z.runtime.arrays import Integers


class Truncation:
    """``potential`` is that of the new ``model``, or None if the relations always hold."""

    def __init__(self, model: pm.Model, plan: Plan, point: Point) -> None:
        rows = [row for step in plan.steps for row in step.rows] + plan.walls
        self._steps, self._read = plan.steps, defaultdict[Any, set[int]](set)
        for at in (at for row in rows for at in row.slopes):
            self._read[at.variable].add(at.place)
        self._point, self._example = point, space_of(model).example
        self._views: dict[Any, Any] = {}
        self._terms: list[Any] = []
        solved = {step.at.variable for step in plan.steps}
        partly = [rv for rv, own in self._read.items() if len(own) < np.size(point[rv])]
        split = solved | {rv for rv in partly if elements.can_be_split(rv, model)}
        self._stand_ins = {rv: rv.type() for rv in model.basic_RVs}
        self._originals = {new: old for old, new in self._stand_ins.items()}
        self._copy = copy = Rewriting(model, dict.fromkeys(split, self._rewritten))
        self.model = copy.finished()
        for step in plan.steps:
            relation, element = next(iter(step.rows[0].weights))
            if step.rows[0].kind == "=":
                self._terms.append(-self._at(self._free_of_variables(relation.log_slope))[element])
        holds = [copy.of(relation.holds()).all() for relation in plan.opaque]
        if plan.walls:
            holds.append(pt.all(self._at(self._sums(plan.walls)) > 0))
        self._terms += [pt.switch(pt.all(holds), 0.0, -np.inf)] if holds else []
        self.potential = copy.prior("statement", sum(map(pt.sum, self._terms))) if self._terms else None
        self.sides = [copy.of(side) for r in plan.opaque for side in (r.left, r.right)]
        self.sides += [self._at(self._sums(rows))] if rows else []

    def _free_of_variables(self, graph: Any) -> Any:
        return self._copy.of(replaced([graph], self._stand_ins)[0])

    def _sums(self, rows: Sequence[Row]) -> Any:
        """A vector of the rows' values, as a graph of the stand-ins."""
        sources = list(dict.fromkeys(source for row in rows for source in row.weights))
        relations = list(dict.fromkeys(relation for relation, _ in sources))
        sources.sort(key=lambda source: relations.index(source[0]))
        parts = [(r.left - r.right)[[k for own, k in sources if own is r]] for r in relations]
        weights = np.array([[row.weights.get(source, 0.0) for source in sources] for row in rows])
        values = pt.concatenate(parts)
        return self._free_of_variables(
            values if np.array_equal(weights, np.eye(len(rows))) else weights @ values
        )

    def _at(self, graph: Any, own: dict[Any, Any] | None = None, read: Iterable[Any] | None = None) -> Any:
        """A graph of the stand-ins, in the copy. Of the variables that it only seems to ``read``, no value matters.

        An element that no row reads is left out too, so that the prior's mass is an integral over few.
        """
        given, wanted = {}, self._read.keys() if read is None else set(read)
        for stand_in in (v for v in graph_inputs([graph]) if v in self._originals):
            rv = self._originals[stand_in]
            if own and rv in own:
                value = own[rv]
            elif rv in wanted or rv in self._copy.original.observed_RVs:
                whole = self._copy.of(rv)
                value = self._views.get(rv, whole)
            else:
                value = pt.as_tensor(self._point[rv])
            given[stand_in] = as_type_of(stand_in, value)
        return replaced([graph], given)[0]

    def _rewritten(self, copy: Rewriting, old: Any) -> Any:
        model, shape = copy.original, np.shape(self._point[old])
        steps = [step for step in self._steps if step.at.variable is old]
        solved = np.array([step.at.place for step in steps], int)
        kept = np.setdiff1d(np.array(list(self._read[old]), int), solved)
        rest = np.setdiff1d(np.arange(np.prod(shape, dtype=int)), np.array(list(self._read[old]), int))
        dist, transform = copy.distribution(old), model.rvs_to_transforms[old]
        pieces, can_split = [], elements.can_be_split(old, model)
        if not can_split and kept.size + rest.size:  # the elements that are passed over integrate to 1
            whole = copy.free(f"{old.name}_free", copy.distribution(old), transform).flatten()
        for places, suffix in (kept, "free"), (rest, "rest"):
            if places.size and can_split:
                initval = (
                    self._example[old].flat[places] if model.rvs_to_initial_values[old] is not None else None
                )
                pieces.append(
                    (
                        places,
                        copy.free(
                            f"{old.name}_{suffix}", elements.part(dist, shape, places), transform, initval
                        ),
                    )
                )
            else:
                pieces.append((places, whole[places] if places.size else None))
        known, others = pieces[:1], pieces[1:]
        stages = _stages(steps)
        bounded = [step.at.place for step in steps if step.rows[0].kind != "="]
        if bounded:
            u = copy.free(f"{old.name}_unbounded", base := pm.Logistic.dist(shape=(len(bounded),)))
            self._terms.append(-copy.log_density(pm.Logistic.dist(shape=base.type.shape), u))
        for stage in stages:
            places = np.array([step.at.place for step in stage])
            now = self._view(old, [*known, (places, np.zeros(len(places)))])
            roots = [self._root(stage, k, now) for k in range(len(stage[0].rows))]
            if stage[0].rows[0].kind == "=":
                ((x, slope),) = roots
                self._terms.append(-pt.log(abs(slope)))
            else:
                pair = elements.location_and_scale(dist)
                scale = elements.taken(pair[1], shape, places) if pair else 1.0
                lower = [
                    x for (x, _), row in zip(roots, stage[0].rows, strict=True) if _is_lower(row, stage[0])
                ]
                upper = [x for (x, _) in roots[len(lower) :]]
                x = self._between(u[[bounded.index(place) for place in places]], lower, upper, scale)
            known.append((places, x))
        self._views[old] = view = self._view(old, known)
        if steps:
            if can_split:
                log_p = copy.log_density(elements.part(dist, shape, solved), view.flatten()[solved])
            else:
                log_p = copy.log_density(dist, view).flatten()[solved]
            # A value that rounds onto the end of its support may have an infinite density there.
            self._terms.append(pt.switch(pt.isinf(log_p), -np.inf, log_p))
        return assembled(known + others, shape)

    def _view(self, old: Any, known: list[tuple[Integers, Any]]) -> Any:
        value = self._point[old]
        unknown = np.setdiff1d(np.arange(value.size), np.concatenate([places for places, _ in known]))
        return assembled([*known, (unknown, value.flat[unknown])], value.shape)

    def _root(self, stage: list[Step], k: int, now: Any) -> tuple[Any, Any]:
        """Where each step's k-th row is 0, and its slope. In ``now`` the steps' own coordinates are 0."""
        rows, old = [step.rows[k] for step in stage], stage[0].at.variable
        sums, read = self._sums(rows), [at.variable for row in rows for at in row.slopes]
        slopes = [row.slopes[step.at] for row, step in zip(rows, stage, strict=True)]
        if all(map(is_constant, slopes)):
            slope = pt.as_tensor(np.array([own[0] for own in slopes]))
        else:
            gradient = pt.grad(sums.sum(), self._stand_ins[old]).flatten()[[step.at.place for step in stage]]
            slope = self._at(gradient, {old: now}, read)
        return -self._at(sums, {old: now}, read) / slope, slope

    def _between(self, u: Any, lower: list[Any], upper: list[Any], scale: Any) -> Any:
        if lower and upper:
            low = reduce(pt.maximum, lower)
            width = pt.maximum(reduce(pt.minimum, upper) - low, 0.0)
            self._terms.append(pt.log(width) - pt.softplus(u) - pt.softplus(-u))
            return low + width * pt.sigmoid(u)
        # In units of the prior's scale, so that an unknown one makes no funnel.
        self._terms.append(u + pt.log(abs(pt.as_tensor(scale))))
        gap = abs(pt.as_tensor(scale)) * pt.exp(u)
        return reduce(pt.maximum, lower) + gap if lower else reduce(pt.minimum, upper) - gap


def _is_lower(row: Row, step: Step) -> bool:
    return bool(row.slopes[step.at][0] > 0)


def _stages(steps: Sequence[Step]) -> list[list[Step]]:
    """Steps that are alike and read none of each other go together. Lower bounds come first in each."""
    levels: dict[Any, int] = {}
    stages = defaultdict[tuple[Any, ...], list[Step]](list)
    for step in steps:
        levels[step.at] = 1 + max(levels.get(at, 0) for row in step.rows for at in row.slopes)
        rows = sorted(step.rows, key=lambda row: not _is_lower(row, step))
        sides = ["=" if row.kind == "=" else "><"[_is_lower(row, step)] for row in rows]
        stages[levels[step.at], *sides].append(Step(step.at, rows))
    return [stages[key] for key in sorted(stages)]
