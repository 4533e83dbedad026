"""Phases that take over an energy's mass as θ moves, which draws at the fit θ̂ know nothing of.

A random graph may turn complete, a lattice ordered, or a far well deep. Draws at θ̂ speak for Z(θ) only over
the range that E(y; θ̂) - E(y; θ) takes among them. States well outside that range are searched for at the
posterior's outermost θ, and their mass is added.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.graph.parameters import Values
from pymc_z.montecarlo.quadrature.grids import extreme_rows
from pymc_z.montecarlo.weights import effective_size, log_sum, resample
from pymc_z.posterior.phase_search import PhaseSearch
from pymc_z.posterior.simulator import Simulator
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats

_MARGIN = 0.25  # of the range; for a normal statistic, about two standard deviations
_STATES_KEPT, _CHAINS = 256, 1024
REMEDY = "Keep the parameters from such values with their priors, or use the exact method if Z can be summed."


def outside(statistics: Floats, seen: Floats) -> Flags:
    finite = np.isfinite(seen)
    low, high = np.min(seen, where=finite, initial=np.inf), np.max(seen, where=finite, initial=-np.inf)
    margin = _MARGIN * (high - low) + 1e-6
    return (statistics < low - margin) | (statistics > high + margin)


def outermost(thetas: Floats, moving: Flags, count: int, share: float = 0.995) -> Floats:
    """Draws far from each other, among the ``share`` of them nearest the centre."""
    centred = (thetas - thetas.mean(axis=0))[:, moving]
    z, spreads, _ = np.linalg.svd(centred / (centred.std(axis=0) + 1e-300), full_matrices=False)
    z = z[:, spreads >= 1e-8 * spreads[0]]
    radii = np.sum(z**2, axis=1)
    gaps, picked = np.where(radii <= np.quantile(radii, share), radii, -1.0), []
    for _ in range(count):
        picked.append(int(np.argmax(gaps)))
        gaps = np.minimum(gaps, np.sum((z - z[picked[-1]]) ** 2, axis=1))
    return thetas[np.unique(picked)]


@dataclass(frozen=True)
class FarMass:
    """The log masses at θ and at θ̂ of the states that θ finds out of range, and their relative error."""

    here: float = -math.inf
    at_the_fit: float = -math.inf
    error: float = 0.0


class Phases:
    def __init__(self, simulator: Simulator, theta: Floats, rng: np.random.Generator) -> None:
        self._simulator, self._problem, self._rng = simulator, simulator.problem, rng
        self._fit, self.search = self._problem.parameters.at(theta), PhaseSearch(self._problem, rng)
        self._runs: list[tuple[Callable[[Values], Floats], Floats, Floats, float]] = []
        """The energies of some states and of their successors; those at θ̂; log weights; their error."""

    def __len__(self) -> int:
        return len(self._runs)

    def _changes(self, u: Floats, row: int, others: list[Values]) -> Floats:
        energies = self._problem.energies_of(u, np.full(len(u), row))
        return energies(self._fit) - np.array([energies(values) for values in others])

    def _is_new(self, u: Floats, row: int, others: list[Values], seen: Floats) -> Flags:
        return np.any(list(map(outside, self._changes(u, row, others), seen)), axis=0)

    def _found(
        self, theta: Floats, row: int, others: list[Values], seen: Floats
    ) -> tuple[Floats, Floats, Floats, float, float]:
        """States out of range that stay so under an inner chain, as those that are merely rare do not.

        With where that chain took them, their log weights, the search's log Z, and the relative error
        that thinning them has hidden.
        """
        wanted = partial(self._is_new, row=row, others=others, seen=seen)
        u, log_weights, log_z = self.search.states(theta, row, wanted)
        hidden = 0.0
        if len(u) > _STATES_KEPT:
            hidden = effective_size(log_weights) ** -0.5
            total, u = log_sum(log_weights), u[resample(log_weights, _STATES_KEPT, self._rng)]
            log_weights = np.full(_STATES_KEPT, total - math.log(_STATES_KEPT))
        if not len(u):
            return u, u, log_weights, log_z, hidden
        values, steps = self._problem.parameters.at(theta), self._simulator.settings.steps
        moved = self._simulator.advanced(values, u, np.full(len(u), row), steps, self._rng)
        stayed = wanted(moved)
        return u[stayed], moved[stayed], log_weights[stayed], log_z, hidden

    def look(self, thetas: Floats, draws: Floats) -> None:
        """At the outermost of ``thetas``, for what these ``draws`` at θ̂ leave out. All rows share one Z."""
        problem, moving = self._problem, self._problem.parameters.moving
        # A search among real numbers costs far more than one among units.
        size = int(moving.sum())
        count = min(4 * size - 2, 12) if problem.support.step else min(3 * size - 1, 8)
        probes = outermost(thetas, moving, count)
        progress.stage("Looking for other phases")
        others = list(map(problem.parameters.at, probes))
        seen = self._changes(draws, 0, others)
        for theta, values in zip(probes, others, strict=True):
            u, moved, log_weights, _, hidden = self._found(theta, 0, others, seen)
            if len(u):
                energies = problem.energies_of(np.vstack([u, moved]), np.zeros(2 * len(u), int))
                at_the_fit, own = (energies(v).reshape(2, -1) for v in (self._fit, values))
                self._runs.append((energies, at_the_fit, log_weights + own[0], hidden))

    def far_mass(self, values: Values, seen: Floats) -> FarMass:
        """``seen`` holds E(y; θ̂) - E(y; θ) for the draws. A run at a distant θ tends to come out low."""
        best = FarMass()
        for energies, at_the_fit, log_weights, hidden in self._runs:
            here = energies(values).reshape(2, -1)
            new = outside(at_the_fit - here, seen).all(axis=0) & np.isfinite(here[0])
            terms = (log_weights - here[0])[new]
            if new.any() and (mass := float(log_sum(terms))) > best.here:
                mass_at_the_fit = float(log_sum((log_weights - at_the_fit[0])[new]))
                best = FarMass(mass, mass_at_the_fit, math.hypot(effective_size(terms) ** -0.5, hidden))
        return best

    def problems_by_row(self, thetas: Floats) -> list[Problem]:
        """Where each row has its own Z, a phase that chains from that row miss is reported, not added."""
        problem, simulator, moving = self._problem, self._simulator, self._problem.parameters.moving
        progress.stage("Looking for other phases")
        for theta in outermost(thetas, moving, min(2 * int(moving.sum()), 4), 0.95):
            values = problem.parameters.at(theta)
            for row in extreme_rows(values.by_row.T, 2):
                rows, steps = np.full(_CHAINS, row), 2 * simulator.settings.steps
                draws = simulator.advanced(values, problem.u[rows], rows, steps, self._rng)
                *_, far, log_z, _ = self._found(theta, row, [values], self._changes(draws, row, [values]))
                gap = problem.n * float(np.exp(log_sum(far) - log_z)) if far.size else 0.0
                if gap > thresholds.PHASE_GAP:
                    cause = (
                        f"At some draws, the energy of row {row} has mass in a phase or a mode where no "
                        "simulation goes, so its Z was misjudged."
                    )
                    return [Problem("missed_mass", cause, REMEDY, gap, thresholds.PHASE_GAP)]
        return []
