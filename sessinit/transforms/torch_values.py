"""How each kind of PyTorch tensor becomes TensorFlow's. Each function takes the variable's shape, then the values."""

import math
from collections.abc import Callable

from sessinit.conventions.leaf_names import in_torch
from sessinit.core.conversions import Fill, Reorder, Repeat, Stack, Sum, Transpose
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.live import Variable
from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms.regroup import reshaped, split_value, without_ones

Turn = Callable[..., Value]

CELL_LEAVES = {"kernel": ("weight_ih",), "recurrent_kernel": ("weight_hh",), "bias": ("bias_ih", "bias_hh")}


def own_names(variable: Variable) -> list[str]:
    """Its leaf, and the attribute that holds it."""
    return [variable.leaf, *(owner.attribute.rpartition("/")[2] for owner in variable.owners[:1])]


def torch_leaf(variable: Variable) -> str:
    """PyTorch's word for it, where that is another."""
    return next(filter(None, map(in_torch, own_names(variable))), "")


def as_stored(_: Shape, value: Value) -> Value:
    return value


def linear(target: Shape, value: Value) -> Value:
    require(len(known_shape(value)) == 2, f"a Linear weight has two axes, and this is {value.shape}")
    return convert(Transpose((1, 0), "Linear"), value)


def convolution(target: Shape, value: Value) -> Value:
    """(out, in, ...) to (..., in, out). The same move turns a transposed convolution's (in, out, ...)."""
    rank = len(known_shape(value))
    require(rank == len(target) > 2, f"{value.shape} is no convolution weight for {target}")
    return convert(Transpose((*range(2, rank), 1, 0), "convolution"), value)


def depthwise(target: Shape, value: Value) -> Value:
    value = convolution(target, value)
    expected = (*target[:-2], 1, target[-2] * target[-1])
    require(value.shape == expected, f"the weight is not that of a depthwise convolution for {target}")
    return reshaped(value, target)


def per_channel(target: Shape, value: Value) -> Value:
    """A vector for a variable that keeps axes of length 1, or has a copy of it for every position."""
    shape = known_shape(value)
    if shape == target or len(shape) != 1:
        return value
    if without_ones(target) == without_ones(shape):
        return reshaped(value, target)
    require(shape in ((1,), target[-1:]), f"{shape} is neither one value nor one for each channel of {target}")
    return convert(Repeat(target), value)


def einsum_bias(target: Shape, value: Value) -> Value:
    return reshaped(value, target) if value.shape == (math.prod(target),) else value


def summed(_: Shape, first: Value, second: Value) -> Value:
    return convert(Sum(), first, second)


def _gru_gates(value: Value) -> Value:
    return convert(Reorder(0, (1, 0, 2), "gates r,z,n to z,r,n"), value)


def gru_kernel(target: Shape, value: Value) -> Value:
    return linear(target, _gru_gates(value))


def gru_bias(target: Shape, first: Value, second: Value) -> Value:
    require(len(target) == 2, "PyTorch's GRU needs reset_after=True in Keras")
    return convert(Stack(), _gru_gates(first), _gru_gates(second))


def for_cell(leaf: str, is_gru: bool) -> tuple[tuple[str, ...], Turn]:
    """The tensors that fill a variable of a recurrent cell, and how."""
    if leaf == "bias":
        return CELL_LEAVES[leaf], gru_bias if is_gru else summed
    return CELL_LEAVES[leaf], gru_kernel if is_gru else linear


def into_heads(target: Shape, value: Value) -> Value:
    """A query, key or value projection, or its bias."""
    if len(known_shape(value)) == 2:
        value = linear(target, value)
    return _regrouped(value, (*target[:-2], math.prod(target[-2:])), target)


def out_of_heads(target: Shape, value: Value) -> Value:
    return _regrouped(linear(target, value), (math.prod(target[:2]), math.prod(target[2:])), target)


def _regrouped(value: Value, expected: Shape, target: Shape) -> Value:
    require(value.shape == expected, f"converted it is {value.shape}, and the heads {target} need {expected}")
    return reshaped(value, target)


def third_into_heads(which: int) -> Turn:
    return lambda target, value: into_heads(target, split_value(value, 3, 0)[which])


def settled_counter(target: Shape, value: Value) -> Value:
    """Sonnet corrects its averages by their age. A great age makes the correction vanish, as in PyTorch."""
    return convert(Fill(10**9, (), "int64", "mark the average as settled"), value)


AS_STORED = "tensorflow"
BY_LAYER = "torch"
KINDS: dict[str, Turn] = {
    AS_STORED: as_stored,
    "embedding": as_stored,
    "linear": linear,
    "conv": convolution,
    "conv_transpose": convolution,
    "depthwise": depthwise,
}
