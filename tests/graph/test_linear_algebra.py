"""Linear algebra on the lanes, against NumPy and SciPy."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, stats

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.space import Space
from pymc_z.runtime.batched import Compiled
from pymc_z.runtime.simd import linalg as on_lanes
from pymc_z.runtime.simd.program import Program


@pytest.fixture(params=["tiles", "LAPACK"])
def kernels(request, monkeypatch):
    """Either kind of routine, whatever the size."""
    monkeypatch.setattr(on_lanes, "_SMALLEST_TILED_PRODUCT", 0)
    for name in ("PRODUCT", "SOLVE", "CHOLESKY", "ELIMINATION") if request.param == "LAPACK" else ():
        monkeypatch.setattr(on_lanes, f"_LARGE_{name}", 0)


def assert_same(symbolic, numeric, shape):
    """Each gives a list of arrays from one of this shape."""
    points = np.random.default_rng(0).normal(size=(11, np.prod(shape)))
    expected = np.array([np.concatenate([np.ravel(y) for y in numeric(x.reshape(shape))]) for x in points])
    x = pt.tensor("x", shape=points.shape[1:])
    vector = pt.concatenate([y.ravel() for y in symbolic(x.reshape(shape))])
    function = GraphFunction(x, pt.zeros(()), vector).bind(points[0], expected.shape[1])
    assert function.route == "lanes"
    np.testing.assert_allclose(function(points)[1], expected, rtol=1e-9, atol=1e-11)


def fixed(n):
    return np.random.default_rng(1).normal(size=(n, n))


def test_products(kernels):
    def products(m):
        c = fixed(13)
        return [m @ m[:, :5], m.T @ m[:7].T, m[::-1] @ m[0], m[1] @ m, c @ m[0], m[2] @ c, m[:3] @ c, c.T @ m]

    assert_same(products, products, (13, 13))


@pytest.mark.parametrize("n", [1, 2, 13])
def test_factors_and_triangular_solves_read_one_triangle(kernels, n):
    def results(library, m):
        a, c = m + 8 * np.eye(n), fixed(n) + 8 * np.eye(n)
        solve = library.solve_triangular
        return [
            library.cholesky(a, lower=True),
            library.cholesky(a, lower=False),
            solve(a, m[:, :5], lower=True),
            solve(a.T, m[:3].T, lower=True, unit_diagonal=True),
            solve(a, c[0], lower=False),
            solve(c, m, lower=False),
            library.cho_solve((a, False), m[-1]),
        ]

    assert_same(lambda m: results(pt.linalg, m), lambda m: results(linalg, m), (n, n))


@pytest.mark.parametrize("n", [2, 7])
def test_solves_inverses_and_determinants_pivot_for_each_particle(kernels, n):
    def results(library, dense, m):
        a = m * (1 - np.eye(n))  # which cannot be solved without a swap
        solves = [library.solve(m @ m.T + np.eye(n), m[0], assume_a=kind) for kind in ("pos", "sym")]
        solves += [library.solve(a, m), library.solve(a, m[1]), library.solve(fixed(n), m[:, :2])]
        return [*solves, dense.inv(m[::-1]), dense.det(a), *dense.slogdet(m)]

    assert_same(lambda m: results(pt.linalg, pt.linalg, m), lambda m: results(linalg, np.linalg, m), (n, n))


def test_large_batches():
    def results(library, m):
        a = m @ m.mT + np.eye(7)
        solves = [library.solve(a[:, :1], m), library.solve(a[0, 0], m)]
        return [library.cholesky(a), *solves, library.det(m), fixed(7) @ m]

    assert_same(lambda m: results(pt.linalg, m), lambda m: results(np.linalg, m), (20, 2, 7, 7))


def test_a_batch_of_any_operation():
    def one(v):
        return pt.diag(v.cumsum()) @ v[::-1]

    batched = pt.vectorize(one, signature="(n)->(n)")
    assert_same(lambda m: [batched(m)], lambda m: [m.cumsum(1) * m[:, ::-1]], (40, 3))


def test_a_matrix_that_has_no_factor_spoils_its_own_particle_alone(kernels):
    program = Program(9)
    factor = on_lanes.cholesky(program, program.input.view(np.reshape, (3, 3)))
    points = np.array([np.diag([4.0, pivot, 9.0]).ravel() for pivot in (1, -1, 0, np.nan, 1)])
    values = Compiled.of(program, factor[2, 2], np.zeros(1))(points)[0]
    np.testing.assert_array_equal(values, [3, np.nan, np.nan, np.nan, 3])


def test_a_gaussian_process_and_its_gradient_in_memory_that_is_not_cubic():
    n, points = 330, np.array([[0.2, -0.5], [-0.3, 0.1]])
    t = np.linspace(0, 10, n)
    squares, y = (t[:, None] - t) ** 2, np.sin(t)
    with pm.Model() as model:
        kernel = pt.exp(-squares * pt.exp(pm.Flat("a"))) + pt.exp(pm.Flat("b")) * np.eye(n)
        pm.MvNormal("y", np.zeros(n), kernel, observed=y)
    density = Space(model, integrable=True).target().density
    assert density.route == "lanes"
    assert density.data.size < 20 * n**2
    for (a, b), value, gradient in zip(np.exp(points), *density(points), strict=True):
        covariance = np.exp(-squares * a) + b * np.eye(n)
        inverse = np.linalg.inv(covariance)
        slope = (np.outer(inverse @ y, inverse @ y) - inverse) / 2
        assert value == pytest.approx(stats.multivariate_normal.logpdf(y, cov=covariance), rel=1e-10)
        expected = [-(slope * squares * a * np.exp(-squares * a)).sum(), b * np.trace(slope)]
        np.testing.assert_allclose(gradient, expected, rtol=1e-8)


def test_a_constant_matrix_is_factorised_once():
    n = 200
    covariance = np.exp(-np.abs(np.arange(n)[:, None] - np.arange(n)) / 5)
    x, point = pt.tensor("x", shape=(n,)), np.random.default_rng(0).normal(size=n)
    solved = pt.linalg.solve(pytensor.shared(covariance), x)
    function = GraphFunction(x, x @ solved, solved).bind(point, n)
    assert function.operations < n**2
    np.testing.assert_allclose(function(point[None])[1][0], np.linalg.solve(covariance, point))
