"""Sum discrete variables out of a density, and draw them again given the rest."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from scipy import sparse

from pymc_z.montecarlo.colouring import greedy_colours
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import even_slices
from pymc_z.runtime.locking import cached_property
from pymc_z.structure.density import Density, Part, evaluated, places_of, taken
from pymc_z.structure.elimination import Factor, Stage, plan
from pymc_z.structure.scopes import Scopes, scopes_of
from pymc_z.structure.settings import MOST_NUMBERS, at_settings
from pymc_z.structure.terms import Term, reading, terms_of, total_of

FEW_LEVELS = 16
"""A variable with more is a place or a count, along which the density may be rugged."""
_MOST_SETTINGS, _MOST_ENTRIES = 1024, 2**22
_MOST_TRIED_ALONE, _MOST_SETTINGS_CHECKED = 8, 16
# In place of infinities, whose sums have no gradient. A failed check outweighs the formula that it guards.
_IMPOSSIBLE, _INFINITE = -(2.0**100), 2.0**66
_FIXED, _VARYING = -1, 0  # the sources of the terms that read only labels, and of the others
_NUMBERS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class Summed:
    """``density`` is ``whole`` summed over the labels ``parts``.

    ``stages`` read the terms at all the ``settings``, from the array ``fixed`` and the graph ``values``.
    """

    whole: Density
    density: Density
    parts: list[Part]
    stages: list[Stage]
    settings: Floats
    fixed: Floats
    values: Any

    @property
    def _bins(self) -> Dequantisation:
        return Dequantisation(np.concatenate([part.levels for part in self.parts]))

    @cached_property
    def _compiled(self) -> Batched:
        return self.density.compiled(pt.zeros(()), self.values, self.density.parts, self.values.type.shape[0])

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
        rest, size = places_of(self.density.parts), self.values.type.shape[0]
        numbers = size + sum(places.size for stage in self.stages for _, places in stage.reads.values())
        for rows in even_slices(len(x), max(_NUMBERS_AT_ONCE // numbers, 1)):
            values = self._compiled(x[rows, rest])[1] if size else x[rows, :0]
            x[rows, places_of(self.parts)] = self._bins.of_levels(self._drawn(values, rng)[0])

    def _drawn(self, values: Floats, rng: np.random.Generator) -> tuple[Integers, Floats]:
        """Levels, and their log probability. The variables summed last are drawn first."""
        count, arrays, tables = len(values), {_FIXED: self.fixed[:, None], _VARYING: values.T}, []
        for source, stage in enumerate(self.stages, 1):
            joint = stage.added(arrays, count).reshape(len(stage.scopes), stage.shape[0], -1, count)
            sums = np.logaddexp.reduce(joint, axis=1, keepdims=True)
            arrays[source] = sums.reshape(-1, count)
            tables.append(joint - sums)
        levels, log_q = np.zeros((self._bins.levels.size, count), np.int64), np.zeros(count)
        for stage, table in zip(self.stages[::-1], tables[::-1], strict=True):
            given = np.zeros((len(table), count), np.int64)
            for variables, radix in zip(stage.scopes.T[1:], stage.shape[1:], strict=True):
                given = given * radix + levels[variables]
            odds = np.take_along_axis(table, given[:, None, None], 2)[:, :, 0]
            levels[stage.scopes[:, 0]] = chosen = np.argmax(odds + rng.gumbel(size=odds.shape), axis=1)
            log_q += np.take_along_axis(odds, chosen[:, None], 1).sum(axis=(0, 1))
        return levels.T, log_q

    def gap_at(self, x: Floats, rng: np.random.Generator) -> float:
        """Between log p(rest, labels) and log p(rest) + log p(labels | rest), relative to their size."""
        if (found := evaluated([self.density.log_p, self.values], self.density.given(x))) is None:
            return np.inf
        marginal, ((levels,), (log_q,)) = float(found[0]), self._drawn(found[1][None], rng)
        x, places = x.copy(), places_of(self.parts)
        # The sum would hide a NaN at some labels, which the general route reports.
        both = np.hstack([own.reshape(len(self.settings), -1) for own in (self.fixed, found[1])])
        for setting in self.settings[(both == _IMPOSSIBLE).any(axis=1)][:_MOST_SETTINGS_CHECKED]:
            x[places] = setting
            if marginal > -np.inf and np.isnan(self.whole.at(x)):
                return np.inf
        x[places] = self._bins.of_levels(levels)
        joint = self.whole.at(x) - float(self._bins.log_slope(x[places]))
        if not (marginal > -np.inf or joint > -np.inf):
            return 0.0
        return abs(marginal + float(log_q) - joint) / (1 + abs(joint))


def summed(density: Density) -> Summed | None:
    """Over all the variables with finitely many values or, failing that, the largest that allows it."""
    finite = sorted((part for part in density.parts if part.is_finite), key=lambda part: -part.size)
    if not finite:
        return None
    terms, alone = terms_of(density), finite[:_MOST_TRIED_ALONE] if len(finite) > 1 else []
    for parts in [finite, *([part] for part in alone)]:
        own = reading(terms, parts)
        owned = {term.graph for term in own}
        others = [term for term in terms if term.graph not in owned]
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
    bins = Dequantisation(np.concatenate([part.levels for part in parts]))
    colours = greedy_colours(sparse.csr_array(scopes.T @ scopes))
    radices = [int(bins.levels[colours == colour].max()) for colour in range(colours.max() + 1)]
    if (total := math.prod(radices)) > _MOST_SETTINGS or total * scopes.shape[0] > MOST_NUMBERS:
        return None
    counts = bins.levels.astype(np.int64)
    strides = np.array([math.prod(radices[colour + 1 :]) for colour in range(len(radices))])[colours]
    levels = np.minimum(np.arange(total)[:, None] // strides % np.array(radices)[colours], counts - 1)
    settings = np.split(bins.of_levels(levels), np.cumsum([part.size for part in parts])[:-1], axis=1)
    if (tables := at_settings(density, terms, dict(zip(parts, settings, strict=True)))) is None:
        return None
    is_fixed = np.repeat([isinstance(table, np.ndarray) for table in tables], [term.size for term in terms])
    fixed = np.hstack([table for table in tables if isinstance(table, np.ndarray)])
    fixed = np.where(fixed > _IMPOSSIBLE, np.minimum(fixed, _INFINITE), _IMPOSSIBLE)
    graphs = [table for table in tables if not isinstance(table, np.ndarray)]
    values = _finite(pt.concatenate(graphs, axis=1)).ravel() if graphs else pt.constant(np.zeros(0))
    values = pt.specify_shape(values, total * int((~is_fixed).sum()))
    # Most of the fixed terms are checks that always pass, or do not change with the labels.
    changes = (fixed != fixed[0]).any(axis=0)
    constant, fixed = fixed[0, ~changes].sum(), fixed[:, changes]
    own = scopes[np.flatnonzero(~is_fixed)]
    factors = _factors(scopes[np.flatnonzero(is_fixed)[changes]], _FIXED, strides)
    if (stages := plan(factors + _factors(own, _VARYING, strides), counts, _MOST_ENTRIES)) is None:
        return None
    apart = np.flatnonzero(np.diff(own.indptr) == 0)
    log_p = (
        constant
        + _passed(stages, fixed.ravel(), values)
        + (taken(values, apart).sum() if apart.size else 0.0)
    )
    log_p = pt.switch(log_p < _IMPOSSIBLE / 2, -np.inf, pt.switch(log_p > _INFINITE / 2, np.inf, log_p))
    rest = Density([p for p in density.parts if p not in parts], log_p + total_of(others), density.probe)
    return Summed(density, rest, parts, stages, np.hstack(settings), fixed.ravel(), values)


def _finite(values: Any) -> Any:
    """NaN is no density, as on the general route, and must not spoil the other settings' sum."""
    return pt.switch(values > _IMPOSSIBLE, pt.switch(values < _INFINITE, values, _INFINITE), _IMPOSSIBLE)


def _factors(scopes: Scopes, source: int, strides: Integers) -> list[Factor]:
    """Of a source that has a row for each setting, and a column for each of ``scopes``."""
    variables, ends = scopes.indices.tolist(), scopes.indptr.tolist()
    steps = (strides[scopes.indices] * scopes.shape[0]).tolist()
    return [
        Factor(tuple(variables[a:b]), source, column, tuple(steps[a:b]))
        for column, (a, b) in enumerate(pairwise(ends))
        if a < b
    ]


def _passed(stages: list[Stage], fixed: Floats, values: Any) -> Any:
    """The log of the sum over all the labels."""
    arrays, totals = {_VARYING: values}, []
    for number, stage in enumerate(stages, 1):
        joint = pt.constant(stage.added({_FIXED: fixed[:, None]}, 1).ravel())
        entries = np.arange(stage.size).reshape(len(stage.scopes), -1)
        for source in sorted(stage.reads.keys() - {_FIXED}):
            rows, places = stage.reads[source]
            read = taken(arrays[source], places)
            is_aligned = np.array_equal(rows, np.arange(len(entries)))
            joint = joint + read if is_aligned else pt.inc_subtensor(taken(joint, entries[rows]), read)
        joint = joint.reshape((len(entries), stage.shape[0], math.prod(stage.shape[1:])))
        top = disconnected_grad(joint.max(axis=1))
        arrays[number] = (top + pt.log(pt.exp(joint - top[:, None]).sum(axis=1))).ravel()
        totals += [arrays[number].sum()] if len(stage.shape) == 1 else []
    return sum(totals)
