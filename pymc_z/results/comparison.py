"""Compare models by ratios of Z."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_z.errors import InputError, positive_number, quoted, warn_unreliable
from pymc_z.results.evidence import Evidence, data_digest, improper_dimensions, with_error


@dataclass(frozen=True, repr=False)
class BayesFactor:
    """``log_bf`` = log Z_a - log Z_b, with its standard error and the verdict on both."""

    log_bf: float
    se: float
    reliable: bool
    problems: tuple[str, ...]

    def __repr__(self) -> str:
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        lines = [f"log Bayes factor = {with_error(self.log_bf, self.se)}, {verdict}"]
        return "\n  ".join(lines + [f"Problem: {text}" for text in self.problems])


def bayes_factor(a: Evidence, b: Evidence) -> BayesFactor:
    """The ratio Z_a / Z_b, as ``log_bf`` and ``se``. A positive ``log_bf`` favours ``a``.

    The errors add in quadrature, as those of independent runs do.

    Examples
    --------
    >>> pz.bayes_factor(pz.estimate_z(by_county), pz.estimate_z(pooled)).log_bf
    """
    problems = _check({"a": a, "b": b})
    return BayesFactor(a.log_z - b.log_z, 0.0 if a is b else math.hypot(a.se, b.se), not problems, problems)


def compare(
    evidences: Mapping[Any, Evidence], *, prior_probabilities: Mapping[Any, float] | None = None
) -> pd.DataFrame:
    """Rank models by their posterior probability, p(M | data) ∝ p(M) Z_M.

    It warns if an estimate is unreliable, or if the models differ in their data or their improper priors.

    Parameters
    ----------
    evidences
        An `Evidence` for each model's name.
    prior_probabilities
        p(M) for each name, up to a common factor. By default all are equal.

    Returns
    -------
    pandas.DataFrame
        Indexed by name, best first, with ``log_z``, ``se``, ``log_bf`` (against the first row),
        ``log_bf_se``, ``probability`` and ``reliable``.

    Examples
    --------
    >>> pz.compare({"pooled": pz.estimate_z(pooled), "by county": pz.estimate_z(by_county)})
    """
    if not isinstance(evidences, Mapping) or not evidences:
        raise InputError(
            'compare needs a dict of names and results, such as {"pooled": pz.estimate_z(pooled)}.'
        )
    log_priors = _log_priors(list(evidences), prior_probabilities)
    _check(evidences)
    columns = {key: [getattr(e, key) for e in evidences.values()] for key in ("log_z", "se", "reliable")}
    table = pd.DataFrame(columns, index=pd.Index(list(evidences), name="model", tupleize_cols=False))
    scores = table["log_z"] + log_priors
    odds = np.exp(scores - scores.max())  # pandas passes over the NaN of an estimate that failed
    table = table.assign(probability=odds / odds.sum()).iloc[np.argsort(-scores.to_numpy(), kind="stable")]
    errors = np.where(np.arange(len(table)) > 0, np.hypot(table["se"], table["se"].iloc[0]), 0.0)
    table = table.assign(log_bf=table["log_z"] - table["log_z"].iloc[0], log_bf_se=errors)
    return table[["log_z", "se", "log_bf", "log_bf_se", "probability", "reliable"]]


def _log_priors(names: list[Any], given: Mapping[Any, float] | None) -> Any:
    if given is None:
        return 0.0
    if not hasattr(given, "keys") or set(given.keys()) != set(names):
        raise InputError(f"prior_probabilities must be a dict with exactly the keys {quoted(names)}.")
    return np.log([positive_number(f"prior_probabilities[{name!r}]", given[name], 0.5) for name in names])


def _check(evidences: Mapping[Any, Evidence]) -> tuple[str, ...]:
    by_data: dict[str, list[Any]] = {}
    problems = []
    for name, evidence in evidences.items():
        if not isinstance(evidence, Evidence):
            raise InputError(
                f"{name!r} must be an Evidence, as pz.estimate_z(model) returns; got "
                f"{type(evidence).__name__}."
            )
        if not evidence.reliable:
            problems.append(" ".join([f"The estimate for {name!r} is not reliable.", *evidence.problems]))
        if evidence.idata is not None:
            by_data.setdefault(data_digest(evidence), []).append(name)
    if len(by_data) > 1:
        problems.append(
            f"The models were given different data ({' against '.join(map(quoted, by_data.values()))}), so "
            "the ratio of their Z is no Bayes factor. Give each the same observed values, on the same scale."
        )
    improper = {name: improper_dimensions(evidence) for name, evidence in evidences.items()}
    if len(set(improper.values()) - {None}) > 1:
        counts = ", ".join(f"{count} in {name!r}" for name, count in improper.items() if count is not None)
        problems.append(
            f"The models do not share their improper priors (dimensions with one: {counts}), so the ratio of "
            "their Z holds an arbitrary constant. Give a proper prior to whatever is not in every model."
        )
    for problem in problems:
        warn_unreliable(problem)
    return tuple(problems)
