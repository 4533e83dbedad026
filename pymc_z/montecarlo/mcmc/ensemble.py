"""Any number of chains with their tuning: the driver behind `sample_chains` and the step methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_z.errors import SamplingError
from pymc_z.montecarlo.mcmc.chains import Record, adjusted, blank_record, unadjusted
from pymc_z.montecarlo.mcmc.hamiltonian import State, blank_state
from pymc_z.montecarlo.mcmc.step_size import diminishing_gains
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import blocks, in_parallel
from pymc_z.runtime.random import Streams, streams

TARGET_ACCEPT = {"ula": 0.574, "mala": 0.574, "hmc": 0.8}
# ULA is tuned as MALA, then takes this share of MALA's step: on a normal, a 2% error in the variance.
_ULA_SHARE = 1 / 32
_FIRST_WINDOW = 15
_MOST_LEAPFROGS = 128
# A step grows in proportion to 1 - target_accept, too slowly near 1 to find a scale that is far off.
_BOLD_STEPS, _BOLD_ACCEPT = 100, 0.6


@dataclass
class Block:
    chains: slice
    state: State
    rng: np.random.Generator
    random: Streams
    step_size: Floats
    best: Floats
    moments: Floats


Keeper = Callable[[Block, Record], None]


class Ensemble:
    """Chains that share a diagonal preconditioner ``scale``. Coordinates outside ``moving`` never change.

    With a ``step_size`` nothing adapts. Without one, `tune` adapts each chain's step, and the scale from
    windows of growing length as √(sd of x / sd of the gradient), which is exact for independent normals
    however little a chain has moved.
    """

    def __init__(
        self,
        kernel: str,
        x: Floats,
        moving: Flags,
        rng: np.random.Generator,
        *,
        step_size: float | None,
        target_accept: float | None = None,
        leapfrogs: int | None = None,
        in_one_block: bool = False,
    ) -> None:
        self.kernel, self.adapting = kernel, step_size is None
        self.target_accept = target_accept or TARGET_ACCEPT[kernel]
        self.scale = moving.astype(float)
        self._fixed_leapfrogs = leapfrogs if kernel == "hmc" else 1
        self._duration = math.pi / 2
        self._tuned, self._window = 0, (0, _FIRST_WINDOW)
        self._widest, self._bold = 1.0, False
        dim, cuts = x.shape[1], [slice(0, len(x))] if in_one_block else blocks(*x.shape)
        self.blocks = []
        for cut, child in zip(cuts, rng.spawn(len(cuts)), strict=True):
            n = cut.stop - cut.start
            state = blank_state(dim, n)
            state.x[:] = x[cut].T
            step = np.full(n, step_size or 0.1 / moving.sum() ** (1 / 3))
            self.blocks.append(Block(cut, state, child, streams(child), step, np.empty(n), np.zeros(0)))

    @property
    def step_size(self) -> Floats:
        return np.concatenate([block.step_size for block in self.blocks])

    def start(self, target: Batched) -> None:
        """Evaluate the density where the chains stand. Call it first, and whenever they are moved."""
        for block in self.blocks:
            block.state.log_p[:], block.state.grad_p[:] = target.on_columns(block.state.x)
            block.best[:] = block.state.log_p

    def tune(self, target: Batched, steps: int, *, reshape: bool = True, keep: Keeper | None = None) -> None:
        """Take steps that adapt. Without ``reshape`` the preconditioner stays as it is."""
        if not self.adapting:
            self._run(target, steps, 1 if keep else steps + 1, np.zeros(0), keep)
            return
        while steps:
            first, last = self._window
            if self._tuned == first:
                self._open_window()
            count, self._bold = min(steps, last - self._tuned), reshape and last <= _BOLD_STEPS
            self._run(target, count, 1 if keep else count + 1, diminishing_gains(self._tuned, count), keep)
            self._tuned, steps = self._tuned + count, steps - count
            if self._tuned == last:
                if reshape:
                    self._reshape(last - first)
                self._window = last, last + max(_FIRST_WINDOW, last // 2)

    def stop_tuning(self) -> None:
        if self.adapting:
            # A chain whose step is small may need it so; one whose step is large has only been lucky.
            typical = np.median(self.step_size)
            for block in self.blocks:
                np.minimum(block.step_size, typical, out=block.step_size)
                block.step_size *= _ULA_SHARE if self.kernel == "ula" else 1.0
            self.adapting = False

    def sample(self, target: Batched, draws: int, thin: int, keep: Keeper) -> None:
        """Take ``draws × thin`` steps; ``keep`` gets each block's draws, on that block's thread."""
        self._run(target, draws * thin, thin, np.zeros(0), keep)

    @property
    def leapfrogs(self) -> int:
        """The mean number of leapfrog steps: about a quarter of the slowest oscillation."""
        if self._fixed_leapfrogs:
            return self._fixed_leapfrogs
        step = math.sqrt(np.median(self.step_size))
        return math.ceil(min(self._duration * self._widest / step, _MOST_LEAPFROGS))

    def _run(self, target: Batched, steps: int, thin: int, gains: Floats, keep: Keeper | None) -> None:
        is_ula, leapfrogs = self.kernel == "ula" and not self.adapting, self.leapfrogs
        aim = min(self.target_accept, _BOLD_ACCEPT) if self._bold else self.target_accept

        def run(block: Block) -> None:
            record = blank_record(self.scale.size, steps // thin, block.step_size.size)
            common = block.state, block.random, block.step_size, self.scale
            if is_ula:
                block.state, lost = unadjusted(target, *common, block.best, steps, thin, record)
                if lost >= 0:
                    raise _blow_up(block.step_size[lost], np.asarray(block.state.log_p)[lost])
            else:
                # Random lengths keep a trajectory from matching a period of the motion.
                counts = np.full(steps, leapfrogs)
                if not self._fixed_leapfrogs:
                    counts = block.rng.integers(1, 2 * leapfrogs + 1, steps)
                tuning = gains, aim, block.moments.reshape(2, 3, -1, block.best.size)
                block.state = adjusted(target, *common, counts, *tuning, thin, record)
            if keep:
                keep(block, record)

        list(in_parallel(run, self.blocks))

    def _open_window(self) -> None:
        for block in self.blocks:
            block.moments = np.zeros((2, 3, *block.state.x.shape))
            block.moments[:, 0] = block.state.x, block.state.grad_p

    @np.errstate(all="ignore")
    def _reshape(self, length: int) -> None:
        moments = np.concatenate([block.moments for block in self.blocks], axis=-1) / length
        spread, stiffness = np.sqrt(np.median(moments[:, 2] - moments[:, 1] ** 2, axis=-1))
        # Where the gradient hardly varies (a linear or flat energy) it says nothing of the scale.
        scale = np.minimum(np.sqrt(spread / stiffness), np.maximum(10 * self.scale, 2 * spread))
        usable = (self.scale > 0) & (scale > 0) & np.isfinite(scale)
        scale = np.where(usable, scale, self.scale)
        # Keep the step, measured against the curvature, what it was.
        shift = np.nansum((self.scale * stiffness) ** 2) / np.nansum((scale * stiffness) ** 2)
        for block in self.blocks:
            block.step_size *= shift if 0 < shift < np.inf else 1.0
        self.scale = scale
        self._widest = float(np.max((spread / scale)[usable], initial=1.0))


def _blow_up(step_size: float, log_p: float) -> SamplingError:
    fell = f"its log density fell to {log_p:.3g}"
    event = fell if np.isfinite(log_p) else "its density is zero or undefined"
    return SamplingError(
        f"A ULA chain exploded with step_size={step_size:.4g}: {event}. ULA never rejects a move, so it "
        "cannot recover from a step that is too long. Use a smaller one "
        f"(try step_size={step_size / 10:.2g}), start nearer the mode, or use MALA, which rejects "
        "such moves."
    )
