"""Sliced score matching (Song et al., 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_z.errors import whole_number
from pymc_z.fitting.methods.base import replicates
from pymc_z.fitting.methods.score_matching import Exact, ScoreMatching, scaled_loss
from pymc_z.fitting.objective import CaseObjective
from pymc_z.fitting.problem import Case, FitProblem
from pymc_z.objectives._score import sliced_row
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class SlicedScoreMatching(ScoreMatching):
    """Score matching with ΔE replaced by vᵀ ∇²E v for random signs v, at a cost linear in the dimension.

    Parameters
    ----------
    projections
        The number of v for each row. By default up to 16, and fewer for large data.

    Examples
    --------
    >>> pz.fit(pz.SlicedScoreMatching(projections=4))
    """

    name = "sliced_score_matching"
    projections: int | None = None

    def __post_init__(self) -> None:
        if self.projections is not None:
            whole_number("projections", self.projections)

    def objective(self, problem: FitProblem, widths: Floats, thorough: bool, rng: Any) -> CaseObjective:
        count = self.projections or replicates(problem, 16 if thorough and problem.dim > 1 else 1)
        return Sliced(problem, widths, count, rng)


class Sliced(Exact):
    random = True

    @staticmethod
    def loss(case: Case) -> Any:
        return scaled_loss(case.energy, case.u, case.scale, sliced_row, case.extra.reshape(case.u.type.shape))

    def __init__(self, problem: FitProblem, widths: Floats, projections: int, rng: Any) -> None:
        super().__init__(problem, widths, rng)
        self.replicates, self.weight, self.extras = projections, 1 / projections, problem.dim

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        bits = np.unpackbits(np.frombuffer(rng.bytes(extra.size // 8 + 1), np.uint8), count=extra.size)
        extra[:] = (2 * bits.view(np.int8) - 1).reshape(extra.shape)
