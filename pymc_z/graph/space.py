"""A model's free variables as one flat vector of unconstrained numbers, with batched functions on it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import ParameterValueError, local_check_parameter_to_ninf_switch
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_z import progress
from pymc_z.errors import InputError
from pymc_z.graph.cache import shelf_for
from pymc_z.graph.charts import Chart, chart_for
from pymc_z.graph.compiling import GraphFunction, shared_inputs
from pymc_z.graph.lowering import interpret
from pymc_z.numerics.annealing import Target
from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.batched import Batched


@dataclass(frozen=True)
class Slot:
    """Where one variable's elements lie in a flat vector."""

    variable: Any
    shape: tuple[int, ...]
    span: slice

    @property
    def name(self) -> str:
        return str(self.variable.name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _slots(variables: Sequence[Any], values: Sequence[Any]) -> list[Slot]:
    ends = np.cumsum([0, *map(np.size, values)]).tolist()
    return [Slot(v, np.shape(values[i]), slice(ends[i], ends[i + 1])) for i, v in enumerate(variables)]


def _flatten(parts: Sequence[Any]) -> Any:
    return pt.concatenate([pt.as_tensor(part).astype("float64").ravel() for part in parts])


def _pieces(x: Any, slots: Sequence[Slot]) -> list[Any]:
    return [x[slot.span].reshape(slot.shape) for slot in slots]


def _as_type_of(variable: Any, piece: Any) -> Any:
    return variable.type.filter_variable(piece.astype(variable.dtype))


def _is_random(graph: Any) -> bool:
    return any(isinstance(shared.type, RandomType) for shared in shared_inputs([graph]))


def model_in_use(model: Any) -> pm.Model:
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise InputError("No model was given: pass model=, or call this inside `with model:`.")
    if model is not None and not hasattr(model, "free_RVs"):
        raise InputError(
            f"model must be a pm.Model; got {type(model).__name__}. Pass a trace as idata=. For a Bambi model, "
            "call its build() and pass its backend.model."
        )
    return pm.modelcontext(model)


def drawn(graphs: Sequence[Any], given: Mapping[Any, Any], rng: np.random.Generator) -> list[Any]:
    """Evaluate graphs that may be random, leaving the model's own generators as they are."""
    sources = [v for v in graph_inputs(graphs, blockers=list(given)) if isinstance(v.type, RandomType)]
    return interpret(graphs, {**given, **dict(zip(sources, rng.spawn(len(sources)), strict=True))})


class Space:
    """The model at its data's present values. Making one is cheap, as all that it builds is kept.

    ``slots`` lay out PyMC's transformed values, and ``natural`` the variables as users see them. With
    ``integrable``, angles and integers are also charted, so that the density integrates to Z.
    """

    def __init__(self, model: pm.Model, *, integrable: bool) -> None:
        if not model.free_RVs:
            raise InputError("The model has no free variables. Add one, such as a pz.Energy or a prior.")
        self.model, self._shelf = model, shelf_for(model)
        values, self.example = self._shelf.for_data("initial", self._initial_values)
        self.slots = _slots(model.free_RVs, values)
        self.natural = _slots(model.free_RVs, [self.example[rv] for rv in model.free_RVs])
        self.dim = self.slots[-1].span.stop
        self._layout = integrable, *(slot.shape for slot in self.slots + self.natural)
        self._charts: list[Chart | None] = self._shelf.for_data(
            ("charts", integrable),
            lambda: [chart_for(rv, model, self.example) if integrable else None for rv in model.free_RVs],
        )
        self._layout += tuple(c.high for c in self._charts if c and isinstance(c.high, float))
        self.discrete = self.coordinates([rv for rv in model.free_RVs if np.dtype(rv.dtype).kind != "f"])
        self.initial = self.from_values(np.concatenate([np.ravel(v) for v in values])[None], None)[0]

    def _initial_values(self) -> tuple[list[Any], dict[Any, Any]]:
        model = self.model
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=dict(model.rvs_to_initial_values),
            return_transformed=True,
        )
        point = drawn(graphs, {}, np.random.default_rng(0))
        given = {model.rvs_to_values[rv]: value for rv, value in zip(model.free_RVs, point, strict=True)}
        natural = interpret(model.replace_rvs_by_values(model.basic_RVs), given)
        return list(given.values()), dict(zip(model.basic_RVs, natural, strict=True))

    def coordinates(self, variables: Sequence[Any]) -> Flags:
        return np.concatenate([np.full(slot.size, slot.variable in variables) for slot in self.slots])

    @property
    def names(self) -> list[str]:
        """The variable to which each coordinate belongs."""
        return [slot.name for slot in self.slots for _ in range(slot.size)]

    def kept(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """``build()``, remembered until the model or its data change."""
        return self._shelf.for_data((key, self._layout), build)

    def _graph(self, key: Hashable, build: Callable[[], Any]) -> Any:
        return self._shelf.for_structure((key, self._layout), build)

    @property
    def _probe(self) -> Floats:
        """Near the initial point, but off the zeros and ties that could hide a fault."""
        return self.initial + np.random.default_rng(0).uniform(0, 0.1, self.dim) * ~self.discrete

    def _on_flat_vector(self, graphs: Sequence[Any]) -> tuple[Any, list[Any], dict[Any, Any]]:
        """A flat input, the graphs in terms of it, and the log Jacobian of each variable's chart."""
        x = pt.tensor("x", shape=(self.dim,), dtype="float64")
        replacements, log_jacobians = {}, {}
        for slot, piece, chart in zip(self.slots, _pieces(x, self.slots), self._charts, strict=True):
            if chart:
                piece, log_jacobians[slot.variable] = chart.backward(piece)
            value = self.model.rvs_to_values[slot.variable]
            replacements[value] = _as_type_of(value, piece)
        return x, clone_replace(list(graphs), replacements), log_jacobians

    def target(self, terms: Sequence[Any] | None = None) -> Target:
        """The log density and its gradient: of the whole model, or of these variables and potentials."""
        key = "density", terms and tuple(terms)

        def bind() -> Target:
            progress.stage("Compiling the model")
            function, has_gradient = self._graph(key, lambda: self._density_graph(terms))
            return Target(function.bind(self._probe, self.dim), self.discrete, has_gradient)

        return self.kept(key, bind)

    def _density_graph(self, terms: Sequence[Any] | None) -> tuple[GraphFunction, bool]:
        x, (log_p,), log_jacobians = self._on_flat_vector([self.model.logp(terms and list(terms))])
        log_p += sum(term for rv, term in log_jacobians.items() if terms is None or rv in terms)
        if _is_random(log_p):
            raise InputError(
                "The model's density is random, as with pm.Minibatch or pm.Simulator. Use the whole data and "
                "a likelihood that can be evaluated."
            )
        # A failed parameter check must give one particle -inf, not raise for all.
        graph = FunctionGraph(outputs=[log_p], clone=True, copy_inputs=False)
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        log_p = rewrite_pregrad(graph.outputs[0])
        try:
            return GraphFunction(x, log_p, pt.grad(log_p, x, disconnected_inputs="ignore")), True
        except (NotImplementedError, NullTypeGradError):
            return GraphFunction(x, log_p, pt.zeros(self.dim)), False

    def log_jacobians(self) -> Batched:
        """A function whose vector holds, for each free variable, log |d natural / d flat|."""

        def build() -> GraphFunction:
            model, terms = self.model, []
            for rv in model.free_RVs:
                transform, value = model.rvs_to_transforms[rv], model.rvs_to_values[rv]
                term = transform.log_jac_det(value, *rv.owner.inputs) if transform else pt.zeros(())
                terms.append(term.sum())
            x, terms, charts = self._on_flat_vector(model.replace_rvs_by_values(terms))
            totals = [term + charts.get(rv, 0.0) for rv, term in zip(model.free_RVs, terms, strict=True)]
            return GraphFunction(x, pt.zeros(()), _flatten(totals))

        return self.kept(
            "jacobian", lambda: self._graph("jacobian", build).bind(self._probe, len(self.slots))
        )

    def explain_failure(self) -> None:
        """Evaluate the density in Python, so that an Op that fails on every particle raises its own error."""
        x, graphs, _ = self._on_flat_vector([self.model.logp()])
        with suppress(ParameterValueError):
            interpret(graphs, {x: self.initial})

    def natural_function(self, variables: Sequence[Any]) -> tuple[Batched, list[Slot]]:
        """A function whose vector holds these variables or deterministics, and where each lies in it."""
        key = "natural", tuple(variables)

        def build() -> GraphFunction:
            x, graphs, _ = self._on_flat_vector(self.model.replace_rvs_by_values(list(variables)))
            return GraphFunction(x, pt.zeros(()), _flatten(graphs))

        def bind() -> tuple[Batched, list[Slot]]:
            slots = _slots(variables, interpret(variables, self.example))
            return self._graph(key, build).bind(self._probe, slots[-1].span.stop), slots

        return self.kept(key, bind)

    def deterministics(self) -> list[Slot]:
        """The deterministics that are functions of the free variables and the data."""

        def build() -> list[Slot]:
            graphs = self.model.replace_rvs_by_values(self.model.deterministics)
            usable = [
                d for d, graph in zip(self.model.deterministics, graphs, strict=True) if not _is_random(graph)
            ]
            return _slots(usable, interpret(usable, self.example))

        return self.kept("deterministics", build) if self.model.deterministics else []

    def from_natural(self, draws: Mapping[str, Any], rng: np.random.Generator | None) -> Floats:
        """Flat vectors from draws shaped (n, *shape). A draw on or past a bound gives infinity or NaN."""

        def flat(values: Mapping[str, Any]) -> Floats:
            columns = [np.asarray(values[s.name], float).reshape(-1, s.size) for s in self.natural if s.size]
            return np.concatenate(columns, axis=1)

        def bind() -> Batched:
            probe = flat({slot.name: self.example[slot.variable] for slot in self.natural})[0]
            return self._graph("forward", self._forward_graph).bind(probe, self.dim)

        return self.from_values(self.kept("forward", bind)(flat(draws))[1], rng)

    def _forward_graph(self) -> GraphFunction:
        x = pt.tensor("x", shape=(self.natural[-1].span.stop,), dtype="float64")
        stand_ins = {rv: rv.type() for rv in self.model.free_RVs}
        values = []
        for rv, stand_in in stand_ins.items():
            transform = self.model.rvs_to_transforms[rv]
            values.append(transform.forward(stand_in, *rv.owner.inputs) if transform else stand_in)
        # Bounds that depend on other variables take each draw's own values of them.
        observed = {rv: self.model.rvs_to_values[rv] for rv in self.model.observed_RVs}
        flat = clone_replace(_flatten(values), stand_ins | observed)
        pieces = zip(stand_ins.values(), _pieces(x, self.natural), strict=True)
        return GraphFunction(x, pt.zeros(()), clone_replace(flat, {v: _as_type_of(v, p) for v, p in pieces}))

    def from_values(self, values: Floats, rng: np.random.Generator | None) -> Floats:
        """Flat vectors from PyMC's transformed values, laid out by ``slots``."""
        x = np.array(values, dtype=float)
        for slot, chart in zip(self.slots, self._charts, strict=True):
            if chart:
                charted = chart.forward(x[:, slot.span].reshape(len(x), *slot.shape), rng)
                x[:, slot.span] = charted.reshape(len(x), -1)
        return x

    def to_natural(self, x: Floats, variables: Sequence[Any] | None = None) -> dict[str, Any]:
        """Draws shaped (n, *shape) from flat vectors; by default, of the free variables."""
        function, slots = self.natural_function(variables or self.model.free_RVs)
        return unflatten(function(x)[1], slots)


def unflatten(flat: Floats, slots: Sequence[Slot]) -> dict[str, Any]:
    """Split the last axis into variables of their own shapes and types."""
    return {
        slot.name: flat[..., slot.span]
        .reshape(flat.shape[:-1] + slot.shape)
        .astype(slot.variable.dtype, copy=False)
        for slot in slots
    }
