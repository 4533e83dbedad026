"""Reduce a model as far as its graph allows, and estimate what is left in the way that suits that."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytensor.tensor as pt

from pymc_z.diagnostics import thresholds
from pymc_z.errors import SamplingError, quoted
from pymc_z.evidence.driver import Effort, drive
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import explore, require_finite_mass
from pymc_z.evidence.integrand import integrand_of, integrand_over
from pymc_z.evidence.reduced.nested import Nested
from pymc_z.evidence.reduced.planning import NotSuitedError, nested
from pymc_z.evidence.selection import cheapest
from pymc_z.graph.flat_graphs import gradient_if_any
from pymc_z.graph.layout import flatten
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.graph.space import Space
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.laplace.collapsed import OverField
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Callback
from pymc_z.structure import fields, labels
from pymc_z.structure.curvature import has_steps
from pymc_z.structure.density import Density, Part, places_of, read, work

# Below both, the general route takes about a second, and its search is the more thorough.
_FEW_DIMENSIONS, _LITTLE_WORK = 12, 20_000
_NUMBERS_FOR_A_LOG_DENSITY = 4  # for each that the model's own formulas read
_MOST_WITH_NO_FIELD = 32
_SCATTERED_FIELDS = 12


def is_small(space: Space) -> bool:
    model = space.model
    terms = [
        *model.potentials,
        *(v for rv in model.basic_RVs for v in rv.owner.inputs if isinstance(v.type, pt.TensorType)),
    ]
    rows = sum(np.size(space.example[rv]) for rv in model.observed_RVs)
    return (
        space.dim <= _FEW_DIMENSIONS
        and space.kept("work", lambda: work(terms, space.example)) + rows <= _LITTLE_WORK
    )


@dataclass(frozen=True, eq=False)
class Reduction:
    """``density`` is the model's with any labels ``summed`` out. Its ``field`` is integrated given the rest."""

    density: Density
    summed: labels.Summed | None
    field: fields.LatentField | None

    @property
    def outer(self) -> list[Part]:
        return self.field.outer if self.field else self.density.parts

    @property
    def can_nest(self) -> bool:
        """Whether what is left is within the reach of importance sampling and of climbs."""
        density, dim, real = self.density, places_of(self.outer).size, [p for p in self.outer if p.is_real]
        if dim > (fields.MOST_OUTER if self.field else _MOST_WITH_NO_FIELD) or has_steps(density, real):
            return False
        if not all(p.is_real or (p.is_finite and p.levels.max() <= labels.FEW_LEVELS) for p in self.outer):
            return False
        numbers = work([density.log_p], density.given(density.probe))
        is_dear = numbers > _NUMBERS_FOR_A_LOG_DENSITY * _LITTLE_WORK
        return is_dear or (self.field is not None and places_of(density.parts).size > _FEW_DIMENSIONS)


def _reduction(space: Space) -> Reduction | None:
    if (density := read(space)) is None:
        return None
    as_given, summed = Reduction(density, None, fields.latent_field(density)), labels.summed(density)
    # A sum over every combination would make a mixture of a field that is normal for each.
    if summed is None or (summed.is_enumerated and as_given.field and as_given.can_nest):
        return as_given
    rng = np.random.default_rng(0)
    points = [density.probe, *(x for x in prior_draws(space)[:3] if np.isfinite(x).all())]
    if not all(summed.gap_at(x, rng) < thresholds.LOG_DENSITY_ROUNDING for x in points):
        return as_given
    return Reduction(summed.density, summed, fields.latent_field(summed.density))


@dataclass(eq=False)
class Routes:
    """``space`` is as written, and ``draws`` are a trace's in it. ``notes`` say what was set aside, and why."""

    space: Space
    effort: Effort
    draws: Floats | None
    rng: np.random.Generator
    notes: list[str] = field(default_factory=list)

    def estimates(self) -> list[Estimate]:
        """Of each route that applies, until one passes its checks."""
        progress.stage("Reading the model's structure")
        with limits.compiling():
            reduction = self.space.kept("reduction", lambda: _reduction(self.space))
            can_nest = reduction and self.space.kept("can nest", lambda: reduction.can_nest)
        found: list[Estimate] = []
        if can_nest:
            try:
                found.append(self._nested(reduction))
                causes = [problem.cause for problem in found[-1].problems]
            except (NotSuitedError, SamplingError) as reason:
                causes = [f"Its reason: {reason}."]
            if not causes:
                return found
            self.notes.append(
                " ".join(["Importance sampling from a Laplace approximation was set aside.", *causes])
            )
        if reduction and reduction.summed:
            with suppress(SamplingError):
                found.append(self._annealed(reduction))
        return found

    def _nested(self, reduction: Reduction) -> Estimate:
        space, latent, density = self.space, reduction.field, reduction.density
        outer, inner = places_of(reduction.outer), places_of(latent.parts if latent else [])
        progress.stage("Compiling the model")
        with limits.compiling():
            if latent:
                function = space.kept("conditional", lambda: fields.conditional_of(latent))
            else:
                function = space.kept(
                    "values", lambda: density.compiled(density.log_p, pt.zeros(1), density.parts, 1).counted()
                )
            scattered = prior_draws(space)[:_SCATTERED_FIELDS, inner]
        if function is None:
            raise NotSuitedError("the density has no gradient")
        start = space.initial[inner]
        scattered = np.where(np.isnan(scattered), start + self.rng.normal(0, 10, scattered.shape), scattered)
        unused = Target(Callback(outer.size, 0, None), space.bins().of(outer), False)  # type: ignore[arg-type]
        draws = None if self.draws is None else self.draws[:, outer]
        estimator = nested(
            function, integrand_over(space, outer, unused), np.vstack([start, scattered]), draws, self.rng
        )
        estimate = drive(estimator, self.effort)
        if estimate.x is not None:
            estimate.x[:, : outer.size] = estimator.sampler.outer.coordinates(estimate.x[:, : outer.size])
        estimate.notes += _note_on(reduction, estimator)
        return self._completed(estimate, reduction, np.concatenate([outer, inner]))

    def _annealed(self, reduction: Reduction) -> Estimate:
        """The general route, on the density that is left once the labels are summed out."""
        density, places = reduction.density, places_of(reduction.density.parts)

        def target() -> Target:
            slopes = [gradient_if_any(density.log_p, part.input) for part in density.parts]
            function = density.compiled(
                density.log_p, flatten([s for s, _ in slopes]), density.parts, places.size
            )
            return Target(
                function.counted(), self.space.bins().of(places), all(exists for _, exists in slopes)
            )

        progress.stage("Compiling the model")
        with limits.compiling():
            integrand = integrand_over(self.space, places, self.space.kept("summed", target))
        estimate = cheapest(integrand, self.effort, self.rng, explore(integrand, self.rng))
        return self._completed(estimate, reduction, places)

    def _completed(self, estimate: Estimate, reduction: Reduction, places: Floats) -> Estimate:
        initial, summed = self.space.initial, reduction.summed

        def whole(x: Floats, rng: np.random.Generator) -> Floats:
            flat = np.repeat(initial[None], len(x), axis=0)
            flat[:, places] = x
            if summed:
                summed.draw_into(flat, rng)
            return flat

        if summed:
            estimate.notes.insert(
                0, f"{quoted(part.name for part in summed.parts)} was summed out, {summed.how}."
            )
        estimate.as_written = whole
        return estimate


def _note_on(reduction: Reduction, estimator: Nested) -> list[str]:
    latent, collapsed = reduction.field, estimator.sampler.outer.collapsed
    if latent is None or not isinstance(collapsed, OverField):
        return []
    names = quoted(part.name for part in latent.parts)
    given = f", given {quoted(part.name for part in latent.outer)}" if latent.outer else ""
    if latent.is_normal:
        return [f"{names} was integrated out in closed form{given}."]
    groups = f" in {latent.groups.count:,} independent groups" if latent.groups else ""
    return [
        f"{names} was integrated out{groups}{given}, by a Laplace approximation with {collapsed.correction.how}."
    ]
