"""How a Bayes factor reads, at any size and under any names."""

import math
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.results.bayes_factor import bf_text

HIGH, LOW = pz.Evidence(-10.0, 0.03, method="ais"), pz.Evidence(-13.0, 0.04, method="bridge")
HEAVY = pz.Problem("heavy_tail", "The weights have a heavy tail.", "Run for longer.", 0.9, 0.7)
DOUBTED = pz.Evidence(-12.0, 0.5, problems=(HEAVY,), method="ais")
ODD = ["$x^$ and $", "<b>bold</b>", "_first", "{0} %s \\"]


@given(st.floats(-1e6, 1e6) | st.floats(-12, 12))
def test_three_figures_are_right(log_bf):
    assert abs(Decimal(bf_text(log_bf)) / Decimal(log_bf).exp() - 1) < Decimal("0.005001")


@pytest.mark.parametrize(
    ("log_bf", "text"),
    [
        (0, "1.00"),
        (math.log(17.259), "17.3"),
        (math.log(0.99996), "1.00"),
        (math.log(0.00123), "0.00123"),
        (math.log(4.98e12), "4.98e+12"),
        (10000 * math.log(10), "1.00e+10000"),
        (-10000 * math.log(10), "1.00e-10000"),
        (-1e300, "10^(-4.34294e+299)"),
        (math.inf, "inf"),
        (-math.inf, "0"),
        (math.nan, "nan"),
    ],
)
def test_the_wording_of_a_number(log_bf, text):
    assert bf_text(log_bf) == text


@pytest.mark.filterwarnings("error")
def test_a_factor_past_the_range_of_a_float():
    huge, one = pz.Evidence(10000 * math.log(10), 0.01), pz.Evidence(0.0, 0.01)
    with np.errstate(all="raise"):
        up, down = pz.bayes_factor(huge, one), pz.bayes_factor(one, huge)
        assert (up.bf, down.bf) == (math.inf, 0)
    for factor, text in (up, "1.00e+10000"), (down, "1.00e-10000"):
        assert all(text in shown for shown in (repr(factor), factor.report(), factor._repr_html_()))
    assert list(pz.compare({"one": one, "huge": huge})["bf"]) == [1, 0]


def test_the_wording_of_a_report():
    factor = pz.bayes_factor(LOW, HIGH, names=["null", "effect"])
    assert (factor.bf, factor.names) == (pytest.approx(math.exp(-3)), ("null", "effect"))
    assert factor.report() == (
        'The Bayes factor for "null" over "effect" is 0.0498 (natural logarithm -3.000 ± 0.050, one standard '
        "error, estimated by bridge sampling and annealed importance sampling (AIS)): the data favour "
        '"effect" over "null" by a factor of 20.1.'
    )
    assert "neither" in pz.bayes_factor(HIGH, pz.Evidence(-10.01, 0.03)).report()
    with flagged("heavy_tail"):
        report = pz.bayes_factor(HIGH, DOUBTED).report()
    assert report.startswith("This result is not reliable")
    assert HEAVY.cause in report
    assert "favour" not in report


def test_a_failed_estimate():
    with flagged("unspecified"):
        factor = pz.bayes_factor(HIGH, pz.Evidence(math.nan, math.inf))
    assert math.isnan(factor.bf)
    assert "NOT RELIABLE" in repr(factor)
    assert "not reliable" in factor.report()


def test_equal_names_skip_no_check():
    with flagged("heavy_tail"):
        factor = pz.bayes_factor(DOUBTED, HIGH, names=("m", "m"))
    assert factor.names == ("m", "m")
    assert "m (second)" in repr(factor)


@pytest.mark.parametrize("names", ["ab", ("a",), ("a", "b", "c"), {"a", "b"}, 3, ()])
def test_bad_names(names):
    with pytest.raises(pz.PymcZError, match="two names"):
        pz.bayes_factor(HIGH, LOW, names=names)


@pytest.mark.parametrize("names", [np.array([1, 2]), pd.Index([1, 2]), range(1, 3), {1: HIGH, 2: LOW}])
def test_names_as_users_hold_them(names):
    assert pz.bayes_factor(HIGH, LOW, names=names).names == ("1", "2")


def test_names_stay_text():
    table = pz.compare(dict.fromkeys(ODD, HIGH))
    ax = pz.plot_compare(table)
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ODD
    plt.close(ax.figure)
    for name in ODD:
        factor = pz.bayes_factor(HIGH, LOW, names=(name, "other"))
        assert name in repr(factor)
        assert name in factor.report()
        assert "<b>" not in factor._repr_html_() + table._repr_html_()


@pytest.mark.parametrize("other", [DOUBTED, pz.Evidence(math.nan, math.inf)])
def test_a_bayes_factor_is_saved(other, tmp_path):
    with flagged("heavy_tail", "unspecified"):
        factor = pz.bayes_factor(HIGH, other, names=("δ/σ > 0", ODD[0]))
    factor.to_netcdf(tmp_path / "factor.nc")
    loaded = pz.load(tmp_path / "factor.nc")
    assert (repr(loaded), loaded.report(), codes(loaded)) == (repr(factor), factor.report(), codes(factor))
    assert (loaded.names, loaded.methods) == (factor.names, factor.methods)


def test_a_stored_bayes_factor_opens():
    loaded = pz.load(Path(__file__).parents[1] / "stored" / "bayes_factor_v3.nc")
    assert loaded == pz.bayes_factor(HIGH, LOW, names=("effect", "null"))
