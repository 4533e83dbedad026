"""The checks that every final run of weighted particles must pass. To add one, list it in `CHECKS`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pymc_z.diagnostics.agreement import of_replicates
from pymc_z.diagnostics.coverage import of_coverage
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.diagnostics.weights import of_precision, of_weights, share_past_the_tail
from pymc_z.montecarlo.weights import standard_error
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.locking import cached_property


@dataclass(frozen=True, eq=False)
class WeightedRun:
    """``missed`` is the share of Z left unreached.

    ``earlier`` are the log weights of independent runs, and ``replicate`` any one of them that is as sound.
    """

    log_weights: Floats
    earlier: list[Floats]
    replicate: Floats | None
    missed: float
    target_se: float
    remedy: str

    @cached_property
    def se(self) -> float:
        return standard_error(self.log_weights)

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.log_weights)


@dataclass(frozen=True)
class Finding:
    """What a check adds to a result's problems, and to its error."""

    problems: list[Problem] = field(default_factory=list)
    se_parts: SeParts = field(default_factory=SeParts)

    def __add__(self, other: "Finding") -> "Finding":
        return Finding(self.problems + other.problems, self.se_parts + other.se_parts)


def check_weights(run: WeightedRun) -> Finding:
    problems = of_weights(run.log_weights, run.pareto_k, run.remedy)
    parts = SeParts(sampling=run.se, tail=share_past_the_tail(run.log_weights, run.pareto_k))
    return Finding(problems or of_precision(run.se, run.target_se, run.remedy), parts)


def check_agreement(run: WeightedRun) -> Finding:
    return Finding(of_replicates(run.log_weights, run.earlier, run.replicate, run.remedy))


def check_coverage(run: WeightedRun) -> Finding:
    """The weights' own spread cannot tell of mass that no particle reached."""
    problems = of_coverage(run.missed, run.se, "the particles", run.remedy)
    return Finding(problems, SeParts(missed_mass=run.missed))


CHECKS: list[Callable[[WeightedRun], Finding]] = [check_weights, check_agreement, check_coverage]


def judged(run: WeightedRun) -> Finding:
    return sum((check(run) for check in CHECKS), Finding())
