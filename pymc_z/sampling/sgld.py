"""Stochastic gradient Langevin dynamics, for `pm.sample` on a model with `pm.Minibatch`."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.util import get_random_generator

from pymc_z.errors import InputError, SamplingError, positive_number
from pymc_z.graph.minibatches import MinibatchDifference
from pymc_z.graph.priors.audit import with_whole_data
from pymc_z.graph.space import Space, models_of_a_step
from pymc_z.montecarlo.mcmc.chains import EXPLOSIVE_FALL
from pymc_z.montecarlo.mcmc.ensemble import Ensemble
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched
from pymc_z.sampling.step_method import CompiledStep, Point
from pymc_z.sampling.steps import continuous_variables, gradient_of

_WARM_UP = 300
_SHARE_OF_MALA = 1 / 6
_NOISE_SHARE = 0.1  # by which the minibatches may inflate the variance at the first step size
_ANCHOR_EVERY = 200


@dataclass
class _Chain:
    step_size: float
    scale: Floats
    anchor: Floats
    anchor_log_p: float
    anchor_gradient: Floats
    best: float
    taken: int = 0


class SGLD(CompiledStep):
    """x' = x + (εₜ/2) ĝ + √εₜ z, where ĝ estimates ∇ log p from a minibatch and εₜ = ε (1 + t/τ)^(-γ).

    ĝ is the whole data's gradient at an anchor, plus the minibatch's change in gradient from there, which
    has far less noise than the minibatch's own. The anchor follows the chain, at the cost of a pass over
    the data every 200 steps of tuning, and at each doubling of t after it. There is no accept step, so the
    draws have a bias that shrinks with εₜ.

    Parameters
    ----------
    vars
        The variables to move; by default, all continuous ones. Moves are in PyMC's transformed space.
    step_size
        ε. By default it and a diagonal preconditioner come from 300 MALA steps on the whole data, and it is
        cut to suit the minibatches' noise.
    decay, decay_steps
        γ, from 0 for a constant step to 1, and τ.
    model, rng
        As for PyMC's steps.

    Examples
    --------
    >>> with pm.Model():
    ...     batch = pm.Minibatch(y, batch_size=100)
    ...     pm.Normal("y", pm.Normal("mu"), observed=batch, total_size=len(y))
    ...     idata = pm.sample(10_000, step=pz.SGLD())
    """

    name = "sgld"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"step_size": (np.float64, []), "lp": (np.float64, [])}

    def __init__(
        self,
        vars: Any = None,
        *,
        step_size: float | None = None,
        decay: float = 0.55,
        decay_steps: float = 1000,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
    ) -> None:
        self._model, model = models_of_a_step(model)
        self._step_size = None if step_size is None else positive_number("step_size", step_size, 1e-4)
        if not isinstance(decay, Real) or not 0 <= decay <= 1:
            raise InputError(f"decay must be a number from 0 to 1, such as 0.55; got {decay!r}.")
        self._decay: float = float(decay)
        self._decay_steps: float = positive_number("decay_steps", decay_steps, 1000)
        self.vars: list[Any] = continuous_variables("SGLD", vars, model)
        self.set_rng(get_random_generator(rng))
        self._difference: MinibatchDifference = MinibatchDifference(self._model, self._bound()[0])

    def _compile(self) -> tuple[Space, Batched]:
        return (space := Space(with_whole_data(self._model), integrable=False)), gradient_of(space)

    def _begin(self, x: Floats) -> tuple[_Chain, Floats]:
        density, moving = self._bound()[1], self._moving()
        self._difference.reseed(self.rng)
        if self._step_size is not None:
            return _Chain(self._step_size, moving.astype(float), x, 0.0, x, -math.inf), x
        mala = Ensemble("mala", x[None], moving, self.rng, step_size=None)
        mala.start(density)
        mala.tune(density, _WARM_UP)
        points = []
        for _ in range(30):
            mala.tune(density, 3, reshape=False)
            points.append(mala.blocks[0].state.x[:, 0].copy())
        gradients, squares = density(np.array(points))[1], np.zeros(x.size)
        count = 30 + 3 * self._difference.epoch  # enough to meet every row: a rare group's are the noisiest
        for a, b in self.rng.integers(15, size=(count, 2)) + np.array([0, 15]):
            squares += (self._difference(points[a], points[b])[1] - gradients[a] + gradients[b]) ** 2
        # Noise of variance V in the gradient inflates the draws' variance by εV/4.
        variance = float(np.max(squares / count * mala.scale**2))
        step_size = min(float(mala.step_size[0]) * _SHARE_OF_MALA, 4 * _NOISE_SHARE / (variance + 1e-300))
        return _Chain(step_size, mala.scale, x, 0.0, x, -math.inf), points[-1]

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        density, x = self._bound()[1], self._flat(point)
        if self._chain is None:
            self._chain, x = self._begin(x)
        chain, t = self._chain, self._chain.taken
        if t & (t - 1) == 0 or (self.tune and t % _ANCHOR_EVERY == 0):
            (chain.anchor_log_p,), (chain.anchor_gradient,) = density(x[None])
            chain.anchor, chain.best = x, max(chain.best, chain.anchor_log_p)
        change, gradient = self._difference(x, chain.anchor)
        log_p = chain.anchor_log_p + change
        step_size = chain.step_size * (1 + t / self._decay_steps) ** -self._decay
        if not chain.best - log_p < EXPLOSIVE_FALL * (x.size + 10) + 10 * abs(chain.best):
            raise SamplingError(
                f"An SGLD chain exploded with step_size={chain.step_size:.4g}. Use a smaller one (try "
                f"step_size={chain.step_size / 10:.2g}) or larger minibatches, or leave step_size out."
            )
        length = chain.scale * math.sqrt(step_size)
        drift = np.where(length > 0, length * (chain.anchor_gradient + gradient) / 2, 0.0)
        x, chain.taken = x + length * (drift + self.rng.standard_normal(x.size)), t + 1
        return self._moved(point, x), [{"step_size": step_size, "lp": log_p}]
