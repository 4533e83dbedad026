"""Search each row's density from a broad start. Nothing is resampled, so no mode that is entered is lost."""

import math

import numpy as np

from pymc_z.montecarlo.rowwise.batch import Batch, part_of
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.references import Shapes, by_moments
from pymc_z.runtime.arrays import Flags, Floats

_BARRIER, _MOST_TEMPERATURES = 0.7, 128
_MOVES, _MOST_ROUNDS = 5, 24
_SCOUT_SHARE, _FARTHEST_SCOUT = 8, 1e4


def search(batch: Batch, prior: Shapes, start: Shapes, heavy: Flags) -> Cloud:
    """Anneal from the prior, and go on moving in the cloud's own shape until its density stops rising.

    Where a coordinate's prior has ``heavy`` tails a mode can lie any distance out, so scouts are sent there.
    """
    chosen = batch.everyone
    batch.set_reference(chosen, [(0.5, 8, prior), (0.3, 8, start), (0.2, 2, prior.widened(3))])
    batch.set_metric(chosen, prior)
    barriers, most = np.full(chosen.size, _BARRIER), np.full(chosen.size, _MOST_TEMPERATURES)
    found = batch.tuned(chosen, batch.size, barriers, most, apart=True)
    batch.settle(chosen, found, _MOVES)
    if heavy.any():
        _send_scouts(batch, found, prior, heavy)
    for _ in range(_MOST_ROUNDS):
        part = part_of(found, chosen)
        before = np.median(part.log_p, axis=1)
        batch.set_metric(chosen, by_moments(part.x, not_straggling(part)))
        batch.settle(chosen, part, _MOVES)
        for whole, moved in zip(found, part, strict=True):
            whole[chosen] = moved
        rising = np.median(part.log_p, axis=1) - before > 0.5
        if not (chosen := chosen[rising & (batch.left(chosen) > batch.budget / 2)]).size:
            break
    return found


def _send_scouts(batch: Batch, found: Cloud, prior: Shapes, heavy: Flags) -> None:
    """Each leaves along one coordinate, and climbs from there."""
    scouts = Cloud(*(array[..., ::_SCOUT_SHARE].copy() for array in found))
    count = scouts.log_p.shape[1]
    along = batch.rng.choice(np.flatnonzero(heavy), count)
    distances = np.repeat(np.geomspace(10, _FARTHEST_SCOUT, count // 2), 2) * np.resize([1, -1], count)
    scouts.x[:, along, np.arange(count)] = prior.centre[:, along] + distances * prior.scale[:, along]
    scouts.strides[:] = np.abs(distances) / 4 * np.exp(prior.log_volume / batch.dim)[:, None]
    batch.settle(batch.everyone, scouts, 12 * _MOVES)
    for whole, moved in zip(found, scouts, strict=True):
        whole[..., ::_SCOUT_SHARE] = moved


def not_straggling(cloud: Cloud) -> Floats:
    """Equal weights for the particles whose density is within reach of the better ones'."""
    dim, size = cloud.x.shape[1:]
    high = np.partition(cloud.log_p, -size // 8, axis=1)[:, -size // 8, None]
    kept = cloud.log_p >= high - 8 - 4 * math.sqrt(dim)
    kept &= (cloud.log_p > -np.inf) | ~np.isfinite(cloud.log_p).any(axis=1, keepdims=True)
    return kept / kept.sum(axis=1, keepdims=True)
