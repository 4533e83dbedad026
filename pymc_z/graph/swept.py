"""The number that a sweep changes: a `pm.Data`, or a constant parameter of a prior; and graphs of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.fgraph import fgraph_from_model
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_z.errors import InputError, quoted
from pymc_z.graph.cache import cache_for
from pymc_z.graph.closures import data_of, traced_functions
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.copies import model_from, without_initvals
from pymc_z.graph.flat_graphs import gradient_if_any
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.layout import flatten
from pymc_z.graph.priors.wrappers import with_siblings
from pymc_z.graph.rewriting import Rewriting
from pymc_z.graph.space import Space
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.runtime.batched import Batched

_MOST_NAMES_SHOWN = 30


def _parameters(rv: Any) -> dict[str, int]:
    """The places among its inputs of a distribution's parameters, as PyMC's log density names them."""
    op, kinds = rv.owner.op, (kind for kind in vars(pm.distributions).values() if isinstance(kind, type))
    kind = next((k for k in kinds if vars(k).get("rv_type") is type(op) and "logp" in vars(k)), None)
    if kind is None or getattr(op, "extended_signature", "") is None:
        return {}
    names = list(inspect.signature(vars(kind)["logp"]).parameters)[1:]
    places = op.dist_params(SimpleNamespace(inputs=range(len(rv.owner.inputs))))
    return dict(zip(names, places, strict=True)) if len(names) == len(places) else {}


def _constant_parameters(model: pm.Model) -> dict[str, tuple[Any, int]]:
    """Those that can be any number. PyMC keeps sigma=1 as an integer, and so only a count's are suspect."""
    random, found = set(model.basic_RVs), {}
    known_as = {own: name for name, own in formula.centred.items()} if (formula := formula_of(model)) else {}
    for rv in model.free_RVs:
        for name, place in _parameters(rv).items():
            parameter = rv.owner.inputs[place]
            if (is_real(rv) or is_real(parameter)) and random.isdisjoint(ancestors([parameter])):
                found[f"{known_as.get(rv.name, rv.name)}.{name}"] = rv, place
    return found


def has_data(model: pm.Model, name: str) -> bool:
    return any(variable.name == name for variable in model.data_vars)


def with_data_called(model: pm.Model, name: str) -> pm.Model | None:
    """The model, or a copy in which a parameter such as "x.sigma" is a `pm.Data`; None if it has neither."""
    if has_data(model, name):
        return model
    if (found := _constant_parameters(model).get(name)) is None:
        return None
    return cache_for(model).for_data(("as data", name), partial(_with_parameter_as_data, model, name, *found))


def _with_parameter_as_data(model: pm.Model, name: str, rv: Any, place: int) -> pm.Model:
    graph, memo = without_initvals(fgraph_from_model, model)
    node = memo[rv].owner.inputs[0].owner
    old = node.inputs[place]
    data, inputs = pytensor.shared(np.array(1.0), name=name), list(node.inputs)
    inputs[place] = pt.specify_shape(pt.full(old.shape, data), old.type.shape) if old.ndim else data
    pairs = zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True)
    graph.replace_all(list(pairs), import_missing=True)
    return with_registered(model_from(graph, model), data)


def with_a_free_variable(model: pm.Model) -> pm.Model:
    """The model or, for a null that has none, a copy with one that changes nothing."""
    return model if model.free_RVs else Rewriting(model, {}).finished()


def with_registered(copy: pm.Model, data: Any) -> pm.Model:
    """``data`` is already in the copy's graph, and becomes one of its `pm.Data`."""
    copy.add_named_variable(data)
    copy.data_vars.append(data)
    return copy


def unknown_name(model: pm.Model, name: str) -> InputError:
    data, parameters = [v.name for v in model.data_vars], list(_constant_parameters(model))
    close = [other for other in parameters if other.rpartition(".")[0] in (name, name.rpartition(".")[0])]
    names = close or data + parameters
    listed = quoted(names[:_MOST_NAMES_SHOWN]) + ", …" * (len(names) > _MOST_NAMES_SHOWN)
    return InputError(
        f"{name!r} is neither a pm.Data of the model nor a constant parameter of one of its priors. "
        + (f"Choose among {listed}; or write" if names else "Write")
        + " the number to sweep as a pm.Data, as in pm.Normal('x', 0, pm.Data('width', 1.0))."
    )


@dataclass(frozen=True)
class Swept:
    """The shared variables that take each value. A model's copy has its own, beside any it closes over."""

    name: str
    data: tuple[Any, ...]

    @classmethod
    def of(cls, models: Sequence[pm.Model], name: str) -> Swept:
        return cls(name, ()).joined_by(*models)

    def joined_by(self, *models: pm.Model) -> Swept:
        own = data_of([model[self.name] for model in models if has_data(model, self.name)])
        return Swept(self.name, tuple(dict.fromkeys([*self.data, *own])))

    @property
    def is_real(self) -> bool:
        return all(map(is_real, self.data))

    def require_to_hold(self, values: Any) -> None:
        name = self.name
        for data in self.data:
            if np.unique(held := data.get_value()).size != 1:
                raise InputError(
                    f"{name!r} holds {held.size} numbers that are not all the same, and a sweep sets one. "
                    f"Multiply it in the model by a scalar, such as pm.Data('scale', 1.0), and sweep that."
                )
            with np.errstate(all="ignore"):
                kept = np.isclose(values.astype(data.dtype), values, 1e-6 * is_real(data), 0)
            if (lost := values[~kept]).size:
                raise InputError(
                    f"{name!r} has the dtype {data.dtype}, which cannot hold {lost[0]:g}. If it need not be "
                    f"a whole number, declare it with a float, as in pm.Data({name!r}, 1.0)."
                )

    @contextmanager
    def at(self, value: float) -> Iterator[None]:
        held = [data.get_value(borrow=True) for data in self.data]
        try:
            for data, old in zip(self.data, held, strict=True):
                data.set_value(np.full_like(old, value))
            yield
        finally:
            for data, old in zip(self.data, held, strict=True):
                data.set_value(old, borrow=True)

    def is_read_by(self, graphs: Sequence[Any]) -> bool:
        return not set(self.data).isdisjoint(ancestors(graphs))

    def changes(self, model: pm.Model, names: Sequence[str]) -> bool:
        """Whether it changes the model's density, or any of these variables."""
        named = [model[name] for name in names if name in model.named_vars]
        terms = [*model.basic_RVs, *model.potentials, *model.rvs_to_values.values()]
        return self.is_read_by([*terms, *traced_functions(model), *named])

    def terms(self, space: Space) -> list[Any]:
        """The variables and potentials whose part of the flat vector's density changes with the value."""
        model, graphs = space.model, space.graphs

        def find() -> list[Any]:
            terms = model.free_RVs + model.observed_RVs + model.potentials
            each = zip(terms, graphs.of_x(model.logp(terms, sum=False)), strict=True)
            found = [t for t, own in each if self.is_read_by([own, graphs.jacobians.get(t, own)])]
            return [t for t in terms if any(other in found for other in with_siblings(t, model))]

        return space.graph(("terms", self), find)

    def heights(self, space: Space, value: float) -> Batched:
        """The sum of those `terms`, as a function of the flat vector with the value after it."""
        model, graphs, terms = space.model, space.graphs, self.terms(space)

        def build() -> GraphFunction:
            log_p = graphs.guarded(model, terms, graphs.log_density(model, terms)) if terms else pt.zeros(())
            return self._of_the_value(space, log_p, pt.zeros(1))

        return _bound(self._kept(space, "heights", build), space, value, 1).counted()

    def target(self, space: Space, value: float) -> Target:
        """As `heights`, for the whole density. Its slope along the value reads 0."""
        model, graphs = space.model, space.graphs

        def build() -> tuple[GraphFunction, bool]:
            gradient, exists = gradient_if_any(log_p := graphs.log_density(model, None), graphs.x)
            slopes = flatten([gradient, pt.zeros(1)])
            return self._of_the_value(space, graphs.guarded(model, None, log_p), slopes), exists

        function, has_gradient = self._kept(space, "target", build)
        bins = Dequantisation(np.append(space.bins().levels, 0.0))
        return Target(_bound(function, space, value, space.dim + 1), bins, has_gradient)

    def natural(self, space: Space, variables: Sequence[Any], value: float) -> Batched:
        """As `heights`, for a vector of these variables or deterministics."""

        def build() -> GraphFunction:
            graphs = space.graphs.of_x(space.model.replace_rvs_by_values(variables))
            return self._of_the_value(space, pt.zeros(()), flatten(graphs))

        size = sum(np.size(own) for own in interpret(variables, space.example))
        return _bound(self._kept(space, tuple(variables), build), space, value, size)

    def _kept(self, space: Space, key: Hashable, build: Callable[[], Any]) -> Any:
        return space.graph((key, self, *(data.get_value(borrow=True).shape for data in self.data)), build)

    def _of_the_value(self, space: Space, scalar: Any, vector: Any) -> GraphFunction:
        x = pt.tensor("x", shape=(space.dim + 1,), dtype="float64")
        given = {space.graphs.x: x[:-1]}
        for data in self.data:
            filled = pt.full(data.get_value(borrow=True).shape, x[-1], data.dtype)
            given[data] = data.type.filter_variable(filled)
        return GraphFunction(x, *clone_replace([scalar, vector], given))


def _bound(function: GraphFunction, space: Space, value: float, outputs: int) -> Batched:
    probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
    return function.bind(np.append(probe, value), outputs, space.pooling_inputs())
