"""Compare models by ratios of Z."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_z import compat
from pymc_z.comparison.bambi_priors import of_automatic_priors, of_flat_terms
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, positive_number, quoted
from pymc_z.results.bayes_factor import BayesFactor, bf_of, told_apart
from pymc_z.results.evidence import Evidence, improper_dimensions, problems_of
from pymc_z.results.same_data import Match, match, potentials_in
from pymc_z.runtime.locking import serialised

_MOST_PAIRS_SHOWN = 3
_OF_DATA = {
    Match.DIFFERENT: (
        "different_data",
        "The models were given different data ({models}), so the ratio of their Z is no Bayes factor.",
        "Give each the same observed values, on the same scale.",
    ),
    Match.UNMATCHED_ROWS: (
        "different_data",
        "The models may have been given different data ({models}): their observed values are the same but "
        "in another order, and no shared predictor shows that the rows are the same.",
        "Give each the same outcome, with its rows in the same order.",
    ),
    Match.OTHER_MEASURE: (
        "different_data",
        "One model gives the data a probability and the other a density ({models}), so the ratio of their Z "
        "depends on the data's units.",
        "Give both a discrete likelihood, or both a continuous one.",
    ),
    Match.UNCHECKED: (
        "unchecked_data",
        "The data could not be checked ({models}), as the potential {potentials} counts as a likelihood, and "
        "the ratio of Z is a Bayes factor only for the same data.",
        "Write it as an observed pm.CustomDist; or name it in prior=, if it holds no data; or, if you know "
        "the data to be the same, subtract the log_z.",
    ),
}
_PARTLY_CHECKED = (
    "The data could not be checked in full ({models}), as the potential {potentials} counts as a "
    "likelihood. The observed values and the arrays in it agree."
)


@serialised
def bayes_factor(a: Evidence, b: Evidence, *, names: Sequence[Any] | None = None) -> BayesFactor:
    """The ratio Z_a / Z_b: how many times as probable the data are under ``a`` as under ``b``.

    The errors add in quadrature, as those of independent runs do. It warns as `compare` does.

    Parameters
    ----------
    a, b
        The two models' results.
    names
        What to call them in print and in `BayesFactor.report`; by default, "a" and "b".

    Examples
    --------
    >>> factor = pz.bayes_factor(pz.estimate_z(by_county), pz.estimate_z(pooled), names=("county", "pooled"))
    >>> factor.bf, factor.log_bf, factor.se
    >>> print(factor.report())
    """
    pair = _two_names(("a", "b") if names is None else names)
    problems, notes = _check(dict(zip(told_apart(pair), (a, b), strict=True)))
    se = 0.0 if a is b else math.hypot(a.se, b.se)
    return BayesFactor(a.log_z - b.log_z, se, problems, notes, pair, (a.method, b.method))


def _two_names(names: Any) -> tuple[str, str]:
    in_order = isinstance(names, Iterable) and not isinstance(names, str | bytes | set | frozenset)
    if not in_order or len(given := list(names)) != 2:
        raise InputError(
            f'names must be two names in order, such as names=("effect", "null"); got {names!r}.'
        )
    return str(given[0]), str(given[1])


@serialised
def compare(
    evidences: Mapping[Any, Evidence], *, prior_probabilities: Mapping[Any, float] | None = None
) -> pd.DataFrame:
    """Rank models by their posterior probability, p(M | data) ∝ p(M) Z_M.

    It warns if an estimate is unreliable; if the models differ in their data, their improper priors or
    Bambi's automatic priors; or if their data could not be checked.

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
        ``log_bf_se``, ``probability``, ``reliable`` and ``bf``, the Bayes factor itself. Its ``attrs`` hold
        the ``problems`` and ``notes``. No row is reliable if the models cannot be compared.

    Examples
    --------
    >>> pz.compare({"pooled": pz.estimate_z(pooled), "by county": pz.estimate_z(by_county)})
    """
    if not isinstance(evidences, Mapping) or not evidences:
        raise InputError(
            'compare needs a dict of names and results, such as {"pooled": pz.estimate_z(pooled)}.'
        )
    log_priors = _log_priors(list(evidences), prior_probabilities)
    problems, notes = _check(evidences)
    results = list(evidences.values())
    comparable = len(problems) == sum(len(problems_of(e)) for e in results)  # all are the estimates' own
    log_z, se, reliable = zip(*((e.log_z, e.se, e.reliable and comparable) for e in results), strict=True)
    return model_table(list(evidences), log_z, se, reliable, log_priors, problems=problems, notes=notes)


def model_table(
    names: Sequence[Any],
    log_z: ArrayLike,
    se: ArrayLike,
    reliable: ArrayLike,
    log_priors: ArrayLike = 0.0,
    *,
    problems: Iterable[Problem] = (),
    notes: Iterable[str] = (),
) -> pd.DataFrame:
    """The table of `compare`, from a value for each model or one for all. The errors are independent."""
    index = pd.Index(list(names), name="model", tupleize_cols=False)
    table = pd.DataFrame({"log_z": log_z, "se": se, "reliable": reliable}, index=index)
    scores = table["log_z"] + log_priors
    odds = np.exp(scores - scores.max())  # pandas passes over the NaN of an estimate that failed
    table = table.assign(probability=odds / odds.sum()).iloc[np.argsort(-scores.to_numpy(), kind="stable")]
    errors = np.where(np.arange(len(table)) > 0, np.hypot(table["se"], table["se"].iloc[0]), 0.0)
    log_bf = table["log_z"] - table["log_z"].iloc[0]
    table = table.assign(log_bf=log_bf, log_bf_se=errors, bf=bf_of(log_bf.to_numpy()))
    table = table[["log_z", "se", "log_bf", "log_bf_se", "probability", "reliable", "bf"]]
    table.attrs = {"problems": tuple(problems), "notes": tuple(notes)}
    return table


def _log_priors(names: list[Any], given: Mapping[Any, float] | None) -> Any:
    if given is None:
        return 0.0
    if not hasattr(given, "keys") or set(given.keys()) != set(names):
        raise InputError(f"prior_probabilities must be a dict with exactly the keys {quoted(names)}.")
    return np.log([positive_number(f"prior_probabilities[{name!r}]", given[name], 0.5) for name in names])


def _check(evidences: Mapping[Any, Evidence]) -> tuple[tuple[Problem, ...], tuple[str, ...]]:
    """The problems, which are also warned of, and the notes."""
    problems = []
    for name, evidence in evidences.items():
        if not isinstance(evidence, Evidence):
            raise InputError(
                f"{name!r} must be an Evidence, as pz.estimate_z(model) returns; got "
                f"{type(evidence).__name__}."
            )
        problems += [p.within(f"The estimate for {name!r} is not reliable.") for p in problems_of(evidence)]
    of_data, notes = _of_data(evidences)
    problems += of_data
    improper = {name: improper_dimensions(evidence) for name, evidence in evidences.items()}
    if len(set(improper.values()) - {None}) > 1:
        counts = ", ".join(f"{count} in {name!r}" for name, count in improper.items() if count is not None)
        cause = (
            f"The models do not share their improper priors (dimensions with one: {counts}), so the ratio of "
            "their Z holds an arbitrary constant."
        )
        remedy = "Give a proper prior to whatever is not in every model."
        problems.append(Problem("improper_prior", cause, remedy))
    else:
        problems += of_flat_terms(evidences)
    problems += of_automatic_priors(evidences)
    warn_unreliable(problems)
    return tuple(problems), tuple(notes)


def _of_data(evidences: Mapping[Any, Evidence]) -> tuple[list[Problem], list[str]]:
    """Problems and notes. Every pair is tried, as two models may each match a third and not each other."""
    traces = {name: compat.trace_groups(e.idata) for name, e in evidences.items() if e.idata is not None}
    found: dict[Match, list[tuple[Any, Any]]] = {}
    for a, b in itertools.combinations(traces, 2):
        if evidences[a] is not evidences[b]:
            found.setdefault(match(traces[a], traces[b]), []).append((a, b))
    problems, notes = [], []
    for kind, pairs in found.items():
        shown = [f"{a!r} against {b!r}" for a, b in pairs[:_MOST_PAIRS_SHOWN]]
        models = "; ".join(shown + ["…"] * (len(pairs) > len(shown)))
        potentials = potentials_in(*(traces[name] for pair in pairs for name in pair))
        if kind in _OF_DATA:
            code, cause, remedy = _OF_DATA[kind]
            problems.append(Problem(code, cause.format(models=models, potentials=potentials), remedy))
        elif kind is Match.SAME_AS_FAR_AS_SEEN:
            notes.append(_PARTLY_CHECKED.format(models=models, potentials=potentials))
    return problems, notes
