"""A reference without the places where its weight p/q is negligible."""

import math
from contextlib import AbstractContextManager

import numpy as np

from pymc_z.errors import SamplingError
from pymc_z.montecarlo.importance import Importance
from pymc_z.montecarlo.references.mixture import Reference
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Callback, Handle

_TRIAL_DRAWS, _COUNTED_DRAWS = 2048, 2**15
_DEPTH = 4.0  # below the median log weight


class Screened(Reference):
    """The few draws that a flow strews off a density do not harm Z, but make E log(p/q) vast and erratic.

    The share that is kept is counted on draws of its own, and ``se`` is the error of its logarithm.
    """

    def __init__(self, sampler: Importance, rng: np.random.Generator) -> None:
        self._sampler, self.inputs, self.outputs = sampler, sampler.target.inputs, sampler.target.inputs
        trial = sampler.forward(_TRIAL_DRAWS, rng)[1]
        if np.isfinite(trial).mean() < 0.01:
            raise SamplingError("The flow's draws lie outside the model's support. Leave reference= out.")
        self._least = np.median(trial[np.isfinite(trial)]) - _DEPTH
        self._kept = float(np.mean(sampler.forward(_COUNTED_DRAWS, rng)[1] > self._least))
        self.se = math.sqrt((1 - self._kept) / self._kept / _COUNTED_DRAWS)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        kept = np.zeros((0, self.inputs))
        while len(kept) < count:
            x, log_weights = self._sampler.forward(min(count, _COUNTED_DRAWS) + 64, rng)
            kept = np.concatenate([kept, x[log_weights > self._least]])
        return kept[:count]

    def _evaluate(self, x: Floats) -> tuple[Floats, Floats]:
        log_q, slopes = self._sampler.reference.on_columns(x.T)
        passed = self._sampler.target.on_columns(x.T)[0] - log_q > self._least
        return np.where(passed, log_q - math.log(self._kept), -np.inf), slopes.T

    def opened(self) -> AbstractContextManager[Handle]:
        return Callback(self.inputs, self.outputs, self._evaluate).opened()
