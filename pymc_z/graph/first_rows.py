"""A copy of a model in which only the first rows of the data count, as many as one `pm.Data` says.

The later rows' terms are left out of the likelihood. That cuts every predictor with its observation, and
keeps each shape, so one compiled density serves all sizes. A fraction of a row tempers that row's term.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp, _logprob
from pymc.model.fgraph import fgraph_from_model
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Op
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.math import All

from pymc_z.errors import InputError, quoted
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.copies import model_from, without_initvals
from pymc_z.graph.priors.audit import Audit
from pymc_z.graph.priors.potentials import holds_an_array
from pymc_z.graph.priors.prior_kinds import is_imputed
from pymc_z.graph.rebuilding import rebuilt
from pymc_z.graph.space import Space
from pymc_z.graph.swept import with_registered

ROWS_SEEN = "__rows_seen__"
_BY_HAND = "Or build the model on each of the shorter data sets, and compare them with pz.bayes_factor."


class FirstRows(MeasurableOp, Op):
    """A distribution whose log density counts so many rows along ``axis``."""

    __props__ = ("axis",)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, dist: Any, seen: Any) -> Any:
        return Apply(self, [dist, seen], [dist.type()])

    def infer_shape(self, *arguments: Any) -> Any:
        return arguments[-1][:1]

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = np.copy(inputs[0])


@_logprob.register(FirstRows)
def _first_rows_logprob(op: FirstRows, values: Sequence[Any], dist: Any, seen: Any, **_: Any) -> Any:
    log_p, axis = pm.logp(dist, values[0], warn_rvs=False), op.axis

    def share_seen(array: Any) -> Any:
        shares = pt.clip(seen - pt.arange(array.shape[axis]), 0, 1)
        return shares.dimshuffle([0 if own == axis else "x" for own in range(array.ndim)])

    def of_seen_rows(node: Any, inputs: list[Any]) -> list[Any] | None:
        """PyMC joins its checks on all rows' parameters, and an unseen row's must not rule a point out."""
        if not isinstance(node.op, All) or node.outputs[0].ndim or (met := inputs[0]).ndim < log_p.ndim:
            return None
        by_row = pt.eq(met.shape[axis], values[0].shape[axis])
        return [pt.all(met.astype(bool) | (by_row & pt.eq(share_seen(met), 0)))]

    sources = [*values, *dist.owner.inputs]
    (log_p,) = rebuilt([log_p], of_seen_rows, {source: source for source in sources})
    shares = share_seen(log_p)
    return pt.switch(shares > 0, shares * log_p, 0.0)


@dataclass(frozen=True, eq=False)
class Rows:
    """``axes`` has each observed variable's axis of rows, by name. ``values``, (rows, ·), are the data."""

    axes: dict[str, int]
    values: Any
    notes: list[str]


def with_first_rows(model: pm.Model, rows: Rows) -> pm.Model:
    """The number of rows is the copy's `pm.Data` called `ROWS_SEEN`."""
    graph, memo = without_initvals(fgraph_from_model, model)
    seen = pytensor.shared(np.array(float(len(rows.values))), name=ROWS_SEEN)
    for rv in model.observed_RVs:
        node = memo[rv].owner
        (dist := node.inputs[0]).name = None
        (first := FirstRows(rows.axes[rv.name])(dist, seen)).name = rv.name
        graph.change_node_input(node, 0, first, import_missing=True)
    return with_registered(model_from(graph, model), seen)


def rows_of_data(space: Space, audit: Audit, dim: str | int | None) -> Rows:
    """Refuses a model unless its first rows' terms are those of a model that has no others."""
    model, space = space.model, space.as_written()
    _require_observed_rows(model, audit)
    terms = model.observed_RVs + model.free_RVs + model.potentials
    graphs = dict(zip(terms, space.graphs.of_x(model.logp(terms, sum=False)), strict=True))
    given, found = _somewhere(space, graphs)
    axes = {rv.name: _axis(model, rv, np.shape(found[rv]), dim) for rv in model.observed_RVs}
    data = [np.moveaxis(space.example[rv], axes[rv.name], 0) for rv in model.observed_RVs]
    if len(lengths := {len(values) for values in data}) > 1:
        counts = ", ".join(f"{len(values)} in {name!r}" for name, values in zip(axes, data, strict=True))
        raise InputError(
            f"The observed variables differ in their numbers of rows ({counts}), so nothing says in which "
            f"order those arrived. Join them into one observed variable, in that order. {_BY_HAND}"
        )
    _require_own_rows(graphs, given, found, axes, (count := lengths.pop()))
    notes = [
        f"The rows of {rv.name!r} were taken to be its first axis, of length {count}; dim= chooses another."
        for rv in model.observed_RVs
        if np.ndim(found[rv]) > 1 and dim is None
    ]
    return Rows(axes, np.hstack([values.reshape(count, -1) for values in data]), notes)


def _require_observed_rows(model: pm.Model, audit: Audit) -> None:
    if holding := [p.name for p in audit.likelihoods if holds_an_array(model, p)]:
        raise InputError(
            f"The potential {quoted(holding)} may hold data, and nothing says which of its numbers are rows. "
            "Write it as an observed pm.CustomDist, or name it in prior= if it is part of the prior."
        )
    if not model.observed_RVs:
        raise InputError("The model has no observed variable, and so no rows. Give it one.")
    if missing := [rv.name.removesuffix("_unobserved") for rv in model.free_RVs if is_imputed(rv, model)]:
        raise InputError(
            f"{quoted(missing)} has missing values, and PyMC keeps what is left without its rows. Drop the "
            "rows with missing values before building the model."
        )
    if whole := [rv.name for rv in model.observed_RVs if rv.name in audit.log_masses]:
        raise InputError(f"The constant of {quoted(whole)} is that of all its rows together. {_BY_HAND}")


def _terms_at(graphs: dict[Any, Any], given: dict[Any, Any]) -> dict[Any, Any] | None:
    try:
        return dict(zip(graphs, interpret(list(graphs.values()), given), strict=True))
    except Exception:  # a failed check, or an index, has its own way of saying that there is no value
        return None


def _somewhere(space: Space, graphs: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """A point with no zeros to hide a predictor, and the terms there; all finite, if that can be had."""
    rng, usable = np.random.default_rng(0), []
    for width in [*np.geomspace(0.5, 1e-3, 4), *np.geomspace(1, 10, 60)]:
        given = {space.graphs.x: space.initial + rng.normal(0, width, space.dim)}
        if (found := _terms_at(graphs, given)) is not None:
            if all(np.isfinite(term).all() for term in found.values()):
                return given, found
            usable.append((given, found))
    if not usable:
        raise InputError("The model has no density near its initial point. Check it, as model.debug() does.")
    return usable[0]


def _axis(model: pm.Model, rv: Any, shape: tuple[int, ...], dim: str | int | None) -> int:
    """``shape`` is that of its log density, which has a term for each independent part."""
    names = list(model.named_vars_to_dims.get(rv.name) or ())[: len(shape)]
    if not rv.ndim:
        raise InputError(
            f"The observed {rv.name!r} is one number, and has no rows. Observe a vector of them."
        )
    if not shape:
        raise InputError(
            f"The observed {rv.name!r} has one joint density, as a time series or a Gaussian process does, "
            "and no axis of independent rows. Write each row's distribution given the rows before it, as in "
            f"pm.Normal('y', rho * y[:-1], sigma, observed=y[1:]). {_BY_HAND}"
        )
    if dim is None and shape[0] in shape[1:]:
        raise InputError(
            f"The observed {rv.name!r} has several axes of length {shape[0]}, so nothing says which holds "
            f"the rows. Pass dim=, as one of {quoted([*filter(None, names), *range(len(shape))])}."
        )
    if dim is not None and (isinstance(dim, bool) or dim not in [*names, *range(len(shape))]):
        raise InputError(
            f"dim must be the axis of rows of every observed variable; got {dim!r}, and the independent axes "
            f"of {rv.name!r} are {quoted([*filter(None, names), *range(len(shape))])}."
        )
    return names.index(dim) if isinstance(dim, str) else int(dim or 0)


def _require_own_rows(
    graphs: dict[Any, Any], given: dict[Any, Any], found: dict[Any, Any], axes: dict[str, int], count: int
) -> None:
    """Any array with an axis as long as the rows may be a predictor, so its later rows are replaced."""

    def felt(term: Any, changed: Any, kept: int) -> bool:
        """A latent variable may have a part for each row too, which integrates to 1 whatever its prior."""
        differs = ~np.isclose(changed, found[term], 1e-9, 1e-12, equal_nan=True)
        own = [axes[term.name]] if term.name in axes else np.flatnonzero(np.equal(differs.shape, count))
        return bool(differs.any()) and all(differs.take(range(kept), axis).any() for axis in own)

    def witness(array: Any, values: Any, axis: int) -> Any:
        """A term of the first rows that feels the later ones, or None."""
        reading = {term: graph for term, graph in graphs.items() if array in set(ancestors([graph]))}
        for kept, filler in (1, 0), (1, count - 1), (count // 2, 0), (count - 1, 0):
            other = values.take(np.where(np.arange(count) < kept, np.arange(count), filler), axis)
            for term, graph in reading.items():
                changed = _terms_at({term: graph}, given | {array: other})
                if changed is None or np.shape(changed[term]) != np.shape(found[term]):
                    return term
                if felt(term, changed[term], kept):
                    return term
        return None

    for array in graph_inputs(list(graphs.values())) if count > 1 else ():
        if not isinstance(array, Constant | SharedVariable) or not isinstance(array.type, pt.TensorType):
            continue
        values = np.asarray(interpret([array])[0])
        terms = [witness(array, values, axis) for axis, n in enumerate(values.shape) if n == count]
        if terms and all(term is not None for term in terms):
            label = repr(array.name) if array.name else f"an array of shape {values.shape}"
            raise InputError(
                f"There is no telling how to cut {label}: it has an axis as long as the {count} rows, but "
                f"{'the first rows' if terms[0].name in axes else 'the prior'} of {terms[0].name!r} would "
                "change with its later entries, as where the model centres a predictor. Compute any mean "
                f"or scale with NumPy beforehand, which holds it fixed as rows arrive. {_BY_HAND}"
            )
