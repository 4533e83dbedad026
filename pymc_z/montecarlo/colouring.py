"""Colour a graph, so that all the coordinates of one colour can be probed in one evaluation."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pymc_z.runtime.arrays import Integers


def greedy_colours(links: sparse.csr_array) -> Integers:
    """Neighbours differ. ``links`` is symmetric. Nodes are taken breadth first, so a tree needs two."""
    colours, neighbours, ends = [-1] * links.shape[0], links.indices.tolist(), links.indptr.tolist()
    for node in reverse_cuthill_mckee(links, symmetric_mode=True)[::-1].tolist() if colours else ():
        taken = {colours[other] for other in neighbours[ends[node] : ends[node + 1]]}
        colours[node] = min(set(range(len(taken) + 1)) - taken)
    return np.array(colours, np.int64)
