"""The model that a statement stands for. Its evidence is that of the data under the statement."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_z.comparison.hypothesis import joint_priors, propriety
from pymc_z.comparison.hypothesis.elimination import Plan, plan
from pymc_z.comparison.hypothesis.reading import read
from pymc_z.comparison.hypothesis.relations import Relation
from pymc_z.comparison.hypothesis.truncation import Truncation
from pymc_z.errors import InputError, quoted
from pymc_z.graph import fixing
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.audit import with_whole_data
from pymc_z.graph.priors.potentials import given_in_prior
from pymc_z.graph.priors.repairs import repaired
from pymc_z.graph.probes import probes
from pymc_z.graph.rewriting import variables_read
from pymc_z.graph.space import model_in_use
from pymc_z.runtime import limits


@dataclass(frozen=True)
class Restricted:
    """``model`` has its own copy of each `pm.Data`. What was fixed or bounded is a deterministic in it.

    ``prior`` is what to pass as ``prior=``: the caller's names that are left, and the statement's potentials.
    The latter count as part of the prior even if they are not named.
    """

    model: pm.Model
    prior: list[str]
    notes: list[str]


@limits.compiling()
def restricted(model: Any, statement: str, prior: Any = None, *, data_may_change: bool = True) -> Restricted:
    """``prior`` is the caller's ``prior=``, which may give a flat variable a proper prior after all."""
    model = repaired(with_whole_data(model_in_use(model))).model
    reading = read(statement, model)
    improper, relations, notes = propriety.improper_names(model, prior), reading.relations, reading.notes
    _require_own_priors(model, [*reading.fixed, *(side for r in relations for side in (r.left, r.right))])
    values = {}
    for rv, given in reading.fixed.items():
        if fixing.can_fix(rv, model, where := ~np.isnan(given)):
            values[rv] = given
        else:
            sides = rv.flatten()[np.flatnonzero(where)].astype("float64"), pt.as_tensor(given[where])
            relations.append(Relation(*sides, "=", statement, is_count=np.dtype(rv.dtype).kind != "f"))
    keep = [side for relation in relations for side in (relation.left, relation.right)]
    result = fixing.fix(model, values, keep, [rv for rv in model.free_RVs if rv.name in improper])
    model, relations = result.rewriting.model, [r.mapped(result.rewriting.of) for r in relations]
    if result.removed:
        notes.append(f"{statement!r} also removes {quoted(result.removed)}.")
    if relations:
        model = _truncated(model, relations, statement, improper, data_may_change)
    names = [
        getattr(entry, "name", entry)
        for entry in (prior if isinstance(prior, list | tuple | set) else [prior])
    ]
    terms = [v for v in model.free_RVs + model.potentials if v.name in names or given_in_prior(v) is not None]
    return Restricted(model, [term.name for term in terms], notes)


def _require_own_priors(model: pm.Model, graphs: list[Any]) -> None:
    lineage = set(ancestors(graphs, blockers=model.observed_RVs))
    if names := [rv.name for rv in model.free_RVs if rv in lineage and prior_kinds.is_imputed_jointly(rv)]:
        raise InputError(
            f"The statement rests on {quoted(names)}, the missing part of multivariate data, which has no "
            "prior apart from the observed part. Make the statement of the model's parameters."
        )


def _truncated(
    model: pm.Model, relations: list[Relation], text: str, improper: Collection[str], data_may_change: bool
) -> pm.Model:
    while True:
        points = probes(model, data_may_change)
        barred = [rv for rv in model.free_RVs if rv.name in improper]
        found = plan(model, relations, points, barred)
        blocking = dict.fromkeys(at.variable for row in found.walls for at in row.slopes)
        joint = [rv for rv in blocking if rv not in barred and joint_priors.can_separate(rv, model)]
        if not joint:
            break
        model, relations = joint_priors.separated(model, joint, relations)
    _require_solved(found, model, improper)
    truncation = Truncation(model, found, points[0], barred)
    propriety.hold_improper(truncation, improper, text)
    if any(step.rows[0].kind == "=" for step in found.steps):
        propriety.require_finite_density(truncation, improper, text)
    return truncation.model


def _require_solved(found: Plan, model: pm.Model, improper: Collection[str]) -> None:
    """An inequality can be a wall, but an equality of real numbers has no volume."""
    for row in found.walls:
        if (names := {at.variable.name for at in row.slopes}) <= set(improper):
            raise propriety.undefined(row.text, sorted(names))
    unsolved = [(row.text, [at.variable for at in row.slopes]) for row in found.walls if row.kind == "="]
    unsolved += [
        (r.text, variables_read(model, [r.left, r.right]))
        for r in found.opaque
        if r.kind == "=" and not r.is_count
    ]
    for text, variables in unsolved:
        if names := {rv.name for rv in variables if rv.name in improper}:
            raise propriety.undefined(text, sorted(names))
        raise InputError(
            f"{text!r} could not be solved for any of {quoted(dict.fromkeys(rv.name for rv in variables))}. "
            "An equality must be linear in one variable, perhaps behind a link such as exp, with a slope of "
            "one sign. Make the statement of those variables themselves, or test a small interval instead."
        )
