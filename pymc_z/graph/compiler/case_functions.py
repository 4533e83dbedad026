"""Compile a function of one case, such as a row of data with its noise, to run over many cases.

All cases share some settings, the energy's parameters, which change from call to call with no compiling.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.replace import clone_replace

from pymc_z.graph.compiler.agreement import Original
from pymc_z.graph.compiler.compiling import GraphFunction, rewritten
from pymc_z.graph.compiler.lowering import lower
from pymc_z.graph.layout import Slot, flatten
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched, Compiled, OnDevice, evaluate
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.simd.lanes import WIDTH
from pymc_z.runtime.simd.program import Array, Buffer, Program, UnsupportedError
from pymc_z.runtime.spot_checks import Source

_WORK_IN_A_BLOCK = 2**22
_LOOPED_BLOCK = 256


@dataclass(frozen=True)
class CaseFunction:
    """``at`` gives the function for these settings. ``block`` cases are worth handing to a thread."""

    at: Callable[[Floats], Batched]
    block: int
    outputs: int
    totals: int

    def __call__(self, settings: Floats, columns: Floats) -> tuple[Floats, Floats, Floats]:
        """The values, (cases,); the vectors, (outputs, cases); and the sum of the other outputs."""
        function = self.at(settings)
        if isinstance(function, OnDevice) and self.totals:
            return function.summed(columns, self.outputs)
        if function.outputs > self.outputs or not self.totals:
            values, vectors = function.on_columns(columns)
            return values, vectors[: self.outputs], vectors[self.outputs :].sum(axis=1)
        values, vectors = np.empty(columns.shape[1]), np.empty((self.outputs, columns.shape[1]))
        with function.opened() as handle:
            totals = handle.work[: self.totals * WIDTH]
            totals[:] = 0.0
            evaluate(handle, np.require(columns, np.float64, ["C", "W"]), values, vectors)
        return values, vectors, totals.reshape(-1, WIDTH) @ np.ones(WIDTH)


class CaseGraph:
    """``value``, ``vector`` and ``parts`` as graphs of ``case``, the ``settings`` and ``fixed`` inputs."""

    def __init__(
        self, case: Any, settings: list[Slot], fixed: list[Any], value: Any, vector: Any, parts: list[Any]
    ) -> None:
        self._case, self._settings, self._fixed = case, settings, list(fixed)
        inputs = [case, *(slot.variable for slot in settings), *fixed]
        self._graph = rewritten(inputs, [value, vector, *parts])
        self._original = Original(self._graph.outputs, [case, *(slot.variable for slot in settings)])

    @limits.compiling()
    def bind(
        self, probe: Floats, settings: Floats, fixed: Sequence[Any], *, summed: bool, backend: str = "numba"
    ) -> CaseFunction:
        """The parts are ``summed`` over the cases, or else follow each case's vector."""
        given, outputs = dict(zip(self._fixed, fixed, strict=True)), self._graph.outputs[1].type.shape[0]
        total = settings.size if len(self._graph.outputs) > 2 else 0
        sizes = (outputs, total) if summed else (outputs + total, 0)
        if backend == "jax":

            def on_device(values: Floats) -> Batched:
                return self._whole[0].bind(probe, outputs + total, self._data(given, values), "jax")

            return CaseFunction(on_device, on_device(settings).batch, *sizes)
        try:
            function = CaseFunction(*self._in_lanes(probe.size, settings.size, given, summed), *sizes)
            self._original.require_agreement(*self._at_a_point(function, given, settings, probe))
        except UnsupportedError as error:
            reason = str(error)

            def at(values: Floats) -> Batched:
                data = self._data(given, values)
                return self._whole[0].in_a_loop(probe.size, outputs + total, data, reason, probe)

            at(settings)  # compiles now, and not on two threads at once
            return CaseFunction(at, _LOOPED_BLOCK, *sizes)
        size = settings.size

        def difference(used: Any, x: Floats, whole: bool) -> str | None:
            return self._original.difference(*self._at_a_point(function, given, used.data[:size], x), whole)

        points = self._original.affordable_points(function.at(settings).operations)
        source = Source(self._original, points, difference)
        return replace(function, at=lambda values: function.at(values).checked_against(source))

    def _at_a_point(
        self, function: CaseFunction, given: dict[Any, Any], settings: Floats, x: Floats
    ) -> tuple[dict[Any, Any], list[Floats]]:
        """The graph's inputs, and the outputs of ``function``."""
        return given | self._values(settings) | {self._case: x}, list(function(settings, x[:, None]))

    def _values(self, settings: Floats) -> dict[Any, Any]:
        return {s.variable: s.cut_from(settings).astype(s.variable.dtype) for s in self._settings}

    def _data(self, given: dict[Any, Any], settings: Floats) -> dict[Any, Any]:
        return {self._whole[1][key]: value for key, value in (given | self._values(settings)).items()}

    def _in_lanes(
        self, inputs: int, size: int, given: Mapping[Any, Any], summed: bool
    ) -> tuple[Callable[[Floats], Batched], int]:
        program, buffer = Program(inputs), Buffer(size, np.zeros(size))
        arrays = {s.variable: Array(buffer, s.cut_from(np.arange(size))) for s in self._settings}
        known = {**given, **arrays, self._case: program.input}
        value, vector, *parts = lower(program, self._graph.outputs, known)
        if not summed:
            flat = [program.array(part).view(np.ravel) for part in (vector, *parts)]
            vector, parts = program.concatenate(flat, 0), []
        function = Compiled.of(program, value, vector, parts, [buffer])
        block = WIDTH * int(np.clip(_WORK_IN_A_BLOCK // function.cost // WIDTH, 4, 8192))
        return lambda values: replace(function, data=np.concatenate([values, function.data[size:]])), block

    @cached_property
    def _whole(self) -> tuple[GraphFunction, dict[Any, Any]]:
        """With the parts in its vector, and a shared variable for each other input."""
        inputs = [*(slot.variable for slot in self._settings), *self._fixed]
        shared = {
            v: pytensor.shared(np.zeros([n or 1 for n in v.type.shape], v.dtype), shape=v.type.shape)
            for v in inputs
        }
        value, *rest = clone_replace(self._graph.outputs, shared)
        return GraphFunction(self._case, value, flatten(rest)), shared
