"""What a result says when a limit on time or work, or Ctrl-C, has cut its call short."""

import math
from collections.abc import Iterable

from pymc_z.diagnostics.problem import Problem
from pymc_z.runtime import limits

CURABLE = {"low_ess", "heavy_tail", "imprecise", "disagreement", "missed_mass"}
"""The problems that more work may mend."""
REACHED = {"out_of_time", "out_of_evaluations"}


def _rounded_up(number: float) -> int:
    """To two figures."""
    unit = 10 ** max(math.floor(math.log10(max(number, 1))) - 1, 0)
    return int(math.ceil(number / unit) * unit)


def _duration(seconds: float) -> str:
    units = (86_400, "day"), (3600, "hour"), (60, "minute")
    size, name = next((unit for unit in units if seconds >= 2 * unit[0]), (1, "second"))
    count = _rounded_up(seconds / size)
    return f"{count:,} {name}{'s' * (count > 1)}"


def _remedy(call: limits.Call) -> str:
    if (need := call.needed) is None or call.max_evaluations == math.inf:  # only estimates of Z have a target
        return call.what_to_raise
    # Only a call that the clock has stopped is told by it, so that any other says the same on every run.
    timed = call.reached == limits.SECONDS
    seconds = need.operations / (call.rate if timed else limits.OPERATIONS_A_SECOND)
    evaluations, about = _rounded_up(need.evaluations), "about" if need.is_known else "at least"
    options = [f"max_seconds={_rounded_up(seconds)}"] * (timed or seconds > call.max_seconds)
    options += [f"max_evaluations={evaluations:_}"] * (not timed or evaluations > call.max_evaluations)
    asked = " and ".join(options)
    return (
        f"Reaching target_se would take {about} {evaluations:,} evaluations, or roughly "
        f"{_duration(seconds)}{'' if timed else ' on two cores'}. Pass {asked}, or a larger target_se."
    )


def of_limit(what: str) -> Problem:
    """``what`` was left undone, by whatever stopped the present call."""
    call = limits.call()
    if call.stopped:
        return Problem("interrupted", f"The call was interrupted {what}.", "Let it run for longer.")
    cause = f"{call.limit_in_words} ran out {what}."
    if call.reached == limits.SECONDS:
        return Problem("out_of_time", cause, _remedy(call), call.clock.seconds, call.max_seconds)
    return Problem("out_of_evaluations", cause, _remedy(call))


def of_skipped_checks(cause: str, remedy: str = "") -> list[Problem]:
    return [Problem("unchecked", cause, remedy), of_limit("before the checks had ended")]


def of_limits(problems: Iterable[Problem]) -> list[Problem]:
    """To add to a result's ``problems``. One that passed its checks in spite of a limit gets none."""
    call, codes = limits.call(), {problem.code for problem in problems}
    cause = "was cut short, so nothing shows that all of the mass was covered."
    found = [Problem("unfinished_search", f"{stage} {cause}") for stage in call.unfinished]
    if call.reached and (found or codes & CURABLE) and not codes & {*REACHED, "interrupted"}:
        found.append(of_limit("before the result was sound"))
    return found
