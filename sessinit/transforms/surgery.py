"""The conversions behind the surgery steps. None of them can be undone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.core import dtypes
from sessinit.core.conversions import Conversion, Current, computable, with_axis
from sessinit.core.entries import Shape
from sessinit.core.errors import require


def _holding_both(current: Current | None, value: np.ndarray) -> np.ndarray:
    """The variable's value in a dtype that also holds `value`, so that the usual range check sees the true numbers."""
    assert current
    present = current()
    stored, own = str(dtypes.from_numpy(value.dtype)), str(dtypes.from_numpy(present.dtype))
    if dtypes.widens(stored, own):
        return present
    return present.astype(value.dtype if dtypes.widens(own, stored) else f"{dtypes.kind(own)}64")


@dataclass(frozen=True)
class Overlap(Conversion):
    tag = "copy the overlap"
    label = "copy the overlap"
    keeps_values = True
    shape: Shape

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(len(shape) == len(self.shape), f"{shape} and {self.shape} differ in rank")
        return self.shape

    def apply_beside(self, arrays: Sequence[np.ndarray], current: Current | None) -> np.ndarray:
        (value,) = arrays
        common = tuple(slice(min(a, b)) for a, b in zip(value.shape, self.shape, strict=True))
        out = _holding_both(current, value)
        out[common] = value[common]
        return out


@dataclass(frozen=True)
class RemapRows(Conversion):
    tag = "remap rows"
    label = "remap rows"
    keeps_values = True
    axis: int
    rows: Shape  # for each new row, the old one, or -1 to keep the variable's own

    def describe(self) -> str:
        return f"remap by vocabulary ({sum(row >= 0 for row in self.rows):,} of {len(self.rows):,} tokens kept)"

    def only_moves(self) -> bool:
        return min(self.rows, default=0) >= 0

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, self.axis, len(self.rows))
        require(max(self.rows, default=0) < shape[self.axis], f"{shape} has too few rows")
        return result

    def apply_beside(self, arrays: Sequence[np.ndarray], current: Current | None) -> np.ndarray:
        (value,) = arrays
        out, rows = _holding_both(current, value), np.array(self.rows)
        kept = np.flatnonzero(rows >= 0)
        for start in range(0, len(kept), 1024):
            block = kept[start : start + 1024]
            np.moveaxis(out, self.axis, 0)[block] = np.moveaxis(value, self.axis, 0)[rows[block]]
        return out


@dataclass(frozen=True)
class MergeLora(Conversion):
    """Takes a weight and its two factors, in Keras's layout."""

    tag = "merge LoRA"
    label = "merge the LoRA factors"
    scale: float

    def output_shape(self, *shapes: Shape) -> Shape:
        base, a, b = shapes
        require(len(b) == 2 and a[-1:] == b[:1] and (*a[:-1], b[1]) == base, f"{a} by {b} is no update of {base}")
        return base

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        base, a, b = arrays
        merged = np.matmul(computable(a), computable(b))
        merged *= self.scale
        return (merged + computable(base)).astype(base.dtype, copy=False)


@dataclass(frozen=True)
class AdaptChannels(Conversion):
    tag = "adapt input channels"
    label = "adapt input channels"
    axis: int
    channels: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, self.axis, self.channels)
        require(min(shape[self.axis], self.channels) > 0, "there are no channels to adapt")
        return result

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        (value,) = arrays
        old, new = value.shape[self.axis], self.channels
        kernel = np.moveaxis(value.astype(np.float64), self.axis, -1)
        if new < old:
            adapted = kernel[..., :new] + kernel[..., new:].sum(-1, keepdims=True) / new
        else:
            source = np.arange(new) % old
            adapted = kernel[..., source] / np.bincount(source)[source]
        return np.moveaxis(adapted, -1, self.axis).astype(value.dtype)


@dataclass(frozen=True)
class ResizeGrid(Conversion):
    tag = "resize the position grid"
    label = "resize the position grid"
    class_tokens: int
    old: Shape
    new: Shape
    method: str

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, -2, self.class_tokens + math.prod(self.new))
        require(len(self.old) == len(self.new) == 2, "a grid has two axes")
        require(min(*self.old, *self.new) > 0 and self.class_tokens >= 0, "a grid has positive sizes")
        require(self.method in ("bicubic", "bilinear"), f"the method {self.method!r} is unknown")
        require(shape[-2] == self.class_tokens + math.prod(self.old), f"{shape} has no grid of {self.old}")
        return result

    def scratch_size(self) -> int:
        return max(self.old) * max(self.new)

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        (value,) = arrays
        outer, width = value.shape[:-2], value.shape[-1]
        grid = value[..., self.class_tokens :, :].astype(np.float64).reshape(*outer, *self.old, width)
        rows, columns = (_interpolation(a, b, self.method) for a, b in zip(self.old, self.new, strict=True))
        resized = np.einsum("ah,bw,...hwc->...abc", rows, columns, grid, optimize=True)
        resized = resized.reshape(*outer, -1, width).astype(value.dtype)
        return np.concatenate([value[..., : self.class_tokens, :], resized], -2)


def _interpolation(old: int, new: int, method: str) -> np.ndarray:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    matrix = np.zeros((new, old))
    for offset in range(-1, 3):
        taps = np.floor(centres).astype(int) + offset
        x = np.abs(centres - taps)
        cubic = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
        weights = cubic if method == "bicubic" else np.maximum(0, 1 - x)
        np.add.at(matrix, (np.arange(new), np.clip(taps, 0, old - 1)), weights)
    return matrix
