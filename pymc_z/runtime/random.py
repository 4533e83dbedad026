"""Random numbers for kernels: interleaved xoshiro256++ streams, and normals by Box and Muller.

Both vectorise, which makes them several times as fast as a NumPy generator called from Numba.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymc_z.errors import InputError
from pymc_z.runtime.arrays import Floats, cos_of_turn, kernel, log, sin_of_turn

Streams = NDArray[np.uint64]
STREAMS = 64


def generator(random_seed: Any) -> np.random.Generator:
    """A generator that can spawn, from any of the seeds that PyMC takes."""
    return np.random.default_rng(entropy(random_seed))


def entropy(random_seed: Any) -> list[int]:
    try:
        return np.random.default_rng(random_seed).integers(2**63, size=4).tolist()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"random_seed must be None, a non-negative integer or a NumPy generator; got {random_seed!r}."
        ) from error


def streams(rng: np.random.Generator) -> Streams:
    return rng.integers(1, 2**64, size=4 * STREAMS, dtype=np.uint64)


@kernel
def fill_uniform(state: Streams, out: Floats) -> None:
    """Fill a flat array with draws from the open interval (0, 1)."""
    u = np.uint64
    for start in range(0, out.size, STREAMS):
        part = out[start : start + STREAMS]
        for j in range(part.size):
            a, b, c, d = state[j], state[j + STREAMS], state[j + 2 * STREAMS], state[j + 3 * STREAMS]
            total = a + d
            bits = ((total << u(23)) | (total >> u(41))) + a
            c ^= a
            d ^= b
            state[j] = a ^ d
            state[j + STREAMS] = b ^ c
            state[j + 2 * STREAMS] = c ^ (b << u(17))
            state[j + 3 * STREAMS] = (d << u(45)) | (d >> u(19))
            part[j] = (np.int64(bits >> u(12)) + 0.5) * 2.0**-52


@kernel
def fill_normal(state: Streams, out: Floats) -> None:
    """Fill a flat array with standard normal draws."""
    half = out.size // 2
    if out.size % 2:
        pair = np.empty(2)
        fill_uniform(state, pair)
        out[-1] = math.sqrt(-2.0 * log(pair[0])) * cos_of_turn(pair[1] - 0.5)
    fill_uniform(state, out[: 2 * half])
    first, second = out[:half], out[half:]
    for i in range(half):
        radius, turn = math.sqrt(-2.0 * log(first[i])), second[i] - 0.5
        first[i] = radius * cos_of_turn(turn)
        second[i] = radius * sin_of_turn(turn)
