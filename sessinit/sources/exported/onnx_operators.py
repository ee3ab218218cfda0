"""What the operators of an ONNX graph say about the tensors that they take."""

import math
from collections.abc import Iterator, Mapping, Sequence

from sessinit.core import dtypes
from sessinit.core.entries import Operand, Shape
from sessinit.sources.combined import Dequantised
from sessinit.sources.exported.onnx_messages import OnnxNode
from sessinit.sources.tensors import Tensor

Takers = Mapping[str, Sequence[OnnxNode]]  # for each value, the nodes that take it

# Their outputs have the axes of their first input.
_KEEP_AXES = ("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Slice", "Split")
_READ_NO_VALUES = ("Shape", "Size")
# They hold their scales and zero points in ways of their own.
ON_CODES = {
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "QGemm", "QAttention"),
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"),
}


def uses(takers: Takers, key: str, rank: int) -> Iterator[tuple[OnnxNode, str, Shape]]:
    """Each node that computes with a tensor, the value as which it arrives there, and the order of its axes then."""
    queue, seen = [(key, tuple(range(rank)))], {key}
    for value, axes in queue:
        for node in takers.get(value, ()):
            if node.operator == "Transpose":
                order = node.attributes.get("perm") or range(rank)[::-1]
                onward = tuple(axes[axis] for axis in order) if len(order) == rank else ()
            else:
                onward = axes if node.operator in _KEEP_AXES and node.inputs[0] == value else ()
            if onward:
                queue += [(output, onward) for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            elif node.operator not in _READ_NO_VALUES:
                yield node, value, axes


def operand_of(takers: Takers, key: str, rank: int) -> Operand:
    found = [Operand(node.operator, _as_in_torch(node, value, axes)) for node, value, axes in uses(takers, key, rank)]
    known = [operand for operand in found if operand.axes]
    if len({operand.axes for operand in known}) == 1:
        return known[0]
    return Operand(" and ".join(sorted({operand.operator for operand in found})), None)


def _as_in_torch(node: OnnxNode, value: str, axes: Shape) -> Shape | None:
    """PyTorch has a matrix as (out, in), a table as (rows, size), and convolution kernels as ONNX has them."""
    position, given = node.inputs.index(value), node.attributes
    if node.operator in ("Conv", "ConvTranspose", "FusedConv") and position == 1:
        return axes
    if len(axes) != 2:
        return None
    if node.operator == "Gather" and position == 0:
        is_turned = given.get("axis", 0) in (1, -1)
    elif node.operator == "MatMul":
        is_turned = position == 1
    elif node.operator == "Gemm" and position < 2:
        is_turned = not given.get("transB") if position else bool(given.get("transA"))
    else:
        return None
    return axes[::-1] if is_turned else axes


def dequantised(codes: Tensor, node: OnnxNode, tensors: Mapping[str, Tensor]) -> Tensor:
    """The output of a DequantizeLinear. Raises ValueError if its other inputs are not stored, or do not fit."""
    given = [name for name in node.inputs[1:] if name]
    if not given or not all(name in tensors for name in given):
        raise ValueError("its scale or zero point is not stored")
    scale, *zero = (tensors[name] for name in given)
    count = math.prod(scale.shape)
    shape, blocks = ((1,) * len(codes.shape), None) if count == 1 else _grid(codes.shape, scale.shape, node)
    if any(math.prod(tensor.shape) != count for tensor in zero) or dtypes.kind(scale.dtype) != "float":
        raise ValueError("its zero points do not fit its scales, or those are no floats")
    if any(dtypes.kind(tensor.dtype) not in ("int", "float") for tensor in (codes, *zero)):
        raise ValueError("its codes are no numbers")
    dtype = scale.dtype if scale.dtype in ("float16", "bfloat16") else "float32"
    return Dequantised([codes, scale, *zero], shape, dtype, blocks)


def _grid(codes: Shape, scales: Shape, node: OnnxNode) -> tuple[Shape, tuple[int, int] | None]:
    """The shape in which several scales lie over the codes. For blocks, also their axis and their size."""
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    if not -len(codes) <= axis < len(codes) or block < 0:
        raise ValueError(f"{codes} has no axis {axis}, or no blocks of {block}")
    axis %= len(codes)
    shape = list(codes) if block else [1] * len(codes)
    shape[axis] = -(-codes[axis] // (block or 1))
    if scales != (tuple(shape) if block else (shape[axis],)):
        raise ValueError(f"its scales {scales} do not fit the axis {axis} of {codes}")
    return tuple(shape), (axis, block) if block else None
