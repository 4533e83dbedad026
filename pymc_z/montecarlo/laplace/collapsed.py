"""A density with its field integrated out: roughly, for a search, and without bias, for weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pymc_z.montecarlo.laplace.conditional import Laplace, Normal
from pymc_z.montecarlo.laplace.corrections import ByGroup, Correction, by_group, fewest_points
from pymc_z.montecarlo.mode_search.ascent import InPython, climb, has_a_valley
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import even_slices, in_parallel, lane_slices
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.simd.lanes import WIDTH

_ROUNDING = 1e-9
_FAR = np.geomspace(10, 1e5, 6)  # in standard deviations
_REACH, _REACH_OF_A_LATTICE, _MOST_AXES = 10.0, 20.0, 256  # the first two are in standard deviations
_RAYS, _CONCAVE = 16, 1.9
_SHALLOW = 0.5  # in log density
_FAR_BELOW = 1e3  # in log density, for each coordinate; from lower starts a climb would not end


class Collapsed(Protocol):
    """The methods take the outer coordinates, (n, outer)."""

    @property
    def evaluations(self) -> int:
        """For each point that is `weighed`."""

    @property
    def cost(self) -> float:
        """Of each of those."""

    def approximated(self, outer: Floats) -> Floats: ...

    def outer_terms(self, outer: Floats) -> Floats:
        """Those beside a field that it has no part in, such as the priors of its scales."""

    def weighed(self, outer: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Fields, (n, dim), and the logarithms of weights whose mean is the density of ``outer``.

        A weight that could not be computed is NaN.
        """


@dataclass(frozen=True, eq=False)
class NoField:
    density: Batched
    evaluations = 1

    @property
    def cost(self) -> float:
        return self.density.cost

    def approximated(self, outer: Floats) -> Floats:
        return self.density(outer)[0]

    def outer_terms(self, outer: Floats) -> Floats:
        return np.zeros(len(outer))

    def weighed(self, outer: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        return outer[:, :0], self.approximated(outer)


@dataclass(frozen=True, eq=False)
class OverField:
    """``only`` is the fit for all points, where they are all the same."""

    laplace: Laplace
    correction: Correction
    only: Normal | None = None

    @property
    def evaluations(self) -> int:
        return self.correction.evaluations + (0 if self.only else self.laplace.evaluations)

    @property
    def cost(self) -> float:
        laplace = self.laplace
        each = laplace.conditional.cost + 2 * laplace.layout.rows.size
        return (self.correction.evaluations * each + (0 if self.only else laplace.cost)) / self.evaluations

    def approximated(self, outer: Floats) -> Floats:
        """Laplace's own error, over many groups with few rows each, can add up to a false mode."""
        laplace, rule = self.laplace, self._rule

        @np.errstate(all="ignore")
        def heights(cut: slice) -> Floats:
            normal = laplace.fit(outer[cut].T)
            return (
                rule(laplace.conditional, normal, cut.stop - cut.start, None)[1] if rule else normal.log_mass
            )

        evaluations = laplace.evaluations + (rule.evaluations if rule else 0)
        with limits.paid(len(outer) * evaluations, cost := laplace.cost / laplace.evaluations):
            cuts = lane_slices(len(outer), laplace.block, evaluations * cost)
            return np.concatenate(list(in_parallel(heights, cuts)))

    def outer_terms(self, outer: Floats) -> Floats:
        return self.laplace.conditional.outer_terms(outer.T)

    @cached_property
    def _rule(self) -> ByGroup | None:
        """Its error falls exponentially with its points, and adds up over the groups."""
        laplace = self.laplace
        if not laplace.conditional.has_groups:
            return None
        digits = round(np.log10(laplace.conditional.groups.max() + 1))
        return by_group(laplace, fewest_points(laplace) * max(digits - 2, 1), 1.0)

    def weighed(self, outer: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        most = max(self.laplace.block, 64 if self.only else 0)
        cuts = lane_slices(len(outer), most, self.evaluations * self.cost)
        fields, log_weights = np.empty((len(outer), self.laplace.layout.dim)), np.empty(len(outer))

        @np.errstate(all="ignore")
        def fill(task: tuple[slice, np.random.Generator]) -> None:
            cut, own = task
            normal = self.only or self.laplace.fit(outer[cut].T)
            field, weights = self.correction(self.laplace.conditional, normal, cut.stop - cut.start, own)
            # That Newton's start has no density says nothing of other fields.
            if (failed := np.broadcast_to(~np.isfinite(normal.log_mass), weights.shape)).any():
                ruled_out = self.outer_terms(outer[cut][failed]) == -np.inf
                weights[failed] = np.where(ruled_out, -np.inf, np.nan)
            fields[cut], log_weights[cut] = field.T, weights

        with limits.paid(len(outer) * self.evaluations, self.cost):
            list(in_parallel(fill, list(zip(cuts, rng.spawn(len(cuts)), strict=True))))
        return fields, log_weights


@np.errstate(all="ignore")
def groups_add_up(laplace: Laplace, normal: Normal, rng: np.random.Generator) -> bool:
    """Whether moving some groups from this one fit's mode changes the density by the sum of their changes."""
    conditional, count, at_mode = laplace.conditional, 2 * WIDTH, normal.heights
    inputs, moves = (
        np.repeat(normal.inputs, count, axis=1),
        normal.factor.colour(rng.normal(size=(conditional.dim, count))),
    )
    chosen = rng.random((len(at_mode.parts), count)) < 0.5
    each = np.where(chosen, conditional.at(inputs, normal.mode + moves).parts - at_mode.parts, 0.0).sum(
        axis=0
    )
    whole = conditional.at(inputs, normal.mode + moves * chosen[conditional.groups]).total - at_mode.total
    return bool(np.allclose(each, whole, rtol=0, atol=_ROUNDING * (1e3 + abs(at_mode.total[0]))))


@np.errstate(all="ignore")
def share_out_of_reach(laplace: Laplace, normal: Normal, rng: np.random.Generator) -> float:
    """Of the mass about this one fit's mode, roughly that in tails too long for any correction to draw from.

    Along each axis, the density is taken to fall on as a power of the distance.
    """
    conditional, dim = laplace.conditional, laplace.layout.dim
    reach, total = _REACH_OF_A_LATTICE if conditional.has_groups else _REACH, 0.0
    axes = rng.permutation(dim)[:_MOST_AXES]
    for cut in even_slices(axes.size, max(laplace.block // 4, 1)):
        steps = normal.factor.colour(reach * (np.arange(dim)[:, None] == axes[cut]))
        fields = normal.mode + np.hstack([steps, -steps, 2 * steps, -2 * steps])
        with limits.paid(count := fields.shape[1], conditional.cost):
            heights = conditional.at(np.repeat(normal.inputs, count, axis=1), fields).total
        near, far = (heights - normal.heights.total).reshape(2, -1)
        powers = np.maximum((near - far) / np.log(2), 1.5)
        total += np.nansum(np.exp(near) * reach / (powers - 1)) / np.sqrt(2 * np.pi)
    return float(total * dim / axes.size)


@np.errstate(all="ignore")
def falls_as_a_power(laplace: Laplace, normal: Normal, rng: np.random.Generator) -> bool:
    """Along rays from this one fit's mode. A log-concave density falls twice as far at twice the distance."""
    conditional = laplace.conditional
    steps = normal.factor.colour(_REACH * rng.standard_normal((laplace.layout.dim, _RAYS)))
    fields = normal.mode + np.hstack([steps, 2 * steps])
    with limits.paid(2 * _RAYS, conditional.cost):
        heights = conditional.at(np.repeat(normal.inputs, 2 * _RAYS, axis=1), fields).total
    near, far = (normal.heights.total - heights).reshape(2, -1)
    return bool(np.mean(far < _CONCAVE * near) > 0.5)


@np.errstate(all="ignore")
def has_one_mode(laplace: Laplace, normal: Normal, starts: Floats, rng: np.random.Generator) -> bool:
    """Whether climbs from ``starts``, (n, dim), all end with no valley before this one fit's mode."""
    conditional, mode, dim = laplace.conditional, normal.mode.T, laplace.layout.dim

    def heights(fields: Floats) -> tuple[Floats, Floats]:
        with limits.paid(len(fields), conditional.cost):
            found = conditional.at(np.repeat(normal.inputs, len(fields), axis=1), fields.T)
        # Far out, rounding can make a normaliser 0, as that of a truncated count.
        return np.where(found.total < np.inf, found.total, np.nan), found.slopes

    # Under heavy tails the data have a mode of their own, which may lie far outside the prior on either side.
    far = normal.factor.colour(rng.standard_normal((dim, _FAR.size)) * _FAR).T
    offsets = np.vstack([starts - mode, far])
    starts = mode + np.vstack([offsets, -offsets])
    for _ in range(40):
        if not (low := ~(heights(starts)[0] > normal.heights.total - _FAR_BELOW * dim)).any():
            break
        starts = np.where(low[:, None], (starts + mode) / 2, starts)

    # A climb's point is its step from its start, in the fit's coordinates, and then that start's number.
    def field_at(z: Floats) -> Floats:
        return starts[z[:, -1].astype(int)] + normal.factor.colour(z[:, :-1].T).T

    def standardised(z: Floats) -> tuple[Floats, Floats]:
        values, slopes = heights(field_at(z))
        return values, np.column_stack([normal.factor.whiten(slopes).T, np.zeros(len(z))])

    first = np.column_stack([np.zeros_like(starts), np.arange(len(starts))])
    ends = field_at(climb(InPython(standardised), first, np.append(np.ones(dim), 0), 0.01)[0])
    return not any(has_a_valley(lambda x: heights(x)[0], mode, end[None], _SHALLOW)[0] for end in ends)
