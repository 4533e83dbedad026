"""The ordinary transform that maps the same values as one from `pymc.dims`, under the same name."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.logprob.transforms import ChainedTransform, IntervalTransform, Transform
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_z import compat
from pymc_z.errors import InputError
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.labelled.graphs import Lowering, aligned, ordinary
from pymc_z.graph.priors.wrappers import op_name

_ELEMENTWISE = {
    "LogTransform": transforms.log,
    "LogOddsTransform": transforms.logodds,
    "CircularTransform": transforms.circular,
}


def ordinary_transform(transform: Any, labelled: Any, rv: Any) -> Any:
    """Where it is the default of ``rv``, that very default, so that the audit knows the mass to be 1."""
    if transform is None:
        return None
    if isinstance(transform, ChainedTransform):
        return ChainedTransform([ordinary_transform(t, labelled, rv) for t in transform.transform_list])
    kind = type(transform).__name__ if type(transform).__module__.startswith("pymc.dims.") else ""
    default = transforms._default_transform(rv.owner.op, rv)
    if kind in _ELEMENTWISE:
        return _ELEMENTWISE[kind]
    if kind == "IntervalTransform":
        dims, given = labelled.type.dims, (transform.lower, transform.upper)
        bounds = [aligned(ordinary(bound), bound.type.dims, dims) for bound in given]
        return default if _has_bounds(default, rv, bounds) else IntervalTransform(lambda *_: bounds)
    if kind in ("SimplexTransform", "ZeroSumTransform") and getattr(default, "name", "") == transform.name:
        own = [transform.core_dim] if kind == "SimplexTransform" else transform.dims
        if set(own) == _core_dims(labelled):
            return default
    return Relabelling(transform, labelled)


def _core_dims(rv: Any) -> set[str]:
    if op_name(rv) == "Transpose":
        return _core_dims(rv.owner.inputs[0])
    return set(rv.owner.op.core_dims[1]) if op_name(rv) == "XRV" else set()


def _has_bounds(transform: Any, rv: Any, bounds: list[Any]) -> bool:
    if not isinstance(transform, IntervalTransform):
        return False
    pairs = zip(transform.args_fn(*rv.owner.inputs), (-np.inf, np.inf), strict=True)
    own = [pt.as_tensor(otherwise if bound is None else bound) for bound, otherwise in pairs]
    if not all(isinstance(v, Constant) for v in graph_inputs(own)):
        return False
    return all(np.all(a == b) for a, b in zip(interpret(own), interpret(bounds), strict=True))


class Relabelling(Transform):
    """Labels a tensor, hands it to a transform that needs labels, and takes them off the result."""

    def __init__(self, inner: Any, rv: Any) -> None:
        self.inner, self.name, self._dims = inner, inner.name, rv.type.dims
        self._variable, self._parameters = rv.name, [parameter.type for parameter in rv.owner.inputs]

    def _through(self, function: Any, value: Any) -> Any:
        blank, parameters = value.type(), [kind() for kind in self._parameters]
        result = function(compat.labelled(blank, self._dims), *parameters)
        if set(parameters).intersection(ancestors([result])):
            raise InputError(
                f"The transform of {self._variable!r} reads the parameters of a pymc.dims distribution. "
                "Use the ordinary distribution, such as pm.Normal, with dims=."
            )
        dims = result.type.dims
        return aligned(Lowering({blank: value}).of(result), dims, [d for d in self._dims if d in dims])

    def forward(self, value: Any, *_: Any) -> Any:
        return self._through(self.inner.forward, value)

    def backward(self, value: Any, *_: Any) -> Any:
        return self._through(self.inner.backward, value)

    def log_jac_det(self, value: Any, *_: Any) -> Any:
        return self._through(self.inner.log_jac_det, value)
