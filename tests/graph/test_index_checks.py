"""An index that is out of range must meet a check before it reaches code that has none."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import vectorize_graph

from pymc_z.graph.compiler.index_checks import with_indices_checked


def in_an_op(table, k):
    own = table.type(), k.type()
    return OpFromGraph(list(own), [own[0][:, own[1]]])(table, k)


def batched(table, k):
    row, own = pt.vector(), k.type()
    return vectorize_graph(row[own], {row: table, own: pt.stack([k, k])})


WAYS = {
    "taken": lambda table, k: table[:, k],
    "after a new axis": lambda table, k: table[None, :, k],
    "added to": lambda table, k: pt.inc_subtensor(table[:, k], 1.0),
    "in an op": in_an_op,
    "batched": batched,
    "in a scan": lambda table, k: pytensor.scan(lambda row: row[k], [table], return_updates=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_an_index_out_of_range_is_refused(way):
    inputs, table = [pt.matrix(), pt.lvector()], np.arange(6.0).reshape(2, 3)
    graph = WAYS[way](*inputs)
    plain, checked = (
        pytensor.function(inputs, own, mode="FAST_COMPILE") for own in (graph, *with_indices_checked([graph]))
    )
    np.testing.assert_array_equal(checked(table, [-3, 2]), plain(table, [-3, 2]))
    for k in [0, 3], [-4, 0]:
        with pytest.raises(IndexError, match="index out of range"):
            checked(table, k)
