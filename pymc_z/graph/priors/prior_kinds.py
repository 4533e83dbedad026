"""What can be told of one prior's mass from its graph alone."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import LKJCorrRV, WishartRV
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob.transforms import CircularTransform, LogTransform
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from scipy.sparse.csgraph import connected_components, laplacian

from pymc_z import compat
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.energy_ops import EnergyRV
from pymc_z.graph.priors.prior_draws import transforms_of
from pymc_z.graph.priors.wrappers import (
    Support,
    components,
    cuts_between_integers,
    is_marginal,
    is_wrapper,
    op_name,
    parts,
    supports,
)

_LKJ = {"LKJCorrRV", "_LKJCholeskyCovRV"}
_WRONG_CONSTANT = {"CARRV", "ICARRV"} | (set() if compat.LKJ_IS_NORMALISED else _LKJ)
# These have fewer dimensions than values.
_THIN = {"DirichletRV", "StickBreakingWeightsRV", "ZeroSumNormalRV", "WishartRV"}
# PyMC's distributions that wrap no other and, unless their constant is wrong, have mass 1.
_NORMALISED = """
    AsymmetricLaplace Beta Cauchy ExGaussian Exponential Gamma Gumbel HalfCauchy HalfNormal HalfStudentT
    Interpolated InverseGamma Kumaraswamy Laplace LogNormal Logistic Moyal Normal Pareto PolyaGamma Rice
    SkewNormal SkewStudentT StudentT Triangular TruncatedNormal Uniform VonMises Wald Weibull
    Bernoulli BetaBinomial Binomial Categorical DiracDelta DiscreteUniform DiscreteWeibull Geometric
    HyperGeometric NegativeBinomial Poisson
    Dirichlet DirichletMultinomial GARCH11 KroneckerNormal MatrixNormal Multinomial MvNormal MvStudentT
    StickBreakingWeights ZeroSumNormal
"""
_NORMALISED_OPS = {getattr(pm, name).rv_type for name in _NORMALISED.split()} | {LKJCorrRV, WishartRV}


def has_wrong_constant(rv: Any) -> bool:
    """Whether PyMC's density for it, or for a part, is known not to have mass 1."""
    wrong = (op_name(part) in _WRONG_CONSTANT or _mixes_counts_and_reals(part) for part in components(rv))
    return cuts_between_integers(rv) or any(wrong)


def _mixes_counts_and_reals(dist: Any) -> bool:
    return op_name(dist) == "MixtureRV" and {Support.INTEGERS, Support.VOLUME} <= supports(dist)


def has_wrong_weights(rv: Any) -> bool:
    """Whether it mixes parts with wrong constants, whose shares no one correction restores."""
    return any(op_name(part) == "MixtureRV" and has_wrong_constant(part) for part in components(rv))


def is_approximated(rv: Any) -> bool:
    """Whether pymc-extras took a parent out of it by Laplace's method."""
    return any(op_name(part) == "MarginalLaplaceRV" for part in components(rv))


def is_flat(rv: Any) -> bool:
    return isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)


def is_improper(rv: Any) -> bool:
    """Whether it is flat, or built on something flat, as a random walk from a flat start is."""
    return any(is_flat(part) for part in components(rv))


def is_energy(rv: Any) -> bool:
    return isinstance(rv.owner.op, EnergyRV)


def has_atoms(rv: Any) -> bool:
    """Whether a real variable puts mass on single points, which no integral over its density can see."""
    held = supports(rv)
    return Support.ATOMS in held or (Support.INTEGERS in held and len(held) > 1)


def _is_known_to_be_normalised(dist: Any, examples: list[dict[Any, Any]]) -> bool:
    """A wrapper keeps the mass of 1 of its parts. A `pm.CustomDist`, or any newcomer, is not trusted."""
    if not is_wrapper(dist):
        return type(dist.owner.op) in _NORMALISED_OPS
    if op_name(dist) == "_LKJCholeskyCovRV" and _allows_negative_scales(dist):
        return False
    if op_name(dist) == "EulerMaruyamaRV" and not _has_positive_diffusion(dist, examples):
        return False
    wrapped = parts(dist)
    return bool(wrapped) and all(_is_known_to_be_normalised(part, examples) for part in wrapped)


def _has_positive_diffusion(path: Any, examples: list[dict[Any, Any]]) -> bool:
    """A path that reaches a state where the diffusion is not positive has no density from there on."""
    reach = np.logspace(-3, 2, 24)
    states, parameters = pt.as_tensor(np.append(reach, -reach)), path.owner.inputs[2:-1]
    diffusion = pt.as_tensor(path.owner.op.sde_fn(states, *(p[..., None] for p in parameters))[1])
    if states not in set(ancestors([diffusion])):
        return True
    return all(np.all(interpret([diffusion], example)[0] > 0) for example in examples)


def _allows_negative_scales(factor: Any) -> bool:
    sd_dist = factor.owner.inputs[-1]
    return not isinstance(_default_transform(sd_dist.owner.op, sd_dist), LogTransform)


def _is_default(links: list[Any], rv: Any) -> bool:
    """Whether these transforms reach exactly the distribution's support, as its default does."""
    if is_marginal(rv):
        return _is_default(links, parts(rv)[0])
    if not links:  # with no transform, a density is zero outside its support
        return Support.CONSTRAINED not in supports(rv)
    default = transforms_of(_default_transform(rv.owner.op, rv))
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


def lacks_its_transform(rv: Any, model: pm.Model, values: int, dimensions: int) -> bool:
    """A simplex or the like, whose ``values`` are laid out in more ``dimensions`` than it has."""
    if Support.CONSTRAINED not in (held := supports(rv)):
        return False
    if len(held) > 1 or not transforms_of(model.rvs_to_transforms[rv]):
        return True
    thin = any(
        op_name(part) in _THIN or (op_name(part) == "LKJCorrRV" and part.owner.op.ndim_supp == 2)
        for part in components(rv)
    )
    return thin and dimensions >= values > 1


def _has_its_components_transform(links: list[Any], rv: Any) -> bool:
    """As `repairs` gives to a mixture."""
    if op_name(rv) != "MixtureRV" or len(links) != 1 or supports(rv) != {Support.CONSTRAINED}:
        return False
    leaves = [part for part in components(rv) if op_name(part) != "MixtureRV"]
    defaults = [_default_transform(leaf.owner.op, leaf) for leaf in leaves]
    return all(type(default) is type(links[0]) for default in defaults)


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
    if is_improper(rv):
        return math.inf
    if not links and isinstance(rv.owner.op, pm.CAR):
        return car_log_mass(rv, examples[0])
    if not _is_known_to_be_normalised(rv, examples) or has_wrong_constant(rv):
        return None
    if _has_its_components_transform(links, rv) or _is_default(links, rv):
        return 0.0
    if links and isinstance(links[-1], Ordered) and not links[-1].positive and _is_default(links[:-1], rv):
        shape = np.shape(examples[0][rv])
        is_univariate = isinstance(rv.owner.op, RandomVariable) and rv.owner.op.ndim_supp == 0
        if is_univariate and _exchangeable(rv, examples):
            return -math.prod(shape[:-1]) * math.lgamma(shape[-1] + 1)
    return None


def _exchangeable(rv: Any, examples: list[dict[Any, Any]]) -> bool:
    parameters = list(rv.owner.op.dist_params(rv.owner))
    for parameter in parameters:
        # A few examples show a tie that holds for all real parents, but not for every state of an integer.
        repeated = not parameter.ndim or parameter.type.broadcastable[-1]
        if not (repeated or all(map(is_real, examples[0].keys() & ancestors([parameter])))):
            return False
    values = [np.atleast_1d(v) for example in examples for v in interpret(parameters, example)]
    return not isinstance(rv.owner.op, pm.VonMises) and all(np.all(v == v[..., :1]) for v in values)
