"""Array types, and the decorator and elementary functions that all Numba kernels share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from numpy.typing import NDArray

from pymc_z.runtime.simd import functions
from pymc_z.runtime.simd.lanes import Lanes

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": {"contract"}}


class _Cache(FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # as on a full disk
            super().save_overload(signature, compiled)


def cached(compiled: Any) -> Any:
    """As Numba's ``cache=True``, but where nothing can be written each process compiles for itself."""
    with suppress(RuntimeError):  # Numba found no folder
        compiled._cache = _Cache(compiled.__wrapped__)
    return compiled


def c_callback(function: Callable[..., None], *arguments: Any) -> Any:
    """As `numba.cfunc`, for a function of these types that returns nothing; and `cached`."""
    callback = cached(CFunc(function, (arguments, numba.void), locals={}, options={}))
    callback.compile()
    return callback


def kernel(function: _Function) -> _Function:
    """Compile once for all models. Kernels hold particles as columns, (dim, n), so inner loops vectorise."""
    return cached(numba.njit(**_OPTIONS)(function))


def leaf(function: _Function) -> _Function:
    """A kernel that makes no array, and so need not count references, which bloats all that calls it."""
    return cached(numba.njit(_nrt=False, **_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """A large kernel that another calls once. LLVM would optimise it twice, which slows the first call."""
    return cached(numba.njit(inline="always", **_OPTIONS)(function))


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
