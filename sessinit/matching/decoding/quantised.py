"""Quantised codes, and the scales beside them."""

import math

from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Variable
from sessinit.core.stored import Entry, Shape
from sessinit.core.value import Value, convert, known_shape
from sessinit.matching.decoding.siblings import split
from sessinit.transforms import einsum
from sessinit.transforms.encodings import ByGroup, Dequantise, Unpack4
from sessinit.transforms.torch_values import reshaped

_FP8_BLOCK = 128


def is_code(dtype: str) -> bool:
    return dtype.startswith("float8") or dtype in ("int8", "uint8", "qint8", "quint8", "int4", "uint4")


def dequantised(codes: Entry, siblings: dict[str, Entry], variable: Variable) -> Value | None:
    """None if nothing beside the codes scales them. Raises SessInitError if something does, in an unknown way."""
    leaf = split(codes.label.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))[1].lstrip("_")
    if leaf == "0" and variable.layer:  # a Keras file: the scale follows the layer's usual variables
        extra = [siblings[str(index)] for index in range(len(variable.layer.own), len(siblings))]
        return _keras(codes, extra, variable) if extra else None
    if leaf in ("kernel", "embeddings") and f"{leaf}_scale" in siblings:
        names = (f"{leaf}_scale", f"{leaf}_zero", "zero_point", "g_idx")
        return _keras(codes, [siblings[name] for name in names if name in siblings], variable)
    if scale := siblings.get(f"{leaf}_scale") or siblings.get(f"{leaf}_scale_inv"):
        zero = siblings.get(f"{leaf}_zero_point")
        require(zero is not None or not codes.dtype.startswith("uint"), "it has unsigned codes and no zero point")
        return _scaled(codes, scale, *([zero] if zero else []))
    if "SCB" in siblings:  # bitsandbytes: the largest value of each row
        return _scaled(codes, siblings["SCB"], factor=1 / 127)
    others = [name for name in siblings if any(word in name for word in ("scale", "absmax", "zero", "quant"))]
    require(not others, f"nothing says how {', '.join(others)} apply")
    return None


def _scaled(codes: Entry, *others: Entry, factor: float = 1.0) -> Value:
    """PyTorch's libraries multiply, by one scale, one for each row, or one for each block."""
    shape, rank = others[0].shape, len(codes.shape)
    shape = (1,) * rank if math.prod(shape) == 1 else (*shape, *[1] * (rank - len(shape)))
    require(len(shape) == rank and 0 not in shape, f"its scales {others[0].shape} do not fit {codes.shape}")
    sizes = list(zip(codes.shape, shape, strict=True))
    block = tuple(size // count for size, count in sizes)
    if min(shape) > 1 and all(-(-size // _FP8_BLOCK) == count for size, count in sizes):
        block = (_FP8_BLOCK,) * rank
    return convert(Dequantise(block, False, factor), codes, *(reshaped(other, shape) for other in others))


def _keras(codes: Entry, extra: list[Entry], variable: Variable) -> Value:
    """Keras divides by a scale for each output. With groups, it subtracts a zero point and multiplies."""
    equation = str(variable.layer.settings.get("equation", "")) if variable.layer else ""
    axes = einsum.axes_of(equation) if equation else einsum.Axes((0,), (1,))
    if axes is None or len(axes.inputs + axes.outputs) != len(variable.sizes):
        raise SessInitError("its layer is none whose quantisation sessinit knows")
    across = int(variable.leaf == "embeddings")  # the axis along which one scale serves
    matrix: Shape = axes.matrix(variable.sizes)
    is_int4 = codes.shape != variable.sizes
    if is_int4:
        packed_axis = int(codes.shape[:1] == matrix[:1])
        value: Value = convert(Unpack4(packed_axis, matrix[packed_axis]), codes)
    else:
        value = einsum.to_matrix(codes, axes, variable.sizes)
    require(value.shape == matrix, f"its codes {codes.shape} are not those of {variable.sizes}")
    if len(extra) == 3:
        spread = [convert(ByGroup(across), entry, extra[2]) for entry in extra[:2]]
        value = convert(Dequantise((1, 1)), value, *spread)
    else:
        require(len(extra) == 1, "it is quantised in another mode than int8 or int4")
        block, scales = ((1, matrix[1]), (matrix[0], 1)) if across else ((matrix[0], 1), (1, matrix[1]))
        value = convert(Dequantise(block, divides=True), value, reshaped(extra[0], scales))
    assert known_shape(value) == matrix
    # Keras packs a kernel as it lies, whatever the equation.
    return reshaped(value, variable.sizes) if is_int4 else einsum.from_matrix(value, axes, variable.sizes)
