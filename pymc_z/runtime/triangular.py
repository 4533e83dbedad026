"""Dense triangular factors, by SciPy's BLAS and LAPACK. Its own wrappers hold Python's lock as they work."""

import ctypes
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from pymc_z.runtime.arrays import Floats


def _routine(library: str, name: str, arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


# Fortran reads a matrix by columns, so it sees the transpose of each of ours.
_dpotrf = _routine("lapack", "dpotrf", 5)
_dtrsm, _dtrsv = _routine("blas", "dtrsm", 11), _routine("blas", "dtrsv", 8)


def factorise(matrix: Floats) -> bool:
    """Whether a contiguous matrix is positive definite. If so, its upper triangle becomes U, of UᵀU."""
    order, failure = ctypes.byref(ctypes.c_int(len(matrix))), ctypes.c_int()
    _dpotrf(b"L", order, matrix.ctypes.data, order, ctypes.byref(failure))
    return not failure.value


def solved(upper: Floats, x: Floats, transposed: bool) -> Floats:
    """U⁻¹ x or U⁻ᵀ x, for x of (order, n), which may be overwritten."""
    upper, x = np.ascontiguousarray(upper), np.require(x, np.float64, ["C", "W"])
    order, n = (ctypes.byref(ctypes.c_int(size)) for size in x.shape)
    operands = upper.ctypes.data, order, x.ctypes.data, n
    if x.shape[1] == 1:  # several times as quick
        _dtrsv(b"L", b"N" if transposed else b"T", b"N", order, *operands)
    elif x.size:
        one = ctypes.byref(ctypes.c_double(1.0))
        _dtrsm(b"R", b"L", b"T" if transposed else b"N", b"N", n, order, one, *operands)
    return x
