"""A flow's parameters, and its density and its loss as compiled PyTensor graphs of one whitened point."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from pymc_z.flows.options import Flow
from pymc_z.graph.compiler.case_functions import CaseFunction, CaseGraph
from pymc_z.graph.layout import Slot, lay_out
from pymc_z.montecarlo.references.mixture import log_t_constant
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property

HEAVY_DOF = 4.0
_SIGMOIDS = 4
# Far out, the networks see a bounded input and give a bounded scale, so every point has a finite density.
_REACH, _LARGEST_LOG = 8.0, 16.0


class Layer(NamedTuple):
    """By coordinate. The last two rows of ``inner`` go straight to the shift and the scale."""

    inner: Any
    inner_bias: Any
    outer: Any
    outer_bias: Any


class Transformer(NamedTuple):
    """u = (x - shift) / exp(log_scale), then any sigmoids, which lie along the last axis but one."""

    shift: Any
    log_scale: Any
    log_weights: Any
    log_slopes: Any
    centres: Any


def bounded(x: Any, limit: float) -> Any:
    return x / ((1 + ((x / limit) ** 2) ** 2) ** 0.5) ** 0.5


def context_of(x: Any) -> Any:
    return bounded(x, _REACH)


def conditioned(layer: Layer, context: Any) -> Transformer:
    """For columns of context, (dim, n). It takes graphs or arrays, and all coordinates or only one."""
    inner = layer.inner @ context + layer.inner_bias
    hidden = inner[..., :-2, :]
    outer = layer.outer @ (hidden + (1 + hidden**2) ** 0.5 - 1) + layer.outer_bias
    shift, log_scale = (outer[..., i : i + 1, :] for i in range(2))
    weights, slopes, centres = (outer[..., 2 + i * _SIGMOIDS : 2 + (i + 1) * _SIGMOIDS, :] for i in range(3))
    return Transformer(
        shift + inner[..., -2:-1, :],
        bounded(log_scale + inner[..., -1:, :], _LARGEST_LOG),
        weights,
        bounded(slopes, _LARGEST_LOG / 2),
        centres,
    )


def _log_sum(terms: Any) -> Any:
    top = disconnected_grad(terms.max(axis=1, keepdims=True))
    return pt.log(pt.exp(terms - top).sum(axis=1, keepdims=True)) + top


def _through_sigmoids(u: Any, tau: Transformer) -> tuple[Any, Any]:
    """logit F(u) for F = Σ w sigmoid(t), and the log of its slope."""
    t = pt.exp(tau.log_slopes) * (u - tau.centres)
    log_sigmoid = -pt.softplus(-t)
    below = tau.log_weights + log_sigmoid
    log_below, log_above = _log_sum(below), _log_sum(below - t)
    log_density = _log_sum(below + log_sigmoid - t + tau.log_slopes)
    return log_below - log_above, log_density + _log_sum(tau.log_weights) - log_below - log_above


@dataclass(frozen=True)
class Network:
    """θ holds each layer's parameters. Compiled functions take it followed by the base's heavy share."""

    dim: int
    neural: bool
    depth: int
    hidden: int

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        dim, inner, outer = self.dim, self.hidden + 2, 2 + 3 * _SIGMOIDS * self.neural
        return [(dim, inner, dim), (dim, inner, 1), (dim, outer, self.hidden), (dim, outer, 1)] * self.depth

    @cached_property
    def _slots(self) -> list[Slot]:
        shapes = [*self._shapes, ()]
        return lay_out([pt.tensor(shape=shape, dtype="float64") for shape in shapes], shapes)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes))

    @property
    def operations(self) -> int:
        """Roughly those of the loss for one point, known before it is compiled."""
        return 6 * self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (self.dim, self.neural, self.depth, self.hidden)

    def layers(self, theta: Floats) -> list[Layer]:
        """Views of θ."""
        return _in_layers([slot.cut_from(theta) for slot in self._slots[:-1]])

    @cached_property
    def mask(self) -> Floats:
        """Zero for the weights that would let a coordinate see itself or a later one."""
        mask = np.ones(self.size)
        for layer in self.layers(mask):
            layer.inner[:] = np.tri(self.dim, k=-1)[:, None]
        return mask

    def start(self, rng: np.random.Generator) -> Floats:
        """Nearly the identity, with unlike units and sigmoids."""
        theta = np.zeros(self.size)
        inputs = np.maximum(np.arange(self.dim), 1)[:, None, None]
        for layer in self.layers(theta):
            layer.inner[:, :-2] = rng.normal(size=layer.inner[:, :-2].shape) / np.sqrt(inputs)
            layer.inner_bias[:, :-2] = rng.normal(size=layer.inner_bias[:, :-2].shape)
            if self.neural:
                layer.outer_bias[:, -_SIGMOIDS:, 0] = np.linspace(-1, 1, _SIGMOIDS)
                # Sigmoids that lie apart are less steep together.
                layer.outer_bias[:, -2 * _SIGMOIDS : -_SIGMOIDS, 0] = 0.2
        return theta * self.mask

    def _log_density(self, z: Any) -> Any:
        *parameters, heavy = (slot.variable for slot in self._slots)
        total = 0.0
        for layer in _in_layers(parameters):
            tau = conditioned(layer, context_of(z)[:, None])
            y, log_slope = (z[:, None, None] - tau.shift) * pt.exp(-tau.log_scale), 0.0
            if self.neural:
                y, log_slope = _through_sigmoids(y, tau)
            z, total = y[::-1, 0, 0], total + (log_slope - tau.log_scale).sum()
        square, dim = (z**2).sum(), self.dim
        normal = -square / 2 - dim / 2 * math.log(math.tau)
        student = log_t_constant(HEAVY_DOF, dim) - (HEAVY_DOF + dim) / 2 * pt.log1p(square / HEAVY_DOF)
        bases = pt.stack([pt.log1p(-heavy) + normal, pt.log(heavy) + student])
        return total + _log_sum(bases[None])[0, 0]

    def _compiled(self, case: Any, value: Any, vector: Any, parts: list[Any]) -> CaseFunction:
        rng = np.random.default_rng(0)
        settings = np.append(rng.normal(0, 0.1, self.size) * self.mask, 0.1)
        graph = CaseGraph(case, self._slots, [], value, vector, parts)
        return graph.bind(rng.normal(size=case.type.shape), settings, [], summed=True)

    @cached_property
    def density(self) -> CaseFunction:
        """log q and its gradient."""
        z = pt.tensor(shape=(self.dim,), dtype="float64")
        log_q = self._log_density(z)
        return self._compiled(z, log_q, pt.specify_shape(pt.grad(log_q, z), self.dim), [])

    @cached_property
    def heights(self) -> CaseFunction:
        """log q alone."""
        z = pt.tensor(shape=(self.dim,), dtype="float64")
        return self._compiled(z, self._log_density(z), pt.specify_shape(pt.zeros(1), 1), [])

    @cached_property
    def loss(self) -> CaseFunction:
        """-log q + 2 log(1 + q/h) for a case that is a point, then log h; with its gradient in θ.

        It is least where q = h. So for h = p/Z it is right wherever the points came from, and its gradient
        has no noise left once q = p/Z. Where q is far below h, it is the likelihood's.
        """
        case = pt.tensor(shape=(self.dim + 1,), dtype="float64")
        log_q = self._log_density(case[:-1])
        loss = 2 * pt.softplus(log_q - case[-1]) - log_q
        slopes = pt.grad(loss, [slot.variable for slot in self._slots[:-1]])
        return self._compiled(case, loss, pt.specify_shape(pt.zeros(1), 1), [*slopes, pt.zeros(())])


def _in_layers(parameters: list[Any]) -> list[Layer]:
    return [Layer(*parameters[i : i + 4]) for i in range(0, len(parameters), 4)]


@lru_cache(maxsize=8)
def _kept(dim: int, neural: bool, depth: int, hidden: int) -> Network:
    return Network(dim, neural, depth, hidden)


def network_for(flow: Flow, dim: int) -> Network:
    """Models of one dimension share a network, and so its compiled code."""
    hidden = flow.hidden or int(np.clip(100 // dim, 4, 16))
    return _kept(dim, flow.transformer == "neural", flow.layers, hidden)
