"""What a function says that it costs follows the work that its graph asks for."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import FromFunctionOp

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.loop_costs import estimated_operations

X = pt.tensor("x", shape=(2,))


def on_lanes(value):
    return GraphFunction(X, value, X).bind(np.ones(2), 2).cost


def in_a_loop(value, route="Numba loop"):
    return estimated_operations([value], {X: np.ones(2)}, route)


def rows(n, function=pt.exp):
    return function(X[0] * pytensor.shared(np.linspace(1, 2, n))).sum()


def steps(n):
    return pytensor.scan(pt.tanh, None, X, n_steps=n, return_updates=False).sum()


def factor(n):
    return pt.linalg.cholesky(X[0] * pytensor.shared(np.eye(n))).sum()


@pytest.mark.parametrize("cost", [on_lanes, in_a_loop])
@pytest.mark.parametrize(
    ("graph", "n", "least", "most"), [(rows, 1000, 8, 11), (steps, 50, 8, 11), (factor, 50, 200, 1000)]
)
def test_ten_times_the_size(cost, graph, n, least, most):
    assert least < cost(graph(10 * n)) / cost(graph(n)) < most


def test_a_function_that_is_called_lane_by_lane_costs_more():
    assert on_lanes(rows(1000, pt.i0)) > 10 * on_lanes(rows(1000)) > 30 * on_lanes(rows(1000, pt.square))


def test_the_routes_are_in_order():
    assert on_lanes(steps(50)) < in_a_loop(steps(50)) < in_a_loop(steps(50), "Python loop")


def test_an_op_that_fails_still_has_a_cost():
    def broken(x):
        raise ZeroDivisionError

    assert in_a_loop(pt.exp(FromFunctionOp(broken, [X.type], [pt.dvector], None)(X)).sum()) > in_a_loop(
        X.sum()
    )
