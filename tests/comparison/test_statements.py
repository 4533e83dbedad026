"""How statements are read, and which are refused. Nothing here estimates a Z."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_z as pz
from pymc_z.comparison.hypothesis.reading import read
from pymc_z.comparison.hypothesis.restriction import restricted
from pymc_z.errors import InputError
from pymc_z.graph.probes import probes, values_at


@pytest.fixture(scope="module")
def model():
    coords = {"region": ["north", "far east", "a, b]"], "dose": [1, 2, 3], "year": [2020, 2021]}
    with pm.Model(coords=coords) as model:
        a, b = pm.Normal("a"), pm.Normal("x|y")
        table = pm.Normal("table", dims=("region", "year"))
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), dims="dose")
        p, k = pm.Beta("p", 2, 2), pm.Binomial("k", 5, 0.5)
        width = pm.Data("width", 0.5)
        pm.Dirichlet("shares", np.ones(3))
        pm.Deterministic("cubic", a**3 - a)
        mean = a + b + table.sum() + effect.sum() + p + k + pm.ZeroSumNormal("z", shape=3)[0]
        pm.Normal("y", mean + width, pm.HalfNormal("sigma"), observed=[0.1, 0.2])
    return model


@pytest.mark.parametrize(
    ("statement", "name", "places", "value"),
    [
        ("a == -1e-1", "a", [0], -0.1),
        ("(1 + 2) / 4 = `x|y`", "x|y", [0], 0.75),
        ("table[far east, 2021] = 0", "table", [3], 0),
        ("table['a, b]'][0] = 0", "table", [4], 0),
        ("table[:2, 2021] = 0", "table", [1, 3], 0),
        ("table[north] = 2", "table", [0, 1], 2),
        ("table[:, -1] = 2", "table", [1, 3, 5], 2),
        ("table[1:] = 2", "table", [2, 3, 4, 5], 2),
        ("(effect[1] = 0) & (effect[3] = 0)", "effect", [0, 2], 0),
        ("effect[0] = effect[1] = 0", "effect", [0, 1], 0),
    ],
)
def test_names_labels_and_positions(model, statement, name, places, value):
    reading = read(statement, model)
    values = reading.fixed[model[name]].ravel()
    assert np.flatnonzero(~np.isnan(values)).tolist() == places
    assert np.all(values[places] == value)
    assert not reading.relations
    assert bool(reading.notes) == (name == "effect" or "[0]" in statement)


DAYS = pd.date_range("2020-01-01", periods=3)


@pytest.mark.parametrize("days", [DAYS, DAYS.to_numpy(), DAYS.date], ids=["pandas", "numpy", "python"])
def test_a_date_as_a_label(days):
    with pm.Model(coords={"day": days}) as model:
        mu = pm.Normal("mu", dims="day")
    for label in "2020-01-02", "'2020-01-02 00:00'", "1":
        assert np.isnan(read(f"mu[{label}] = 0", model).fixed[mu]).tolist() == [True, False, True]


def test_a_position_among_numeric_labels_is_noted():
    with pm.Model(coords={"dose": ["2", "3"]}) as model:  # as where level 1 is a factor's reference
        pm.Normal("effect", dims="dose")
    assert "the label 3" in read("effect[1] > 0", model).notes[0]


@pytest.mark.parametrize(
    ("statement", "fault", "words"),
    [
        ("sigam > 0", "sigam", "Did you mean sigma"),
        ("a > 0 & table[south] = 0", "south", "'north', 'far east'"),
        ("effect[0] < effect[3]", "3", "all labels or all positions"),
        ("a[0] = 0", "0", "at most 0"),
        ("table[] = 0", "]", "a label"),
        ("table[0 = 0", "[", "never closed"),
        ("a != 0", "!=", "against="),
        ("a > 0 or p > 0", "or", "no 'or'"),
        ("x|y = 0", "x", "no variable|backticks"),
        ("a >", " ", "ends"),
        ("a + 1", " ", "comparison"),
        ("", " ", "ends"),
        ("1 < 2", "1 < 2", "no variable"),
        ("y > 0", "y", "not a parameter"),
        ("a / 0 > 1", "0", "zero"),
        ("table > effect", "table > effect", "shapes"),
        ("a = 0 & a = 1", "a = 1", "contradicts"),
        ("print('a') > 0", "(", "no functions"),
        ("(" * 500 + "a > 0" + ")" * 500, "(", "deep"),
    ],
    ids=lambda value: value[:20],
)
def test_wording_points_at_the_fault_and_lists_the_names(model, statement, fault, words):
    with pytest.raises(InputError, match=words) as caught:
        pz.hypothesis(statement, model=model)
    _, shown, carets, names = str(caught.value).splitlines()
    assert "".join(c for c, mark in zip(shown + " ", carets, strict=False) if mark == "^") in (fault, "|")
    assert "a, `x|y`, table" in names


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("a > 1 & a < 0", "no probability"),
        ("a >= 0 & a <= 0", "no probability"),
        ("a = 0 & a > 0", "no probability"),
        ("a < p < `x|y` < a", "no probability"),
        ("a = p & a = p + 1", "no probability"),
        ("p > 1", "no probability"),
        ("z > 0", "no probability"),
        ("sigma = -1", "support"),
        ("k = 6", "support"),
        ("z = 1", "support"),
        ("shares[0] = shares[1] = 0.6", "sum to 1"),
        ("shares[0] = -0.1", "sum to 1"),
        ("k = 2.5", "whole numbers"),
        ("sigma = 0", "'y' has a parameter"),
        ("cubic = 0", "could not be solved"),
        ("a * `x|y` = 0", "could not be solved"),
        ("effect[1] = effect[2]", "infinite"),
        (0, "must be text"),
    ],
)
def test_wording_of_statements_that_have_no_answer(model, statement, words):
    with pytest.raises(InputError, match=words):
        pz.hypothesis(statement, model=model)


@pytest.mark.parametrize(
    "statement",
    [
        "m > 0",
        "m = 0",
        "sigma > 1",
        "m = b",
        "b > 0.1",
        "b > -100 + m",
        "mu > -100",
        "mu > -1e6",
        "mu = 0",
        "m > -1e9 & b > 0",
    ],
)
def test_wording_of_statements_that_rest_on_an_improper_prior(statement):
    with pm.Model() as model:
        m, sigma = pm.Flat("m"), pm.HalfFlat("sigma")
        pm.Potential("jeffreys", -pm.math.log(sigma))
        pm.Normal("y", pm.Normal("mu", m) + pm.Normal("b", 0, sigma), sigma, observed=[0.1, 0.5, 0.9])
    with pytest.raises(InputError, match="improper"):
        pz.hypothesis(statement, model=model, allow_improper=True)


@pytest.mark.parametrize(
    "statement",
    ["0 < a < p < 0.5 < sigma", "z[0] < z[1] < z[2]", "a > table[0] & table[0] > p", "-width < a < width"],
)
def test_every_point_of_a_restricted_model_meets_its_statement(model, statement):
    result = restricted(model, statement)
    pm.set_data({"width": 1e-3}, model=result.model)
    relations = read(statement, result.model).relations
    for point in probes(result.model)[:7]:
        assert all(values_at([relation.holds()], point)[0].all() for relation in relations)
    assert model["width"].get_value() == 0.5


@pytest.mark.parametrize(
    ("family", "argument"), [("HalfCauchy", "beta"), ("HalfStudentT", "sigma"), ("Exponential", "scale")]
)
def test_a_zero_scale_removes_the_scales_below_it(family, argument):
    with pm.Model() as model:
        arguments = {argument: pm.HalfCauchy("tau", 1)} | ({"nu": 3} if family == "HalfStudentT" else {})
        b = pm.Normal("b", 0, getattr(pm, family)("local", **arguments, shape=3))
        pm.Normal("y", b + pm.Normal("m"), observed=np.zeros(3))
    assert [rv.name for rv in restricted(model, "tau = 0").model.free_RVs] == ["m"]


def test_a_zero_scale_is_followed_through_products_and_elements():
    with pm.Model() as model:
        tau, local = pm.HalfNormal("tau"), pm.HalfCauchy("local", 1, shape=3)
        b = pm.Normal("b", 0, tau * local)
        c = pm.Normal("c", 1.0, pm.HalfNormal("scales", shape=2), shape=(3, 2))
        pm.Normal("y", b + c.sum(axis=1), observed=np.zeros(3))
    null = restricted(model, "tau = 0 & scales[0] = 0").model
    assert {rv.name: rv.type.shape for rv in null.free_RVs} == {"scales_free": (1,), "c_free": (3,)}
    b, c = values_at([null["b"], null["c"]], probes(null)[3])
    assert np.all(b == 0)
    assert np.all((c == 1) == [True, False])
