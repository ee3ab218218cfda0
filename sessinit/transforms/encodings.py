"""The conversions that turn codes and factors into the weight that they stand for. None can be undone."""

from dataclasses import dataclass

import numpy as np

from sessinit.core.conversions import Conversion, computable, with_axis
from sessinit.core.errors import require
from sessinit.core.stored import Shape


@dataclass(frozen=True)
class _Arithmetic(Conversion):
    def output_shape(self, *shapes: Shape) -> Shape:
        require(bool(shapes), f"{self.label} needs a value")
        return shapes[0]

    def output_dtype(self, *given: str) -> str:
        return "float64" if given[0] == "float64" else "float32"


@dataclass(frozen=True)
class Dequantise(_Arithmetic):
    """Takes codes, scales and perhaps zero points. Each scale serves a block of the codes."""

    tag = "dequantise"
    label = "dequantise"
    block: Shape
    divides: bool = False
    factor: float = 1.0

    def output_shape(self, *shapes: Shape) -> Shape:
        codes, *others = shapes
        require(len(self.block) == len(codes) and min(self.block, default=1) > 0, f"{codes} has no such blocks")
        blocks = tuple(-(-size // step) for size, step in zip(codes, self.block, strict=True))
        require(len(others) in (1, 2) and all(shape == blocks for shape in others), f"{others} do not scale {codes}")
        return codes

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        codes, scale, *zero = arrays
        result = codes.astype(np.float32)
        if zero:
            result -= self._spread(zero[0], codes.shape)
        scale = self._spread(scale, codes.shape) * np.float32(self.factor)
        return np.divide(result, scale, out=result) if self.divides else np.multiply(result, scale, out=result)

    def _spread(self, array: np.ndarray, shape: Shape) -> np.ndarray:
        array = array.astype(np.float32)
        for axis, (size, step) in enumerate(zip(shape, self.block, strict=True)):
            if 1 < step < size:
                array = array.take(np.arange(size) // step, axis)
        return array


@dataclass(frozen=True)
class Unpack4(Conversion):
    """Two signed 4-bit codes in each byte, the low half first."""

    tag = "unpack int4"
    label = "unpack int4"
    axis: int
    size: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, self.axis, self.size)
        require(shape[self.axis] == (self.size + 1) // 2, f"{shape} does not pack {self.size} codes")
        return result

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        packed = np.moveaxis(arrays[0].astype(np.int8), self.axis, -1)
        codes = np.stack([(packed << 4) >> 4, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
        return np.moveaxis(codes[..., : self.size], -1, self.axis)


@dataclass(frozen=True)
class ByGroup(Conversion):
    """Takes a value for each group, and each position's group."""

    tag = "spread over the groups"
    label = "spread over the groups"
    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        values, groups = shapes
        require(len(groups) == 1, f"{groups} is no list of groups")
        return with_axis(values, self.axis, groups[0])

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].take(arrays[1].astype(np.int64), self.axis, mode="clip")


@dataclass(frozen=True)
class WeightNorm(_Arithmetic):
    """Takes the direction, then the magnitude, whose axes of length 1 are those of the norm."""

    tag = "multiply out the weight norm"
    label = "multiply out the weight norm"

    def output_shape(self, *shapes: Shape) -> Shape:
        direction, magnitude = shapes
        require(np.broadcast_shapes(direction, magnitude) == direction, f"{magnitude} is no norm of {direction}")
        return direction

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        direction, magnitude = map(computable, arrays)
        axes = tuple(axis for axis, size in enumerate(magnitude.shape) if size == 1) if magnitude.ndim else None
        return direction * (magnitude / np.sqrt(np.square(direction).sum(axes, keepdims=True)))


@dataclass(frozen=True)
class SpectralNorm(_Arithmetic):
    """Takes the raw weight and its two singular vectors."""

    tag = "divide by the spectral norm"
    label = "divide by the spectral norm"
    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        weight, left, right = shapes
        rest = int(np.prod(with_axis(weight, self.axis, 1)))
        require((left, right) == ((weight[self.axis],), (rest,)), f"{left} and {right} are not those of {weight}")
        return weight

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        weight, left, right = map(computable, arrays)
        return weight / (left @ np.moveaxis(weight, self.axis, 0).reshape(len(left), -1) @ right)


@dataclass(frozen=True)
class Mask(_Arithmetic):
    tag = "apply the pruning mask"
    label = "apply the pruning mask"

    def output_shape(self, *shapes: Shape) -> Shape:
        weight, mask = shapes
        require(weight == mask, f"{mask} is no mask of {weight}")
        return weight

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return computable(arrays[0]) * computable(arrays[1])
