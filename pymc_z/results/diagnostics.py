"""ArviZ's diagnostics, on plain arrays."""

import math
from collections.abc import Mapping

import arviz as az
import numpy as np

from pymc_z import compat
from pymc_z.errors import quiet
from pymc_z.numerics.arrays import Floats


def pareto_k(log_weights: Floats) -> float:
    """The shape of the weights' upper tail; NaN where the largest weights are too few or too alike to fit."""
    alive = log_weights[np.isfinite(log_weights)]
    tail = np.sort(alive)[-int(3 * math.sqrt(alive.size)) - 1 :]
    if alive.size < 50 or np.unique(tail.round(9)).size < 0.8 * tail.size:
        return math.nan
    with quiet():
        return compat.pareto_k(alive - alive.max())


def effective_draws(series: Floats) -> float:
    """The ESS of the mean of ``series``, (chain, draw), and never more than the number of draws."""
    spread = series.std()
    if not spread > 0:
        return float(series.size)
    with quiet():
        size = float(az.ess((series - series.mean()) / spread, method="mean"))
    return min(size, series.size) if size > 0 else float(len(series))


def r_hat(series: Floats) -> float:
    """Rank-normalised split R-hat of ``series``, (chain, draw). One chain is compared with itself."""
    if len(series) == 1:
        series = series[0, : series.size // 2 * 2].reshape(2, -1)
    with quiet():
        return float(az.rhat(series))


def of_chains(draws: Mapping[str, Floats], divergences: int) -> list[str]:
    """The problems of a trace's draws, each (chain, draw, *shape), by its least mixed coordinates."""
    series = [(name, x) for name, v in draws.items() for x in np.moveaxis(v.reshape(*v.shape[:2], -1), 2, 0)]
    total, remedy = series[0][1].size, "Raise draws and tune, or give tighter priors."
    if series[0][1].shape[1] < 8:
        return [f"The chains are too short to be checked. {remedy}"]

    def drift(x: Floats) -> float:
        return float(
            np.var([part.mean(axis=1) for part in np.array_split(x, 4, axis=1)]) / (x.var() + 1e-300)
        )

    suspects = sorted(series, key=lambda item: -drift(item[1]))[:24]
    worst, name = max((np.nan_to_num(r_hat(x.astype(float)), nan=1.0), name) for name, x in suspects)
    fewest, scarce = min((effective_draws(x.astype(float)), name) for name, x in suspects)
    problems = []
    if worst > 1.05:
        problems.append(f"The chains have not mixed: R-hat is {worst:.2f} for {name!r}. {remedy}")
    elif fewest < 100:
        problems.append(f"The trace holds only {fewest:.0f} effective draws of {scarce!r}. {remedy}")
    if divergences > 0.01 * total:
        problems.append(
            f"NUTS diverged in {divergences} of {total} draws. Raise target_accept, non-centre a hierarchy, "
            "or keep the priors from parameters at which Z is infinite."
        )
    return problems
