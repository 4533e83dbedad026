"""What a tensor in a model looks like, without drawing from priors, which may be flat."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_z.graph.compiler.lowering import drawn
from pymc_z.graph.labelled.graphs import Lowering, ordinary


def shape_of(tensor: Any) -> tuple[int, ...]:
    if None not in tensor.type.shape:
        return tuple(tensor.type.shape)
    lengths = constant_fold(list(ordinary(tensor).shape), raise_not_constant=False)
    rng = np.random.default_rng(0)
    return tuple(int(drawn([n], {}, rng)[0] if isinstance(n, Variable) else n) for n in lengths)


def example_of(tensor: Any, model: pm.Model) -> Any:
    """Its value with every free variable set to numbers that have no ties."""
    rng, free = np.random.default_rng(0), set(model.root.free_RVs)
    parents = [v for v in ancestors([tensor], blockers=free) if v in free]
    given = {rv: rng.uniform(0.1, 0.9, shape_of(rv)).astype(rv.dtype) for rv in parents}
    blanks = {rv: pt.tensor(dtype=rv.dtype, shape=rv.type.shape) for rv in parents}
    return drawn([Lowering(blanks).of(tensor)], {blanks[rv]: given[rv] for rv in parents}, rng)[0]
