"""Steps for `transform`: functions of a value that can state their output shape beforehand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError
from sessinit.core.stored import Shape
from sessinit.core.value import Inputs, Value

Current = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Step:
    """One conversion.

    `output_shape(shape, variable_shape)` returns the shape that comes out, or raises ValueError.
    `function(value, output_shape, current)` does the work; `current()` gives the variable's present value.
    """

    name: str
    output_shape: Callable[[Shape, Shape], Shape]
    function: Callable[[np.ndarray, Shape, Current], np.ndarray]


def apply_step(step: Any, value: Value, target: Shape) -> Value:
    """`value` after a Step, a plain function, or a list of these."""
    if isinstance(step, (list, tuple)):
        for item in step:
            value = apply_step(item, value, target)
        return value
    if not isinstance(step, Step):
        name = getattr(step, "__name__", type(step).__name__)
        return value.then(f"transform {name}", lambda array, _: np.asarray(step(array)), None, user_code=True)

    def run(array: np.ndarray, inputs: Inputs) -> np.ndarray:
        return np.asarray(step.function(array, tuple(step.output_shape(array.shape, target)), inputs.current))

    shape = None if value.shape is None else tuple(step.output_shape(value.shape, target))
    ours = step.function.__module__.startswith("sessinit.transforms.")
    return value.then(step.name, run, shape, user_code=not ours)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise SessInitError(message)


def with_axis(shape: Shape, axis: int, size: int) -> Shape:
    require(-len(shape) <= axis < len(shape), f"the shape {shape} has no axis {axis}")
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _numbers(given: tuple) -> Shape:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], (list, tuple)) else given


def transpose(*axes: Any) -> Step:
    """Permute the axes; without arguments, reverse them."""
    order = _numbers(axes)

    def shape_of(shape: Shape, _: Shape) -> Shape:
        require(
            not order or sorted(axis + len(shape) * (axis < 0) for axis in order) == list(range(len(shape))),
            f"{order} is no order of the axes of {shape}",
        )
        return tuple(shape[axis] for axis in order) if order else shape[::-1]

    return Step(f"transpose {order or ''}".strip(), shape_of, lambda value, *_: value.transpose(order or None))


def reshape(*shape: Any) -> Step:
    """Reshape in C order; without arguments, to the variable's shape. One size may be -1."""
    sizes = _numbers(shape)

    def shape_of(old: Shape, target: Shape) -> Shape:
        return np.broadcast_to(0, old).reshape(sizes if shape else target).shape

    return Step("reshape", shape_of, lambda value, new, _: value.reshape(new))


def overlap() -> Step:
    """Copy what the stored value and the variable have in common, and keep the variable's values elsewhere."""

    def shape_of(shape: Shape, target: Shape) -> Shape:
        require(len(shape) == len(target), f"{shape} and {target} differ in rank")
        return target

    def copy(value: np.ndarray, target: Shape, current: Current) -> np.ndarray:
        common = tuple(slice(min(a, b)) for a, b in zip(value.shape, target, strict=True))
        out = holding_both(current(), value)
        out[common] = value[common]
        return out

    return Step("copy the overlap", shape_of, copy)


def holding_both(current: np.ndarray, value: np.ndarray) -> np.ndarray:
    """`current` in a dtype that also holds `value`, so that the usual range check sees the true numbers."""
    stored, own = str(dtypes.from_numpy(value.dtype)), str(dtypes.from_numpy(current.dtype))
    if dtypes.widens(stored, own):
        return current
    return current.astype(value.dtype if dtypes.widens(own, stored) else f"{dtypes.kind(own)}64")


def adapt_input_channels(axis: int = -2) -> Step:
    """Fit a first convolution to another number of input channels, keeping its response to a grey image.

    One channel gets the sum. For more, the stored channels repeat in turn and are scaled.
    """

    def adapt(value: np.ndarray, shape: Shape, _: Current) -> np.ndarray:
        old, new = value.shape[axis], shape[axis]
        kernel = np.moveaxis(value.astype(np.float64), axis, -1)
        if new < old:
            adapted = kernel[..., :new] + kernel[..., new:].sum(-1, keepdims=True) / new
        else:
            source = np.arange(new) % old
            adapted = kernel[..., source] / np.bincount(source)[source]
        return np.moveaxis(adapted, -1, axis).astype(value.dtype)

    return Step("adapt input channels", lambda shape, target: with_axis(shape, axis, target[axis]), adapt)


def flatten_to_channels_last(channels: int, *spatial: int) -> Step:
    """Reorder the rows of a Dense kernel that followed a channels-first Flatten.

    Only the number of channels is needed; the spatial sizes, if given, are checked.
    """

    def shape_of(shape: Shape, _: Shape) -> Shape:
        fits = shape[0] == channels * math.prod(spatial) if spatial else shape[0] % channels == 0
        require(fits, f"{shape[0]} rows are no flattened {(channels, *spatial)}")
        return shape

    def reorder(value: np.ndarray, shape: Shape, _: Current) -> np.ndarray:
        return value.reshape(channels, -1, *shape[1:]).swapaxes(0, 1).reshape(shape)

    return Step("reorder rows from channels-first", shape_of, reorder)


def resize_position_grid(
    class_tokens: int = 1,
    old_grid: tuple[int, int] | None = None,
    new_grid: tuple[int, int] | None = None,
    method: str = "bicubic",
) -> Step:
    """Resize position embeddings of shape (..., tokens, width), leaving the leading class tokens as they are.

    A grid is square unless given. "bicubic" and "bilinear" are PyTorch's, with align_corners=False.
    """
    require(method in ("bicubic", "bilinear"), f'method must be "bicubic" or "bilinear", not {method!r}')

    def grid_of(shape: Shape, given: tuple[int, int] | None) -> tuple[int, int]:
        cells = shape[-2] - class_tokens if len(shape) > 1 else 0
        grid = given or (math.isqrt(max(cells, 0)),) * 2
        require(
            cells > 0 and math.prod(grid) == cells,
            f"{shape} is not {class_tokens} class tokens and a {grid[0]} x {grid[1]} grid; "
            "give class_tokens, old_grid or new_grid",
        )
        return grid

    def shape_of(shape: Shape, target: Shape) -> Shape:
        grid_of(shape, old_grid)
        return with_axis(shape, -2, class_tokens + math.prod(grid_of(target, new_grid)))

    def resize(value: np.ndarray, shape: Shape, _: Current) -> np.ndarray:
        old, new = grid_of(value.shape, old_grid), grid_of(shape, new_grid)
        grid = value[..., class_tokens:, :].astype(np.float64).reshape(*shape[:-2], *old, shape[-1])
        rows, columns = (_interpolation(a, b, method) for a, b in zip(old, new, strict=True))
        resized = np.einsum("ah,bw,...hwc->...abc", rows, columns, grid, optimize=True)
        resized = resized.reshape(*shape[:-2], -1, shape[-1]).astype(value.dtype)
        return np.concatenate([value[..., :class_tokens, :], resized], -2)

    return Step("resize the position grid", shape_of, resize)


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
