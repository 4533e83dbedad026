"""The groups that ArviZ's model checks need: the pointwise log-likelihood, and predictive draws."""

from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, quiet
from pymc_z.fitting.discrete import gaps
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.graph.copies import without_initvals
from pymc_z.graph.energy_ops import is_marked
from pymc_z.normalising.model import is_summed, normalised
from pymc_z.posterior.centre import Centre
from pymc_z.posterior.ratios import Ratios, log_z_by_row
from pymc_z.posterior.sampler import Run, pooled
from pymc_z.posterior.simulator import Simulator
from pymc_z.results import traces
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats

_TOTAL_SE, _BUDGET = 0.5, 30_000_000


def by_pymc(
    trace: compat.Trace, model: pm.Model, names: list[str], groups: list[str], rng: np.random.Generator
) -> dict[str, xr.Dataset]:
    """For these observed variables, whose likelihoods in ``model`` are the true ones."""
    found, options = {}, {"model": model, "var_names": names, "progressbar": False}
    if names and "log_likelihood" in groups:
        bare = options | {"model": without_initvals(lambda view: view, model)}  # PyMC 6 copies it
        found["log_likelihood"] = pm.compute_log_likelihood(trace, extend_inferencedata=False, **bare)
    if names and "posterior_predictive" in groups:
        only_energies = all(map(is_marked, model.potentials))  # whose draws are in the trace
        try:
            with quiet(message="The effect of Potentials") if only_energies else nullcontext():
                drawn = pm.sample_posterior_predictive(trace, random_seed=rng, **options)
            found["posterior_predictive"] = compat.trace_groups(drawn)["posterior_predictive"]
        except InputError:  # the posterior itself must not be lost
            cause = "The trace has no posterior_predictive: at some draws, mass lies beyond the nodes."
            warn_unreliable([Problem("missed_mass", cause, "Keep the priors from such values.")])
    return found


class Normaliser:
    """Ratios of Z to that at ``theta``, and that Z itself once it is asked for."""

    def __init__(self, simulator: Simulator, theta: Floats, rng: np.random.Generator) -> None:
        self.ratios = Ratios(simulator, theta, 16, rng)
        self.at_the_fit = cache(partial(log_z_by_row, simulator, theta, _TOTAL_SE, _BUDGET, True, rng))

    def log_z(self) -> float:
        return float(self.at_the_fit()[0][0])


def with_the_others(
    own: dict[str, xr.Dataset], name: str, run: Run, rng: np.random.Generator
) -> dict[str, xr.Dataset]:
    """The groups of the energy ``name``, joined by those of the other observed variables."""
    names = [rv.name for rv in run.model.observed_RVs if rv.name != name]
    others = by_pymc(run.trace, run.model, names, list(own), rng)
    return {key: group.merge(others.get(key, {}), combine_attrs="override") for key, group in own.items()}


def around(
    centre: Centre,
    run: Run,
    groups: list[str],
    rng: np.random.Generator,
    simulator: Simulator | None = None,
    known: Normaliser | None = None,
) -> dict[str, xr.Dataset]:
    """For a run that began from a point fit, and never computed Z."""
    problem, model = centre.problem, centre.problem.model
    if is_summed(model):
        return by_pymc(
            run.trace, normalised(model)[0].model, [rv.name for rv in model.observed_RVs], groups, rng
        )
    thetas = problem.space.from_natural(pooled(run.trace, model), None)
    if run.problems or simulator is None:  # a run with problems may have simulated badly
        simulator, known = Simulator.untuned(problem, rng), None
        simulator.fit_length([_central(thetas)], centre.axes, rng)
    chains = compat.trace_groups(run.trace)["posterior"].sizes["chain"]
    own, run.caveats = _by_simulation(
        simulator, known, thetas.reshape(chains, -1, thetas.shape[1]), groups, rng
    )
    return with_the_others(own, problem.name, run, rng)


def _by_simulation(
    simulator: Simulator,
    known: Normaliser | None,
    thetas: Floats,
    groups: list[str],
    rng: np.random.Generator,
) -> tuple[dict[str, xr.Dataset], list[Problem]]:
    """For the energy itself, at ``thetas``, (chain, draw, dim). With the problems of its Z.

    A ``known`` normaliser has been searched for phases already.
    """
    found: dict[str, xr.Dataset] = {}
    problems: list[Problem] = []
    problem, flat = simulator.problem, thetas.reshape(-1, thetas.shape[2])

    def dataset(values: Any) -> xr.Dataset:
        by_chain = np.reshape(values, thetas.shape[:2] + np.shape(values)[1:])
        return traces.dataset({problem.name: by_chain}, problem.model)

    if "log_likelihood" in groups:
        normaliser = known or Normaliser(simulator, _central(flat), rng)
        ratios, (log_z, se, problems) = normaliser.ratios, normaliser.at_the_fit()
        clear, missed = (flat, []) if known else ratios.add_phases(flat, normaliser.log_z)
        ratios.spread_over(clear)
        progress.stage("Computing the log-likelihood", len(flat))
        result, problems = ratios.log_likelihoods(flat), problems + missed
        pointwise = result.pointwise - log_z
        if isinstance(problem, DiscreteProblem) and problem.gaps is not None:
            own = gaps.completions_for(problem, values := problem.parameters.at(_central(flat)), rng)
            for row, theta in zip(pointwise, flat, strict=True):
                limits.check()
                row += own.lifts(problem.parameters.at(theta))
            se, problems = float(np.hypot(se, own.error(values))), problems + gaps.of_draws(own, values)
        found["log_likelihood"] = dataset(pointwise)
        se = float(np.sqrt(se**2 + np.median(result.variances + result.errors**2)))
        found["log_likelihood"].attrs["se"] = se
        if se > thresholds.LOG_LIKELIHOOD_ERROR:
            cause = f"Its sum over the rows is uncertain by {se:.2g}, and so is any elpd from it."
            remedy = "Allow for that, or use method='exact' if Z can be summed."
            problems.append(Problem("imprecise", cause, remedy, se, thresholds.LOG_LIKELIHOOD_ERROR))
    if "posterior_predictive" in groups:
        progress.stage("Drawing from the posterior predictive", len(flat))
        draws = np.empty((len(flat), *problem.x.shape), problem.op.inputs[0].dtype)
        for i, theta in enumerate(flat):
            u = simulator.data(problem.parameters.at(theta), rng, 2)
            draws[i] = problem.support.from_real(u).reshape(problem.x.shape)
            progress.advance(1)
        found["posterior_predictive"] = dataset(draws)
    return found, problems


def _central(thetas: Floats) -> Floats:
    """The mean of a posterior whose modes differ in sign, or curve, may be far from all its draws."""
    mean, spread = thetas.mean(axis=0), thetas.std(axis=0) + 1e-300
    distances = np.sum(((thetas - mean) / spread) ** 2, axis=1)
    return mean if distances.min() > 2 else thetas[np.argmin(distances)]
