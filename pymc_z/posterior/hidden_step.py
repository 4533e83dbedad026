"""The step of `pm.sample` that moves a hidden field, and any parameters whose Z cannot be summed.

Given the field x, θ has the likelihood exp(-E(x; θ)) / Z(θ) of one observed row, so it moves by the exchange
algorithm. The field pins θ more tightly than the data do, and so a draw alternates the two several times.
Most proposals are drawn towards θ's regression on the field, and every fourth is a random walk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_z import compat
from pymc_z.graph.space import Space
from pymc_z.models.family import Family
from pymc_z.montecarlo.discrete.chains import cool, scattered
from pymc_z.montecarlo.discrete.field import Field
from pymc_z.montecarlo.mcmc.step_size import adapted
from pymc_z.posterior.hidden_prior import ContinuousPrior, DiscretePrior, Prior, Swept, enough_steps
from pymc_z.runtime.arrays import Floats
from pymc_z.sampling.step_method import CompiledStep, Point
from pymc_z.structure.density import read
from pymc_z.structure.scopes import scopes_of
from pymc_z.structure.terms import reading, terms_of

_TARGET_ACCEPT = 0.3
_MEASURED_AT = 10, 60, 300  # draws of tuning
_FIRST_STEPS, _FEWEST_STEPS, _COOLING_SWEEPS = 8, 4, 30
_MOST_GUIDED = 6  # parameters whose regression the tuning has draws enough for
_MOST_MIRRORED = 1024  # past so many units, data never let all of them change at once
_WORK_IN_A_DRAW, _OVERHEAD, _MOST_CYCLES = 256, 16, 16  # in evaluations


def unit_weights(prior: DiscretePrior) -> Callable[[Floats], Floats] | None:
    """From a point to the log-likelihood of each unit's each level; None if some term reads two units."""
    model, alphabet = prior.space.model, prior.alphabet
    others = [potential for potential in model.potentials if potential is not prior.terms[1]]
    density = read(Space(compat.view_of(model, potentials=others), integrable=False))
    if density is None:
        return None
    (part,) = (part for part in density.parts if part.name == prior.rv.name)
    terms = reading(terms_of(density), [part])
    if (scopes := scopes_of(density, terms, [part])) is None or np.diff(scopes.indptr).max(initial=0) > 1:
        return None
    every = pt.concatenate([term.graph.ravel() for term in terms])
    levels = np.minimum(np.arange(alphabet.counts.max())[:, None], alphabet.counts - 1)
    each = [clone_replace(every, {part.input: pt.constant(x.astype(float))}) for x in alphabet.values(levels)]
    function = density.compiled(
        pt.zeros(()), pt.concatenate(each), density.parts, len(each) * scopes.shape[0]
    )
    owners = scopes.T.tocsr().astype(float)

    def weights(point: Floats) -> Floats:
        values = function.on_columns(point[:, None])[1].reshape(len(each), -1)
        return owners @ np.where(np.isnan(values), -np.inf, values).T

    return weights


@dataclass
class _Chain:
    steps: int
    root: Floats
    scales: list[float] = field(default_factory=lambda: [1.0, 1.0])
    """Those of the proposals that the ``guide`` pulls, and of the random walk."""
    guide: tuple[Floats, Floats] | None = None
    """θ given the field, as a normal: its regression on the field's statistics, and its covariance's root."""
    statistics: list[Floats] = field(default_factory=list)
    anchor: Floats | None = None
    """The point at which those statistics, ∂E/∂θ, are taken."""
    turn: int = 0
    cycles: int = 2
    settings: Any = None
    history: list[Floats] = field(default_factory=list)
    ends: list[Floats] = field(default_factory=list)
    """The recent points with the least and the greatest θ, as chains slow towards one end or the other."""

    @property
    def sweeps(self) -> int:
        """Of the field in a cycle. A simulation is wasted on a field that has hardly changed."""
        return max(self.steps // 2, 2)


def _regression(statistics: Floats, thetas: Floats) -> tuple[Floats, Floats] | None:
    """The coefficients, and the root of a covariance a little wider than the residuals'."""
    scales = np.abs(statistics).max(axis=0) + 1e-300
    coefficients = np.linalg.lstsq(statistics / scales, thetas, rcond=None)[0] / scales[:, None]
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((thetas - statistics @ coefficients).T)))
    return (coefficients, 1.15 * vectors * np.sqrt(values)) if values[0] > 1e-20 else None


class _Engine:
    """What is compiled. ``parameters`` name the variables that move by exchange."""

    def __init__(self, space: Space, name: str, family: Family | None, parameters: list[str]) -> None:
        model, rv = space.model, space.model[name]
        is_discrete = space.discrete[space.coordinates([rv])].all()
        self.prior: Prior = DiscretePrior(space, rv, family) if is_discrete else ContinuousPrior(space, rv)
        self.moving = space.coordinates(variables := [model[name] for name in parameters])
        others = [term for term in model.basic_RVs + model.potentials if term not in self.prior.terms]

        def reads(term: Any, sources: list[Any]) -> bool:
            return not set(ancestors([model.logp([term])])).isdisjoint(map(model.rvs_to_values.get, sources))

        self._slopes: Any = None
        self.rest = space.heights([t for t in others if reads(t, variables)]) if variables else None
        self.weights, self.is_shared = None, any(reads(t, variables) and reads(t, [rv]) for t in others)
        if isinstance(prior := self.prior, DiscretePrior):
            self.whole = prior.general(None)
            can_tilt = family and prior.field_at(space.initial).tilted(prior.field_at(space.initial).uniform)
            self.weights = unit_weights(prior) if can_tilt else None

    def statistics(self, anchor: Floats, x: Any) -> Floats:
        """1, and -∂E/∂θ at the ``anchor``."""
        if self._slopes is None or self._slopes[0] is not anchor:
            self._slopes = anchor, self.prior.slopes_at(anchor, self.moving)
        return np.append(1.0, self._slopes[1](x)[0])

    def height(self, point: Floats) -> float:
        """The terms that depend on θ, other than the energy."""
        assert self.rest
        return float(self.rest.on_columns(point[:, None])[0][0])

    def given_the_rest(self, point: Floats, prior: Any, weights: Floats | None) -> Field:
        return self.whole(point) if weights is None else prior.field.tilted(weights)

    def root(self, point: Floats, information: Floats) -> Floats:
        """That of θ's covariance given the field."""
        lines = [0.01 * (np.arange(point.size) == place) for place in np.flatnonzero(self.moving)]
        bends = [2 * self.height(point) - self.height(point + a) - self.height(point - a) for a in lines]
        curvature = np.maximum(np.nan_to_num(bends, posinf=0, neginf=0) * 1e4, 0.01)
        values, vectors = np.linalg.eigh(information + np.diag(curvature))
        return vectors / np.sqrt(np.maximum(values, 0.01))


class HiddenField(CompiledStep):
    """In ``model`` the energy ``variable`` is accounted for. With any ``parameters``, it lacks its Z."""

    name = "hidden_field"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "exchange_acceptance_rate": (np.float64, []),
        "inner_steps": (np.int64, []),
    }

    def __init__(
        self,
        vars: Any,
        *,
        model: pm.Model,
        variable: str,
        family: Family | None,
        parameters: list[str],
        inner_steps: int | None,
        blocked: bool = True,
    ) -> None:
        self.vars, self._model, self._inner_steps = vars, model, inner_steps
        self._recipe, self._engine = (variable, family, parameters), None
        self.set_rng(0)
        # Compile here, or each worker process would do it for itself, and on the clock.
        space, self._chain = self._bound()[0], _Chain(1, np.eye(self.engine.moving.sum()))
        self._chain.settings = self.engine.prior.tune(space.initial, self.rng)
        self._cycled(space.initial.copy())

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. The data cannot change within `sample_posterior`, so the engine is kept."""
        engine = self._engine
        super().set_rng(rng)
        self._engine = engine

    def _compile(self) -> tuple[Space, _Engine]:
        return (space := Space(self._model, integrable=False)), _Engine(space, *self._recipe)

    @property
    def engine(self) -> _Engine:
        return self._bound()[1]

    def _begin(self, point: Floats) -> None:
        engine, (prior, size) = self.engine, (self.engine.prior, self.engine.moving.sum())
        self._chain = _Chain(self._inner_steps or _FIRST_STEPS, np.eye(size) / math.sqrt(prior.inside.sum()))
        self._chain.settings = prior.tune(point, self.rng)
        state = point[prior.inside]
        if isinstance(prior, DiscretePrior) and not np.ptp(state):  # PyMC's own start, with all units alike
            weights = engine.weights and engine.weights(point)
            given = engine.given_the_rest(point, prior.at(point), weights)
            x = scattered(given.counts, 1, self.rng)
            cool(given, x, np.linspace(0, 1, _COOLING_SWEEPS + 1)[1:], self.rng)
            if given.log_density(x)[0] > -np.inf:
                point[prior.inside] = prior.alphabet.values(x[:, 0])

    def _adapt(self, point: Floats) -> None:
        engine, chain = self.engine, self._chain
        chain.history.append(point[engine.moving])
        earlier = [] if 2 * len(chain.history) in _MEASURED_AT else chain.ends
        ordered = sorted([*earlier, point.copy()], key=lambda each: each[engine.moving].sum())
        chain.ends = [ordered[0], ordered[-1]]
        if chain.anchor is not None and len(chain.history) <= _MEASURED_AT[-1]:
            chain.statistics.append(engine.statistics(chain.anchor, engine.prior.state(point)))
        if len(chain.history) not in _MEASURED_AT:
            return
        chain.settings = engine.prior.tune(point, self.rng)
        ends = [point] if len(chain.history) == _MEASURED_AT[0] else chain.ends
        correlations, covariances = zip(
            *(engine.prior.measured(end, engine.moving, self.rng) for end in ends), strict=True
        )
        information, nearly_free = np.mean(covariances, axis=0), int(_OVERHEAD / engine.prior.work)
        chain.steps = self._inner_steps or max(*map(enough_steps, correlations), nearly_free, _FEWEST_STEPS)
        chain.root, scale = engine.root(point, information), 1.5 / math.sqrt(len(information))
        chain.scales, half = [min(scale, 1.0), scale], len(chain.history) // 2
        if len(chain.history) == _MEASURED_AT[1] and len(information) <= _MOST_GUIDED:
            chain.anchor = point.copy()
        elif chain.anchor is not None:
            chain.guide = _regression(np.array(chain.statistics[-half:]), np.array(chain.history[-half:]))
        # θ forgets itself in about as many cycles as its variance is a multiple of that given the field.
        recent = np.linalg.solve(chain.root, np.transpose(chain.history[half:]))
        affordable = _WORK_IN_A_DRAW / (engine.prior.work * (chain.steps + chain.sweeps) + _OVERHEAD)
        wanted = 2 * len(information) * max(recent.var(axis=1).max(), 1.0)
        chain.cycles = int(np.clip(min(wanted, affordable), 1, _MOST_CYCLES))

    def _proposal(self, theta: Floats, x: Any, walks: bool) -> tuple[Floats, float]:
        """With the log of the proposal's density backwards over that forwards."""
        chain, noise = self._chain, self.rng.standard_normal(theta.size)
        if walks:
            return theta + chain.scales[1] * chain.root @ noise, 0.0
        (coefficients, root), scale = chain.guide, chain.scales[0]
        z = np.linalg.solve(root, theta - self.engine.statistics(chain.anchor, x) @ coefficients)
        moved = math.sqrt(1 - scale**2) * z + scale * noise
        return theta + root @ (moved - z), float(moved @ moved - z @ z) / 2

    @np.errstate(all="ignore")
    def _cycled(self, point: Floats) -> tuple[Floats, list[float]]:
        engine, chain, prior, rng = self.engine, self._chain, self.engine.prior, self.rng
        prior.settings, here, rates, weights = chain.settings, prior.at(point), [], None
        for cycle in range(chain.cycles):
            x = prior.state(point)
            if isinstance(prior, DiscretePrior):
                if engine.weights and (engine.is_shared or not cycle):
                    weights = engine.weights(point)
                x = Swept(engine.given_the_rest(point, here, weights), len(x) <= _MOST_MIRRORED).advanced(
                    x, chain.sweeps, rng
                )
                point[prior.inside] = prior.alphabet.values(x[:, 0])
            if not engine.moving.any():
                continue
            trial, rate, walks = point.copy(), 0.0, chain.guide is None or chain.turn % 4 == 0
            trial[engine.moving], correction = self._proposal(point[engine.moving], x, walks)
            chain.turn += 1
            if math.isfinite(change := engine.height(trial) - engine.height(point) + correction):
                both = np.hstack([x, (there := prior.at(trial)).advanced(x, chain.steps, rng)])
                gain, simulated = there.log_density(both) - here.log_density(both)
                rate = (
                    math.exp(min(change, 0.0)) if math.isfinite(change := change + gain - simulated) else 0.0
                )
            if rng.random() < rate:
                point, here = trial, there
            if self.tune:
                scale = adapted(chain.scales[walks], rate, _TARGET_ACCEPT, (len(chain.history) + 10) ** -0.6)
                chain.scales[walks] = scale if walks else min(scale, 1.0)
            rates.append(rate)
        return point, rates

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        engine = self.engine
        flat = self._flat(point)
        if self._chain is None:
            self._begin(flat)
        if self.tune and engine.moving.any():
            self._adapt(flat)
        flat, rates = self._cycled(flat)
        stats = {"exchange_acceptance_rate": np.mean(rates or [np.nan]), "inner_steps": self._chain.steps}
        return self._moved(point, flat), [stats]
