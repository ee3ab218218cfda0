"""Steps for `transform`: functions of a value that can state their output shape beforehand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.core.conversions import ChannelsLast, Conversion, Current, Opaque, Reshape, Shift, SkipRows, Transpose
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.value import Value, convert
from sessinit.transforms.surgery import AdaptChannels, Overlap, ResizeGrid


@dataclass(frozen=True)
class Step:
    """A step of your own that states its shape, so that `plan` can check it without running it.

    Args:
        name: What the report calls it.
        output_shape: `output_shape(shape, variable_shape)` returns the shape that comes out, or raises ValueError.
        function: `function(value, output_shape, current)` does the work. `current()` gives the variable's value.

    >>> halve = transforms.Step("halve", lambda shape, _: shape, lambda value, shape, current: value / 2)
    >>> SmartInit({"fc/bias": [2.0, 4.0]}, transform={"*": halve}).init(model).loaded["fc/bias"].steps[0]
    'halve'
    """

    code = ""  # how to write it, for a hint

    name: str
    output_shape: Callable[[Shape, Shape], Shape]
    function: Callable[[np.ndarray, Shape, Current], np.ndarray]


class BuiltIn(Step):
    """A step that becomes a Conversion once the shapes are known, and so can be saved in a mapping."""

    def __init__(self, name: str, make: Callable[..., Conversion], *settings: object) -> None:
        """`make(*settings, shape, variable_shape)` is a module's own function, so that the step can be pickled."""
        super().__init__(name, self._output_shape, self._apply)
        self._make, self._settings = make, settings

    def conversion(self, shape: Shape, target: Shape) -> Conversion:
        return self._make(*self._settings, shape, target)

    def _output_shape(self, shape: Shape, target: Shape) -> Shape:
        return self.conversion(shape, target).output_shape(shape) or ()

    def _apply(self, value: np.ndarray, shape: Shape, current: Current) -> np.ndarray:
        return self.conversion(value.shape, shape).apply_beside([value], current)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return BuiltIn, (self.name, self._make, *self._settings)

    def __repr__(self) -> str:
        return f"<step: {self.name}>"


How = Step | Callable[[np.ndarray], np.ndarray] | Sequence["How"]


def steps_in(how: How) -> list[How]:
    return [step for item in how for step in steps_in(item)] if isinstance(how, Sequence) else [how]


def apply_step(step: How, value: Value, target: Shape) -> Value:
    """`value` after a Step, a plain function, or a list of these."""
    if isinstance(step, Sequence):
        for item in step:
            value = apply_step(item, value, target)
        return value
    if not isinstance(step, Step):
        name = getattr(step, "__name__", type(step).__name__)
        return convert(Opaque(f"transform {name}", lambda array, _: step(array)), value)
    if isinstance(step, BuiltIn) and value.shape is not None:
        return convert(step.conversion(value.shape, target), value)

    def run(array: np.ndarray, current: Current) -> np.ndarray:
        return step.function(array, tuple(step.output_shape(array.shape, target)), current)

    shape = None if value.shape is None else tuple(step.output_shape(value.shape, target))
    return convert(Opaque(step.name, run, shape), value)


def _numbers(given: tuple[int | Sequence[int], ...]) -> Shape:
    return tuple(int(number) for number in np.ravel(np.array(given, int)))


def transpose(*axes: int | Sequence[int]) -> Step:
    """Permute the axes.

    Args:
        axes: The new order. Without any, the axes are reversed.

    >>> stored = {"fc/kernel": np.ones((2, 4), "float32")}
    >>> SmartInit(stored, transform={"*": transforms.transpose()}).init(model).loaded["fc/kernel"].steps
    ('transpose (1, 0)',)
    """
    order = _numbers(axes)
    return BuiltIn(f"transpose {order or ''}".strip(), _transpose, order)


def _transpose(order: Shape, shape: Shape, _: Shape) -> Conversion:
    given = tuple(axis + len(shape) if axis < 0 else axis for axis in order)
    return Transpose(given or tuple(reversed(range(len(shape)))))


def reshape(*shape: int | Sequence[int]) -> Step:
    """Reshape in C order.

    Args:
        shape: The new sizes, of which one may be -1. Without any, the variable's shape.

    >>> SmartInit({"fc/kernel": np.ones((2, 4), "float32")}, transform={"*": transforms.reshape()}).plan(model).ok
    True
    """
    return BuiltIn("reshape", _reshape, _numbers(shape) if shape else None)


def _reshape(sizes: Shape | None, shape: Shape, target: Shape) -> Conversion:
    return Reshape(np.broadcast_to(0, shape).reshape(target if sizes is None else sizes).shape)


def overlap() -> Step:
    """Copy what the stored value and the variable have in common, and keep the variable's values elsewhere.

    >>> _ = SmartInit({"fc/bias": [7.0]}, transform={"*": transforms.overlap()}).init(model)
    >>> model.get_weights()[1].tolist()
    [7.0, 0.0]
    """
    return BuiltIn("copy the overlap", _overlap)


def _overlap(_: Shape, target: Shape) -> Conversion:
    return Overlap(target)


def skip_rows(count: int) -> Step:
    """Leave out the first rows of a table, for an original whose positions start at an offset.

    Args:
        count: The offset. The remaining rows must fill the variable exactly.

    >>> _ = SmartInit({"fc/bias": [0.0, 0.0, 1.0, 2.0]}, transform={"*": transforms.skip_rows(2)}).init(model)
    >>> model.get_weights()[1].tolist()
    [1.0, 2.0]
    """
    return BuiltIn(f"skip the first {count} rows", _skip_rows, int(count))


def _skip_rows(count: int, shape: Shape, _: Shape) -> Conversion:
    return SkipRows(0, count, shape[0])


def adapt_input_channels(axis: int = -2) -> Step:
    """Fit a first convolution to another number of input channels, keeping its response to a grey image.

    One channel gets the sum. For more, the stored channels repeat in turn and are scaled.

    Args:
        axis: The kernel's axis of input channels.

    >>> grey = {"kernel": tf.Variable(tf.zeros((3, 3, 1, 8)))}
    >>> colour = {"kernel": np.ones((3, 3, 3, 8), "float32")}
    >>> _ = SmartInit(colour, transform={"kernel": transforms.adapt_input_channels()}).init(grey)
    >>> float(grey["kernel"][0, 0, 0, 0])
    3.0
    """
    return BuiltIn("adapt input channels", _adapt_channels, axis)


def _adapt_channels(axis: int, _: Shape, target: Shape) -> Conversion:
    return AdaptChannels(axis, target[axis])


def flatten_to_channels_last(channels: int, *spatial: int) -> Step:
    """Reorder the rows of a Dense kernel that followed a channels-first Flatten.

    Args:
        channels: The number of channels that were flattened.
        spatial: The other sizes. They are only checked, and can be left out.

    >>> rows = {"fc/kernel": np.arange(8, dtype="float32").reshape(4, 2)}
    >>> _ = SmartInit(rows, transform={"*": transforms.flatten_to_channels_last(2)}).init(model)
    >>> model.get_weights()[0][:, 0].tolist()
    [0.0, 4.0, 2.0, 6.0]
    """
    return BuiltIn("reorder rows from channels-first", _channels_last, int(channels), spatial)


def _channels_last(channels: int, spatial: Shape, shape: Shape, _: Shape) -> Conversion:
    fits = not spatial or shape[0] == channels * math.prod(spatial)
    require(fits, f"{shape[0]} rows are no flattened {(channels, *spatial)}")
    return ChannelsLast(channels)


FORGET_BIAS = "add the forget bias"


def forget_bias(amount: float) -> Step:
    """State the `forget_bias` of a TensorFlow 1 LSTM cell whose graph is not at hand. It is added to the cell's bias.

    Args:
        amount: What the cell was made with. TensorFlow's default was 1.

    >>> cell = {"bias": tf.Variable(tf.zeros(4))}
    >>> _ = SmartInit({"bias": np.zeros(4, "float32")}, transform={"bias": transforms.forget_bias(1)}).init(cell)
    >>> cell["bias"].numpy().tolist()
    [0.0, 1.0, 0.0, 0.0]
    """
    return BuiltIn(FORGET_BIAS, _forget_bias, float(amount))


def _forget_bias(amount: float, shape: Shape, _: Shape) -> Conversion:
    require(len(shape) == 1 and shape[0] % 4 == 0, "that is no LSTM's bias")
    return Shift(amount, shape[0] // 4, shape[0] // 2)


def resize_position_grid(
    class_tokens: int = 1,
    old_grid: tuple[int, int] | None = None,
    new_grid: tuple[int, int] | None = None,
    method: str = "bicubic",
) -> Step:
    """Resize position embeddings of shape (..., tokens, width).

    Args:
        class_tokens: How many leading tokens stay as they are.
        old_grid: The stored grid's rows and columns, if it is not square.
        new_grid: The same for the variable.
        method: "bicubic" or "bilinear", as PyTorch has them with align_corners=False.

    >>> larger = {"positions": tf.Variable(tf.zeros((1, 1 + 9, 8)))}
    >>> stored = {"positions": np.ones((1, 1 + 4, 8), "float32")}
    >>> SmartInit(stored, transform={"*": transforms.resize_position_grid()}).plan(larger).ok
    True
    """
    require(method in ("bicubic", "bilinear"), f'method must be "bicubic" or "bilinear", not {method!r}')
    return BuiltIn("resize the position grid", _resize_grid, class_tokens, old_grid, new_grid, method)


def _resize_grid(
    tokens: int, old: Shape | None, new: Shape | None, method: str, shape: Shape, target: Shape
) -> Conversion:
    return ResizeGrid(tokens, _grid_of(shape, tokens, old), _grid_of(target, tokens, new), method)


def _grid_of(shape: Shape, class_tokens: int, given: Shape | None) -> Shape:
    cells = shape[-2] - class_tokens if len(shape) > 1 else 0
    grid = given or (math.isqrt(max(cells, 0)),) * 2
    require(
        cells > 0 and math.prod(grid) == cells,
        f"{shape} is not {class_tokens} class tokens and a {grid[0]} x {grid[1]} grid; "
        "give class_tokens, old_grid or new_grid",
    )
    return tuple(grid)
