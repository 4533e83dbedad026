"""Adaptive quadrature over all of real space, in one or two dimensions."""

import itertools
import math

import numpy as np
from scipy.integrate import cubature

from pymc_z.montecarlo.references.mixture import Component
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched

_TOLERANCE = 1e-9
_REACH = 60.0  # in t, where x goes as sinh t
_SUBDIVISIONS = {1: 4000, 2: 700}
_POLE = 1e12  # where the integrand is this many times its integral, doubles are too coarse to follow it
_LANDMARKS = np.array([0.0, 1.5, 3.0, 6.0, 15.0])


def integrate(
    density: Batched, frame: Component, peaks: list[Component], log_scale: float, stagger: float
) -> tuple[float, float]:
    """The log integral and a bound on its error, in coordinates where x = frame.colour(sinh t).

    ``peaks`` get boxes of their own, so that no narrow one falls between nodes. ``log_scale`` is near the
    answer, and ``stagger`` shifts every box, to give a second answer from other nodes.
    """

    highest = 0.0

    def integrand(t: Floats) -> Floats:
        nonlocal highest
        values = density.log_density(frame.colour(np.sinh(t))) + np.log(np.cosh(t)).sum(axis=1)
        values = np.exp(np.minimum(values + frame.log_volume - log_scale, 600.0))
        highest = max(highest, values.max())
        return values

    dim = density.inputs
    marks = np.concatenate([-_LANDMARKS, _LANDMARKS])[:, None] + np.zeros(dim) + stagger
    edges = [marks, np.full((2, dim), _REACH) * [[-1], [1]]]
    for peak in peaks:
        axes = frame.whiten(peak.colour(np.eye(dim))) - (centre := frame.whiten(peak.centre[None]))
        reach = (7 + stagger) * np.sqrt(np.sum(axes**2, axis=0))
        if np.any(reach < np.hypot(1, centre)):
            edges.append(np.arcsinh(np.concatenate([centre - reach, centre + reach])))
    spans = [itertools.pairwise(np.unique(line.clip(-_REACH, _REACH))) for line in np.concatenate(edges).T]
    boxes = [np.transpose(box) for box in itertools.product(*spans)]

    def solve(box: Floats, tolerance: float, most: int) -> tuple[float, float]:
        result = cubature(integrand, *box, rtol=0.0, atol=tolerance, max_subdivisions=most)
        return float(result.estimate), float(result.error)

    values, errors = np.transpose([solve(box, math.inf, 1) for box in boxes])
    tolerance = _TOLERANCE * values.sum() / len(boxes)
    rough = np.flatnonzero(errors > tolerance)
    shares = np.sqrt(errors[rough]) / np.sqrt(errors[rough]).sum()
    for i, share in zip(rough, shares, strict=True):
        values[i], errors[i] = solve(boxes[i], tolerance, 5 + int(share * _SUBDIVISIONS[dim]))
    if not values.sum() > 0:
        return -math.inf, math.inf
    error = math.inf if highest > _POLE * values.sum() else float(np.abs(errors).sum() / values.sum())
    return log_scale + math.log(values.sum()), error
