"""The methods of `fit`, a file each. One that is listed in `METHODS` can be asked for by name."""

from typing import Any

from pymc_z.errors import InputError, one_of, quoted
from pymc_z.fitting.methods.base import Method
from pymc_z.fitting.methods.cd import CD
from pymc_z.fitting.methods.denoising_score_matching import DenoisingScoreMatching
from pymc_z.fitting.methods.mle import MLE
from pymc_z.fitting.methods.nce import NCE
from pymc_z.fitting.methods.pcd import PCD
from pymc_z.fitting.methods.pseudolikelihood import Pseudolikelihood
from pymc_z.fitting.methods.ratio_matching import RatioMatching
from pymc_z.fitting.methods.score_matching import ScoreMatching
from pymc_z.fitting.methods.sliced_score_matching import SlicedScoreMatching

_SCORES = ScoreMatching, SlicedScoreMatching, DenoisingScoreMatching
METHODS: dict[str, Any] = {m.name: m for m in (*_SCORES, NCE, Pseudolikelihood, RatioMatching, CD, PCD, MLE)}


def method_of(given: Any) -> Method:
    """From a name, an options object, or its class."""
    if isinstance(given, str):
        return METHODS[one_of("method", given, METHODS)]()
    if lacking := [n for n in ("name", *vars(Method)) if not n.startswith("_") and not hasattr(given, n)]:
        raise InputError(
            f"method must be one of {quoted(METHODS)}, or an options object such as pz.NCE(); got "
            f"{given!r}, which has no {lacking[0]!r}."
        )
    return given() if isinstance(given, type) else given


def require_suitable(method: Method, kind: str, optimizer: str) -> None:
    if kind not in method.energies:
        names = [name for name, other in METHODS.items() if kind in other.energies]
        raise InputError(f"{method.name!r} cannot fit a {kind} energy. Use one of {quoted(names)}.")
    if optimizer not in ("auto", *method.optimizers):
        only = quoted(method.optimizers)
        raise InputError(f"{method.name!r} runs with optimizer={only} alone. Leave optimizer= out.")
