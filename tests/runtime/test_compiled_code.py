"""Machine code: what is kept on disk, what kernels borrow, and other processors."""

import errno
import os
import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from unittest.mock import Mock

import llvmlite.binding as llvm
import numba
import numpy as np
import psutil
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_z.graph.compiler.compiling import rewritten
from pymc_z.graph.compiler.lowering import lower
from pymc_z.graph.space import Space
from pymc_z.montecarlo.references import marginals, mixture
from pymc_z.runtime import random
from pymc_z.runtime.arrays import kernel, leaf, scratch, view
from pymc_z.runtime.batched import Compiled
from pymc_z.runtime.simd import functions, jit, store
from pymc_z.runtime.simd.emit import emit
from pymc_z.runtime.simd.program import Program

X = np.linspace(0.1, 2, 11)
SECRET = 1234.5678


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path))
    jit.machine_code.cache_clear()
    return tmp_path / "models"


@pytest.fixture
def compiled(monkeypatch):
    """The modules that LLVM has been given."""
    sources, original = [], jit.optimised
    monkeypatch.setattr(
        jit, "optimised", lambda text, machine: sources.append(text) or original(text, machine)
    )
    return sources


def is_compiled_anew(compiled, formula=functions.exp, expected=np.exp):
    """As in a fresh process. The result must be right either way."""
    jit.machine_code.cache_clear()
    compiled.clear()
    program = Program(1)
    function = Compiled.of(program, program.map(formula, program.input)[0], np.zeros(1))
    np.testing.assert_allclose(function(X[:, None])[0], expected(X))
    return any(compiled)


def test_code_is_compiled_once_for_each_program(folder, compiled):
    for formula in (functions.exp, np.exp), (jit.special_function("cbrt", 1), np.cbrt):
        assert [is_compiled_anew(compiled, *formula) for _ in range(2)] == [True, False]
    assert len(list(folder.iterdir())) == 2


def test_code_is_not_shared_between_compilers_or_processors(folder, compiled, monkeypatch):
    assert is_compiled_anew(compiled)
    for part in "_SOURCE", "_LIBRARIES":
        monkeypatch.setattr(store, part, "another")
        assert is_compiled_anew(compiled)
    triple = store.processor()[0]
    monkeypatch.setattr(store, "processor", lambda: (triple, "generic", ""))
    assert is_compiled_anew(compiled)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_entry_is_made_again(folder, compiled, damage):
    is_compiled_anew(compiled)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_compiled_anew(compiled) for _ in range(2)] == [True, False]


def test_an_entry_under_another_name_is_not_read(folder):
    store.write("models", "one", b"code")
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem("other"))
    assert store.read("models", "other") is None


@pytest.mark.skipif(sys.platform == "win32", reason="no file modes")
def test_a_folder_that_others_can_write_is_not_used(folder, compiled):
    is_compiled_anew(compiled)
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    assert is_compiled_anew(compiled)


def test_the_cache_can_be_off_or_out_of_reach(folder, compiled, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (file := folder.with_name("file")).touch()
    for place in "off", str(file):
        monkeypatch.setenv(store.VARIABLE, place)
        assert [is_compiled_anew(compiled) for _ in range(2)] == [True, True]
    assert list(folder.parent.iterdir()) == [file]


def test_the_entries_longest_unused_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        store.write("models", key, bytes(1000))
        os.utime(next(folder.glob(f"{key}.*")), (age, age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    store.read("models", "a")
    store.write("models", "d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_other_numbers_use_the_same_code(folder):
    """So no entry can hold them."""
    entries = []
    for shift in 0, SECRET:
        with pm.Model() as model:
            pm.StudentT(
                "y", 3.5 + shift, pm.Normal("b", 2.5 + shift, 1.5 + shift) * (X + shift), observed=X - shift
            )
        jit.machine_code.cache_clear()
        Space(model, integrable=False).target()
        entries.append(set(folder.iterdir()))
    assert entries[0] == entries[1] != set()


def test_a_write_that_fails_leaves_nothing(folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    store.write("models", "one", b"code")
    assert not list(folder.iterdir())


def in_the_package(source, **names):
    """A kernel as a fresh process would find it."""
    return leaf(eval(source, {"__name__": "pymc_z.runtime", **names}))


def test_a_kernel_is_compiled_once_for_each_signature_and_survives_damage(folder):
    def hits():
        twice = in_the_package("lambda x: 2 * x")
        assert (twice(2), twice(0.25)) == (4, 0.5)
        return twice.stats.cache_hits.total()

    assert [hits(), hits()] == [0, 2]
    one, other = folder.with_name("kernels").iterdir()
    one.write_bytes(other.read_bytes())  # the other signature's code
    other.write_bytes(other.read_bytes()[:-9])
    assert [hits(), hits()] == [0, 2]


def test_a_kernel_follows_a_change_in_another_file(folder, tmp_path, monkeypatch):
    (inner := tmp_path / "package" / "inner").mkdir(parents=True)
    inner.with_name("__init__.py").touch()
    for factor in 2, 3:
        (inner / "constants.py").write_text(f"FACTOR = {factor}")
        monkeypatch.setattr(store, "_SOURCE", store._digest_of_source(inner.parent))
        assert in_the_package("lambda x: FACTOR * x", FACTOR=factor)(1) == factor
    assert store._digest_of_source(tmp_path / "package.zip") is None


def test_the_source_of_the_whole_package_is_in_the_key():
    assert store._digest_of_source(Path(sys.modules["pymc_z"].__file__).parent) == store._SOURCE


def test_types_of_one_name_do_not_share_a_kernel(folder):
    for fields in "ab", "ba":
        pair = namedtuple("Pair", list(fields))(1, 2)
        assert in_the_package("lambda pair: pair.a")(pair) == pair.a


def test_closures_addresses_and_other_packages_are_not_kept(folder):
    assert in_the_package("(lambda k: lambda x: k * x)(2)")(1) == 2
    assert in_the_package("lambda i: TABLE[i]", TABLE=np.ones(10**6))(1) == 1  # too large to be copied in
    assert leaf(lambda x: x + 1)(1) == 2
    assert not list(folder.parent.glob("*/*"))


@leaf
def borrow(out, rounds):
    for k in range(rounds):
        room = scratch((2, out.size))
        for i in range(out.size):
            room[0, i], room[1, i] = k, i
        add_rows(view(room, 0, (2, out.size)), out)
        if k == 4:
            return room.ctypes.data % 64
    return 0


@kernel
def add_rows(rows, out):
    out += rows[0] + rows[1]


def test_a_leaf_cannot_hand_an_array_to_a_kernel():
    tail = leaf(lambda x: (x[1:], 0))
    with pytest.raises(numba.TypingError, match="cannot return an array"):
        kernel(lambda x: tail(x)[0][0])(X)


def test_scratch_is_given_back_in_loops_and_at_every_return():
    out, process = np.zeros(2**17), psutil.Process()
    borrow(out, 2)
    np.testing.assert_array_equal(out, 1 + 2 * np.arange(out.size))
    before = process.memory_info().rss
    assert not any(borrow(out, rounds) for rounds in [1, 9] * 50)
    assert process.memory_info().rss - before < 10 * 2 * out.nbytes


@pytest.mark.parametrize("module", [marginals, mixture])
def test_a_callback_has_no_error_to_lose(module, folder):
    """Numba would print it, and the kernel would go on with numbers that were never written."""
    assert "call void @PyErr_WriteUnraisable" not in module._entry_point.__wrapped__().inspect_llvm()


def test_a_kernel_can_be_sent_to_another_process():
    out = np.zeros(3)
    sent = pickle.dumps(borrow)
    borrow._memo.clear()  # or Numba would hand back the same object
    pickle.loads(sent)(out, 1)
    np.testing.assert_array_equal(out, np.arange(3))


def every_kind_of_operation(x):
    kinds = [pt.exp, pt.log, pt.log1p, pt.expm1, pt.sin, pt.tan, pt.tanh, pt.softplus, pt.sigmoid, pt.sqrt]
    kinds += [pt.gammaln, pt.psi, pt.erfc, pt.i0, pt.arctan, pt.floor, lambda v: v**v]
    total = sum(kind(1 + x**2).sum() for kind in kinds)
    total += (pt.as_tensor(np.arange(40.0))[pt.cast(abs(x[0]), "int64")] * x).astype("float32").sum()
    for order in 3, 50:  # across the lanes, and in LAPACK
        matrix = np.eye(order) * (2 + x[0] ** 2) + 0.01 * x[1]
        total += pt.linalg.cholesky(matrix).sum() + pt.linalg.solve(matrix, np.ones(order)).sum()
    return total


_FOR_ANOTHER_PROCESSOR = """
import pickle, sys
import llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
triple, processor, sources = pickle.load(sys.stdin.buffer)
machine = llvm.Target.from_triple(triple).create_target_machine(processor, "", 2, jit=True)
for source in sources:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    print(machine.emit_assembly(module))
"""


@pytest.fixture(scope="module")
def sources():
    x, program = pt.tensor("x", shape=(3,), dtype="float64"), Program(3)
    graph = rewritten([x], [every_kind_of_operation(x)])
    found = [emit(program, *lower(program, graph.outputs, {x: program.input}), np.zeros(1)).source]
    assert all(library in found[0] for library in ("lapack.", "scipy."))
    for fill in random.fill_normal, random.fill_rough_normal:
        signature = numba.void(numba.uint64[::1], numba.float64[::1])
        found.append(fill.callee.get_compile_result(signature).library.get_llvm_str())
    return found


@pytest.mark.parametrize(
    ("triple", "processor", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "fmla"),
        pytest.param("arm64-apple-darwin", "apple-m1", "fmla", marks=pytest.mark.slow),
        pytest.param("x86_64-unknown-linux-gnu", "haswell", "ymm", marks=pytest.mark.slow),
        pytest.param("x86_64-unknown-linux-gnu", "x86-64", "mulpd", marks=pytest.mark.slow),
    ],
)
def test_what_is_emitted_compiles_for_other_processors(sources, triple, processor, instruction):
    """In another process, as LLVM aborts at what it cannot compile. The code is not run."""
    assert not any("llvm.x86" in source or " asm " in source for source in sources)
    llvm.initialize_all_targets()
    try:
        llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no {triple}")
    command, given = (
        [sys.executable, "-c", _FOR_ANOTHER_PROCESSOR],
        pickle.dumps((triple, processor, sources)),
    )
    done = subprocess.run(command, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert instruction in done.stdout.decode()
