"""`inclusion`: from a model and the names of its terms to an `Inclusion`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit, logit

from pymc_z import compat
from pymc_z.comparison.averaging import CHAINS, DRAWS, with_model_names
from pymc_z.comparison.bayes_factors import model_table
from pymc_z.comparison.inclusion.edges.reading import (
    MOST_PARAMETERS,
    Unsuited,
    edge_labels,
    network_of,
    pairwise_energy,
)
from pymc_z.comparison.inclusion.edges.result import selected
from pymc_z.comparison.inclusion.model_space import MOST_TERMS, Sample, Sums
from pymc_z.comparison.inclusion.search import searched
from pymc_z.comparison.inclusion.submodels import MOST_THOROUGH, Submodels
from pymc_z.comparison.inclusion.terms import TermReader
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.diagnostics.validity import of_compiled_code
from pymc_z.diagnostics.weights import of_precision
from pymc_z.errors import InputError, positive_number
from pymc_z.evidence.driver import TARGET_SE
from pymc_z.evidence.job import job_for
from pymc_z.graph.copies import without_energies
from pymc_z.graph.energy_ops import hidden_energies, observed_energies
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.layout import unflatten
from pymc_z.graph.masking import Masked
from pymc_z.graph.priors.audit import with_whole_data
from pymc_z.graph.priors.repairs import repaired
from pymc_z.graph.recentring import with_centred_terms
from pymc_z.graph.space import Space, model_in_use
from pymc_z.montecarlo.weights import log_sum, resample
from pymc_z.normalising.model import normalised
from pymc_z.posterior.evidence import is_estimated
from pymc_z.results import traces
from pymc_z.results.bayes_factor import bf_of
from pymc_z.results.inclusion import Inclusion, label_of
from pymc_z.runtime import limits, progress
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

_MOST_ENUMERATED = 2**15
_MOST_EDGES_ENUMERATED = 6  # which gives each model its log Z; with few rows, each needs its own estimate_z
_SEARCH_SE = 0.05
_SHARE_FOR_SEARCH = 0.75  # of the limits; the rest is for the models that it finds to matter
_LARGEST_DETERMINISTIC = 1000


@serialised
def inclusion(
    terms: Any = None,
    *,
    prior_probability: float | Mapping[str, float] = 0.5,
    model: pm.Model | None = None,
    target_se: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Inclusion:
    """Which terms belong in the model? Average over all the models in which each is either free or 0.

    A term's inclusion Bayes factor is its posterior odds of being in, over its prior odds:

        BF = [Σ_{M with it} p(M) Z_M / Σ_{M without it} p(M) Z_M] / [p(with it) / p(without it)]

    A term that is out is 0, as after `pm.do`, and every other prior stays as written. A scale that is 0
    takes its random effects with it. Up to 32,768 models (15 terms) are all summed. Beyond, a search finds
    those that matter to either sum of any term, and its error is in ``log_bf_se``.

    For an observed `Ising` or `Potts`, ``["J"]`` selects the network's edges, with J's prior as the slab.
    Rows may have missing entries. Past 6 edges, Markov chains sample the networks, with Z(θ) summed over
    all states or, as the result says, over simulated ones. That takes up to 2,000 parameters, whose priors
    must be fixed.

    Parameters
    ----------
    terms
        Names of free variables or deterministics, for up to 64 terms unless they are edges. A vector's name
        stands for each of its elements, and ``"b[age]"`` for one. A dict joins several into one term:
        ``{"site": ["b[east]", "b[west]"]}``.
        For a Bambi model, the formula's terms, by default all: a factor's levels go in and out together,
        and an interaction only beside its main effects. Other models have a default only if they are a
        regression with one vector of coefficients.
    prior_probability
        That each term is in, independently of the others. A dict gives it by term, with 0.5 for the rest.
        Where some models are ruled out, the others keep their ratios.
    model
        By default, the model in context.
    target_se
        The standard error to reach in every log Bayes factor: by default 0.02, or 0.05 in a search. Where
        an energy's Z is estimated, 0.1. Where edges are sampled, 0.1, times 1 + abs(log BF).
    max_evaluations, max_seconds, prior, allow_improper, random_seed, cores, progressbar
        As in `estimate_z`. An improper prior must be in every model.

    Examples
    --------
    >>> result = pz.inclusion(["b"], model=model)
    >>> result.table, result.models.head()
    >>> pm.sample_posterior_predictive(result.idata, model=model)
    """
    given = model_in_use(model)
    options = {"prior": prior, "allow_improper": allow_improper, "cores": cores, "progressbar": progressbar}
    budget: dict[str, Any] = {"max_evaluations": max_evaluations, "max_seconds": max_seconds}
    target_se = None if target_se is None else positive_number("target_se", target_se, TARGET_SE)
    arguments = terms, prior_probability, target_se, options, budget, random_seed
    result = _of_edges(given, *arguments) or _of_terms(given, *arguments)
    if labels := edge_labels(given):
        result = replace(result, idata=_labelled(result.idata, labels))
    warn_unreliable(result.problems, "These inclusion Bayes factors are not reliable.")
    return result


def _labelled(idata: compat.Trace, labels: dict[str, tuple[str, list[str]]]) -> compat.Trace:
    groups = compat.trace_groups(idata)
    for name, (dim, edges) in labels.items():
        if (plain := f"{name}_dim_0") in groups["posterior"].dims:
            groups["posterior"] = groups["posterior"].rename({plain: dim}).assign_coords({dim: edges})
    return compat.make_trace(groups)


def _of_edges(
    model: pm.Model,
    terms: Any,
    prior_probability: Any,
    target_se: float | None,
    options: dict[str, Any],
    budget: dict[str, Any],
    random_seed: Any,
) -> Inclusion | None:
    """None if the general route does better, or is the only one."""
    if pairwise_energy(model) is None:
        return None
    space, labels = Space(model, integrable=False, fitting=True), edge_labels(model)
    reader = TermReader(space, {name: own for name, (_, own) in labels.items()}, MOST_PARAMETERS)
    chosen, summed = reader.terms(terms), not is_estimated(model)
    names = [term.name for term in chosen]
    if summed and len(chosen) <= _MOST_EDGES_ENUMERATED:
        return None
    try:
        network, places = network_of(space, chosen, logit(reader.probabilities(names, prior_probability)))
    except Unsuited as error:
        if len(chosen) > (MOST_TERMS if summed else math.log2(MOST_THOROUGH)):
            raise InputError(str(error)) from None
        return None
    with job_for(without_energies(model), **options):
        pass  # it refuses bad arguments and improper priors
    with (
        threads(options["cores"]),
        limits.limited(**budget),
        progress.showing(options["progressbar"]),
        np.errstate(all="ignore"),
    ):
        return selected(network, space, names, places, target_se, generator(random_seed))


def _of_terms(
    given: pm.Model,
    terms: Any,
    prior_probability: Any,
    target_se: float | None,
    options: dict[str, Any],
    budget: dict[str, Any],
    random_seed: Any,
) -> Inclusion:
    model, summed, unnormalised = with_whole_data(given), None, None
    if hidden_energies(model) or (observed_energies(model) and not is_estimated(model)):
        with threads(options["cores"]):
            model = (summed := normalised(model)[0]).model
    lacks_z = bool(observed_energies(model))
    source = Space(repaired(model).model, integrable=True, fitting=lacks_z)
    reader = TermReader(source, {name: own for name, (_, own) in edge_labels(given).items()})
    chosen = reader.terms(terms)
    space = reader.model_space(chosen, prior_probability)
    if lacks_z:
        unnormalised = Masked(source.model, chosen, source.example)
        source = Space(without_energies(source.model), integrable=True)
        chosen = [
            replace(t, elements={source.model[v.name]: e for v, e in t.elements.items()}) for t in chosen
        ]
    is_listed = space.count <= _MOST_ENUMERATED
    aimed = target_se or (thresholds.ACCEPTED_SE if lacks_z else TARGET_SE if is_listed else _SEARCH_SE)
    centred, chosen = (source, chosen) if lacks_z else with_centred_terms(source, chosen)
    masked = Masked(centred.model, chosen, centred.example)
    with (
        job_for(masked.model, target_se=aimed, random_seed=random_seed, **options, **budget) as job,
        np.errstate(all="ignore"),
    ):
        most = MOST_THOROUGH if budget["max_seconds"] is None else _MOST_ENUMERATED
        submodels = Submodels(
            job, masked, space, aimed if is_listed else aimed / 2, most, options, unnormalised
        )
        problems: list[Problem] = []
        if is_listed:
            progress.stage("Estimating every model", space.count)
            sample = Sample.of_only(space.enumerated())
        else:
            with limits.share(_SHARE_FOR_SEARCH):
                sample, problems = searched(space, submodels.log_z, aimed, job.rng)
        problems += submodels.refine(sample)
        notes = [*(formula.notes if (formula := formula_of(given)) else []), *job.correction.notes]
        with limits.lifted():
            result = _result(source, submodels, sample, aimed, problems, notes)
            if summed:  # its nodes were chosen for the full model
                posterior = compat.trace_groups(result.idata)["posterior"]
                draws = {rv.name: np.concatenate(posterior[rv.name].to_numpy()) for rv in given.free_RVs}
                result = replace(result, problems=(*result.problems, *summed.judged(draws)[1]))
    return result


def _result(
    source: Space,
    submodels: Submodels,
    sample: Sample,
    aimed: float,
    problems: list[Problem],
    notes: list[str],
) -> Inclusion:
    space, numbers = submodels.space, submodels.numbers(sample.masks)
    rows, slack = submodels.rows[numbers], submodels.slack(submodels.rows[numbers])
    sums = Sums(space, sample, rows["log_z"])
    rough = np.log1p(sums.shares @ np.expm1(slack)).max(axis=0)
    # The quick estimates share one error in the priors' masses, which cancels as far as both sums hold it.
    of_mass = submodels.job.correction.se * ~rows["thorough"]
    parts = sums.se_from(rows["se"]), sums.search_se, rough, (sums.shares[1] - sums.shares[0]) @ of_mass
    se = np.nan_to_num(np.linalg.norm(parts, axis=0), nan=np.inf, posinf=np.inf)
    idata = _averaged(source, submodels, sums)
    problems = problems or of_precision(float(se.max()), aimed, "Pass a larger target_se.")
    problems, notes = problems + of_compiled_code(), notes + submodels.notes
    columns = {
        "probability": expit(sums.log_odds),
        "log_bf": sums.log_bf,
        "log_bf_se": se,
        "bf": bf_of(sums.log_bf),
        "prior_probability": expit(space.prior_log_odds),
    }
    table = pd.DataFrame(columns, pd.Index(space.names, name="term"))
    log_priors, errors = space.log_prior(sample.masks), np.hypot(np.hypot(rows["se"], slack), of_mass)
    models = model_table(
        range(len(rows)),
        rows["log_z"],
        errors,
        submodels.reliable(numbers),
        log_priors,
        problems=problems,
        notes=notes,
    )
    models["probability"] *= np.exp(log_sum(log_priors + rows["log_z"]) - sums.log_total)
    masks = sample.masks[models.index.to_numpy(int)]
    models.index = pd.Index([label_of(space.names, mask) for mask in masks.tolist()], name="model")
    included = pd.DataFrame(masks, models.index, space.names)
    method = "enumeration" if len(masks) == space.count else "search"
    return Inclusion(
        table, models, included, idata, method, space.count, tuple(problems), tuple(notes), submodels.methods
    )


def _averaged(source: Space, submodels: Submodels, sums: Sums) -> compat.Trace:
    progress.stage("Drawing from the models")
    rng, flat = submodels.rng, submodels.flat
    picks, counts = np.unique(resample(sums.log_weights, CHAINS * DRAWS, rng), return_counts=True)
    masks = sums.sample.masks[picks]
    x = np.concatenate(submodels.draws(submodels.numbers(masks), counts))
    order = rng.permutation(len(x))
    masks = np.repeat(masks, counts, axis=0)[order]
    largest = max(_LARGEST_DETERMINISTIC, *(index.size for index in flat.masked.index.values()))
    kept = [slot for slot in source.deterministics() if slot.size <= largest]
    function, slots = flat.natural(source.natural + kept)
    values = function(flat.inputs(x[order], masks))[1].reshape(CHAINS, DRAWS, -1)
    groups = {"posterior": traces.dataset(unflatten(values, slots), source.model)}
    names = [label_of(submodels.space.names, mask) for mask in masks.tolist()]
    return with_model_names(groups | traces.data_groups(source.model), names)
