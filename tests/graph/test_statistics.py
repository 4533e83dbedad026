"""Sums over many rows from sufficient statistics, against PyTensor's sums over the rows themselves."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.flat_graphs import never_raising
from pymc_z.graph.space import Space

ROWS = 4000
_rng = np.random.default_rng(0)
X, Y, WEIGHTS = _rng.normal(size=(ROWS, 3)), _rng.normal(size=ROWS), _rng.uniform(0.5, 2, ROWS)
GROUP, POINTS = _rng.integers(-1, 3, ROWS), _rng.normal(size=(3, 5))


def normal(mean, sigma, y=Y):
    return never_raising(pm.logp(pm.Normal.dist(mean, sigma), y).sum())


SHORT = {
    "design matrix": lambda b: normal(b[3] + X @ b[:3], pt.exp(b[4])),
    "sum of terms": lambda b: normal(
        b[0] - b[1] * X[:, 0] + sum(X.T[k] * b[k + 1] / 2 for k in (1, 2)), pt.exp(b[4])
    ),
    "known errors": lambda b: normal(b[:3] @ X.T, WEIGHTS),
    "groups": lambda b: normal(b[:3][GROUP] + b[3] * X[:, 0], pt.exp(b[4])),
    "columns of data": lambda b: normal(b[0], pt.exp(b[4]), X),
    "inner product": lambda b: -(Y - X @ b[:3]) @ (WEIGHTS * (Y - X @ b[2:])),
    "equal columns": lambda b: normal(X[:, [0, 0, 1]] @ b[:3], 1.0),
    "scale out of range": lambda b: normal(X @ b[:3], b[4]),
}
LONG = {
    "a scale for each row": lambda b: normal(X @ b[:3], pt.exp(b[4] * X[:, 0])),
    "a scale for each group": lambda b: normal(b[0], pt.exp(b[2:])[GROUP]),
    "shifted rows": lambda b: ((Y - X @ b[:3]) * (Y - X @ b[:3])[::-1]).sum(),
    "a cube": lambda b: ((Y - X @ b[:3]) ** 3).sum(),
    "a switch for each row": lambda b: pt.switch(X @ b[:3] > 0, Y * b[3], 0).sum(),
}


@pytest.mark.parametrize("name", SHORT | LONG)
def test_values_and_gradients(name):
    b = pt.tensor("b", shape=(5,))
    value = (SHORT | LONG)[name](b)
    outputs = [value, pt.grad(value, b)]
    function = GraphFunction(b, *outputs).bind(np.abs(POINTS[0]), 5)
    assert function.route == "lanes"
    assert (function.cost < ROWS / 8) == (name in SHORT)
    for point, *actual in zip(POINTS, *function(POINTS), strict=True):
        expected = interpret(outputs, {b: point})
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-11)
        if np.isfinite(expected[0]):
            np.testing.assert_allclose(actual[1], expected[1], rtol=1e-10, atol=1e-9)


def test_residuals_far_smaller_than_the_data_keep_their_digits():
    b, design = pt.tensor("b", shape=(2,)), np.c_[np.ones(ROWS), 1e4 + X[:, 0]]
    truth = np.array([1e6, 30.0])
    y = design @ truth + 1e-2 * Y  # X'X would give no digit of the sum
    function = GraphFunction(b, pt.sqr(y - design @ b).sum(), b).bind(truth, 2)
    assert function.cost < ROWS / 8
    assert function(truth[None])[0][0] == pytest.approx(1e-4 * Y @ Y, rel=1e-7)


def test_new_data_need_no_new_code_and_may_be_infinite():
    with pm.Model() as model:
        pm.Normal("y", pm.Data("x", X) @ pm.Flat("b", shape=3), observed=pm.Data("seen", Y))
    first = Space(model, integrable=True).heights()
    pm.set_data({"x": X[::-1], "seen": 2 * Y}, model)
    second, b = Space(model, integrable=True).heights(), POINTS[:1, :3]
    assert second.code is first.code
    expected = -((2 * Y - X[::-1] @ b[0]) ** 2 + np.log(2 * np.pi)).sum() / 2
    assert second.log_density(b)[0] == pytest.approx(expected, rel=1e-12)
    pm.set_data({"seen": np.r_[np.inf, Y[1:]]}, model)
    assert Space(model, integrable=True).heights()(b)[0][0] == -np.inf
