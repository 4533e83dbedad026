"""Sum out, exactly, every binary unit outside the 2-core of a graph: leaves first, then what they held."""

import numpy as np

from pymc_z.montecarlo.discrete.field import States
from pymc_z.runtime.arrays import Floats, Integers, kernel
from pymc_z.runtime.random import Streams, fill_uniform


@kernel
def peel(fields: Floats, edges: Integers, couplings: Floats) -> tuple[Integers, Integers, Floats, float]:
    """The units in the order removed; each one's last neighbour, or -1, and its coupling; and the log mass.

    What a leaf passes to its neighbour is added to ``fields``.
    """
    degrees, links = np.zeros(fields.size, np.int64), np.zeros(fields.size, np.int64)
    for e in range(couplings.size):
        for end in edges[e]:
            degrees[end] += 1
            links[end] ^= e  # when one edge is left, this is its index
    order, parents, ties = np.empty(fields.size, np.int64), np.full(fields.size, -1), np.zeros(fields.size)
    queued = done = 0
    for unit in np.flatnonzero(degrees < 2):
        order[queued], queued = unit, queued + 1
    log_mass = 0.0
    while done < queued:
        unit = order[done]
        alone = np.logaddexp(0.0, fields[unit])
        if degrees[unit]:
            e = links[unit]
            parent = edges[e, 0] + edges[e, 1] - unit
            parents[done], ties[done] = parent, couplings[e]
            fields[parent] += np.logaddexp(0.0, fields[unit] + couplings[e]) - alone
            links[parent] ^= e
            degrees[parent] -= 1
            if degrees[parent] == 1:
                order[queued], queued = parent, queued + 1
        log_mass, done = log_mass + alone, done + 1
    return order[:done], parents[:done], ties[:done], log_mass


@kernel
def regrow(
    x: States, fields: Floats, order: Integers, parents: Integers, ties: Floats, random: Streams
) -> None:
    """Draw the units that `peel` removed, last first, given the core's states in ``x``."""
    uniform = np.empty(x.shape[1])
    for k in range(order.size - 1, -1, -1):
        fill_uniform(random, uniform)
        unit = order[k]
        off, on = 1 / (1 + np.exp(-fields[unit])), 1 / (1 + np.exp(-fields[unit] - ties[k]))
        for p in range(uniform.size):
            x[unit, p] = uniform[p] < (on if parents[k] >= 0 and x[parents[k], p] else off)
