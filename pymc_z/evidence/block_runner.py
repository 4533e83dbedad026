"""Where the blocks of final runs are computed, and the record of those that have ended."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_z.montecarlo.missed_mass import Sampler
from pymc_z.montecarlo.weights import record_weights
from pymc_z.runtime import limits, progress, so_far
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import in_parallel
from pymc_z.runtime.checkpoints import Checkpoint
from pymc_z.runtime.evaluator import Evaluator
from pymc_z.runtime.executors import Workers

KEPT = 8192  # particles of a run; of the rest, only the weights
_NUMBERS_IN_A_BLOCK = 2**21
_BLOCKS_IN_A_ROUND, _SMALLEST_SHARE = 16, 512
# Below this batch, a sampler's particles are each so dear that a few make a block, as islands do.
_FEWEST_IN_A_BATCH, _BLOCKS_OF_DEAR_PARTICLES = 64, 512
_BLOCKS_FOR_MANY_WORKERS = 64
_GROWTH_TO_RECORD = 1.5


class Block(NamedTuple):
    """``x`` holds only those particles that are among the run's first. ``calls`` are of a black box."""

    x: Any
    log_weights: Floats
    alarms: Integers
    calls: int


def _block(sampler: Sampler, seed: int, kept: int, task: tuple[int, int]) -> Block:
    first, count = task
    whole = ((own := limits.current()) and own.evaluator) or Evaluator()
    try:
        with limits.evaluated_by(evaluator := whole.apart()), limits.uncounted():
            x, log_weights = sampler.forward(count, np.random.default_rng([seed, first]))
    except BaseException:
        whole.add(evaluator.calls)  # the block is lost, but they were made
        raise
    return Block(x[: max(kept - first, 0)].copy(), log_weights, sampler.alarms, evaluator.calls)


@dataclass
class BlockRunner:
    """The ``evaluator`` has the call's executor and its checkpoint."""

    evaluator: Evaluator = field(default_factory=Evaluator)
    runs: list["Run"] = field(default_factory=list)

    @property
    def workers(self) -> Workers:
        return self.evaluator.workers

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.evaluator.checkpoint

    def each(self, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """The results in order. However few the tasks, they run side by side, as none can share its work."""
        if self.workers.executor is None:
            return in_parallel(work, tasks)
        results = dict(self.workers.finished(work, dict(enumerate(tasks))))
        return (results[key] for key in range(len(tasks)))

    def log_density(self, density: Batched, x: Floats) -> Floats:
        """As the density's own, but on the executor if there is one."""
        if self.workers.executor is None or density.evaluator or not len(x):
            return density.log_density(x)
        size = max(-(-len(x) // _BLOCKS_IN_A_ROUND), density.batch)
        with limits.paid(len(x), density.cost):
            return np.concatenate(
                list(self.each(density.log_density, np.split(x, range(size, len(x), size))))
            )

    def begin(
        self, sampler: Sampler, dim: int, rng: np.random.Generator, method: str = "ais", kept: int = KEPT
    ) -> "Run":
        self.runs.append(run := Run(self, sampler, dim, int(rng.integers(2**63)), method, kept))
        return run


class Run:
    """Particles with one set of settings. A block's seed is its place, so it is the same wherever it runs."""

    def __init__(
        self, runner: BlockRunner, sampler: Sampler, dim: int, seed: int, method: str, kept: int
    ) -> None:
        self.method, self._seed, self._noun = method, seed, "islands" if method == "smc" else "particles"
        self._runner, self.sampler, self._work = runner, sampler, partial(_block, sampler, seed, kept)
        self._largest = _NUMBERS_IN_A_BLOCK // (dim + sampler.evaluations)
        self._blocks: dict[int, Block] = {}
        self._digest, self._recorded = "", 0
        if runner.checkpoint:
            # A change in the reference, the moves or the arithmetic shows in the bits of a few particles.
            x, log_weights, *_ = self._work((0, 1 if self._has_dear_particles else 16))
            rest = f"{seed} {runner.checkpoint.model}".encode()
            self._digest = hashlib.sha1(x.tobytes() + log_weights.tobytes() + rest).hexdigest()

    @property
    def _has_dear_particles(self) -> bool:
        return self.sampler.batch < _FEWEST_IN_A_BATCH

    @property
    def size(self) -> int:
        return sum(block.log_weights.size for block in self._blocks.values())

    @property
    def x(self) -> Any:
        return np.concatenate([self._blocks[first].x for first in sorted(self._blocks)])

    @property
    def log_weights(self) -> Floats:
        return np.concatenate([self._blocks[first].log_weights for first in sorted(self._blocks)])

    @property
    def is_the_best_so_far(self) -> bool:
        """A run that a limit has starved may say less than an earlier stage did."""
        record = so_far.current()
        return record is None or record.best is None or record.best.source == self._source

    @property
    def _source(self) -> str:
        return f"the {self.size:,} {self._noun} that had finished"

    def heaviest(self, count: int) -> Any:
        """The heaviest particle of each of the heaviest blocks. One that was not kept is run again."""
        best = sorted(self._blocks, key=lambda first: -self._blocks[first].log_weights.max())[:count]
        particles = []
        for first, block in zip(best, map(self._blocks.__getitem__, best), strict=True):
            if (place := np.argmax(block.log_weights)) >= len(block.x):
                with limits.paid(
                    (size := block.log_weights.size) * self.sampler.evaluations, self.sampler.cost
                ):
                    block = _block(self.sampler, self._seed, first + size, (first, size))
                self._runner.evaluator.add(block.calls)
            particles.append(block.x[place])
        return np.array(particles)

    def extend_to(self, wanted: int) -> None:
        """If it is stopped, the blocks that have ended stay. Their times owe nothing to their weights."""
        limits.check((wanted - self.size) * self.sampler.evaluations, self.sampler.cost)
        try:
            self._extend_to(wanted)
        finally:
            self._record(1.0)

    def _record(self, growth: float) -> None:
        if (size := self.size) > max(growth * self._recorded, 1):
            self._recorded = size
            record_weights(self._source, self.log_weights, self.method)

    def _share(self, particles: int) -> int:
        if self._has_dear_particles:
            return -(-particles // _BLOCKS_OF_DEAR_PARTICLES)
        return max(-(-particles // (64 * _BLOCKS_IN_A_ROUND)) * 64, _SMALLEST_SHARE)

    def _extend_to(self, wanted: int) -> None:
        runner, done = self._runner, self.size
        size = max(min(self._share(wanted - done), self._largest), self.sampler.batch)
        progress.stage(f"Running {wanted:,} {self._noun}", wanted - done)
        tasks = {}
        for first in range(done, wanted, size):
            task = first, min(size, wanted - first)
            if runner.checkpoint and (stored := runner.checkpoint.read(self._digest, *task)):
                self._keep(first, Block(*stored))
            else:
                tasks[first] = task
        # The few long blocks of a slow density would leave workers idle, and be lost whole in a kill. They
        # run here, where the evaluator shares out and files their batches.
        stays = runner.evaluator.is_slow and len(tasks) < _BLOCKS_FOR_MANY_WORKERS
        with closing((Workers() if stays else runner.workers).finished(self._work, tasks)) as results:
            for first, block in results:
                if runner.checkpoint:
                    runner.checkpoint.write(self._digest, *tasks[first], block)
                self._keep(first, block)

    def _keep(self, first: int, block: Block) -> None:
        self._blocks[first] = block
        self.sampler.alarms[:] |= block.alarms
        self._runner.evaluator.add(block.calls)
        limits.count(block.log_weights.size * self.sampler.evaluations, self.sampler.cost)
        progress.advance(block.log_weights.size)
        self._record(_GROWTH_TO_RECORD)
