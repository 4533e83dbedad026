"""Checks that an estimate reached all of the mass."""

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import quoted
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.mode_search.search import ModeSearch


def of_coverage(share: float, se: float, what: str, remedy: str) -> list[Problem]:
    if share <= (limit := np.clip(2 * se, *thresholds.MISSED_MASS)):
        return []
    cause = (
        f"A separate search found about {share:.0%} of the density's mass where {what} never went, such as "
        "in another mode or a funnel's neck, so log Z is too low."
    )
    return [Problem("missed_mass", cause, remedy, share, limit)]


def of_search(integrand: Integrand, found: ModeSearch) -> list[Problem]:
    if not found.unfinished:
        return []
    names = quoted(dict.fromkeys(integrand.names[j] for j in found.unfinished))
    cause = (
        f"The search did not finish: it was still finding new peaks along {names}, so a higher one may have "
        "been missed, and log Z may be too low."
    )
    remedy = (
        "Narrow that prior; or cut its range into parts, estimate each, and add their Zs; or, if the "
        "variable is discrete, sum it out."
    )
    return [Problem("unfinished_search", cause, remedy)]
