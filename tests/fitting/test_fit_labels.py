"""Labelled data, in whatever order, give what plain arrays in the model's order give."""

import networkx as nx
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from fits import fit
from scipy import stats

import pymc_z as pz
from pymc_z.errors import InputError

rng = np.random.default_rng(0)
NAMES, SD = ["near", "far"], np.array([1.0, 4.0])
ROWS = rng.normal(0, SD, (200, 2))
ARRAY = xr.DataArray(ROWS, {"unit": NAMES}, ["day", "unit"])
TURNED = ARRAY.sel(unit=NAMES[::-1])
FORMS = {
    "permuted": TURNED,
    "transposed": TURNED.T,
    "another dim's name": TURNED.rename(unit="column").T,
    "a Dataset of columns": TURNED.to_dataset("unit"),
    "a Dataset of one array": TURNED.T.to_dataset(name="x"),
    "a DataFrame": TURNED.to_pandas(),
}


def model_of(observed, **options):
    with pm.Model(coords={"unit": NAMES}) as model:
        sd = pm.HalfFlat("sd", dims="unit")
        observed = observed() if callable(observed) else observed
        pz.Energy("x", sd, energy=lambda x, s: ((x / s) ** 2).sum() / 2, observed=observed, **options)
    return model


def observed_in(model, name="x"):
    return model.rvs_to_values[model[name]].data


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model, path = model_of(ROWS, dims="unit"), tmp_path_factory.mktemp("labels") / "fit.nc"
    fit("score_matching", model).to_netcdf(path)
    return pz.load(path, model=model)


@pytest.mark.parametrize("form", FORMS)
def test_new_rows_and_observed_ones_are_read_by_their_labels(loaded, form):
    expected = stats.norm(0, loaded.params["sd"]).logpdf(ROWS).sum(axis=1)
    np.testing.assert_allclose(loaded.log_likelihood(FORMS[form], progressbar=False).pointwise, expected)
    np.testing.assert_array_equal(observed_in(model_of(FORMS[form], dims="unit")), ROWS)


def test_a_dataset_is_denoised_into_a_dataset(loaded):
    clean = ARRAY * (1 - 0.25 / loaded.params["sd"] ** 2)
    columns, whole = FORMS["a Dataset of columns"], FORMS["a Dataset of one array"]
    xr.testing.assert_allclose(loaded.denoise(columns, 0.5), clean.to_dataset("unit"))
    xr.testing.assert_allclose(loaded.denoise(whole, 0.5)["x"], clean.reindex_like(TURNED).T)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(["near", "FAR"], "agree only in part"), (["p", "q"], "differ"), (["far", "far"], "agree only in part")],
)
def test_other_labels_are_refused(loaded, labels, cause):
    for data in (ARRAY.assign_coords(unit=labels), pd.DataFrame(ROWS, columns=labels)):
        with pytest.raises(InputError, match=cause):
            loaded.log_likelihood(data)


@pytest.mark.parametrize(
    ("observed", "options", "new"),
    [
        (ARRAY, {}, TURNED.T),
        (lambda: pm.Data("rows", ROWS, dims=("day", "unit")), {}, TURNED.T),
        (
            pd.DataFrame(ROWS, columns=["p", "q"]),
            {"dims": "unit"},
            pd.DataFrame(ROWS[:, ::-1], columns=["q", "p"]),
        ),
    ],
    ids=["xarray", "pm.Data", "columns that dims renamed"],
)
def test_the_labels_of_the_data_that_were_fitted_count_too(observed, options, new):
    result = fit("score_matching", model_of(observed, **options))
    expected = stats.norm(0, result.params["sd"]).logpdf(ROWS).sum(axis=1)
    np.testing.assert_allclose(result.log_likelihood(new, progressbar=False).pointwise, expected)


def test_square_images_are_not_transposed():
    coords = {"down": ["top", "foot"], "across": ["left", "right"]}
    images = xr.DataArray(rng.normal([[0, 1], [5, 9]], 1, (50, 2, 2)), coords, ["row", *coords])
    mixed = images.isel(down=[1, 0]).transpose("across", "row", "down")
    with pm.Model(coords=coords):
        mean = pm.Flat("mean", dims=tuple(coords))
        pz.Energy("x", mean, energy=lambda x, m: ((x - m) ** 2).sum() / 2, observed=mixed, dims=tuple(coords))
        result = fit("score_matching")
    np.testing.assert_allclose(result.params["mean"], images.mean("row"), atol=1e-6)
    expected = ((images - images.mean("row")) ** 2).sum(tuple(coords)) / 2
    held_out = result.log_likelihood(mixed, random_seed=1, progressbar=False).pointwise
    assert np.ptp(held_out + expected.to_numpy()) < 1e-5


def test_covariates_are_matched_to_their_dims_and_to_the_rows():
    y = ROWS @ [2, -1] + rng.normal(size=200)
    with pm.Model(coords={"unit": NAMES, "day": range(200)}):
        mean = pm.Data("covariates", ROWS, dims=("day", "unit")) @ pm.Flat("slope", dims="unit")
        pz.Energy("y", mean, energy=lambda y, m: (y - m) ** 2 / 2, signature="()->()", observed=y)
        result = fit("score_matching")
    new, table = pd.Series(y[:3], list("pqr")), pd.DataFrame(ROWS[:3], list("pqr"), NAMES).iloc[::-1, ::-1]
    expected = stats.norm(ROWS[:3] @ result.params["slope"]).logpdf(y[:3])
    for given in ({"covariates": table}, TURNED[:3].T.to_dataset(name="covariates")):
        np.testing.assert_allclose(result.log_likelihood(new, given=given).pointwise, expected)
    clean = result.denoise(new, 0.5, given={"covariates": table})
    np.testing.assert_allclose(clean, 0.75 * y[:3] + 0.25 * ROWS[:3] @ result.params["slope"])
    with pytest.raises(InputError, match="agree only in part"):
        result.log_likelihood(new, given={"covariates": table.rename(columns={"far": "z"})})
    with pytest.raises(InputError, match="same index in different orders"):
        result.log_likelihood(pd.Series(y[:3]), given={"covariates": table.set_axis([2, 1, 0])})


def test_initvals_go_by_their_labels():
    start = pd.Series([3.0, -2.0], NAMES[::-1])
    with pm.Model(coords={"unit": NAMES}):
        sd = pm.Flat("sd", dims="unit")  # the start alone decides each sign
        pz.Energy("x", sd, energy=lambda x, s: ((x / s) ** 2).sum() / 2, observed=ROWS)
        assert np.sign(fit("score_matching", initvals={"sd": start}).params["sd"]).tolist() == [-1, 1]
    with pm.Model(coords={"unit": NAMES}):
        pz.Energy("x", energy=lambda x: ((x**2 - 9) ** 2).sum(), dims="unit")
        starts = {"x": start.rename_axis("unit").to_xarray()}
        draws = pz.sample_chains(2, chains=2, initvals=starts, random_seed=1, progressbar=False)
    assert np.all(np.sign(draws.posterior["x"]) == [-1, 1])


def test_discrete_rows_are_imputed_by_their_labels():
    votes = (
        xr.DataArray(rng.random((300, 3)) < [0.1, 0.5, 0.9], {"bill": list("abc")}, ["member", "bill"]) * 1
    )
    with pm.Model() as model:
        mixed = votes.sel(bill=list("cab")).T
        pz.Ising("s", pm.Flat("h", shape=3), 0, edges=nx.path_graph("abc"), support="binary", observed=mixed)
        result = fit("mle")
    np.testing.assert_array_equal(observed_in(model, "s"), votes)
    means = result.impute(mixed[:, :2] * np.nan, fill="mean")
    xr.testing.assert_allclose(means[:, 0], mixed.mean("member"), atol=1e-5)
