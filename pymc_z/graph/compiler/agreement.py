"""Compare compiled code with PyTensor's own Python code, which has the last word on what a graph means."""

from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan

from pymc_z.diagnostics import thresholds
from pymc_z.errors import quiet
from pymc_z.graph.compiler.lowering import performer, value_of
from pymc_z.graph.compiler.ties import exact_nodes, is_real, scalar_name
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.simd.program import UnsupportedError

_NODES_IN_A_CHECK = 1000  # about 20 ms
_OPERATIONS_IN_A_NODE, _STEP_NODES_IN_A_NODE = 1000, 5
_FEWEST_POINTS, _MOST_POINTS = 8, 32
_NODES_IN_A_COSTLY_CHECK, _FEWEST_COSTLY_POINTS = 10_000, 2
_POINTS_WITH_NO_VALUE = 4  # such a function only changes coordinates
_NOISE = {"float64": 2.0**-42, "float32": 2.0**-20}  # well above the error of any compiled function
_HUGE, _TINY, _FAR_FROM_ANY_MASS = 1e150, 1e-300, 1e6
_NO_DENSITY = -1e30  # where single precision is about to overflow
_OVERFLOWING = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Pow": np.power}
_POSITIVE = "Exp", "Exp2", "Sigmoid", "Softplus", "Erfc"  # zero only by underflow


def _flat(values: Sequence[Any]) -> Floats:
    return np.concatenate([np.ravel(value) for value in values], dtype=float)


class Original:
    """A graph whose first output is a value, and whose others make up a vector."""

    def __init__(self, outputs: Sequence[Any], varying: Sequence[Any]) -> None:
        self._outputs, self._varying, self._lock = list(outputs), list(varying), Lock()
        self._has_value = not set(varying).isdisjoint(ancestors(self._outputs[:1]))
        self._nodes = {True: list(toposort(self._outputs))}
        self._nodes[False] = list(toposort(self._outputs[:1])) if self._has_value else self._nodes[True]
        self._scanned: dict[Any, float] = {}
        single = any(getattr(v, "dtype", "") == "float32" for node in self._nodes[True] for v in node.outputs)
        self._atol, self._rtol = thresholds.SINGLE_TOLERANCE if single else thresholds.DOUBLE_TOLERANCE

    def __reduce__(self) -> tuple[Any, ...]:
        return Original, (self._outputs, self._varying)

    @cached_property
    def _performers(self) -> dict[Any, Callable[[list[Any]], list[Any]]]:
        return {node: performer(node) for node in self._nodes[True]}

    @cached_property
    def _exact(self) -> set[Any]:
        return exact_nodes(self._outputs, self._varying)

    def _work(self, whole: bool) -> float:
        """In nodes, with the steps of the scans that have been run."""
        return sum(self._scanned.get(node, 1) for node in self._nodes[whole])

    def affordable_points(self, operations: float) -> int:
        each = self._work(False) + self._work(True) / 8 + operations / _OPERATIONS_IN_A_NODE + 1
        fewest = np.clip(_NODES_IN_A_COSTLY_CHECK / each, _FEWEST_COSTLY_POINTS, _FEWEST_POINTS)
        points = int(np.clip(_NODES_IN_A_CHECK / each, fewest, _MOST_POINTS))
        return points if self._has_value else min(points, _POINTS_WITH_NO_VALUE)

    def require_agreement(self, given: Mapping[Any, Any], compiled: Sequence[Any]) -> None:
        """An error that PyTensor raises at this point is the caller's to see."""
        if self._compared(given, _flat(compiled), True):
            raise UnsupportedError("arithmetic that lanes of doubles do not reproduce")

    def difference(self, given: Mapping[Any, Any], compiled: Sequence[Any], whole: bool) -> str | None:
        """How the ``compiled`` outputs differ, if they do. Unless ``whole``, the vector may be left out."""
        actual = _flat(compiled)
        whole &= self._work(True) < _NODES_IN_A_COSTLY_CHECK  # or the first check must do for the vector
        try:
            return self._compared(given, actual, whole or not self._has_value)
        except (IndexError, AssertionError) as error:
            # Compiled code gives NaN there, unless a comparison or a switch has swallowed it.
            if self._has_value and np.isfinite(actual[0]):
                return f"it gives {actual[0]:.6g} where PyTensor raises {error!r}"
        except (ArithmeticError, RuntimeError, ValueError):
            pass  # as from a matrix that is all but singular, or an Op with no Python code
        return None

    @np.errstate(all="ignore")
    def _compared(self, given: Mapping[Any, Any], actual: Floats, whole: bool) -> str | None:
        expected, values = self._evaluated(given, whole)
        actual = actual[: expected.size]
        gaps = np.abs(actual - expected)
        # NaN and both infinities all count as no density, and there the vector means nothing.
        differs = np.isfinite(expected) & ~(gaps <= self._atol + self._rtol * np.abs(expected))
        if not np.isfinite(expected[0]):
            differs[0], differs[1:] = _NO_DENSITY < actual[0] < np.inf, False
        if not differs.any() or self._is_out_of_range(values, actual[0], whole):
            return None
        differs &= ~self._undetermined(given, whole, expected, gaps)
        if not differs.any():
            return None
        k = int(np.argmax(differs))
        what = "a gradient or a derived value" if k else "a value"
        return f"it gives {what} of {actual[k]:.9g} where PyTensor gives {expected[k]:.9g}"

    def _evaluated(
        self, given: Mapping[Any, Any], whole: bool, noise: Callable[[Any], Any] | None = None
    ) -> tuple[Floats, dict[Any, Any]]:
        """The outputs, flat, and all the values on the way. ``noise`` gives relative errors of a shape."""
        values = dict(given)
        with self._lock, quiet():
            for node in self._nodes[whole]:
                results = self._performers[node](inputs := [value_of(v, values) for v in node.inputs])
                if isinstance(node.op, Scan):
                    self._scanned[node] = (
                        int(inputs[0]) * len(node.op.fgraph.apply_nodes) / _STEP_NODES_IN_A_NODE
                    )
                for variable, result in zip(node.outputs, results, strict=True):
                    if noise and is_real(variable) and node not in self._exact:
                        factor = 1 + _NOISE.get(variable.dtype, 0.0) * noise(np.shape(result))
                        least = np.finfo(variable.dtype).tiny if scalar_name(node) in _POSITIVE else -np.inf
                        result = np.asarray(np.maximum(result * factor, least), variable.dtype)
                    values[variable] = result
        return _flat([value_of(output, values) for output in self._outputs[: None if whole else 1]]), values

    def _undetermined(self, given: Mapping[Any, Any], whole: bool, expected: Floats, gaps: Floats) -> Flags:
        """Where rounding errors could explain the gap, by Monte Carlo arithmetic on PyTensor's own result."""
        rng, found = np.random.default_rng(0), np.zeros(expected.size, bool)
        for noise in (lambda shape: -1.0), (lambda shape: 1.0), rng.standard_normal, rng.standard_normal:
            try:
                noisy = self._evaluated(given, whole, noise)[0]
            except np.linalg.LinAlgError:
                return ~np.zeros_like(found)
            found |= np.isfinite(noisy) != np.isfinite(expected)
            found |= np.abs(noisy - expected) > np.fmin(gaps, thresholds.UNDETERMINED)
        return found

    def _is_out_of_range(self, values: dict[Any, Any], compiled: float, whole: bool) -> bool:
        """A search goes where floats are about to overflow, and where integers have."""
        for node in self._nodes[whole]:
            output = node.outputs[0]
            if is_real(output) and isinstance(values[output], np.ndarray):
                sizes = np.abs(values[output].astype(float))
                if np.any(((sizes > _HUGE) & (sizes < np.inf)) | ((sizes > 0) & (sizes < _TINY))):
                    return True
            elif getattr(output, "dtype", "") == "int64" and abs(compiled) > _FAR_FROM_ANY_MASS:
                operands = [np.asarray(value_of(v, values)) for v in node.inputs]
                if _overflows(scalar_name(node), operands, values[output]):
                    return True
        return False


def _overflows(name: str, operands: list[Any], result: Any) -> bool:
    """Doubles carry on where PyTensor's integers wrap around, as in (n - 5) ** 4 at a million."""
    if name == "Sqr":
        name, operands = "Mul", operands * 2
    if name not in _OVERFLOWING or np.broadcast_shapes(*map(np.shape, operands)) != np.shape(result):
        return False
    in_doubles = _OVERFLOWING[name].reduce(np.broadcast_arrays(*operands), dtype=float)
    return bool(np.any(np.abs(in_doubles) >= 2.0**63))
