"""Langevin step methods for `pm.sample`."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.util import get_random_generator, get_value_vars_from_user_vars

from pymc_z.errors import InputError, positive_number, probability, quoted
from pymc_z.graph.space import Space, models_of_a_step
from pymc_z.montecarlo.mcmc.chains import Record
from pymc_z.montecarlo.mcmc.ensemble import Block, Ensemble
from pymc_z.runtime.batched import Batched
from pymc_z.sampling.step_method import CompiledStep, Point


def gradient_of(space: Space) -> Batched:
    """The model's log density, for a sampler that cannot do without its gradient."""
    target = space.target()
    if not target.has_gradient:
        raise InputError(
            "The model's density has no gradient, which Langevin and Hamiltonian moves need. "
            "Sample it with pm.Metropolis or pm.Slice, or give its Op a gradient."
        )
    return target.density


def continuous_variables(step: str, vars: Any, model: pm.Model) -> list[Any]:
    """Those of the model as the user wrote it, by which `pm.sample` assigns its steps."""
    values = model.continuous_value_vars if vars is None else get_value_vars_from_user_vars(vars, model)
    if discrete := [v.name for v in values or model.value_vars if v in model.discrete_value_vars]:
        raise InputError(
            f"{step} moves continuous variables, and {quoted(discrete)} is discrete. Leave it out of vars, "
            "and pm.sample will give it a step of its own."
        )
    return values


class _Langevin(CompiledStep):
    name: str

    def __init__(
        self,
        vars: Any = None,
        *,
        step_size: float | None = None,
        target_accept: float | None = None,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
    ) -> None:
        self._model, model = models_of_a_step(model)
        self._step_size = None if step_size is None else positive_number("step_size", step_size, 0.01)
        self._target_accept = None if target_accept is None else probability("target_accept", target_accept)
        self.vars = continuous_variables(type(self).__name__, vars, model)
        self.set_rng(get_random_generator(rng))
        # Compile here, or each worker process would do it for itself.
        space, density = self._bound()
        start, spare_rng = space.initial[None], np.random.default_rng(0)
        trial = Ensemble(self.name, start, ~space.discrete, spare_rng, step_size=None)
        trial.tune(density, 1)
        trial.stop_tuning()
        trial.tune(density, 0)

    def _compile(self) -> tuple[Space, Batched]:
        return (space := Space(self._model, integrable=False)), gradient_of(space)

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        density = self._bound()[1]
        chain = self._chain_at(self._flat(point), density)
        stats: dict[str, Any] = {"step_size": chain.blocks[0].step_size[0]}

        def keep(block: Block, record: Record) -> None:
            stats.update(lp=record.log_p[0, 0], acceptance_rate=record.acceptance[0, 0])

        chain.tune(density, 1, keep=keep)
        moved = self._moved(point, chain.blocks[0].state.x[:, 0])
        return moved, [{name: stats[name] for name in self.stats_dtypes_shapes}]

    def _chain_at(self, x: Any, density: Batched) -> Ensemble:
        if self._chain is None:
            settings: dict[str, Any] = {"step_size": self._step_size, "target_accept": self._target_accept}
            self._chain = Ensemble(self.name, x[None], self._moving(), self.rng, **settings)
            self._chain.start(density)
        position = self._chain.blocks[0].state.x[:, 0]
        if not np.array_equal(position, x):  # another step has moved the point
            position[:] = x
            self._chain.start(density)
        if not self.tune:
            self._chain.stop_tuning()
        return self._chain


class ULA(_Langevin):
    """The unadjusted Langevin algorithm: x' = x - (ε/2) ∇E(x) + √ε z, with no accept step.

    Its draws are biased, in proportion to ε: on Normal(0, 1) their variance is 1 / (1 - ε/4). `MALA`
    removes the bias. A chain that explodes raises an error.

    Parameters
    ----------
    vars
        The variables to move; by default, all continuous ones. Moves are in PyMC's transformed space.
    step_size
        ε, which then stays fixed, with no preconditioner. By default the chain is tuned as `MALA` is, and
        then takes 1/32 of that step.
    model, rng
        As for PyMC's steps.

    Examples
    --------
    >>> with well:
    ...     idata = pm.sample(20_000, step=pz.ULA(step_size=0.01))
    """

    name = "ula"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"step_size": (np.float64, []), "lp": (np.float64, [])}

    def __init__(
        self,
        vars: Any = None,
        *,
        step_size: float | None = None,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
    ) -> None:
        super().__init__(vars, step_size=step_size, model=model, rng=rng)


class MALA(_Langevin):
    """Metropolis-adjusted Langevin: propose x - (ε/2) M ∇E(x) + √(ε M) z, then accept or reject.

    The draws follow exp(-E) / Z exactly, at any ε.

    Parameters
    ----------
    vars
        The variables to move; by default, all continuous ones. Moves are in PyMC's transformed space.
    step_size
        ε, which then stays fixed, with M = 1. By default ε and a diagonal M adapt while tuning.
    target_accept
        The acceptance rate that tuning aims for; by default 0.574.
    model, rng
        As for PyMC's steps.

    Examples
    --------
    >>> with well:
    ...     idata = pm.sample(step=pz.MALA())
    """

    name = "mala"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = ULA.stats_dtypes_shapes | {
        "acceptance_rate": (np.float64, [])
    }
