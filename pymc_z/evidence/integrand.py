"""What the estimators integrate: a density on real space, and a broad distribution to search it from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_z.errors import quiet
from pymc_z.graph import prior_kinds
from pymc_z.graph.charts import is_angle
from pymc_z.graph.prior_draws import prior_draws
from pymc_z.graph.space import Space
from pymc_z.numerics.annealing import Target
from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.batched import Callback
from pymc_z.numerics.cells import Cells
from pymc_z.numerics.mixture import Component, Mixture
from pymc_z.numerics.rays import extents

# (share, tails, width where the prior gives a scale, width where it gives none)
_LAYERS = (
    (0.5, 6.0, 1.0, 1.0),
    (0.15, 3.0, 0.3, 0.2),
    (0.2, 3.0, 2.0, 4.0),
    (0.1, 2.0, 4.0, 20.0),
    (0.05, 2.0, 1.0, 200.0),
)


@dataclass(frozen=True, eq=False)
class Integrand:
    """For each coordinate: its variable's name, whether no prior confines it, and whether it is a logarithm.

    ``centre`` and ``scale`` describe the prior, and are NaN where it has no draws.
    """

    target: Target
    initial: Floats
    names: list[str]
    centre: Floats
    scale: Floats
    improper: Flags
    transformed: Flags
    explain_failure: Callable[[], None] = lambda: None

    def start(self) -> Mixture:
        """The prior's spread, or the density's own extent where there is none, at several widths."""
        unknown = np.isnan(self.scale)
        centre, scale = np.where(unknown, self.initial, self.centre), self.scale.copy()
        scale[unknown] = extents(self.target.density, self.initial, unknown)
        loose = unknown & ~self.transformed
        return Mixture(
            [
                Component(share, dof, centre, scale * np.where(loose, wider, width))
                for share, dof, width, wider in _LAYERS
            ]
        )

    def restricted(self, free: Flags, point: Floats) -> Integrand:
        """The density as a function of the ``free`` coordinates, with the others held at ``point``."""
        if free.all():
            return self
        whole, size = self.target, int(free.sum())

        def evaluate(x: Floats) -> tuple[Floats, Floats]:
            columns = np.repeat(point[:, None], len(x), axis=1)
            columns[free] = x.T
            value, gradient = whole.density.on_columns(columns)
            return value, gradient[free].T

        target = Target(Callback(size, size, evaluate), Cells(whole.cells.levels[free]), whole.has_gradient)
        names = [name for name, kept in zip(self.names, free, strict=True) if kept]
        arrays = "initial", "centre", "scale", "improper", "transformed"
        return replace(self, target=target, names=names, **{key: getattr(self, key)[free] for key in arrays})


def integrand_of(space: Space, terms: Sequence[Any] | None = None) -> Integrand:
    """Of the whole model, or of these of its variables and potentials."""
    model, target, draws = space.model, space.target(terms), prior_draws(space)
    with quiet():  # a variable with no draws is all NaN
        low, centre, high = np.nanquantile(draws, [0.16, 0.5, 0.84], axis=0)
    scale = np.where((high > low) & (np.isfinite(draws).sum(axis=0) >= 8), (high - low) / 2, np.nan)
    unbounded = [rv for rv in model.free_RVs if prior_kinds.is_flat(rv) or prior_kinds.is_energy(rv)]
    improper = space.coordinates(unbounded) | np.isnan(scale)
    transformed = space.coordinates(
        [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] or is_angle(rv, model)]
    )
    transformed &= ~space.pooled
    return Integrand(
        target, space.initial, space.names, centre, scale, improper, transformed, space.explain_failure
    )
