"""Tasks on threads, and the dense algebra that they may run side by side."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest

from pymc_z.runtime import blocks, limits, triangular
from pymc_z.runtime.blocks import in_parallel, lane_slices, threads
from pymc_z.runtime.simd.lanes import WIDTH


@pytest.mark.parametrize("cores", [2, 3])
def test_tasks_run_side_by_side_on_as_many_threads_as_cores(cores):
    meeting = threading.Barrier(cores)

    def work(k):
        meeting.wait(timeout=30)
        inner = set(in_parallel(lambda _: threading.get_ident(), range(4)))
        assert inner == {threading.get_ident()}
        return k, threading.get_ident()

    with threads(cores):
        order, workers = zip(*in_parallel(work, range(4 * cores)), strict=True)
    assert order == tuple(range(4 * cores))
    assert len(set(workers)) == cores


def test_the_error_is_that_of_the_first_task_to_fail_in_order():
    later_has_failed = threading.Event()

    def work(k):
        if k == 1:
            later_has_failed.wait(timeout=30)
        elif k == 2:
            later_has_failed.set()
        else:
            return k
        raise ValueError(k)

    with threads(2):
        results = in_parallel(work, range(3))
        assert next(results) == 0
        with pytest.raises(ValueError, match="1"):
            next(results)


def test_ctrl_c_as_a_result_is_stored_is_still_ctrl_c(monkeypatch):
    store, is_stored = Future.set_result, threading.Event()

    def interrupted(future, result):
        store(future, result)
        if threading.current_thread() is threading.main_thread():
            is_stored.set()
            raise KeyboardInterrupt

    def work(_):
        return threading.current_thread() is threading.main_thread() or is_stored.wait(timeout=30)

    monkeypatch.setattr(Future, "set_result", interrupted)
    with threads(2), pytest.raises(KeyboardInterrupt):
        list(in_parallel(work, range(2)))


class Held:
    """Tasks that each count one evaluation. From the third on, a worker's waits to be released."""

    def __init__(self):
        self.begun, self.released, self.is_waiting = [], threading.Event(), threading.Event()

    def __call__(self, k):
        self.begun.append(k)
        limits.count(1, 1.0)
        if k >= 2 and threading.current_thread() is threading.main_thread():
            self.is_waiting.wait(timeout=30)
        elif k >= 2:
            self.is_waiting.set()
            self.released.wait(timeout=30)


def test_tasks_that_were_abandoned_are_not_begun_once_the_threads_close(monkeypatch):
    work, shutdown = Held(), blocks.ThreadPoolExecutor.shutdown

    def releasing(pool, **options):
        work.released.set()
        shutdown(pool, **options)

    monkeypatch.setattr(blocks.ThreadPoolExecutor, "shutdown", releasing)
    with threads(2):
        next(kept := in_parallel(work, range(50)))
    assert kept
    assert len(work.begun) <= 4


def test_tasks_are_not_begun_after_a_limit_whose_error_is_kept():
    work = Held()
    with threads(2), limits.limited(max_evaluations=1):
        with limits.Stop() as stop:
            list(in_parallel(work, range(50)))
        work.released.set()
        blocks.pool_for(50).shutdown()
    assert stop
    assert len(work.begun) <= 4


@pytest.mark.parametrize("count", [1, 8, 9, 250, 1000])
@pytest.mark.parametrize("operations", [1, 1e9])
def test_lane_slices_cover_the_count_and_share_dear_work(count, operations):
    cuts = lane_slices(count, 256, operations)
    assert [k for cut in cuts for k in range(count)[cut]] == list(range(count))
    assert all(cut.start % WIDTH == 0 and cut.stop - cut.start <= 256 for cut in cuts)
    assert (len(cuts) > 1) == (count > (WIDTH if operations > 1 else 256))


@pytest.mark.parametrize("columns", [0, 1, 5])
def test_triangular_solves_undo_products(columns):
    rng = np.random.default_rng(0)
    root, x = rng.normal(size=(7, 7)), rng.normal(size=(7, columns))
    upper = np.triu(matrix := root @ root.T + np.eye(7))
    assert triangular.factorise(upper)
    np.testing.assert_allclose(upper.T @ upper, matrix)
    np.testing.assert_allclose(triangular.solved(upper, upper @ x, False), x)
    np.testing.assert_allclose(triangular.solved(upper, np.asfortranarray(upper.T @ x), True), x)
    assert not triangular.factorise(-np.eye(7))
