"""Which estimates are of the same data."""

from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z import compat
from pymc_z.evidence.data_record import data_record
from pymc_z.graph.priors.audit import audit
from pymc_z.graph.space import Space
from pymc_z.results.data_digests import numbers_of

QUIET = {"random_seed": 1, "progressbar": False}
RNG = np.random.default_rng(0)
X, W, REAL = RNG.normal(size=(3, 24))
ORDER, GROUP = RNG.permutation(24), np.arange(24) % 2
Y = (X + RNG.normal(size=24) > 0).astype(int)
OTHER = RNG.permutation(Y)
TIMES = RNG.exponential(size=24)


def recorded(model):
    """An evidence with the model's record of its data, and no run."""
    space = Space(model, integrable=True)
    groups = data_record(space, audit(space, None, False).likelihoods)
    return pz.Evidence(0.0, 0.0, idata=compat.make_trace(groups))


def logistic(y, x=None, name="y", shared=False):
    with pm.Model() as model:
        b = pm.Normal("b")
        pm.Bernoulli(name, logit_p=b if x is None else b * (pm.Data("x", x) if shared else x), observed=y)
    return model


def linear(y, x):
    with pm.Model() as model:
        pm.Normal("y", pt.dot(x, pm.Normal("b", shape=x.shape[1])), observed=y)
    return model


def by_group(y):
    with pm.Model() as model:
        for group in range(2):
            pm.Bernoulli(f"y{group}", pm.Uniform(f"p{group}"), observed=y[group == GROUP])
    return model


def series(y):
    with pm.Model() as model:
        pm.AR("y", pm.Normal("rho", shape=1), init_dist=pm.Normal.dist(), observed=y)
    return model


def survival(spelling, times=TIMES, end=1.0):
    seen, event = np.minimum(times, end), times < end
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 2)
        if spelling == "censored":
            pm.Censored("t", pm.Exponential.dist(rate), lower=None, upper=end, observed=seen)
        elif spelling == "potential":
            pm.Potential("lives", event * pt.log(rate) - rate * seen)
        else:
            pm.Exponential("t", rate, observed=seen[event])
            pm.Potential(
                "lives", -rate * seen[~event] if spelling == "array" else -rate * end * (~event).sum()
            )
    return model


XW = np.column_stack([np.ones(24), X, W])
SAME = {
    "reordered": lambda: (logistic(Y, X), logistic(Y[ORDER], X[ORDER], "renamed", shared=True)),
    "reordered by a factor": lambda: (logistic(Y, GROUP), logistic(Y[ORDER], GROUP[ORDER])),
    "other predictors": lambda: (logistic(Y, X), logistic(Y, W)),
    "a shuffled predictor": lambda: (logistic(Y, X), logistic(Y, X[ORDER])),
    "reordered against no predictor": lambda: (logistic(Y), logistic(Y[ORDER], X[ORDER])),
    "reordered with more predictors": lambda: (linear(REAL, XW[:, :2]), linear(REAL[ORDER], XW[ORDER])),
    "reordered with other predictors": lambda: (linear(REAL, XW[:, :2]), linear(REAL[ORDER], XW[ORDER, 2:])),
    "split by group": lambda: (logistic(Y), by_group(Y)),
}
DIFFERENT = {
    "another outcome": lambda: (logistic(Y, X), logistic(OTHER, X)),
    "another outcome of shared data": lambda: (logistic(Y, X, shared=True), logistic(OTHER, X)),
    "another outcome with other predictors": lambda: (logistic(Y, X), logistic(OTHER, W)),
    "another outcome with no predictors": lambda: (logistic(Y), logistic(OTHER)),
    "another outcome by another name": lambda: (logistic(Y), logistic(OTHER, X, "other")),
    "reordered without its predictors": lambda: (linear(REAL, XW[:, :2]), linear(REAL[ORDER], XW)),
    "a shuffled series": lambda: (series(REAL), series(REAL[ORDER])),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(name):
    assert pz.bayes_factor(*map(recorded, SAME[name]())).reliable


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_same_values_in_other_rows(name):
    with flagged("different_data"):
        assert not pz.bayes_factor(*map(recorded, DIFFERENT[name]())).reliable


def test_two_models_that_match_a_third_are_still_held_against_each_other():
    models = {"none": logistic(Y), "one": logistic(Y, X), "other": logistic(OTHER, X)}
    with flagged("different_data"):
        table = pz.compare({name: recorded(model) for name, model in models.items()})
    assert codes(table.attrs["problems"]) == {"different_data"}


def test_the_wording_names_the_models_and_the_potential():
    models = {"none": logistic(Y), "one": logistic(Y, X), "other": logistic(OTHER, X)}
    with pytest.warns(pz.ReliabilityWarning, match=r"different data \('one' against 'other'\)"):
        pz.compare({name: recorded(model) for name, model in models.items()})
    with pytest.warns(pz.ReliabilityWarning, match=r"could not be checked.*'lives'"):
        pz.bayes_factor(recorded(survival("censored")), recorded(survival("array", TIMES / 2)))


@pytest.mark.parametrize("spelling", ["potential", "array", "count"])
def test_a_likelihood_in_a_potential_is_never_called_different_data(spelling):
    censored = recorded(survival("censored"))
    factor = pz.bayes_factor(censored, recorded(survival(spelling)))
    assert factor.reliable
    assert "could not be checked" in repr(factor)
    for other in censored, recorded(survival(spelling)):
        with flagged("unchecked_data"):
            factor = pz.bayes_factor(other, recorded(survival(spelling, TIMES / 2)))
        assert not factor.reliable
        assert codes(factor) == {"unchecked_data"}


def test_partition_functions_have_no_data_to_check():
    def well(power):
        with pm.Model() as model:
            pm.Potential("energy", -((pm.Flat("x", shape=24) - power * X) ** power))
        return recorded(model)

    factor = pz.bayes_factor(well(2), well(4))
    assert factor.reliable
    assert not factor.notes


def test_saved_results_are_checked_by_every_call(tmp_path):
    def saved(model):
        pz.exact(model, **QUIET).to_netcdf(tmp_path / "saved.nc")
        return pz.load(tmp_path / "saved.nc")

    first, reordered, other = map(saved, [logistic(Y, X), logistic(Y[ORDER], X[ORDER]), logistic(OTHER, X)])
    assert abs(pz.bayes_factor(pz.pool([first, reordered]), reordered).log_bf) < 1e-6
    with flagged("different_data"):
        pz.bayes_factor(pz.pool([first, reordered]), other)
    with pytest.raises(pz.PymcZError, match="differ in their data"):
        pz.pool([first, other])
    with flagged("different_data"):
        pz.elbo(logistic(Y, X), evidence=other, **QUIET)

    hidden, shorter = saved(survival("potential")), saved(survival("potential", TIMES / 2))
    assert abs(pz.bayes_factor(hidden, saved(survival("censored"))).log_bf) < 1e-6
    assert pz.elbo(survival("potential"), evidence=pz.pool([hidden, hidden]), **QUIET).reliable
    with pytest.raises(pz.PymcZError, match="differ in their data"):
        pz.pool([hidden, shorter])
    with flagged("unchecked_data"):
        pz.elbo(survival("potential"), evidence=shorter, **QUIET)


def test_a_file_without_digests_is_compared():
    old = pz.load(Path(__file__).parents[1] / "stored" / "evidence_v1.nc")
    (y,) = compat.trace_groups(old.idata)["observed_data"].values()
    assert pz.bayes_factor(old, recorded(linear(y.to_numpy(), np.ones((y.size, 1))))).reliable
    with flagged("different_data"):
        pz.bayes_factor(old, recorded(logistic(Y)))


def test_the_digest_that_files_hold_never_changes():
    assert numbers_of([0, 1.5, -2]) == (3, 17708408869092622056, 12101761017624953586)


def test_the_columns_of_an_outcome_may_not_change_places():
    def pairs(y):
        with pm.Model() as model:
            pm.MvNormal("y", pm.Normal("m", [0, 5]), np.eye(2), observed=y)
        return recorded(model)

    y = np.column_stack([X, W])
    assert pz.bayes_factor(pairs(y), pairs(y[ORDER])).reliable
    with flagged("different_data"):
        pz.bayes_factor(pairs(y), pairs(y[:, ::-1]))


def test_a_users_density_may_close_over_predictors():
    with pm.Model() as hidden:
        b = pm.Normal("b")
        pm.CustomDist("y", b, logp=lambda y, b: -pt.softplus((1 - 2 * y) * b * X), observed=OTHER)
    with flagged("different_data"):
        pz.bayes_factor(recorded(hidden), recorded(logistic(Y, W)))
