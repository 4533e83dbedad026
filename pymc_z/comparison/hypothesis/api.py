"""`hypothesis`: the Bayes factor of a statement about a model's variables."""

import math
from typing import Any

import pymc as pm

from pymc_z import compat
from pymc_z.comparison.hypothesis.restriction import Restricted, restricted
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, ReliabilityWarning, SamplingError, positive_number, quiet
from pymc_z.evidence.methods import best_evidence
from pymc_z.graph.energy_ops import is_marked
from pymc_z.graph.space import model_in_use
from pymc_z.results.bayes_factor import BayesFactor
from pymc_z.results.evidence import Evidence, improper_dimensions, problems_of
from pymc_z.runtime import limits
from pymc_z.runtime.blocks import threads
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

FULL_MODEL = "the full model"


@serialised
def hypothesis(
    statement: str,
    *,
    against: str | None = None,
    idata: compat.Trace = None,
    model: pm.Model | None = None,
    target_se: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> BayesFactor:
    """DOC"""
    model, rng = model_in_use(model), generator(random_seed)
    each = None if target_se is None else positive_number("target_se", target_se, 0.01) / math.sqrt(2)
    options = {
        "allow_improper": allow_improper,
        "cores": cores,
        "progressbar": progressbar,
        "target_se": each,
    }
    with threads(cores), limits.limited(max_seconds, max_evaluations), quiet(ReliabilityWarning):
        sides = [restricted(model, statement, prior, data_may_change=False)]
        sides += [
            Restricted(model, prior, [])
            if against is None
            else restricted(model, against, prior, data_may_change=False)
        ]
        names, evidences = (statement, FULL_MODEL if against is None else against), []
        for k, (side, seed) in enumerate(zip(sides, rng.spawn(2))):
            with limits.share(1 / (2 - k)):
                evidences.append(
                    best_evidence(
                        side.model,
                        idata=idata if side.model is model else None,
                        prior=None if prior is None else side.prior,
                        random_seed=seed,
                        **options,
                    )
                )
    a, b = evidences
    print("   ", repr(a).replace("\n", " "), "\n   ", repr(b).replace("\n", " "))
    return BayesFactor(a.log_z - b.log_z, math.hypot(a.se, b.se), a.problems + b.problems, (), names)
