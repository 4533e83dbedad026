"""Noise-contrastive estimation (Gutmann and Hyvärinen, 2012)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_z.errors import InputError, positive_number
from pymc_z.fitting import nce
from pymc_z.fitting.methods.base import CONTINUOUS, Method, Outcome, minimised, replicates
from pymc_z.fitting.noise import chosen_noise
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class NCE(Method):
    """Noise-contrastive estimation: logistic regression of data against noise q, on -E - log Z - log ν q.

    log Z is learned as one more parameter. Where parameters vary by row, so does Z, and each row is instead
    ranked among its own ⌈ν⌉ draws of noise.

    Parameters
    ----------
    noise
        A frozen SciPy distribution or a PyMC ``.dist()``, for one row or for each of its elements; or
        ``"flow"`` or a `Flow`, to be trained on the data. By default a mixture fitted to the data,
        within the support.
    noise_ratio
        ν, the noise for each row: any positive number. As it grows, NCE tends to maximum likelihood. By
        default up to 100, and less for large data.

    Examples
    --------
    >>> pz.fit(pz.NCE(noise=scipy.stats.norm(0, 2), noise_ratio=10)).log_z
    """

    name = "nce"
    energies = CONTINUOUS
    weighs_modes = True
    noise: Any = None
    noise_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.noise_ratio is not None and positive_number("noise_ratio", self.noise_ratio, 10) > 10**5:
            raise InputError(f"noise_ratio may be at most 100,000; got {self.noise_ratio!r}. Or use 'mle'.")

    def run(self, problem: FitProblem, theta: Floats, optimiser: Optimiser) -> Outcome:
        rng, by_row = optimiser.rng, problem.parameters.by_row
        noise = optimiser.noise if self.noise is None else chosen_noise(problem, self.noise, rng)
        ratio = float(self.noise_ratio or replicates(problem, 100 if optimiser.dense else 4, 2))
        objective: Any = (nce.Ranking if by_row else nce.Binary)(problem, noise, ratio, rng)
        theta = theta if by_row else np.append(theta, np.median(objective.log_ratios(theta)))
        outcome = minimised(objective, theta, optimiser)
        outcome.problems += nce.too_easy(objective, outcome.theta, ratio)
        return outcome
