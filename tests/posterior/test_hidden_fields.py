"""Energies that are not observed and have free parameters, against the forward algorithm and sums."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from posteriors import BARE, SHORT, assert_moments
from scipy import integrate, special, stats
from verdicts import codes, flagged

import pymc_z as pz

pytestmark = pytest.mark.usefixtures("python_backend")
QUIET = {"cores": 1, "progressbar": False, "random_seed": 1}
COUPLINGS = np.linspace(0.001, 1.999, 1000)


def path(size):
    return [(i, i + 1) for i in range(size - 1)]


def forward_backward(likelihoods):
    """For an Ising chain at each coupling: the log-likelihood, and each spin's probability of +1."""
    stay = special.expit(2 * COUPLINGS)[:, None]

    def passed(terms):
        belief, found, total = np.full((COUPLINGS.size, 2), 0.5), [], 0.0
        for term in terms:
            found.append(belief)
            belief = belief * term
            total, belief = total + np.log(belief.sum(axis=1)), belief / belief.sum(axis=1, keepdims=True)
            belief = stay * belief + (1 - stay) * belief[:, ::-1]
        return total, np.array(found)

    total, ahead = passed(likelihoods)
    joint = ahead * passed(likelihoods[::-1])[1][::-1] * likelihoods[:, None]
    return total, joint[..., 1] / joint.sum(axis=2)


def chain(noise, size=60):
    rng = np.random.default_rng(0)
    spins = np.cumprod(np.where(rng.random(size) < 0.85, 1, -1))
    with pm.Model() as model:
        s = pz.Ising("s", 0, pm.Uniform("J", 0, 2), edges=path(size))
        if noise == "normal":
            pm.Normal("y", s, 0.8, observed=(y := spins + rng.normal(0, 0.8, size)))
            return model, *forward_backward(stats.norm.pdf(y[:, None], [-1, 1], 0.8))
        pm.Bernoulli(
            "y", pm.math.switch(s > 0, 0.9, 0.1), observed=(y := (spins > 0) ^ (rng.random(size) < 0.1))
        )
        return model, *forward_backward(np.where(y[:, None], [0.1, 0.9], [0.9, 0.1]))


@pytest.fixture(scope="module")
def normal():
    return chain("normal")


def assert_sampled(draws, values, heights):
    p = special.softmax(heights)
    assert_moments(np.asarray(draws), p @ values, p @ (values - p @ values) ** 2)


@pytest.mark.parametrize(
    ("noise", "method"),
    [
        ("normal", "auto"),
        ("flips", "exchange"),
        pytest.param("flips", "auto", marks=pytest.mark.slow),
        pytest.param("normal", "exchange", marks=pytest.mark.slow),
    ],
)
def test_a_chain_matches_the_forward_algorithm(noise, method, normal):
    model, heights, ups = normal if noise == "normal" else chain(noise)
    idata = pz.sample_posterior(1500 if method == "exchange" else 600, method=method, model=model, **SHORT)
    assert idata.posterior.attrs["method"] == {"auto": "exact"}.get(method, method)
    assert_sampled(idata.posterior["J"], COUPLINGS, heights)
    spins, wanted = idata.posterior["s"].to_numpy(), ups @ special.softmax(heights)
    assert spins.dtype == np.int8
    for unit in np.argsort(np.abs(wanted - 0.5))[:5]:
        assert_moments(1.0 * (spins[..., unit] > 0), wanted[unit], wanted[unit] * (1 - wanted[unit]))
    assert idata.log_likelihood["y"].shape == idata.posterior_predictive["y"].shape == spins.shape


def test_a_chains_evidence_matches_the_forward_algorithm(normal):
    model, heights, _ = normal
    evidence = pz.estimate_z(model, **QUIET)
    assert evidence.log_z == pytest.approx(
        special.logsumexp(heights) - np.log(heights.size), abs=4 * evidence.se + 1e-5
    )


def test_a_chains_fit_matches_the_forward_algorithm(normal, tmp_path):
    model, heights, _ = normal
    fit, best = pz.fit("mle", model=model, **QUIET), heights.argmax()
    assert fit.params["J"] == pytest.approx(COUPLINGS[best], abs=0.002)
    assert fit.se["J"] == pytest.approx(0.002 / np.sqrt(-np.diff(heights, 2)[best - 1]), rel=0.01)
    fit.to_netcdf(tmp_path / "fit.nc")
    again = pz.load(tmp_path / "fit.nc", model=model)
    assert again.summary().equals(fit.summary())
    with pytest.raises(pz.PymcZError, match="hidden field"):
        again.log_likelihood([[1] * 60])


def test_a_likelihood_written_as_a_potential(caplog):
    caplog.set_level("INFO", "pymc")
    y = np.array([1.2, 0.8, 1.5, -0.9, -1.4, -0.3])
    with pm.Model():
        pm.Potential("y", (y * pz.Ising("s", 0, pm.Uniform("J", 0, 2), edges=path(6))).sum())
        idata = pz.sample_posterior(600, discard_tuned_samples=False, **SHORT)
    assert_sampled(idata.posterior["J"], COUPLINGS, forward_backward(np.exp(np.outer(y, [-1, 1])))[0])
    assert set(idata.warmup_posterior) == {"J", "s"}
    assert "NUTS: [J, with s summed out]" in caplog.text


@pytest.mark.slow
def test_a_couplings_inclusion_matches_the_forward_algorithm():
    model, heights, _ = chain("normal", 6)
    y = model.rvs_to_values[model["y"]].eval()
    without = np.log(stats.norm.pdf(y[:, None], [-1, 1], 0.8).mean(axis=1)).sum()
    found = pz.inclusion(["J"], model=model, **QUIET).table.loc["J"]
    wanted = special.logsumexp(heights) - np.log(heights.size) - without
    assert found["log_bf"] == pytest.approx(wanted, abs=4 * found["log_bf_se"] + 1e-5)


def test_a_field_whose_parameters_are_observed_variables():
    z = np.array([1.2, 0.8, 1.5, -0.9, -1.4, -0.3])
    with pm.Model():
        s = pz.Ising("s", pm.Normal("z", pm.Normal("mu"), observed=z), COUPLINGS[200], edges=path(6))
        pm.Normal("y", s, observed=z)
        spins = pz.sample_posterior(600, method="exchange", **SHORT, **BARE).posterior["s"].to_numpy()
    p = forward_backward(np.exp(np.outer(2 * z, [-1, 1])))[1][5, 200]
    assert_moments(1.0 * (spins[..., 5] > 0), p, p * (1 - p))


def test_a_coupling_at_its_bound_has_no_error():
    with pm.Model(), flagged("no_estimate"):
        s = pz.Ising("s", 0, pm.Uniform("J", 0, 2), edges=path(6))
        pm.Normal("y", s, 0.3, observed=[1, -1] * 3)
        fit = pz.fit("mle", **QUIET)
    assert fit.se["J"] == np.inf


def blurred(declare):
    """Three levels on a ring, seen through sums of neighbours, with the coupling in the likelihood too."""
    states = np.array(list(itertools.product(range(3), repeat=5)))
    y, agree = np.array([0.2, 0.1, 1.9, 4.2]), (states == np.roll(states, 1, 1)).sum(axis=1)
    with pm.Model() as model:
        s = declare(J := pm.Uniform("J", 0, 2))
        pm.Normal("y", s[1:] + s[:-1], 0.3 + J / 2, observed=y)
    J = COUPLINGS[:, None]
    terms = stats.norm.logpdf(y, states[:, 1:] + states[:, :-1], 0.3 + J[..., None] / 2).sum(axis=2)
    return model, special.logsumexp(special.log_softmax(J * agree, axis=1) + terms, axis=1)


def potts(J):
    return pz.Potts("s", 0, J, levels=3, edges=[*path(5), (4, 0)])


def general(J):
    return pz.Energy(
        "s", J, energy=lambda s, J: -J * pt.eq(s, s[[4, 0, 1, 2, 3]]).sum(), support=range(3), shape=5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declare", "method"), [(potts, "exchange"), (general, "exchange"), (potts, "swept")]
)
def test_a_likelihood_that_joins_units(declare, method, monkeypatch):
    model, heights = blurred(declare)
    if method == "swept":
        monkeypatch.setattr("pymc_z.normalising.hidden.marginal", lambda model: None)
    idata = pz.sample_posterior(1000, method=method.replace("swept", "exact"), model=model, **SHORT, **BARE)
    assert_sampled(idata.posterior["J"], COUPLINGS, heights)


def quartic(shape):
    """Independent elements with the density exp(-a x⁴) / Z, under normal noise."""
    y, a = np.random.default_rng(0).normal(0, 1.2, shape), np.linspace(0.1, 3, 300)
    with pm.Model() as model:
        x = pz.Energy("x", pm.Uniform("a", 0.1, 3), energy=lambda x, a: a * (x**4).sum(), shape=shape)
        pm.Normal("y", x, 0.5, observed=y)
    x = np.linspace(-6, 6, 601)
    seen = special.softmax(-a[:, None] * x**4, axis=1) @ stats.norm.pdf(y.ravel(), x[:, None], 0.5)
    return model, a, np.log(seen).sum(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "method"), [(1, "exact"), (6, "exchange")])
def test_a_continuous_field(shape, method):
    model, a, heights = quartic(shape)
    idata = pz.sample_posterior(1000, model=model, target_accept=0.9, **SHORT, **BARE)
    assert idata.posterior.attrs["method"] == method
    assert_sampled(idata.posterior["a"], a, heights)


@pytest.mark.slow
def test_a_continuous_fields_evidence():
    model, a, heights = quartic(2)
    evidence = pz.estimate_z(model, **QUIET)
    assert evidence.log_z == pytest.approx(
        np.log(integrate.simpson(np.exp(heights), x=a) / 2.9), abs=4 * evidence.se
    )


def dense():
    with pm.Model() as model:
        pm.Normal("y", pz.Ising("s", 0, pm.Uniform("J", 0, 0.02), shape=30), 1, observed=np.zeros(30))
    return model


@pytest.mark.parametrize(
    "call",
    [
        lambda: pm.sample(progressbar=False),
        lambda: pz.sample_chains(progressbar=False),
        lambda: pz.fit("mle", progressbar=False),
        lambda: pz.fit("pseudolikelihood", progressbar=False),
        lambda: pz.estimate_z(progressbar=False),
        pz.normalised_model,
    ],
)
def test_wording_of_refusals_names_only_the_call_that_works(call):
    with dense(), pytest.raises(pz.PymcZError, match=r"Use pz\.sample_posterior") as caught:
        call()
    assert not any(name in str(caught.value) for name in ("pz.fit", "pz.estimate_z", "pz.normalised_model"))


def test_short_inner_chains_are_reported():
    with pm.Model(), flagged("short_inner_chains") as problems:
        s = pz.Energy(
            "s",
            pm.Uniform("J", 1, 2),
            energy=lambda s, J: -J * (s[1:] * s[:-1]).sum(),
            support="spin",
            shape=30,
        )
        pm.Normal("y", s, 1, observed=np.ones(30))
        pz.sample_posterior(50, **SHORT | {"tune": 20}, method="exchange", inner_steps=1, **BARE)
    assert "short_inner_chains" in codes(problems)


def test_a_field_with_a_known_coupling_is_swept():
    y = np.random.default_rng(0).normal(0.3, 1, 20)
    with pm.Model():
        pm.Normal("y", pz.Ising("s", 0, COUPLINGS[200], edges=path(20)), 1, observed=y)
        spins = pz.sample_posterior(500, **SHORT, **BARE).posterior["s"].to_numpy()
    p = forward_backward(stats.norm.pdf(y[:, None], [-1, 1]))[1][3, 200]
    assert_moments(1.0 * (spins[..., 3] > 0), p, p * (1 - p))


def test_a_trace_too_large_to_hold_is_refused():
    with dense(), pytest.raises(pz.PymcZError, match="GB"):
        pz.sample_posterior(10**8)


def test_a_noisy_log_likelihood_leaves_the_posterior_reliable(monkeypatch):
    monkeypatch.setattr("pymc_z.diagnostics.thresholds.LOG_LIKELIHOOD_ERROR", 0.0)
    monkeypatch.setattr("pymc_z.normalising.rules.QUICK", 0)
    with pm.Model():
        rows = np.random.default_rng(0).choice([-1, 1], (50, 4))
        pz.Ising("s", 0, pm.Normal("J"), observed=rows)
        idata = pz.sample_posterior(200, **SHORT | {"tune": 100}, posterior_predictive=False)
    assert not idata.posterior.attrs["problems"]
    assert idata.log_likelihood.attrs["problem_codes"] == "imprecise"
