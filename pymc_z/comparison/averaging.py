"""`average`: one trace from several models, mixed by their posterior probabilities."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_z import compat
from pymc_z.comparison.bayes_factors import compare
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, quoted
from pymc_z.montecarlo.weights import resample
from pymc_z.results.evidence import ROLES, Evidence
from pymc_z.runtime.arrays import Integers
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

CHAINS, DRAWS = 4, 500
_SAMPLE = "chain", "draw"


@dataclass(frozen=True, eq=False)
class _Source:
    """One model's draws, its data, and what `graph.roles` said of its variables."""

    name: Any
    posterior: xr.Dataset
    groups: dict[str, xr.Dataset]
    roles: dict[str, Any]

    @property
    def deterministics(self) -> dict[str, list[str]]:
        return self.roles.get("deterministics", {})

    def has(self, variable: str) -> bool:
        return variable in self.posterior or variable in self.roles.get("free", ())

    def constant(self, variable: str) -> xr.DataArray | None:
        """As `pm.do` leaves a variable that it fixes."""
        return self.groups.get("constant_data", xr.Dataset()).data_vars.get(variable)


@serialised
def average(
    evidences: Mapping[Any, Evidence],
    *,
    prior_probabilities: Mapping[Any, float] | None = None,
    absent: Mapping[str, Any] | None = None,
    idata: Mapping[Any, compat.Trace] | None = None,
    random_seed: Any = None,
) -> compat.Trace:
    """Draws from the posterior averaged over models, Σ_M p(M | data) p(θ | data, M).

    A variable that a model lacks is 0 in that model's draws, as is a label that a vector lacks. So if each
    model is the largest with some terms left out, `pm.sample_posterior_predictive` on the largest gives the
    averaged prediction. A deterministic that only some models have is left for PyMC to compute again.

    It warns as `compare` does, and where 0 does not look like the value at which a variable drops out.

    Parameters
    ----------
    evidences, prior_probabilities
        As in `compare`.
    absent
        By variable, its value in the models that lack it, where that is not 0: ``{"p": 0.5}``. A value that
        `pm.do` set is known already. NaN suits models that are not nested, which each predict for themselves.
    idata
        By model, a trace to take its draws from. An estimate by bridge sampling has none of its own.

    Returns
    -------
    A trace of 4 chains of 500 draws. ``sample_stats["model"]`` names each draw's model.

    Examples
    --------
    >>> idata = pz.average({"slope": pz.estimate_z(with_slope), "flat": pz.estimate_z(without)})
    >>> pm.sample_posterior_predictive(idata, model=with_slope)
    """
    if not isinstance(evidences, Mapping) or not evidences:
        raise InputError('average needs a dict of names and results, such as {"flat": pz.estimate_z(flat)}.')
    rng, table = generator(random_seed), compare(evidences, prior_probabilities=prior_probabilities)
    if table["probability"].isna().any():
        raise InputError("A model's log Z is not a number, so the models have no probabilities to mix by.")
    traces = _checked("idata", idata, list(evidences))
    sources = [_source(name, evidence, traces.get(name)) for name, evidence in evidences.items()]
    variables = _variables(sources)
    values = _checked("absent", absent, variables)
    with np.errstate(divide="ignore"):
        log_weights = np.log([dict(table["probability"].items())[source.name] for source in sources])
    models = rng.permutation(resample(log_weights, CHAINS * DRAWS, rng))
    picks = np.zeros(models.size, int)
    for k, source in enumerate(sources):
        size = source.posterior.sizes["chain"] * source.posterior.sizes["draw"]
        picks[models == k] = np.resize(rng.permutation(size), np.sum(models == k))
    # Its data, and its order of dims, are those of the model that will predict.
    ranked = sorted(sources, key=lambda s: -sum(own[0, 0].size for own in s.posterior.values()))
    labels = _labels(ranked, variables)
    arrays = {name: _mixed(name, sources, labels, models, picks, values) for name in variables}
    posterior = xr.Dataset(arrays, {"chain": range(CHAINS), "draw": range(DRAWS)}, ranked[0].posterior.attrs)
    used = [sources[k] for k in np.unique(models)]
    warn_unreliable(p for name in variables if name not in values for p in _of_zero(name, sources, used))
    groups = {"posterior": posterior} | _data(ranked, variables)
    return with_model_names(groups, [str(sources[k].name) for k in models])


def with_model_names(groups: dict[str, xr.Dataset], names: Sequence[str]) -> compat.Trace:
    """The trace, with each draw's model as a statistic. In the posterior it would trip Bambi or ArviZ."""
    coords = {dim: groups["posterior"][dim] for dim in _SAMPLE}
    stats = xr.Dataset({"model": (_SAMPLE, np.reshape(names, (CHAINS, DRAWS)))}, coords)
    return compat.make_trace(groups | {"sample_stats": stats})


def _checked(argument: str, given: Any, names: Sequence[Any]) -> Mapping[Any, Any]:
    if given is not None and (not isinstance(given, dict) or not set(given) <= set(names)):
        raise InputError(f"{argument} must be a dict whose keys are among {quoted(names)}.")
    return given or {}


def _source(name: Any, evidence: Evidence, trace: compat.Trace) -> _Source:
    groups = compat.trace_groups(evidence.idata)
    posterior = (groups if trace is None else compat.trace_groups(trace)).get("posterior")
    roles = json.loads(groups.get("observed_data", xr.Dataset()).attrs.get(ROLES, "{}"))
    if posterior is None and roles.get("free") == []:  # PyMC 5's traces drop an empty group
        posterior = xr.Dataset(coords={dim: [0] for dim in _SAMPLE})
    if posterior is None or not set(_SAMPLE) <= set(posterior.dims):
        raise InputError(
            f"There are no posterior draws for {name!r}, as after bridge sampling. Pass its trace, as "
            f"idata={{{name!r}: trace}}."
        )
    return _Source(name, posterior.reset_coords(drop=True).transpose(*_SAMPLE, ...), groups, roles)


def _variables(sources: list[_Source]) -> list[str]:
    """PyMC would take a deterministic in the trace at its word, so one that is not known must be left out."""

    def is_kept(name: str) -> bool:
        owners = [source for source in sources if name in source.posterior]
        if not all(name in owner.deterministics for owner in owners):
            return True
        factors = {factor for owner in owners for factor in owner.deterministics[name]}
        others = (source for source in sources if source not in owners)
        is_zero = all(name not in own.deterministics and not all(map(own.has, factors)) for own in others)
        return is_zero and all(_can_join(own.posterior[name], owners[0].posterior[name]) for own in owners)

    return list(filter(is_kept, dict.fromkeys(str(name) for source in sources for name in source.posterior)))


def _labels(ranked: list[_Source], variables: list[str]) -> dict[Any, pd.Index]:
    """Of each dim, in all the models."""
    labels: dict[Any, pd.Index] = {}
    for array in (
        source.posterior[name] for source in ranked for name in variables if name in source.posterior
    ):
        for dim in array.dims[2:]:
            if not labels.setdefault(dim, own := array.get_index(dim)).equals(own):
                labels[dim] = labels[dim].union(own, sort=False)
    return labels


def _mixed(
    name: str,
    sources: list[_Source],
    labels: dict[Any, pd.Index],
    models: Integers,
    picks: Integers,
    absent: Mapping[str, Any],
) -> xr.DataArray:
    """Draw i is draw ``picks[i]`` of the source ``models[i]``."""
    arrays = {k: source.posterior[name] for k, source in enumerate(sources) if name in source.posterior}
    first = next(iter(arrays.values()))
    for k, own in arrays.items():
        if not _can_join(own, first):
            raise InputError(
                f"{name!r} has the shape {own.shape[2:]} in {sources[k].name!r} and {first.shape[2:]} in "
                "another model, and its elements cannot be matched. Give it one dim, with labels."
            )
    labels = {dim: labels[dim] for dim in first.dims[2:]}
    shape = tuple(map(len, labels.values()))
    fills = [
        absent.get(name, 0 if (fixed := s.constant(name)) is None else fixed.to_numpy()) for s in sources
    ]
    try:
        fills = [np.broadcast_to(np.asarray(fill, float), shape) for fill in fills]
    except (TypeError, ValueError) as error:
        raise InputError(f"absent[{name!r}] must be a number, or an array of the shape {shape}.") from error
    mixed = np.stack(fills)[models]
    for k, own in arrays.items():
        indices = ((own.get_index(dim), whole) for dim, whole in labels.items())
        places = [
            range(len(part)) if part.equals(whole) else whole.get_indexer(part) for part, whole in indices
        ]
        draws = np.concatenate(own.transpose(*first.dims).to_numpy())[picks[models == k]]
        mixed[np.ix_(np.flatnonzero(models == k), *places)] = draws
    if first.dtype.kind == "f" or np.array_equal(mixed, mixed.round()):
        mixed = mixed.astype(first.dtype)
    return xr.DataArray(mixed.reshape(CHAINS, DRAWS, *shape), labels, [*_SAMPLE, *labels])


def _can_join(a: xr.DataArray, b: xr.DataArray) -> bool:
    def fit(x: pd.Index, y: pd.Index) -> bool:
        """Positions alone do not say which elements the shorter one lacks."""
        are_positions = all(own.equals(pd.RangeIndex(len(own))) for own in (x, y))
        return bool(x.equals(y) or (x.is_unique and y.is_unique and not are_positions))

    return set(a.dims) == set(b.dims) and all(fit(a.get_index(dim), b.get_index(dim)) for dim in a.dims[2:])


def _of_zero(name: str, sources: list[_Source], used: list[_Source]) -> list[Problem]:
    """A model that lacks a variable keeps some probability only if its value there is near the posterior."""
    owners = [source for source in sources if name in source.posterior]
    for source in (own for own in used if not own.has(name) and own.constant(name) is None):
        is_bounded = any(name in owner.roles.get("bounded", ()) for owner in owners)
        larger = [
            owner.posterior[name] for owner in owners if all(map(owner.has, map(str, source.posterior)))
        ]
        is_far = larger and all(
            (abs(own.mean(_SAMPLE)) > thresholds.FAR_FROM_ABSENT * own.std(_SAMPLE)).all() for own in larger
        )
        reasons = {
            "it is a bounded parameter": is_bounded,
            "its posterior is far from 0": is_far,
            "the result does not say whether it is a deterministic": not all(own.roles for own in owners),
        }
        for why in (reason for reason, holds in reasons.items() if holds):
            cause = (
                f"{name!r} was set to 0 in the draws of {source.name!r}, which lacks it, but {why}. "
                "Means and predictions are wrong if that model holds it at another value."
            )
            remedy = f"Pass that value as absent={{{name!r}: ...}}, or NaN if the models are not nested."
            return [Problem("absent_variable", cause, remedy)]
    return []


def _data(ranked: list[_Source], variables: list[str]) -> dict[str, xr.Dataset]:
    """PyMC 5 draws a variable from its prior if the data of that prior are not in the trace."""
    groups: dict[str, xr.Dataset] = {}
    for group in "observed_data", "constant_data":
        for source in (own for own in ranked if group in own.groups):
            own = source.groups[group].drop_vars(variables, errors="ignore").drop_attrs()
            whole = groups.setdefault(group, own)
            for name, array in own.items():
                fits = all(
                    array.get_index(d).equals(whole.get_index(d)) for d in array.dims if d in whole.dims
                )
                if name not in whole and fits:
                    whole[name] = array
    return {name: group for name, group in groups.items() if group}
