"""Turn an LLVM module into machine code for this processor, and call into SciPy."""

import ctypes
import re
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas, cython_lapack
from scipy.special import cython_special

from pymc_z.runtime.simd import store
from pymc_z.runtime.simd.emit import ENTRY
from pymc_z.runtime.simd.lanes import INT, c_function
from pymc_z.runtime.simd.program import Formula, UnsupportedError

_LEVEL = 2


def target_machine(triple: str, processor: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, _LEVEL, jit=True)


def optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=_LEVEL)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


class MachineCode:
    """A compiled module. ``address`` is valid for as long as this object lives."""

    @global_compiler_lock
    def __init__(self, source: str) -> None:
        self._source = source
        for name, arity in re.findall(r'@"scipy\.(\w+)\.(\d)"', source):
            llvm.add_symbol(f"scipy.{name}.{arity}", _special_address(name, int(arity)))
        for name in re.findall(r'@"lapack\.(\w+)"', source):
            library = cython_blas if name in cython_blas.__pyx_capi__ else cython_lapack
            llvm.add_symbol(f"lapack.{name}", get_cython_function_address(library.__name__, name))
        machine, key = target_machine(*store.processor()), store.key_of(source)
        if not (code := store.read("models", key)):
            store.write("models", key, code := machine.emit_object(optimised(source, machine)))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine compiles it for its own processor."""
        return machine_code, (self._source,)


@lru_cache(maxsize=128)
def machine_code(source: str) -> MachineCode:
    return MachineCode(source)


@cache
def _special_address(name: str, arity: int) -> int:
    """Cython exports one function for each signature; the capsule's name tells them apart."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    capsule_name = prototype(("PyCapsule_GetName", ctypes.pythonapi))
    wanted = f"double ({'double, ' * arity}int __pyx_skip_dispatch)".encode()
    for export, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", export) and capsule_name(capsule) == wanted:
            return int(get_cython_function_address(cython_special.__name__, export))
    raise UnsupportedError(f"scipy.special.{name}")


def special_function(name: str, arity: int) -> Formula:
    _special_address(name, arity)
    return c_function(f"scipy.{name}.{arity}", INT(0))
