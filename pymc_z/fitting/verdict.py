"""Checks on a fit: its convergence, its errors and its density."""

from dataclasses import replace

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import SamplingError
from pymc_z.evidence.exploration import InfiniteMassError, explore, require_finite_mass
from pymc_z.evidence.integrand import integrand_of
from pymc_z.fitting.errors import Sandwich
from pymc_z.fitting.fitted import Fitted
from pymc_z.fitting.methods.base import Outcome
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.space import Space
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_mixture
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched

_MOST_DIMENSIONS_SEARCHED = 32


def of_convergence(
    problem: FitProblem, outcome: Outcome, spread: Sandwich | None
) -> tuple[bool, list[Problem]]:
    """By a Newton step where there is a sandwich, and otherwise by the optimiser's own test."""
    remedy = (
        "Raise max_steps, or give initvals nearer the answer. If a parameter is running off to a bound or to "
        "infinity, no estimate exists, and a proper prior will mend that."
    )
    if outcome.lost is not None and outcome.lost.any():  # the outcome's own problems say so
        return outcome.settled and problem.has_hidden_units, []
    if spread is None or (outcome.optimizer == "adam" and not outcome.settled):
        cause = "The fit did not converge in the steps allowed."
        return outcome.settled, [] if outcome.settled else [Problem("not_converged", cause, remedy)]
    limit = thresholds.NEWTON_STEP[outcome.optimizer]
    if not (spread.is_minimum and spread.distance < limit):
        where = f"{spread.distance:.2g} standard errors short" if spread.is_minimum else "at no minimum"
        cause = f"The fit did not converge: it stopped {where}."
        measured = (spread.distance, limit) if spread.is_minimum else ()
        return False, [Problem("not_converged", cause, remedy, *measured)]
    if not (names := problem.named(spread.unknown)):
        return True, []
    cause = f"The data do not determine {names}: the loss is flat in some direction, or no estimate exists."
    remedy = "Drop a constant or repeated term, centre and scale the data, or give a proper prior."
    return outcome.settled, [Problem("no_estimate", cause, remedy)]


def of_rows(problem: FitProblem, spread: Sandwich) -> list[Problem]:
    """For a method that sees the energy only close to each row."""
    few = (spread.rows < thresholds.FEWEST_BEARING_ROWS) & ~spread.unknown
    if not few.any():
        return []
    cause = (
        f"For {problem.named(few)} this method's errors rest on about {(rows := spread.rows[few].min()):.2g} "
        "of the rows, which is too few. That happens in a small group, at an outlier, or for the weights of "
        "separated modes, which only rows in the valley between them can tell."
    )
    return [Problem("few_rows", cause, "Use 'nce' or 'mle'.", rows, thresholds.FEWEST_BEARING_ROWS)]


def of_fitted_energy(fitted: Fitted, *, weighs_modes: bool, rng: np.random.Generator) -> list[Problem]:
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
        cause = "The fitted energy has no finite Z: it falls, or stays level, somewhere beyond the data."
        remedy = (
            "If the data have a bound, declare it, as with support='positive'. Otherwise add a term that "
            "confines it, and keep its coefficient positive, as with pm.HalfFlat."
        )
        return [Problem("infinite_z", cause, remedy)]
    except SamplingError:
        cause = "The fitted energy is not finite near the data."
        return [Problem("undefined_density", cause, "Put priors on its parameters.")]
    if draws is None or problem.support.periodic:
        return []
    problems = _of_stray_mass(data, draws)
    return problems if problems or weighs_modes else _of_mode_weights(space, data, draws, rng)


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


def _of_stray_mass(data: Floats, draws: Floats) -> list[Problem]:
    low, high = data.min(axis=0), data.max(axis=0)
    share = float(np.any((draws < low - (high - low) / 2) | (draws > high + (high - low) / 2), axis=1).mean())
    if share < (limit := thresholds.MISPLACED_MASS + 2 * data.shape[1] / len(data)):
        return []
    cause = f"About {share:.0%} of the fitted mass lies far from any data, where this method hardly looks."
    remedy = "Add a term that confines the energy, or use 'mle' or 'pcd'."
    return [Problem("far_mass", cause, remedy, share, limit)]


def _peaks(density: Batched, centres: Floats) -> Integers:
    """For each centre, the one that it ends at by going, again and again, to the highest in easy reach."""
    steps = np.linspace(0, 1, 33)[:, None]
    lines = centres[:, None, None] + steps * (centres[None, :, None] - centres[:, None, None])
    heights = density.log_density(lines.reshape(-1, centres.shape[1])).reshape(lines.shape[:3])
    # A dip counts if there is higher ground on both sides of it.
    before, after = (np.maximum.accumulate(way, axis=2) for way in (heights, heights[..., ::-1]))
    dips = np.nan_to_num(np.minimum(before, after[..., ::-1]) - heights).max(axis=2)
    peaks = np.argmax(np.where(dips < thresholds.MODE_BARRIER, heights[..., -1], -np.inf), axis=1)
    for _ in centres:
        peaks = peaks[peaks]
    return peaks


def _of_mode_weights(space: Space, data: Floats, draws: Floats, rng: np.random.Generator) -> list[Problem]:
    """Cluster the data, group the clusters that no valley parts, and compare the groups' shares."""
    blurred = data + 0.02 * data.std(axis=0) * rng.standard_normal(data.shape)
    mixture = fit_mixture(blurred, np.full(len(data), 1 / len(data)), rng)
    parts, centres = mixture.components, np.array([part.centre for part in mixture.components])
    # The valley may be the energy's or, if it has lost a mode altogether, the data's alone.
    labels = _peaks(space.target().density, centres) * len(parts) + _peaks(mixture, centres)
    groups = np.unique(labels, return_inverse=True)[1]
    count = groups.max() + 1

    def shares(x: Floats) -> Floats:
        nearest = np.argmax([Mixture([part]).log_density(x) + np.log(part.weight) for part in parts], axis=0)
        return np.bincount(groups[nearest], minlength=count) / len(x)

    observed, fitted = shares(data), shares(draws)
    gaps = np.abs(observed - fitted)
    least, fewest, kept = thresholds.VANISHED_MODE
    vanished = (observed > max(least, fewest / len(data))) & (fitted < kept * observed)
    limit = max(thresholds.MISPLACED_MASS, 1.5 * np.sqrt((count - 1) / len(data)))
    if (gap := gaps.sum() / 2) < limit and not vanished.any():
        return []
    worst = np.argmax(gaps + vanished)
    cause = (
        f"The fit has misjudged the weights of separated modes: one holds {observed[worst]:.0%} of the rows "
        f"and {fitted[worst]:.0%} of the fitted density. A method that sees only slopes, or short moves, "
        "near the data cannot weigh one mode against another."
    )
    measured = () if gap < limit else (gap, limit)
    return [Problem("misjudged_modes", cause, "Use 'nce' or 'mle'.", *measured)]
