"""The plot of a sweep. Matplotlib is imported when it is drawn."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_z.errors import InputError, one_of
from pymc_z.results.bayes_factor import bf_text
from pymc_z.results.plots import DOUBTED, TRUSTED
from pymc_z.results.sweep import Sweep

_ROUND_FACTORS = [
    (1, 1.1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9),
    (1, 1.5, 2, 3, 5, 7),
    (1, 2, 5),
    (1, 3),
    (1,),
]
_MOST_TICKS = 9


def plot_sweep(result: Sweep, *, column: str | None = None, ax: Any = None) -> Any:
    """Plot the result of `sweep` or `sequential`, with a 95% band. Rows that are not reliable are crosses.

    ``column`` is one of the table's that has an error, such as ``"energy_var"``. By default it is ``log_bf``,
    with the Bayes factor itself on the right, or else ``log_z``. Returns the Matplotlib axes.

    Examples
    --------
    >>> pz.plot_sweep(pz.sweep("width", widths, against="delta = 0")).figure.savefig("sensitivity.png")
    """
    from matplotlib import pyplot as plt

    if not isinstance(result, Sweep):
        raise InputError(
            f"plot_sweep needs the result of pz.sweep or pz.sequential; got {type(result).__name__}."
        )
    labels = {"log_z": "log Z"} | ({} if result.against is None else {"log_bf": "log Bayes factor"})
    default = list(labels)[-1]
    for name in result.variables:
        labels |= {f"{name}_mean": f"mean of {name}", f"{name}_var": f"variance of {name}"}
    column = one_of("column", default if column is None else column, labels)
    if ax is None:
        ax = plt.subplots(figsize=(7, 4.4), layout="constrained")[1]
    table = result.table.sort_index()
    x, y, reliable = table.index.to_numpy(), table[column].to_numpy(), table["reliable"].to_numpy()
    margin = 1.96 * table["se" if column == "log_z" else f"{column}_se"].to_numpy()
    ax.fill_between(x, y - margin, y + margin, reliable, color=TRUSTED, alpha=0.25, linewidth=0)
    ax.plot(x, np.where(reliable, y, np.nan), color=TRUSTED, marker="o" if len(x) <= 60 else "", markersize=4)
    if not reliable.all():
        ax.plot(x[~reliable], y[~reliable], "X", color=DOUBTED, label="not reliable")
        ax.legend(frameon=False)
    if _is_spaced_by_ratios(table.index):
        ax.set_xscale("log")
        ax.xaxis.get_major_locator().set_params(subs=(1, 2, 5) if x[-1] < 300 * x[0] else (1,))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter("")
    elif result.is_sequential:
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set_xlabel("rows seen" if result.is_sequential else result.name, parse_math=False)
    ax.set_ylabel(f"{labels[column]}, with 95% band", parse_math=False)
    if column == "log_bf":
        ax.set_title(f"The model over {result.against}", parse_math=False)
        _add_factors(ax)
    return ax


def _is_spaced_by_ratios(values: pd.Index) -> bool:
    """Whether the points would lie more evenly on a logarithmic axis."""
    if len(values) < 3 or not 0 < 10 * values[0] <= values[-1]:
        return False
    linear, logarithmic = (np.max(gaps) / np.sum(gaps) for gaps in (np.diff(values), np.diff(np.log(values))))
    return bool(logarithmic < linear)


def _add_factors(ax: Any) -> None:
    """Round Bayes factors, placed by their logarithms, as they may be too large for a float."""
    low, high = ax.get_ylim()
    if low - (high - low) < 0 < high + (high - low):
        ax.axhline(0, color="0.5", linewidth=0.8)
        ax.autoscale_view()
        low, high = ax.get_ylim()
    first, last = np.floor(low / np.log(10)), np.ceil(high / np.log(10))
    decades = np.arange(first, last + 1, max((last - first) // _MOST_TICKS + 1, 1)) * np.log(10)
    for factors in _ROUND_FACTORS:
        ticks = np.add.outer(decades, np.log(factors)).ravel()
        if len(ticks := ticks[(low <= ticks) & (ticks <= high)]) <= _MOST_TICKS and (
            len(decades) < 6 or len(factors) == 1
        ):
            break
    ticks = ticks if len(ticks) > 1 else np.linspace(low, high, 5)[1:-1]
    right = ax.secondary_yaxis("right")
    right.set_yticks(ticks, [bf_text(tick) for tick in ticks])
    right.set_ylabel("Bayes factor")
