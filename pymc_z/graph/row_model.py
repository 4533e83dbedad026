"""A model of independent rows, as the density of one row's unconstrained latent vector given its data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import clone_replace

from pymc_z.errors import InputError, quoted
from pymc_z.graph.case_functions import CaseFunction, CaseGraph
from pymc_z.graph.charts import Chart, is_angle
from pymc_z.graph.compiling import shared_inputs
from pymc_z.graph.flat_graphs import _never_raising, is_random
from pymc_z.graph.layout import Slot, as_type_of, lay_out
from pymc_z.graph.lowering import interpret
from pymc_z.graph.precision import in_double_precision
from pymc_z.graph.row_cutting import Cut, MixedRowsError, RowCutter
from pymc_z.graph.row_shapes import WHOLE, count_rows, joint_states
from pymc_z.graph.space import Space
from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.batched import Callback, Compiled, Handle
from pymc_z.numerics.row_kernels import RowTarget

_ONE_TURN = Chart(-math.pi, math.pi)


class RowModel:
    """``slots`` lay out one row's continuous variables: PyMC's transformed values, an angle over one turn.

    Its discrete variables are the last of its data, and take each of ``states`` in turn.
    """

    def __init__(self, space: Space) -> None:
        self._space, self.count, model = space, count_rows(space), space.model
        self._whole = {slot.variable: slot for slot in space.slots}
        real = [rv for rv in model.free_RVs if np.dtype(rv.dtype).kind == "f"]
        self.slots, self._discrete = map(self._lay_out, (real, [rv for rv in self._whole if rv not in real]))
        self.dim, self.states = sum(slot.size for slot in self.slots), joint_states(space, self._discrete)
        self._angles = self.coordinates([rv for rv in real if is_angle(rv, model)])
        self.transformed = self._angles | self.coordinates([rv for rv in real if model.rvs_to_transforms[rv]])

    def _lay_out(self, variables: list[Any]) -> list[Slot]:
        return lay_out(variables, [(1, *self._whole[rv].shape[1:]) for rv in variables])

    def coordinates(self, variables: Sequence[Any]) -> Flags:
        return np.array([slot.variable in variables for slot in self.slots for _ in range(slot.size)], bool)

    def on_charts(self, flat: Floats) -> Floats:
        """The rows' vectors, (..., rows, dim), from flat vectors of the whole model."""
        x = np.empty((*flat.shape[:-1], self.count, self.dim))
        for slot in self.slots:
            x[..., slot.span] = flat[..., self._whole[slot.variable].span].reshape(*x.shape[:-1], -1)
        x[..., self._angles] = _ONE_TURN.forward(x[..., self._angles], None)
        return x

    def target(self, terms: Sequence[Any]) -> RowTarget:
        """The density that these variables and potentials give each row."""
        space, model, cutter = self._space, self._space.model, RowCutter(self.count)
        # Near the initial point, but off the zeros and ties that could hide a fault.
        probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
        x = pt.tensor("x", shape=(max(self.dim, 1),), dtype="float64")
        pieces, states, log_p = {}, {}, pt.zeros((), "float64")
        for slot in self.slots:
            pieces[slot.variable] = pt.specify_shape(slot.cut_from(x), slot.shape)
            if is_angle(slot.variable, model):
                pieces[slot.variable], log_slope = _ONE_TURN.backward(pieces[slot.variable])
                log_p += log_slope
        for slot in self._discrete:
            pieces[slot.variable] = state = pt.tensor(dtype=slot.variable.dtype, shape=slot.shape)
            states[state] = self._whole[slot.variable].cut_from(probe)
        values = model.rvs_to_values
        given = {
            values[rv]: Cut(piece.astype(values[rv].dtype), self._whole[rv].shape, 0)
            for rv, piece in pieces.items()
        }
        wholes = [model.logp([term], sum=False)[0] for term in terms]
        for term, whole in zip(terms, wholes, strict=True):
            log_p += _row_of_term(cutter, term, whole, given).sum()
        if all(value.dtype != "float32" for value in model.value_vars):
            log_p = in_double_precision(log_p)
        point = self.on_charts(probe) if self.dim else np.zeros((self.count, 1))
        target = _compiled(x, log_p, cutter.data | states, point)
        self._require_agreement(target.log_density(point[:, :, None])[:, 0], wholes, probe)
        return target

    def _require_agreement(self, actual: Floats, wholes: list[Any], probe: Floats) -> None:
        """PyMC's own density for all the rows has the last word on each of them."""
        values = [self._space.model.rvs_to_values[rv] for rv in self._whole]
        point = {v: s.cut_from(probe).astype(v.dtype) for v, s in zip(values, self._space.slots, strict=True)}
        try:
            expected = sum(np.reshape(v, (self.count, -1)).sum(axis=1) for v in interpret(wholes, point))
        except ParameterValueError:
            return  # one row out of range leaves PyMC with no density for any
        angles = self.on_charts(probe)[:, self._angles]
        expected = expected + np.log(math.pi / 2 / np.cosh(angles / 2) ** 2).sum(axis=1)
        if np.any(np.isfinite(expected) & ~np.isclose(actual, expected, rtol=1e-3, atol=1e-3)):
            raise InputError(
                "A row's density alone differs from its part of the model's, so the rows are not "
                f"independent. Look for an index or a formula that reads another row. {WHOLE}"
            )


def _row_of_term(cutter: RowCutter, term: Any, whole: Any, given: dict[Any, Cut]) -> Any:
    if is_random(whole):
        raise InputError(
            f"The density of {term.name!r} is random, as with pm.Simulator. Use one that can be evaluated."
        )
    if cutter.rows == 1:
        return _only_row(whole, given)
    no_rows = InputError(
        f"The log density of {term.name!r} does not have the {cutter.rows} rows on its first axis. If it is "
        f"a sum over the rows, leave out the sum; if it joins them, they are not independent. {WHOLE}"
    )
    if not whole.ndim:
        raise no_rows
    try:
        (cut,) = cutter.cut([whole], given)
    except ParameterValueError as error:
        raise InputError(f"A fixed parameter of {term.name!r} is out of range: it needs {error}.") from error
    except MixedRowsError as error:
        if isinstance(error.op, HasInnerGraph):
            raise InputError(
                f"The density of {term.name!r} uses a scan, which cannot be taken apart by row. Write its "
                f"steps as a Python loop. {WHOLE}"
            ) from error
        raise InputError(
            f"The rows are not independent: the density of {term.name!r} joins the latent values of several "
            f"rows, at {error}. If one of {quoted(value.name for value in given)} is shared by the rows, fix "
            f"it with pm.do. {WHOLE}"
        ) from error
    if cut.shape[0] != cutter.rows or (isinstance(cut, Cut) and cut.axis != 0):
        raise no_rows
    return cut.variable if isinstance(cut, Cut) else cutter.row_of(cut, 0)


def _only_row(whole: Any, given: dict[Any, Cut]) -> Any:
    values = {value: as_type_of(value, cut.variable) for value, cut in given.items()}
    data = {v: as_type_of(v, pt.constant(v.get_value())) for v in shared_inputs([whole])}
    return _never_raising(clone_replace(whole, values | data))


def _compiled(x: Any, log_p: Any, inputs: dict[Any, Any], probes: Floats) -> RowTarget:
    """``inputs`` hold each row's values of the graph's other inputs."""
    log_p = rewrite_pregrad(log_p)
    try:
        gradient, has_gradient = pt.grad(log_p, x, disconnected_inputs="ignore"), True
    except (NotImplementedError, NullTypeGradError):
        gradient, has_gradient = pt.zeros(x.type.shape), False
    slots = lay_out(list(inputs), [variable.type.shape for variable in inputs])
    columns = [values.reshape(len(probes), -1) for values in inputs.values()]
    data = np.concatenate([np.zeros((len(probes), 0)), *columns], axis=1, dtype=float)
    graph = CaseGraph(x, slots, [], log_p, pt.specify_shape(gradient, x.type.shape), [])
    function = graph.bind(probes[0], data[0], [], summed=False)
    return RowTarget(partial(_opened, function, data[0]), data, has_gradient)


@contextmanager
def _opened(function: CaseFunction, first_row: Floats) -> Iterator[Handle]:
    """A handle that evaluates whichever row has been written at the start of its data."""
    row = first_row.copy()
    if isinstance(batched := function.at(row), Compiled):
        with batched.opened() as handle:
            yield handle
        return

    def evaluate(x: Floats) -> tuple[Floats, Floats]:
        values, vectors = function.at(row).on_columns(x.T)
        return values, vectors.T

    with Callback(batched.inputs, batched.outputs, evaluate).opened() as handle:
        yield handle._replace(data=row)
