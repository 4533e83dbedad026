"""A loss's Hessian in a few directions."""

from typing import Any

import numpy as np

from pymc_z.runtime.arrays import Floats


def curvature(gradient: Any, theta: Floats, axes: Floats) -> Floats:
    """Along ``axes``, by differences of ``gradient``."""
    changes = [gradient(theta + 1e-4 * axis) - gradient(theta - 1e-4 * axis) for axis in axes.T]
    matrix = np.nan_to_num(np.reshape(changes, (-1, theta.size)) @ axes / 2e-4, posinf=0, neginf=0)
    return (matrix + matrix.T) / 2
