"""Search an integrand before estimating it, and stop at once if it has no finite, positive integral."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_z.errors import SamplingError, quoted
from pymc_z.evidence.integrand import integrand_of
from pymc_z.graph.space import Space
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.mode_search.ascent import climb
from pymc_z.montecarlo.mode_search.hasty import from_the_highest
from pymc_z.montecarlo.mode_search.integrability import escapes, flattest_direction, is_pole
from pymc_z.montecarlo.mode_search.search import (
    PARTICLES,
    ModeSearch,
    Trail,
    draws_near,
    search_modes,
    supported_draws,
    temper,
    unsearched,
)
from pymc_z.montecarlo.references.centring import Pooling, fit_pooling
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.weights import spread_sample
from pymc_z.runtime import limits, progress, so_far
from pymc_z.runtime.arrays import Floats

_MOST_AXES, _LEAST_REACH = 200, 1e-6
_POOLING_SHARE, _SEARCH_SHARE = 0.25, 0.7  # of what the limits leave
_LEAST_FOR_POOLING = 16 * PARTICLES  # evaluations; no tempering ends in fewer


class InfiniteMassError(SamplingError):
    """The density's integral diverges."""


class NoDensityError(SamplingError):
    """No point was found at which the density is positive."""


def fitted_space(space: Space) -> Space:
    """The same model with its hierarchies pooled as the data suggest, by one rough run that is then kept."""
    if not space.pooled.any() or not (space.model.observed_RVs or space.model.potentials):
        return space
    cost = space.target().density.cost
    if _POOLING_SHARE * limits.left(cost) < _LEAST_FOR_POOLING:
        return space

    with suppress(limits.LimitReached), limits.share(_POOLING_SHARE):
        pooling, log_z = limits.paid_each_time(partial(space.kept, "pooling"), partial(_pooling, space), cost)
        so_far.record("the search", log_z)
        return space.pooled_by(pooling)
    return space


def _pooling(space: Space) -> tuple[Pooling | None, float]:
    """With a rough log Z."""
    integrand, rng = integrand_of(space), np.random.default_rng(0)
    progress.stage("Choosing coordinates")
    start = integrand.start()
    x, log_share = supported_draws(integrand.target, start, rng)
    if len(x) < 8:
        return None, np.nan
    x, log_z = temper(integrand.target, start, x, rng, Trail(unsearched(x, log_share)))
    values = space.to_values(space.to_natural(x))
    pooling = fit_pooling(values[:, space.pooled], *space.pooled_priors(values))
    pooled = integrand_of(space.pooled_by(pooling))
    if not np.any(pooled.scale > 1e6 * integrand.scale):
        return pooling, log_z + log_share
    # A very vague prior on a scale can spread the new coordinates so far that a search is lost in them.
    x, _ = supported_draws(pooled.target, start := pooled.start(), rng)
    is_found = len(x) >= 8 and temper(pooled.target, start, x, rng)[1] > log_z - 20
    return pooling if is_found else None, log_z + log_share


def explore(integrand: Integrand, rng: np.random.Generator, seeds: Floats | None = None) -> ModeSearch:
    """Search from the broad start. If it misses the support, ``seeds`` or the initial point lead there.

    Where an estimate is wanted, the search leaves part of the call's limits for it, and says if it was cut.
    """
    progress.stage("Searching for the density's mass")
    start = integrand.start()
    trail = Trail(unsearched(integrand.initial[None]))
    if so_far.current() is None:
        return _searched(integrand, start, trail, rng, seeds)
    with suppress(limits.LimitReached), limits.share(_SEARCH_SHARE):
        return _searched(integrand, start, trail, rng, seeds)
    limits.cut_short("The search for modes")
    if trail.arrived:
        return trail.found
    if seeds is not None:
        return unsearched(spread_sample(seeds, PARTICLES))
    if len(x := trail.found.x) < 8:
        x = np.concatenate([x, start.draw(PARTICLES, rng)])
    return from_the_highest(integrand.target, start, replace(trail.found, x=x), rng)


def _searched(
    integrand: Integrand, start: Mixture, trail: Trail, rng: np.random.Generator, seeds: Floats | None
) -> ModeSearch:
    target = integrand.target
    x, log_share = supported_draws(target, start, rng)
    if len(x) < 8:
        known = np.concatenate([x, x[:0] if seeds is None else seeds[:1], integrand.initial[None]])
        known = known[target.density.log_density(known) > -np.inf]
        if not len(known):
            integrand.explain_failure()
            raise NoDensityError(
                "The model has no finite density at any start that was tried. Check it for NaN and infinity, "
                "as model.debug() does. If its support is small, give its variables an initval inside it."
            )
        x = draws_near(target, start, known[0], rng)
    # From a start far out in a funnel's mouth, even a proper density can look flat.
    require_finite_mass(integrand, x[np.argsort(-target.density.log_density(x))[: len(x) // 32 + 2]], rng)
    trail.found = found = search_modes(target, start, integrand.landmarks, x, log_share, rng, trail)
    require_finite_mass(integrand, found.x, rng)
    _require_no_pole(integrand, found.x, rng)
    return found


def _spread(x: Floats) -> Floats:
    return np.maximum(np.median(np.abs(x - np.median(x, axis=0)), axis=0), 1e-12)


def _require_no_pole(integrand: Integrand, x: Floats, rng: np.random.Generator) -> None:
    target, spread = integrand.target, _spread(x)
    if not (integrand.improper.any() and target.has_gradient) or target.discrete.any():
        return
    ends, heights, _ = climb(target.density, x[np.argsort(-target.density.log_density(x))[:4]], spread)
    peak, rays = ends[np.argmax(heights)], rng.standard_normal((3, target.dim)) * spread
    if all(is_pole(target.density, peak, ray, target.dim) for ray in rays):
        raise InfiniteMassError(
            f"The model has no finite Z: the density of {quoted(dict.fromkeys(integrand.names))} has a pole "
            "that cannot be integrated. Look for a log of, or a division by, something that reaches zero."
        )


def require_finite_mass(integrand: Integrand, x: Floats, rng: np.random.Generator) -> None:
    """By Fubini, Z is infinite if the integral along typical lines, or along typical rays, is."""
    loose = np.flatnonzero(integrand.improper)
    if not loose.size:
        return
    density, dim = integrand.target.density, integrand.target.dim
    # Copies of one draw have no spread, and so short a line would never leave it.
    spread = np.maximum(_spread(x), _LEAST_REACH * (1 + np.abs(x[0]))) * integrand.improper
    axes = loose[:: -(-loose.size // _MOST_AXES)]
    lines = [(sign * np.eye(1, dim, j)[0], 1) for j in axes for sign in (1, -1)]
    rays = [(rng.standard_normal(dim), loose.size) for _ in range(16 if loose.size > 1 else 0)]
    if (flattest := flattest_direction(density, x, spread)).any():
        lines += [(flattest, 1), (-flattest, 1)]
    for direction, dimensions in lines + rays:
        if escapes(density, x[rng.integers(len(x))], direction * spread, dimensions):
            names = dict.fromkeys(integrand.names[j] for j in np.flatnonzero(direction * spread))
            raise InfiniteMassError(
                f"The model has no finite Z: its density does not fall off fast enough as {quoted(names)} "
                "moves away. Check the energy's sign, add a term that confines the variable, or bound its "
                "support."
            )
