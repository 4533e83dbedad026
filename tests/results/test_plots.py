"""The plots show the numbers they were given."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt
from verdicts import flagged

import pymc_z as pz

RESULTS = {"pooled": pz.Evidence(-12.0, 0.4), "by county": pz.Evidence(-10.0, 0.3)}


@pytest.fixture(autouse=True)
def _figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def annealed():
    return pz.load(Path(__file__).parents[1] / "stored" / "evidence_v1.nc")


def texts(labels):
    return [label.get_text() for label in labels]


def drawn(ax):
    ax.figure.canvas.draw()
    return ax


@pytest.mark.parametrize("given", [RESULTS, pz.compare(RESULTS)], ids=["dict", "table"])
def test_a_comparison_shows_each_factor_with_its_interval_and_probability(given):
    ax = drawn(pz.plot_compare(given))
    assert texts(ax.get_yticklabels()) == ["by county", "pooled"]
    assert ax.yaxis_inverted()
    assert [bar.get_width() for bar in ax.patches] == [0, -2]
    np.testing.assert_allclose(ax.collections[1].get_segments()[0], [[-2.98, 1], [-1.02, 1]])
    assert texts(ax.child_axes[0].get_yticklabels()) == ["0.881", "0.119"]


def test_a_comparison_marks_unreliable_and_failed_estimates():
    doubted = {"doubted": pz.Evidence(-11.0, 0.1, reliable=False), "failed": pz.Evidence(math.nan, math.inf)}
    with flagged("unspecified"):
        ax = drawn(pz.plot_compare(RESULTS | doubted))
    marked = ["not reliable" in text for text in texts(ax.child_axes[0].get_yticklabels())]
    assert marked == [False, True, False, True]
    assert -5 < ax.get_xlim()[0] < -2.98


def test_names_are_not_read_as_mathematics():
    name = r"from $5 to \frac{$6"
    assert texts(drawn(pz.plot_compare({name: RESULTS["pooled"]})).get_yticklabels()) == [name]


def test_annealing_shows_the_weights_and_the_schedule(annealed):
    weights, schedule, health = pz.plot_annealing(annealed)
    drawn(weights)
    shown = annealed.idata["weights"]["log_weight"] - annealed.log_z >= weights.patches[0].get_x()
    assert sum(bar.get_height() for bar in weights.patches) == shown.sum() > shown.size / 2
    np.testing.assert_array_equal(schedule.lines[0].get_ydata(), annealed.schedule)
    np.testing.assert_array_equal(health.lines[0].get_ydata(), annealed.idata["annealing"]["acceptance_rate"])


def test_annealing_gives_the_verdict(annealed):
    doubted = dataclasses.replace(annealed, problems=("The weights have a heavy tail.",))
    assert "not reliable" in pz.plot_annealing(doubted)[0].figure.get_suptitle()


def test_the_users_axes_are_drawn_on(annealed):
    figure, axes = plt.subplots(2, 2)
    assert pz.plot_compare(RESULTS, ax=axes[0, 0]) is axes[0, 0]
    pz.plot_annealing(annealed, axes=axes.ravel()[1:])
    assert all(ax.has_data() for ax in axes.ravel())
    assert plt.get_fignums() == [figure.number]


def test_what_cannot_be_plotted_is_refused(annealed):
    with pytest.raises(pz.PymcZError, match=r"needs the result of pz\.ais"):
        pz.plot_annealing(RESULTS["pooled"])
    with pytest.raises(pz.PymcZError, match="three"):
        pz.plot_annealing(annealed, axes=plt.subplots()[1])
    with pytest.raises(pz.PymcZError, match="all its columns"):
        pz.plot_compare(pz.compare(RESULTS)[["log_z"]])
