"""Look through mixtures, truncations, time series and the like, to the distributions that they wrap."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.rewriting.ofg import inline_ofg_node

from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.compiler.ties import is_real


class IntegerRV(SymbolicRandomVariable):
    """A discrete distribution that PyMC gave a float dtype, as integers."""

    name = "integer"
    _print_name = ("Integer", "\\operatorname{Integer}")

    @classmethod
    def of(cls, dist: Any) -> Any:
        values = dist.type()
        return cls([values], [values.astype("int64")], ndim_supp=dist.owner.op.ndim_supp)(dist)


@_logprob.register(IntegerRV)
def _integer_logprob(op: IntegerRV, values: Sequence[Any], dist: Any, **_: Any) -> Any:
    return pm.logp(dist, values[0].astype(dist.dtype), warn_rvs=False)


@_support_point.register(IntegerRV)
def _integer_support_point(op: IntegerRV, rv: Any, dist: Any) -> Any:
    return pt.round(support_point(dist)).astype("int64")


# Which of a wrapper's inputs are the distributions that it wraps. Not all these classes are public.
_WRAPPED = {
    "MixtureRV": slice(2, None),
    "_HurdleRV": slice(2, None),
    "CensoredRV": slice(0, 1),
    "RandomWalkRV": slice(0, 2),
    "AutoRegressiveRV": slice(2, 3),
    "EulerMaruyamaRV": slice(0, 1),
    "_LKJCholeskyCovRV": slice(-1, None),
    "PartialObservedRV": slice(0, 1),
    "MinibatchRandomVariable": slice(0, 1),
    "IntegerRV": slice(0, 1),
    "TransposedRV": slice(0, 1),
    "DiscreteMarkovChainRV": slice(2, 3),  # of pymc-extras
}
_ROUNDING = {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero"}
_FLATTENING = _ROUNDING | {"Clip", "Maximum", "Minimum", "ScalarMaximum", "ScalarMinimum", "Sign"}
_REARRANGING = {"Cast", "Identity", "DimShuffle", "SpecifyShape", "Reshape", "Alloc", "Subtensor", "Join"}
_KEEPING_WHOLE = _REARRANGING | {"AdvancedSubtensor", "AdvancedSubtensor1", "MakeVector", "Switch"}
_KEEPING_WHOLE |= {"Add", "Sub", "Neg", "Mul", "Clip", "Maximum", "Minimum"}


class Support(Enum):
    """What a log density is a density on."""

    INTEGERS = "integers"
    VOLUME = "a region with all the dimensions of its values"
    CONSTRAINED = "a set that only a transform reaches, such as a simplex"
    ATOMS = "single points other than the integers"


def op_name(variable: Any) -> str:
    """Of its Op's class or, for an elementwise one, of the scalar Op's."""
    op = variable.owner and variable.owner.op
    return type(op.scalar_op if isinstance(op, pt.elemwise.Elemwise) else op).__name__


def is_distribution(variable: Any) -> bool:
    if not (variable.owner and isinstance(variable.type, pt.TensorType)):
        return False
    return isinstance(variable.owner.op, RandomVariable | SymbolicRandomVariable) or is_wrapper(variable)


def is_wrapper(variable: Any) -> bool:
    return op_name(variable) in (*_WRAPPED, "TruncatedRV") or is_marginal(variable)


def is_marginal(variable: Any) -> bool:
    """Whether pymc-extras' `marginalize` has summed a parent out of it."""
    return bool(variable.owner) and any(c.__name__ == "MarginalRV" for c in type(variable.owner.op).__mro__)


def with_siblings(rv: Any, model: pm.Model) -> list[Any]:
    """The variables that lost one parent together. PyMC puts their whole density in the first one's term."""
    return [other for other in model.basic_RVs if other.owner is rv.owner] if is_marginal(rv) else [rv]


def _inner_output(dist: Any) -> Any | None:
    """What the ``dist=`` of a `pm.CustomDist` returned."""
    custom = any(base.__name__ == "CustomSymbolicDistRV" for base in type(dist.owner.op).__mro__)
    return dist.owner.op.inner_outputs[dist.index] if custom else None


def _nearest_draws(outputs: Sequence[Any]) -> Iterator[Any]:
    draws = [variable for variable in ancestors(outputs) if is_distribution(variable)]
    for variable in ancestors(outputs, blockers=draws):
        if variable in draws:
            yield variable
        elif variable.owner and isinstance(variable.owner.op, HasInnerGraph):
            yield from _nearest_draws(variable.owner.op.inner_outputs)


def parts(dist: Any) -> list[Any]:
    """The distributions that ``dist`` wraps directly."""
    node, name = dist.owner, op_name(dist)
    if name == "TruncatedRV":
        return [node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output()]
    if is_marginal(dist):  # its distribution given what was summed out
        return [inline_ofg_node(node)[dist.index]]
    if name in _WRAPPED:
        return [part for part in node.inputs[_WRAPPED[name]] if is_distribution(part)]
    return [] if (inner := _inner_output(dist)) is None else list(_nearest_draws([inner]))


def components(dist: Any) -> Iterator[Any]:
    """``dist``, and all that it wraps at any depth."""
    yield dist
    for part in parts(dist):
        yield from components(part)


def supports(dist: Any) -> set[Support]:
    """More than one means that no single sum or integral holds all its mass."""
    if not is_real(dist):
        return {Support.INTEGERS}
    if (inner := _inner_output(dist)) is not None:
        return _supports_of_graph(inner) or {Support.ATOMS}
    name, op = op_name(dist), dist.owner.op
    wrapped = {support for part in parts(dist) for support in supports(part)}
    if name == "CensoredRV":
        whole = not is_real(dist.owner.inputs[0]) and all(map(is_whole, dist.owner.inputs[1:]))
        return wrapped if whole else wrapped | {Support.ATOMS}
    if name == "DiracDeltaRV":
        return {Support.ATOMS}
    if name == "_LKJCholeskyCovRV":
        return {Support.CONSTRAINED} | (wrapped - {Support.VOLUME})
    if name in ("AutoRegressiveRV", "EulerMaruyamaRV"):
        return wrapped | {Support.VOLUME}
    if wrapped:
        return wrapped
    constrained = op.ndim_supp > 0 and (name == "WishartRV" or _default_transform(op, dist) is not None)
    return {Support.CONSTRAINED if constrained else Support.VOLUME}


def _supports_of_graph(output: Any) -> set[Support]:
    """Of a function of draws; none if it holds no draw."""
    found: dict[Any, set[Support]] = {}

    def of(variable: Any) -> set[Support]:
        if variable not in found:
            found[variable] = derived(variable) if any(True for _ in _nearest_draws([variable])) else set()
        return found[variable]

    def derived(variable: Any) -> set[Support]:
        if is_distribution(variable) or not is_real(variable):
            return supports(variable)
        name, op, inputs = op_name(variable), variable.owner.op, variable.owner.inputs
        if name == "Switch":
            branches = [of(branch) for branch in inputs[1:]]
            return set().union(*(branch or {Support.ATOMS} for branch in branches))
        if name == "Cast":
            return of(inputs[0])
        # Integers that enter any other Op are shapes, indices, or a choice among continuous draws.
        held = set().union(*(of(part) for part in inputs if is_real(part)))
        if isinstance(op, HasInnerGraph):
            held = held.union(*(_supports_of_graph(part) for part in op.inner_outputs if is_real(part)))
        if name in _FLATTENING and held:
            return {Support.ATOMS}
        if name in _REARRANGING:
            return held
        if held - {Support.INTEGERS}:
            return held - {Support.INTEGERS}
        integers = [part for part in inputs if not is_real(part)]
        by_integers = isinstance(op, pt.elemwise.Elemwise) and any(map(of, integers))
        return {Support.ATOMS} if held or by_integers else set()

    return of(output)


def is_discrete(dist: Any) -> bool:
    """Whatever its dtype, which PyMC makes a float for some truncated and censored counts."""
    return supports(dist) == {Support.INTEGERS}


def is_mistyped(dist: Any) -> bool:
    return isinstance(dist.type, pt.TensorType) and is_real(dist) and is_discrete(dist)


def is_whole(variable: Any, known: Collection[Any] = ()) -> bool:
    """Whether it is sure to hold only whole numbers, or infinities, as those ``known`` do."""
    if not is_real(variable) or variable in known or op_name(variable) in _ROUNDING:
        return True
    inputs = graph_inputs([variable])
    if all(isinstance(v, Constant | SharedVariable) and not isinstance(v.type, RandomType) for v in inputs):
        (values,) = interpret([variable])
        return bool(np.all(values == np.floor(values)))
    return op_name(variable) in _KEEPING_WHOLE and all(is_whole(v, known) for v in variable.owner.inputs)


def cuts_between_integers(dist: Any, known: Collection[Any] = ()) -> bool:
    """Whether a discrete part may be truncated or censored at a fraction, where PyMC's mass is not 1."""
    node, wrapped = dist.owner, parts(dist)
    cut = op_name(dist) in ("TruncatedRV", "CensoredRV") and wrapped and is_discrete(wrapped[0])
    # PyMC takes a float dtype to mean that the bound itself has no mass.
    if cut and (is_real(wrapped[0]) or not all(is_whole(bound, known) for bound in node.inputs[-2:])):
        return True
    if _inner_output(dist) is not None:
        pairs = zip(node.op.inner_inputs, node.inputs, strict=True)
        known = [inner for inner, outer in pairs if is_whole(outer, known)]
    return any(cuts_between_integers(part, known) for part in wrapped)
