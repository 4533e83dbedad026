"""A matrix as the code of a routine sees it: an address and two strides."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from llvmlite import ir
from numba.core.cgutils import for_range

from pymc_z.runtime.simd.lanes import DOUBLE, INDEX, VECTOR, Lanes, element, spread
from pymc_z.runtime.simd.program import Array, strides_of

Index: TypeAlias = ir.Value | int


@dataclass(frozen=True)
class Matrix:
    """Reading and setting an element emit a load and a store. A ``shared`` one is the same in every lane."""

    builder: ir.IRBuilder
    address: ir.Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    shared: bool

    @classmethod
    def of(cls, builder: ir.IRBuilder, base: ir.Value, array: Array) -> Matrix:
        shared, strides = array.buffer.constants is not None, strides_of(array)
        assert strides
        address = element(builder, base, INDEX(int(array.offsets[0, 0])), DOUBLE if shared else VECTOR)
        return cls(builder, address, array.shape, strides, shared)

    @property
    def transposed(self) -> Matrix:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def at(self, row: Index, column: Index) -> Matrix:
        """The part that starts at this element."""
        builder, pairs = self.builder, list(zip((row, column), self.strides, strict=True))
        offset = INDEX(sum(index * stride for index, stride in pairs if isinstance(index, int)))
        for index, stride in pairs:
            if not isinstance(index, int):
                offset = builder.add(offset, builder.mul(index, INDEX(stride)))
        return replace(
            self, address=element(builder, self.address, offset, DOUBLE if self.shared else VECTOR)
        )

    def __getitem__(self, index: tuple[Index, Index]) -> Lanes:
        address = self.at(*index).address
        if self.shared:
            return spread(self.builder, self.builder.load(address, typ=DOUBLE))
        return Lanes(self.builder, self.builder.load(address, align=8, typ=VECTOR))

    def __setitem__(self, index: tuple[Index, Index], value: Lanes | float) -> None:
        self.builder.store(self.number(0.0).lift(value).value, self.at(*index).address, align=8)

    def clear_above_diagonal(self) -> None:
        builder, n = self.builder, INDEX(self.shape[0])
        with for_range(builder, n) as (i, _), for_range(builder, n, builder.add(i, INDEX(1))) as (j, _):
            self[i, j] = 0.0

    def number(self, value: float) -> Lanes:
        return Lanes(self.builder, ir.Constant(VECTOR, [value] * VECTOR.count))
