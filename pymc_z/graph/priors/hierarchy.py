"""The location and scale, in PyMC's transformed space, of priors whose scale is itself unknown."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.transforms import _default_transform
from pytensor.graph.traversal import ancestors

_LOCATION_SCALE = (pm.Normal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic, pm.Gumbel, pm.LogNormal)
_FAMILIES = (*_LOCATION_SCALE, pm.MvNormal, pm.MvStudentT, ZeroSumNormalRV, pm.Gamma, pm.Beta)
# Past a concentration of 1 / this², a density made of log-gamma functions is mostly rounding error.
_NARROWEST = 1e-5


def _approximation(op: Any, parameters: list[Any]) -> tuple[Any, Any]:
    if isinstance(op, pm.MvNormal | pm.MvStudentT):
        return parameters[-2], pt.sqrt(pt.diagonal(parameters[-1], axis1=-2, axis2=-1))
    if isinstance(op, ZeroSumNormalRV):
        return pt.zeros(()), parameters[0]
    if isinstance(op, pm.Gamma):
        shape, scale = parameters
        return pt.log(shape * scale), pt.sqrt(1 / shape + _NARROWEST**2)
    if isinstance(op, pm.Beta):
        a, b = parameters
        return pt.log(a / b), pt.sqrt(1 / a + 1 / b + _NARROWEST**2)
    return parameters[-2], parameters[-1]


def location_and_scale(rv: Any, model: pm.Model) -> tuple[Any, Any] | None:
    """Both as graphs of other random variables; None unless ``rv`` can make a funnel with one of them."""
    op = rv.owner.op
    if not isinstance(op, _FAMILIES):
        return None
    if type(model.rvs_to_transforms[rv]) is not type(_default_transform(op, rv)):
        return None
    location, scale = _approximation(op, list(op.dist_params(rv.owner)))
    unknown = set(ancestors([scale], blockers=model.observed_RVs)).intersection(model.free_RVs)
    return (location, scale) if unknown else None
