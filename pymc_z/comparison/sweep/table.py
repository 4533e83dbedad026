"""From the curves of a model and of what it is set against, to a `Sweep`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_z.comparison.bayes_factors import bayes_factor
from pymc_z.comparison.sweep.anchors import Row, Subject
from pymc_z.comparison.sweep.curve import Curve
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError, ReliabilityWarning, SamplingError, quiet, quoted
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.priors.audit import with_whole_data
from pymc_z.graph.priors.repairs import repaired
from pymc_z.graph.space import Space
from pymc_z.results import traces
from pymc_z.results.bayes_factor import bf_of
from pymc_z.runtime.arrays import Floats

_MOST_SCALARS, _MOST_CELLS, _MOST_VALUES_SHOWN = 1000, 100_000, 5


def scalars_of(model: pm.Model, names: Sequence[str], rows: int) -> list[str]:
    """A label for each element of these variables."""
    if not names:
        return []
    space = Space(repaired(with_whole_data(model)).model, integrable=False, fitting=True)
    slots = {slot.name: slot for slot in space.natural + space.deterministics()}
    if formula := formula_of(model):  # its traces lack these
        slots = {name: slot for name, slot in slots.items() if name not in formula.hidden}
    if unknown := [name for name in names if name not in slots]:
        raise InputError(
            f"var_names has {quoted(unknown)}, and takes names of free variables and deterministics: "
            f"{quoted(slots)}."
        )
    if (size := sum(slots[name].size for name in names)) > (most := min(_MOST_SCALARS, _MOST_CELLS // rows)):
        raise InputError(
            f"var_names has {size:,} numbers, and a sweep of {rows:,} values takes up to {most:,}. Name a "
            "pm.Deterministic that summarises them."
        )
    arrays, labels = traces.dataset({n: np.zeros(slots[n].shape) for n in names}, space.model, ()), []
    for name in names:
        axes = [arrays[dim].to_numpy().tolist() for dim in arrays[name].dims]
        axes = [axis if len(set(map(str, axis))) == len(axis) else range(len(axis)) for axis in axes]
        labels += [f"{name}[{', '.join(map(str, own))}]" if own else name for own in itertools.product(*axes)]
    return labels


def filled(subject: Subject, values: Floats, share: float = 1.0) -> Curve:
    """With at least one estimate, in this ``share`` of the time; and no more if the value changes nothing."""
    subject.settings.reserved = 1 - share
    curve = Curve(subject, values if subject.swept.changes(subject.model, subject.names) else values[-1:])
    curve.fill()
    if curve.evidence is None:
        if subject.settings.interrupted:
            raise KeyboardInterrupt
        seconds = subject.settings.max_seconds
        raise curve.error or SamplingError(
            f"The time, max_seconds={seconds:g}, ran out before there was any result. Raise max_seconds."
        )
    return curve


def rows_of(curve: Curve, index: pd.Index) -> list[Row]:
    """In the order of ``index``. A curve of one value stands for all."""
    settings, rows = curve.subject.settings, []
    cause = f"The time, max_seconds={settings.max_seconds:g}, ran out."
    late = Problem("out_of_time", cause, "Raise max_seconds.")
    stopped = Problem("interrupted", "The call was interrupted.", "Let it run for longer.")
    for place in np.searchsorted(curve.values, index):
        row = curve.rows.get(place, Row(problems=[stopped if settings.interrupted else late]))
        # An estimate knows only of the time that it would need itself.
        rows.append(replace(row, problems=[late if own.code == late.code else own for own in row.problems]))
    return rows


def table_of(rows: list[Row], others: list[Row] | None, scalars: list[str], index: pd.Index) -> pd.DataFrame:
    columns: dict[str, Any] = {
        "log_z": np.array([row.log_z for row in rows]),
        "se": np.array([row.se for row in rows]),
        "reliable": np.array([not row.problems for row in rows]),
    }
    if others is not None:
        columns["reliable"] &= [not row.problems for row in others]
        columns["log_bf"] = columns["log_z"] - [row.log_z for row in others]
        columns["log_bf_se"] = np.hypot(columns["se"], [row.se for row in others])
        columns["bf"] = bf_of(columns["log_bf"])
    unknown = np.full((len(scalars), 4), np.nan)
    moments = np.array([unknown if row.moments is None else row.moments for row in rows])
    for label, (mean, mean_se, variance, variance_se) in zip(
        scalars, moments.transpose(1, 2, 0), strict=True
    ):
        # Where every draw was the same, as on a frozen lattice, a rare state may yet have been missed.
        if (is_still := variance <= (1e-13 * mean) ** 2).any() and (
            varies := ~is_still & (variance > 0)
        ).any():
            mean_se[is_still], variance_se[is_still] = mean_se[varies].min(), variance_se[varies].min()
        own = {"mean": mean, "mean_se": mean_se, "var": variance, "var_se": variance_se}
        columns |= {f"{label}_{kind}": column for kind, column in own.items()}
    return pd.DataFrame(columns, index=index)


def problems_in(rows: list[Row], index: pd.Index, whose: str = "") -> list[Problem]:
    """One for each code, with the values at which it arose."""
    found: dict[str, tuple[Problem, dict[float, None]]] = {}
    for value, row in zip(index, rows, strict=False):
        for problem in row.problems:
            found.setdefault(problem.code, (problem, {}))[1][value] = None

    def where(values: list[float]) -> str:
        if len(values) == len(index) > 1:
            return "At every value"
        rest = len(values) - _MOST_VALUES_SHOWN
        shown = ", ".join(f"{value:.6g}" for value in values[:_MOST_VALUES_SHOWN])
        return f"At {index.name} = {shown}" + f" and {rest} more" * (rest > 0)

    return [problem.within(f"{where(list(values))}{whose}:") for problem, values in found.values()]


def of_the_pair(curve: Curve, other: Curve) -> tuple[Sequence[Problem], Sequence[str]]:
    """The problems and notes of `bayes_factor` that are not those of either estimate."""
    assert curve.evidence and other.evidence  # noqa: PT018
    a, b = (
        replace(e, log_z=0.0, se=0.0, reliable=True, problems=()) for e in (curve.evidence, other.evidence)
    )
    with quiet(ReliabilityWarning):
        factor = bayes_factor(a, b, names=("the model", "against"))
    return factor.problems, factor.notes
