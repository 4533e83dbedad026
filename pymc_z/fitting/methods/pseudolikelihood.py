"""The pseudolikelihood (Besag, 1975), and its form over blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pymc_z.errors import InputError, whole_number
from pymc_z.fitting.discrete.conditional import conditional, log_score
from pymc_z.fitting.methods.base import DISCRETE, Method, Outcome, minimised
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class Pseudolikelihood(Method):
    """Maximise the mean of Σ_B log p(x_B | the other units), over blocks B of a discrete energy's units.

    Parameters
    ----------
    blocks
        By default each unit is a block, which is Besag's estimator. A number groups that many neighbouring
        units; or list the blocks, each as labels or as indices into the flattened units. They may overlap.
        Larger blocks come nearer to the likelihood, at a cost that doubles with each binary unit.

    Examples
    --------
    >>> pz.fit(pz.Pseudolikelihood(blocks=[[0, 1, 2], [2, 3, 4]]))
    """

    name = "pseudolikelihood"
    energies = DISCRETE
    local = True
    blocks: Any = None

    def __post_init__(self) -> None:
        if self.blocks is None:
            return
        if not isinstance(self.blocks, Iterable):
            object.__setattr__(self, "blocks", whole_number("blocks", self.blocks))
            return
        groups = [tuple(b) if isinstance(b, Iterable) and not isinstance(b, str) else () for b in self.blocks]
        if not groups or not all(groups):
            raise InputError(
                f"blocks must be a size, or lists of units, as in [[0, 1], [2, 3]]; got {self.blocks!r}."
            )
        object.__setattr__(self, "blocks", tuple(groups))

    def run(self, problem: Any, theta: Floats, optimiser: Optimiser) -> Outcome:
        return minimised(conditional(problem, log_score, self.blocks), theta, optimiser)
