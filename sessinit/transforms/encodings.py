"""The conversions that turn codes and factors into the weight that they stand for, and a weight into codes.

None that changes a value can be undone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.core import dtypes
from sessinit.core.conversions import Conversion, computable, with_axis
from sessinit.core.entries import Shape
from sessinit.core.errors import require

_EPSILON = 1e-7  # Keras's
_STRIP_VALUES = 1 << 21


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
class UnpackUnsigned(Conversion):
    """Unsigned codes of 2 or 4 bits, the low bits first."""

    tag = "unpack unsigned codes"
    label = "unpack unsigned codes"
    axis: int
    size: int
    bits: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, self.axis, self.size)
        fits = self.bits in (2, 4) and shape[self.axis] == -(-self.size * self.bits // 8)
        require(fits, f"{shape} does not pack {self.size} codes of {self.bits} bits")
        return result

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        packed = np.moveaxis(arrays[0], self.axis, -1)
        # Two codes take one byte at either width, and only 4-bit ones reach its upper half.
        bits = 2 if self.size == 2 and packed.max(initial=0) < 16 else self.bits
        codes = np.stack([(packed >> shift) % (1 << bits) for shift in range(0, 8, bits)], -1)
        return np.moveaxis(codes.reshape(*packed.shape[:-1], -1)[..., : self.size], -1, self.axis)


@dataclass(frozen=True)
class UnpackTernary(Conversion):
    """Five of -1, 0 and 1 in each byte, as the digits of base 3, along the last axis."""

    tag = "unpack ternary codes"
    label = "unpack ternary codes"
    size: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(shape[-1:] == (-(-self.size // 5),), f"{shape} does not pack {self.size} ternary codes")
        return with_axis(shape, -1, self.size)

    def output_dtype(self, *given: str) -> str:
        return "int8"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        digits = np.stack([arrays[0] // 3**place % 3 for place in range(5)], -1).astype(np.int8)
        return digits.reshape(*arrays[0].shape[:-1], -1)[..., : self.size] - 1


@dataclass(frozen=True)
class UnpackSingle(Conversion):
    """One code in each byte, of 8 bits or of 4. Only those of 8 bits reach the upper half, since they go up to 127."""

    tag = "unpack single codes"
    label = "unpack single codes"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        (codes,) = arrays
        return codes if (codes >> 4).any() else (codes << 4) >> 4


@dataclass(frozen=True)
class MatchWidth(Conversion):
    """Takes codes or their scales, and then the codes, which have a byte each. Gives the first as `bits` has it."""

    tag = "match the codes' width"
    label = "match the codes' width"
    part: str  # "codes" or "scale"
    bits: int

    def output_shape(self, *shapes: Shape) -> Shape:
        shape, _ = shapes
        require(self.part in ("codes", "scale") and self.bits in (4, 8), f"int{self.bits} {self.part} are unknown")
        return shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        value, codes = arrays
        if not codes.any() or self.bits == (8 if (codes >> 4).any() else 4):  # as in UnpackSingle
            return value
        ratio = 127 / 7 if self.bits == 8 else 7 / 127
        if self.part == "scale":
            return (computable(value) * ratio).astype(value.dtype)
        result = np.round(UnpackSingle().apply(codes) * ratio).clip(-127, 127).astype(np.int8)
        return result if self.bits == 8 else result & 15


@dataclass(frozen=True)
class CheckWidth(Conversion):
    """Packed int4 codes have the shape of the int8 codes of a layer half as wide. Their largest values tell them apart.

    Along `axis`, which shares a scale, int8 codes reach 127 and int4 codes reach 7.
    """

    tag = "check the codes' width"
    label = "check the codes' width"
    axis: int
    bits: int

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        lines = np.moveaxis(arrays[0], self.axis, -1)[:256]
        lines = lines[lines.any(-1)].astype(np.int16)
        if len(lines) >= 4:
            reaches = (np.abs(lines).max(-1) >= 126).mean() > 0.9
            # So does some pair of int4 codes in a long line, but none of those is -8.
            is_int8 = reaches and ((lines & 15 == 8) | (lines >> 4 == -8)).any()
            may_be_int8 = is_int8 or (reaches and lines.size <= 256)  # a few codes may lack a -8 by chance
            is_int4 = not may_be_int8 and (np.isin(lines & 15, (7, 9)) | np.isin(lines >> 4, (7, -7))).any(-1).all()
            other = "int8" if self.bits == 4 else "int4"
            require(
                not (is_int8 if self.bits == 4 else is_int4), f"it holds the {other} codes of a layer of another size"
            )
        return arrays[0]

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [array]


@dataclass(frozen=True)
class Exponent(_Arithmetic):
    """Scales that are stored as the exponent byte of a float32."""

    tag = "raise two to the exponent"
    label = "raise two to the exponent"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.ldexp(np.float32(1), arrays[0].astype(np.int32) - 127)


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
class SpectralNormOfSquare(SpectralNorm):
    """For a weight with several axes of one size. The vectors show theirs once they have been iterated; else `axis`."""

    tag = "divide by the spectral norm on the vectors' axis"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        weight, left, right = map(computable, arrays)
        axes = [self.axis, *(axis for axis, size in enumerate(weight.shape) if size == len(left))]
        fits = {axis: _alignment(np.moveaxis(weight, axis, 0).reshape(len(left), -1), left, right) for axis in axes}
        best = max(fits, key=fits.__getitem__)
        by_chance = min(0.9, 4 / np.sqrt(len(left)))
        return SpectralNorm(best if fits[best] > by_chance else self.axis).apply(weight, left, right)


def _alignment(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> float:
    """2 for singular vectors, over 1 just after a step of the power iteration, and about 0 for unrelated ones."""
    product = float(left @ matrix @ right)
    cosines = [product / (float(np.linalg.norm(image)) or 1.0) for image in (matrix @ right, left @ matrix)]
    return sum(cosines) if max(cosines) > 0.99999 else min(cosines)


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


@dataclass(frozen=True)
class Quantise(Conversion):
    """One part of what Keras's quantize() makes of a matrix, in which each column has its own scales."""

    tag = "quantise"
    label = "quantise"
    part: str  # "codes", "scale" or "zero"
    bits: int
    block: int  # how many rows share a scale and a zero point; 0: all share a scale, and there is no zero point
    dtype: str  # that of the float layer, in which Keras computes
    spans_zero: bool = True  # whether a block's range is widened to hold zero, as since Keras 3.16

    def describe(self) -> str:
        return f"quantise to int{self.bits}: {self.part}"

    def output_shape(self, *shapes: Shape) -> Shape:
        ((rows, columns),) = shapes
        is_known = self.part in ("codes", "scale", "zero") and self.bits in (4, 8) and self.block >= 0
        require(is_known and dtypes.kind(self.dtype) == "float", f"'{self.describe()}' is unknown")
        return (rows, columns) if self.part == "codes" else (-(-rows // (self.block or rows)), columns)

    def output_dtype(self, *given: str) -> str:
        return self.dtype if self.part == "scale" else "int8"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        matrix = dtypes.castable(arrays[0]).astype(dtypes.to_numpy(self.dtype), copy=False)
        out = np.empty(self.output_shape(matrix.shape), dtypes.to_numpy(self.output_dtype()))
        step = max(1, _STRIP_VALUES // len(matrix))
        for start in range(0, matrix.shape[1], step):
            strip = matrix[:, start : start + step]
            out[:, start : start + step] = self._by_block(strip) if self.block else self._by_column(strip)
        return out

    def _by_column(self, matrix: np.ndarray) -> np.ndarray:
        most = 2 ** (self.bits - 1) - 1
        scale = most / (np.abs(matrix).max(0, keepdims=True) + _EPSILON)
        return scale if self.part == "scale" else np.round(matrix * scale).clip(-most - (self.bits == 4), most)

    def _by_block(self, matrix: np.ndarray) -> np.ndarray:
        most, starts = 2 ** (self.bits - 1) - 1, np.arange(0, len(matrix), self.block)
        low, high = np.minimum.reduceat(matrix, starts), np.maximum.reduceat(matrix, starts)
        widened = np.full((len(starts), 1), self.spans_zero)
        widened[-1] |= len(matrix) % self.block > 0  # Keras pads the last block with zeros
        origin = 0.0 if self.spans_zero else matrix.dtype.type(0)  # NumPy takes bfloat16 to float32 beside a 0.0
        low, high = np.where(widened, np.minimum(low, origin), low), np.where(widened, np.maximum(high, origin), high)
        scale = (high - low + _EPSILON) / (2 * most + 1)
        scale = np.maximum(scale, dtypes.info(scale.dtype.name).tiny)
        zero = (np.round(-low / scale) - most - 1).clip(-most - 1, most)
        if self.part != "codes":
            return scale if self.part == "scale" else zero
        groups = np.arange(len(matrix)) // self.block
        return (np.round(matrix / scale[groups]) + zero[groups]).clip(-most - 1, most)


@dataclass(frozen=True)
class Pack4(Conversion):
    """The reverse of Unpack4."""

    tag = "pack int4"
    label = "pack int4"
    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        with_axis(shape, self.axis, 0)
        return with_axis(shape, self.axis, (shape[self.axis] + 1) // 2)

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        codes = np.moveaxis(arrays[0], self.axis, 0)
        packed = codes[::2] & 15
        packed[: len(codes) // 2] |= codes[1::2] << 4
        return np.moveaxis(packed, 0, self.axis)


@dataclass(frozen=True)
class NumberGroups(Conversion):
    """The group of each row, where each `block` rows in turn make one."""

    tag = "number the groups"
    label = "number the groups"
    rows: int
    block: int

    def output_shape(self, *shapes: Shape) -> Shape:
        require(self.block > 0 and self.rows >= 0, f"{self.rows} rows have no blocks of {self.block}")
        return (self.rows,)

    def output_dtype(self, *given: str) -> str:
        return "float32"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return (np.arange(self.rows) // self.block).astype(np.float32)
