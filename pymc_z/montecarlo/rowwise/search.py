"""Search each row's density from a broad start. Nothing is resampled, so no mode that is entered is lost."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.montecarlo.rowwise.batch import Batch, part_of, picked_from
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.references import Shapes, by_moments
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.rowwise.weights import resampled
from pymc_z.runtime.arrays import Flags, Floats

_BARRIER, _MOST_TEMPERATURES = 0.7, 128
_MOVES, _MOST_ROUNDS = 5, 24
_FAR_EVERY, _FARTHEST_START = 8, 1e4


class Start(NamedTuple):
    """Each row's prior, another guess at its posterior, and the coordinates whose prior has heavy tails."""

    prior: Shapes
    guess: Shapes
    heavy: Flags

    def of(self, rows: slice) -> "Start":
        return Start(self.prior.of(rows), self.guess.of(rows), self.heavy)


def search_rows(batch: Batch, target: RowTarget, start: Start) -> tuple[RowTarget, Cloud]:
    """The target in the coordinates that suit each row, and the particles that were found in those."""
    found = _search(batch, *start)
    if not target.pooled.any():
        return target, found
    target = target.pooled_for(picked_from(found, resampled(not_straggling(found), batch.size, batch.rng)).x)
    batch.set_data(target.data)
    return target, _search(batch, *start)


def _search(batch: Batch, prior: Shapes, start: Shapes, heavy: Flags) -> Cloud:
    """Anneal from the prior, and go on moving in the cloud's own shape until its density stops rising.

    Where a prior has ``heavy`` tails a mode can lie any distance out, so some particles start there.
    """
    chosen = batch.everyone
    batch.set_reference(chosen, [(0.5, 8, prior), (0.3, 8, start), (0.2, 2, prior.widened(3))])
    batch.set_metric(chosen, prior)
    barriers, most = np.full(chosen.size, _BARRIER), np.full(chosen.size, _MOST_TEMPERATURES)
    found = batch.tuned(chosen, batch.size, barriers, most, apart=True)
    batch.settle(chosen, found, _MOVES)
    if heavy.any():
        _start_far_out(batch, found, prior, heavy)
    for _ in range(_MOST_ROUNDS):
        part = part_of(found, chosen)
        before = np.median(part.log_p, axis=1)
        batch.set_metric(chosen, by_moments(part.x, not_straggling(part)))
        batch.settle(chosen, part, _MOVES)
        for whole, moved in zip(found, part, strict=True):
            whole[chosen] = moved
        rising = np.median(part.log_p, axis=1) - before > 0.5
        if not (chosen := chosen[rising & (batch.spent[chosen] < batch.budget / 2)]).size:
            break
    return found


def _start_far_out(batch: Batch, found: Cloud, prior: Shapes, heavy: Flags) -> None:
    """Each leaves along one coordinate, and climbs from there."""
    far = Cloud(*(array[..., ::_FAR_EVERY].copy() for array in found))
    count = far.log_p.shape[1]
    along = batch.rng.choice(np.flatnonzero(heavy), count)
    distances = np.repeat(np.geomspace(10, _FARTHEST_START, count // 2), 2) * np.resize([1, -1], count)
    far.x[:, along, np.arange(count)] = prior.centre[:, along] + distances * prior.scale[:, along]
    far.strides[:] = np.abs(distances) / 4 * np.exp(prior.log_volume / batch.dim)[:, None]
    batch.settle(batch.everyone, far, 12 * _MOVES)
    for whole, moved in zip(found, far, strict=True):
        whole[..., ::_FAR_EVERY] = moved


def not_straggling(cloud: Cloud) -> Floats:
    """Equal weights for the particles whose density is within reach of the better ones'."""
    dim, size = cloud.x.shape[1:]
    high = np.partition(cloud.log_p, -size // 8, axis=1)[:, -size // 8, None]
    kept = cloud.log_p >= high - 8 - 4 * math.sqrt(dim)
    kept &= (cloud.log_p > -np.inf) | ~np.isfinite(cloud.log_p).any(axis=1, keepdims=True)
    return kept / kept.sum(axis=1, keepdims=True)
