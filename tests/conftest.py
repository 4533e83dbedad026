"""Which tests run, in which order, and on how many cores."""

import gc
import hashlib
import os
import subprocess
import time
from pathlib import Path

import psutil
import pymc as pm
import pytensor
import pytest

TESTS = Path(__file__).parent
ON_PYMC_5 = pm.__version__.startswith("5.")
# PyMC 6 has other tests of all that this file calls.
PYMC_5_ONLY = "test_public_calls.py"
# These meet the parts of PyMC, PyTensor, ArviZ and Python that differ between the two stacks.
PYMC_5_SUBSET = [
    PYMC_5_ONLY,
    "test_selection.py",
    "comparison",
    "graph",
    "objectives",
    "results",
    "runtime/test_jax.py",
    "runtime/test_process.py",
    "structure",
]
# A worker takes a whole file, so the long ones go first. Neighbours use different kernels, so that with a
# cold cache each worker compiles some for the other.
LONGEST = [
    "runtime/test_long_runs.py",
    "fitting/test_discrete_fit.py",
    "flows",
    PYMC_5_ONLY,
    "graph/test_audit.py",
    "posterior",
    "evidence",
    "runtime/test_jax.py",
    "test_cases.py",
    "fitting",
]
THREADS = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
MOST_WORKERS = 4  # each takes gigabytes, and with more the longest file sets the time
DEADLINE = pytest.StashKey[float]()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run all the quick tests, on either version of PyMC")
    parser.addoption(
        "--slice", type=float, metavar="SECONDS", help="shuffle the tests, and start none after this long"
    )
    parser.addoption("--slice-seed", help="the seed of that order; by default, the commit's hash")


def pytest_xdist_auto_num_workers(config):
    """None for a slice, whose order is of single tests, or for one file."""
    files = {argument.partition("::")[0] for argument in config.args}
    if config.option.slice is not None or (len(files) == 1 and files.pop().endswith(".py")):
        return 0
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return min(cores, MOST_WORKERS)


def pytest_configure(config):
    gc.set_threshold(20_000)  # graphs are many small objects, and collecting them took a tenth of the time
    if config.option.numprocesses:  # the workers inherit these, and have a core each
        for name in THREADS:
            os.environ.setdefault(name, "1")
    if config.option.slice is not None and config.option.slice_seed is None:
        config.option.slice_seed = commit()


def commit():
    try:
        return subprocess.check_output(["git", "rev-parse", "--short=12", "HEAD"], cwd=TESTS).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return "0"


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Later collections then pass over the libraries, and over what earlier files have cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def python_backend():
    """For a test in which PyMC's own functions are not at issue, and would be slow to compile."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def is_whole(config):
    """Tests that were asked for by path or by name all run."""
    return config.option.all or config.option.keyword or config.args_source == config.ArgsSource.ARGS


def pytest_report_header(config):
    if ON_PYMC_5 and not is_whole(config):
        yield "PyMC 5: a subset of the quick tests, which makes every public call; --all runs them all"
    if config.option.slice is not None:
        yield f"slice: repeat it with --slice {config.option.slice:g} --slice-seed {config.option.slice_seed}"


def place(item, paths):
    """That of the first path that holds it, or past the last."""
    return next((i for i, path in enumerate(paths) if item.path.is_relative_to(TESTS / path)), len(paths))


def is_default(item):
    if item.get_closest_marker("slow") or item.get_closest_marker("docs"):
        return True  # -m decides
    return place(item, PYMC_5_SUBSET) < len(PYMC_5_SUBSET) if ON_PYMC_5 else item.path.name != PYMC_5_ONLY


def pytest_collection_modifyitems(config, items):
    if not is_whole(config):
        config.hook.pytest_deselected(items=[item for item in items if not is_default(item)])
        items[:] = filter(is_default, items)
    if config.option.slice is not None:
        seed = config.option.slice_seed
        items.sort(key=lambda item: hashlib.sha1(f"{seed} {item.nodeid}".encode()).digest())
        items.sort(key=lambda item: not item.get_closest_marker("in_every_slice"))
    else:
        items.sort(key=lambda item: place(item, LONGEST))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if (seconds := item.config.option.slice) is not None:
        deadline = item.config.stash.setdefault(DEADLINE, time.monotonic() + seconds)
        if time.monotonic() >= deadline and not item.get_closest_marker("in_every_slice"):
            pytest.skip("outside this slice")
