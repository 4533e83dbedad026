"""Compiled code means what PyTensor means, or the result says that it does not."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.graph.compiler.agreement import Original
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.runtime.batched import Compiled
from pymc_z.runtime.simd.program import UnsupportedError

QUIET = {"random_seed": 0, "progressbar": False}
ROWS = np.arange(1.0, 100)
SMALL = np.full((2, 2), 100, np.int8)

# Each works on NumPy's integers and on PyTensor's.
ON_INTEGERS = {
    "floor division": lambda m, a, b: a // b,
    "remainder": lambda m, a, b: a % b,
    "no signed zero": lambda m, a, b: m.arctan2(a * b, -1.5) + m.arctan2(-a, -1.5),
    "narrowing": lambda m, a, b: a.astype("int8"),
    "narrow product": lambda m, a, b: a.astype("int8") * b.astype("int8"),
    "narrow matrix product": lambda m, a, b: m.dot(SMALL, m.stack([a, b]).astype("int8")),
    "product of truths": lambda m, a, b: m.dot(SMALL > 0, m.stack([a, b]) > 0),
    "unsigned difference": lambda m, a, b: a.astype("uint8") - b.astype("uint8"),
    "shared divisor": lambda m, a, b: m.floor(ROWS / (abs(b) + 0.0 + m.equal(b, 0))),
    "shared divisor compared": lambda m, a, b: ROWS / m.maximum(b, 0.5) >= 1,
    "digits": lambda m, a, b: m.floor(m.log10(abs(a) + 0.5 * m.equal(a, 0))),
    "bits": lambda m, a, b: m.ceil(m.log2(abs(a) + 0.5 * m.equal(a, 0))),
    "single precision": lambda m, a, b: (a * np.float64(0.1)).astype("float32") > np.float64(0.1) * a,
}


class Symbolic:
    equal = staticmethod(pt.eq)

    def __getattr__(self, name):
        return getattr(pt, name)


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integers_zeros_and_ties(name):
    values = [3, 0, 1, -1, 7, -7, 8, 49, 98, 127, 128, 200, 1000, 2**29, 10**15]
    pairs = np.stack(np.meshgrid(values, values[:-2]), axis=-1).reshape(-1, 2)
    with np.errstate(all="ignore"):
        expected = np.array([np.ravel(ON_INTEGERS[name](np, a, b)) for a, b in pairs], float)
    x = pt.tensor("x", shape=(2,), dtype="float64")
    vector = ON_INTEGERS[name](Symbolic(), *(x[k].astype("int64") for k in (0, 1))).ravel()
    function = GraphFunction(x, pt.zeros(()), vector).bind(pairs[0].astype(float), expected.shape[1])
    assert isinstance(function, Compiled)
    np.testing.assert_allclose(function(pairs)[1], expected, rtol=1e-14)


def test_the_numba_loop_rounds_as_pytensor_does():
    x = pt.tensor("x", shape=(2,), dtype="float64")
    k = x[1].astype("int64")
    graph = GraphFunction(x, pt.floor(ROWS / x[0]).sum(), pt.stack([7 // k, 7 % k]))
    values, vectors = graph.in_a_loop(2, 2, {}, "a test")(np.array([[49.0, 0.0], [3.0, -2.0]]))
    np.testing.assert_array_equal(values, [(ROWS // 49).sum(), (ROWS // 3).sum()])
    np.testing.assert_array_equal(vectors, [[0, 0], [-4, -1]])


def test_jax_divides_by_zero_as_pytensor_does():
    pytest.importorskip("jax")
    x = pt.tensor("x", shape=(1,), dtype="float64")
    k = x[0].astype("int64")
    function = GraphFunction(x, 7 // k, pt.stack([7 % k])).bind(np.ones(1), 1, backend="jax")
    values, vectors = function(np.array([[0.0], [-2.0]]))
    np.testing.assert_array_equal([values, vectors[:, 0]], [[0, -4], [0, -1]])


def test_integer_division_by_zero():
    with pm.Model() as model:
        pm.Normal("y", 7 // pm.Binomial("k", 3, 0.5), observed=0.0)
    expected = np.log(stats.binom.pmf(range(4), 3, 0.5) @ stats.norm.pdf([0, 7, 3, 2]))
    for evidence in pz.estimate_z(model, **QUIET), pz.exact(model, **QUIET):
        assert evidence.log_z == pytest.approx(expected, abs=4.5 * evidence.se + 1e-6)


def test_a_large_element_does_not_excuse_a_small_one():
    x = pt.dvector()
    original, point = Original([x.sum(), x * x], [x]), {x: np.array([1e6, 1.0])}
    original.require_agreement(point, [1e6 + 1, [1e12, 1.0]])
    with pytest.raises(UnsupportedError):
        original.require_agreement(point, [1e6 + 1, [1e12, 1.01]])


def test_rounding_that_pytensor_itself_amplifies_is_no_mismatch():
    x = pt.dvector()
    original = Original([pt.log(1 - pt.tanh(x) ** 2).sum(), x], [x])
    assert original.difference({x: np.array([18.5])}, [-np.inf], False) is None
    assert original.difference({x: np.array([1.5])}, [-np.inf], False)


@pytest.mark.parametrize("positive", [pt.exp, pt.sigmoid, pt.softplus])
def test_a_logarithm_that_pytensor_loses_to_underflow_is_no_mismatch(positive):
    x = pt.dvector()
    point = {x: np.array([-800.0])}
    assert Original([pt.log(positive(x)).sum(), x], [x]).difference(point, [-800.0], False) is None
    assert Original([pt.log(positive(x) * (x > 0)).sum(), x], [x]).difference(point, [-800.0], False)


def beyond_doubles(k):
    """Doubles lose its low bits, except at 0, where code is first checked."""
    return (k * 2**55 + 1) % 5


@cache
def hashed():
    with pm.Model() as model:
        pz.Energy("k", energy=lambda k: 0.3 * beyond_doubles(k).sum(), support=range(6), shape=2)
    return model


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("estimator", [pz.exact, pz.ais])
def test_a_sum_reports_a_mismatch_away_from_the_first_point(estimator, cores):
    with flagged("compiled_mismatch"):
        assert not estimator(hashed(), cores=cores, **QUIET).reliable


def test_chains_report_a_mismatch():
    with flagged("compiled_mismatch"):
        pz.sample_chains(1, tune=5, initvals={"k": 0}, model=hashed(), **QUIET)


def test_a_mismatch_that_only_the_search_meets():
    """Compiled code gives no density past 1, so that no final draw lies there."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        pm.Potential("odd", pt.switch(pt.eq(((x[0] > 1) * np.int64(2**56) + 1) % 2, 1), 0.0, -np.inf))
    for _ in range(2):  # the second call finds the code compiled
        with flagged("compiled_mismatch"):
            assert not pz.ais(model, **QUIET).reliable


def test_the_wording_names_an_index_error_that_a_comparison_hides():
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor([1.0, -1.0, 1.0])[pm.Poisson("k", 2)] > 0, observed=0.0)
    with flagged("compiled_mismatch") as problems:
        pz.ais(model, **QUIET)
    assert any("IndexError" in problem.cause for problem in problems)


@pytest.mark.slow
def test_fits_and_rows_report_a_mismatch():
    y = np.r_[0.0, np.random.default_rng(0).normal(size=199)]

    def shift(value):
        return beyond_doubles(pt.floor(3 * abs(value)).astype("int64"))

    with pm.Model() as fitted:
        pz.Energy("y", pm.Flat("m"), energy=lambda y, m: (y - m - shift(y)) ** 2, observed=y)
    with flagged("compiled_mismatch"):
        assert not pz.fit("nce", model=fitted, check_density=False, **QUIET).reliable
    with pm.Model() as by_row:
        z = pm.Normal("z", shape=4)
        pm.Normal("y", z + 0.01 * shift(z * (abs(z) > 1)), observed=y[:4])
    with flagged("compiled_mismatch"):
        assert not pz.estimate_rows(by_row, **QUIET).reliable


def test_integers_that_overflow_far_from_the_mass_are_no_mismatch():
    with pm.Model() as model:
        pz.Energy("n", energy=lambda n: ((n - 5) ** 4).sum() / 100, support="count", shape=3)
    expected = 3 * special.logsumexp(-((np.arange(50) - 5) ** 4) / 100)
    evidence = pz.ais(model, **QUIET)
    assert evidence.log_z == pytest.approx(expected, abs=4.5 * evidence.se)
