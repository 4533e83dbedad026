"""A user's trace as flat vectors, and the checks that it can stand for this model's posterior."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.mixing import of_chains, of_divergences
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.statistics import effective_draws
from pymc_z.errors import InputError
from pymc_z.evidence.bridge.estimator import REMEDY, drift_of
from pymc_z.graph.space import Space
from pymc_z.montecarlo.annealing import stationary_moves
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_single
from pymc_z.results import traces
from pymc_z.runtime.arrays import Flags, Floats

_MOST_COORDINATES_JUDGED = 24
_MOST_UNMOVED = 0.05
_CHANCE_ESCAPES = 12
_LEAST_LANDING = 0.1  # where floating point did the rounding, moves land at 0.3 to 1 times the trace's rate
_LONGEST_REST = 25


@dataclass(frozen=True, eq=False)
class TraceDraws:
    """``x`` is (chain, draw, dim). A draw that was rounded onto a bound when stored is not ``usable``."""

    x: Floats
    usable: Flags
    log_p: Floats
    divergences: int
    space: Space
    dtypes: dict[str, np.dtype]

    @property
    def flat(self) -> Floats:
        return self.x[self.usable]

    @property
    def seeds(self) -> Floats | None:
        """The draws to start other methods from. A chain that stuck would pass for a peak of no width."""
        x, kept = self.x[..., ~self.space.discrete], self.usable.copy()
        if x.size:
            stuck = (x[:, _LONGEST_REST:] == x[:, :-_LONGEST_REST]).all(axis=2)
            kept[:, _LONGEST_REST:] &= ~stuck
            kept[:, :-_LONGEST_REST] &= ~stuck
        return self.x[kept] if kept.any() else None

    def storable(self, x: Floats) -> Flags:
        """Which of these points would still be usable after being stored as the trace's draws were."""
        with np.errstate(all="ignore"):
            natural = self.space.to_natural(x)
            stored = {name: value.astype(self.dtypes[name]) for name, value in natural.items()}
        return np.isfinite(self.space.from_natural(stored, None)).all(axis=1)


def read_trace(space: Space, idata: compat.Trace, rng: np.random.Generator) -> TraceDraws:
    natural = traces.posterior_draws(idata, space.model, {slot.name: slot.shape for slot in space.natural})
    sizes = next(iter(natural.values())).shape[:2]
    x = space.from_natural(natural, rng)
    usable = np.isfinite(x).all(axis=1)
    log_p = space.target().density.log_density(np.where(usable[:, None], x, space.initial))
    # A draw on a bound maps to infinity, and one beyond it to NaN. Only simplexes give NaN on a bound.
    on_a_bound = np.isinf(x).any(axis=1)
    for values in natural.values():
        on_a_bound |= (values.reshape(len(x), -1) == 0).any(axis=1)
    impossible = np.where(usable, log_p == -np.inf, ~on_a_bound)
    if impossible.mean() > 0.002 or usable.sum() < 2:
        raise InputError(
            f"{max(impossible.sum(), (~usable).sum())} of the trace's {len(x)} draws have no density under "
            "this model, so they were not sampled from it. Pass the trace of this model."
        )
    usable &= ~impossible
    dtypes = {name: values.dtype for name, values in natural.items()}
    shaped = x.reshape(*sizes, -1), usable.reshape(sizes), log_p.reshape(sizes)
    return TraceDraws(*shaped, traces.divergences(idata), space, dtypes)


def health(draws: TraceDraws) -> tuple[list[Problem], list[str]]:
    """Problems and notes, from R-hat, ESS and divergences."""
    log_p = np.where(draws.usable, draws.log_p, draws.log_p[draws.usable].min())
    x = np.clip(np.nan_to_num(draws.x), draws.flat.min(axis=0), draws.flat.max(axis=0))
    problems = of_chains(np.dstack([log_p, x]), ["the log density", *map(repr, draws.space.names)], REMEDY)
    remedy = "Sample with a higher target_accept or a non-centred model, or use pz.ais, which needs no trace."
    if (diverged := of_divergences(draws.divergences, log_p.size, remedy)) or not draws.divergences:
        return problems + diverged, []
    note = f"The trace has {draws.divergences} divergences in {log_p.size} draws, too few to matter here."
    return problems, [note]


@dataclass(frozen=True, eq=False)
class _Drift:
    """How moves changed each feature, (chain, draw, features), and three shares of the draws."""

    changes: Floats
    escaped: float
    unmoved: float
    on_a_bound: float

    def feature_past(self, limit: float) -> int | None:
        """One whose mean change is over ``limit`` standard errors."""
        effects = np.abs(self.changes.mean(axis=(0, 1))) / (self.changes.std(axis=(0, 1)) + 1e-12)
        for j in np.argsort(-np.nan_to_num(effects))[:_MOST_COORDINATES_JUDGED]:
            series, needed = self.changes[..., j], (limit / max(effects[j], 1e-12)) ** 2
            if series.size > needed and effective_draws(series) > needed:
                return int(j)
        return None


def stationarity(
    integrand: Integrand, draws: TraceDraws, rng: np.random.Generator
) -> tuple[list[Problem], float, float]:
    """Moves that leave this model's posterior unchanged must leave its draws' averages unchanged too.

    With the problems come two shares of the draws: those that moves carry past the trace's range, as down a
    funnel, and those that lie on a bound where moves seldom land, so that something else rounded them.
    """
    target, thin = integrand.target, -(-int(draws.usable.sum()) // 4000)
    x, usable = draws.x[:, ::thin], draws.usable[:, ::thin]
    before, low, high = x[usable], draws.flat.min(axis=0), draws.flat.max(axis=0)
    frame = Mixture([fit_single(before, np.ones(len(before)))])
    centre = frame.components[0].centre
    scale = np.median(np.abs(before - centre), axis=0) * 3 + 1e-300
    extremes = np.quantile(draws.log_p[draws.usable], [0.001, 0.999]) + np.array([-5, 5])

    def features(points: Floats, log_p: Floats) -> Floats:
        z = np.tanh((points - centre) / scale)
        return np.column_stack([np.clip(log_p, *extremes), z, z**2])

    def moved(*sizes: float) -> _Drift:
        steps = target.first_step * np.array(sizes * (1 if target.has_gradient else 4))
        after = stationary_moves(target, frame, before, steps, rng).x
        kept = draws.storable(after) if rounded else np.ones(len(after), bool)
        # The steps read the same backwards, so undoing those that end on a rounded bound keeps balance.
        after = np.where(kept[:, None], after, before)
        changes = np.zeros((*usable.shape, 1 + 2 * target.dim))
        changes[usable] = features(after, target.density.log_density(after)) - at_first
        escapes = int(np.sum([after < low, after > high], axis=1).max()) - _CHANCE_ESCAPES
        unmoved = (after == before).all(axis=1).mean()
        return _Drift(changes, max(escapes, 0) / len(before), unmoved, 1 - kept.mean())

    def coarse(drift: _Drift) -> float:
        return rounded if drift.on_a_bound < _LEAST_LANDING * rounded else 0.0

    rounded = float(np.mean(~draws.usable))
    at_first = features(before, draws.log_p[:, ::thin][usable])
    limit = 1.0 - ndtri(thresholds.FALSE_DRIFT / at_first.shape[1])
    if target.has_gradient and not target.discrete.any():
        # One accepted trajectory forgets its start. Short steps cost most, so they wait for a bad sign.
        quick = moved(0.7, 0.7)
        bad_sign = quick.escaped or coarse(quick) or quick.unmoved >= _MOST_UNMOVED
        if not bad_sign and quick.feature_past(0.55 * limit) is None:
            return [], 0.0, 0.0
    drift = moved(0.8, 0.3, 0.1, 0.3, 0.8)
    if (j := drift.feature_past(limit)) is None:
        return [], drift.escaped, coarse(drift)
    name = repr(integrand.names[(j - 1) % target.dim]) if j else "the log density"
    changes = drift.changes[..., j]
    errors = abs(changes.mean()) / (changes.std() + 1e-12) * effective_draws(changes) ** 0.5
    return [drift_of(name, errors, limit)], drift.escaped, coarse(drift)
