"""Whether Bambi models differ in priors that nobody chose to differ."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import quoted
from pymc_z.results.evidence import BAMBI_PRIORS, Evidence

Record = dict[str, Any]


def _pairs(evidences: Mapping[Any, Evidence]) -> Iterator[tuple[tuple[Any, Record], tuple[Any, Record]]]:
    data = {name: compat.trace_groups(e.idata).get("observed_data") for name, e in evidences.items()}
    texts = {name: getattr(group, "attrs", {}).get(BAMBI_PRIORS) for name, group in data.items()}
    return itertools.combinations([(name, json.loads(text)) for name, text in texts.items() if text], 2)


def of_automatic_priors(evidences: Mapping[Any, Evidence]) -> list[Problem]:
    """The first pair of models in which Bambi gave one variable two priors."""
    for (a, mine), (b, theirs) in _pairs(evidences):
        tolerance = thresholds.PRIOR_SIDE_EFFECT if mine["variables"] == theirs["variables"] else 1e-6
        shared = {
            n: (p, theirs["automatic"][n]) for n, p in mine["automatic"].items() if n in theirs["automatic"]
        }
        if not (names := [name for name, priors in shared.items() if _differ(*priors, tolerance)]):
            continue
        one, other = map(_text, shared[names[0]])
        cause = (
            f"Bambi's automatic priors differ between the models on {quoted(names)}: for {names[0]!r}, "
            f"{one} in {a!r} and {other} in {b!r}. That difference is part of the ratio of their Z."
        )
        remedy = (
            'Test terms within the larger model, by pz.hypothesis("x = 0", model=model) or '
            "pz.inclusion(model=model), which hold shared priors equal; or give every model the same priors= "
            "for the terms that they share."
        )
        if not (mine["known"] and theirs["known"]):
            remedy += " If you chose these priors, pass the bambi.Model itself, and not its backend.model."
        return [Problem("automatic_priors", cause, remedy)]
    return []


def of_flat_terms(evidences: Mapping[Any, Evidence]) -> list[Problem]:
    """With auto_scale=False, y ~ x and y ~ z have equally many flat priors, whose constants do not cancel."""
    for (a, mine), (b, theirs) in _pairs(evidences):
        if names := sorted(set(mine["improper"]) ^ set(theirs["improper"])):
            cause = (
                f"The models {a!r} and {b!r} do not share their improper priors, on {quoted(names)}, so the "
                "ratio of their Z holds an arbitrary constant."
            )
            return [Problem("improper_prior", cause, "Give those terms proper priors, with priors=.")]
    return []


def _differ(one: list[Any], other: list[Any], tolerance: float) -> bool:
    """A prior is its name and its parameters. Those are judged against the last, which is the scale."""
    if one[0] != other[0] or list(map(len, one)) != list(map(len, other)):
        return True
    least = 1e-6 * min(one[-1]) if one[1:] else 0.0
    return not all(np.allclose(p, q, tolerance, least) for p, q in zip(one[1:], other[1:], strict=True))


def _text(prior: list[Any]) -> str:
    name, *parameters = prior
    shown = parameters[1:] if name == "HalfNormal" else parameters  # its Op has a location, which is 0
    numbers = [f"{p[0]:z.6g}" if len(set(p)) == 1 else f"[{p[0]:z.6g}, …]" for p in shown]
    return f"{name}({', '.join(numbers)})"
