"""A dear density's calls are counted, spared, shared out and resumed at every stage, to the same bits."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import current_thread

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dear import slow
from pytensor.graph.op import Op
from scipy import stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.evidence import block_runner
from pymc_z.graph.compiler import compiling
from pymc_z.runtime import checkpoints, evaluator, limits
from pymc_z.runtime.batched import NO_ALARMS, Callback, Dear
from pymc_z.runtime.executors import Workers

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
STORED = Path(__file__).parents[1] / "stored"
UNCOUNTED = 80  # calls that read the model, check its compiled code, or check a checkpoint
LOG_Z = stats.norm.logpdf(1, 0, np.sqrt(1.25))


class Log:
    """Of the Op's calls in this process."""

    def __init__(self):
        self.points, self.threads, self.at, self.event, self.far_shift = [], Counter(), -1, None, 0.0

    @property
    def on_workers(self):
        return sum(count for name, count in self.threads.items() if name.startswith("worker"))


LOG = Log()


class Likelihood(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        LOG.points.append(m := float(inputs[0]))
        LOG.threads[current_thread().name] += 1
        if len(LOG.points) == LOG.at:
            LOG.event()
        height = -2 * (m - 1) * (m - 1) + 0.5 * np.log(2 / np.pi) + LOG.far_shift * (m > 0.5)
        outputs[0][0] = np.asarray(height)


with pm.Model() as MODEL:
    pm.Potential("likelihood", Likelihood()(pm.Normal("m")))


def assert_same(a, b):
    assert (a.log_z, a.se, a.problems, a.evaluations) == (b.log_z, b.se, b.problems, b.evaluations)
    assert a.idata.posterior.equals(b.idata.posterior)


@pytest.fixture(scope="module")
def whole():
    return pz.ais(MODEL, **QUIET)


@pytest.fixture(autouse=True)
def log(whole):
    LOG.__init__()
    return LOG


@pytest.fixture
def workers(monkeypatch):
    """Every batch goes to them, as if the density were slow."""
    monkeypatch.setattr(evaluator, "_SECONDS_IN_A_TASK", 0.0)
    monkeypatch.setattr(evaluator, "_BYTES_SENT_A_SECOND", np.inf)
    with ThreadPoolExecutor(2, "worker") as executor:
        yield executor


@pytest.fixture
def ctrl_c(log):
    def arm(calls):
        log.at, log.event = calls, lambda: os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("method", ["ais", slow("importance"), slow("smc"), slow("estimate_z")])
def test_the_count_is_that_of_the_ops_calls_and_few_are_repeats(method, log):
    evidence = getattr(pz, method)(MODEL, **QUIET)
    assert abs(evidence.log_z - LOG_Z) < 4.5 * evidence.se + 1e-8
    assert 0 <= len(log.points) - evidence.evaluations <= UNCOUNTED
    assert len(set(log.points)) > 0.98 * len(log.points)


@pytest.mark.slow
def test_the_count_on_the_lanes_is_that_of_a_black_box_that_forgets(log, monkeypatch):
    """There it is what the limits were charged."""
    monkeypatch.setattr(evaluator.Evaluator, "takes", lambda *_: False)
    evidence = pz.ais(MODEL, **QUIET)
    assert 0 <= len(log.points) - evidence.evaluations <= UNCOUNTED


@pytest.mark.parametrize(("is_slow", "cores"), [slow(False, 1), (True, 2)])
def test_every_stage_runs_on_the_executor(is_slow, cores, workers, whole, log, monkeypatch):
    monkeypatch.setattr(evaluator, "_SLOW_SECONDS", 0.0 if is_slow else np.inf)
    assert_same(pz.ais(MODEL, executor=workers, **QUIET | {"cores": cores}), whole)
    assert len(log.points) - log.on_workers <= UNCOUNTED


def test_an_executor_that_breaks_in_the_search(workers, whole, log):
    def break_down(*_):
        raise BrokenExecutor

    log.at, log.event = 3000, lambda: setattr(workers, "submit", break_down)
    assert_same(evidence := pz.ais(MODEL, executor=workers, **QUIET | {"cores": 2}), whole)
    assert sum("The executor broke" in note for note in evidence.notes) == 1


@pytest.mark.parametrize(("share", "is_shared"), [(0.3, True), slow(0.3, False), slow(0.95, False)])
def test_ctrl_c_at_any_stage_is_resumed(share, is_shared, ctrl_c, workers, whole, log, tmp_path):
    options = QUIET | {"checkpoint": tmp_path / "run"}
    ctrl_c(int(share * whole.evaluations))
    with flagged("interrupted"):
        pz.ais(MODEL, executor=workers if is_shared else None, **options)
    assert_same(resumed := pz.ais(MODEL, **options), whole)
    assert "evaluations were read" in " ".join(resumed.notes)
    lost = 2 * 1024  # the batch in hand, and the particles that name the final run
    assert len(log.points) <= whole.evaluations + lost + 2 * UNCOUNTED


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    LOG.__init__()
    pz.ais(MODEL, checkpoint=(path := tmp_path_factory.mktemp("dear") / "run"), **QUIET)
    return path


def test_a_finished_call_is_read_whole_but_for_damage(finished, whole, log, tmp_path):
    with closing(
        sqlite3.connect(path := shutil.copy(finished, tmp_path), isolation_level=None)
    ) as connection:
        (size,) = connection.execute("SELECT sum(length(rows)) FROM evaluations").fetchone()
        (data,) = connection.execute("SELECT rows FROM evaluations WHERE rowid = 1").fetchone()
        damaged = data[:100] + bytes([data[100] ^ 1]) + data[101:]
        connection.execute("UPDATE evaluations SET rows = ? WHERE rowid = 1", (damaged,))
    assert size < 3 * 8 * whole.evaluations  # a batch's known points are kept with its new ones
    for lost in len(data) // 8, 0:
        log.points.clear()
        assert_same(evidence := pz.ais(MODEL, checkpoint=path, **QUIET), whole)
        assert any("damaged" in note for note in evidence.notes) == bool(lost)
        assert len(log.points) <= lost + UNCOUNTED


def test_a_change_in_the_ops_code_far_from_the_initial_point_is_refused(finished, log):
    log.far_shift = 1.0
    with pytest.raises(pz.PymcZError, match="checkpoint is of another density"):
        pz.ais(MODEL, checkpoint=finished, **QUIET)


def stand_in(height):
    def function(x):
        LOG.points.extend(x[:, 0])
        return height * x[:, 0], 0 * x

    return Callback(1, 1, function).marked(Dear(lambda: "alike", is_black_box=True))


def through(path, *functions):
    x = np.arange(1.0, 9.0)[:, None]
    with checkpoints.opened(path, {}, "", [1], False) as kept:  # noqa: SIM117
        with limits.evaluated_by(evaluator.Evaluator(checkpoint=kept)):
            return [function(x)[0].tolist() for function in functions]


def test_a_black_box_is_never_given_nan(log):
    with limits.evaluated_by(own := evaluator.Evaluator()):
        values = stand_in(2)(np.array([[1.0], [np.nan], [3.0]]))[0]
        assert np.isnan(stand_in(2)(np.array([[np.nan]]))[0]).all()
    np.testing.assert_array_equal(values, [2, np.nan, 6])
    assert (log.points, own.calls) == ([1, 3], 2)


def test_functions_that_share_a_digest_are_kept_apart_in_a_file_of_format_2(log, tmp_path):
    found = through(shutil.copy(STORED / "checkpoint_v2.db", tmp_path), stand_in(1), stand_in(2))
    assert found == [list(range(1, 9)), list(range(2, 17, 2))]
    assert len(log.points) == 2  # one check of each


def test_a_file_of_format_1_gains_evaluations(log, tmp_path):
    path = shutil.copy(STORED / "checkpoint_v1.db", tmp_path)
    assert through(path, stand_in(1)) == through(path, stand_in(1))
    assert len(log.points) == 8 + 1


def test_a_dear_density_on_the_lanes(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "_DEAR_ON_THE_LANES", -np.inf)
    monkeypatch.setattr(evaluator, "_SECONDS_SAVED_BY_A_BYTE", 0.0)
    with pm.Model():
        pm.StudentT("y", nu=3, mu=pm.Normal("m", shape=3), observed=[0.3, -1.2, 2.0])
        plain = pz.ais(**QUIET)
        assert_same(pz.ais(executor=workers, checkpoint=tmp_path / "run", **QUIET), plain)
        assert_same(resumed := pz.ais(checkpoint=tmp_path / "run", **QUIET), plain)
    assert "evaluations were read" in " ".join(resumed.notes)


@pytest.mark.slow
def test_a_reduced_model(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "_DEAR_ON_THE_LANES", -np.inf)
    monkeypatch.setattr(evaluator, "_SECONDS_SAVED_BY_A_BYTE", 0.0)
    options = QUIET | {"target_se": 0.02}
    with pm.Model():
        level = pm.Normal("level", pm.Normal("mean"), pm.HalfNormal("spread"), shape=20)
        pm.Poisson("y", pt.exp(level), observed=np.random.default_rng(0).poisson(3, (3, 20)))
        plain = pz.estimate_z(**options)
        assert_same(pz.estimate_z(executor=workers, checkpoint=tmp_path / "run", **options), plain)
        assert_same(resumed := pz.estimate_z(checkpoint=tmp_path / "run", **options), plain)
    assert all(text in " ".join(resumed.notes) for text in ("Integrated out", "evaluations were read"))


@pytest.mark.slow
def test_islands_on_a_black_box(workers, log, tmp_path):
    plain, options = pz.smc(MODEL, **QUIET), QUIET | {"checkpoint": tmp_path / "run"}
    for executor in workers, None:
        log.__init__()
        assert_same(pz.smc(MODEL, executor=executor, **options), plain)
        assert len(log.points) - log.on_workers <= UNCOUNTED


class Islands:
    batch, evaluations, cost, alarms = 1, 1000, 1.0, NO_ALARMS

    def __init__(self):
        self.counts = []

    def forward(self, count, rng):
        self.counts.append(count)
        return np.zeros((count, 1)), rng.normal(size=count)


@pytest.mark.parametrize("count", [128, 500])
def test_each_island_is_a_block(count):
    runner = block_runner.BlockRunner(evaluator.Evaluator(Workers()))
    runner.begin(islands := Islands(), 1, np.random.default_rng(0)).extend_to(count)
    assert islands.counts == [1] * count


@pytest.mark.slow
def test_a_process_killed_in_its_search_is_resumed_on_other_processes(workers, whole, log, tmp_path):
    path, calls = tmp_path / "run", whole.evaluations // 3
    script = (
        "from test_dear_densities import *; checkpoints._SECONDS_IN_A_COMMIT = 0; "
        f"LOG.at, LOG.event = {calls}, lambda: os.kill(os.getpid(), signal.SIGKILL); "
        f"pz.ais(MODEL, checkpoint={str(path)!r}, **QUIET)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -signal.SIGKILL
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert_same(resumed := pz.ais(MODEL, executor=executor, checkpoint=path, **QUIET), whole)
    (read,) = (note.split()[0] for note in resumed.notes if "evaluations were read" in note)
    assert int(read.replace(",", "")) >= calls - 1024 - UNCOUNTED
    assert len(log.points) <= 2 * UNCOUNTED
