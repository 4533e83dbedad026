"""`SeParts`: a standard error, by its sources."""

import math
from collections.abc import Iterator, Mapping

_ALWAYS = "sampling", "tail", "missed_mass", "prior_mass"


class SeParts(Mapping[str, float]):
    """Independent errors by name, which add in quadrature. Only ``sampling`` shrinks when runs are pooled."""

    def __init__(self, **parts: float) -> None:
        self._parts = dict.fromkeys(_ALWAYS, 0.0) | {name: float(se) for name, se in parts.items() if se}

    def __getitem__(self, name: str) -> float:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return repr(self._parts)

    def __add__(self, other: Mapping[str, float]) -> "SeParts":
        return SeParts(**{k: math.hypot(self.get(k, 0.0), other.get(k, 0.0)) for k in (*self, *other)})

    @property
    def total(self) -> float:
        return math.hypot(*self.values())

    @property
    def shared(self) -> float:
        """The error that another run would have too."""
        return math.hypot(*(se for name, se in self.items() if name != "sampling"))
