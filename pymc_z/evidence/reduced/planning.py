"""From a density and its latent field, if any, to a `Nested` estimator that is ready to run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_z.evidence.reduced.nested import Nested, NestedSampler, Outer
from pymc_z.montecarlo.adaptive import peaks
from pymc_z.montecarlo.adaptive.marginal import Marginal
from pymc_z.montecarlo.adaptive.proposal import Blend, Shapes
from pymc_z.montecarlo.adaptive.rounds import Adaptation, around
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.laplace import sparsity
from pymc_z.montecarlo.laplace.collapsed import (
    Collapsed,
    NoField,
    OverField,
    falls_as_a_power,
    groups_add_up,
    has_one_mode,
    share_out_of_reach,
)
from pymc_z.montecarlo.laplace.conditional import ROUGH, SMOOTH, Conditional, Laplace, Normal
from pymc_z.montecarlo.laplace.corrections import ever_finer, plain
from pymc_z.montecarlo.laplace.links import links_at, with_more_links
from pymc_z.montecarlo.pilot import log_weight_variance
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.smc.fitting import MOST_DIMENSIONS
from pymc_z.montecarlo.weights import log_mean, record_weights, spread_sample
from pymc_z.runtime import limits, progress, so_far
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched, Callback

_SURVEY_FOR_EACH = 12
_SPARE_OPERATIONS, _GRADIENTS_IN_A_CLIMB = 1e9, 30
_ONE_FAR_IN, _FURTHEST = 4, 4.5  # the second is the logarithm of a multiple of the prior's scale
_AXES_PROBED, _SIDE = 2, 3.5  # the second is in standard deviations
_TRIAL_DRAWS, _TRACE_DRAWS = 192, 256
_MOST_PATTERNS, _LINKS_CHECKED = 5, 64
# Variances of log weights: that which a field's correction aims at, and that past which nothing is tried.
_WANTED_NOISE, _HOPELESS = 0.45, 4.0
_MOST_OUT_OF_REACH = 0.004  # of Z; the weights cannot show that it is missing
_DEAREST_FIT = 1024  # evaluations; the longest corrections must still be allowed the wanted noise


class NotSuitedError(Exception):
    """The density has turned out not to be as this route needs. The text says how."""


class _MoreLinksError(Exception):
    """All that was planned rests on a Hessian with too few entries. The argument has more."""


def nested(
    inner: Conditional | Batched,
    outer: Integrand,
    straying: Flags,
    fields: Floats,
    draws: Floats | None,
    rng: np.random.Generator,
) -> Nested:
    """``inner`` is the field's density or, with no field, the whole one.

    ``outer`` describes the other coordinates, and its target is not used. Some starts go far out along the
    ``straying`` ones. ``fields``, (n, dim), are the initial field and some that are scattered.
    ``draws`` are a trace's outer coordinates.
    """
    progress.stage("Searching for the density's mass")
    collapsed: Collapsed = (
        NoField(inner) if isinstance(inner, Batched) else _over_field(inner, outer, fields, rng)
    )
    for _ in range(_MOST_PATTERNS):
        try:
            return _planned(collapsed, outer, straying, fields, draws, rng)
        except _MoreLinksError as error:
            (collapsed,) = error.args
    raise NotSuitedError("The latent variables kept showing new links.")


def _require_all_links(density: Outer, points: Floats, rng: np.random.Generator) -> None:
    if isinstance(collapsed := density.collapsed, OverField) and (
        fuller := with_more_links(collapsed.laplace, density.coordinates(points), rng)
    ):
        laplace = replace(fuller, tolerance=_tolerance(fuller.conditional))
        raise _MoreLinksError(OverField(laplace, plain(laplace.layout.dim)))


def _planned(
    collapsed: Collapsed,
    outer: Integrand,
    straying: Flags,
    fields: Floats,
    draws: Floats | None,
    rng: np.random.Generator,
) -> Nested:
    density, dim = Outer(collapsed, outer.target.bins), outer.target.dim + fields.shape[1]
    if not outer.target.dim:
        finer = _corrected(collapsed, np.zeros((1, 0)), fields[1:], rng)
        sampler = NestedSampler(replace(density, collapsed=next(finer)[0]), None)
        return Nested(sampler, dim, outer, None, (c for c, _ in finer), None, rng)
    draws = None if draws is None else density.points(spread_sample(draws, _TRACE_DRAWS))
    density, marginal, found = _searched(density, outer, straying, draws, rng)
    top = _about(max(found, key=lambda peak: peak.log_mass), outer)
    _require_all_links(density, np.repeat(top, 4, axis=0), rng)
    finer = _corrected(density.collapsed, density.coordinates(top), fields[1:], rng)
    collapsed, noise = next(finer)
    density = replace(density, collapsed=collapsed)
    marginal, first = density.marginal(marginal.scale), around(marginal, found, rng)
    adaptation = Adaptation(marginal, lambda x: density.weighed(x, rng)[1], first, len(found) > 1, rng)
    start = Blend(np.ones(1), [first]) if draws is None else adaptation.fitted_to(draws, np.ones(len(draws)))
    proposal = adaptation.run(start, noise)
    _require_all_links(density, proposal.draw(_LINKS_CHECKED, rng), rng)
    if min(map(log_weight_variance, adaptation.log_weights[-2:])) > _HOPELESS:
        raise NotSuitedError("No proposal that was fitted came near the posterior.")
    return Nested(NestedSampler(density, proposal), dim, outer, adaptation, (c for c, _ in finer), draws, rng)


def _over_field(
    conditional: Conditional, outer: Integrand, fields: Floats, rng: np.random.Generator
) -> Collapsed:
    """The Hessian's pattern is first read at two points, with every indicator on at one."""
    discrete, points = outer.target.discrete, [outer.initial + rng.uniform(0, 0.1, outer.initial.size)]
    points += [np.where(discrete, 30.0, outer.initial + rng.uniform(0.5, 1, discrete.size))] * bool(
        discrete.size
    )
    links = links_at(conditional, points, fields[0], rng)
    widths = np.maximum(np.abs(fields[0]), 1.0)
    laplace = Laplace(conditional, sparsity.layout_for(links), fields[0], widths, _tolerance(conditional))
    return _near(OverField(laplace, plain(conditional.dim)), outer.initial[None])


def _tolerance(conditional: Conditional) -> float:
    return ROUGH if conditional.has_groups else SMOOTH  # a group's quadrature hardly feels its centre


def _near(collapsed: Collapsed, point: Floats) -> Collapsed:
    """With Newton's method started from the field's mode at this point, (1, outer), if it has one there."""
    if not isinstance(collapsed, OverField):
        return collapsed
    laplace = collapsed.laplace
    with limits.paid(laplace.evaluations, laplace.cost / laplace.evaluations):
        normal = laplace.fit(point.T)
    so_far.record("the search", normal.log_mass[0], guess=True)
    return replace(collapsed, laplace=laplace.near(normal)) if np.isfinite(normal.log_mass[0]) else collapsed


def _searched(
    density: Outer, outer: Integrand, straying: Flags, draws: Floats | None, rng: np.random.Generator
) -> tuple[Outer, Marginal, list[peaks.Peak]]:
    """One climb, from the best of a survey, shows the scales in which the others are made."""
    dim, real = outer.target.dim, ~outer.target.discrete
    heights = Callback(dim, 0, lambda u, own=density: (own.approximated(own.points(u)), u[:, :0]))  # type: ignore[misc]
    start = replace(outer, target=Target(heights, density.bins, False)).start()
    marginal = density.marginal(start.components[0].scale)
    broad = Shapes(Mixture(start.components[:2]))
    scattered = density.points(drawn := broad.draw(peaks.MOST_CLIMBS, rng))
    drawn = drawn[: _SURVEY_FOR_EACH * dim]
    survey = np.vstack([density.points(outer.initial[None]), scattered[: len(drawn)]])
    survey = survey if draws is None else np.vstack([survey, draws[:: len(draws) // 8 + 1]])
    _require_all_links(density, survey, rng)
    values = marginal(survey)
    so_far.record("the search", log_mean(values[1 : 1 + len(drawn)] - broad.log_density(drawn)), guess=True)
    if not np.isfinite(values).any():
        raise NotSuitedError("It found no point with any density.")
    best = survey[[np.argmax(values)]]
    density = replace(density, collapsed=_near(density.collapsed, density.coordinates(best)))
    first = peaks.highest_peak(density.marginal(marginal.scale), best)
    density = replace(density, collapsed=_near(density.collapsed, density.coordinates(first.ends)))
    marginal = density.marginal(marginal.scale)
    if peaks.has_a_spike(marginal, first.ends[0], outer.landmarks):
        raise NotSuitedError("A prior has a narrow spike.")
    volume = first.shape.log_volume + real.sum() * np.log(2 * np.pi) / 2 if first.shape else 0.0
    so_far.record("the search", first.heights[0] + volume, guess=True)
    affordable = _SPARE_OPERATIONS / marginal.cost / (dim + 1) / _GRADIENTS_IN_A_CLIMB
    starts = np.vstack(
        [survey[np.argsort(-values)[1:3]], _varied(scattered, outer, straying, first.ends[0], rng)[2:]]
    )
    _require_all_links(density, starts[:_LINKS_CHECKED], rng)
    if (found := peaks.find_peaks(marginal, first, starts, int(affordable), rng)) is None:
        raise NotSuitedError("Its climbs kept ending at new peaks.")
    return density, marginal, found


def _varied(x: Floats, outer: Integrand, straying: Flags, peak: Floats, rng: np.random.Generator) -> Floats:
    """Starts that the prior would seldom give.

    Under heavy tails the data may have a mode far outside the prior. And some indicators matter only
    together, so a start may have most of them on.
    """
    discrete, n = outer.target.discrete, len(x)
    is_far = (np.arange(n) % _ONE_FAR_IN == _ONE_FAR_IN - 1)[:, None] & straying
    x = np.where(is_far, peak + (x - peak) * np.exp(rng.uniform(1, _FURTHEST, (n, 1))), x)
    rates = np.resize(np.linspace(1.1, -1, 8), (n, 1))
    return np.where((rng.random(x.shape) < rates) & discrete, outer.target.bins.levels - 1, x)


def _about(peak: peaks.Peak, outer: Integrand) -> Floats:
    """The peak's top, and points well to each side of it along the widest scales."""
    if peak.shape is None:
        return peak.ends[:1]
    widths = np.zeros(outer.target.dim)
    widths[~outer.target.discrete] = peak.shape.scale
    axes = np.argsort(-widths * (1 + 1e6 * outer.transformed))[:_AXES_PROBED]
    steps = _SIDE * np.eye(widths.size)[axes] * widths
    return peak.ends[0] + np.vstack([np.zeros(widths.size), steps, -steps])


def _sound_fit(laplace: Laplace, points: Floats, scattered: Floats, rng: np.random.Generator) -> Normal:
    """That at the first of ``points``, if the field has one mode at each of them."""
    with limits.paid(len(points) * laplace.evaluations, laplace.cost / laplace.evaluations):
        fits = [replace(laplace, tolerance=1e-8).fit(point[:, None]) for point in points]
    usable = [fit for fit in fits if fit.settled[0] and np.isfinite(fit.log_mass[0])]
    if not usable or usable[0] is not fits[0]:
        raise NotSuitedError("The latent variables have no mode that Newton's method could reach.")
    if laplace.conditional.has_groups and not groups_add_up(laplace, fits[0], rng):
        raise NotSuitedError("The groups' terms do not add up to the density.")
    if laplace.conditional.is_normal:
        return fits[0]
    if not all(has_one_mode(laplace, fit, scattered, rng) for fit in usable):
        raise NotSuitedError("The latent variables have several modes.")
    # With nothing outside the field no walk measures its tails, and a small one can go the general way.
    is_alone = not (points.size or laplace.conditional.has_groups) and laplace.layout.dim <= MOST_DIMENSIONS
    is_heavy = is_alone and falls_as_a_power(laplace, fits[0], rng)
    if is_heavy or share_out_of_reach(laplace, fits[0], rng) > _MOST_OUT_OF_REACH:
        raise NotSuitedError("The latent variables have heavy tails.")
    return fits[0]


def _corrected(
    collapsed: Collapsed, about: Floats, scattered: Floats, rng: np.random.Generator
) -> Iterator[tuple[Collapsed, float]]:
    """The cheapest correction that is good enough at ``about[0]``, with its variance; then dearer ones."""
    if not isinstance(collapsed, OverField):
        yield collapsed, 0.0
        return
    progress.stage("Correcting the Laplace approximation")
    normal, point = _sound_fit(collapsed.laplace, about, scattered, rng), about[:1]
    laplace = replace(collapsed.laplace, tolerance=ROUGH).near(normal)
    points, has_served = np.repeat(point, _TRIAL_DRAWS, axis=0), False
    for rivals in ever_finer(laplace, normal, rng):
        trials = [OverField(laplace, correction, normal) for correction in rivals]
        weights = [np.nan_to_num(t.weighed(points, rng)[1], nan=-np.inf, neginf=-np.inf) for t in trials]
        variances = [np.var(w) if np.isfinite(w).all() else log_weight_variance(w) for w in weights]
        best = int(np.argmin(variances))
        if not point.size:
            record_weights("a pilot run", weights[best])
        # Where the fit costs far more than its correction, a finer one is nearly free.
        fit = min(laplace.evaluations, _DEAREST_FIT) if point.size else 1
        share = min(4 * max(rivals[best].evaluations, 4) / fit, 1.0)
        if variances[best] < _WANTED_NOISE * (0.25 if laplace.conditional.has_groups else share):
            yield replace(trials[best], only=None if point.size else normal), float(variances[best])
            has_served = True
    if not has_served:
        raise NotSuitedError("The latent variables are too far from normal.")
