"""Functions of many particles at once, in the one form that every kernel can call.

Each maps a particle to a number and a vector: for a density, its logarithm and that logarithm's gradient.
Kernels reach it through a function pointer, so they are compiled once, not once for each model.
"""

import ctypes
import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from threading import current_thread, main_thread
from typing import Any, NamedTuple, Self

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats, Integers, leaf, scratch, view
from pymc_z.runtime.blocks import blocks, in_parallel, tasks_of
from pymc_z.runtime.simd.emit import emit
from pymc_z.runtime.simd.jit import MachineCode, machine_code
from pymc_z.runtime.simd.lanes import INDEX, WIDTH
from pymc_z.runtime.simd.program import Operand, Program
from pymc_z.runtime.spot_checks import Source, note

_DOUBLES = ctypes.POINTER(ctypes.c_double)
_SIGNATURE = ctypes.CFUNCTYPE(None, _DOUBLES, _DOUBLES, _DOUBLES, ctypes.c_int64, _DOUBLES, _DOUBLES)
_IN_A_LOOP = 5e4
_FEW, _BRIEF = 256, 2**19  # points, and their operations

Evaluate = Callable[[Floats], tuple[Floats, Floats]]


class Dear(NamedTuple):
    """Marks a function that costs enough to go through a call's `Evaluator`.

    ``digest()`` names it alike in every process. A black box calls Python code of the user's own.
    """

    digest: Callable[[], str]
    is_black_box: bool


class Handle(NamedTuple):
    """``address`` points to ``void f(x, value, vector, n, work, data)``; zero stands for no function."""

    address: int
    work: Floats
    data: Floats


NO_FUNCTION = Handle(0, np.zeros(0), np.zeros(0))
NO_ALARMS: Integers = np.zeros(0, np.int64)


@intrinsic
def _call(context: Any, address: Any, arguments: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [INDEX] * 6).as_pointer())
        builder.call(function, [builder.extract_value(values[1], i) for i in range(6)])

    return numba.void(address, arguments), generate


@leaf
def evaluate(handle: Handle, x: Floats, value: Floats, vector: Floats) -> None:
    """Fill ``value``, (n,), and ``vector``, (outputs, n), from ``x``, (inputs, n). All are contiguous."""
    arrays = x.ctypes.data, value.ctypes.data, vector.ctypes.data
    _call(handle.address, (*arrays, x.shape[1], handle.work.ctypes.data, handle.data.ctypes.data))


@leaf
def on_rows(handle: Handle, x: Floats, size: int, values: Floats, vectors: Floats) -> None:
    for start in range(0, len(x), size):
        n = size if start + size < len(x) else len(x) - start
        columns, vector = scratch((x.shape[1], n)), scratch((vectors.shape[1], n))
        for i in range(n):
            for j in range(x.shape[1]):
                columns[j, i] = x[start + i, j]
        evaluate(handle, columns, view(values, start, (n,)), vector)
        for i in range(n):
            for j in range(vectors.shape[1]):
                vectors[start + i, j] = vector[j, i]


class Batched(ABC):
    inputs: int
    outputs: int
    operations = math.inf
    """For each particle, on the lanes: about the processor's cycles that it takes. Plans use `cost`."""
    _estimate = _IN_A_LOOP
    route = "Python loop"
    """How it runs: "lanes", "Numba loop", "Python loop" or "JAX"."""
    batch = 256
    """The fewest particles that are worth running together."""
    source: Source | None = None
    """What it was compiled from, where it is to be checked against that."""
    is_counted = False
    """Whether it is a density, whose evaluations count against a call's limits."""
    dear: Dear | None = None

    def marked(self, dear: Dear) -> Self:
        object.__setattr__(self, "dear", dear)
        return self

    @property
    def evaluator(self) -> Any:
        """The call's, if it takes this function's batches."""
        evaluator = self.dear and (own := limits.current()) and own.evaluator
        return evaluator if evaluator and evaluator.takes(self) else None

    def _diverted(self) -> AbstractContextManager[Handle]:
        """A handle that leads a kernel's batches to the evaluator."""

        def here(x: Floats) -> tuple[Floats, Floats]:
            values, vectors = self.on_columns(x.T)
            return values, vectors.T

        return Callback(self.inputs, self.outputs, partial(self.evaluator, self, here)).opened()

    def counted(self) -> Self:
        object.__setattr__(self, "is_counted", True)
        return self

    def _paid_for(self, evaluations: int) -> AbstractContextManager[object]:
        return limits.paid(evaluations, self.cost) if self.is_counted else nullcontext()

    def checked_against(self, source: Source) -> Self:
        object.__setattr__(self, "source", source)
        return self

    @abstractmethod
    def opened(self) -> AbstractContextManager[Handle]:
        """A handle for one thread's use."""

    def on_columns(self, x: Floats) -> tuple[Floats, Floats]:
        """Evaluate one block, (inputs, n), on this thread."""
        value, vector = np.empty(x.shape[1]), np.empty((self.outputs, x.shape[1]))
        with self._paid_for(x.shape[1]), self.opened() as handle:
            evaluate(handle, np.require(x, np.float64, ["C", "W"]), value, vector)
        return value, vector

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        """Values, (particles,), and vectors, (particles, outputs), at ``x``, (particles, inputs)."""
        x = np.require(x, np.float64, ["C", "W"])
        if evaluator := self.evaluator:
            with self._paid_for(len(x)):
                return evaluator(self, self, x)
        values, vectors = np.empty(len(x)), np.empty((len(x), self.outputs))
        if 0 < len(x) <= _FEW and len(x) * self.operations < _BRIEF:  # cutting it up would take longer
            limits.check()
            with self._paid_for(len(x)), self.opened() as handle:
                on_rows(handle, x, _FEW, values, vectors)
            return values, vectors
        if not (cuts := blocks(len(x), max(self.inputs, self.outputs))):
            return values, vectors
        size = cuts[0].stop

        def fill(task: slice) -> None:
            rows = slice(task.start * size, task.stop * size)
            with self.opened() as handle:
                on_rows(handle, x[rows], size, values[rows], vectors[rows])

        with self._paid_for(len(x)):
            list(in_parallel(fill, tasks_of(len(cuts), size * self.operations)))
        return values, vectors

    def affordable(self, operations: float, most: int) -> int:
        """The evaluations, up to ``most``, that so many operations buy. A clock would not repeat."""
        return int(min(operations / self.cost, most))

    @property
    def cost(self) -> float:
        """``operations`` or, off the lanes, an estimate in that unit: from the graph, if there is one."""
        return max(self.operations, 1.0) if self.operations < math.inf else self._estimate

    def costing(self, estimate: float) -> Self:
        object.__setattr__(self, "_estimate", estimate)
        return self

    def log_density(self, x: Floats) -> Floats:
        """The values alone. NaN and +inf, which no density can be, count as zero density."""
        values = self(x)[0]
        return np.where(values < np.inf, values, -np.inf)


@dataclass(frozen=True, eq=False)
class Compiled(Batched):
    """Machine code, with the data it reads."""

    inputs: int
    outputs: int
    code: MachineCode
    data: Floats
    work_size: int
    inputs_at: int
    operations: float
    route = "lanes"

    @classmethod
    def of(cls, program: Program, value: Operand, vector: Operand, *rest: Any) -> Self:
        """The arguments are those of `emit`."""
        source, data, work_size, inputs_at, operations = emit(program, value, vector, *rest)
        sizes = program.input.shape[0], program.array(vector).shape[0]
        return cls(*sizes, machine_code(source), data, work_size, inputs_at, operations)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"source": None, "dear": None}  # workers check nothing, and need no graph

    def opened(self) -> AbstractContextManager[Handle]:
        return self._diverted() if self.evaluator else self._opened()

    @contextmanager
    def _opened(self) -> Iterator[Handle]:
        work = np.empty(self.work_size + WIDTH)
        aligned = work[-work.ctypes.data // 8 % WIDTH :]
        # Kernels call the code directly, so only this shows where they went. NaN stays if they did not.
        last = aligned[self.inputs_at :][: self.inputs * WIDTH].reshape(-1, WIDTH)
        last[:1] = np.nan
        yield Handle(self.code.address, aligned, self.data)
        note(self, last)


class OnDevice(Batched):
    """A function that no kernel can call. It has moves of its own, with the arguments of the kernels'."""

    route = "JAX"
    anneal: Callable[..., Any]
    run_adjusted: Callable[..., Any]
    run_unadjusted: Callable[..., Any]
    summed: Callable[..., Any]

    def opened(self) -> AbstractContextManager[Handle]:
        return Callback(self.inputs, self.outputs, self).opened()

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        note(self, x.T)
        with self._paid_for(len(x)):
            values, vectors = self.on_columns(x.T)
        return np.array(values), vectors.T.copy()


@contextmanager
def _interrupts_into(failures: list[BaseException]) -> Iterator[None]:
    """Ctrl-C would be raised on entering a callback, where ctypes drops it and the kernel goes on."""
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if current_thread() is not main_thread() or not has_default_handler:
        yield
        return

    def interrupt(*_: Any) -> None:
        failures.append(KeyboardInterrupt())
        limits.call().stopped = True  # for a callback that is waiting on workers

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass(frozen=True, eq=False)
class Callback(Batched):
    """A Python function from (particles, inputs) to (particles,) and (particles, outputs)."""

    inputs: int
    outputs: int
    function: Evaluate

    def opened(self) -> AbstractContextManager[Handle]:
        return self._diverted() if self.evaluator else self._opened()

    @contextmanager
    def _opened(self) -> Iterator[Handle]:
        failures: list[BaseException] = []
        noted = 1 if self.dear and self.dear.is_black_box else None  # each point is computed again

        def call(x: Any, value: Any, vector: Any, n: int, work: Any, data: Any) -> None:
            at = np.ctypeslib.as_array
            values, vectors = at(value, (n,)), at(vector, (self.outputs, n)).T
            values[:] = vectors[:] = np.nan
            if failures:
                return
            try:
                limits.check()
                with np.errstate(all="ignore"):
                    note(self, (columns := at(x, (self.inputs, n)))[:, :noted])
                    values[:], vectors[:] = self.function(columns.T.copy())
            except BaseException as failure:  # it cannot cross the kernel, so it waits for the kernel's end
                failures.append(failure)

        pointer = _SIGNATURE(call)
        try:
            with _interrupts_into(failures):
                yield NO_FUNCTION._replace(address=ctypes.cast(pointer, ctypes.c_void_p).value or 0)
        finally:
            if failures:
                raise failures[0]
