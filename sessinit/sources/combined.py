"""Tensors that are computed from other tensors."""

from collections.abc import Sequence

import numpy as np

from sessinit.core import dtypes
from sessinit.core.entries import Region, Shape
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Tensor


class Combined(Tensor):
    """It has the shape of its first part, and is sound if all its parts are. A subclass adds `read_into`."""

    streams = False

    def __init__(self, parts: Sequence[Tensor], dtype: str) -> None:
        self.parts, self.shape, self.dtype = parts, parts[0].shape, dtype
        self.checksummed = all(part.checksummed for part in parts)

    def spans(self) -> list[Span]:
        return [span for part in self.parts for span in part.spans()]

    def check(self) -> None:
        for part in self.parts:
            part.check()


class Dequantised(Combined):
    """`(codes - zero) * scale`, for formats whose tensors carry their own scales. The zero point may be left out.

    `grid` is the shape in which the scales lie over the codes. If each serves a block, `blocks` has its axis and size.
    """

    def __init__(
        self, parts: Sequence[Tensor], grid: Shape, dtype: str = "float32", blocks: tuple[int, int] | None = None
    ) -> None:
        super().__init__(parts, dtype)
        self._grid, self._blocks = grid, blocks

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        value, scale, *zero = (part.read().astype(np.float32, copy=False) for part in self.parts)
        with np.errstate(all="ignore"):
            if zero:
                self._apply(np.subtract, value, zero[0].reshape(self._grid))
            self._apply(np.multiply, value, scale.reshape(self._grid))
        dtypes.copy_into(out, value[region or ...])

    def _apply(self, operation: np.ufunc, value: np.ndarray, numbers: np.ndarray) -> None:
        if self._blocks is None:
            operation(value, numbers, out=value)
            return
        axis, size = self._blocks
        for index, row in enumerate(np.moveaxis(numbers, axis, 0)):
            block = np.moveaxis(value, axis, 0)[index * size : (index + 1) * size]
            operation(block, row, out=block)
