"""A distribution that the user gives, from SciPy or PyMC, as draws and a log density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import rvs_in_graph

from pymc_z.errors import InputError
from pymc_z.graph.compiler.lowering import drawn, interpret
from pymc_z.graph.priors.prior_kinds import has_atoms, has_wrong_constant, is_improper
from pymc_z.graph.priors.wrappers import is_discrete
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True)
class Given:
    """A distribution over arrays of one shape. Both functions work on (n, size)."""

    draw: Callable[[int, np.random.Generator], Any]
    log_density: Callable[[Floats], Any]


def _is_discrete(dist: Any) -> bool:
    return bool(np.any(dist.pmf(dist.median()))) if hasattr(dist, "icdf") else not hasattr(dist, "logpdf")


def _from_scipy(dist: Any, shape: tuple[int, ...]) -> Given:
    log_density = getattr(dist, "logpdf", None) or dist.logpmf
    by_column = type(dist).__name__ == "dirichlet_frozen"  # it draws rows, and takes columns

    def draw(n: int, rng: np.random.Generator) -> Any:
        if hasattr(dist, "icdf"):  # SciPy's newer kind, such as stats.Normal, which has a shape of its own
            return dist.sample((n, *shape[: len(shape) - np.ndim(dist.median())]), rng=rng)
        # One with a ppf is univariate, so independent for each element.
        return dist.rvs(size=(n, *shape) if hasattr(dist, "ppf") else n, random_state=rng)

    return Given(draw, lambda x: log_density(x.T if by_column else x.reshape(-1, *shape)))


def _from_pymc(dist: Any, shape: tuple[int, ...]) -> Given:
    count, batch = pt.lscalar(), shape[: len(shape) - dist.owner.op.ndim_supp]
    many, value = change_dist_size(dist, (count, *batch)), pt.tensor(shape=(None, *shape), dtype=dist.dtype)
    log_density = pm.logp(change_dist_size(dist, batch), value, warn_rvs=False)
    return Given(
        lambda n, rng: drawn([many], {count: np.array(n)}, rng)[0],
        lambda x: interpret([log_density], {value: x.reshape(-1, *shape).astype(dist.dtype)})[0],
    )


def _require_a_density(dist: Any, label: str) -> None:
    """Its logp must be the density of its draws, or every weight is wrong."""
    if is_improper(dist) or has_atoms(dist) or has_wrong_constant(dist):
        raise InputError(f"PyMC's density for the {label} is not normalised. Use another distribution.")
    if rvs_in_graph(pm.logp(dist, dist.type(), warn_rvs=False)):
        raise InputError(f"The {label} has random parameters. Give it fixed numbers.")


def given_distribution(dist: Any, shape: tuple[int, ...], label: str, discrete: bool) -> Given:
    """``label`` says what it is for, as in "noise for 'x'"."""
    symbolic = hasattr(getattr(getattr(dist, "owner", None), "op", None), "ndim_supp")
    draws = hasattr(dist, "rvs") or (hasattr(dist, "icdf") and not discrete)
    if not symbolic and not (draws and (hasattr(dist, "logpdf") or hasattr(dist, "logpmf"))):
        raise InputError(
            f"The {label} must be a frozen SciPy distribution or a PyMC .dist(); got {type(dist).__name__}."
        )
    if discrete != (is_discrete(dist) if symbolic else _is_discrete(dist)):
        raise InputError(f"The {label} must be {'discrete' if discrete else 'continuous'}, as it is.")
    if symbolic:
        _require_a_density(dist, label)
    try:
        part = (_from_pymc if symbolic else _from_scipy)(dist, shape)
        for count in (2, 3):  # one count alone could match the length of a parameter
            trial = np.reshape(part.draw(count, np.random.default_rng(0)), (count, *shape))
            np.reshape(part.log_density(trial.reshape(count, -1)), (count, -1))
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        raise InputError(f"The {label} must give draws of shape {shape}: {error}") from error
    return part
