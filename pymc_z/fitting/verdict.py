"""Checks on a fit: its convergence, its errors and its density. Each problem gives a cause, then a remedy."""

from dataclasses import replace

import numpy as np

from pymc_z.errors import SamplingError, quoted
from pymc_z.evidence.exploration import InfiniteMassError, explore, require_finite_mass
from pymc_z.evidence.integrand import integrand_of
from pymc_z.fitting.estimators import Outcome
from pymc_z.fitting.fitted import Fitted
from pymc_z.fitting.problem import FitProblem
from pymc_z.fitting.sandwich import Sandwich
from pymc_z.graph.space import Space
from pymc_z.montecarlo.discrete.structures import RbmStructure
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_mixture
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched

_MOST_DIMENSIONS_SEARCHED = 32
_FARTHEST = {"scipy": 0.3, "adam": 2.0}  # in standard errors; the step itself is added to them
_FEWEST_ROWS = 5
_BARRIER = 1.0
_WORST_SHARE = 0.15


def of_convergence(problem: FitProblem, outcome: Outcome, spread: Sandwich | None) -> tuple[bool, list[str]]:
    """By a Newton step where there is a sandwich, and otherwise by the optimiser's own test."""
    remedy = (
        "Raise max_steps, or give initvals nearer the answer. If a parameter is running off to a bound or to "
        "infinity, no estimate exists, and a proper prior will mend that."
    )
    if outcome.lost is not None and outcome.lost.any():  # the outcome's own problems say so
        return outcome.settled and isinstance(problem.op.structure, RbmStructure), []
    if spread is None or (outcome.optimizer == "adam" and not outcome.settled):
        return outcome.settled, [] if outcome.settled else [
            f"The fit did not converge in the steps allowed. {remedy}"
        ]
    if not spread.is_minimum or not spread.distance < _FARTHEST[outcome.optimizer]:
        cause = (
            f"it stopped {spread.distance:.2g} standard errors short"
            if spread.is_minimum
            else "it stopped at no minimum"
        )
        return False, [f"The fit did not converge: {cause}. {remedy}"]
    names = [name for name, lost in zip(problem.space.names, spread.unknown, strict=False) if lost]
    if not names:
        return True, []
    return outcome.settled, [
        f"The data do not determine {quoted(dict.fromkeys(names))}: the loss is flat in some direction, or "
        "no estimate exists. Drop a term that is constant or repeats another, centre and scale the data, or "
        "give a proper prior."
    ]


def of_rows(problem: FitProblem, spread: Sandwich) -> list[str]:
    """For a method that sees the energy only close to each row."""
    few = (spread.rows < _FEWEST_ROWS) & ~spread.unknown
    if not few.any():
        return []
    names = dict.fromkeys(name for name, flag in zip(problem.space.names, few, strict=True) if flag)
    return [
        f"For {quoted(names)} this method's errors rest on about {spread.rows[few].min():.2g} of the "
        "rows, which is too few. That happens in a small group, at an outlier, or for the weights of "
        "separated modes, which only rows in the valley between them can tell. Use 'nce' or 'mle'."
    ]


def of_fitted_energy(fitted: Fitted, *, weighs_modes: bool, rng: np.random.Generator) -> list[str]:
    """A method that ``weighs_modes`` by their likelihood is not second-guessed on them."""
    problem = fitted.problem
    try:
        if problem.parameters.by_row:
            by_row = problem.parameters.at(fitted.theta).by_row
            for row in np.unique([by_row.argmin(axis=1), by_row.argmax(axis=1)])[:4]:
                _search(fitted, Space(fitted.model_of(int(row)), integrable=True), False, rng)
            return []
        space = Space(fitted.model, integrable=True)
        data, draws = _search(fitted, space, problem.dim <= _MOST_DIMENSIONS_SEARCHED, rng)
    except InfiniteMassError:
        return [
            "The fitted energy has no finite Z, so it is no distribution: it falls, or stays level, "
            "somewhere beyond the data. Add a term that confines it, and keep that term's coefficient "
            "positive with a prior such as pm.HalfFlat."
        ]
    except SamplingError:
        return ["The fitted energy is not finite near the data. Put priors on its parameters."]
    if draws is None or problem.support.periodic:
        return []
    return _of_stray_mass(data, draws) or (
        [] if weighs_modes else _of_mode_weights(space.target().density, data, draws, rng)
    )


def _search(
    fitted: Fitted, space: Space, whole: bool, rng: np.random.Generator
) -> tuple[Floats, Floats | None]:
    """Some rows in the coordinates of ``space`` and, after a ``whole`` search, draws from the energy."""
    problem = fitted.problem
    rows = problem.support.from_real(problem.u[rng.permutation(problem.some_rows(2048))])
    data = space.from_natural({problem.name: rows}, rng)
    data = data[np.isfinite(data).all(axis=1)]
    spread = np.where(data.std(axis=0) > 0, data.std(axis=0), 1.0)
    integrand = replace(integrand_of(space), centre=data.mean(axis=0), scale=spread)
    starts = np.resize(data, (max(len(data), 64), data.shape[1]))
    require_finite_mass(integrand, starts + 0.01 * spread * rng.standard_normal(starts.shape), rng)
    return data, explore(integrand, rng, data).x if whole else None


def _of_stray_mass(data: Floats, draws: Floats) -> list[str]:
    low, high = data.min(axis=0), data.max(axis=0)
    share = float(np.any((draws < low - (high - low) / 2) | (draws > high + (high - low) / 2), axis=1).mean())
    if share < _WORST_SHARE + 2 * data.shape[1] / len(data):
        return []
    return [
        f"About {share:.0%} of the fitted density's mass lies far from any data, where this method hardly "
        "looks. Add a term that confines the energy, or use 'mle' or 'pcd'."
    ]


def _summits(density: Batched, centres: Floats) -> Integers:
    """For each centre, the one that it ends at by going, again and again, to the highest in easy reach."""
    steps = np.linspace(0, 1, 33)[:, None]
    lines = centres[:, None, None] + steps * (centres[None, :, None] - centres[:, None, None])
    heights = density.log_density(lines.reshape(-1, centres.shape[1])).reshape(lines.shape[:3])
    # A dip counts if there is higher ground on both sides of it.
    before, after = (np.maximum.accumulate(way, axis=2) for way in (heights, heights[..., ::-1]))
    dips = np.nan_to_num(np.minimum(before, after[..., ::-1]) - heights).max(axis=2)
    summits = np.argmax(np.where(dips < _BARRIER, heights[..., -1], -np.inf), axis=1)
    for _ in centres:
        summits = summits[summits]
    return summits


def _of_mode_weights(density: Batched, data: Floats, draws: Floats, rng: np.random.Generator) -> list[str]:
    """Cluster the data, group the clusters that no valley parts, and compare the groups' shares."""
    blurred = data + 0.02 * data.std(axis=0) * rng.standard_normal(data.shape)
    mixture = fit_mixture(blurred, np.full(len(data), 1 / len(data)), rng)
    parts, centres = mixture.components, np.array([part.centre for part in mixture.components])
    # The valley may be the energy's or, if it has lost a mode altogether, the data's alone.
    labels = _summits(density, centres) * len(parts) + _summits(mixture, centres)
    groups = np.unique(labels, return_inverse=True)[1]
    count = groups.max() + 1

    def shares(x: Floats) -> Floats:
        nearest = np.argmax([Mixture([part]).log_density(x) + np.log(part.weight) for part in parts], axis=0)
        return np.bincount(groups[nearest], minlength=count) / len(x)

    observed, fitted = shares(data), shares(draws)
    gaps = np.abs(observed - fitted)
    vanished = (observed > max(0.03, 20 / len(data))) & (fitted < observed / 4)
    if gaps.sum() / 2 < max(_WORST_SHARE, 1.5 * np.sqrt((count - 1) / len(data))) and not vanished.any():
        return []
    worst = np.argmax(gaps + vanished)
    return [
        f"The fit has misjudged the weights of separated modes: one holds {observed[worst]:.0%} of the rows "
        f"and {fitted[worst]:.0%} of the fitted density. A method that sees only slopes, or short moves, "
        "near the data cannot weigh one mode against another. Use 'nce' or 'mle'."
    ]
