"""What can be done to a density before any of it is sampled: split it, sum out labels, and find a field."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from scipy.sparse.csgraph import connected_components

from pymc_z.diagnostics import thresholds
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property
from pymc_z.structure import fields, labels
from pymc_z.structure.curvature import has_steps
from pymc_z.structure.density import Density, Part, places_of, work
from pymc_z.structure.scopes import scopes_of
from pymc_z.structure.terms import reading, terms_of, total_of

# Within both, the general route takes about a second, and its search is the more thorough.
_FEW_DIMENSIONS, _LITTLE_WORK = 12, 20_000
_NUMBERS_FOR_A_LOG_DENSITY = 4  # for each that the model's own formulas read
_MOST_WITH_NO_FIELD, _FEWEST_IN_A_FUNNEL = 32, 4
_MOST_VARIABLES, _MOST_BLOCKS = 64, 12


def is_small(space: Space) -> bool:
    """Whether the model is not worth reducing. Nothing is built to find out."""
    if space.dim > _FEW_DIMENSIONS:
        return False
    model = space.model
    parameters = [v for rv in model.basic_RVs for v in rv.owner.inputs if isinstance(v.type, pt.TensorType)]
    numbers = space.kept("work", lambda: work([*model.potentials, *parameters], space.example))
    return numbers + sum(np.size(space.example[rv]) for rv in model.observed_RVs) <= _LITTLE_WORK


@dataclass(frozen=True, eq=False)
class Reduction:
    """``density`` has any labels ``summed`` out. Its ``field`` can be integrated given the rest."""

    density: Density
    summed: labels.Summed | None
    may_group: bool = True

    @cached_property
    def field(self) -> fields.LatentField | None:
        return fields.latent_field(self.density, self.may_group)

    @property
    def outer(self) -> list[Part]:
        return self.field.outer if self.field else self.density.parts

    @cached_property
    def can_nest(self) -> bool:
        """Whether climbs and importance sampling can take what is left, and are worth it."""
        density, outer = self.density, self.outer
        if places_of(outer).size > (fields.MOST_OUTER if self.field else _MOST_WITH_NO_FIELD):
            return False
        if not all(p.is_real or (p.is_finite and p.levels.max() <= labels.FEW_LEVELS) for p in outer):
            return False
        if has_steps(density, [part for part in outer if part.is_real]):
            return False
        if self.field and places_of(density.parts).size > _FEW_DIMENSIONS:
            return True
        return work([density.log_p], density.given(density.probe)) > _NUMBERS_FOR_A_LOG_DENSITY * _LITTLE_WORK


def reductions(density: Density, points: Floats) -> list[Reduction]:
    """Those to try, in order. Each is checked at ``points``, the model's flat vectors.

    Groups may leave a centred hierarchy outside, whose funnel has no peak. The whole field then takes it in.
    """
    found = []
    for reduction in _by_labels(density, points):
        found.append(reduction)
        if reduction.field and reduction.field.groups:
            whole = replace(reduction, may_group=False)
            found += [whole] * any(p.size >= _FEWEST_IN_A_FUNNEL for p in {*reduction.outer} - {*whole.outer})
    return found


def _by_labels(density: Density, points: Floats) -> list[Reduction]:
    """A sum over labels makes a mixture of a field that is normal given them.

    So they are first left in where each belongs to its own part of the field, as do those that choose a
    coefficient's scale. Labels that share a part can swap names, which makes peaks that no walk joins.
    """
    as_given, summed = Reduction(density, None), labels.summed(density)
    if summed is None or (summed.is_enumerated and as_given.field and as_given.can_nest):
        return [as_given]
    rng = np.random.default_rng(0)
    if not all(summed.gap_at(x, rng) < thresholds.LOG_DENSITY_ROUNDING for x in points):
        return [as_given]
    smaller = Reduction(summed.density, summed)
    is_no_gain = as_given.field and places_of(as_given.outer).size <= places_of(smaller.outer).size
    return [as_given, smaller] if is_no_gain and _share_nothing(as_given, summed.parts) else [smaller]


def _share_nothing(reduction: Reduction, parts: list[Part]) -> bool:
    """Whether the terms of no two of these labels read one coordinate of the field."""
    density, count = reduction.density, places_of(parts).size
    field = [part for part in density.parts if part not in reduction.outer]
    if (scopes := scopes_of(density, reading(terms_of(density), parts), parts + field)) is None:
        return False
    return np.unique(connected_components(scopes.T @ scopes, directed=False)[1][:count]).size == count


def independent_blocks(density: Density) -> list[Density]:
    """Densities of different variables, whose product is this one. Small ones stay together."""
    parts = density.parts
    if not 1 < len(parts) <= _MOST_VARIABLES:
        return [density]
    terms = terms_of(density)
    each = ({term.graph for term in reading(terms, [part])} for part in parts)
    reads = np.array([[term.graph in own for term in terms] for own in each], bool)
    count, numbers = connected_components(reads @ reads.T, directed=False)
    sizes, filling = np.bincount(numbers, [part.size for part in parts]), None
    for block in range(count):
        if filling is not None and sizes[filling] + sizes[block] <= _FEW_DIMENSIONS:
            numbers[numbers == block], sizes[filling] = filling, sizes[filling] + sizes[block]
        elif sizes[block] < _FEW_DIMENSIONS:
            filling = block
    if not 1 < np.unique(numbers).size <= _MOST_BLOCKS:
        return [density]
    owners = numbers[reads.argmax(axis=0)]  # a constant goes to the first

    def block_of(number: int) -> Density:
        own = [term for term, owner in zip(terms, owners, strict=True) if owner == number]
        variables = [part for part, owner in zip(parts, numbers, strict=True) if owner == number]
        return Density(variables, total_of(own), density.probe)

    blocks = [block_of(number) for number in np.unique(numbers)]
    total, whole = sum(block.at(density.probe) for block in blocks), density.at(density.probe)
    return blocks if abs(total - whole) <= thresholds.LOG_DENSITY_ROUNDING * (1 + abs(whole)) else [density]
