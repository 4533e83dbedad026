"""The methods of `fit`, with their options."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pymc_z.errors import InputError, positive_number, quoted, whole_number


@dataclass(frozen=True, kw_only=True)
class ScoreMatching:
    """Minimise the mean of ½ |∇E|² - ΔE over the rows: `fit`'s ``"score_matching"``.

    Examples
    --------
    >>> pz.fit(pz.ScoreMatching())
    """

    name: ClassVar[str] = "score_matching"


@dataclass(frozen=True, kw_only=True)
class SlicedScoreMatching:
    """Score matching with ΔE replaced by vᵀ ∇²E v for random signs v, at a cost linear in the dimension.

    Parameters
    ----------
    projections
        The number of v for each row. By default up to 16, and fewer for large data.

    Examples
    --------
    >>> pz.fit(pz.SlicedScoreMatching(projections=4))
    """

    name: ClassVar[str] = "sliced_score_matching"
    projections: int | None = None

    def __post_init__(self) -> None:
        if self.projections is not None:
            whole_number("projections", self.projections)


@dataclass(frozen=True, kw_only=True)
class DenoisingScoreMatching:
    """Minimise the mean of ½ |σ ∇E(x + σ z) - z|², which fits the data's density blurred by that noise.

    Parameters
    ----------
    sigma
        One noise level, or a ladder of them, which this loss weights by σ². It is in the data's units or, on
        a bounded support, in those of log x or logit x. By default 2% of the fitted density's width in
        each coordinate, and less past 625 rows, so that the blur stays below the errors.

    Examples
    --------
    >>> pz.fit(pz.DenoisingScoreMatching(sigma=[0.05, 0.1, 0.2]))
    """

    name: ClassVar[str] = "denoising_score_matching"
    sigma: Any = None

    def __post_init__(self) -> None:
        if self.sigma is not None:
            levels = tuple(
                positive_number("sigma", level, 0.1) for level in np.ravel(self.sigma).tolist() or [[]]
            )
            object.__setattr__(self, "sigma", levels if np.ndim(self.sigma) else levels[0])


@dataclass(frozen=True, kw_only=True)
class NCE:
    """Noise-contrastive estimation: logistic regression of data against noise q, on -E - log Z - log ν q.

    log Z is learned as one more parameter. Where parameters vary by row, so does Z, and each row is instead
    ranked among its own ⌈ν⌉ draws of noise.

    Parameters
    ----------
    noise
        A frozen SciPy distribution or a PyMC ``.dist()``, for one row or for each of its elements; or
        ``"flow"`` or a `Flow`, to be trained on the data. By default a mixture fitted to the data,
        within the support.
    noise_ratio
        ν, the noise for each row: any positive number. As it grows, NCE tends to maximum likelihood. By
        default up to 100, and less for large data.

    Examples
    --------
    >>> pz.fit(pz.NCE(noise=scipy.stats.norm(0, 2), noise_ratio=10)).log_z
    """

    name: ClassVar[str] = "nce"
    noise: Any = None
    noise_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.noise_ratio is not None and positive_number("noise_ratio", self.noise_ratio, 10) > 10**5:
            raise InputError(f"noise_ratio may be at most 100,000; got {self.noise_ratio!r}. Or use 'mle'.")


@dataclass(frozen=True, kw_only=True)
class CD:
    """Contrastive divergence: follow ∂E/∂θ on the rows less the same after ``k`` steps from them.

    A step is one of MALA or, for a discrete energy, a Gibbs sweep.

    Examples
    --------
    >>> pz.fit(pz.CD(k=1))
    """

    name: ClassVar[str] = "cd"
    k: int = 10

    def __post_init__(self) -> None:
        whole_number("k", self.k)


@dataclass(frozen=True, kw_only=True)
class PCD:
    """Persistent contrastive divergence: maximum likelihood, with chains that live on between steps.

    Parameters
    ----------
    k
        HMC moves, or Gibbs sweeps, for each step, after one proposed jump between modes.
    buffer_size
        The chains in the replay buffer, from which each step takes a batch. By default four batches,
        or one for a discrete energy.

    Examples
    --------
    >>> pz.fit(pz.PCD(k=5))
    """

    name: ClassVar[str] = "pcd"
    k: int = 2
    buffer_size: int | None = None

    def __post_init__(self) -> None:
        whole_number("k", self.k)
        if self.buffer_size is not None:
            whole_number("buffer_size", self.buffer_size)


@dataclass(frozen=True, kw_only=True)
class MLE:
    """Maximise the mean of -E(x) - log Z(θ), by quadrature in one or two dimensions and Monte Carlo beyond.

    A discrete energy's Z is enumerated up to 2^16 states, or 20 units of an `Ising` model.

    Examples
    --------
    >>> pz.fit(pz.MLE())
    """

    name: ClassVar[str] = "mle"


@dataclass(frozen=True, kw_only=True)
class Pseudolikelihood:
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

    name: ClassVar[str] = "pseudolikelihood"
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


@dataclass(frozen=True, kw_only=True)
class RatioMatching:
    """Minimise the mean of Σᵢ (1 - p(xᵢ | the other units))², by Hyvärinen (2007), for a discrete energy.

    With more than two levels a unit's term is the Brier score of its conditional distribution.

    Examples
    --------
    >>> pz.fit(pz.RatioMatching())
    """

    name: ClassVar[str] = "ratio_matching"


Continuous = ScoreMatching | SlicedScoreMatching | DenoisingScoreMatching | NCE
Discrete = Pseudolikelihood | RatioMatching
Method = Continuous | CD | PCD | MLE | Discrete
METHODS = {kind.name: kind for kind in Method.__args__}


def require_suitable(method: Method, discrete: bool, optimizer: str) -> None:
    if isinstance(method, Continuous if discrete else Discrete):
        kind, others = ("discrete", Discrete) if discrete else ("continuous", Continuous)
        names = [other.name for other in (*others.__args__, CD, PCD, MLE)]
        raise InputError(f"{method.name!r} cannot fit a {kind} energy. Use one of {quoted(names)}.")
    only = "scipy" if isinstance(method, MLE) else "adam"
    if isinstance(method, MLE | CD | PCD) and optimizer not in ("auto", only):
        raise InputError(f"{method.name!r} runs with optimizer={only!r} alone. Leave optimizer= out.")
