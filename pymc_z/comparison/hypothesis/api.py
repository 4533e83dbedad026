"""`hypothesis`: the Bayes factor of a statement about a model's variables."""

import math
from typing import Any

import numpy as np
import pymc as pm

from pymc_z import compat
from pymc_z.comparison.hypothesis.restriction import Restricted, restricted
from pymc_z.diagnostics.problem import Problem, warn_unreliable
from pymc_z.errors import InputError, ReliabilityWarning, positive_number, quiet, quoted
from pymc_z.evidence.exploration import NoDensityError
from pymc_z.graph.energy_ops import is_marked
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.probes import log_densities, probes
from pymc_z.graph.rewriting import variables_read
from pymc_z.graph.space import model_in_use
from pymc_z.posterior.evidence import evidence_of
from pymc_z.results import traces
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
    """The Bayes factor of a statement about a model's variables, over another or over the model as written.

    Each statement H stands for a model with the same likelihood and a restricted prior, whose evidence is
    ∫ p(y | θ) p(θ | H) dθ. That is estimated as by `estimate_z`, so it stays right where no posterior draw
    comes near H.

    ==========================  ==================================================================
    ``delta = 0``, ``b = 0``    fixes a variable or some of its elements, as `pm.do` does
    ``tau = 0``                 also removes the random effects that a scale had
    ``mu[north] = mu[south]``   conditions the prior on the difference being 0
    ``-0.1 < delta < 0.1``      truncates the prior, and renormalises it
    ``a > 0 & b > 2 * a``       joins claims; the operators are ``+ - * /`` and ``= < <= > >=``
    ==========================  ==================================================================

    Parameters
    ----------
    statement
        It may name free variables, deterministics and `pm.Data`, in backticks if need be, and index them by
        label or position. A claim about an array holds for each element. It is parsed, and never run.
    against
        The statement in the denominator. By default, the model as written.
    idata
        A trace of the model as written, for that side's evidence.
    model
        A PyMC or Bambi model. By default, the one in context.
    target_se
        The standard error to reach in the log Bayes factor. By default each side has that of `estimate_z`,
        which for a small model comes to a few tenths of a percent.
    max_evaluations, max_seconds
        Limits on the whole call, which the two sides share.
    prior, allow_improper, random_seed, cores, progressbar
        As in `estimate_z`. An improper prior must be one that the statement leaves alone.

    Examples
    --------
    >>> pz.hypothesis("delta > 0", against="delta = 0", model=model).report()
    >>> pz.hypothesis("mu[low] < mu[medium] < mu[high]", model=model).bf
    """
    model, seeds = model_in_use(model), generator(random_seed).spawn(2)
    if not model.observed_RVs and all(map(is_marked, model.potentials)):
        raise InputError("The model has no data to weigh a statement by. Give it an observed variable.")
    each = None if target_se is None else positive_number("target_se", target_se, 0.01) / math.sqrt(2)
    options: dict[str, Any] = {
        "target_se": each,
        "allow_improper": allow_improper,
        "cores": cores,
        "progressbar": progressbar,
    }
    with threads(cores), limits.limited(max_seconds, max_evaluations), quiet(ReliabilityWarning):
        first, notes = restricted(model, statement, prior, data_may_change=False), []
        second = None if against is None else restricted(model, against, prior, data_may_change=False)
        if second and idata is not None:  # it adds nothing, but a wrong one should not pass in silence
            traces.posterior_draws(idata, model, {})
            notes.append("The trace was not used, as neither side is the model as written.")
        # The model as written is mostly the easier, and what it leaves of its half goes to the statement.
        with limits.share(0.5):
            if second is None:
                b = evidence_of(model, idata=idata, prior=prior, random_seed=seeds[1], **options)
            else:
                b = _evidence(second, str(against), prior, random_seed=seeds[1], **options)
        a = _evidence(first, statement, prior, random_seed=seeds[0], **options)
    if a.log_z == b.log_z == -math.inf:
        raise InputError(f"The data are impossible under both {statement!r} and {against!r}.")
    names = statement, FULL_MODEL if against is None else against
    notes += [note for side in (a, b) if side.log_z == -math.inf for note in side.notes]
    notes += formula.notes if (formula := formula_of(model)) else []
    notes = list(dict.fromkeys([*first.notes, *(second.notes if second else ()), *notes]))
    warn_unreliable(problems := _problems(names, a, b))
    log_bf, se = a.log_z - b.log_z, math.hypot(a.se, b.se)
    return BayesFactor(log_bf, se, problems, tuple(notes), names, (a.method, b.method))


def _evidence(side: Restricted, statement: str, prior: Any, **options: Any) -> Evidence:
    """With no ``prior``, a constraint of the user's own is still reported as ambiguous."""
    try:
        return evidence_of(side.model, prior=None if prior is None else side.prior, **options)
    except NoDensityError as error:
        model, points = side.model, probes(side.model)
        impossible = [
            rv
            for rv in model.observed_RVs
            if all(np.isneginf(log_p).any() for log_p in log_densities(model, rv, points))
        ]
        if not impossible:
            raise InputError(
                f"No point was found at which {statement!r} holds and the model has any density. Either the "
                "prior gives it no probability, or a potential rules it out."
            ) from error
    cause = f"The data in {quoted(rv.name for rv in impossible)} are impossible under {statement!r}"
    if not all(variables_read(model, rv.owner.inputs) for rv in impossible):
        return Evidence(-math.inf, 0.0, notes=(f"{cause}.",))
    remedy = "If they are so at every value of the other variables, this result is exact."
    doubt = Problem("zero_density", f"{cause}, at every point that was tried.", remedy)
    return Evidence(-math.inf, 0.0, problems=(doubt,))


def _problems(names: tuple[str, str], a: Evidence, b: Evidence) -> tuple[Problem, ...]:
    problems = [
        problem.within(f"The estimate for {name!r} is not reliable.")
        for name, evidence in zip(names, (a, b), strict=True)
        for problem in (evidence.problems if evidence.log_z == -math.inf else problems_of(evidence))
    ]
    if len({improper_dimensions(a), improper_dimensions(b)} - {None}) > 1:
        cause = (
            "The two sides do not share their improper priors, so their ratio holds an arbitrary constant."
        )
        problems.append(
            Problem("improper_prior", cause, "Give a proper prior to what the statement is about.")
        )
    return tuple(problems)
