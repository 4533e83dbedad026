"""A model's free variables as one flat vector of unconstrained numbers, with batched functions on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import ParameterValueError

from pymc_z import compat
from pymc_z.errors import InputError, quoted
from pymc_z.graph.cache import cache_for
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import drawn, interpret
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.energy_ops import observed_energies, unknown_normaliser
from pymc_z.graph.flat_graphs import FlatGraphs, is_random, transformed_values
from pymc_z.graph.from_bambi.twins import is_bambi_model, is_built_by_bambi, twin_of
from pymc_z.graph.labelled.models import ordinary_model
from pymc_z.graph.layout import Slot, lay_out, unflatten
from pymc_z.graph.priors.wrappers import is_mistyped, is_wrapper, op_name
from pymc_z.graph.transforms import RealMap, real_map_for
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.references.centring import Pooling, centre_and_width
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched


def model_in_use(model: Any) -> pm.Model:
    """The model to work on: the user's own, or the twin of one from Bambi or `pymc.dims`."""
    if not is_bambi_model(model):
        model = _pymc_model(model)
    is_bambis = is_bambi_model(model) or is_built_by_bambi(model)
    return ordinary_model(twin_of(model) if is_bambis else compat.mended(model))


def models_of_a_step(model: Any) -> tuple[pm.Model, pm.Model]:
    """The model to work on, and the one that `pm.sample` is given. Their points have the same names."""
    if is_bambi_model(model) and not model.built:
        raise InputError(
            "A step method moves the variables of a built model. Call the Bambi model's build() first."
        )
    sampled = model.backend.model if is_bambi_model(model) else _pymc_model(model)
    return ordinary_model(compat.mended(sampled)), sampled


def _pymc_model(model: Any) -> pm.Model:
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise InputError("No model was given: pass model=, or call this inside `with model:`.")
    if model is not None and not hasattr(model, "free_RVs"):
        raise InputError(
            f"model must be a pm.Model or a bambi.Model; got {type(model).__name__}. Pass a trace as idata=."
        )
    return pm.modelcontext(model)


def _require_usable_variables(model: pm.Model) -> None:
    if mistyped := [rv.name for rv in model.free_RVs if is_mistyped(rv)]:
        raise InputError(
            f"{quoted(mistyped)} is discrete, but PyMC gives it a float dtype and treats it as "
            "continuous. Write it as a pm.Categorical, or as pm.CustomDist(name, logp=lambda k: "
            "pm.logp(dist, k), dtype='int64')."
        )
    for rv in model.free_RVs:
        if op_name(rv) == "MixtureRV" and model.rvs_to_values[rv].ndim > rv.ndim:
            raise InputError(
                f"PyMC gives the mixture {rv.name!r} one transform for each of its components, and so has "
                "no density for it. Pass the components as a list, or pass default_transform=None."
            )


def _slots(variables: Sequence[Any], values: Sequence[Any]) -> list[Slot]:
    return lay_out(variables, [np.shape(value) for value in values])


class Space:
    """The model at its data's present values. Making one is cheap, as all that it builds is kept.

    ``slots`` lay out PyMC's transformed values, and ``natural`` the variables as users see them. With
    ``integrable``, angles and integers are also transformed, so that the density integrates to Z, and
    hierarchies are pooled, by default non-centred, unless they are to stay ``as_written``. Only for
    ``fitting`` may an energy be observed. The ``backend`` runs the density.
    """

    def __init__(
        self,
        model: pm.Model,
        *,
        integrable: bool,
        pooling: Pooling | None = None,
        as_written: bool = False,
        fitting: bool = False,
        backend: str = "numba",
    ) -> None:
        if not fitting and (observed := observed_energies(model)):
            raise unknown_normaliser(observed[0].name, "is observed")
        if not model.free_RVs:
            raise InputError("The model has no free variables. Add one, such as a pz.Energy or a prior.")
        _require_usable_variables(model)
        self.model, self._cache, self._pooling = model, cache_for(model), pooling
        self._options = {
            "integrable": integrable,
            "as_written": as_written,
            "fitting": fitting,
            "backend": backend,
        }
        self.backend = backend
        values, self.example = self._cache.for_data("initial", self._initial_values)
        self.slots = _slots(model.free_RVs, values)
        self.natural = _slots(model.free_RVs, [self.example[rv] for rv in model.free_RVs])
        self.dim = self.slots[-1].span.stop
        self._transforms: list[RealMap | None] = self._cache.for_data(
            ("transforms", integrable),
            lambda: [real_map_for(rv, model, self.example) if integrable else None for rv in model.free_RVs],
        )
        sizes = [own.high for own in self._transforms if own and isinstance(own.high, float)]
        pool = integrable and not as_written
        self._layout = integrable, pool, *(slot.shape for slot in self.slots + self.natural), *sizes
        self.graphs = self.graph("flat", lambda: FlatGraphs(model, self.slots, self._transforms, pool))
        self.discrete = self.coordinates([rv for rv in model.free_RVs if not is_real(rv)])
        self.pooled = self.coordinates([slot.variable for slot in self.graphs.pooled])
        self._first_values = np.concatenate([np.ravel(value) for value in values], dtype=float)
        self.initial = self.from_values(self._first_values[None], None)[0]
        self.initial[(self.pooled | self.discrete) & ~np.isfinite(self.initial)] = 0.0

    def pooled_by(self, pooling: Pooling | None) -> Space:
        return Space(self.model, pooling=pooling, **self._options)  # type: ignore[arg-type]

    def as_written(self) -> Space:
        """With no hierarchy pooled."""
        return Space(self.model, **self._options | {"as_written": True}) if self.pooled.any() else self  # type: ignore[arg-type]

    def by_variable(self) -> tuple[list[Any], Any]:
        """An input for each variable's part of the flat vector, and the log density of those, as written."""
        inputs = [pt.tensor(shape=(slot.size,), dtype="float64") for slot in self.slots]
        graphs = FlatGraphs(self.model, self.slots, self._transforms, False, inputs)
        return inputs, graphs.log_density(self.model, None)

    def recipe(self) -> Callable[[], Space]:
        return partial(Space, self.model, pooling=self._pooling, **self._options)  # type: ignore[arg-type]

    def _initial_values(self) -> tuple[list[Any], dict[Any, Any]]:
        model = self.model
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=dict(model.rvs_to_initial_values),
            return_transformed=True,
        )
        point = drawn(graphs, {}, np.random.default_rng(0))
        for i, rv in enumerate(model.free_RVs):
            # PyMC starts a truncated variable at half its interval's width, which may lie outside it.
            if is_wrapper(rv) and model.rvs_to_initial_values[rv] is None:
                point[i] = np.where(np.isfinite(point[i]), point[i], 0).astype(point[i].dtype)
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
        return self._cache.for_data((key, self._layout, self._pooling, self.backend), build)

    def graph(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """``build()``, remembered through changes of data that keep every shape."""
        return self._cache.for_structure((key, self._layout), build)

    def pooling_data(self) -> tuple[Floats, Floats]:
        none = np.zeros(self.pooled.sum())
        return (self._pooling.precision, self._pooling.observation) if self._pooling else (none, none)

    def pooling_inputs(self) -> dict[Any, Floats]:
        """The graphs serve every pooling of the model, so its values are passed in and never stored."""
        precision, observation = self.pooling_data()
        return {self.graphs.precision: precision, self.graphs.observation: observation}

    def bound(self, function: GraphFunction, outputs: int, backend: str = "numba") -> Batched:
        # Near the initial point, but off the zeros and ties that could hide a fault.
        probe = self.initial + np.random.default_rng(0).uniform(0, 0.1, self.dim) * ~self.discrete
        return function.bind(probe, outputs, self.pooling_inputs(), backend)

    def compiled(self, key: Hashable, build: Callable[[], GraphFunction], outputs: int) -> Batched:
        """``build()``, remembered as by `graph`, and `bound` once for each state of the data."""
        return self.kept(key, lambda: self.bound(self.graph(key, build), outputs))

    def bins(self) -> Dequantisation:
        levels = np.where(self.discrete, -np.inf, 0.0)
        for slot, own in zip(self.slots, self._transforms, strict=True):
            if own and own.integer and own.low is not None:
                count = np.inf if own.high is None else interpret([pt.as_tensor(own.high - own.low)])[0]
                levels[slot.span] = np.broadcast_to(count, slot.shape).ravel()
        return Dequantisation(levels)

    def target(self, terms: Sequence[Any] | None = None) -> Target:
        """The log density and its gradient: of the whole model, or of these variables and potentials."""
        key = "density", terms and tuple(terms)

        def bind() -> Target:
            progress.stage("Compiling the model")
            function, has_gradient = self.graph(key, lambda: self.graphs.density(self.model, terms))
            return Target(self.bound(function, self.dim, self.backend), self.bins(), has_gradient)

        return self.kept(key, bind)

    def heights(self, terms: Sequence[Any] | None = None) -> Batched:
        """As `target`, with no gradient."""
        key = "heights", terms and tuple(terms)
        return self.compiled(key, lambda: self.graphs.heights(self.model, terms), 1)

    def explain_failure(self) -> None:
        """Evaluate the density in Python, so that an Op that fails on every particle raises its own error."""
        given = self.pooling_inputs() | {self.graphs.x: self.initial}
        with suppress(ParameterValueError):
            interpret(self.graphs.of_x([self.model.logp()]), given)

    def log_jacobians(self) -> Batched:
        """A function whose vector holds, for each free variable, log |d natural / d flat|."""
        return self.compiled("jacobians", lambda: self.graphs.log_jacobians(self.model), len(self.slots))

    def natural_function(self, variables: Sequence[Any]) -> tuple[Batched, list[Slot]]:
        """A function whose vector holds these variables or deterministics, and where each lies in it."""
        key = "natural", tuple(variables)

        def bind() -> tuple[Batched, list[Slot]]:
            slots = _slots(variables, interpret(variables, self.example))
            function = self.graph(key, lambda: self.graphs.natural(self.model, variables))
            return self.bound(function, slots[-1].span.stop), slots

        return self.kept(key, bind)

    def deterministics(self) -> list[Slot]:
        """The deterministics that are functions of the free variables and the data."""

        def build() -> list[Slot]:
            graphs = self.model.replace_rvs_by_values(self.model.deterministics)
            usable = [d for d, g in zip(self.model.deterministics, graphs, strict=True) if not is_random(g)]
            return _slots(usable, interpret(usable, self.example))

        return self.kept("deterministics", build) if self.model.deterministics else []

    def to_natural(self, x: Floats, variables: Sequence[Any] | None = None) -> dict[str, Any]:
        """Draws shaped (n, *shape) from flat vectors; by default, of the free variables."""
        function, slots = self.natural_function(variables or self.model.free_RVs)
        return unflatten(function(x)[1], slots)

    def examples_at(self, x: Floats) -> list[dict[Any, Any]]:
        """As ``example``, with the free variables at each of these flat vectors."""
        draws, slots = self.to_natural(x), self.natural
        return [self.example | {s.variable: draws[s.name][i, ...] for s in slots} for i in range(len(x))]

    def point(self, x: Floats) -> dict[str, Any]:
        """The free variables at one flat vector, with nothing compiled."""
        model = self.model
        graphs = self.graph("point", lambda: self.graphs.of_x(model.replace_rvs_by_values(model.free_RVs)))
        values = interpret(graphs, self.pooling_inputs() | {self.graphs.x: x})
        return {rv.name: np.array(value, rv.dtype) for rv, value in zip(model.free_RVs, values, strict=True)}

    def from_natural(self, draws: Mapping[str, Any], rng: np.random.Generator | None) -> Floats:
        """Flat vectors from draws shaped (n, *shape). A draw on or past a bound gives infinity or NaN."""
        return self.from_values(self.to_values(draws), rng)

    def to_values(self, draws: Mapping[str, Any]) -> Floats:
        """PyMC's transformed values, laid out by ``slots``, from draws shaped (n, *shape)."""

        def flat(values: Mapping[str, Any]) -> Floats:
            columns = [np.asarray(values[s.name], float).reshape(-1, s.size) for s in self.natural if s.size]
            return np.concatenate(columns, axis=1)

        def bind() -> Batched:
            probe = flat({slot.name: self.example[slot.variable] for slot in self.natural})[0]
            function = self.graph("forward", lambda: transformed_values(self.model, self.natural))
            return function.bind(probe, self.dim)

        return self._cache.for_data(("forward", self._layout), bind)(flat(draws))[1]

    def pooled_priors(self, values: Floats) -> list[Floats]:
        """The location and the scale of each pooled coordinate, given PyMC's transformed values."""

        def bind() -> Batched:
            function = self.graph("pooled", self.graphs.pooled_priors)
            return function.bind(self._first_values, 2 * int(self.pooled.sum()))

        return np.split(self._cache.for_data(("pooled", self._layout), bind)(values)[1], 2, axis=1)

    @np.errstate(all="ignore")
    def from_values(self, values: Floats, rng: np.random.Generator | None) -> Floats:
        """Flat vectors from PyMC's transformed values."""
        x = np.array(values, dtype=float)
        if self.pooled.any():
            location, scale = self.pooled_priors(values)
            centre, width = centre_and_width(location, scale, *self.pooling_data())
            x[:, self.pooled] = (x[:, self.pooled] - centre) / width
        for slot, transform in zip(self.slots, self._transforms, strict=True):
            if transform:
                free = transform.forward(x[:, slot.span].reshape(len(x), *slot.shape), rng)
                x[:, slot.span] = free.reshape(len(x), -1)
        return x
