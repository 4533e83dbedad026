"""Estimators of log Z, as their users run them. Given a model's name, each returns a function of a seed."""

import logging
import math
import warnings

import known_models
import numpy as np
import peer_models
import pymc as pm
from scipy.special import logsumexp

import pymc_z as pz

MODELS = "regression", "pima", "eight_schools", "radon", "galaxies"
logging.getLogger("pymc").setLevel(logging.ERROR)


def built(name):
    return known_models.build(getattr(known_models, name))


def estimate_z(name):
    model = built(name)[0]
    return lambda seed: pz.estimate_z(model, random_seed=seed, progressbar=False).log_z


def sample_smc(name):
    """The defaults: 2,000 particles in each of two chains, one on each core. Their Z is averaged."""
    model = built(name)[0]

    def run(seed):
        with warnings.catch_warnings(action="ignore"):
            trace = pm.sample_smc(
                model=model, chains=2, cores=2, random_seed=seed, progressbar=False,
                compute_convergence_checks=False,
            )  # fmt: skip
        stages = trace.sample_stats["log_marginal_likelihood"].to_numpy()
        last = [
            np.nansum(np.hstack([np.ravel(s) for s in chain]).astype(float))
            for chain in stages.reshape(2, -1)
        ]
        return logsumexp(last) - math.log(2)

    return run


def blackjax_smc(name, particles=1000):
    """Adaptive tempering with HMC moves, as one jitted loop, with the moves tuned between temperatures."""
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import extend_params, resampling

    jax.config.update("jax_enable_x64", True)
    model = peer_models.for_jax(name)

    def step(carry):
        key, state, step_size, log_z = carry
        key, own = jax.random.split(key)
        covariance = jnp.cov(state.particles.T, aweights=state.weights)
        settings = {
            "step_size": step_size,
            "inverse_mass_matrix": covariance if len(covariance) < 20 else jnp.diag(covariance),
        }
        hmc = blackjax.hmc.build_kernel()
        smc = blackjax.adaptive_tempered_smc(
            model.log_prior,
            model.log_likelihood,
            lambda *arguments, **options: hmc(*arguments, **options, num_integration_steps=4),
            blackjax.hmc.init,
            extend_params(settings),
            resampling.systematic,
            target_ess=0.5,
            num_mcmc_steps=5,
        )
        state, info = smc.step(own, state)
        step_size *= jnp.exp(2 * (info.update_info.acceptance_rate.mean() - 0.7))
        return key, state, jnp.minimum(step_size, 0.6), log_z + info.log_likelihood_increment

    @jax.jit
    def anneal(key, x):
        start = key, blackjax.smc.tempered.init(x), 0.4 * x.shape[1] ** -0.25, 0.0
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, step, start)[-1]

    return lambda seed: float(
        anneal(jax.random.key(seed), model.draw(np.random.default_rng(seed), particles))
    )


def dynesty_static(name):
    """The static sampler, which its docs advise for evidences, with random walks where ellipsoids stall."""
    import dynesty

    model, sample = (
        peer_models.for_cube(name),
        "rwalk" if name in ("regression", "pima", "galaxies") else "auto",
    )

    def run(seed):
        rng, live = np.random.default_rng(seed), 500 if model.dim < 20 else 200
        with warnings.catch_warnings(action="ignore"):
            sampler = dynesty.NestedSampler(
                model.log_likelihood, model.from_cube, model.dim, nlive=live, rstate=rng, sample=sample
            )
            sampler.run_nested(print_progress=False)
        return float(sampler.results.logz[-1])

    return run


ESTIMATORS = {
    "pz.estimate_z": (estimate_z, "pymc_z"),
    "pm.sample_smc": (sample_smc, "pymc"),
    "BlackJAX": (blackjax_smc, "blackjax"),
    "dynesty": (dynesty_static, "dynesty"),
}
"""Each with the package that it needs."""
