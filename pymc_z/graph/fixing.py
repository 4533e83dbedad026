"""Fix free variables, or some of their elements, as `pm.do` does. A scale of 0 fixes what it scaled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import SimplexTransform
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_z.errors import InputError, quoted
from pymc_z.graph import elements
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.energy_ops import potential_name
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.wrappers import components, is_marginal, op_name
from pymc_z.graph.probes import Point, log_densities, probes, space_of, values_at
from pymc_z.graph.rewriting import Rewriting, Rule, assembled, variables_read
from pymc_z.graph.zeros import Zeros
from pymc_z.runtime.arrays import Flags, Floats

_INSIDE = 1e-9  # of the way to a valid value; a bound itself may have no density


@dataclass(frozen=True)
class Fixed:
    """``removed`` are the free variables that went with those fixed."""

    rewriting: Rewriting
    removed: list[str]


def can_fix(rv: Any, model: pm.Model, where: Flags) -> bool:
    """Whether the other elements then have a known prior, given the variable's parents."""
    if is_marginal(rv):
        return False
    op, transform = rv.owner.op, model.rvs_to_transforms[rv]
    return (
        bool(where.all())
        or (isinstance(op, pm.MvNormal) and transform is None)
        or (isinstance(op, pm.Dirichlet) and isinstance(transform, SimplexTransform))
        or op_name(rv) == "ZeroSumNormalRV"
        or elements.are_independent(rv, model)
    )


def fix(
    model: pm.Model, values: Mapping[Any, Floats], keep: Sequence[Any], improper: Collection[Any]
) -> Fixed:
    """``values`` has an array for each variable, NaN where it is free. What ``keep`` reads is not removed."""
    example = space_of(model).example
    zeros, rules, whole, partly = Zeros(model, example), dict[Any, Rule](), [], []
    for rv in model.free_RVs:  # parents come first
        given = values.get(rv, np.full(np.shape(example[rv]), np.nan))
        if rv in values:
            _require_in_support(model, rv, given, example)
        is_given = ~np.isnan(given)
        collapsed, location = _collapsed(rv, model, zeros, example)
        if not (where := is_given | collapsed).any():
            rules |= {rv: partial(_straight_walk, given.shape)} if _has_no_steps(rv, zeros) else {}
            continue
        rules[rv] = partial(_partly_fixed, given, collapsed & ~is_given, location)
        zeros.know(rv, (given == 0) | (collapsed & ~is_given & _is_zero(location, zeros)))
        whole += [rv] if is_given.all() else []
        partly += [] if where.all() else [rv]
    if barred := [rv.name for rv in rules if rv in improper]:
        raise _arbitrary(barred, "fixed")
    own = [potential_name(rv.name) for rv in rules if prior_kinds.is_energy(rv)]
    roots = [*model.observed_RVs, *(p for p in model.potentials if p.name not in own), *keep]
    needed = set(ancestors(roots)) | set(keep)
    live = zeros.live(roots, whole)
    unused = [rv for rv in model.free_RVs if rv in needed and rv not in live and rv not in rules]
    unused = [rv for rv in unused if not (is_marginal(rv) or prior_kinds.is_imputed_jointly(rv))]
    if barred := [rv.name for rv in unused if rv in improper]:
        raise _arbitrary(barred, "left with nothing that depends on it")
    rules |= {rv: lambda _, old: np.asarray(example[old]) for rv in unused}
    # Whatever else reads them, as a prediction may, goes too.
    others = [rv for rv in model.free_RVs if rv not in needed and rv not in rules]
    lost = [
        v for v in others + model.deterministics if unused and zeros.live([v], whole).intersection(unused)
    ]
    rules |= {rv: lambda _, old: np.asarray(example[old]) for rv in others if rv in lost}
    rewriting = Rewriting(model, rules, {*own, *(v.name for v in unused + lost)})
    _require_densities(rewriting.finished(), model, values, rules)
    gone = rules.keys() - {*values, *partly}
    return Fixed(rewriting, [rv.name for rv in model.free_RVs if rv in gone])


def _arbitrary(names: list[str], fate: str) -> InputError:
    return InputError(
        f"{quoted(names)} has an improper prior and would be {fate}, so the Bayes factor would hold an "
        "arbitrary constant. Give it a proper prior; or, if a pm.Potential is its prior, name that in prior=."
    )


def _is_zero(graph: Any, zeros: Zeros) -> Any:
    if graph is None:
        return False
    if all(v.owner or isinstance(v, Constant) for v in ancestors([graph])):
        return values_at([graph], {})[0] == 0
    return False if (where := zeros.of(graph)) is None else where


def _collapsed(rv: Any, model: pm.Model, zeros: Zeros, example: Point) -> tuple[Flags, Any]:
    """The elements whose scale has become 0, and a graph of the values that they then have."""
    op, shape = rv.owner.op, np.shape(example[rv])
    location, where = None, None
    if pair := elements.location_and_scale(rv):
        location, where = pair[0], zeros.of(pair[1])
    elif isinstance(op, pm.LogNormal):
        location, where = pt.exp(op.dist_params(rv.owner)[0]), zeros.of(op.dist_params(rv.owner)[1])
    elif op_name(rv) == "ZeroSumNormalRV":
        location, where = pt.zeros(()), zeros.of(op.dist_params(rv.owner)[0])
    elif isinstance(op, pm.HalfCauchy | pm.HalfStudentT | pm.Exponential):
        location, where = pt.zeros(()), zeros.of(op.dist_params(rv.owner)[-1])
    elif isinstance(op, pm.MvNormal):
        location, where = op.dist_params(rv.owner)[0], zeros.of(op.dist_params(rv.owner)[1])
        where = None if where is None else np.diagonal(where, axis1=-2, axis2=-1)
    where = np.broadcast_to(False if where is None else where, shape)
    return (where, location) if can_fix(rv, model, where) else (np.zeros(shape, bool), None)


def _has_no_steps(rv: Any, zeros: Zeros) -> bool:
    pair = elements.location_and_scale(rv.owner.inputs[1]) if op_name(rv) == "RandomWalkRV" else None
    return pair is not None and zeros.is_all(pair[1])


def _straight_walk(shape: tuple[int, ...], copy: Rewriting, old: Any) -> Any:
    start, step = old.owner.inputs[:2]
    drift = pt.broadcast_to(copy.of(step.owner.op.dist_params(step.owner)[-2]), (shape[-1] - 1, *shape[:-1]))
    first = copy.free(
        f"{old.name}_start", copy.distribution(start), _default_transform(start.owner.op, start)
    )
    return pt.moveaxis(pt.concatenate([first, first + drift.cumsum(axis=0)]), 0, -1)


def _partly_fixed(given: Floats, collapsed: Flags, location: Any, copy: Rewriting, old: Any) -> Any:
    model, shape, is_given = copy.original, given.shape, ~np.isnan(given)
    where, known = is_given | collapsed, pt.as_tensor(np.where(is_given, given, 0).astype(old.dtype))
    if collapsed.any():
        known = pt.switch(collapsed, copy.of(location), known)
    if where.all():
        return known
    dist, transform, name = copy.distribution(old), model.rvs_to_transforms[old], f"{old.name}_free"
    if elements.can_be_split(old, model):
        places, rest = np.flatnonzero(where), np.flatnonzero(~where)
        free = copy.free(name, elements.part(dist, shape, rest), transform)
        return assembled([(places, known.flatten()[places]), (rest, free)], shape)
    if op_name(old) == "ZeroSumNormalRV":
        return _summing_to_zero(copy.free(name, dist, transform), old, given, collapsed)
    if isinstance(old.owner.op, pm.Dirichlet):
        return _summing_to_one(copy, old, given)
    if not isinstance(old.owner.op, pm.MvNormal):  # the elements that are passed over integrate to 1
        return pt.switch(where, known, copy.free(name, dist, transform))
    # Matheron's rule moves a normal draw to one that is conditional on some of its elements.
    unit = np.eye(shape[-1])
    rng, size, mean, covariance = dist.owner.inputs
    covariance = covariance + unit * collapsed[..., None] if collapsed.any() else covariance
    x = copy.free(name, dist.owner.op.make_node(rng, size, mean, covariance).outputs[1])
    if is_given.any():
        block = covariance * (is_given[..., None] & is_given[..., None, :]) + unit * ~is_given[..., None]
        pull = pt.linalg.solve(block, is_given * (known - x), assume_a="pos", b_ndim=1)
        x = x + (covariance * pull[..., None, :]).sum(axis=-1)
    return pt.switch(where, known, x)


def centred(x: Any, axes: int) -> Any:
    """With no mean along any of its last ``axes``."""
    for axis in range(-axes, 0):
        x = x - x.mean(axis=axis, keepdims=True)
    return x


def _summing_to_zero(x: Any, old: Any, given: Floats, collapsed: Flags) -> Any:
    """Matheron's rule again. The covariance is a multiple of the projection that centres."""
    if collapsed.any():
        raise InputError(f"Only some of the scales of {old.name!r} would be 0. Fix all of them, or none.")
    places = np.flatnonzero(~np.isnan(given))
    units = (np.arange(given.size) == places[:, None]).astype(float).reshape(-1, *given.shape)
    columns, wanted = centred(units, old.owner.op.ndim_supp).reshape(len(places), -1).T, given.flat[places]
    gain = columns @ np.linalg.pinv(columns[places], rcond=1e-10)
    if not np.allclose(gain[places] @ wanted, wanted):
        raise InputError(f"{old.name!r} sums to zero, which those values of its elements do not allow.")
    moved = x + pt.dot(gain, wanted - x.flatten()[places]).reshape(given.shape)
    return pt.switch(np.isnan(given), moved, np.nan_to_num(given))


def _summing_to_one(copy: Rewriting, old: Any, given: Floats) -> Any:
    """A Dirichlet's other shares divide what is left, by a smaller Dirichlet."""
    rows, dist = given.reshape(-1, given.shape[-1]), copy.distribution(old)
    counts, left = np.isnan(rows).sum(axis=1), 1 - np.nansum(rows, axis=1)
    if np.any(rows < 0) or np.any(np.where(counts, -left, abs(left)) > _INSIDE):
        raise InputError(f"{old.name!r} has shares that sum to 1, which those values do not allow.")
    a = pt.broadcast_to(dist.owner.op.dist_params(dist.owner)[0], given.shape).flatten()
    pieces = [(np.flatnonzero(~np.isnan(rows)), rows[~np.isnan(rows)])]
    for count in np.unique(counts[counts > 0]):
        places = np.flatnonzero(np.isnan(rows) & (counts == count)[:, None])
        shares = np.maximum(left[counts == count, None], 0)
        if count > 1:
            rest = pm.Dirichlet.dist(a[places].reshape((len(shares), int(count))))
            shares = shares * copy.free(f"{old.name}_free", rest, copy.original.rvs_to_transforms[old])
        pieces.append((places, shares))
    return assembled(pieces, given.shape)


def _require_in_support(model: pm.Model, rv: Any, given: Floats, example: Point) -> None:
    """Or on its edge, for some values of its parents."""
    where, transform = ~np.isnan(given), model.rvs_to_transforms[rv]
    if not is_real(rv) and np.any(given[where] % 1):
        raise InputError(f"{rv.name!r} takes only whole numbers, so it cannot be {_shown(given)}.")
    if not (where.all() or elements.are_independent(rv, model)):
        return

    def is_met_at(point: Point) -> bool:
        inside = given + _INSIDE * (point[rv] - given) * is_real(rv)
        value = np.where(where, inside, point[rv]).astype(rv.dtype)
        if transform and rv.dtype == "float64":
            there = transform.backward(
                transform.forward(pt.as_tensor(value), *rv.owner.inputs), *rv.owner.inputs
            )
            if not np.allclose(values_at([there], point)[0], value, rtol=1e-6):
                return False
        # A density that underflows is no sign of the support's edge.
        is_settled = transform is not None and rv.dtype == "float64"
        return is_settled or bool(np.all(log_densities(model, rv, [point | {rv: value}])[0] > -np.inf))

    if not (is_met_at(example) or any(map(is_met_at, probes(model)))):
        raise InputError(f"{rv.name!r} cannot be {_shown(given)}, which lies outside its prior's support.")


def _shown(given: Floats) -> str:
    return ", ".join(f"{value:g}" for value in np.unique(given[~np.isnan(given)])[:6])


def _require_densities(
    copy: pm.Model, model: pm.Model, values: Mapping[Any, Floats], gone: Collection[Any]
) -> None:
    """A value on the edge of a prior's support may be one that a parameter cannot take."""
    if not any(model.rvs_to_transforms[rv] for rv in values):
        return
    example = space_of(copy).example
    for old in model.basic_RVs:
        if old in gone or any(map(prior_kinds.is_energy, components(old))):
            continue
        if set(gone).isdisjoint(variables_read(model, old.owner.inputs)):
            continue
        rv = copy[old.name]
        if all(np.isnan(log_p).any() for log_p in log_densities(copy, rv, [example])) and all(
            np.isnan(log_p).any() for log_p in log_densities(copy, rv, probes(copy))
        ):
            raise InputError(
                f"With {quoted(v.name for v in values)} fixed there, {old.name!r} has a parameter that is "
                "out of its range, and no density. Test a small interval instead; or, for a random effect, "
                "write it as the scale times a standard variable."
            )
