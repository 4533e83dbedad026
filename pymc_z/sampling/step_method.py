"""What the step methods for `pm.sample` share: compiled code that each chain binds anew, and its state."""

from abc import abstractmethod
from typing import Any

import numpy as np
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator

from pymc_z.graph.space import Space, models_of_a_step
from pymc_z.runtime.arrays import Flags, Floats

Point = dict[str, Any]


@dataclass_state
class _State(StepMethodState):
    tune: bool
    _chain: Any


class CompiledStep(BlockedStep):
    """``_chain`` holds all that a chain carries from one step to the next, and is None before its first."""

    default_blocked = True
    _state_class = _State

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if options.get("model") is not None:  # PyMC reads it here, and knows no Bambi model
            options["model"] = models_of_a_step(options["model"])[1]
        return super().__new__(cls, *arguments, **options)

    @abstractmethod
    def _compile(self) -> tuple[Space, Any]:
        """The space that points lie in, and whatever moves in it."""

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. One instance may run several in turn, and the data may change between them."""
        self.rng, self.tune = get_random_generator(rng, copy=False), True
        self._chain: Any = None
        self._engine: tuple[Space, Any] | None = None

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """What PyMC calls in place of `set_rng` from version 6.3."""
        self.set_rng(rng)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_engine": None}  # machine code cannot be pickled

    def _bound(self) -> tuple[Space, Any]:
        if self._engine is None:
            self._engine = space, _ = self._compile()
            self._names = [space.model.rvs_to_values[slot.variable].name for slot in space.slots]
            slots = dict(zip(self._names, space.slots, strict=True))
            self._own = [(value.name, slots[value.name]) for value in self.vars]
        return self._engine

    def _flat(self, point: Point) -> Floats:
        return np.concatenate([np.ravel(point[name]) for name in self._names], dtype=float)

    def _moving(self) -> Flags:
        return self._bound()[0].coordinates([slot.variable for _, slot in self._own])

    def _moved(self, point: Point, x: Floats) -> Point:
        return point | {name: slot.cut_from(x).astype(slot.variable.dtype) for name, slot in self._own}
