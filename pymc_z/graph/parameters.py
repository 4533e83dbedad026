"""From a model's flat vector θ to the parameters of its observed energy, and gradients back again."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_z.errors import InputError
from pymc_z.graph.compiler.compiling import GraphFunction, rewritten, shared_inputs
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.flat_graphs import derivative
from pymc_z.graph.layout import flatten, lay_out
from pymc_z.graph.space import Space
from pymc_z.montecarlo.optimisers import add_squares
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.locking import cached_property


class Values(NamedTuple):
    """The parameters that all rows share, flat, and those that vary by row, (size, rows)."""

    shared: Floats
    by_row: Floats


def _spans_of(tensors: list[Any], space: Space) -> list[slice] | None:
    """Where each lies in θ, if all are free variables with no transform. Neighbouring spans are joined."""
    plain = {s.variable: s.span for s in space.slots if not space.model.rvs_to_transforms[s.variable]}
    if not tensors or not plain.keys() >= set(tensors):
        return None
    spans: list[slice] = []
    for span in map(plain.__getitem__, tensors):
        spans.append(slice(spans.pop().start, span.stop) if spans and spans[-1].stop == span.start else span)
    return spans


class Parameters:
    """Each parameter is ``shared`` and learned, ``by_row``, or ``fixed``: the energy's stand-ins for them.

    The data are those of the moment, or those ``given`` in their place, and later changes are not seen.
    Plain free variables and normal priors skip the compiled functions, which a step on a minibatch would
    feel.
    With ``posterior_of``, the prior is the rest of the density, and only the energy's own variables are
    ``moving``: a hierarchy's scale, left free, would collapse.
    """

    def __init__(
        self, space: Space, node: Any, rows: int, given: Mapping[Any, Any], posterior_of: Any
    ) -> None:
        self._space, self._x, self._rows = space, space.graphs.x, rows
        graphs, model, self.posterior_of = space.graphs, space.model, posterior_of

        def build() -> tuple[Any, Any]:
            prior = graphs.log_prior(model) if posterior_of is None else graphs.log_rest(model, posterior_of)
            return graphs.of_x(model.replace_rvs_by_values(node.inputs)), prior

        self._graphs, self._log_prior = space.graph(("energy parameters", posterior_of), build)
        self.data = {v: given.get(v, v.get_value()) for v in shared_inputs([*self._graphs, self._log_prior])}
        first, stand_ins = self.as_given(space.initial), node.op.inputs[1:]
        learned = [self._x in set(ancestors([graph])) for graph in self._graphs]
        if not any(learned):
            raise InputError(
                f"The energy {node.op.variable!r} depends on no free variable, so there is nothing to fit. "
                'Give it parameters such as pm.Flat("theta").'
            )
        by_row = [i for i, flag in enumerate(node.op.by_row) if flag]
        shared = [i for i, flag in enumerate(learned) if flag and i not in by_row]
        for i in by_row:
            if len(first[i]) not in (1, rows):
                raise InputError(
                    f"Parameter {i + 1} of {node.op.variable!r} varies by row, and has {len(first[i])} rows "
                    f"where the data have {rows}. Give it one for each."
                )
        self.shared = lay_out([stand_ins[i] for i in shared], [np.shape(first[i]) for i in shared])
        self.by_row = lay_out([stand_ins[i] for i in by_row], [np.shape(first[i])[1:] for i in by_row])
        self.learned = {v for v, flag in zip(stand_ins, learned, strict=True) if flag}
        self.fixed = {v: first[i] for i, v in enumerate(stand_ins) if i not in by_row + shared}
        self.shared_size, self.row_size = (sum(s.size for s in slots) for slots in (self.shared, self.by_row))
        self._shared_graph = flatten([np.zeros(0), *(self._graphs[i] for i in shared)])
        self._row_graphs = [(self._graphs[i], slot) for i, slot in zip(by_row, self.by_row, strict=True)]
        self._spans = _spans_of([node.inputs[i] for i in shared], space)
        self._normal = self._normal_prior() if posterior_of is None else None
        used = set(ancestors(model.replace_rvs_by_values(node.inputs)))
        moving = [rv for rv in model.free_RVs if posterior_of is None or model.rvs_to_values[rv] in used]
        self.moving = space.coordinates(moving)

    def _normal_prior(self) -> tuple[Floats, Floats, float] | None:
        """The means, precisions and constant of a prior made of independent normals and flat priors alone."""
        model, size = self._space.model, self._space.dim
        means, precisions = np.zeros(size), np.zeros(size)
        for slot in self._space.slots:
            rv, op = slot.variable, slot.variable.owner.op
            if model.potentials or model.rvs_to_transforms[rv] or not isinstance(op, pm.Normal | pm.Flat):
                return None
            if settings := list(op.dist_params(rv.owner)):
                if set(model.basic_RVs).intersection(ancestors(settings)):
                    return None
                mean, sd = (np.broadcast_to(v, slot.shape).ravel() for v in interpret(settings, self.data))
                if not np.all((sd > 0) & np.isfinite(sd + mean)):
                    return None
                means[slot.span], precisions[slot.span] = mean, sd.astype(float) ** -2
        return means, precisions, float(np.log(math.tau / precisions[precisions > 0]).sum() / 2)

    @cached_property
    def is_flat(self) -> bool:
        return self._normal is not None and not self._normal[1].any()

    @cached_property
    def _bound(self) -> tuple[Batched, Batched]:
        """From θ to the shared parameters; and from θ, their slopes and the prior's weight to a gradient."""
        space, key = self._space, ("energy functions", self.posterior_of, *(s.shape for s in self.shared))
        forward, backward = space.graph(key, self._functions)
        probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim)
        to_shared = forward.bind(probe, self.shared_size, self.data)
        with_slopes = np.append(probe, np.ones(self.shared_size + 1))
        return to_shared, backward.bind(with_slopes, space.dim, self.data)

    def _functions(self) -> tuple[GraphFunction, GraphFunction]:
        dim = self._space.dim
        both = pt.tensor(shape=(dim + self.shared_size + 1,), dtype="float64")
        slopes = both[dim:]
        pulled = derivative((slopes[:-1] * self._shared_graph).sum(), self._x)
        # A prior's infinite slope must not spoil a gradient that leaves the prior out.
        pulled -= pt.switch(slopes[-1], slopes[-1] * derivative(self._log_prior, self._x), 0.0)
        backward = clone_replace([-self._log_prior, pulled], {self._x: pt.specify_shape(both[:dim], dim)})
        return GraphFunction(self._x, pt.zeros(()), self._shared_graph), GraphFunction(both, *backward)

    def as_given(self, theta: Floats) -> list[Any]:
        """Every parameter, as the user passed it to the energy."""
        return interpret(self._graphs, self.data | {self._x: theta})

    @cached_property
    def _row_functions(self) -> tuple[Any, Any, list[Any]]:
        """The parameters by row; their product with ``slopes`` differentiated; their change along a line."""
        slopes, line = pt.dmatrix(), pt.dvector()
        flat = [pt.broadcast_to(g.reshape((-1, s.size)), (self._rows, s.size)) for g, s in self._row_graphs]
        values = pt.concatenate([part.astype("float64") for part in flat], axis=1).T
        pulled = derivative((slopes * values).sum(), self._x)
        outputs = values, pulled, derivative(pulled @ line, slopes)
        return slopes, line, [rewritten([self._x, slopes, line], [output]).outputs for output in outputs]

    def _by_row(self, which: int, theta: Floats, slopes: Any = None, line: Any = None) -> Floats:
        *inputs, graphs = self._row_functions
        given = {v: value for v, value in zip(inputs, (slopes, line), strict=True) if value is not None}
        return interpret(graphs[which], self.data | given | {self._x: theta})[0]

    def at(self, theta: Floats) -> Values:
        by_row = self._by_row(0, theta) if self.by_row else np.zeros((0, self._rows))
        if spans := self._spans:
            shared = theta[spans[0]] if len(spans) == 1 else np.concatenate([theta[s] for s in spans])
            return Values(shared, by_row)
        return Values(self._bound[0].on_columns(theta[:, None])[1][:, 0], by_row)

    def _pulled_back(self, theta: Floats, slopes: Floats) -> Floats:
        """(cases, dim) from slopes in the shared parameters, (cases, size)."""
        if not self._spans:
            return self._pulled(theta, slopes, 0.0)[1]
        if self._spans == [slice(0, theta.size)]:
            return slopes
        gradients, first = np.zeros((len(slopes), theta.size)), 0
        for span in self._spans:
            last = first + span.stop - span.start
            gradients[:, span] += slopes[:, first:last]
            first = last
        return gradients

    def _pulled(self, theta: Floats, slopes: Floats, prior: float) -> tuple[Floats, Floats]:
        count = len(slopes)
        return self._bound[1](np.column_stack([np.tile(theta, (count, 1)), slopes, np.full(count, prior)]))

    def gradient(self, theta: Floats, slopes: Values) -> Floats:
        """The gradient in θ of something with these slopes in the parameters."""
        gradient = self._pulled_back(theta, slopes.shared[None])[0]
        return gradient + self._by_row(1, theta, slopes.by_row) if self.by_row else gradient

    def row_gradients(self, theta: Floats, slopes: Values, rows: Any) -> Floats:
        """(cases, dim), from each case's own slopes, (size, cases), and the row that it belongs to."""
        gradients = self._pulled_back(theta, slopes.shared.T)
        if not self.by_row:
            return gradients
        gradients = gradients.copy()
        for j in range(theta.size):
            zeros, line = np.zeros((self.row_size, self._rows)), np.eye(1, theta.size, j)[0]
            gradients[:, j] += np.sum(self._by_row(2, theta, zeros, line)[:, rows] * slopes.by_row, axis=0)
        return gradients

    def penalty(self, theta: Floats) -> tuple[float, Floats]:
        """Minus the log prior, and its gradient."""
        gradient = np.zeros(theta.size)
        return self.add_penalty(theta, 1.0, gradient), gradient

    def add_penalty(self, theta: Any, weight: float, gradient: Any) -> float:
        """``weight`` times the penalty. As much of its gradient is added to ``gradient``."""
        if self._normal:
            means, precisions = self._in_single if theta.dtype == np.float32 else self._normal[:2]
            return add_squares(theta, means, precisions, weight, gradient) + weight * self._normal[2]
        values, gradients = self._pulled(theta, np.zeros((1, self.shared_size)), 1.0)
        gradient += np.where(self.moving, weight * gradients[0], 0.0)
        return weight * float(values[0])

    @cached_property
    def _in_single(self) -> list[Any]:
        return [np.asarray(part, np.float32) for part in (self._normal or ())[:2]]
