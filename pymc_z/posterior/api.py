"""`sample_posterior`, as users call it."""

import logging
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z import compat
from pymc_z.diagnostics.limits import of_limit
from pymc_z.diagnostics.mixing import of_chains, of_divergences
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, one_of, quoted, whole_number
from pymc_z.graph.space import model_in_use
from pymc_z.posterior import extras, hidden, routes
from pymc_z.posterior.sampler import Run, Sampler, pooled
from pymc_z.results import traces
from pymc_z.runtime import limits
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

_MOST_NUMBERS_ADDED = 2**25
_log = logging.getLogger("pymc")


@serialised
def sample_posterior(
    draws: int = 1000,
    *,
    method: str = "auto",
    model: pm.Model | None = None,
    tune: int = 1000,
    chains: int = 4,
    max_seconds: float | None = None,
    inner_steps: int | None = None,
    log_likelihood: bool | None = None,
    posterior_predictive: bool | None = None,
    initvals: Any = None,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    **options: Any,
) -> compat.Trace:
    """Sample p(θ | x) ∝ p(θ) Πᵢ exp(-E(xᵢ; θ)) / Z(θ), for parameters θ inside an observed energy.

    Entries of the rows may be missing. Or the energy may be hidden: not observed, with data that depend on
    it. The trace then holds its draws too.

    Parameters
    ----------
    draws, tune, chains, initvals, model, random_seed, cores, progressbar
        As in `pm.sample`.
    method
        ``"exact"`` runs NUTS on `normalised_model`. ``"exchange"`` cancels Z against simulated data, at any
        size of row. ``"pseudolikelihood"`` (discrete) and ``"score_matching"`` (continuous) run NUTS on that
        loss, stretched to match its sandwich errors: a generalised posterior, which gives no Bayes factor.
        ``"auto"`` takes the first where Z is quick to sum, else the second up to 50 parameters, else a loss.
        For an `ERGM` it takes ``"reweighting"``, which estimates Z(θ) from one pool of simulations.
    max_seconds
        A limit on the whole call's wall time, compiling aside. If the draws do not fit into it, the trace has
        fewer chains or shorter ones, and is flagged. It needs PyMC's own NUTS.
    inner_steps
        For ``"exchange"``, the Gibbs sweeps or HMC moves that simulate each data set. By default, enough to
        leave about 2% of the correlation with the observed rows, as measured. Too few raise a warning.
    log_likelihood, posterior_predictive
        Whether to add these groups. By default they are added while each holds under 2^25 numbers.
    **options
        Passed on to `pm.sample`, such as ``target_accept``.

    Returns
    -------
    A trace. Its posterior's ``attrs`` give the ``method``, whether it is ``generalised``, and any
    ``problems``, which also raise a `ReliabilityWarning`, as text; ``problem_codes`` has their codes, with
    spaces between. The pointwise log-likelihood is by row, and includes Z(θ). Where Z is estimated,
    that group has such ``attrs`` of its own.

    Examples
    --------
    >>> with pm.Model():
    ...     pz.Ising("s", pm.Normal("h", shape=9), pm.Normal("J", shape=36), observed=spins)
    ...     idata = pz.sample_posterior()
    >>> az.summary(idata), az.loo(idata)
    """
    model, rng, asked = model_in_use(model), generator(random_seed), one_of("method", method, routes.METHODS)
    settings = {
        "draws": whole_number("draws", draws),
        "tune": whole_number("tune", tune, 0),
        "chains": whole_number("chains", chains),
        "progressbar": progressbar,
    }
    if taken := [name for name in ("step", "var_names", "return_inferencedata", "trace") if name in options]:
        raise InputError(
            f"sample_posterior sets {quoted(taken)} itself. For that, call pm.sample on pz.normalised_model."
        )
    if max_seconds is not None and options.get("nuts_sampler") not in (None, "pymc"):
        raise InputError(
            f"max_seconds cannot stop nuts_sampler={options['nuts_sampler']!r}. Leave one of them out."
        )
    if hidden.fields_of(model):  # PyMC's own checks would go through every unit
        settings["compute_convergence_checks"] = False
    hidden.require_room(model, chains * (tune + draws))
    method = routes.method_for(model, asked)
    if inner_steps is not None and whole_number("inner_steps", inner_steps) and method != "exchange":
        raise InputError(
            f"inner_steps belongs to method='exchange', not {method!r}. Name that method, or leave it out."
        )
    is_generalised = method in routes.LOSSES
    _log.info(f"Sampling the {'generalised ' * is_generalised}posterior by method={method!r}.")
    sampler = Sampler(settings, options, initvals, inner_steps, rng, cores)
    data: Any = traces.data_groups(model).get("observed_data", {})  # a potential may hold them all
    size = draws * chains * sum(array.size for array in data.values())
    asked_for = {"log_likelihood": log_likelihood, "posterior_predictive": posterior_predictive}
    by_default = size < _MOST_NUMBERS_ADDED
    wanted = [name for name, flag in asked_for.items() if (by_default if flag is None else flag)]
    with limits.limited(max_seconds, counted=False):
        run = routes.run(model, method, sampler)
        groups = compat.trace_groups(run.trace)
        try:
            limits.check()
            with sampler.working():
                groups |= _added(model, run, wanted, rng)
        except limits.LimitReached:
            run.problems += [of_limit(f"before {quoted(wanted)} had been added")] if wanted else []
        sizes = groups["posterior"].sizes
        if limits.call().reached and sizes["chain"] * sizes["draw"] < chains * draws:
            run.problems.append(of_limit(f"with {sizes['chain']} chains of {sizes['draw']:,} draws"))
    problems = _of_mixing(run.trace, model) + run.problems + sampler.differences[:1]
    summary = {"method": method, traces.GENERALISED: int(is_generalised)}
    groups["posterior"] = groups["posterior"].assign_attrs(summary | _verdict(problems) | run.attrs)
    if "log_likelihood" in groups:
        groups["log_likelihood"] = groups["log_likelihood"].assign_attrs(_verdict(run.caveats))
    warn_unreliable(problems, "This posterior is not reliable.")
    if run.caveats and log_likelihood:
        warn_unreliable(run.caveats, "The log_likelihood group is not reliable.")
    elif run.caveats:
        _log.info("Before using the log_likelihood group, as az.loo does, read its attrs['problems'].")
    return compat.make_trace(groups | run.groups)


def _verdict(problems: list[Problem]) -> dict[str, str]:
    return {"problems": " ".join(problems), "problem_codes": " ".join(sorted({p.code for p in problems}))}


def _of_mixing(trace: compat.Trace, model: pm.Model) -> list[Problem]:
    columns = {name: values.reshape(len(values), -1) for name, values in pooled(trace, model).items()}
    for rv in filter(hidden.is_swept, hidden.fields_of(model)):  # a unit that seldom changes has no R-hat
        columns[rv.name] = columns[rv.name].mean(axis=1, keepdims=True)
    labels = [repr(name) for name, values in columns.items() for _ in range(values.shape[1])]
    x = np.hstack([*columns.values()], dtype=float)
    longer = "Raise draws and tune, or give tighter priors."
    if hidden.fields_of(model):
        longer += (
            " If the chains label the field's levels differently, order the levels' means by their priors."
        )
    smoother = "Raise target_accept, non-centre a hierarchy, or keep the priors from where Z is infinite."
    chains = compat.trace_groups(trace)["posterior"].sizes["chain"]
    problems = of_chains(x.reshape(chains, -1, len(labels)), labels, longer)
    return problems + of_divergences(traces.divergences(trace), len(x), smoother)


def _added(model: pm.Model, run: Run, wanted: list[str], rng: np.random.Generator) -> dict[str, xr.Dataset]:
    if run.added and wanted:
        return run.added(run, wanted, rng)
    return extras.by_pymc(run.trace, run.model, [rv.name for rv in model.observed_RVs], wanted, rng)
