"""`pm.sample` within a call's limit on time."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pymc as pm

from pymc_z import compat
from pymc_z.runtime import limits

_SHARE = 0.9  # of the time left; the rest is for the checks and the other groups
_TRIAL = 1 / 3  # of the sampler's time, after which its pace is judged
_FEWEST_DRAWS, _FEWEST_TUNING = 100, 20


class _TooSlow(BaseException):
    """At this pace, no chain would get far past its tuning."""


@dataclass
class _Watch:
    """PyMC's callback. The clock stands still until the first draw, as PyMC compiles before that.

    By the end of the trial, the pace must promise the steps that are ``needed``.
    """

    seconds: float
    needed: int
    users_own: Callable[..., Any] | None
    compiling: ExitStack = field(default_factory=ExitStack)
    steps: int = 0
    has_draws: bool = False

    def __post_init__(self) -> None:
        self._call = limits.call()
        self._began = self._call.clock.seconds

    def __call__(self, trace: Any, draw: Any) -> None:
        self.compiling.close()
        if self.users_own:
            self.users_own(trace=trace, draw=draw)
        self.steps, self.has_draws = self.steps + 1, self.has_draws or not draw.tuning
        used = (self._call.clock.seconds - self._began) / self.seconds
        if used < 1 and (used <= _TRIAL or self.steps >= used * self.needed):
            return
        limits.out_of_time()
        # On KeyboardInterrupt, PyMC returns the draws so far.
        raise KeyboardInterrupt if used >= 1 and self.has_draws else _TooSlow


def timed_sample(**settings: Any) -> compat.Trace:
    """If the tuning alone would take all the time, it starts again with shorter chains."""
    if limits.seconds_left() == math.inf:
        return pm.sample(**settings)
    together = min(settings["cores"], chains := settings["chains"])
    needed = together * (settings["tune"] + min(settings["draws"], _FEWEST_DRAWS))
    while True:
        limits.check()
        before = limits.seconds_left()
        watch = _Watch(max(_SHARE * before, 1e-9), needed, settings.get("callback"))
        try:
            # A step must not be stopped halfway, so only the callback looks at the clock.
            with limits.lifted(), watch.compiling:
                watch.compiling.enter_context(limits.compiling())
                return pm.sample(**settings | {"callback": watch})
        except _TooSlow:
            after = limits.seconds_left()
            steps = _SHARE**2 * watch.steps * after / (before - after)
        # Fewer chains, if all would be too short to adapt; but two at least, to compare.
        chains = int(min(max(steps // (2 * _FEWEST_DRAWS), together, 2), chains))
        starts = settings.get("initvals")
        if isinstance(starts, list | tuple):
            settings["initvals"] = starts[:chains]
        tune = min(int(steps / chains / 2), settings["tune"])
        if not needed or tune < min(_FEWEST_TUNING, settings["tune"]):
            raise limits.LimitReached(limits.SECONDS)
        draws = min(max(int(steps / chains) - tune, 1), settings["draws"])
        settings, needed = settings | {"tune": tune, "draws": draws, "chains": chains}, 0
