"""Search among many unlike modes for more, whose basins are far smaller than their shares of the mass.

A narrow mode beside wide ones draws few starts, however heavy it is. So Good and Turing's count, which goes
by the mass of what was seldom seen, does not tell that the search has ended. Only a long drought does.
"""

import numpy as np

from pymc_z.montecarlo.mode_search.hidden_basins import most_astray
from pymc_z.montecarlo.mode_search.modes import MOST_MODES, ModeFinder, Modes, weighed
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Integers

_FEWEST_KINDS, _OFTEN = 3, 64
_ALIKE = 0.01  # in height; mirror images and copies are alike
_LIGHTER = 2.0  # in log mass: modes so much lighter than one that matters are still kept
_CLIMBS, _SCREENED = 64, 2**15
_LEAST_DROUGHT, _LONG_DROUGHT, _MOST_ROUNDS, _OPERATIONS = 4, 32, 128, 2e10


def may_hide_more(finder: ModeFinder, modes: Modes, heavy: Integers) -> bool:
    """Whether the ``heavy`` modes are of several kinds, and some of them were seldom reached."""
    if heavy.size < _FEWEST_KINDS or len(modes.peaks) == MOST_MODES or finder.held.any():
        return False
    heights = np.sort(finder.density.log_density(np.array([modes.peaks[k].centre for k in heavy])))
    return bool(1 + np.sum(np.diff(heights) > _ALIKE) >= _FEWEST_KINDS and modes.visits[heavy].min() < _OFTEN)


def _hull(peaks: list[Component]) -> Mixture:
    """Like the known peaks' own scatter, and a little like their shapes, as they are few."""
    centres, widths = np.array([p.centre for p in peaks]), np.mean([p.scale for p in peaks], axis=0)
    spread = (centres.std(axis=0) + widths * np.sqrt(np.mean(centres.var(axis=0) / widths**2))) / 2
    return Mixture([Component(1.0, 30.0, centres.mean(axis=0), share * spread) for share in (0.7, 1.1)])


def searched_among(
    finder: ModeFinder, modes: Modes, least_log_mass: float, rng: np.random.Generator
) -> tuple[Modes, bool]:
    """With whether it has ended, for modes of this mass.

    Basins' sizes span many powers of ten. So a find takes up all the rounds, and only one in the first round
    leaves a drought that is long enough to trust. A dear density has too few rounds even for that.
    """
    progress.stage("Searching among the modes")
    peaks, visits = list(modes.peaks), modes.visits.tolist()
    rounds = max(finder.density.affordable(_OPERATIONS / _SCREENED, _MOST_ROUNDS), _LEAST_DROUGHT)
    visited = modes.visits[modes.log_masses > least_log_mass]
    # The more modes there are, and the more their basins differ, the smaller the next basin may be.
    spread = int(modes.visits.max() // visited.min(initial=modes.visits.max()))
    done, wanted, kept = 0, min(max(visited.size**2, spread, _LEAST_DROUGHT), rounds), list(range(len(peaks)))
    while done < min(wanted, rounds) and (known := len(peaks)) < MOST_MODES:
        x = _hull(peaks).draw(_SCREENED, rng)
        finder.add_peaks(most_astray(finder.density, peaks, x, _CLIMBS, finder.held), peaks, visits)
        done += 1
        masses = weighed(finder.density, peaks[known:], np.array(visits[known:]), rng).log_masses
        kept += (known + np.flatnonzero(masses > least_log_mass - _LIGHTER)).tolist()
        if np.any(masses > least_log_mass):
            wanted = done * max(rounds, _LONG_DROUGHT)
    if len(kept) == len(modes.peaks):  # though light ones may have filled the list
        return modes, True
    return weighed(finder.density, [peaks[k] for k in kept], np.array(visits)[kept], rng), done >= wanted
