"""`Sweep`: log Z, Bayes factors and moments over the values of one number, or over the rows seen."""

from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_z.diagnostics.problem import Problem
from pymc_z.results import storage
from pymc_z.results.bayes_factor import bf_text
from pymc_z.results.evidence import with_error
from pymc_z.results.judged import Judged

_MOST_ROWS_SHOWN, _MOST_VARIABLES_SHOWN = 30, 2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(Judged):
    """The result of `sweep` or of `sequential`.

    Attributes
    ----------
    table
        Indexed by value, or by the number of rows seen, with ``log_z``, ``se`` and ``reliable``. With
        ``against``, also ``log_bf``, ``log_bf_se`` and ``bf``, of the model over it. For each of
        ``variables``, such as "energy": ``energy_mean``, ``energy_mean_se``, ``energy_var`` and
        ``energy_var_se``. Neighbouring rows share their draws, so their errors are correlated.
    name
        What was swept; "rows" for `sequential`.
    against
        The statement, or "the other model"; None if there was neither.
    variables
        The scalars whose moments the table has, such as "energy" and "b[north]".
    estimates
        How many of the model's rows were estimated in full. The rest shared their work.
    reliable, problems, notes
        As in `Evidence`. It is reliable if every row is.

    Examples
    --------
    >>> result = pz.sweep("width", [0.1, 0.3, 1, 3], against="delta = 0")
    >>> result.table["log_bf"]
    >>> print(result.report())
    """

    table: pd.DataFrame
    name: str
    against: str | None = None
    variables: tuple[str, ...] = ()
    is_sequential: bool = False
    estimates: int = 0
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(variables=tuple(self.variables))

    @property
    def _quantity(self) -> str:
        return "log Z" if self.against is None else f"Bayes factor of the model over {self.against}"

    @property
    def _span(self) -> str:
        index = self.table.index
        if len(index) == 1:
            return self._at(index[0])
        if self.is_sequential:
            return f"after {index.min()} to {index.max()} rows"
        return f"at {len(index)} values of {self.name} from {index.min():.4g} to {index.max():.4g}"

    def _at(self, value: float) -> str:
        return (
            f"after {value} row{'' if value == 1 else 's'}"
            if self.is_sequential
            else f"at {self.name} = {value:.4g}"
        )

    def _shown(self) -> pd.DataFrame:
        table = self.table
        pairs = {"log Z": ("log_z", "se")} | (
            {} if self.against is None else {"log BF": ("log_bf", "log_bf_se")}
        )
        for name in self.variables[:_MOST_VARIABLES_SHOWN]:
            pairs |= {f"{name} {kind}": (f"{name}_{kind}", f"{name}_{kind}_se") for kind in ("mean", "var")}
        columns = {label: list(map(with_error, table[a], table[b])) for label, (a, b) in pairs.items()}
        if self.against is not None:
            columns["BF"] = list(map(bf_text, table["log_bf"]))
        if not table["reliable"].all():
            columns["reliable"] = ["yes" if reliable else "NO" for reliable in table["reliable"]]
        values = [str(value) if self.is_sequential else f"{value:.6g}" for value in table.index]
        return pd.concat([pd.Series(values, name=self.name), pd.DataFrame(columns)], axis=1)

    def _summary(self) -> list[str]:
        return [f"{self._quantity} {self._span}"]

    def __repr__(self) -> str:
        headline, *remarks = self._lines()
        rows = self._shown().to_string(index=False, max_rows=_MOST_ROWS_SHOWN).splitlines()
        return "\n  ".join([headline, *rows, *remarks])

    def _repr_html_(self) -> str:
        rows = self._shown().to_html(index=False, max_rows=_MOST_ROWS_SHOWN, border=0)
        return super()._repr_html_().replace("</p>", f"</p>{rows}", 1)

    def report(self) -> str:
        """A sentence for a paper: the range of the Bayes factor or of log Z, its error and its method.

        If the result is not reliable, the text begins by saying so, and ends with the causes.
        """
        column, errors = ("log_z", "se") if self.against is None else ("log_bf", "log_bf_se")
        table, text = self.table.dropna(subset=column), f"The {self._quantity} could not be estimated"

        def point(value: float) -> str:
            found = table.loc[value, column]
            return (
                f"{with_error(found, table.loc[value, errors]) if self.against is None else bf_text(found)}"
            )

        if len(table):
            least, most, last = table[column].idxmin(), table[column].idxmax(), table.index.max()
            found = f"ranges from {point(least)} {self._at(least)} to {point(most)} {self._at(most)}"
            found += f", and is {point(last)} {self._at(last)}" * (
                self.is_sequential and last not in (least, most)
            )
            how = "sequential Monte Carlo between estimates at " if self.estimates < len(self.table) else ""
            how = (
                f"{how}{self.estimates} of them"
                if how
                else "a full estimate" + " at each" * (len(self.table) > 1)
            )
            text = (
                f"Computed {self._span}, {'the ' * (self.against is not None)}{self._quantity} "
                f"{f'is {point(least)}' if least == most else found} (standard error"
                f"{' of the natural logarithm' * (self.against is not None)} at most "
                f"{table[errors].max():.2g}; by {how}){self._verdict(table)}"
            )
        if self.reliable:
            return f"{text}."
        causes = " ".join(problem.cause for problem in self.problems)
        return f"This result is not reliable, and should not be reported. {text}. {causes}"

    def _verdict(self, table: pd.DataFrame) -> str:
        if self.against is None or self.is_sequential or not self.reliable:
            return ""
        signs = set(np.sign(table["log_bf"]) * (table["log_bf"].abs() > 2 * table["log_bf_se"]))
        if {-1, 1} <= signs:
            return f": which of the two the data favour depends on {self.name}"
        favoured = "the model" if 1 in signs else self.against
        return "" if 0 in signs else f": the data favour {favoured}" + " throughout" * (len(table) > 1)

    def to_netcdf(self, path: str | PathLike[str]) -> None:
        """Save it to one netCDF file, for `load`. A failed write leaves an older file whole."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "table"}
        # By number, as a column's name is the user's own text.
        arrays = {
            "value": ("row", self.table.index),
            "cells": (("row", "column"), self.table.to_numpy(float)),
        }
        storage.write(path, "Sweep", values | {"columns": list(self.table)}, {"table": xr.Dataset(arrays)})

    @classmethod
    def restored(cls, values: dict[str, Any], groups: dict[str, xr.Dataset]) -> "Sweep":
        values, stored = dict(values), groups["table"]
        index = pd.Index(stored["value"].to_numpy(), name=values["name"])
        table = pd.DataFrame(stored["cells"].to_numpy(), index, values.pop("columns"))
        return cls(table=table.astype({"reliable": bool}), **values)
