"""Reduce a model as far as its graph allows, and estimate what is left in the way that suits that."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.errors import SamplingError, quoted
from pymc_z.evidence.driver import Effort, drive
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exploration import InfiniteMassError, explore, require_finite_mass
from pymc_z.evidence.integrand import integrand_of, integrand_over, unconfined
from pymc_z.evidence.reduced.planning import NotSuitedError, nested
from pymc_z.evidence.selection import cheapest, first_sound
from pymc_z.graph.flat_graphs import gradient_if_any
from pymc_z.graph.layout import flatten
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.graph.space import Space
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.laplace.collapsed import Collapsed, OverField
from pymc_z.montecarlo.smc.fitting import MOST_DIMENSIONS
from pymc_z.montecarlo.weights import resample
from pymc_z.runtime import limits, progress, so_far
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Callback
from pymc_z.structure import fields
from pymc_z.structure.density import Density, Part, places_of, read
from pymc_z.structure.reduction import Reduction, independent_blocks, reductions
from pymc_z.structure.walks import Walks

_SCATTERED_FIELDS, _CHECKED_POINTS = 6, 3
_JOINT_DRAWS = 2048


@dataclass(eq=False)
class Routes:
    """``space`` is as written, and ``draws`` are a trace's in it. ``notes`` gains what is set aside."""

    space: Space
    effort: Effort
    draws: Floats | None
    rng: np.random.Generator
    notes: list[str]

    def estimates(self) -> Iterator[Estimate]:
        """By each route that applies, the cheapest first."""
        progress.stage("Reading the model's structure")
        if not (density := self._kept("graph", lambda: read(self.space))):
            return
        try:
            for estimate in self._of(density, is_whole=True):
                if unconfined(self.space).any() and estimate.x is not None:
                    require_finite_mass(
                        integrand_of(self.space), _whole_draws(estimate, 64, self.rng), self.rng
                    )
                yield estimate
        except InfiniteMassError:
            raise
        except SamplingError as error:  # if it is the model's own, the general route will meet it too
            self.notes.append(f"The reduced model was set aside. {error}")

    def _kept(self, key: Hashable, build: Callable[[], Any]) -> Any:
        with limits.compiling():
            return self.space.kept(key, build)

    def _of(self, density: Density, is_whole: bool) -> Iterator[Estimate]:
        def reduce() -> list[Reduction]:
            drawn = prior_draws(self.space)[:_CHECKED_POINTS]
            return reductions(density, np.vstack([density.probe, drawn[np.isfinite(drawn).all(axis=1)]]))

        for reduction in self._kept(("reduced", density), reduce):
            if not reduction.density.parts:
                yield self._summed_whole(reduction)
            if not self._kept(("can nest", reduction), partial(getattr, reduction, "can_nest")):
                continue
            try:
                yield (estimate := self._nested(reduction))
                causes = " ".join(problem.cause for problem in estimate.problems)
            except (NotSuitedError, SamplingError) as reason:
                causes = str(reason)
            self.notes.append(f"Adaptive importance sampling was set aside. {causes}")
        blocks = self._kept("blocks", lambda: independent_blocks(density)) if is_whole else []
        if len(blocks) > 1:
            yield self._product(blocks)
        elif reduction.summed or not is_whole:
            yield self._annealed(reduction)

    def _nested(self, reduction: Reduction) -> Estimate:
        space, latent, density = self.space, reduction.field, reduction.density
        outer, inner = places_of(reduction.outer), places_of(latent.parts if latent else [])

        def build() -> Any:
            progress.stage("Compiling the model")
            if latent:
                return fields.conditional_of(latent)
            return density.compiled(density.log_p, pt.zeros(1), density.parts, 1).counted()

        if (function := self._kept(("nested", reduction), build)) is None:
            raise NotSuitedError("The density has no gradient.")
        start, scattered = space.initial[inner], prior_draws(space)[:_SCATTERED_FIELDS, inner]
        scattered = np.where(np.isnan(scattered), start + self.rng.normal(0, 10, scattered.shape), scattered)
        unused = Target(Callback(outer.size, 0, lambda x: (x, x)), space.bins().of(outer), False)
        integrand, draws = integrand_over(space, outer, unused), self._draws(outer)
        straying = fields.may_stray(density, reduction.outer, latent.parts if latent else [])
        starts, walks = np.vstack([start, scattered]), latent.walks if latent else Walks.none(0)
        estimator = nested(function, integrand, straying, walks.positions(starts), draws, self.rng)
        estimate = drive(estimator, self.effort)
        # With nothing outside the field, no proposal adapts to its tails and no walk measures them.
        if not outer.size and inner.size <= MOST_DIMENSIONS and estimate.se_parts["tail"]:
            raise NotSuitedError("The tails are heavier than a Laplace approximation's.")
        if estimate.x is not None:
            estimate.x = x = estimator.coordinates(estimate.x)
            x[:, outer.size :] = walks.steps(x[:, outer.size :])
        estimate.notes += _notes_on(reduction, estimator.sampler.outer.collapsed)
        return self._completed(estimate, reduction, np.concatenate([outer, inner]))

    def _summed_whole(self, reduction: Reduction) -> Estimate:
        """Where there were labels and nothing else."""
        log_z = reduction.density.at(self.space.initial)
        if not math.isfinite(log_z):
            raise SamplingError("The sum over its labels is not finite.")
        none = np.zeros((_JOINT_DRAWS, 0))
        estimate = Estimate("exact", log_z, SeParts(), x=none, log_weights=np.full(len(none), log_z))
        return self._completed(estimate, reduction, places_of([]))

    def _draws(self, places: Integers) -> Floats | None:
        return None if self.draws is None or not places.size else self.draws[:, places]

    def _annealed(self, reduction: Reduction) -> Estimate:
        """The general route, on a block, or on what is left once labels are summed out."""
        density, places = reduction.density, places_of(reduction.density.parts)

        def target() -> Target:
            progress.stage("Compiling the model")
            slopes = [gradient_if_any(density.log_p, part.input) for part in density.parts]
            function = density.compiled(
                density.log_p, flatten([s for s, _ in slopes]), density.parts, places.size
            )
            return Target(
                function.counted(), self.space.bins().of(places), all(exists for _, exists in slopes)
            )

        integrand, draws = (
            integrand_over(self.space, places, self._kept(("target", density), target)),
            self._draws(places),
        )
        found = explore(integrand, self.rng, draws)
        estimate = cheapest(integrand, self.effort, self.rng, found.joined_by(draws), found.x)
        return self._completed(estimate, reduction, places)

    def _completed(self, estimate: Estimate, reduction: Reduction, places: Integers) -> Estimate:
        initial, summed = self.space.initial, reduction.summed

        def whole(x: Floats, rng: np.random.Generator) -> Floats:
            flat = np.repeat(initial[None], len(x), axis=0)
            flat[:, places] = x
            if summed:
                summed.draw_into(flat, rng)
            return flat

        notes = [f"Summed out {_names(summed.parts)}, {summed.how}."] if summed else []
        return replace(estimate, notes=notes + estimate.notes, as_written=whole)

    def _product(self, blocks: list[Density]) -> Estimate:
        each = replace(self, effort=self.effort.aiming_at(self.effort.target_se / math.sqrt(len(blocks))))
        found, x = list[Estimate](), np.repeat(self.space.initial[None], _JOINT_DRAWS, axis=0)
        for k, block in enumerate(blocks):
            with so_far.aside(), limits.share(1 / (len(blocks) - k)):
                found.append(estimate := first_sound(each._of(block, is_whole=False)))
            if estimate.x is not None:
                places = places_of(block.parts)
                x[:, places] = _whole_draws(estimate, _JOINT_DRAWS, self.rng)[:, places]
        log_z, methods = sum(estimate.log_z for estimate in found), {estimate.method for estimate in found}
        split = "; ".join(_names(block.parts) for block in blocks)
        return Estimate(
            min(methods, key=("smc", "ais", "importance", "exact").index),
            log_z,
            sum((estimate.se_parts for estimate in found), SeParts()),
            [problem for estimate in found for problem in estimate.problems],
            [f"Split into independent blocks: {split}.", *(note for e in found for note in e.notes)],
            float(np.fmin.reduce([estimate.ess for estimate in found])),
            float(np.fmax.reduce([estimate.pareto_k for estimate in found])),
            x=x if all(estimate.x is not None for estimate in found) else None,
            log_weights=np.full(_JOINT_DRAWS, log_z),
            as_written=lambda x, _: x,
        )


def _whole_draws(estimate: Estimate, count: int, rng: np.random.Generator) -> Floats:
    x, log_weights, whole = estimate.x, estimate.log_weights, estimate.as_written
    assert x is not None and log_weights is not None and whole is not None  # noqa: PT018
    return whole(x[resample(log_weights[: len(x)], count, rng)], rng)


def _names(parts: list[Part]) -> str:
    return quoted(part.name for part in parts)


def _notes_on(reduction: Reduction, collapsed: Collapsed) -> list[str]:
    notes = [f"Drew {_names(reduction.outer)} by adaptive importance sampling."] if reduction.outer else []
    if (latent := reduction.field) is None or not isinstance(collapsed, OverField):
        return notes
    how = f"by a Laplace approximation, corrected with {collapsed.correction.how}"
    groups = f", in {latent.groups.count:,} independent groups" if latent.groups else ""
    return [
        f"Integrated out {_names(latent.parts)}{groups}, {'in closed form' if latent.is_normal else how}.",
        *notes,
    ]
