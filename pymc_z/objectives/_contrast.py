"""Losses that set the data against other points: noise, or draws from the model."""

from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from pymc_z.objectives._rows import EnergyOf, as_rows, over_rows


def nce_point(energy: Any, log_z: Any, log_noise_rate: Any, sign: Any) -> Any:
    """The logistic loss at a point of the data (``sign`` +1) or of the noise (-1), whose rate is ν q."""
    return pt.softplus(sign * (energy + log_z + log_noise_rate))


def nce(energy: EnergyOf, log_z: Any, data: Any, noise: Any, log_noise: EnergyOf) -> Any:
    """Noise-contrastive estimation: the logistic loss of telling data from noise by log(p / ν q).

    ``log_z`` is learned with the energy's parameters. ``noise`` holds ν draws of q for each row of
    ``data``, and ``log_noise`` gives log q of one configuration. Each row bears an equal share of the
    noise's loss.

    Examples
    --------
    >>> pz.objectives.nce(energy, log_z, data, noise, lambda x: pm.logp(pm.Normal.dist(0, 2), x)).mean()
    """
    rows, draws = as_rows(data), as_rows(noise)
    ratio = draws.shape[0].astype("float64") / rows.shape[0]

    def losses(points: Any, sign: float) -> Any:
        return over_rows(lambda x: nce_point(energy(x), log_z, log_noise(x) + pt.log(ratio), sign), points)

    return losses(rows, 1.0) + ratio * losses(draws, -1.0).mean()


def contrastive_divergence(energy: EnergyOf, data: Any, samples: Any) -> Any:
    """E(x) less the mean energy of ``samples``, which are held fixed under differentiation.

    If they are draws from the model, its gradient is that of minus the log-likelihood. Its value means
    little.

    Examples
    --------
    >>> pt.grad(pz.objectives.contrastive_divergence(energy, data, draws).mean(), theta)
    """
    return over_rows(energy, as_rows(data)) - over_rows(energy, disconnected_grad(as_rows(samples))).mean()
