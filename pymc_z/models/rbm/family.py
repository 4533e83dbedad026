"""The restricted Boltzmann machine's fast paths."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.special import expit

from pymc_z.models.family import Family, PullBack
from pymc_z.models.rbm.field import Bipartite, flip_gains, flip_slopes, weighted_slopes
from pymc_z.montecarlo.discrete.field import all_states
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, eq=False)
class RbmFamily(Family):
    """The parameters are W, b and c."""

    visible: int
    hidden: int
    has_hidden_units = True
    precision = np.float32  # a step is bound by memory, and its gradient's noise is far above the rounding

    def parts(self, parameters: Any) -> tuple[Any, Any, Any]:
        size, last = self.visible * self.hidden, -self.hidden
        return parameters[:size].reshape(self.visible, -1), parameters[size:last], parameters[last:]

    def field(self, parameters: Floats) -> Bipartite:
        W, b, c = self.parts(parameters)
        return Bipartite(W, b.astype(float), c.astype(float))

    def flips(self, parameters: Floats, x: Floats) -> tuple[Floats, PullBack]:
        W, b, c = self.parts(parameters)
        inputs, signs = x @ W + c, 1 - 2 * x
        states, factors = x.astype(np.int16), np.exp(np.clip([W, -W], -300, 300))
        on, off = expit(inputs), expit(-inputs)

        def pull_back(slopes: Floats, summed: bool) -> Floats:
            rows = np.zeros((1 if summed else len(x), parameters.size))
            for row, cut in zip(rows, [slice(None)] if summed else np.arange(len(x))[:, None], strict=True):
                of_W, of_b, of_c = self.parts(row)
                of_inputs = flip_slopes(factors, states[cut], on[cut], off[cut], slopes[cut], of_W)
                of_W += x[cut].T @ of_inputs
                of_b[:], of_c[:] = np.sum(slopes[cut] * signs[cut], axis=0), of_inputs.sum(axis=0)
            return rows[0] if summed else rows

        return signs * b + flip_gains(factors, states, on, off), pull_back

    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        W, b, c = self.parts(parameters.astype(x.dtype, copy=False))
        slopes = np.empty(parameters.size, x.dtype)
        energies = weighted_slopes(W, b, c, np.ascontiguousarray(x), np.array(weights), *self.parts(slopes))
        return energies, slopes

    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        W, _, c = self.parts(parameters)
        on = expit(x @ W + c)
        return -np.hstack([(x[:, :, None] * on[:, None]).reshape(len(x), -1), x, on])

    @property
    def graph_terms(self) -> float:
        return 2.0 ** min(self.visible, self.hidden, 100) * max(self.visible, self.hidden)

    @property
    def enumerable(self) -> bool:
        return self.graph_terms <= 2**19

    def _smaller_layer(self, W: Any, b: Any, c: Any) -> tuple[Any, Any, Any]:
        """Its states, its biases, and the other layer's inputs in each state: of arrays or of tensors."""
        x = all_states(np.full(min(self.visible, self.hidden), 2))[::-1].T.astype(float)
        return (x, b, c + x @ W) if self.visible <= self.hidden else (x, c, b + x @ W.T)

    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        x, biases, inputs = self._smaller_layer(*self.parts(parameters))
        heights = x @ biases + np.logaddexp(0, inputs).sum(axis=1)
        log_z = float(log_sum(heights))
        shares, on = np.exp(heights - log_z), expit(inputs)
        pairs, own, others = x.T * shares @ on, shares @ x, shares @ on
        parts = (pairs, own, others) if self.visible <= self.hidden else (pairs.T, others, own)
        return log_z, -np.concatenate(parts, axis=None)

    def log_terms(self, *tensors: Any) -> Any:
        x, biases, inputs = self._smaller_layer(*tensors)
        return x @ biases + pt.softplus(inputs).sum(axis=1)

    def draws_within(self, terms: Any, uniform: Any, *tensors: Any) -> Any:
        if self.visible <= self.hidden:
            return None
        return uniform < pt.sigmoid(self._smaller_layer(*tensors)[2][terms])

    def jitter(self, parameters: Floats, rng: np.random.Generator) -> float:
        """Hidden units that start alike get the same gradients for ever, and one with no weights none."""
        W = self.parts(parameters)[0]
        distinct = W.any(axis=0).all() and np.unique(rng.random(len(W)) @ W).size == self.hidden
        return 0.0 if distinct else min(0.5 / np.sqrt(self.visible), 0.1)

    def runaway(self, x: Floats) -> Floats:
        """The visible biases of constant columns."""
        signs = x.min(axis=0) + x.max(axis=0) - 1
        return np.concatenate([np.zeros(self.visible * self.hidden), signs, np.zeros(self.hidden)])

    def first_axes(self, name: str, dim: str, labels: Any) -> list[tuple[str, Any]]:
        return [(dim, labels)] * 2
