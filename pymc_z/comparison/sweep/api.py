"""`sweep` and `sequential`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_z.comparison.hypothesis.restriction import restricted
from pymc_z.comparison.sweep.anchors import Settings, Subject
from pymc_z.comparison.sweep.table import filled, of_the_pair, problems_in, rows_of, scalars_of, table_of
from pymc_z.diagnostics.problem import warn_unreliable
from pymc_z.errors import InputError, positive_number, quoted
from pymc_z.graph.energy_ops import observed_energies
from pymc_z.graph.first_rows import ROWS_SEEN, Rows, rows_of_data, with_first_rows
from pymc_z.graph.from_bambi.twins import is_bambi_model
from pymc_z.graph.recentring import with_centred_width
from pymc_z.graph.space import model_in_use
from pymc_z.graph.swept import Swept, unknown_name, with_a_free_variable, with_data_called
from pymc_z.results.sweep import Sweep
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import serialised
from pymc_z.runtime.random import generator

_MOST_VALUES = 10_000
_EVERY_ROW_UP_TO, _DEFAULT_SIZES = 30, 20


@serialised
def sweep(
    name: str,
    values: Any,
    *,
    against: Any = None,
    var_names: Any = (),
    model: pm.Model | None = None,
    target_se: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Sweep:
    """log Z, and Bayes factors, as one number takes each of ``values``: a prior's width, or a temperature.

    The least and the greatest value get a full `estimate_z`. Draws of one are then carried to the other by
    sequential Monte Carlo, as Z(v') / Z(v) = E_v[p_v'(x) / p_v(x)], and must arrive at its log Z. Where they
    do not, the value in the middle gets a full estimate too.

    Parameters
    ----------
    name
        A `pm.Data` that holds one number. Or a constant parameter of a prior, such as ``"x.sigma"``, whose
        elements then all take each value. The model is left as it was.
    values
        Up to 10,000 numbers, in any order.
    against
        A statement, as for `hypothesis`, or a model of the same data. If that has ``name``, it is swept too.
    var_names
        Free variables or deterministics, whose posterior mean and variance are wanted at each value. Up to
        1,000 numbers, and 100,000 over all the values.
    model
        By default, the model in context.
    target_se
        Of each log Z. By default 0.02, and up to 0.05 between estimates where less would be dear.
    max_evaluations
        A limit on each full estimate, as in `estimate_z`.
    max_seconds
        A limit on the whole call's wall time, compiling aside. Rows that it leaves out are NaN, and flagged.
    prior, allow_improper
        As in `estimate_z`, for both models.
    random_seed, cores, progressbar
        As in `pm.sample`. A seed gives the same result on any number of cores.

    Returns
    -------
    Sweep
        Its ``table`` has a row for each distinct value, in the order given.

    Examples
    --------
    >>> with pm.Model():
    ...     delta = pm.Cauchy("delta", 0, pm.Data("width", 0.707))
    ...     pm.Normal("y", delta, 1, observed=y)
    ...     result = pz.sweep("width", np.geomspace(0.1, 3, 20), against="delta = 0")
    >>> pz.plot_sweep(result)
    """
    if not isinstance(name := getattr(name, "name", name), str):
        raise InputError(
            f'name must be that of a pm.Data or of a prior\'s parameter, such as "x.sigma"; got {name!r}.'
        )
    index, names = (
        pd.Index(_distinct("values", values, "np.geomspace(0.1, 10, 20)"), name=name),
        _names(var_names),
    )
    options = {"max_evaluations": max_evaluations, "allow_improper": allow_improper, "cores": cores}
    settings = _settings(target_se, max_seconds, random_seed, progressbar=progressbar, **options)
    given = model_in_use(model)
    pair = _Pair.of(with_data_called(given, name) or given, against, prior)
    if pair.other is not None:
        pair = replace(pair, other=with_data_called(pair.other, name) or pair.other)
    swept = Swept.of(pair.models, name)
    if not swept.data:
        raise unknown_name(given, name)
    swept.require_to_hold(index.to_numpy())
    if not any(swept.changes(own, names if own is pair.model else ()) for own in pair.models):
        raise InputError(
            f"Nothing in the density depends on {name!r}. Use it in a distribution or a potential."
        )
    if index.min() > 0:
        pair = replace(pair, model=with_centred_width(pair.model, name))
        pair = replace(pair, other=pair.other and with_centred_width(pair.other, name))
        swept = swept.joined_by(*pair.models)
    notes = [f"{name!r} is an integer, so each value had an estimate of its own."] * (not swept.is_real)
    return _warned(_swept(pair, swept, index, names, settings, notes))


@serialised
def sequential(
    *,
    against: Any,
    sizes: Any = None,
    dim: str | int | None = None,
    var_names: Any = (),
    model: pm.Model | None = None,
    target_se: float | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    prior: Any = None,
    allow_improper: bool = False,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Sweep:
    """log Z = log p(y₁, …, yₙ), and the Bayes factor, for the first n rows of the data at each of ``sizes``.

    Predictors are cut with their observations, and priors stay as they are written. It works as `sweep`
    does, and takes that call's other arguments. It refuses a model in which it cannot tell the rows apart.

    Parameters
    ----------
    against
        A statement, as for `hypothesis`, or a model of the same rows in the same order. Or None.
    sizes
        Numbers of rows. By default every number up to 30 rows, and otherwise 20 that are evenly spaced. Under
        an improper prior, these begin where Z is finite.
    dim
        The dim or the axis of the observed variables that holds the rows. By default, the first.

    Returns
    -------
    Sweep
        Its ``table`` is indexed by the number of rows seen.

    Examples
    --------
    >>> pz.plot_sweep(pz.sequential(against="slope = 0", model=regression))
    """
    names = _names(var_names)
    options = {"max_evaluations": max_evaluations, "allow_improper": allow_improper, "cores": cores}
    settings = _settings(target_se, max_seconds, random_seed, progressbar=progressbar, **options)
    pair = _Pair.of(model_in_use(model), against, prior)
    cut, rows = _cut(pair.model, pair.prior, dim, settings)
    index = pd.Index(_sizes(sizes, len(rows.values)), name="rows")
    if pair.other is not None:
        other, its_rows = _cut(pair.other, pair.other_prior, dim, settings)
        _require_same_order(rows, its_rows)
        pair = replace(pair, other=other)
    pair = replace(pair, model=cut)
    swept, may_skip = Swept.of(pair.models, ROWS_SEEN), sizes is None and bool(allow_improper)
    return _warned(
        replace(_swept(pair, swept, index, names, settings, rows.notes, may_skip), is_sequential=True)
    )


@dataclass(frozen=True)
class _Pair:
    """The model, and any ``other`` that it is set against, each with its ``prior=``."""

    model: pm.Model
    prior: Any
    other: pm.Model | None = None
    other_prior: Any = None
    label: str | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, model: pm.Model, against: Any, prior: Any) -> "_Pair":
        model = with_a_free_variable(model)  # here, as a job's copy would not see the swept data change
        if against is None:
            return cls(model, prior)
        if isinstance(against, str):
            restriction = restricted(model, against, prior)
            names = None if prior is None else restriction.prior
            return cls(model, prior, restriction.model, names, f'"{against}"', restriction.notes)
        if not (isinstance(against, pm.Model) or is_bambi_model(against)):
            raise InputError(
                f'against must be a statement, such as "delta = 0", or a model; got {type(against).__name__}.'
            )
        other, names = with_a_free_variable(model_in_use(against)), _names(prior, "prior")
        own = [name for name in names if name in model.named_vars or name not in other.named_vars]
        others = [term.name for term in other.potentials + other.free_RVs if term.name in names]
        label = "the other model"
        return (
            cls(model, None, other, None, label) if prior is None else cls(model, own, other, others, label)
        )

    @property
    def models(self) -> list[pm.Model]:
        return [self.model] if self.other is None else [self.model, self.other]


def _swept(
    pair: _Pair,
    swept: Swept,
    index: pd.Index,
    names: list[str],
    settings: Settings,
    notes: list[str],
    may_skip: bool = False,
) -> Sweep:
    """If it ``may_skip``, the first values are left out for as long as a Z is infinite there."""
    values, others = np.sort(index.to_numpy(float)), None
    with swept.at(values[-1]):
        scalars = scalars_of(pair.model, names, len(values))
    if pair.other is not None:
        other = filled(Subject(pair.other, pair.other_prior, swept, (), settings), values, share=0.5)
        others = rows_of(other, index)
    curve = filled(Subject(pair.model, pair.prior, swept, names, settings), values)
    rows, pairs_own = rows_of(curve, index), of_the_pair(curve, other) if others else ((), ())
    is_infinite = [a.is_infinite or b.is_infinite for a, b in zip(rows, others or rows, strict=True)]
    if may_skip and (first := int(np.argmin(is_infinite))):
        notes = [
            *notes,
            f"The table begins at {index[first]} rows, as an improper prior left Z infinite before.",
        ]
        index, rows, others = index[first:], rows[first:], others and others[first:]
    table = table_of(rows, others, scalars, index)
    table["reliable"] &= not pairs_own[0]
    return Sweep(
        table=table,
        name=index.name,
        against=pair.label,
        variables=tuple(scalars),
        estimates=sum(row.is_anchor for row in rows),
        problems=(
            *problems_in(rows, index),
            *problems_in(others or [], index, f", for {pair.label}"),
            *pairs_own[0],
        ),
        notes=(*notes, *pair.notes, *pairs_own[1]),
    )


def _warned(result: Sweep) -> Sweep:
    warn_unreliable(result.problems, "Not every row is reliable.")
    return result


def _settings(target_se: Any, max_seconds: Any, random_seed: Any, **options: Any) -> Settings:
    return Settings(
        options,
        None if target_se is None else positive_number("target_se", target_se, 0.02),
        math.inf if max_seconds is None else positive_number("max_seconds", max_seconds, 60),
        generator(random_seed),
    )


def _names(given: Any, argument: str = "var_names") -> list[str]:
    is_one = isinstance(given, str) or hasattr(given, "owner") or not isinstance(given, Iterable)
    names = [
        getattr(entry, "name", entry) for entry in (() if given is None else [given] if is_one else given)
    ]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be names of the model's variables; got {given!r}.")
    return list(dict.fromkeys(map(str, names)))


def _distinct(argument: str, given: Any, example: str) -> Floats:
    """In the order given."""
    is_lazy = (
        isinstance(given, Iterable)
        and not hasattr(given, "__array__")
        and not isinstance(given, str | bytes | Mapping)
    )
    numbers = np.atleast_1d(np.asarray(list(given) if is_lazy else given, dtype=object))
    are_numbers = all(isinstance(v, Real) and not isinstance(v, bool) and math.isfinite(v) for v in numbers)
    if not (numbers.size and are_numbers):
        raise InputError(
            f"{argument} must be a flat list of finite numbers, such as {example}; got {given!r:.200}."
        )
    if len(distinct := pd.unique(numbers.astype(float))) > _MOST_VALUES:
        raise InputError(
            f"{argument} has {len(distinct):,} numbers, and the most is {_MOST_VALUES:,}. Pass fewer."
        )
    return distinct


def _sizes(given: Any, count: int) -> Any:
    if given is None:
        steps = count if count <= _EVERY_ROW_UP_TO else _DEFAULT_SIZES
        return np.arange(1, steps + 1) * count // steps
    sizes = _distinct("sizes", given, "[10, 20, 50]")
    if (wrong := sizes[(sizes < 1) | (sizes > count) | (sizes % 1 != 0)]).size:
        raise InputError(
            f"sizes must be whole numbers from 1 to {count}, the number of rows; got {wrong[0]:g}."
        )
    return sizes.astype(np.int64)


def _cut(model: pm.Model, prior: Any, dim: Any, settings: Settings) -> tuple[pm.Model, Rows]:
    if energies := observed_energies(model):
        raise InputError(
            f"The observed energy {quoted(rv.name for rv in energies)} has a Z(θ) that is worked out for all "
            "its rows at once. Call pz.estimate_z on a model of each of the shorter data sets."
        )
    # The audit reads the likelihoods before the cut hides them.
    with settings.job(model, prior) as job, np.errstate(all="ignore"):
        rows = rows_of_data(job.prior_space, job.audit, dim)
        return with_first_rows(job.prior_space.model, rows), rows


def _require_same_order(rows: Rows, others: Rows) -> None:
    a, b = np.sort(rows.values, axis=1), np.sort(others.values, axis=1)
    if a.shape != b.shape or not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True):
        raise InputError(
            f"The two models do not have the same rows in the same order: one has {len(a)} and the other "
            f"{len(b)}{', with other values' * (len(a) == len(b))}. Give both the same observed data."
        )
