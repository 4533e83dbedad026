"""`RBM`: a restricted Boltzmann machine."""

from typing import Any

import pytensor.tensor as pt

from pymc_z.errors import InputError
from pymc_z.graph.examples import shape_of
from pymc_z.models.declaration import add_energy, as_parameter, declared_shape
from pymc_z.models.rbm.family import RbmFamily
from pymc_z.models.supports import parse_support


def RBM(
    name: str, W: Any, b: Any, c: Any, *, dims: Any = None, observed: Any = None, initval: Any = None
) -> Any:
    """Add the visible units v, each 0 or 1, of a restricted Boltzmann machine.

    With hidden units h, also 0 or 1, the joint probability is proportional to exp(b·v + c·h + vᵀ W h). They
    are summed out, which leaves exp(b·v) Πⱼ (1 + exp(c + vᵀ W)ⱼ), with the same Z.

    Parameters
    ----------
    name
        The variable's name.
    W
        The weights, (visible, hidden). scikit-learn's ``components_`` is their transpose.
    b, c
        The visible and the hidden biases: one number, or one for each unit.
    dims, observed, initval
        As in `Energy`.

    Examples
    --------
    >>> with pm.Model():
    ...     W, b, c = pm.Normal("W", shape=(64, 16)), pm.Normal("b", 0, 5, shape=64), pm.Normal("c", shape=16)
    ...     pz.RBM("pixels", W, b, c, observed=images)
    ...     fit = pz.fit("pcd")
    """
    W, b, c = (as_parameter(name, label, value) for label, value in zip("Wbc", (W, b, c), strict=True))
    layers = shape_of(W)
    if len(layers) != 2 or not min(layers):
        raise InputError(f"W of {name!r} must be a matrix shaped (visible, hidden); it has shape {layers}.")
    units = declared_shape(name, None, dims, observed) or layers[:1]
    if units != layers[:1] or shape_of(b) not in ((), layers[:1]) or shape_of(c) not in ((), layers[1:]):
        raise InputError(
            f"W of {name!r} has shape {layers}, which is (visible, hidden). So a row and b must have "
            f"{layers[0]} elements, and c {layers[1]}; their shapes are {units}, {shape_of(b)} and "
            f"{shape_of(c)}. Transpose W, or flatten each row."
        )
    b = b if b.ndim else pt.broadcast_to(b, layers[:1])
    c = c if c.ndim else pt.broadcast_to(c, layers[1:])

    def energy(x: Any, W: Any, b: Any, c: Any) -> Any:
        v = x.astype("float64")
        return -(b * v).sum() - pt.softplus(c + v @ W).sum()

    options = {"shape": units, "dims": dims, "observed": observed, "initval": initval}
    family = RbmFamily(*layers)
    return add_energy(name, [W, b, c], energy, parse_support("binary"), [False] * 3, family, **options)
