"""Choose the variables that a Laplace approximation can take, given the rest, and compile them so."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.flat_graphs import gradient_if_any
from pymc_z.graph.layout import as_type_of, flatten, lay_out
from pymc_z.montecarlo.laplace.conditional import Conditional
from pymc_z.runtime.arrays import Flags, Integers
from pymc_z.runtime.locking import cached_property
from pymc_z.structure.curvature import Form, form_in
from pymc_z.structure.density import Density, Part, joined, varying
from pymc_z.structure.scopes import scopes_of
from pymc_z.structure.terms import Term, reading, terms_of
from pymc_z.structure.walks import Walks, walks_in

MOST_OUTER = 64
"""Dimensions that importance sampling can be fitted to."""
_SPARE_OUTER = 4  # coordinates that are worth leaving outside, for a field that is then exactly normal
_FEWEST_INEXACT = 8  # a smaller field is not worth Newton's method
_LARGEST_GROUP, _GROUPS_FOR_EACH_OUTER, _FEWEST_GROUPS = 4, 3, 32
_MOST_VARIABLES = 64
_ROUNDING_OF_A_WALK = 1e-8


@dataclass(frozen=True, eq=False)
class Groups:
    """The group of each coordinate; and of each element of ``terms``, or -1."""

    of_coordinates: Integers
    terms: list[Term]
    of_terms: Integers

    @property
    def count(self) -> int:
        return int(self.of_coordinates.max()) + 1

    def sums(self) -> Any:
        """Each group's terms, added up."""
        sums, ends = pt.zeros(self.count + 1, "float64"), np.cumsum([term.size for term in self.terms])
        for term, own in zip(self.terms, np.split(self.of_terms, ends[:-1]), strict=True):
            sums = pt.inc_subtensor(sums[own.reshape(term.shape) % (self.count + 1)], term.graph)
        return sums[:-1]


@dataclass(frozen=True, eq=False)
class LatentField:
    density: Density
    parts: list[Part]
    is_normal: bool
    groups: Groups | None = None

    @property
    def outer(self) -> list[Part]:
        return [part for part in self.density.parts if part not in self.parts]

    @cached_property
    def walks(self) -> Walks:
        """The field's own coordinates are their positions."""
        return Walks.none(_size(self.parts)) if self.groups else walks_in(self.density, self.parts)


def may_stray(density: Density, outer: Sequence[Part], field: Sequence[Part]) -> Flags:
    """The outer coordinates, logarithms aside, that could have a second mode far outside their prior."""
    is_heavy = form_in(density, field) == Form.HEAVY
    each = [
        p.is_real and not p.transformed and (is_heavy or form_in(density, [p]) >= Form.HEAVY) for p in outer
    ]
    return np.repeat(np.array(each, bool), [part.size for part in outer])


def _size(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts)


def _grown(candidates: Sequence[Part], is_allowed: Callable[[list[Part]], bool]) -> list[Part]:
    """All of them, or else greedily."""
    if len(candidates) > 1 and is_allowed(list(candidates)):
        return list(candidates)
    chosen: list[Part] = []
    for part in candidates[:_MOST_VARIABLES]:
        chosen += [part] if is_allowed([*chosen, part]) else []
    return chosen


def latent_field(density: Density, may_group: bool = True) -> LatentField | None:
    """The largest set of variables in which the density is normal or, if that leaves many out, tame."""
    real = sorted((p for p in density.parts if p.is_real and p.size), key=lambda p: (-p.size, p.transformed))
    normal = _grown(real, lambda parts: form_in(density, parts) == Form.QUADRATIC)
    # A lone scale is tame too, but far from normal.
    candidates = [part for part in real if not part.transformed or part.size >= _FEWEST_INEXACT]
    tame = _grown(candidates, lambda parts: Form.AFFINE < form_in(density, parts) <= Form.HEAVY)
    if _size(tame) < max(_size(normal) + _SPARE_OUTER + 1, _FEWEST_INEXACT):
        return LatentField(density, normal, True) if normal else None
    return (may_group and _by_groups(density, tame)) or LatentField(density, tame, False)


def _by_groups(density: Density, field: list[Part]) -> LatentField | None:
    """The part of ``field`` that falls into many small groups, which are independent given all the rest."""
    terms = reading(terms_of(density), field)
    large = [part for part in field if part.size >= _FEWEST_GROUPS]
    scopes = {part: own for part in large if (own := scopes_of(density, terms, [part])) is not None}

    def groups_of(parts: list[Part]) -> Groups:
        reads = sparse.hstack([scopes[part] for part in parts], format="csr")
        labels = connected_components(reads.T @ reads, directed=False)[1]
        firsts = np.append(labels[reads.indices], -1)[reads.indptr[:-1]]
        return Groups(labels, terms, np.where(np.diff(reads.indptr) > 0, firsts, -1))

    parts = _grown(
        list(scopes), lambda parts: int(np.bincount(groups_of(parts).of_coordinates).max()) <= _LARGEST_GROUP
    )
    outer = _size(density.parts) - _size(parts)
    if not parts or outer > MOST_OUTER or (groups := groups_of(parts)).count < _GROUPS_FOR_EACH_OUTER * outer:
        return None
    return LatentField(density, parts, False, groups)


def conditional_of(field: LatentField) -> Conditional | None:
    """None if it has no gradient."""
    density, groups, dim = field.density, field.groups, _size(field.parts)
    inputs, outputs = [part.input for part in field.parts], [density.log_p]
    outputs += [groups.sums()] if groups else []
    known = _frontier(outputs, inputs, [part.input for part in field.outer])
    values = Density(density.parts, sum(graph.sum() for graph in outputs), density.probe).value
    slots = lay_out([*inputs, *known], [np.shape(values(variable)) for variable in (*inputs, *known)])
    x, own = (pt.tensor(shape=(size,), dtype="float64") for size in (slots[-1].span.stop, dim))
    stand_ins = {slot.variable: as_type_of(slot.variable, slot.cut_from(x)) for slot in slots[len(inputs) :]}
    outputs = joined(inputs, clone_replace(outputs, stand_ins), field.walks.graph_of_steps(own))
    gradient, has_gradient = gradient_if_any(outputs[0], own)
    if not has_gradient:
        return None
    graphs = joined([own], [outputs[0], flatten([gradient, *outputs[1:]])], x)
    probe = np.concatenate([np.ravel(values(slot.variable)) for slot in slots], dtype=float)
    probe[:dim] = field.walks.positions(probe[None, :dim])[0]
    function = GraphFunction(x, *graphs).bind(probe, dim + (groups.count if groups else 0))
    context = None
    if field.outer:
        terms = terms_of(density)
        inner = set(reading(terms, field.parts))
        alone = sum((term.graph.sum() for term in terms if term not in inner), pt.zeros(()))
        context = density.compiled(alone, flatten([*known, pt.zeros(1)]), field.outer, probe.size - dim + 1)
    labels = groups.of_coordinates if groups else np.zeros(dim, np.int64)
    return Conditional(context, function, labels, field.is_normal, _ROUNDING_OF_A_WALK * field.walks.exist)


def _frontier(outputs: list[Any], inner: list[Any], outer: list[Any]) -> list[Any]:
    """The last arrays on the way to ``outputs`` that depend on ``outer`` inputs, and on no ``inner`` one."""
    later, earlier, found = varying(outputs, inner), varying(outputs, outer), dict[Any, None]()
    for node in reversed(list(toposort(outputs))):
        for variable in node.inputs if not later.isdisjoint(node.outputs) else ():
            if variable in earlier and variable not in later:
                is_copy = variable.owner and type(variable.owner.op).__name__ in ("Alloc", "DimShuffle")
                if isinstance(variable.type, pt.TensorType) and not is_copy:
                    found[variable] = None
                else:
                    later.add(variable)
    return list(found)
