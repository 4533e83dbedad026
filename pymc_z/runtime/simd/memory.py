"""Give each buffer that outlives a loop a place, reusing the places of buffers no longer needed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pymc_z.runtime.simd.fusion import Loop, Part, Repeat
from pymc_z.runtime.simd.program import Buffer


def _uses(parts: Sequence[Part]) -> Iterator[list[Buffer]]:
    """The buffers in use, moment by moment. One that is listed only once can live in a register."""
    for part in parts:
        if isinstance(part, Loop):
            yield part.buffers
            continue
        held = list(dict.fromkeys(array.buffer for array in (*part.sources, *part.targets)))
        yield held
        yield from _uses(part.parts if isinstance(part, Repeat) else [])
        yield held


class Memory:
    """``start`` is a place in ``data`` for constants, and in ``work`` for the rest."""

    def __init__(self, parts: Sequence[Part], pinned: Sequence[Buffer]) -> None:
        self.start: dict[Buffer, int] = {}
        self.data: list[NDArray[np.float64]] = [np.zeros(0)]
        self.work_size = 0
        self._data_size = 0
        self._tables: dict[bytes, int] = {}
        self._vacant: dict[int, list[int]] = defaultdict(list)
        for buffer in pinned:
            self._place(buffer)
        moments = list(_uses(parts))
        uses = Counter(buffer for buffers in moments for buffer in buffers)
        for buffers in moments:
            for buffer in buffers:
                if buffer not in self.start and (buffer.constants is not None or uses[buffer] > 1):
                    self._place(buffer)
            uses.subtract(buffers)
            for buffer in buffers:
                spent = not uses[buffer] and buffer.constants is None and buffer not in pinned
                if spent and buffer in self.start:
                    self._vacant[buffer.size].append(self.start[buffer])

    def _place(self, buffer: Buffer) -> None:
        if buffer.constants is not None:
            self.start[buffer] = self._append(buffer.constants)
        elif self._vacant[buffer.size]:
            self.start[buffer] = self._vacant[buffer.size].pop()
        else:
            self.start[buffer] = self.work_size
            self.work_size += buffer.size

    def _append(self, values: NDArray[np.float64]) -> int:
        self.data.append(values)
        self._data_size += values.size
        return self._data_size - values.size

    def table(self, entries: bytes) -> int:
        if entries not in self._tables:
            self._tables[entries] = self._append(np.frombuffer(entries, np.float64))
        return self._tables[entries]
