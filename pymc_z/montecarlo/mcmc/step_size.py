"""The one rule by which every Metropolis move tunes its step: Robbins-Monro on the step's logarithm."""

import math
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from pymc_z.runtime.arrays import Floats, exp

GAIN = 2.0  # acceptance falls by about a half for each e-fold of the step, so one update nearly corrects it
LONGEST_TYPICAL_STEP = 1.5  # in the density's own scales; leapfrog is unstable on a standard normal at 2
_FULL_GAINS = 30


def _exp(x: Any) -> Any:
    return math.e**x  # unlike np.exp, this takes JAX's tracers


overload(_exp)(lambda x: lambda x: exp(x))  # unlike a power, this vectorises in a kernel


@register_jitable
def adapted(step: Any, acceptance: Any, target: Any, gain: Any = GAIN) -> Any:
    """``step`` × exp(``gain`` × (``acceptance`` - ``target``)).

    It takes numbers, NumPy arrays and JAX arrays; and numbers in a Numba kernel.
    """
    return step * _exp(gain * (acceptance - target))


def diminishing_gains(done: int, count: int) -> Floats:
    """For the next ``count`` updates of a single chain, whose acceptance is too noisy for a fixed gain.

    Gains that fall as 1/t average that noise out, so no dual averaging is needed on top.
    """
    return GAIN * np.minimum(1.0, _FULL_GAINS / (done + 1 + np.arange(count)))
