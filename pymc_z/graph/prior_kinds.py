"""What can be told of one prior's mass from its graph alone."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV, SymbolicRandomVariable
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.basic import equal_computations
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from scipy.sparse.csgraph import connected_components, laplacian

from pymc_z import compat
from pymc_z.graph.energy_ops import EnergyRV
from pymc_z.graph.lowering import interpret
from pymc_z.graph.prior_draws import transforms_of

_WRONG_CONSTANT = {"CARRV", "ICARRV"} | (
    set() if compat.LKJ_IS_NORMALISED else {"LKJCorrRV", "_LKJCholeskyCovRV"}
)
_WITH_ATOMS = {"CensoredRV", "_HurdleRV", "DiracDeltaRV"}


def _is_distribution(op: Any) -> bool:
    return isinstance(op, RandomVariable | SymbolicRandomVariable)


def _kinds(rv: Any) -> set[str]:
    """The names of its Op's class and of that class's bases. Not all exist on both stacks."""
    return {base.__name__ for base in type(rv.owner.op).__mro__}


def components(rv: Any, model: pm.Model) -> Iterator[Any]:
    """``rv``, and the unnamed distributions that it is built from, as in a mixture or a random walk."""

    def walk(outputs: list[Any], blockers: set[Any]) -> Iterator[Any]:
        for variable in ancestors(outputs, blockers=blockers):
            if variable.owner and variable not in blockers and isinstance(variable.type, pt.TensorType):
                if _is_distribution(variable.owner.op):
                    yield variable
                if isinstance(variable.owner.op, HasInnerGraph):
                    yield from walk(variable.owner.op.inner_outputs, set())

    return walk([rv], set(model.basic_RVs) - {rv})


def has_wrong_constant(rv: Any, model: pm.Model) -> bool:
    return any(_kinds(part) & _WRONG_CONSTANT for part in components(rv, model))


def is_flat(rv: Any) -> bool:
    return isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)


def is_improper(rv: Any, model: pm.Model) -> bool:
    """Whether it is flat, or built on something flat, as a random walk from a flat start is."""
    return any(is_flat(part) for part in components(rv, model))


def is_energy(rv: Any) -> bool:
    return isinstance(rv.owner.op, EnergyRV)


def has_atoms(rv: Any, model: pm.Model) -> bool:
    """Whether a real variable puts mass on single points, which no integral over its density can see."""
    if np.dtype(rv.dtype).kind != "f":
        return False
    for part in components(rv, model):
        kinds = _kinds(part)
        if kinds & _WITH_ATOMS or ("CustomSymbolicDistRV" in kinds and _clips_a_draw(part.owner.op)):
            return True
    return False


def _clips_a_draw(op: Any) -> bool:
    flattening = ps.Clip, type(ps.maximum), type(ps.minimum), ps.Floor, ps.Ceil, ps.RoundHalfToEven
    return any(
        isinstance(getattr(variable.owner.op, "scalar_op", None), flattening)
        and any(v.owner and _is_distribution(v.owner.op) for v in ancestors([variable]))
        for variable in ancestors(op.inner_outputs, blockers=_draws_in(op))
        if variable.owner
    )


def _draws_in(op: Any) -> list[Any]:
    return [v for v in ancestors(op.inner_outputs) if v.owner and _is_distribution(v.owner.op)]


def is_pymcs_own(rv: Any, model: pm.Model) -> bool:
    for part in components(rv, model):
        kinds, module = _kinds(part), type(part.owner.op).__module__
        if not module.startswith(("pymc.", "pytensor.")) or any(kind.startswith("Custom") for kind in kinds):
            return False
        if "_LKJCholeskyCovRV" in kinds and _allows_negative_scales(part):
            return False
    return True


def _allows_negative_scales(factor: Any) -> bool:
    sd_dist = factor.owner.inputs[-1]
    return not isinstance(
        _default_transform(sd_dist.owner.op, sd_dist), type(pm.distributions.transforms.log)
    )


def _is_default(links: list[Any], rv: Any) -> bool:
    """Whether these transforms reach exactly the distribution's support, as its default does."""
    default = transforms_of(_default_transform(rv.owner.op, rv))
    if not links:  # with no transform, a univariate density is zero outside its support
        return not default or rv.owner.op.ndim_supp == 0
    if list(map(type, links)) != list(map(type, default)):
        return False
    value = links[0].forward(rv, *rv.owner.inputs).type()
    maps = [[link.backward(value, *rv.owner.inputs) for link in chain] for chain in (links, default)]
    return all(a is b for a, b in zip(links, default, strict=True)) or equal_computations(*maps)


def is_imputed(rv: Any, model: pm.Model) -> bool:
    """Whether it holds a likelihood's missing values. Only the names tie PyMC's two halves together."""
    stem, _, suffix = rv.name.rpartition("_")
    return suffix == "unobserved" and any(seen.name == f"{stem}_observed" for seen in model.observed_RVs)


def is_imputed_jointly(rv: Any) -> bool:
    """Missing values of multivariate data, whose whole density PyMC puts in the observed part's term."""
    return isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp > 0


def lacks_its_transform(rv: Any, model: pm.Model) -> bool:
    """A simplex or the like, laid out in more dimensions than it has."""
    whole = rv.owner.inputs[0] if is_imputed_jointly(rv) else rv
    default = transforms_of(_default_transform(whole.owner.op, whole))
    links = transforms_of(model.rvs_to_transforms[rv])
    return (bool(default) or "WishartRV" in _kinds(whole)) and rv.owner.op.ndim_supp > 0 and not links


def wraps_without_end(rv: Any, model: pm.Model) -> bool:
    links = transforms_of(model.rvs_to_transforms[rv])
    return len(links) > 1 and any(isinstance(link, CircularTransform) for link in links)


def car_log_mass(rv: Any, example: dict[Any, Any]) -> float | None:
    """CAR's density omits (2π)^(-n/2) and the root of the degrees' product."""
    if not isinstance(rv.owner.op, pm.CAR):
        return None
    (adjacency,) = interpret([rv.owner.op.dist_params(rv.owner)[1]], example)
    degrees = np.ravel(adjacency.sum(axis=-1))
    return float(np.sum(np.log(2 * math.pi / degrees)) / 2 * np.size(example[rv]) / degrees.size)


def icar_log_masses(rv: Any, model: pm.Model, examples: list[dict[Any, Any]]) -> list[float] | None:
    """At each example. It is a Gaussian integral, infinite if the graph falls into parts.

    The sum of x has a normalised density, which leaves a factor √n beside the Laplacian's other eigenvalues.
    """
    if not isinstance(rv.owner.op, pm.ICAR) or rv.ndim != 1 or model.rvs_to_transforms[rv]:
        return None
    adjacency, sigma, _ = rv.owner.op.dist_params(rv.owner)
    edges = interpret([adjacency], examples[0])[0].astype(float)
    if connected_components(edges, directed=False)[0] > 1:
        return [math.inf]
    n = len(edges)
    constant = -(np.linalg.slogdet(laplacian(edges) + 1 / n)[1] + math.log(n)) / 2
    scales = [float(interpret([sigma], example)[0]) for example in examples]
    if not all(scale > 0 for scale in scales):
        return None
    return [float(constant) + (n - 1) * math.log(math.sqrt(2 * math.pi) * scale) for scale in scales]


def known_log_mass(rv: Any, model: pm.Model, examples: list[dict[Any, Any]]) -> float | None:
    """The log mass of PyMC's density for ``rv``, or None if it has to be estimated.

    ``examples`` hold values of all the model's random variables, at which symmetry is judged.
    """
    links = transforms_of(model.rvs_to_transforms[rv])
    if is_improper(rv, model):
        return math.inf
    if not links and isinstance(rv.owner.op, pm.CAR):
        return car_log_mass(rv, examples[0])
    if not is_pymcs_own(rv, model) or has_wrong_constant(rv, model):
        return None
    if _is_default(links, rv):
        return 0.0
    if links and isinstance(links[-1], Ordered) and not links[-1].positive and _is_default(links[:-1], rv):
        shape = np.shape(examples[0][rv])
        if (
            isinstance(rv.owner.op, RandomVariable)
            and rv.owner.op.ndim_supp == 0
            and _exchangeable(rv, examples)
        ):
            return -math.prod(shape[:-1]) * math.lgamma(shape[-1] + 1)
    return None


def _exchangeable(rv: Any, examples: list[dict[Any, Any]]) -> bool:
    parameters = list(rv.owner.op.dist_params(rv.owner))
    for parameter in parameters:
        # A few examples show a tie that holds for all real parents, but not for every state of an integer.
        repeated = not parameter.ndim or parameter.type.broadcastable[-1]
        if not repeated and any(
            np.dtype(v.dtype).kind != "f" for v in examples[0].keys() & ancestors([parameter])
        ):
            return False
    values = [np.atleast_1d(v) for example in examples for v in interpret(parameters, example)]
    return not isinstance(rv.owner.op, pm.VonMises) and all(np.all(v == v[..., :1]) for v in values)
