"""The codes of PyTorch's libraries, which multiply by one scale, one for each row, or one for each block."""

import math

from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import require
from sessinit.core.value import Value, convert
from sessinit.decoding.quantisation.codes import Codes
from sessinit.transforms.encodings import Dequantise, Exponent
from sessinit.transforms.regroup import reshaped


def by_float_scales(codes: Codes) -> Value | None:
    scale = codes.beside.get("weight_scale") or codes.beside["weight_scale_inv"]
    if scale.dtype not in ("float16", "bfloat16", "float32", "float64"):
        return None
    zero = [codes.beside["weight_zero_point"]] if "weight_zero_point" in codes.beside else []
    require(all(point.shape == scale.shape for point in zero), "its zero points are not those of its scales")
    return _scaled(codes.entry, scale.shape, [scale, *zero])


def by_exponents(codes: Codes) -> Value | None:
    (scale,) = codes.beside.values()
    if scale.dtype not in ("uint8", "float8_e8m0fnu"):
        return None
    powers = convert(Exponent(), scale) if scale.dtype == "uint8" else scale
    return _scaled(codes.entry, scale.shape, [powers])


def by_row_maxima(codes: Codes) -> Value | None:
    maxima = codes.beside["SCB"]
    return _scaled(codes.entry, maxima.shape, [maxima], 1 / 127) if maxima.shape == codes.entry.shape[:1] else None


def _scaled(codes: Entry, grid: Shape, scales: list[Value], factor: float = 1.0) -> Value:
    rank = len(codes.shape)
    if math.prod(grid) == 1:
        grid = (1,) * rank
    elif grid == codes.shape[: len(grid)]:  # one for each row, or for each expert
        grid = (*grid, *[1] * (rank - len(grid)))
    require(len(grid) == rank and 0 not in grid, f"its scales {grid} do not fit {codes.shape}")
    return convert(Dequantise(_block(codes, grid), False, factor), codes, *(reshaped(scale, grid) for scale in scales))


def _block(codes: Entry, grid: Shape) -> Shape:
    """How many codes share a scale, along each axis. With a ragged last block, only a config shows it."""
    sizes = list(zip(codes.shape, grid, strict=True))
    even = tuple(-(-size // count) for size, count in sizes)
    if all(count in (1, size) for size, count in sizes):
        return even
    blocks = (codes.settings or {}).get("blocks", ())
    padded = [(1,) * (len(grid) - len(block)) + block for block in blocks if len(block) <= len(grid)]
    declared = [block for block in padded if tuple(-(-n // b) for n, b in zip(codes.shape, block, strict=True)) == grid]
    if len(declared) == 1:
        return declared[0]
    # Blocks are nearly always a power of two long, so an even split counts only if no such one fits too.
    is_clear = all(
        size % count == 0 and all(-(-size // 2**power) != count or 2**power == size // count for power in range(1, 16))
        for size, count in sizes
        if 1 < count < size
    )
    require(
        is_clear and not declared,
        f"the size of its blocks does not follow from {codes.shape} and the scales' {grid}, and no config.json "
        "beside the file states it",
    )
    return even
