"""The linear coordinates in which a density is most nearly a product.

If p(x) = Πⱼ pⱼ(wⱼ·x), each Hessian of log p is Wᵀ D W for some diagonal D. So a few Hessians, diagonalised
together, give W with none of the noise of an analysis of draws.
"""

from collections.abc import Callable

import numpy as np

from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats

_HESSIANS, _ROUNDS = 48, 60
_STEP = 1e-5  # of the scale on which the gradient changes
_RIDGE, _LONGEST_UPDATE, _CONVERGED = 1e-3, 0.5, 1e-4
_WORST_CONDITION = 1e3


@np.errstate(all="ignore")
def unmixing(gradients: Callable[[Floats], Floats], x: Floats) -> Floats | None:
    """W, (dim, dim), from draws ``x`` and log p's ``gradients``. None if it has too little curvature."""
    slopes, dim = gradients(x), x.shape[1]
    x, slopes = x[usable := np.isfinite(slopes).all(axis=1)], slopes[usable]
    sizes = np.sqrt(np.mean(slopes**2, axis=0))
    if len(x) < 4 * dim + _HESSIANS or not np.all((sizes > 0) & (sizes < np.inf)):
        return None
    variances, axes = np.linalg.eigh((slopes / sizes).T @ (slopes / sizes) / len(x))
    whitening = axes / np.sqrt(np.maximum(variances, 1e-12)) / sizes[:, None]
    points = np.linspace(0, len(x) - 1, _HESSIANS).astype(int)
    beside = gradients(np.concatenate(x[points, None] + _STEP * whitening.T)).reshape(-1, dim, dim)
    hessians = (beside - slopes[points, None]) @ whitening
    norms = np.linalg.norm(hessians, axis=(1, 2))
    hessians = ((hessians + hessians.mT) / norms[:, None, None])[(norms > 0) & (norms < np.inf)]
    if len(hessians) < 2 or not np.linalg.cond(axes := _diagonalising(hessians)) < _WORST_CONDITION:
        return None
    return np.linalg.inv(whitening @ axes)


def _diagonalising(matrices: Floats) -> Floats:
    """V that makes every Vᵀ M V nearly diagonal, by the linearised updates of Ziehe et al. (2004)."""
    axes = np.linalg.eigh(matrices[0] - matrices[1] + matrices[-1] / 3)[1]
    for _ in range(_ROUNDS):
        limits.check()
        turned = axes.T @ matrices @ axes
        diagonals = turned.diagonal(0, 1, 2)
        gram, moments = diagonals.T @ diagonals, np.einsum("kij,ki->ij", turned, diagonals)
        own = (1 + _RIDGE) * gram.diagonal() + 1e-12
        update = (gram * moments.T - own * moments) / (np.outer(own, own) - gram**2)
        np.fill_diagonal(update, 0.0)
        if (length := np.linalg.norm(update, 2)) < _CONVERGED:
            break
        axes = axes + axes @ update * min(1.0, _LONGEST_UPDATE / length)
        axes /= np.linalg.norm(axes, axis=0)
    return axes
