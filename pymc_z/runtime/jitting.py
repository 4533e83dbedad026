"""Numba, arranged for a short first call.

By itself Numba takes each function all the way to machine code, with a wrapper for Python, and then does so
again inside every caller. Here a function that another calls stays as LLVM IR. Only what Python calls is
optimised, once, together with its parts.
"""

import gc
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, config, serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.errors import TypingError
from numba.core.registry import CPUDispatcher

from pymc_z.runtime.simd import store
from pymc_z.runtime.simd.lanes import INDEX, declare

_BYTES, _LINE = cgutils.voidptr_t, 64


def until_return(builder: ir.IRBuilder, size: ir.Value) -> ir.Value:
    """So many bytes at the start of a cache line, freed when the function returns or comes this way again."""
    slot = cgutils.alloca_once(builder, _BYTES)  # null on entry
    vars(builder.function).setdefault("to_free", []).append(slot)
    _free(builder, slot)
    start = builder.call(declare(builder.module, "malloc", _BYTES, INDEX), [builder.add(size, INDEX(_LINE))])
    builder.store(start, slot)
    return builder.gep(start, [builder.and_(builder.neg(builder.ptrtoint(start, INDEX)), INDEX(_LINE - 1))])


def _free(builder: ir.IRBuilder, slot: ir.Value) -> None:
    builder.call(declare(builder.module, "free", ir.VoidType(), _BYTES), [builder.load(slot)])


class _Library(JITCodeLibrary):
    """Each function is only tidied. One pass of LLVM's optimiser then sees them all, as its own."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            for block in function.blocks:
                if isinstance(block.terminator, ir.Ret):
                    (builder := ir.IRBuilder(block)).position_before(block.terminator)
                    for slot in getattr(function, "to_free", ()):
                        _free(builder, slot)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(module, self._passes())

    def _passes(self) -> Any:
        """Unrolled copies of each loop would treble the code, and make it no faster."""
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
        return llvm.create_pass_builder(self._codegen._tm, options)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr and not function.name.startswith("NRT_"):
                function.linkage = "internal"
        passes = (builder := self._passes()).getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _PartLibrary(_Library):
    is_apart = False

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if self.is_apart and not (function.is_declaration or function.linkage):
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@contextmanager
def _no_collections() -> Iterator[None]:
    """A compiler's many small objects would set off several passes over all that PyMC has loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Whole(Compiler):
    @_no_collections()
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _Part(Compiler):
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.library = library = _PartLibrary(context.codegen(), function.__qualname__)
        library.is_apart = getattr(function, "is_apart", False)
        self.state.flags.no_compile = self.state.flags.no_cpython_wrapper = True
        compiled = super().compile_extra(function)._replace(entry_point=object())  # a key for callers
        returned = context.data_model_manager[compiled.signature.return_type]
        if returned.contains_nrt_meminfo() and not self.state.flags.nrt:
            raise TypingError("A leaf cannot return an array: its caller would free it while in use.")
        context.insert_user_function(compiled.entry_point, compiled.fndesc, [library])
        return compiled


class _Callee(CPUDispatcher):
    def add_overload(self, compiled: Any) -> None:
        self.overloads[tuple(compiled.signature.args)] = compiled


class _Kernel(CPUDispatcher):
    """Other kernels see ``callee`` in its place."""

    def __init__(self, function: Callable[..., Any], types: Any, options: dict[str, Any]) -> None:
        super().__init__(function, types, options, _Whole)
        self.callee = _Callee(function, types, options, _Part)

    @property
    def _numba_type_(self) -> Any:
        return self.callee._numba_type_


class _Cache(NullCache):
    """Numba's own would run stale code.

    It watches only the function's own file. And its index can point to another signature's code, or an older
    release's, if two processes write at once or the disk is full.
    """

    def __init__(self, function: Any) -> None:
        self._name = function.__module__, function.__qualname__, function.__code__.co_firstlineno

    def _key(self, signature: Any) -> str:
        return store.key_of(self._name, signature, config.BOUNDSCHECK, config.OPT, config.DEBUGINFO_DEFAULT)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not (entry := store.read("kernels", self._key(signature))):
            return None
        context.refresh()
        kept, parts = pickle.loads(entry)
        return CompileResult._rebuild(context, *parts) if kept == signature else None  # types can share names

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # addresses in this process
            store.write("kernels", self._key(signature), serialize.dumps((signature, compiled._reduce())))


def cached(compiled: Any) -> Any:
    """As Numba's ``cache=True``, for a function that this package's source alone defines."""
    function = inspect.unwrap(compiled)
    if str(function.__module__).startswith("pymc_z.") and not function.__closure__:
        compiled._cache = _Cache(function)
    return compiled


def jitted(function: Callable[..., Any], **options: Any) -> Any:
    """As `numba.njit`; and `cached`."""
    return cached(_Kernel(function, {}, options | {"nopython": True}))


def cfunc(function: Callable[..., Any], signature: tuple[Any, Any], **options: Any) -> Any:
    """As `numba.cfunc`; and `cached`."""
    callback = cached(CFunc(function, signature, locals={}, options=options, pipeline_class=_Whole))
    callback.compile()
    return callback
