"""The methods of `fit`, with their options."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pymc_z.errors import InputError, positive_number, whole_number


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
        A frozen SciPy distribution or a PyMC ``.dist()``, for one row or for each of its elements. By
        default a mixture fitted to the data, within the support.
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
    """Contrastive divergence: follow ∂E/∂θ on the rows less the same after ``k`` MALA steps from them.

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
        HMC moves for each step, after one proposed jump between modes.
    buffer_size
        The chains in the replay buffer, from which each step takes a batch. By default four batches.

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

    Examples
    --------
    >>> pz.fit(pz.MLE())
    """

    name: ClassVar[str] = "mle"


Method = ScoreMatching | SlicedScoreMatching | DenoisingScoreMatching | NCE | CD | PCD | MLE
METHODS = {kind.name: kind for kind in Method.__args__}
