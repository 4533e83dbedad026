"""What has been built for each model, kept for as long as the model lives and stays the same."""

import hashlib
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_z.graph.closures import data_of, traced_functions
from pymc_z.graph.digests import digest
from pymc_z.runtime import limits

_Value = TypeVar("_Value")


@dataclass
class ModelCache:
    """Nothing kept here may refer to the model itself, or the model would never be freed."""

    parts: list[Any]
    functions: str
    data: list[Any]
    digest: bytes = b""
    by_structure: dict[Hashable, Any] = field(default_factory=dict)
    by_data: dict[Hashable, Any] = field(default_factory=dict)

    def for_structure(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Built once, and kept through `pm.set_data`."""
        if key not in self.by_structure:
            with limits.compiling():
                self.by_structure[key] = build()
        return self.by_structure[key]

    def for_data(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Built again whenever the data have changed."""
        if key not in self.by_data:
            self.by_data[key] = build()
        return self.by_data[key]


_caches: WeakKeyDictionary[pm.Model, ModelCache] = WeakKeyDictionary()


def cache_for(model: pm.Model) -> ModelCache:
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics, *model.rvs_to_values.values()]
    initvals, traced = list(model.rvs_to_initial_values.values()), traced_functions(model)
    parts = [*variables, *model.rvs_to_transforms.values(), *initvals, *data_of(traced)]
    cache, functions = _caches.get(model), digest(traced, with_data=False)
    if cache is None or list(map(id, cache.parts)) != list(map(id, parts)) or cache.functions != functions:
        graphs = [*variables, *traced, *model.data_vars, *(v for v in initvals if isinstance(v, Variable))]
        cache = _caches[model] = ModelCache(parts, functions, data_of(graphs))
    values = hashlib.sha1(pickle.dumps([shared.get_value(borrow=True) for shared in cache.data])).digest()
    if values != cache.digest:
        cache.digest, cache.by_data = values, {}
    return cache
