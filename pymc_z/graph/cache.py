"""What has been built for each model, kept for as long as the model lives and stays the same."""

import hashlib
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pymc as pm
from pytensor.tensor.random.type import RandomType

from pymc_z.graph.compiling import shared_inputs

_Value = TypeVar("_Value")


@dataclass
class Shelf:
    """Nothing kept here may refer to the model itself, or the model would never be freed."""

    parts: list[Any]
    data: list[Any]
    digest: bytes = b""
    by_structure: dict[Hashable, Any] = field(default_factory=dict)
    by_data: dict[Hashable, Any] = field(default_factory=dict)

    def for_structure(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Built once, and kept through `pm.set_data`."""
        if key not in self.by_structure:
            self.by_structure[key] = build()
        return self.by_structure[key]

    def for_data(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Built again whenever the data have changed."""
        if key not in self.by_data:
            self.by_data[key] = build()
        return self.by_data[key]


_shelves: WeakKeyDictionary[pm.Model, Shelf] = WeakKeyDictionary()


def shelf_for(model: pm.Model) -> Shelf:
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics, *model.rvs_to_values.values()]
    parts = [*variables, *model.rvs_to_transforms.values(), *model.rvs_to_initial_values.values()]
    shelf = _shelves.get(model)
    if shelf is None or list(map(id, shelf.parts)) != list(map(id, parts)):
        data = [shared for shared in shared_inputs(variables) if not isinstance(shared.type, RandomType)]
        shelf = _shelves[model] = Shelf(parts, data)
    digest = hashlib.sha1(pickle.dumps([shared.get_value(borrow=True) for shared in shelf.data])).digest()
    if digest != shelf.digest:
        shelf.digest, shelf.by_data = digest, {}
    return shelf
