"""A multivariate distribution whose own axes are not its last, which only `pymc.dims` can declare."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform


class TransposedRV(SymbolicRandomVariable):
    name = "transposed"
    _print_name = ("Transposed", "\\operatorname{Transposed}")
    axes: list[int]

    @classmethod
    def of(cls, dist: Any, axes: list[int]) -> Any:
        """``dist`` itself, if the axes are in order."""
        if axes == sorted(axes):
            return dist
        values = dist.type()
        op = cls([values], [values.transpose(axes)], ndim_supp=dist.owner.op.ndim_supp)
        op.axes = axes
        return op(dist)


def _restored(value: Any, axes: list[int]) -> Any:
    return value.transpose(np.argsort(axes).tolist())


class TransposedTransform(Transform):
    """``inner`` reads no parameter, as is so of those onto a simplex or a sum of zero."""

    def __init__(self, inner: Any, axes: list[int]) -> None:
        self.inner, self.axes, self.name = inner, axes, inner.name

    def forward(self, value: Any, *_: Any) -> Any:
        return self.inner.forward(_restored(value, self.axes)).transpose(self.axes)

    def backward(self, value: Any, *_: Any) -> Any:
        return self.inner.backward(_restored(value, self.axes)).transpose(self.axes)

    def log_jac_det(self, value: Any, *_: Any) -> Any:
        return self.inner.log_jac_det(_restored(value, self.axes))


@_logprob.register(TransposedRV)
def _transposed_logprob(op: TransposedRV, values: Sequence[Any], dist: Any, **_: Any) -> Any:
    return pm.logp(dist, _restored(values[0], op.axes), warn_rvs=False)


@_support_point.register(TransposedRV)
def _transposed_support_point(op: TransposedRV, rv: Any, dist: Any) -> Any:
    return support_point(dist).transpose(op.axes)


@_default_transform.register(TransposedRV)
def _transposed_transform(op: TransposedRV, rv: Any) -> Any:
    dist = rv.owner.inputs[0]
    inner = _default_transform(dist.owner.op, dist)
    return inner and TransposedTransform(inner, op.axes)
