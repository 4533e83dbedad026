"""`GoodnessOfFit`: statistics of the data beside those of simulations, and its plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError
from pymc_z.results.judged import Judged
from pymc_z.results.plots import DOUBTED, TRUSTED
from pymc_z.runtime.arrays import Floats

_MOST_LABELLED = 30


@dataclass(frozen=True, eq=False, repr=False)
class GoodnessOfFit(Judged):
    """What `Fit.goodness_of_fit` returns.

    Attributes
    ----------
    table
        Indexed by ``statistic`` and ``label``: the ``observed`` value; the simulations' ``mean``,
        ``lower_95`` and ``upper_95``; and the two-sided Monte Carlo ``p_value``.
    p_values
        One for each statistic as a whole. A small one says that the model does not reproduce it.
    simulations
        The rows of ``table``, with a column for each simulated data set.
    problems, reliable
        Whether the simulations can be trusted, which is not whether the model fits.
    """

    table: pd.DataFrame
    p_values: pd.Series
    simulations: pd.DataFrame
    problems: tuple[Problem, ...]

    @classmethod
    def of(
        cls, summaries: Mapping[str, tuple[Sequence[Any], Floats]], problems: Sequence[Problem]
    ) -> "GoodnessOfFit":
        """Each array is (1 + simulations, labels), with the data's first."""
        keys = [(name, label) for name, (labels, _) in summaries.items() for label in labels]
        index = pd.MultiIndex.from_tuples(keys, names=["statistic", "label"])
        values = np.hstack([array for _, array in summaries.values()], dtype=float)
        observed, simulated = values[0], values[1:]
        lower, upper = np.quantile(simulated, [0.025, 0.975], axis=0, method="weibull")
        tail = np.minimum(np.mean(values <= observed, axis=0), np.mean(values >= observed, axis=0))
        columns = {"observed": observed, "mean": simulated.mean(axis=0), "lower_95": lower, "upper_95": upper}
        table = pd.DataFrame(columns | {"p_value": np.minimum(2 * tail, 1)}, index)
        whole = pd.Series({name: _p_value(array) for name, (_, array) in summaries.items()}, name="p_value")
        return cls(table, whole, pd.DataFrame(simulated.T, index), tuple(problems))

    def _summary(self) -> list[str]:
        missed = self.p_values < 0.05
        lines = [
            f"Goodness of fit: {sum(~missed)} of {len(missed)} reproduced, "
            f"by {self.simulations.shape[1]:,} simulated data sets"
        ]
        for name, rows in self.table.groupby("statistic", sort=False):
            count = f"{_is_outside(rows).sum()} of {len(rows)} outside the simulations' 95% range"
            verdict = "NOT REPRODUCED, " * bool(missed[name])
            lines.append(f"{name}: {verdict}p = {self.p_values[name]:.2g}; {count}")
        return lines


def _p_value(values: Floats) -> float:
    """The data's rank by the sum of squared standard scores. Scaled with the rest, it is uniform."""
    spread = values.std(axis=0)
    distances = np.sum(((values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)) ** 2, axis=1)
    return float(np.mean(distances >= distances[0] * (1 - 1e-9)))


def _is_outside(rows: pd.DataFrame) -> Any:
    return ~rows["observed"].between(rows["lower_95"], rows["upper_95"]).to_numpy()


def plot_goodness_of_fit(result: Any, *, axes: Any = None) -> Any:
    """Plot each statistic of the data over the 95% range of the simulations, in a panel for each kind.

    ``result`` is a `Fit`, or what its `goodness_of_fit` returned. Past 30 entries, a panel sorts them by the
    simulations' mean. A dotted line stands for bins that are empty in the data and in every simulation.
    Returns the Matplotlib axes.

    Examples
    --------
    >>> pz.plot_goodness_of_fit(fit.goodness_of_fit())[0].figure.savefig("fit.png")
    """
    from matplotlib import pyplot as plt

    result = result.goodness_of_fit() if hasattr(result, "goodness_of_fit") else result
    if not isinstance(result, GoodnessOfFit):
        raise InputError(
            f"plot_goodness_of_fit needs a fit, or its goodness_of_fit(); got {type(result).__name__}."
        )
    count = len(result.p_values)
    if axes is None:
        height, width = -(-count // 3), min(count, 3)
        figure = plt.figure(figsize=(4.4 * width, 3.8 * height), layout="constrained")
        axes = [figure.add_subplot(height, width, place + 1) for place in range(count)]
    if len(axes := np.ravel(axes)) < count:
        raise InputError(f"axes must hold one for each of the {count} kinds of statistic; got {len(axes)}.")
    for ax, (name, rows) in zip(axes, result.table.groupby("statistic", sort=False), strict=False):
        _panel(ax, rows.droplevel(0))
        title = f"{name}, p = {result.p_values[name]:.2g}" + ("" if result.reliable else ", not reliable")
        ax.set_title(title, parse_math=False)
    axes[0].legend(fontsize="small")
    return axes


def _panel(ax: Any, rows: pd.DataFrame) -> None:
    places, labels = np.arange(len(rows)), list(map(str, rows.index))
    # The table leaves out the bins of a count that are always empty.
    is_after_gap = [
        isinstance(a, Integral) and isinstance(b, Integral) and b != a + 1 for a, b in pairwise(rows.index)
    ]
    places += np.cumsum([False, *is_after_gap])
    for place in places[1:][is_after_gap]:
        ax.axvline(place - 1, color="0.6", linestyle=":", linewidth=1)
    if is_few := len(rows) <= _MOST_LABELLED:
        ax.set_xticks(places, labels, rotation=90 * (sum(map(len, labels)) > 40), parse_math=False)
    elif is_ordered := all(label.isdigit() or label == "inf" for label in labels):
        every = slice(-1, None, -len(rows) // 10)
        ax.set_xticks(places[every], labels[every])
    if not (is_few or is_ordered):
        rows = rows.sort_values("mean")
        ax.set(xticks=[], xlabel=f"{len(rows):,} entries, by their simulated mean")
    low, high = rows["lower_95"], rows["upper_95"]
    ax.bar(places, high - low, 0.7 if is_few else 1.0, low, color="0.8", label="95% of simulations")
    ax.use_sticky_edges = False
    colours = np.where(_is_outside(rows), DOUBTED, TRUSTED)
    ax.scatter(places, rows["observed"], s=18 if is_few else 6, c=colours, zorder=3, label="data")
