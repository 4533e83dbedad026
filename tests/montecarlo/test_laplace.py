"""Sparse factors, Newton's method and the corrections, on densities written in NumPy."""

import numpy as np
import pytest
from scipy import integrate, sparse, stats

from pymc_z.montecarlo.laplace import corrections, sparsity
from pymc_z.montecarlo.laplace.cholesky import Factor
from pymc_z.montecarlo.laplace.collapsed import OverField, groups_add_up, has_one_mode
from pymc_z.montecarlo.laplace.conditional import Conditional, Laplace
from pymc_z.montecarlo.weights import log_mean, normalised, standard_error
from pymc_z.runtime.batched import Callback


def chain(dim):
    return sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(dim, dim)).toarray()


def arrow(dim):
    matrix = 3 * np.eye(dim)
    matrix[5], matrix[:, 5], matrix[5, 5] = 0.1, 0.1, dim
    return matrix


def lattice(dim):
    side = round(dim**0.5)
    return np.kron(chain(side), np.eye(side)) + np.kron(np.eye(side), chain(side))


def dense(dim):
    root = np.random.default_rng(0).normal(size=(dim, dim))
    return root @ root.T / dim + np.eye(dim)


def laplace_for(function, dim, groups=None, is_normal=False):
    """``function`` gives the log density and a vector, as `Conditional` wants them, from (n, dim)."""
    outputs = dim + (0 if groups is None else groups.max() + 1)
    labels = np.zeros(dim, int) if groups is None else groups
    conditional = Conditional(None, Callback(dim, outputs, function), labels, is_normal)
    rng = np.random.default_rng(0)
    links = sparsity.pattern([lambda x: function(x.T)[1][:, :dim].T], [rng.normal(size=dim)], rng)
    return Laplace(conditional, sparsity.layout_for(links), np.zeros(dim), np.ones(dim), 1e-10)


@pytest.mark.parametrize(
    ("matrix", "most_colours"),
    [
        (chain(20), 3),
        (chain(900), 3),
        (arrow(700), 2),
        (lattice(400), 13),
        (dense(12), 12),
        (dense(110), 110),
    ],
    ids=["short chain", "long chain", "arrow", "lattice", "small dense", "large dense"],
)
def test_a_normal_is_found_exactly_from_few_gradients(matrix, most_colours):
    dim, rng, precision = len(matrix), np.random.default_rng(1), sparse.csr_array(matrix)
    pull = rng.normal(size=dim)

    def quadratic(x):
        return x @ pull - np.sum(x @ precision * x, axis=1) / 2, pull - x @ precision

    laplace = laplace_for(quadratic, dim, is_normal=True)
    assert laplace.layout.probes.colours <= most_colours
    mode = np.linalg.solve(matrix, pull)
    for count in (1, 3, 9):
        normal = laplace.fit(np.zeros((0, count)))
        np.testing.assert_allclose(normal.mode, np.tile(mode[:, None], count), atol=1e-9)
        log_z = pull @ mode / 2 - np.linalg.slogdet(matrix / (2 * np.pi))[1] / 2
        np.testing.assert_allclose(normal.log_mass, log_z, rtol=1e-10)
    root = laplace.fit(np.zeros((0, 1))).factor.colour(np.eye(dim))
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(matrix), atol=1e-9)


def test_a_tree_or_a_border_fills_in_nothing():
    for matrix in chain(900), arrow(700):
        layout = sparsity.layout_for(sparse.csr_array(matrix != 0))
        assert layout.rows.size == np.count_nonzero(np.tril(matrix))


def test_a_dense_matrix_that_is_not_positive_has_no_factor():
    layout = sparsity.layout_for(sparse.csr_array(np.ones((100, 100), bool)))
    entries = np.column_stack([sign * dense(100)[np.triu_indices(100)] for sign in (1, -1)])
    assert np.isfinite(Factor.of(layout, entries).diagonal).all(axis=0).tolist() == [True, False]


COUNTS = np.random.default_rng(2).poisson(0.7, 60)


def sparse_counts(groups=None):
    """Independent Poisson counts with normal log rates, each of which is skewed."""

    def function(x):
        terms, slopes = COUNTS * x - np.exp(x) - x**2 / 8, COUNTS - np.exp(x) - x / 4
        parts = [] if groups is None else [terms @ (groups[:, None] == np.unique(groups))]
        return terms.sum(axis=1), np.hstack([slopes, *parts])

    def moment(count, power):
        return integrate.quad(lambda x: x**power * np.exp(count * x - np.exp(x) - x**2 / 8), -30, 8)[0]

    masses, firsts = (np.array([moment(count, power) for count in COUNTS]) for power in (0, 1))
    return laplace_for(function, COUNTS.size, groups), np.log(masses).sum(), np.mean(firsts / masses)


def assert_unbiased(laplace, correction, log_z, mean):
    normal, rng = laplace.fit(np.zeros((0, 1))), np.random.default_rng(3)
    fields, log_weights = OverField(laplace, correction, normal).weighed(np.zeros((2000, 0)), rng)
    assert standard_error(log_weights) < 0.03
    assert abs(normal.log_mass[0] - log_z) > 0.2  # the approximation alone would not pass
    assert log_mean(log_weights) == pytest.approx(log_z, abs=4 * standard_error(log_weights))
    weights, means = normalised(log_weights), fields.mean(axis=1)
    assert weights @ means == pytest.approx(mean, abs=4 * np.sqrt(weights**2 @ (means - mean) ** 2))


def test_annealing_corrects_the_approximation():
    laplace, *answers = sparse_counts()
    ladder = corrections.ever_finer(laplace, laplace.fit(np.zeros((0, 1))), np.random.default_rng(0))
    assert_unbiased(laplace, next(own for (*_, own) in ladder if own.steps >= 128), *answers)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_lattices_correct_each_group(size):
    laplace, *answers = sparse_counts(np.arange(COUNTS.size) % (COUNTS.size // size))
    assert groups_add_up(laplace, laplace.fit(np.zeros((0, 1))), np.random.default_rng(0))
    assert_unbiased(
        laplace, corrections.by_group(laplace, 2 * corrections.fewest_points(laplace), 0.9), *answers
    )


def test_groups_that_are_coupled_do_not_add_up():
    def coupled(x):
        total = x.sum(axis=1, keepdims=True)
        terms = -(x**2) / 2 - total**2 / 80
        return terms.sum(axis=1), np.hstack([-x - total / 4, terms])

    laplace = laplace_for(coupled, 10, np.arange(10))
    assert not groups_add_up(laplace, laplace.fit(np.zeros((0, 1))), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("outlier", "rows", "expected"), [(1.0, 1, True), (14.0, 1, False), (-25.0, 4, False)]
)
def test_a_second_mode_in_one_coordinate_is_found(outlier, rows, expected):
    y = np.append(np.zeros(19), outlier)

    def heavy_tailed(x):
        terms = rows * stats.t.logpdf(y - x, 3, scale=0.5) - x**2 / 18
        return terms.sum(axis=1), 4 * rows * (y - x) / (0.75 + (y - x) ** 2) - x / 9

    laplace, starts = laplace_for(heavy_tailed, 20), np.random.default_rng(0).normal(0, 3, (12, 20))
    assert has_one_mode(laplace, laplace.fit(np.zeros((0, 1))), starts, np.random.default_rng(1)) == expected
