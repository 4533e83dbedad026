"""Sum discrete variables out of a density, and draw them again given the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.replace import vectorize_graph
from scipy import sparse

from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.ties import scalar_name
from pymc_z.montecarlo.colouring import greedy_colours
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import even_slices
from pymc_z.runtime.locking import cached_property
from pymc_z.structure.density import Density, Part, downstream, places_of, rebuilt
from pymc_z.structure.elimination import Factor, Stage, plan
from pymc_z.structure.scopes import Scopes, scopes_of
from pymc_z.structure.terms import Term, reading, terms_of

FEW_LEVELS = 16
"""A variable with more is a place or a count, along which the density may be rugged."""
_MOST_SETTINGS, _MOST_ENTRIES = 1024, 2**22
_MOST_TRIED_ALONE = 8
_IMPOSSIBLE = -1e30  # in place of -inf, whose sums have no gradient
_NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class Summed:
    """``density`` is ``whole`` summed over the labels ``parts``. ``tables`` are those of the ``stages``."""

    whole: Density
    density: Density
    parts: list[Part]
    stages: list[Stage]
    tables: Any

    @property
    def _bins(self) -> Dequantisation:
        return Dequantisation(np.concatenate([part.levels for part in self.parts]))

    @property
    def _entries(self) -> list[int]:
        return [len(stage.scopes) * math.prod(stage.shape) for stage in self.stages]

    @cached_property
    def _compiled(self) -> Batched:
        return self.density.compiled(pt.zeros(()), self.tables, self.density.parts, sum(self._entries))

    @property
    def is_enumerated(self) -> bool:
        """Whether one table holds every combination of the labels."""
        return max(len(stage.shape) for stage in self.stages) == places_of(self.parts).size

    @property
    def how(self) -> str:
        if self.is_enumerated:
            return "by enumeration"
        return (
            "by passing messages" if any(stage.shape[1:] for stage in self.stages) else "element by element"
        )

    def draw_into(self, x: Floats, rng: np.random.Generator) -> None:
        """Fill in the labels of the model's flat vectors, from their distribution given the rest."""
        rest = places_of(self.density.parts)
        for rows in even_slices(len(x), max(_NUMBERS_AT_ONCE // sum(self._entries), 8)):
            fixed = None if rest.size else np.tile(interpret([self.tables])[0], (len(x[rows]), 1))
            tables = self._compiled(x[rows, rest])[1] if fixed is None else fixed
            x[rows, places_of(self.parts)] = self._bins.of_levels(self._drawn(tables, rng)[0])

    def _drawn(self, tables: Floats, rng: np.random.Generator) -> tuple[Integers, Floats]:
        """Levels, and their log probability. The variables summed last are drawn first."""
        levels, log_q = np.zeros((len(tables), self._bins.levels.size), np.int64), np.zeros(len(tables))
        pieces = np.split(tables, np.cumsum(self._entries)[:-1], axis=1)
        for stage, piece in zip(self.stages[::-1], pieces[::-1], strict=True):
            joint = np.moveaxis(piece.reshape(len(tables), -1, *stage.shape), 2, -1)
            rest = np.moveaxis(levels[:, stage.scopes[:, 1:]], 2, 0)
            odds = joint[(*np.indices(joint.shape[:2], sparse=True), *rest)]
            levels[:, stage.scopes[:, 0]] = chosen = np.argmax(odds + rng.gumbel(size=odds.shape), axis=2)
            log_q += (np.take_along_axis(odds, chosen[..., None], 2)[..., 0] - log_sum(odds)).sum(axis=1)
        return levels, log_q

    def gap_at(self, x: Floats, rng: np.random.Generator) -> float:
        """Between log p(rest, labels) and log p(rest) + log p(labels | rest), relative to their size."""
        marginal, tables = interpret([self.density.log_p, self.tables], self.density.given(x))
        (levels,), (log_q,) = self._drawn(tables[None], rng)
        x = x.copy()
        x[places := places_of(self.parts)] = self._bins.of_levels(levels)
        joint = self.whole.at(x) - self._bins.log_slope(x[places])
        return 0.0 if marginal == joint == -np.inf else abs(marginal + log_q - joint) / (1 + abs(joint))


def summed(density: Density) -> Summed | None:
    """Over all the variables with finitely many values or, failing that, the largest that allows it."""
    finite = sorted((part for part in density.parts if part.is_finite), key=lambda part: -part.size)
    if not finite:
        return None
    terms, alone = terms_of(density), finite[:_MOST_TRIED_ALONE] if len(finite) > 1 else []
    for parts in [finite, *([part] for part in alone)]:
        own = reading(terms, parts)
        others = sorted(set(terms) - set(own), key=terms.index)
        own += [Term(-_log_slope(part), (part.size,)) for part in parts]
        scopes = scopes_of(density, own, parts)
        if scopes is not None and (found := _summed_over(density, parts, own, scopes, others)):
            return found
    return None


def _log_slope(part: Part) -> Any:
    """The density holds this Jacobian, as it spreads each level over a bin."""
    return np.log(part.levels) - pt.softplus(part.input) - pt.softplus(-part.input)


def _summed_over(
    density: Density, parts: list[Part], terms: list[Term], scopes: Scopes, others: list[Term]
) -> Summed | None:
    """Labels of one colour change together, so a few settings of them all give every term's whole table."""
    bins, colours = (
        Dequantisation(np.concatenate([part.levels for part in parts])),
        greedy_colours(sparse.csr_array(scopes.T @ scopes)),
    )
    counts, size = bins.levels.astype(np.int64), scopes.shape[0]
    radices = [int(counts[colours == colour].max()) for colour in range(colours.max() + 1)]
    if (total := math.prod(radices)) > _MOST_SETTINGS or total * size > _MOST_ENTRIES:
        return None
    strides = np.array([size * math.prod(radices[colour + 1 :]) for colour in range(len(radices))])[colours]
    own = np.split(scopes.indices, scopes.indptr[1:-1])
    factors = [
        Factor(tuple(s.tolist()), 0, t, tuple(strides[s].tolist())) for t, s in enumerate(own) if s.size
    ]
    if (stages := plan(factors, counts, _MOST_ENTRIES)) is None:
        return None
    levels = np.minimum(np.indices(radices).reshape(len(radices), -1).T[:, colours], counts - 1)
    settings = np.split(bins.of_levels(levels), np.cumsum([part.size for part in parts])[:-1], axis=1)
    values = pt.concatenate(_at_settings(terms, parts, settings), axis=1).ravel()
    arrays, tables = [pt.maximum(values, _IMPOSSIBLE)], []
    log_p = (
        sum(term.graph.sum() for term in others) + values[np.flatnonzero(np.diff(scopes.indptr) == 0)].sum()
    )
    for stage in stages:
        joint = pt.zeros((len(stage.scopes), math.prod(stage.shape)), "float64")
        for source, (rows, places) in stage.reads.items():
            joint = pt.inc_subtensor(joint[rows], arrays[source][places])
        tables.append(joint.ravel())
        arrays.append(_log_sum(joint.reshape((len(stage.scopes), stage.shape[0], -1))).ravel())
        log_p += arrays[-1].sum() if len(stage.shape) == 1 else 0.0
    log_p = pt.switch(log_p < _IMPOSSIBLE / 2, -np.inf, log_p)
    rest = Density([part for part in density.parts if part not in parts], log_p, density.probe)
    return Summed(density, rest, parts, stages, pt.concatenate(tables))


def _log_sum(joint: Any) -> Any:
    top = disconnected_grad(joint.max(axis=1))
    return top + pt.log(pt.exp(joint - top[:, None]).sum(axis=1))


def _at_settings(terms: Sequence[Term], parts: Sequence[Part], settings: Sequence[Floats]) -> list[Any]:
    """Each term with a row for each setting of the labels."""
    inputs = [part.input for part in parts]
    given = {variable: pt.constant(values) for variable, values in zip(inputs, settings, strict=True)}
    graphs = vectorize_graph(_with_safe_logarithms([term.graph for term in terms], inputs), given)
    count = len(settings[0])
    return [
        pt.broadcast_to(g, (count, *t.shape)).reshape((count, t.size))
        for g, t in zip(graphs, terms, strict=True)
    ]


def _with_safe_logarithms(terms: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """A setting that is impossible has no weight, but the gradient of its log 0 would still be NaN."""
    affected = set(downstream(terms, inputs))

    def rule(node: Any, operands: list[Any]) -> list[Any] | None:
        edge = {"Log": 0.0, "Log1p": -1.0}.get(scalar_name(node))
        if edge is None or node not in affected:
            return None
        at_edge = pt.eq(operands[0], edge)
        return [pt.switch(at_edge, -np.inf, node.op(pt.switch(at_edge, 1.0, operands[0])))]

    return rebuilt(terms, rule)
