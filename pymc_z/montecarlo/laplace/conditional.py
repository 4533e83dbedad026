"""A density of many coordinates, the *field*, given a few *outer* ones; and its Laplace approximation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_z.montecarlo.laplace.cholesky import Factor
from pymc_z.montecarlo.laplace.sparsity import Layout, Probes
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Flags, Floats, Integers, kernel
from pymc_z.runtime.batched import Batched, Handle, evaluate
from pymc_z.runtime.simd.lanes import WIDTH

_MOST_HESSIANS, _MOST_HALVINGS = 40, 30
_MOST_STEPS_ON_ONE_HESSIAN = 6
_NUDGE = 1e-5  # of a coordinate's width; rounding and the third derivative then err about equally
_NUMBERS_IN_A_BLOCK, _MOST_NUMBERS_IN_A_BLOCK = 2**15, 2**22
_OPERATIONS_IN_NUMPY = 40  # for each coordinate of an evaluation, in the array arithmetic around it
SMOOTH, ROUGH = 1e-10, 3e-3
"""Tolerances: at which the approximation can be differenced, and at which it serves as a reference."""


class Heights(NamedTuple):
    """The log density, (n,); its gradient in the field, (dim, n); and each group's part, (groups, n)."""

    total: Floats
    slopes: Floats
    parts: Floats


@dataclass(frozen=True, eq=False)
class Conditional:
    """``context`` computes whatever depends on the outer coordinates alone, such as a kernel's factor.
    Its value is the sum of the terms that do, and its vector ends with one spare number.

    ``density`` takes the field and then that vector. It gives the gradient and then, if the field falls into
    independent ``groups``, their terms. If ``is_normal``, it is quadratic in the field. Where its sums
    cancel, a slope's changes below the share ``rounding`` of its usual ones mean nothing.
    """

    context: Batched | None
    density: Batched
    groups: Integers
    is_normal: bool
    rounding: float = 0.0

    @property
    def dim(self) -> int:
        return self.groups.size

    @property
    def has_groups(self) -> bool:
        return self.density.outputs > self.dim

    @property
    def cost(self) -> float:
        return self.density.cost + _OPERATIONS_IN_NUMPY * self.dim + 4 * self.density.inputs

    def inputs(self, outer: Floats) -> Floats:
        """For ``density``, from (outer, n), with room left for the field."""
        context = self.context.on_columns(outer)[1][:-1] if self.context else outer[:0]
        return np.concatenate([np.empty((self.dim, outer.shape[1])), context])

    def outer_terms(self, outer: Floats) -> Floats:
        """The sum of those that the field has no part in, from (outer, n)."""
        return self.context.on_columns(outer)[0] if self.context else np.zeros(outer.shape[1])

    def at(self, inputs: Floats, field: Floats) -> Heights:
        inputs[: self.dim] = field
        limits.check()
        total, vector = self.density.on_columns(inputs)
        return Heights(total, vector[: self.dim], vector[self.dim :] if self.has_groups else total[None])


@dataclass(frozen=True, eq=False)
class Normal:
    """The Laplace approximation for each column of ``inputs``. If there is one column, it serves for all."""

    inputs: Floats
    mode: Floats
    factor: Factor
    heights: Heights
    settled: Flags

    @property
    @np.errstate(all="ignore")
    def log_volume(self) -> Floats:
        """log det L⁻¹."""
        return -np.log(self.factor.diagonal).sum(axis=0)

    @property
    @np.errstate(invalid="ignore")
    def log_mass(self) -> Floats:
        """Laplace's estimate of the integral over the field."""
        mass = self.heights.total + self.log_volume + len(self.mode) * math.log(2 * math.pi) / 2
        return np.where(self.heights.total == -np.inf, -np.inf, mass)


@dataclass(frozen=True, eq=False)
class Laplace:
    """Newton's method from ``start``, until a step promises less than ``tolerance``.

    The Hessian is from differences of gradients, over steps in proportion to ``widths``.
    """

    conditional: Conditional
    layout: Layout
    start: Floats
    widths: Floats
    tolerance: float

    @property
    def evaluations(self) -> int:
        """In a typical fit."""
        return (self.layout.probes.colours + 2) * (1 if self.conditional.is_normal else 3)

    @property
    def cost(self) -> float:
        context, conditional = self.conditional.context, self.conditional
        each = self.layout.operations * (1 if conditional.is_normal else 3)
        return self.evaluations * conditional.cost + each + (context.cost if context else 0.0)

    @property
    def block(self) -> int:
        """The particles to fit together: what fills a cache, or else a few sets of lanes."""
        size = self.conditional.density.inputs + self.layout.rows.size
        most = np.clip(4 * _NUMBERS_IN_A_BLOCK // size, 256, 4096)
        count = np.clip(_NUMBERS_IN_A_BLOCK // self.conditional.dim, 4 * WIDTH, most)
        return WIDTH * max(int(min(count, _MOST_NUMBERS_IN_A_BLOCK // size)) // WIDTH, 1)

    def near(self, normal: Normal) -> Laplace:
        """Starting from the first particle of this fit."""
        widths = np.empty(self.layout.dim)
        widths[self.layout.order] = 1 / normal.factor.diagonal[:, 0]
        return replace(self, start=normal.mode[:, 0], widths=widths)

    @np.errstate(all="ignore")
    def fit(self, outer: Floats, starts: Floats | None = None) -> Normal:
        """At each column of ``outer``."""
        conditional, inputs = self.conditional, self.conditional.inputs(outer)
        field = np.repeat(self.start[:, None], outer.shape[1], axis=1) if starts is None else starts.copy()
        heights = conditional.at(inputs, field)
        factor = self._factor(inputs, field, heights.slopes)
        if conditional.is_normal:
            field += factor.colour(factor.whiten(heights.slopes))
            heights = conditional.at(inputs, field)
            return Normal(inputs, field, factor, heights, np.isfinite(heights.total))
        whole = normal = Normal(inputs, field, factor, heights, np.zeros(outer.shape[1], bool))
        active = np.arange(outer.shape[1])
        for _ in range(_MOST_HESSIANS):
            promise = np.sum(normal.factor.whiten(normal.heights.slopes) ** 2, axis=0) / 2
            whole.settled[active] = promise < self.tolerance
            going = np.flatnonzero((promise >= self.tolerance) & np.isfinite(promise + normal.heights.total))
            if not going.size:
                break
            before = normal.heights.total[going]
            normal, active = self._stepped(normal, going), active[going]
            whole.mode[:, active] = normal.mode
            whole.factor.put(active, normal.factor)
            for kept, new in zip(whole.heights, normal.heights, strict=True):
                kept[..., active] = new
            normal.heights.total[(normal.heights.total <= before) & (promise[going] > 1e-3)] = np.nan  # stuck
        return whole

    def _stepped(self, normal: Normal, particles: Integers) -> Normal:
        """The dearer a Hessian, the more steps are taken before the next."""
        inputs, field = normal.inputs.take(particles, axis=1), normal.mode.take(particles, axis=1)
        heights = Heights(*(part.take(particles, axis=-1) for part in normal.heights))
        factor = normal.factor.taken(particles)
        for _ in range(min(1 + self.layout.probes.colours // 4, _MOST_STEPS_ON_ONE_HESSIAN)):
            field, heights = self._uphill(
                inputs, field, heights, factor.colour(factor.whiten(heights.slopes))
            )
        return Normal(inputs, field, self._factor(inputs, field, heights.slopes), heights, normal.settled)

    def _uphill(
        self, inputs: Floats, field: Floats, heights: Heights, step: Floats
    ) -> tuple[Floats, Heights]:
        """Each group shortens its step until it no longer falls."""
        conditional, floor = self.conditional, heights.parts - 1e-11 * (1 + np.abs(heights.parts))
        reached, pending = conditional.at(inputs, field + step), np.arange(field.shape[1])
        for attempt in range(_MOST_HALVINGS + 1):
            fell = ~(reached.parts[:, pending] >= floor[:, pending])
            if not (pending := pending[(some := fell.any(axis=0))]).size:
                break
            shorter = 0.0 if attempt == _MOST_HALVINGS else 0.4 / (1 + attempt / 2)
            step[:, pending] *= np.where(fell[:, some], shorter, 1.0)[conditional.groups]
            again = conditional.at(inputs.take(pending, axis=1), field[:, pending] + step[:, pending])
            for kept, new in zip(reached, again, strict=True):
                kept[..., pending] = new
        return field + step, reached

    def _factor(self, inputs: Floats, field: Floats, slopes: Floats) -> Factor:
        layout, density, n = self.layout, self.conditional.density, field.shape[1]
        # A quadratic has no third derivative, so long steps only lessen the rounding.
        nudges = self.widths * (1.0 if self.conditional.is_normal else _NUDGE)
        inputs[: len(field)], precision = field, np.zeros((layout.rows.size, n))
        copies = np.tile(inputs, min(max(WIDTH // n, 1), layout.probes.colours))
        limits.check()
        with density.opened() as handle:
            _differences(handle, density.outputs, layout.probes, nudges, copies, slopes.copy(), precision)
        return Factor.of(layout, precision)


@kernel
def _differences(
    density: Handle, outputs: int, probes: Probes, nudges: Floats, x: Floats, slopes: Floats, out: Floats
) -> None:
    """``x`` may hold several copies of the particles, so that few particles still fill the lanes."""
    n, count = slopes.shape[1], probes.member_starts.size - 1
    value, after, kept = np.empty(x.shape[1]), np.empty((outputs, x.shape[1])), x[: len(slopes), :n].copy()
    for first in range(0, count, x.shape[1] // n):
        colours = range(first, min(first + x.shape[1] // n, count))
        for c in colours:
            for j in probes.members[probes.member_starts[c] : probes.member_starts[c + 1]]:
                moved = x[j, (c - first) * n :]
                for i in range(n):
                    moved[i] += nudges[j]
        evaluate(density, x, value, after)
        for c in colours:
            for j in probes.members[probes.member_starts[c] : probes.member_starts[c + 1]]:
                moved = x[j, (c - first) * n :]
                for i in range(n):
                    moved[i] = kept[j, i]
            for e in range(probes.entry_starts[c], probes.entry_starts[c + 1]):
                entry, inverse = out[probes.entries[e]], 1.0 / nudges[probes.moved[e]]
                before, changed = slopes[probes.read[e]], after[probes.read[e], (c - first) * n :]
                for i in range(n):
                    entry[i] = (before[i] - changed[i]) * inverse
