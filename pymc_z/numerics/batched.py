"""Functions of many particles at once, in the one form that every kernel can call.

Each maps a particle to a number and a vector: for a density, its logarithm and that logarithm's gradient.
Kernels reach it through a function pointer, so they are compiled once, not once for each model.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from pymc_z.numerics.arrays import Floats, Integers, leaf
from pymc_z.numerics.blocks import blocks, in_parallel
from pymc_z.simd.jit import MachineCode
from pymc_z.simd.lanes import INDEX, WIDTH

_DOUBLES = ctypes.POINTER(ctypes.c_double)
_SIGNATURE = ctypes.CFUNCTYPE(None, _DOUBLES, _DOUBLES, _DOUBLES, ctypes.c_int64, _DOUBLES, _DOUBLES)
_CHEAP_PARTICLES = 1024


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


class Batched(ABC):
    inputs: int
    outputs: int
    batch = 256
    """The fewest particles that are worth running together."""

    @abstractmethod
    def opened(self) -> AbstractContextManager[Handle]:
        """A handle for one thread's use."""

    def on_columns(self, x: Floats) -> tuple[Floats, Floats]:
        """Evaluate one block, (inputs, n), on this thread."""
        value, vector = np.empty(x.shape[1]), np.empty((self.outputs, x.shape[1]))
        with self.opened() as handle:
            evaluate(handle, np.require(x, np.float64, ["C", "W"]), value, vector)
        return value, vector

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        """Values, (particles,), and vectors, (particles, outputs), at ``x``, (particles, inputs)."""
        values, vectors = np.empty(len(x)), np.empty((len(x), self.outputs))

        def fill(block: slice) -> None:
            value, vector = self.on_columns(x[block].T)
            values[block], vectors[block] = value, vector.T

        list(in_parallel(fill, self._blocks(len(x))))
        return values, vectors

    def _blocks(self, particles: int) -> list[slice]:
        return blocks(particles, max(self.inputs, self.outputs))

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
    operations: float

    @contextmanager
    def opened(self) -> Iterator[Handle]:
        work = np.empty(self.work_size + WIDTH)
        aligned = work[-work.ctypes.data // 8 % WIDTH :]
        yield Handle(self.code.address, aligned, self.data)

    def _blocks(self, particles: int) -> list[slice]:
        # Waking a thread costs more than a few evaluations of a small model.
        if particles <= _CHEAP_PARTICLES and self.data.size + self.work_size < 4096:
            return [slice(0, particles)]
        return super()._blocks(particles)


class OnDevice(Batched):
    """A function that no kernel can call. It has moves of its own, with the arguments of the kernels'."""

    anneal: Callable[..., Any]
    run_adjusted: Callable[..., Any]
    run_unadjusted: Callable[..., Any]
    summed: Callable[..., Any]

    def opened(self) -> AbstractContextManager[Handle]:
        return Callback(self.inputs, self.outputs, self).opened()

    def _blocks(self, particles: int) -> list[slice]:
        return [slice(0, particles)]


@dataclass(frozen=True, eq=False)
class Callback(Batched):
    """A Python function from (particles, inputs) to (particles,) and (particles, outputs)."""

    inputs: int
    outputs: int
    function: Callable[[Floats], tuple[Floats, Floats]]

    @contextmanager
    def opened(self) -> Iterator[Handle]:
        failures: list[BaseException] = []

        def call(x: Any, value: Any, vector: Any, n: int, work: Any, data: Any) -> None:
            view = np.ctypeslib.as_array
            values, vectors = view(value, (n,)), view(vector, (self.outputs, n)).T
            values[:] = vectors[:] = np.nan
            if failures:
                return
            try:
                with np.errstate(all="ignore"):
                    values[:], vectors[:] = self.function(view(x, (self.inputs, n)).T.copy())
            except BaseException as failure:  # it cannot cross the kernel, so it waits for the kernel's end
                failures.append(failure)

        pointer = _SIGNATURE(call)
        try:
            yield NO_FUNCTION._replace(address=ctypes.cast(pointer, ctypes.c_void_p).value or 0)
        finally:
            if failures:
                raise failures[0]
