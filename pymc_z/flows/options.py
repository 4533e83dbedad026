"""`Flow`: the choice of a normalising flow, and of its size."""

from dataclasses import dataclass
from typing import Any

from pymc_z.errors import InputError, one_of, whole_number

MOST_DIMENSIONS = 100
_MOST_LAYERS, _MOST_HIDDEN = 8, 64


@dataclass(frozen=True, kw_only=True)
class Flow:
    """A masked autoregressive flow, to be trained as a ``reference=`` or as NCE's ``noise=``.

    Each layer maps xⱼ to yⱼ = τ(xⱼ), with the parameters of τ given by a network of x₁, …, xⱼ₋₁, so that
    q(x) = q₀(y) Π τ′. The string ``"flow"`` stands for ``Flow()``. It takes up to 100 dimensions.

    Parameters
    ----------
    transformer
        ``"affine"`` is τ = (x - μ) / s. ``"neural"`` follows that with a monotone network,
        logit Σₖ wₖ sigmoid(aₖ (u - mₖ)) (Huang et al. 2018), which can also make skew and modes.
    layers
        Each reverses the order of the coordinates.
    hidden
        The units in each coordinate's network. By default from 4 to 16, and fewer in many dimensions.
    steps
        The most steps of training. It stops sooner once the flow is close to its target.

    Examples
    --------
    >>> pz.importance(model, reference=pz.Flow(transformer="affine"))
    """

    transformer: str = "neural"
    layers: int = 2
    hidden: int | None = None
    steps: int = 3750

    def __post_init__(self) -> None:
        one_of("transformer", self.transformer, ("neural", "affine"))
        whole_number("steps", self.steps)
        hidden = 1 if self.hidden is None else whole_number("hidden", self.hidden)
        if whole_number("layers", self.layers) > _MOST_LAYERS or hidden > _MOST_HIDDEN:
            raise InputError(
                f"A flow may have at most {_MOST_LAYERS} layers and {_MOST_HIDDEN} hidden units; got {self}."
            )


def flow_in(name: str, value: Any, dim: int) -> Flow | None:
    """The flow that the argument ``name`` asks for, if any."""
    if isinstance(value, str) and value != "flow":
        raise InputError(
            f"The only string that {name}= takes is 'flow'; got {value!r}. For a fixed distribution, pass a "
            "frozen SciPy distribution or a PyMC .dist()."
        )
    flow = Flow() if isinstance(value, str) or value is Flow else value
    if not isinstance(flow, Flow):
        return None
    if dim > MOST_DIMENSIONS:
        raise InputError(
            f"A flow takes up to {MOST_DIMENSIONS} dimensions, and this model has {dim}. Leave {name}= out."
        )
    return flow
