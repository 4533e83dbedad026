"""Plots of results. Matplotlib is imported when one is drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_z import compat
from pymc_z.errors import InputError
from pymc_z.results.comparison import compare
from pymc_z.results.evidence import Evidence, with_error

_TRUSTED, _DOUBTED = "#1f6f9f", "#c8402f"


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
    for place, row in enumerate(table.itertuples()):
        colour, marker = (_TRUSTED, "o") if row.reliable else (_DOUBTED, "X")
        ax.barh(place, row.log_bf, height=0.5, color=colour, alpha=0.2)
        ax.errorbar(row.log_bf, place, xerr=1.96 * row.log_bf_se, color=colour, marker=marker, capsize=4)
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.set_yticks(range(len(table)), [str(name) for name in table.index], parse_math=False)
    verdicts = [
        f"{row.probability:.3g}" + ("" if row.reliable else ", not reliable") for row in table.itertuples()
    ]
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(table)), verdicts)
    right.set_ylabel("probability")
    ax.use_sticky_edges = False
    ax.set(xlabel="log Bayes factor against the best model, with 95% interval", ylim=(len(table) - 0.5, -0.5))
    ax.margins(x=0.05)
    return ax


def plot_annealing(evidence: Evidence, *, axes: Any = None) -> Any:
    """Plot an `ais` run: its log weights, its schedule, and acceptance and ESS along the way.

    A healthy run has weights with a short right tail, and an ESS that falls slowly. Returns the three
    Matplotlib axes.

    Examples
    --------
    >>> pz.plot_annealing(pz.ais(model))[0].figure.savefig("annealing.png")
    """
    from matplotlib import pyplot as plt

    groups = compat.trace_groups(getattr(evidence, "idata", None))
    if "annealing" not in groups:
        made_by = (
            f"a result of {evidence.method!r}" if isinstance(evidence, Evidence) else type(evidence).__name__
        )
        raise InputError(f"plot_annealing needs the result of pz.ais; got {made_by}.")
    if axes is None:
        figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
        verdict = "reliable" if evidence.reliable else "not reliable"
        figure.suptitle(f"log Z = {with_error(evidence.log_z, evidence.se)}, {verdict}")
    if np.size(axes) != 3:
        raise InputError(f"axes must be three Matplotlib axes; got {np.size(axes)}.")
    weights, schedule, health = np.ravel(axes)
    colour, annealing = _TRUSTED if evidence.reliable else _DOUBTED, groups["annealing"]

    relative = groups["weights"]["log_weight"].to_numpy() - evidence.log_z
    # A few draws from the reference's far tails would otherwise squeeze the rest into one bar.
    lowest = np.quantile(relative[np.isfinite(relative)], 0.5) - 4 * max(relative.max(), 0.25)
    shown = relative[relative >= lowest]
    weights.hist(shown, bins=40, range=(shown.min() - 1e-6, shown.max() + 1e-6), color=colour)
    weights.axvline(0, color="0.2", linewidth=0.8)
    weights.set(
        title=f"Weights: ESS {evidence.ess:.0f} of {relative.size}, Pareto k {evidence.pareto_k:.2f}",
        xlabel=f"log weight − log Z ({1 - shown.size / relative.size:.0%} lie further left)",
        ylabel="particles",
    )

    steps, marker = annealing["step"].to_numpy(), "." if annealing.sizes["step"] <= 60 else ""
    schedule.plot([0, *steps], evidence.schedule, marker=marker, color=colour)
    schedule.set(title="Schedule", xlabel="step", ylabel="inverse temperature β")
    health.plot(steps, annealing["acceptance_rate"], marker=marker, color=colour, label="acceptance rate")
    health.plot(steps, annealing["ess_share"], marker=marker, color="0.4", label="ESS / particles")
    health.set(title="Along the way", xlabel="step", ylim=(0, 1.03))
    health.legend(frameon=False)
    for ax in (schedule, health):
        ax.xaxis.get_major_locator().set_params(integer=True)
    return axes
