"""Bambi models and their traces, against closed forms and against Bambi's own arithmetic."""

import gc
import inspect
import math
import subprocess
import sys
from copy import deepcopy
from weakref import ref

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from bambi_cases import DATA, QUIET, assert_right, gaussian_log_z
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from scipy import stats
from verdicts import flagged

import pymc_z as pz
from pymc_z import compat
from pymc_z.graph.formulas import FormulaTerm, terms_of
from pymc_z.graph.space import Space, model_in_use
from pymc_z.results import traces

UNIT = bmb.Prior("Normal", mu=0, sigma=1)
MIXED = "y ~ x + (1|g)"
# Under Bambi's own wide prior on the scale of six groups, Hamiltonian chains diverge.
NARROW = {"1|g": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=0.5))}


def aliased():
    model = bmb.Model(MIXED, DATA)
    model.set_alias({"Intercept": "a", "x": "b", "1|g": "u", "sigma": "s", "mu": "m", "y": "outcome"})
    return model


def with_hsgp():
    if "drop_first" not in inspect.signature(pm.gp.HSGP).parameters:
        pytest.skip("Bambi cannot build an HSGP on this version of PyMC")
    return bmb.Model("y ~ x + hsgp(z, m=4, c=1.5)", DATA)


# Where two axes are equally long, a wrong order of dims raises no error.
KINDS = {
    "mixed": lambda: bmb.Model(MIXED, DATA),
    "slopes": lambda: bmb.Model("y ~ x * f + (x + f|pair)", DATA),
    "centred groups": lambda: bmb.Model("y ~ x + (f|pair)", DATA, noncentered=False),
    "uncentred predictors": lambda: bmb.Model(MIXED, DATA, center_predictors=False),
    "no intercept": lambda: bmb.Model("y ~ 0 + f + x", DATA),
    "distributional": lambda: bmb.Model(bmb.Formula(MIXED, "sigma ~ z + (1|g)"), DATA),
    "categorical": lambda: bmb.Model("choice ~ z + f + (1|pair)", DATA, family="categorical"),
    "multinomial": lambda: bmb.Model("c(n, k, m) ~ z + f", DATA, family="multinomial"),
    "cumulative": lambda: bmb.Model("grade ~ z + (1|g)", DATA, family="cumulative"),
    "stopping": lambda: bmb.Model("grade ~ z", DATA, family="sratio"),
    "aliases": aliased,
    "offset": lambda: bmb.Model("n ~ z + offset(w)", DATA, family="poisson"),
    "spline": lambda: bmb.Model("y ~ bs(x, df=4)", DATA),
    "hsgp": with_hsgp,
    "horseshoe": lambda: bmb.Model("y ~ x + f", DATA, priors={"f": bmb.Prior("Horseshoe")}),
    "potential": lambda: bmb.Model("y ~ x", DATA, potentials=[("Intercept", lambda a: -(a**2))]),
}


def values_of(model, free):
    """Every variable at these values of the free ones, by PyTensor's Python code."""
    inputs = set(ancestors(model.deterministics, model.free_RVs))
    given = {model[name]: pt.as_tensor(value) for name, value in free.items() if model[name] in inputs}
    outputs = graph_replace(model.deterministics, given, strict=False)
    found = pm.pytensorf.compile([], outputs, mode="FAST_COMPILE")()
    return free | {v.name: value for v, value in zip(model.deterministics, found, strict=True)}


def stacked(points):
    return {name: np.stack([point[name] for point in points])[None] for name in points[0]}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_twin_and_its_traces_mean_what_bambis_do(kind, python_backend):
    model = KINDS[kind]()
    text, twin = str(model), model_in_use(model)
    assert (model.built, model.backend, str(model)) == (False, None, text)
    model.build()
    own, rng = model.backend.model, np.random.default_rng(0)
    assert model_in_use(model) is twin
    start = own.initial_point()
    shapes = [start[value.name].shape for value in map(own.rvs_to_values.get, own.free_RVs)]
    points = [[np.sort(np.atleast_1d(rng.uniform(0.1, 0.6, s))).reshape(s) for s in shapes] for _ in range(3)]
    theirs, ours = (
        stacked([values_of(m, dict(zip([rv.name for rv in m.free_RVs], p, strict=True))) for p in points])
        for m in (own, twin)
    )
    assert [rv.name.removesuffix("_centred") for rv in twin.free_RVs] == [rv.name for rv in own.free_RVs]
    log_p = [
        m.logp().eval(dict(zip(map(m.rvs_to_values.get, m.free_RVs), points[0], strict=True)))
        for m in (own, twin)
    ]
    assert log_p[0] == pytest.approx(log_p[1], rel=1e-12)

    parameters = [c.alias or c.name for c in compat.bambi_parameters(model).values() if hasattr(c, "terms")]
    raw = compat.make_trace({"posterior": traces.dataset(theirs, own).drop_vars(parameters)})
    fitted, whole = (model.backend._clean_results(deepcopy(raw), omit, False) for omit in (True, False))
    written = compat.make_trace({"posterior": traces.dataset(ours, twin)})
    assert set(written.posterior.data_vars) == set(fitted.posterior.data_vars)
    for name, array in fitted.posterior.data_vars.items():
        assert written.posterior[name].dims == array.dims
        np.testing.assert_allclose(written.posterior[name], array)
    wanted = {rv.name: ours[rv.name].shape[2:] for rv in twin.free_RVs}
    for trace in raw, fitted, whole, written:
        for name, array in traces.posterior_draws(trace, twin, wanted).items():
            np.testing.assert_allclose(array, ours[name])
    for term in terms_of(twin):
        zeroed = {name: ours[name][0, 0] * (name != term.variable) for name in wanted}
        if kind == "centred groups" and "|" in term.name:
            assert term.variable == f"{term.name}_sigma"
        else:
            assert not np.any(values_of(twin, zeroed)[term.name])


def test_terms_know_what_they_need():
    assert terms_of(model_in_use(bmb.Model("y ~ x * f + (x|g)", DATA))) == [
        FormulaTerm("x", "x"),
        FormulaTerm("f", "f"),
        FormulaTerm("x:f", "x:f", ("x", "f")),
        FormulaTerm("1|g", "1|g_sigma"),
        FormulaTerm("x|g", "x|g_sigma", ("x", "1|g")),
    ]
    without_x = pm.do(model_in_use(bmb.Model("y ~ x * z", DATA)), {"x": 0.0})
    assert terms_of(without_x) == [FormulaTerm("z", "z"), FormulaTerm("x:z", "x:z", ("z",))]
    assert terms_of(pm.Model()) == []


@pytest.fixture(scope="module")
def mixed():
    model = bmb.Model(MIXED, DATA, priors=NARROW)
    return model, pz.estimate_z(model, **QUIET)


def test_the_evidence_of_a_mixed_model(mixed):
    model, evidence = mixed
    assert_right(evidence, gaussian_log_z(model))
    rows = ["Intercept", "sigma", "x", "1|g_sigma", *(f"1|g[{group}]" for group in "abcdef")]
    assert list(az.summary(evidence.idata).index) == rows
    assert not model.built


def test_predictions_from_the_evidence_have_the_posterior_mean():
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7, "x": UNIT, "Intercept": UNIT})
    trace, new = pz.estimate_z(model, **QUIET).idata, pd.DataFrame({"x": [48.0, 53.0]})
    design = np.column_stack([np.ones(len(DATA)), DATA.x - DATA.x.mean()])
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.eye(2))
    rows = np.column_stack([np.ones(2), new.x - DATA.x.mean()])
    expected = rows @ covariance @ design.T @ DATA.y / 0.49
    found = model.predict(trace, data=new, kind="response", inplace=False).posterior["mu"]
    errors = np.sqrt(np.diag(rows @ covariance @ rows.T) / 1000)  # resampled draws are worth at least half
    assert np.all(np.abs(found.mean(["chain", "draw"]) - expected) < 4.5 * errors)


def test_a_trace_laid_out_as_bambis_is_bridged(mixed):
    model, _ = mixed
    trace = pz.sample_chains(1000, chains=4, model=model, **QUIET)
    assert "1|g_offset" not in trace.posterior
    assert_right(pz.estimate_z(model, idata=trace, **QUIET), gaussian_log_z(model))


@pytest.mark.slow
@pytest.mark.parametrize("omit_offsets", [True, False])
def test_bambis_own_trace_is_bridged(omit_offsets):
    model = bmb.Model(MIXED, DATA, priors=NARROW)
    trace = model.fit(1000, chains=2, cores=1, omit_offsets=omit_offsets, target_accept=0.95, **QUIET)
    before = deepcopy(trace)
    for given in model, model.backend.model:
        assert_right(pz.bridge(given, idata=trace, **QUIET), gaussian_log_z(model))
    assert trace.posterior.identical(before.posterior)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_bambi_predicts_from_the_evidence(kind):
    """At each draw, Bambi's arithmetic on what it reads must give what PyMC's graph does."""
    model = KINDS[kind]()
    twin, evidence = model_in_use(model), pz.estimate_z(model, target_se=0.05, **QUIET)
    trace = compat.make_trace({"posterior": compat.trace_groups(evidence.idata)["posterior"].isel(draw=[0])})
    shapes = {slot.name: slot.shape for slot in Space(twin, integrable=False).natural}
    draw = {name: array[0, 0] for name, array in traces.posterior_draws(trace, twin, shapes).items()}
    parent = compat.bambi_parameters(model)[model.family.likelihood.parent]
    found = model.predict(trace, data=DATA, inplace=False).posterior[parent.alias or parent.name][0, 0]
    if kind not in ("cumulative", "stopping"):  # there PyMC's variable is not the probability
        np.testing.assert_allclose(found, values_of(twin, draw)[found.name], atol=1e-8)
    model.predict(evidence.idata, kind="response")


def test_new_priors_and_aliases_are_followed():
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7})
    twins = [model_in_use(model)]
    for width in 1, 3:
        model.set_priors({"x": bmb.Prior("Normal", mu=0, sigma=width)})
        twins.append(model_in_use(model))
        assert_right(pz.exact(model, **QUIET), gaussian_log_z(model))
        model.build()
        assert model_in_use(model) is twins[-1]
    model.set_alias({"x": "slope"})
    assert "slope" in model_in_use(model).named_vars
    assert len(set(twins)) == 3


def test_priors_of_the_users_own_making():
    positive = bmb.Prior("Own", dist=lambda name, **dims: pm.Truncated(name, pm.Cauchy.dist(0, 1), 0, **dims))
    priors = {"x": positive, "bs(z, df=4)": UNIT}
    model = bmb.Model("pair ~ x + bs(z, df=4)", DATA, family="bernoulli", priors=priors)
    model.set_priors({"Intercept": UNIT})
    assert [term.name for term in terms_of(model_in_use(model))] == list(priors)


def test_a_model_in_context_is_left_alone():
    with pm.Model() as outer:
        assert "Intercept" in model_in_use(bmb.Model("y ~ x", DATA)).named_vars
    assert not outer.named_vars
    assert not outer.coords


def test_what_was_added_to_the_built_model_counts():
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7})
    model.build()
    with model.backend.model:
        before = pz.exact(**QUIET)
        pm.Normal("other", observed=1.0)
    assert_right(pz.exact(model, **QUIET), before.log_z + stats.norm.logpdf(1))


def test_a_constraint_among_the_potentials():
    positive = [("x", lambda slope: pt.switch(slope > 0, 0, -np.inf))]
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7}, potentials=positive)
    with flagged("ambiguous_constraint"):
        as_data = pz.estimate_z(model, **QUIET)
    assert_right(pz.estimate_z(model, prior=["pot_0"], **QUIET), as_data.log_z + math.log(2))


def test_the_backend_model_stands_for_its_bambi_model():
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7})
    model.build()
    direct, through = (pz.exact(given, **QUIET) for given in (model, model.backend.model))
    assert direct.idata.posterior.equals(through.idata.posterior)

    alone, trace = pm.model.fgraph.clone_model(model.backend.model), direct.idata
    evidence = pz.exact(alone, **QUIET)
    assert evidence.log_z == pytest.approx(direct.log_z)
    assert "Intercept" not in evidence.idata.posterior
    with pytest.raises(pz.PymcZError, match=r"bambi\.Model itself"):
        pz.bridge(alone, idata=trace, **QUIET)


def test_the_trace_of_another_formula_is_refused(mixed):
    with pytest.raises(pz.PymcZError, match="no draws of 'z'"):
        pz.bridge(bmb.Model("y ~ z + (1|g)", DATA), idata=mixed[1].idata, **QUIET)


def test_chains_keep_what_is_asked_for(mixed):
    trace = pz.sample_chains(5, tune=5, chains=2, var_names=["mu", "Intercept"], model=mixed[0], **QUIET)
    assert set(trace.posterior.data_vars) == {"mu", "Intercept"}


def test_an_approximation_and_a_step_method(python_backend):
    model = bmb.Model("y ~ x", DATA, priors={"sigma": 0.7})
    with pytest.raises(pz.PymcZError, match=r"build\(\)"):
        pz.MALA(model=model)
    approximation = model.fit(inference_method="vi", n=5, **QUIET)
    bound = pz.elbo(model, reference=approximation, **QUIET)
    assert bound.value < gaussian_log_z(model)
    point = model.backend.model.initial_point()
    assert pz.MALA(model=model).step(point)[0].keys() == point.keys()


def test_the_twin_goes_with_its_model():
    twin = ref(model_in_use(bmb.Model("y ~ x", DATA)))
    gc.collect()
    gc.collect()
    assert twin() is None


@pytest.mark.slow
def test_bambi_is_not_imported_for_other_models():
    program = (
        "import sys, pymc as pm, pymc_z as pz\n"
        "with pm.Model():\n    pm.Normal('y', pm.Normal('x'), observed=1.0)\n    pz.exact()\n"
        "assert 'bambi' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
