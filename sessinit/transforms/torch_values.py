"""How each kind of PyTorch tensor becomes TensorFlow's. Each function takes the variable's shape, then the values."""

import math
from collections.abc import Callable

import numpy as np

from sessinit.core.stored import Shape
from sessinit.core.value import Value, combine
from sessinit.transforms.regroup import known_shape, split_value
from sessinit.transforms.steps import apply_step, require, reshape

Conversion = Callable[..., Value]


def as_stored(_: Shape, value: Value) -> Value:
    return value


def _permuted(value: Value, order: Shape, kind: str) -> Value:
    shape = tuple(known_shape(value)[axis] for axis in order)
    return value.then(f"{kind}: transpose {order}", lambda array, _: array.transpose(order), shape)


def linear(target: Shape, value: Value) -> Value:
    require(len(known_shape(value)) == 2, f"a Linear weight has two axes, and this is {value.shape}")
    return _permuted(value, (1, 0), "Linear")


def convolution(target: Shape, value: Value) -> Value:
    """(out, in, ...) to (..., in, out). The same move turns a transposed convolution's (in, out, ...)."""
    rank = len(known_shape(value))
    require(rank == len(target) > 2, f"{value.shape} is no convolution weight for {target}")
    return _permuted(value, (*range(2, rank), 1, 0), "convolution")


def depthwise(target: Shape, value: Value) -> Value:
    value = convolution(target, value)
    expected = (*target[:-2], 1, target[-2] * target[-1])
    require(value.shape == expected, f"the weight is not that of a depthwise convolution for {target}")
    return apply_step(reshape(), value, target)


def per_channel(target: Shape, value: Value) -> Value:
    """A vector for a variable that keeps axes of length 1, or has a copy of it for every position."""
    shape = known_shape(value)
    if shape == target or len(shape) != 1:
        return value
    if [size for size in target if size != 1] == [size for size in shape if size != 1]:
        return apply_step(reshape(), value, target)
    require(shape in ((1,), target[-1:]), f"{shape} is neither one value nor one for each channel of {target}")
    return value.then("repeat over positions", lambda array, _: np.broadcast_to(array, target), target)


def summed(_: Shape, first: Value, second: Value) -> Value:
    require(first.shape == second.shape, "the two biases differ in shape")

    def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b if a.itemsize >= 4 else a.astype(np.float32) + b.astype(np.float32)

    return combine([first, second], "sum the two biases", add, known_shape(first))


def _gru_gates(value: Value) -> Value:
    shape = known_shape(value)
    require(bool(shape) and shape[0] % 3 == 0, f"{shape} is not three GRU gates")
    return value.then("gates r,z,n to z,r,n", lambda array, _: array.reshape(3, -1)[[1, 0, 2]].reshape(shape), shape)


def gru_kernel(target: Shape, value: Value) -> Value:
    return linear(target, _gru_gates(value))


def gru_bias(target: Shape, first: Value, second: Value) -> Value:
    require(len(target) == 2, "PyTorch's GRU needs reset_after=True in Keras")
    require(first.shape == second.shape, "the two biases differ in shape")
    gates = [_gru_gates(first), _gru_gates(second)]
    return combine(gates, "stack the two biases", lambda *both: np.stack(both), (2, *known_shape(first)))


def into_heads(target: Shape, value: Value) -> Value:
    """A query, key or value projection, or its bias."""
    if len(known_shape(value)) == 2:
        value = linear(target, value)
    return _regrouped(value, (*target[:-2], math.prod(target[-2:])), target)


def out_of_heads(target: Shape, value: Value) -> Value:
    return _regrouped(linear(target, value), (math.prod(target[:2]), math.prod(target[2:])), target)


def _regrouped(value: Value, expected: Shape, target: Shape) -> Value:
    require(value.shape == expected, f"converted it is {value.shape}, and the heads {target} need {expected}")
    return apply_step(reshape(), value, target)


def third_into_heads(which: int) -> Conversion:
    return lambda target, value: into_heads(target, split_value(value, 3, 0)[which])


def settled_counter(target: Shape, value: Value) -> Value:
    """Sonnet corrects its averages by their age. A great age makes the correction vanish, as in PyTorch."""
    return Value(value.entries, (), "int64", ("mark the average as settled",), lambda _: np.array(10**9, np.int64))


AS_STORED = "tensorflow"
BY_LAYER = "torch"
KINDS: dict[str, Conversion] = {
    AS_STORED: as_stored,
    "embedding": as_stored,
    "linear": linear,
    "conv": convolution,
    "conv_transpose": convolution,
    "depthwise": depthwise,
}
