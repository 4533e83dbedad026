"""Scans on the lanes and in Python, against PyTensor's own loop."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan import until
from scipy import stats

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import drawn, interpret, lower
from pymc_z.graph.space import Space
from pymc_z.runtime.batched import Compiled
from pymc_z.runtime.simd.program import Program, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:The `mode` argument")
# In this mode PyTensor's own loop compiles nothing.
scan = partial(pytensor.scan, return_updates=False, mode="FAST_COMPILE")
Y = np.random.default_rng(0).normal(size=9)
POINTS = np.random.default_rng(1).normal(0, 0.5, (3, 6))


def runge_kutta(x, steps=4):
    def slope(s, rates):
        return rates * s * (1 - s[::-1])

    def step(s, rates):
        return s + 0.1 * slope(s + 0.05 * slope(s, rates), rates)

    return scan(step, outputs_info=x[:2], non_sequences=x[2:4], n_steps=steps)


def far_taps(x):
    def step(before, now, oldest, last, a):
        return a[0] * oldest + pt.tanh(a[1] * last) + now - before, last * now

    sequences = {"input": Y * x[5], "taps": [-1, 0]}
    level, side = scan(step, sequences, [{"initial": x[:3], "taps": [-3, -1]}, None], x[3:5])
    return level + side


def only_the_end(x):
    def step(y, old, last):
        return pt.sin(old) + last * y, old * y

    level, side = scan(step, pt.as_tensor(Y), [{"initial": x[:2], "taps": [-2, -1]}, None])
    return level[-3:] * side[-1]


def forward_algorithm(x):
    def step(symbol, belief, table):
        return pt.logsumexp(belief[:, None] + table[:, :2], axis=0) + table[:, symbol]

    return scan(step, pt.as_tensor([2, 0, 1, 1, 2]), x[:2], x.reshape((2, 3)))[-1]


def by_the_clock(x):
    def step(t, level, x, y):
        return level * x[t - 1] + y[t]

    return scan(step, pt.arange(1, 6), x[0], [x, pt.as_tensor(Y)], go_backwards=True)


def nested(x):
    def inner(y, level, rate):
        return scan(lambda z, r: pt.cos(z * r) + y, None, level, rate, n_steps=3)[-1]

    return scan(inner, x[2:], x[0], x[1])


def kalman_filter(x):
    def step(y, mean, covariance, move):
        total = covariance + np.eye(2)
        gain = pt.linalg.solve(total, covariance).T
        return move @ (mean + gain @ (y - mean)), total - gain @ covariance, pt.linalg.det(total)

    starts = [x[:2], pt.outer(x[:2], x[:2]), None]
    means, _, sizes = scan(step, pt.as_tensor(Y[:6].reshape(3, 2)), starts, x[2:].reshape((2, 2)))
    return means[:, 0] * sizes


def in_pytensor(x, outputs):
    function = pytensor.function([x], outputs, mode=pytensor.compile.Mode("py", None))
    return np.array([np.r_[*function(point)] for point in POINTS])


@pytest.mark.parametrize(
    "recurrence",
    [runge_kutta, far_taps, only_the_end, forward_algorithm, by_the_clock, nested, kalman_filter],
)
def test_values_and_gradients(recurrence):
    x = pt.tensor("x", shape=(6,))
    path = recurrence(x).ravel()
    value = pt.sin(path).sum()
    vector = pt.concatenate([pt.grad(value, x), path])
    expected = in_pytensor(x, [value, vector])
    function = GraphFunction(x, value, vector).bind(POINTS[0], expected.shape[1] - 1)
    assert function.route == "lanes"
    np.testing.assert_allclose(np.c_[*function(POINTS)], expected, rtol=1e-10, atol=1e-13)
    np.testing.assert_allclose(np.r_[*interpret([value, vector], {x: POINTS[1]})], expected[1], rtol=1e-12)


def test_the_code_and_the_memory_do_not_grow_with_the_steps():
    x = pt.tensor("x", shape=(6,))
    short, long = (
        GraphFunction(x, runge_kutta(x, steps)[-1].sum(), x).bind(POINTS[0] / 9, 6) for steps in (20, 2000)
    )
    assert long.code._source.count("\n") == short.code._source.count("\n")
    assert long.work_size == short.work_size
    assert 50 < long.cost / short.cost < 100


def test_an_element_picked_by_the_clock_costs_no_search():
    x, y = pt.tensor("x", shape=(1,)), pt.as_tensor(np.linspace(0, 1, 500))
    path = scan(lambda t, level, y: level / 2 + y[t], pt.arange(500), x[0], y)
    assert GraphFunction(x, path.sum(), x).bind(np.ones(1), 1).cost < 20 * 500


def test_what_no_step_changes_is_computed_once():
    x, matrix = pt.tensor("x", shape=(6,)), np.ones((200, 6))
    path = scan(lambda level, x: level / 2 + pt.exp(matrix @ x).sum(), None, x[0], x, n_steps=500)
    assert GraphFunction(x, path.sum(), x).bind(POINTS[0], 6).cost < 20 * 500


def test_a_loop_that_ends_on_a_condition_is_left_to_python():
    x = pt.tensor("x", shape=(1,))
    paths = scan(lambda z: ([2 * z, -z], until(z > 5)), None, [x[0], None], n_steps=20)
    np.testing.assert_array_equal(interpret(paths, {x: np.ones(1)}), [[2, 4, 8, 16], [-1, -2, -4, -8]])
    with pytest.raises(UnsupportedError, match="length varies"):
        lower(program := Program(1), paths, {x: program.input})


def test_garch_draws_and_density():
    with pm.Model() as model:
        y = pm.GARCH11("y", pm.Flat("omega", initval=1), 0.2, 0.5, initial_vol=1.0, observed=Y)
    (draw,) = drawn([y], {model["omega"]: np.array(1.0)}, np.random.default_rng(0))
    assert np.unique(draw).size == Y.size
    variances = [1.0]
    for value in Y[:-1]:
        variances.append(0.7 + 0.2 * value**2 + 0.5 * variances[-1])
    density = Space(model, integrable=True).heights()
    assert isinstance(density, Compiled)
    values = density.log_density(np.array([[0.7], [-9.0]]))
    np.testing.assert_allclose(values, [stats.norm.logpdf(Y, 0, np.sqrt(variances)).sum(), -np.inf])
