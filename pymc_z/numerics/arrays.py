"""Array types, and the decorator and elementary functions that all Numba kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from pymc_z.simd import functions
from pymc_z.simd.lanes import Lanes

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {
    "nogil": True,
    "cache": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
}


def kernel(function: _Function) -> _Function:
    """Compile once for all models. Kernels hold particles as columns, (dim, n), so inner loops vectorise."""
    return numba.njit(**_OPTIONS)(function)


def leaf(function: _Function) -> _Function:
    """A kernel that makes no array, and so need not count references, which bloats all that calls it."""
    return numba.njit(_nrt=False, **_OPTIONS)(function)


def inlined(function: _Function) -> _Function:
    """A large kernel that another calls once. LLVM would optimise it twice, which slows the first call."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def _for_kernels(formula: Callable[[Lanes], Lanes]) -> Callable[[float], float]:
    def typer(context: Any, x: Any) -> tuple[Any, Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return formula(Lanes(builder, arguments[0])).value

        return numba.float64(numba.float64), generate

    return intrinsic(typer)


exp = _for_kernels(functions.exp)
log = _for_kernels(functions.log)
sin_of_turn = _for_kernels(lambda turns: functions.sin_cos_of_turn(turns)[0])
cos_of_turn = _for_kernels(lambda turns: functions.sin_cos_of_turn(turns)[1])
