"""What a graph shows of a density's shape in some of its variables, whatever the values of the rest.

A quadratic log density is a normal. Otherwise the question is whether a peak could hide from a climb. A
narrow one takes a step, a wave, or a curved function of a square, as in a mixture. And a product of two
variables makes a funnel or a ridge. A graph with none of these is *tame*.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from pymc_z.graph.compiler.ties import is_real, nodes_within, scalar_name
from pymc_z.structure.density import PLACING, TAKING, Density, Part, downstream, op_name


class Form(IntEnum):
    CONSTANT = 0
    AFFINE = 1
    QUADRATIC = 2
    POSITIVE = 3
    """An inverse link, such as exp or the logistic function, whose powers and products are as plain."""
    SMOOTH = 4
    BENT = 5
    """A square, which may only be scaled, added to others, or have its logarithm taken."""
    HEAVY = 6
    """That logarithm, as in a Student-t. It may make other peaks, but their slopes reach far."""
    STEP = 7
    WILD = 8


_SQUARES = Form.QUADRATIC, Form.BENT, Form.HEAVY
_LINEAR = {
    *("Add", "Sub", "Neg", "Identity", "Sum", "CumOp", "Join", "MakeVector", "Alloc", "Split", "Repeat"),
    *("DimShuffle", "Reshape", "SpecifyShape", "ExtractDiag", "ScalarFromTensor", "TensorFromScalar"),
    *("CheckAndRaise", "CheckParameterValue", "Assert", "DenseFromSparse", "SpSum"),
}
_PRODUCTS = {"Mul", "Dot", "BatchedDot", "StructuredDot"}
_SOLVES = {"Solve", "SolveTriangular", "CholeskySolve"}
_LINKS = {"Exp", "Exp2", "Sigmoid", "Softplus", "Erfc", "Softmax", "GammaInc", "GammaIncC", "BetaInc"}
_LOGARITHMS = {"Log", "Log1p", "Log2", "Log10"}
_SMOOTH = {
    *("Expm1", "Log1mexp", "Erf", "Erfcx", "Tanh", "ArcTan", "ArcSinh", "Sinh", "GammaLn", "LogSoftmax"),
    *("Clip", "Maximum", "Minimum"),
}
_COMPARISONS = {"LT", "LE", "GT", "GE", "EQ", "NEQ"}
_LOGIC = {"AND", "OR", "Invert"}
_ROUNDINGS = {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "IntDiv", "Mod"}
_MANY_STEPS = 8

_Fact = tuple[Form, frozenset[Any]]
"""With the inputs that it depends on."""
_FIXED: _Fact = Form.CONSTANT, frozenset()


def form_in(density: Density, parts: Sequence[Part]) -> Form:
    """That of the log density."""
    facts: dict[Any, _Fact] = {part.input: (Form.AFFINE, frozenset([part])) for part in parts}
    _follow(downstream([density.log_p], list(facts)), facts, density)
    return facts.get(density.log_p, _FIXED)[0]


def _follow(nodes: Sequence[Any], facts: dict[Any, _Fact], density: Density | None) -> None:
    for node in nodes:
        known = [facts.get(variable, _FIXED) for variable in node.inputs]
        if any(form for form, _ in known) and (form := _form_of(node, known, density)):
            facts |= dict.fromkeys(node.outputs, (form, frozenset().union(*(own for _, own in known))))


def _name(node: Any) -> str:
    own = hasattr(node.op, "scalar_op") and type(node.op.scalar_op).__module__.startswith("pytensor.")
    if own and op_name(node) == "Elemwise":
        return scalar_name(node).removeprefix("Scalar")
    if own:  # a reduction
        return {"Mul": "Prod"}.get(name := scalar_name(node).removeprefix("Scalar"), name)
    return "CumProd" if getattr(node.op, "mode", None) == "mul" else op_name(node)


def _sum(forms: Sequence[Form]) -> Form:
    if (top := max(forms)) >= Form.STEP:
        return Form.WILD
    if Form.QUADRATIC in forms and top > Form.QUADRATIC:
        return max(top, Form.BENT)
    return Form.SMOOTH if top == Form.POSITIVE and Form.AFFINE in forms else top


def _product(a: _Fact, b: _Fact) -> _Fact:
    (low, high), parts = sorted((a[0], b[0])), a[1] | b[1]
    if not low:
        return _sum([high]), parts
    if low == high == Form.POSITIVE:
        return low, parts
    squares = [form for form in (low, high) if form in _SQUARES]
    if a[1] != b[1] or high >= Form.STEP or len(squares) == 2 or (squares and low == Form.AFFINE):
        return Form.WILD, parts
    return Form.QUADRATIC if high == Form.AFFINE else max(high, Form.BENT) if squares else Form.SMOOTH, parts


def _curved(form: Form, result: Form) -> Form:
    return result if form in (Form.CONSTANT, Form.AFFINE, Form.POSITIVE, Form.SMOOTH) else Form.WILD


def _power(form: Form, exponent: Any) -> Form:
    if form in (Form.CONSTANT, Form.POSITIVE) or np.all(exponent == 1):
        return form
    if np.all(exponent == 2):
        return {Form.AFFINE: Form.QUADRATIC, Form.SMOOTH: Form.BENT}.get(form, Form.WILD)
    return form if form == Form.SMOOTH else Form.WILD


def _form_of(node: Any, known: list[_Fact], density: Density | None) -> Form:
    name, forms = _name(node), [form for form, _ in known]
    first, top = forms[0], max(forms)

    def fixed(k: int) -> Any:
        """An input's value, if it is a matter of the data alone."""
        variable = node.inputs[k]
        is_known = density and variable not in density.varying
        return density.value(variable) if density and is_known else getattr(variable, "data", None)

    if name == "Second":
        return forms[1]
    if name == "Switch":
        is_single = density is not None and np.size(density.value(node.inputs[0])) == 1
        form = _of_switch(forms, [fixed(k) if first and not forms[k] else 0.0 for k in (1, 2)], is_single)
        # In log erfc(z) = log erfcx(z) - z², the square makes no peak.
        is_tail = first == Form.STEP and form == Form.BENT and any(map(_reads_erfcx, node.inputs[1:]))
        return Form.SMOOTH if is_tail else form
    if name == "Mul" and _is_a_normal_tail(node, forms):
        return Form.POSITIVE
    if top == Form.WILD:
        return top
    if name in ("IsNan", "IsInf"):
        return Form.CONSTANT
    if name in _COMPARISONS:
        return Form.CONSTANT if _is_guard(top, fixed(forms.index(min(forms)))) else Form.STEP
    if node.outputs[0].type.dtype == "bool" and (name in _LOGIC or name in _LINEAR):
        return top
    if name in ("Add", "Sub") and top == Form.POSITIVE:  # which may then change sign
        return Form.SMOOTH
    if name in _LINEAR or (name == "Cast" and is_real(node.outputs[0])):
        return _sum(forms)
    if name in TAKING + PLACING:
        return Form.WILD if any(forms[1 if name in TAKING else 2 :]) else _sum(forms)
    if name in _PRODUCTS:
        return reduce(_product, known)[0]
    if name in ("Prod", "CumProd") and first in (Form.POSITIVE, Form.SMOOTH):
        return first
    if name == "TrueDiv":
        return _product(known[0], (_power(forms[1], -1), known[1][1]))[0]
    if name in _SOLVES:
        return Form.WILD if first else _sum(forms)
    if name in ("Sqr", "Sqrt", "Reciprocal"):
        return _power(first, {"Sqr": 2, "Sqrt": 0.5, "Reciprocal": -1}[name])
    if name == "Pow":
        return _curved(top, Form.POSITIVE) if forms[1] else _power(first, fixed(1))
    if name == "Abs" and first == Form.POSITIVE:
        return first
    if name == "Sign" and first == Form.POSITIVE and density and np.all(density.value(node.inputs[0]) > 0):
        return Form.CONSTANT
    if name in _LOGARITHMS:
        return Form.HEAVY if first in (Form.QUADRATIC, Form.BENT) else _curved(first, Form.SMOOTH)
    if name in _LINKS | _SMOOTH:
        return max(_curved(form, Form.POSITIVE if name in _LINKS else Form.SMOOTH) for form in forms)
    return _of_scan(node.op, known) if isinstance(node.op, Scan) and top == Form.AFFINE else Form.WILD


def _is_guard(form: Form, bound: Any) -> bool:
    """Such as p ≤ 1 or rate > 0, which only rounding can fail."""
    if bound is None:
        return False
    size = np.abs(np.asarray(bound, float))
    return bool(np.all(np.isinf(size) if form == Form.AFFINE else (size == 0) | (size == 1) | (size >= 1e10)))


def _of_switch(forms: list[Form], constants: list[Any], is_single: bool) -> Form:
    """A wall hides no peak, whatever its shape, and a single one is PyMC's check on some parameters.

    Two formulas are taken to meet, as those for a normal's log CDF do.
    """
    condition, *branches = forms
    is_wall = any(value is not None and not np.isfinite(value).any() for value in constants)
    if not condition or (is_wall and is_single):
        return _sum(branches)
    return _sum([Form.SMOOTH, *branches]) if is_wall or (all(forms) and condition < Form.WILD) else Form.WILD


def _is_a_normal_tail(node: Any, forms: list[Form]) -> bool:
    """PyMC writes erfc(z) as exp(-z²) erfcx(z)."""
    factors = {
        _name(v.owner) if v.owner else "": form for v, form in zip(node.inputs, forms, strict=True) if form
    }
    return factors.keys() == {"Exp", "Erfcx"} and sum(map(bool, forms)) == 2 and factors["Erfcx"] < Form.BENT


def _reads_erfcx(variable: Any) -> bool:
    name = _name(variable.owner) if variable.owner else ""
    is_on_the_way = name in ("Add", "Sub", "Mul", "TrueDiv", "Log")
    return name == "Erfcx" or (is_on_the_way and any(map(_reads_erfcx, variable.owner.inputs)))


def _of_scan(op: Scan, known: list[_Fact]) -> Form:
    """A linear recurrence, with whatever changes from step to step taken to be affine."""
    affine = Form.AFFINE, frozenset([op])
    stepping = op.inner_inputs[: len(op.inner_inputs) - op.info.n_non_seqs]
    facts = dict.fromkeys(stepping[op.info.n_seqs :], affine)
    pairs = [*zip(op.inner_seqs(op.inner_inputs), op.outer_seqs(known), strict=True)]
    pairs += zip(op.inner_non_seqs(op.inner_inputs), op.outer_non_seqs(known), strict=True)
    facts |= {inner: affine for inner, (form, _) in pairs if form}
    _follow(list(toposort(op.inner_outputs)), facts, None)
    forms = [facts.get(output, _FIXED)[0] for output in op.inner_outputs]
    return Form.AFFINE if max(forms) <= Form.AFFINE and not op.info.as_while else Form.WILD


def has_steps(density: Density, parts: Sequence[Part]) -> bool:
    """Whether the density may jump at many values of these real variables, as where one is a change point."""
    for node in downstream([density.log_p], [part.input for part in parts]):
        if not _ROUNDINGS.isdisjoint(
            map(scalar_name, [node, *nodes_within(getattr(node.op, "inner_outputs", ()))])
        ):
            return True
        if scalar_name(node) == "Cast" and is_real(node.inputs[0]) and not is_real(node.outputs[0]):
            return True
        sides = (
            [np.unique(density.value(v)).size for v in node.inputs]
            if scalar_name(node) in _COMPARISONS
            else []
        )
        if sides and max(sides) >= _MANY_STEPS and not any(_is_a_limit(density, v) for v in node.inputs):
            return True
    return False


def _is_a_limit(density: Density, variable: Any) -> bool:
    return variable not in density.varying and _is_guard(Form.SMOOTH, density.value(variable))
