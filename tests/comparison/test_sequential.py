"""`sequential` against the closed forms of data that were cut by hand, and what it must refuse."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import sweeps
from matplotlib import pyplot as plt
from scipy import integrate, stats

import pymc_z as pz
from pymc_z.errors import InputError

QUIET = {"random_seed": 0, "progressbar": False}
ROWS = 12
X, Y = np.random.default_rng(0).normal(size=(2, ROWS))
GROUP = np.arange(ROWS) * 7 % 3


def normal(y, covariance):
    return stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + covariance)


def assert_right(result, truth, column="log_z"):
    table = result.table
    se = table["se" if column == "log_z" else f"{column}_se"]
    assert result.reliable
    assert np.all(np.abs(table[column] - list(map(truth, table.index))) < 4.5 * se + 1e-7)


def test_a_t_test_as_its_rows_arrive(tmp_path):
    y, sizes = sweeps.SLEEP, [10, 3, 4, 7]
    against = sweeps.t_test_model(y, effect=False)
    found = pz.sequential(
        against=against, sizes=sizes, model=sweeps.t_test_model(y), allow_improper=True, **QUIET
    )
    assert_right(
        found, lambda n: sweeps.t_test_log_z(y[:n], 2**-0.5) - sweeps.t_test_log_z(y[:n], 0), "log_bf"
    )
    assert list(found.table.index) == sizes
    found.to_netcdf(tmp_path / "rows.nc")
    assert pz.load(tmp_path / "rows.nc").report() == found.report()
    plt.close(pz.plot_sweep(found).figure)


def test_predictors_indices_and_every_observed_variable_are_cut():
    with pm.Model() as model:
        mean = pm.Normal("b") * X + pm.Normal("u", shape=3)[pm.Data("group", GROUP)]
        pm.Normal("y", mean, observed=pm.Data("outcome", Y))
        pm.Normal("w", pm.Normal("c"), observed=X)
    found = pz.sequential(against="b = 0", model=model, **QUIET)

    def log_z(n, slope=1):
        return normal(Y[:n], slope * np.outer(X[:n], X[:n]) + (GROUP[:n, None] == GROUP[:n])) + normal(
            X[:n], 1
        )

    assert list(found.table.index) == list(range(1, ROWS + 1))
    assert_right(found, log_z)
    assert_right(found, lambda n: log_z(n) - log_z(n, 0), "log_bf")
    assert np.array_equal(model["outcome"].get_value(), Y)


@pytest.mark.slow
def test_a_square_design_and_a_latent_variable_for_each_row():
    design = np.random.default_rng(1).normal(size=(ROWS, ROWS)) / 3
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("b", shape=ROWS) + pm.Normal("own", X), observed=Y)
        found = pz.sequential(against=None, sizes=[3, 12], **QUIET)
    assert_right(found, lambda n: normal((Y - X)[:n], np.eye(n) + design[:n] @ design[:n].T))


def test_rows_may_lie_along_a_named_dim():
    with pm.Model(coords={"channel": range(2), "trial": range(ROWS)}):
        pm.Normal("y", pm.Normal("mu", shape=(2, 1)), observed=np.array([X, Y]), dims=("channel", "trial"))
        found = pz.sequential(against=None, sizes=[2, 5, 12], dim="trial", **QUIET)
    assert_right(found, lambda n: normal(X[:n], 1) + normal(Y[:n], 1))


def test_an_unseen_row_rules_nothing_out():
    counts, shift = np.array([1, 0, 2, 1]), np.array([0, 0, 0, -2.0])
    with pm.Model():
        pm.Poisson("y", pm.Exponential("rate", 1) + shift, observed=counts)
        found = pz.sequential(against=None, sizes=[3], **QUIET)
    mass = integrate.quad(lambda rate: np.exp(-rate) * stats.poisson.pmf(counts[:3], rate).prod(), 0, 50)[0]
    assert_right(found, lambda n: np.log(mass))


@pytest.mark.slow
def test_default_sizes_begin_where_an_improper_priors_z_is_finite():
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * X[:5], observed=Y[:5])
        found = pz.sequential(against=None, allow_improper=True, **QUIET)

    def truth(n):
        design = np.column_stack([np.ones(n), X[:n]])
        residuals = Y[:n] - design @ np.linalg.lstsq(design, Y[:n])[0]
        return (
            -((n - 2) * np.log(2 * np.pi) + np.linalg.slogdet(design.T @ design)[1] + residuals @ residuals)
            / 2
        )

    assert list(found.table.index) == [2, 3, 4, 5]
    assert_right(found, truth)


def centred(b):
    x = pm.Data("x", X)
    pm.Normal("y", b * (x - x.mean()), observed=Y)


def prior_from_the_data(b):
    y = pm.Data("outcome", Y)
    pm.Normal("y", pm.Normal("a", 0, y.std()), observed=y)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("build", "named"),
    [
        (centred, "'x'"),
        (prior_from_the_data, "'outcome'"),
        (lambda b: pm.Normal("y", pt.special.softmax(b * X, axis=0), observed=Y), "later entries"),
        (lambda b: pm.Normal("y", b, observed=Y[:9].reshape(3, 3)), "dim="),
        (lambda b: [pm.Normal("y", b, observed=Y), pm.Normal("w", b, observed=X[:5])], "5 in 'w'"),
        (lambda b: pm.Potential("fit", pm.logp(pm.Normal.dist(b), Y)), "'fit'"),
        (lambda b: pm.AR("y", rho=[b], init_dist=pm.Normal.dist(), observed=Y), "joint"),
        (lambda b: pm.Normal("y", b, observed=np.append(Y, np.nan)), "missing"),
        (lambda b: pm.Normal("y", b, observed=1.0), "no rows"),
        (lambda b: None, "no rows"),
    ],
)
def test_a_model_whose_rows_cannot_be_told_is_refused(build, named):
    with pm.Model():
        build(pm.Normal("b"))
        with pytest.raises(InputError, match=named):
            pz.sequential(against=None, **QUIET)


def test_bad_sizes_and_rows_in_another_order_are_refused():
    def model(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu"), observed=y)
        return model

    given = model(Y)
    for options in {"sizes": [0]}, {"sizes": [13]}, {"sizes": [2.5]}, {"dim": "time"}:
        with pytest.raises(InputError, match=next(iter(options))):
            pz.sequential(against=None, model=given, **options)
    with pytest.raises(InputError, match="same order"):
        pz.sequential(against=model(Y[::-1]), model=given)
