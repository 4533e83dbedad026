"""log Z of a discrete field, summed over all its states."""

import math

from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.validity import of_states
from pymc_z.errors import InputError
from pymc_z.evidence.estimate import Estimate
from pymc_z.montecarlo.discrete.field import Field
from pymc_z.runtime import progress

_QUICK_SUM = 2.0**-4


def nothing_to_sum() -> InputError:
    return InputError("The energy is infinite or undefined at every state. Check it, as model.debug() does.")


def summed(field: Field) -> Estimate:
    if field.sum_cost > 1:
        raise InputError(
            f"exact enumerates up to {field.limit}, and this model has "
            f"2^{field.core().field.log2_states:.0f} states. Use pz.ais."
        )
    progress.stage("Enumerating", 1)
    log_z = field.log_sum()
    if log_z == -math.inf:
        raise nothing_to_sum()
    rounding = max(1e-10, 1e-13 * abs(log_z))
    return Estimate("exact", log_z, SeParts(numerical=rounding), of_states(field.met_nan))


def is_quick_to_sum(field: Field) -> bool:
    return field.sum_cost <= _QUICK_SUM
