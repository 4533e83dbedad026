"""`sample_posterior` for a family with `Sufficient` statistics."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.limits import of_limit, of_skipped_checks
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError, quoted
from pymc_z.evidence.by_statistics import METHOD
from pymc_z.fitting.by_statistics import Likelihood
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.graph.copies import parameters_of, without_energies
from pymc_z.graph.space import Space
from pymc_z.montecarlo.exponential.chain import MEMORY, simulate
from pymc_z.montecarlo.weights import effective_size, resample, spread_sample
from pymc_z.posterior import extras
from pymc_z.posterior.centre import problem_of
from pymc_z.posterior.reweighted import FINEST, Design, Observed, Reweighted, family_of, observed_in
from pymc_z.posterior.sampler import EXCHANGE_SHARE, Run, Sampler, picked, pooled
from pymc_z.posterior.statistics_exchange import StatisticsExchange
from pymc_z.results import traces
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats, Integers

_MOST_DIMENSIONS = 30  # of the whole model; importance sampling fails in many more
_STEPS, _MOST_STEPS = 1e8, 1e9  # for as many effective draws as were asked for; and for the fewest
_FEWEST_SUPPORTED = 4 * thresholds.FEWEST_EFFECTIVE
_OTHER_CHAINS = 0.06  # a phase's mass need only be known to within a small part of its steep rise
_LOG_Z_SE, _FORGETTING = 0.05, 6


def method_for(model: pm.Model) -> str | None:
    """That which "auto" takes, if the model's energy has statistics."""
    if family_of(model) is None:
        return None
    space = Space(model, integrable=False, fitting=True)
    return METHOD if space.dim <= _MOST_DIMENSIONS else "exchange"


@dataclass(frozen=True, eq=False)
class _Extras:
    """``thetas`` are (chain, draw, statistics)."""

    observed: Observed
    design: Design
    thetas: Floats

    def __call__(self, run: Run, wanted: list[str], rng: np.random.Generator) -> dict[str, xr.Dataset]:
        groups = {}
        if "log_likelihood" in wanted:
            values, se = self._log_likelihoods()
            groups["log_likelihood"] = self._dataset(values, run.model).assign_attrs(se=se)
        if "posterior_predictive" in wanted:
            groups["posterior_predictive"] = self._dataset(self._predictions(rng), run.model)
        return extras.with_the_others(groups, self.observed.name, run, rng)

    def _dataset(self, values: Any, model: pm.Model) -> xr.Dataset:
        by_chain = np.reshape(values, self.thetas.shape[:2] + np.shape(values)[1:])
        return traces.dataset({self.observed.name: by_chain}, model)

    def _log_likelihoods(self) -> tuple[Floats, float]:
        """With the error of their sum over the rows."""
        design, thetas, se = self.design, np.concatenate(self.thetas), 0.0
        if design.pool.chains:
            design.pool.anchor()
            steps = max(_STEPS / 4, design.pool.fewest_steps)
            design.surface = surface = design.pool.refined(design.error_of_evidence, _LOG_Z_SE, steps)
            se = math.sqrt(np.mean(np.sum(design.errors(surface) ** 2, axis=1)))
            if design.is_wide:  # the normal curve and the draws err in different ways
                se = math.hypot(
                    se, design.rows * np.std(surface.atoms(design.thetas) - design.log_z(0)(design.thetas))
                )
        statistics = np.array(list(map(self.observed.family.statistics, self.observed.states)))
        return thetas @ statistics.T - design.log_z(FINEST)(thetas)[:, None], se

    def _predictions(self, rng: np.random.Generator) -> Any:
        """Each starts in a phase drawn by its share of Z."""
        family, design, thetas = self.observed.family, self.design, np.concatenate(self.thetas)
        progress.stage("Drawing from the posterior predictive", len(thetas))
        chains, rows = design.pool.chains, []
        far = [chain for chain in chains if chain.phase and not chain.on_a_path]
        shares = design.surface.far_share(thetas) if design.surface else np.zeros(len(thetas))
        states = copy.deepcopy(self.observed.states)
        for theta, share in zip(thetas, shares, strict=True):
            for row, state in enumerate(states):
                if not chains:
                    limits.check()
                    state = family.draw_if_independent(theta, rng)
                elif far and rng.random() < share:
                    chain = far[np.argmax([own.log_z + (theta - own.theta) @ own.mean for own in far])]
                    simulate(
                        family,
                        state := copy.deepcopy(chain.state),
                        theta[None],
                        _FORGETTING * chain.steps,
                        rng,
                    )
                elif not chains[0].holds(
                    simulate(family, state, theta[None], _FORGETTING * chains[0].steps, rng)
                )[0]:
                    states[row] = copy.deepcopy(self.observed.states[row])
                rows.append(family.row_of(state))
            progress.advance(1)
        return np.reshape(rows, (len(thetas), len(states), *np.shape(rows[0])))


def by_exchange(model: pm.Model, sampler: Sampler) -> Run:
    """The draws are thinned afterwards, for other phases."""
    observed, rest, problem = observed_in(model), without_energies(model), problem_of(model)
    assert isinstance(problem, DiscreteProblem)
    with sampler.working():
        likelihood = Likelihood(problem, sampler.rng)
        x, is_reached = likelihood.climb(likelihood.start(likelihood.first(None, [])), [])
        design = Design(likelihood.pool, problem.n)
        design.is_reached = is_reached
        root = likelihood.posterior_root(design.pool.centre.quadratic(), x)
    pool, sweep, slots = design.pool, observed.family.sweep, problem.space.slots
    steps = sampler.inner_steps * sweep if sampler.inner_steps else _FORGETTING * pool.centre.steps
    values = [rest.rvs_to_values[rest[s.name]] for s in slots if problem.parameters.moving[s.span].any()]
    spans, space = {slot.name: slot.span for slot in slots}, Space(rest, integrable=False)
    order = np.r_[tuple(spans[slot.name] for slot in space.slots)]  # a copy may list its variables otherwise
    step = StatisticsExchange(
        values, model=rest, observed=observed, centre=x[order], root=root[order], steps=steps
    )
    with limits.share(EXCHANGE_SHARE):
        trace = sampler.sample(rest, sampler.initvals or problem.space.point(x), step=step)
    to_thetas = space.natural_function(parameters_of(rest[observed.name]))[0]
    with limits.lifted():
        thetas = to_thetas(space.from_natural(pooled(trace, rest), None))[1]
    draws = compat.trace_groups(trace)["posterior"].sizes["draw"]
    picks = np.arange(len(thetas)).reshape(-1, draws)
    try:
        with sampler.working():
            picks, problems = _checked(design, thetas, picks, steps)
    except limits.LimitReached:
        problems = of_skipped_checks("The inner chains and the other phases have not been checked.")
    attrs = {"inner_steps": math.ceil(steps / sweep)}
    return Run(picked(trace, picks % draws), rest, problems, attrs, _Extras(observed, design, thetas[picks]))


def _checked(design: Design, thetas: Floats, picks: Integers, steps: int) -> tuple[Integers, list[Problem]]:
    """Each chain's draws, resampled in order if another phase rules some out."""
    kept = picks
    for _ in range(4):
        is_changed = design.cover(spread_sample(thetas[kept.ravel()], 1024))
        assert design.surface
        log_weights = design.rows * np.log1p(-np.minimum(design.surface.far_share(thetas), 1 - 1e-16))
        if log_weights.min() < -0.01:
            kept = np.array([own[resample(log_weights[own], own.size, design.rng)] for own in picks])
        if not is_changed:
            break
    pool = design.pool
    typical = np.median([chain.steps for chain in pool.chains if not (chain.phase or chain.on_a_path)])
    if (left := MEMORY ** (steps / typical)) < thresholds.INNER_CORRELATION:
        return kept, design.problems()
    cause = f"The inner chains are too short: they keep a correlation of about {left:.2f} with the data."
    remedy = f"Pass inner_steps={math.ceil(_FORGETTING * typical / pool.family.sweep)}."
    short = Problem("short_inner_chains", cause, remedy, left, thresholds.INNER_CORRELATION)
    return kept, [*design.problems(), short]


def by_reweighting(model: pm.Model, sampler: Sampler) -> Run:
    if family_of(model) is None:
        raise InputError(f"method={METHOD!r} takes a model with one observed pz.ERGM. Leave method= out.")
    if options := sampler.options:
        raise InputError(
            f"{quoted(options)} would go to pm.sample, which method={METHOD!r} does not run. Leave it out, "
            "or pass method='exchange'."
        )
    with sampler.working():
        return _resampled(model, sampler.settings["draws"], sampler.settings["chains"], sampler.rng)


def _resampled(model: pm.Model, draws: int, chains: int, rng: np.random.Generator) -> Run:
    """Each chain from draws of its own, with copies side by side, so that ArviZ sees them."""
    observed, rest = observed_in(model), without_energies(model)
    with limits.compiling():
        space = Space(rest, integrable=True)
    found, wanted = Reweighted(observed, space, rng), draws * chains
    design, pool = found.design, found.design.pool
    with limits.Stop() as stop:
        if pool.chains and not design.is_wide:
            design.surface = pool.refined(design.error_of_means, wanted**-0.5, _STEPS, _OTHER_CHAINS)
            if design.error_of_means(design.surface) > (least := min(_FEWEST_SUPPORTED, wanted) ** -0.5):
                design.surface = pool.refined(design.error_of_means, least, _MOST_STEPS, _OTHER_CHAINS)
    with limits.lifted() if stop else nullcontext():
        weighed = found.weighed(wanted / 4 if design.is_wide else max(1.3 * wanted, 1000), _MOST_STEPS / 2)
    with limits.lifted():
        supported, problems = design.supported_draws(), found.problems(weighed)
    if stop or (limits.call().reached and min(supported, effective_size(weighed.log_weights)) < wanted / 4):
        problems.append(of_limit("before the simulations had ended"))
    if supported < thresholds.FEWEST_EFFECTIVE:
        cause = f"The simulations support only {supported:.0f} effective draws."
        remedy = "Allow more time, or give tighter priors."
        problems.append(Problem("few_draws", cause, remedy, supported, thresholds.FEWEST_EFFECTIVE))
    shares = np.array_split(np.arange(len(weighed.x)), chains)
    picks = np.concatenate([share[resample(weighed.log_weights[share], draws, rng)] for share in shares])
    with limits.lifted():
        natural = space.to_natural(
            weighed.x[picks], rest.free_RVs + [s.variable for s in space.deterministics()]
        )
    by_chain = {name: values.reshape(chains, draws, *values.shape[1:]) for name, values in natural.items()}
    trace = compat.make_trace({"posterior": traces.dataset(by_chain, model)} | traces.data_groups(model))
    attrs = {"supported_draws": min(supported, effective_size(weighed.log_weights))}
    thetas = weighed.thetas[picks].reshape(chains, draws, -1)
    return Run(trace, rest, problems, attrs, _Extras(observed, design, thetas))
