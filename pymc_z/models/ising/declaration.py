"""`Ising`: two-state units coupled in pairs."""

import math
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.shape_utils import convert_dims
from scipy import sparse

from pymc_z.errors import InputError, one_of
from pymc_z.graph.examples import example_of, shape_of
from pymc_z.models.declaration import add_energy, as_parameter, declared_shape
from pymc_z.models.graphs import Graph, read_edges
from pymc_z.models.ising.family import IsingFamily
from pymc_z.models.labels import in_order, observed_in_order
from pymc_z.models.supports import parse_support
from pymc_z.runtime.arrays import Integers

_MOST_DENSE = 4096


def Ising(
    name: str,
    h: Any,
    J: Any,
    *,
    edges: Any = None,
    support: str = "spin",
    shape: Any = None,
    dims: Any = None,
    observed: Any = None,
    initval: Any = None,
) -> Any:
    """Add units with probability proportional to exp(Σᵢ hᵢ sᵢ + Σ_edges Jᵢⱼ sᵢ sⱼ), each edge counted once.

    Parameters
    ----------
    name
        The variable's name.
    h
        The field: one number, or one for each unit. With ``observed``, one more axis lets it vary by row.
    J
        The couplings: one number, one for each edge, or a symmetric matrix, whose diagonal is not used. A
        SciPy sparse matrix gives the edges too.
    edges
        Pairs of indices into the flattened units, or a NetworkX graph, in the order of its ``edges``. Its
        nodes are indices if they are 0 to n - 1, and otherwise labels, in the order of its ``nodes``. By
        default all pairs, in the order of ``np.triu_indices(n, 1)``.
    support
        ``"spin"`` for -1 and +1, or ``"binary"`` for 0 and 1.
    shape, dims, observed, initval
        As in `Energy`. Without them, the number of units comes from ``h``, ``J`` or ``edges``.

    Examples
    --------
    >>> with pm.Model() as lattice:
    ...     pz.Ising("s", 0, 0.44, edges=networkx.grid_2d_graph(32, 32, periodic=True))
    >>> pz.ais(lattice)
    >>> with pm.Model():
    ...     pz.Ising("vote", pm.Flat("h", shape=9), pm.Flat("J", shape=36), support="binary", observed=votes)
    ...     fit = pz.fit("pseudolikelihood")
    """
    domain = parse_support(one_of("support", support, ("spin", "binary")))
    pairs, labels, least = (None, None, None) if edges is None else read_edges(edges)
    nodes = labels or (least and list(range(least)))
    observed = _as_pandas(observed_in_order(observed, dims, nodes))
    order = nodes or (dims and pm.modelcontext(None).coords.get(convert_dims(dims)[-1]))
    h, J = (_aligned(_as_pandas(value), order or getattr(observed, "columns", None)) for value in (h, J))
    if sparse.issparse(J):
        least, (pairs, J) = J.shape[0], _from_sparse(J, pairs)
    h, J = as_parameter(name, "h", h), as_parameter(name, "J", J)
    of_h, of_J = shape_of(h), shape_of(J)
    units = declared_shape(name, shape, dims, observed) or _implied_shape(name, of_h, of_J, pairs, least)
    size = math.prod(units)
    if pairs is None and size > _MOST_DENSE:
        raise InputError(
            f"{name!r} would couple all pairs of {size:,} units; the most is {_MOST_DENSE:,}. Pass edges=."
        )
    pairs = np.column_stack(np.triu_indices(size, 1)) if pairs is None else pairs
    if pairs.max(initial=-1) >= size or least not in (None, size):
        raise InputError(
            f"The graph of {name!r} has {least or pairs.max() + 1} units, numbered from 0, and the variable "
            f"has {size}. Make them agree."
        )
    by_row = observed is not None and len(of_h) > len(units)
    h = _for_each_unit(name, h, of_h, units, by_row)
    J = _by_edge(name, J, of_J, pairs, size, domain.low == 0)
    first, second = pairs.T.copy()

    def energy(x: Any, h: Any, J: Any) -> Any:
        s = x.astype("float64").ravel()
        return -(h.ravel() * s).sum() - (J * s[first] * s[second]).sum()

    family = IsingFamily(Graph(size, pairs), int(domain.low))
    options = {"shape": units, "dims": dims, "observed": observed, "initval": initval}
    return add_energy(name, [h, J], energy, domain, [by_row, False], family, labels, **options)


def _as_pandas(value: Any) -> Any:
    labelled = isinstance(value, xr.DataArray) and value.ndim in (1, 2) and value.dims[-1] in value.indexes
    return value.to_pandas() if labelled else value


def _aligned(value: Any, labels: Any) -> Any:
    """A pandas object that is labelled by the units, in their order."""
    if isinstance(value, pd.Series):
        by_unit = labels is not None and len(value) == len(labels)
        return in_order(value.to_frame().T, labels).iloc[0] if by_unit else value
    if not isinstance(value, pd.DataFrame):
        return value
    square = set(value.index) == set(value.columns)
    value = in_order(value, labels)
    return value.loc[value.columns] if square else value


def _from_sparse(J: Any, pairs: Integers | None) -> tuple[Integers, Any]:
    J = sparse.csr_array(J).astype(float)
    if J.shape[0] != J.shape[1] or abs(J - J.T).max() > 1e-9 * abs(J).max():
        raise InputError("A matrix J must be square and symmetric. If it holds each edge once, pass J + J.T.")
    pairs = np.column_stack(sparse.triu(J, 1).nonzero()).astype(np.int64) if pairs is None else pairs
    return pairs, J[tuple(pairs.T)] if len(pairs) else np.zeros(0)


def _implied_shape(name: str, of_h: tuple[int, ...], of_J: tuple[int, ...], pairs: Any, least: Any) -> Any:
    if of_h:
        return of_h
    if least or len(of_J) == 2:
        return (least or of_J[0],)
    if pairs is not None and len(pairs):
        return (int(pairs.max()) + 1,)
    if of_J and pairs is None:
        return (round(math.sqrt(2 * of_J[0] + 0.25) + 0.5),)
    raise InputError(f"Nothing tells how many units {name!r} has. Pass shape= or dims=.")


def _for_each_unit(name: str, h: Any, shape: tuple[int, ...], units: tuple[int, ...], by_row: bool) -> Any:
    given, rows = shape[by_row:], tuple(h.shape)[:by_row]
    if given == units:
        return h
    if given == (math.prod(units),):
        return h.reshape((*rows, *units))
    broadcasts = all(a in (1, b) for a, b in zip(given[::-1], units[::-1], strict=False))
    if len(given) > len(units) or not broadcasts:
        raise InputError(
            f"h of {name!r} must be one number, or have the units' shape {units}; it has {given}."
        )
    return pt.broadcast_to(pt.specify_shape(h, (*[None] * by_row, *given)), (*rows, *units))


def _by_edge(name: str, J: Any, given: tuple[int, ...], pairs: Integers, size: int, binary: bool) -> Any:
    if given == (len(pairs),):
        return J
    if given in ((), (1,)):
        return pt.broadcast_to(J.sum(), (len(pairs),))
    if given != (size, size):
        raise InputError(
            f"J of {name!r} must be one number, one for each of the {len(pairs)} edges, or a symmetric "
            f"{size} × {size} matrix; it has shape {given}."
        )
    example = example_of(J, pm.modelcontext(None))
    if not np.allclose(example, example.T, rtol=1e-6, atol=1e-12, equal_nan=True):
        raise InputError(
            f"The matrix J of {name!r} is not symmetric. If it holds each edge once, pass J + J.T. For "
            f"couplings to fit, give one for each edge, as in pm.Flat('J', shape={len(pairs)})."
        )
    if binary and J.owner is None and np.diag(example).any():
        raise InputError(
            f"J of {name!r} has a diagonal, which is no edge. For units of 0 and 1, move it into h."
        )
    return (J[pairs[:, 0], pairs[:, 1]] + J[pairs[:, 1], pairs[:, 0]]) / 2
