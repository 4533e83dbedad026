"""A fit as a table, as plots and as a file."""

from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from fits import fit, normal_model
from matplotlib.figure import Figure
from scipy import stats

import pymc_z as pz
from pymc_z.compat import trace_groups

STORED = Path(__file__).parents[1] / "stored" / "fit_v1.nc"
ROWS = np.sin(np.arange(120.0) ** 2).reshape(60, 2) + np.array([0, 3])


def labelled_model(power=2):
    with pm.Model(coords={"side": ["<b>low</b>", "$high_$"]}) as model:
        mean, sd = pm.Flat("mean", dims="side"), pm.HalfFlat("σ")
        pz.Energy("x", energy=lambda x: (((x - mean) / sd) ** power).sum() / 2, observed=ROWS, dims="side")
    return model


@pytest.fixture(scope="module")
def model():
    return labelled_model()


@pytest.fixture(scope="module")
def result(model):
    return fit("nce", model)


def test_the_summary(result):
    table = result.summary()
    assert list(table.index) == ["mean[<b>low</b>]", "mean[$high_$]", "σ"]
    assert table["estimate"].tolist() == [*result.params["mean"], result.params["σ"]]
    np.testing.assert_allclose(table["upper_95"] - table["lower_95"], 2 * 1.96 * table["se"])
    assert "log Z = " in repr(result)
    assert "&lt;b&gt;low" in result._repr_html_()


def test_a_fit_is_frozen(result):
    with pytest.raises(AttributeError):
        result.converged = False


def test_the_plots_in_two_dimensions(result):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    loss = trace_groups(result.idata)["optimisation"]["loss"]
    np.testing.assert_array_equal(pz.plot_loss(result, ax=left).lines[0].get_ydata(), loss)
    np.testing.assert_allclose(pz.plot_energy(result, ax=right).collections[-1].get_offsets(), ROWS)
    assert right.get_ylabel() == "x[$high_$]"
    figure.draw_without_rendering()


def test_the_plot_in_one_dimension_shows_the_fitted_density():
    data = np.random.default_rng(0).normal(size=300)
    x, density = pz.plot_energy(fit("mle", normal_model(data)), ax=Figure().subplots()).lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm(data.mean(), data.std()).pdf(x), rtol=1e-3)


def test_a_fit_comes_back_whole(result, model, tmp_path):
    result.to_netcdf(tmp_path / "fit.nc")
    loaded = pz.load(tmp_path / "fit.nc")
    for name in ("method", "params", "se", "converged", "problems", "log_z", "log_z_se"):
        np.testing.assert_equal(getattr(loaded, name), getattr(result, name))
    for name, group in trace_groups(result.idata).items():
        xr.testing.assert_identical(trace_groups(loaded.idata)[name], group)
    assert loaded.summary().equals(result.summary())
    with pytest.raises(pz.PymcZError, match=r"load\(path, model=model\)"):
        loaded.log_likelihood(ROWS)


def test_format_version_1_can_still_be_read_and_evaluated(model):
    loaded = pz.load(STORED, model=model)
    assert (loaded.method, loaded.converged, loaded.reliable) == ("nce", True, True)
    assert np.all(np.abs(loaded.params["mean"] - ROWS.mean(axis=0)) < loaded.se["mean"])
    assert abs(loaded.log_z - np.log(2 * np.pi * loaded.params["σ"] ** 2)) < loaded.log_z_se
    expected = stats.norm(loaded.params["mean"], loaded.params["σ"]).logpdf(ROWS).sum(axis=1)
    np.testing.assert_allclose(loaded.log_likelihood(ROWS, progressbar=False).pointwise, expected, rtol=1e-6)


def test_a_fit_is_not_given_another_models_energy():
    with pytest.raises(pz.PymcZError, match=r"not of this model.*other values"):
        pz.load(STORED, model=labelled_model(power=4))
