"""The plot of a comparison. Matplotlib is imported when it is drawn."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from pymc_z.comparison.bayes_factors import compare
from pymc_z.errors import InputError
from pymc_z.results.evidence import Evidence
from pymc_z.results.plots import DOUBTED, TRUSTED


def plot_compare(comparison: pd.DataFrame | Mapping[Any, Evidence], *, ax: Any = None) -> Any:
    """Plot each model's log Bayes factor against the best, with a 95% interval and its probability.

    ``comparison`` is the table from `compare`, or the dict that it takes. Returns the Matplotlib axes.

    Examples
    --------
    >>> pz.plot_compare(pz.compare(evidences)).figure.savefig("models.png")
    """
    from matplotlib import pyplot as plt

    table = comparison if isinstance(comparison, pd.DataFrame) else compare(comparison)
    if not {"log_bf", "log_bf_se", "probability", "reliable"} <= set(table):
        raise InputError("plot_compare needs the table that pz.compare returns, with all its columns.")
    if ax is None:
        ax = plt.subplots(figsize=(7.5, 1.4 + 0.45 * len(table)), layout="constrained")[1]
    rows = list(table.itertuples())
    for place, row in enumerate(rows):
        colour, marker = (TRUSTED, "o") if row.reliable else (DOUBTED, "X")
        ax.barh(place, row.log_bf, height=0.5, color=colour, alpha=0.2)
        ax.errorbar(row.log_bf, place, xerr=1.96 * row.log_bf_se, color=colour, marker=marker, capsize=4)
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.set_yticks(range(len(table)), [str(name) for name in table.index], parse_math=False, usetex=False)
    verdicts = [f"{row.probability:.3g}{'' if row.reliable else ', not reliable'}" for row in rows]
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(table)), verdicts)
    right.set_ylabel("probability")
    ax.use_sticky_edges = False
    ax.set(xlabel="log Bayes factor against the best model, with 95% interval", ylim=(len(table) - 0.5, -0.5))
    ax.margins(x=0.05)
    return ax
