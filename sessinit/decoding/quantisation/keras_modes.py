"""The variables of Keras's quantisation modes. Each decoder answers None if the shapes are not its mode's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sessinit.core import dtypes
from sessinit.core.conversions import Transpose
from sessinit.core.entries import Entry, Shape
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value, convert
from sessinit.decoding.quantisation.codes import Codes
from sessinit.transforms import einsum
from sessinit.transforms.encodings import (
    ByGroup,
    CheckWidth,
    Dequantise,
    Unpack4,
    UnpackSingle,
    UnpackTernary,
    UnpackUnsigned,
)
from sessinit.transforms.regroup import reshaped

WEIGHTS = ("kernel", "embeddings", "reverse_embeddings")  # those that Keras quantises
# What follows a kernel and its bias in a file, by its count.
_AFTER_A_KERNEL = {
    1: ("kernel_scale",),
    3: ("kernel_scale", "kernel_zero", "g_idx"),
    4: ("kernel_scale", "kernel_zero", "awq_scales", "g_idx"),
}


def float_leaves(layer: Layer) -> list[str]:
    """The variables that the layer would have if it were not quantised, in the order in which Keras saves them."""
    leaves = [variable.leaf for variable in layer.own]
    if layer.quantisation is None:
        return leaves
    return [leaf for leaf in (*WEIGHTS, "bias") if leaf in leaves]


def is_packed(entry: Entry) -> bool:
    return entry.dtype in ("int8", "uint8") and len(entry.shape) > 1


def count_scales(stored: Sequence[Entry]) -> int:
    """How many of a layer's entries in a Keras file go with its codes. Their count is odd, so the rest shows a bias."""
    return len(stored) - 1 - len(stored) % 2 if len(stored) > 1 and any(map(is_packed, stored)) else 0


def by_position(stored: Sequence[Entry], leaves: Sequence[str]) -> dict[str, Codes] | None:
    """A quantised layer's entries in a Keras file, by the leaves of the float layer. None if they are no such thing."""
    if len(stored) <= len(leaves):
        return None
    packed = list(map(is_packed, stored))
    if set(leaves) in ({"kernel"}, {"kernel", "bias"}):
        own, rest = stored[: len(leaves)], stored[len(leaves) :]
        order = ["kernel", "bias"]
        if len(leaves) == 2 and not packed[0] and packed[1]:  # GPTQ and AWQ
            order.reverse()
        found = {leaf: Codes(entry, {}) for leaf, entry in zip(order, own, strict=False)}
        if not any(packed):  # float8 keeps the float kernel, and adds three scales with their histories
            return found if [len(entry.shape) for entry in rest] == [0, 1] * 3 else None
        names = _AFTER_A_KERNEL.get(len(rest)) or [f"variable {index}" for index in range(len(rest))]
        found["kernel"].beside.update(zip(names, rest, strict=True))
        return found
    if set(leaves) in ({"embeddings"}, {"embeddings", "reverse_embeddings"}) and packed[0]:
        count = {1: {2: 2, 4: 4}, 2: {4: 2, 7: 4}}[len(leaves)].get(len(stored))
        if count is None:
            return None
        names = _AFTER_A_KERNEL[count - 1]
        found = {"embeddings": Codes(stored[0], dict(zip(names, stored[1:count], strict=True)))}
        if len(leaves) == 2:  # the two tables share their groups
            found["reverse_embeddings"] = Codes(
                stored[count], dict(zip(names, [*stored[count + 1 :], stored[count - 1]], strict=False))
            )
        return found
    return None


def lacks_zero_points(codes: Codes) -> bool:
    """Whether they are of GPTQ or AWQ, in a Keras file that has only floats beside them."""
    is_by_position = codes.entry.label.rpartition("/")[2].isdigit()
    has_only_floats = all(dtypes.kind(entry.dtype) == "float" for entry in codes.beside.values())
    return is_by_position and codes.entry.dtype == "uint8" and len(codes.beside) in (2, 3) and has_only_floats


class Geometry(NamedTuple):
    """A weight as the matrix that Keras quantises."""

    shape: Shape
    equation: str
    is_table: bool  # a scale serves a row, where otherwise it serves a column
    packed_axis: int

    @classmethod
    def of(cls, variable: Variable | None) -> "Geometry | None":
        if variable is None:
            return None
        equation = str(variable.layer.settings.get("equation", "")) if variable.layer else ""
        leaf = variable.leaf if variable.layer else variable.name.rpartition("/")[2]
        is_table = leaf == "embeddings"
        equation = equation or ("ab,cb->ac" if is_table else "ab,bc->ac")
        found = cls(variable.sizes, equation, is_table, int(leaf != "reverse_embeddings"))
        return found if len(found.axes.inputs + found.axes.outputs) == len(variable.sizes) else None

    @property
    def axes(self) -> einsum.Axes:
        return einsum.by_channel(self.equation)

    @property
    def matrix(self) -> Shape:
        """int4 takes a kernel as it lies, whatever the equation, and a table too."""
        return self.shape if self.is_table else self.axes.matrix(self.shape)

    @property
    def across(self) -> int:
        """The axis of `matrix` along which a scale serves."""
        return int(self.is_table)


def int8(codes: Codes) -> Value | None:
    geometry, scale = Geometry.of(codes.variable), codes.beside["kernel_scale"]
    if geometry is None or codes.entry.shape != geometry.shape:
        return None
    rows, columns = geometry.axes.matrix(geometry.shape)
    if math.prod(scale.shape) != columns:
        return None
    value = einsum.to_matrix(codes.entry, geometry.axes, geometry.shape)
    if 1 in (rows, columns):  # int4 has the same shapes then
        value = convert(UnpackSingle(), value)
    elif geometry.is_table:
        value = convert(CheckWidth(0, 8), value)
    value = convert(Dequantise((rows, 1), divides=True), value, reshaped(scale, (1, columns)))
    return einsum.from_matrix(value, geometry.axes, geometry.shape)


def int4_by_channel(codes: Codes) -> Value | None:
    geometry, scale = Geometry.of(codes.variable), codes.beside["kernel_scale"]
    if geometry is None or scale.shape != (geometry.matrix[1 - geometry.across],):
        return None
    matrix, across = geometry.matrix, geometry.across
    # Keras used to pack a Dense kernel along its inputs.
    for axis in (geometry.packed_axis, 0) if geometry.equation == "ab,bc->ac" else (geometry.packed_axis,):
        if codes.entry.shape == _packed(matrix, axis, 2):
            value = convert(CheckWidth(axis, 4), codes.entry) if axis == across else codes.entry
            block, grid = ((1, matrix[1]), (matrix[0], 1)) if across else ((matrix[0], 1), (1, matrix[1]))
            value = convert(Unpack4(axis, matrix[axis]), value)
            return reshaped(convert(Dequantise(block, divides=True), value, reshaped(scale, grid)), geometry.shape)
    return None


def int4_by_group(codes: Codes) -> Value | None:
    geometry = Geometry.of(codes.variable)
    if geometry is None or codes.entry.shape != _packed(geometry.matrix, geometry.packed_axis, 2):
        return None
    value = convert(Unpack4(geometry.packed_axis, geometry.matrix[geometry.packed_axis]), codes.entry)
    matrix = _by_group(value, codes, geometry.across)
    return matrix and reshaped(matrix, geometry.shape)


def calibrated(codes: Codes) -> Value | None:
    """GPTQ and AWQ. Keras 3.16 stores (inputs, outputs) by the equation; before, it was the transpose of the kernel."""
    geometry, groups = Geometry.of(codes.variable), codes.beside["g_idx"]
    if geometry is None or geometry.is_table or len(groups.shape) != 1 or 0 in groups.shape:
        return None
    axes, found = einsum.stacked(geometry.equation), []
    if (matrix := _unsigned(codes, axes.matrix(geometry.shape), 0)) is not None:
        found.append(einsum.from_matrix(_without_input_scales(matrix, codes), axes, geometry.shape))
    (rows,) = groups.shape
    columns, rest = divmod(math.prod(geometry.shape), rows)
    if not rest and rows * columns > 1 and (matrix := _unsigned(codes, (columns, rows), 1)) is not None:
        found.append(reshaped(_without_input_scales(convert(Transpose((1, 0)), matrix), codes), geometry.shape))
    return found[0] if len(found) == 1 else None


def ternary(codes: Codes) -> Value | None:
    variable, scale = codes.variable, codes.beside["kernel_scale"]
    # A TernaryDense in floats would make its kernel ternary once more, with a smaller scale.
    if variable is None or variable.layer is None or variable.layer.kind != "dense" or scale.shape:
        return None
    if codes.entry.shape != _packed(variable.sizes, 1, 5):
        return None
    value = convert(UnpackTernary(variable.sizes[1]), codes.entry)
    return convert(Dequantise(variable.sizes), value, reshaped(scale, (1, 1)))


def _packed(matrix: Shape, axis: int, per_byte: int) -> Shape:
    return tuple(-(-size // per_byte) if at == axis else size for at, size in enumerate(matrix))


def _unsigned(codes: Codes, matrix: Shape, across: int) -> Value | None:
    """Codes of 3 and 8 bits have a byte each."""
    axis = 1 - across
    if codes.entry.shape == matrix:
        return _by_group(codes.entry, codes, across)
    for bits in (4, 2):
        if codes.entry.shape == _packed(matrix, axis, 8 // bits):
            return _by_group(convert(UnpackUnsigned(axis, matrix[axis], bits), codes.entry), codes, across)
    return None


def _by_group(value: Value, codes: Codes, across: int) -> Value | None:
    scale, zero, groups = (codes.beside[name] for name in ("kernel_scale", "kernel_zero", "g_idx"))
    assert value.shape
    if len(scale.shape) != 2 or scale.shape != zero.shape or scale.shape[1 - across] != value.shape[1 - across]:
        return None
    # Keras 3.15 keeps the zero points of an int4 reverse table in floats.
    is_zero = zero.dtype == codes.entry.dtype or (codes.entry.dtype, zero.dtype) == ("int8", scale.dtype)
    if groups.shape != (value.shape[across],) or not is_zero or dtypes.kind(scale.dtype) != "float":
        return None
    return convert(Dequantise((1, 1)), value, *(convert(ByGroup(across), part, groups) for part in (scale, zero)))


def _without_input_scales(matrix: Value, codes: Codes) -> Value:
    if "awq_scales" not in codes.beside:
        return matrix
    assert matrix.shape
    rows, columns = matrix.shape
    return convert(Dequantise((1, columns), divides=True), matrix, reshaped(codes.beside["awq_scales"], (rows, 1)))
