"""Tasks on threads, and the dense algebra that they may run side by side."""

import threading

import numpy as np
import pytest

from pymc_z.runtime import triangular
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
