"""Conversions as data. Each knows its output shape, applies itself, and undoes itself or says why it cannot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError, require

Current = Callable[[], np.ndarray]  # gives what the variable would hold without this value
KINDS: dict[str, type[Conversion]] = {}


@dataclass(frozen=True)
class Conversion:
    """A subclass's `tag` and fields are its form in a mapping file. Fields are numbers, strings, bools or tuples.

    What a tag and its fields compute never changes, defaults included. Other arithmetic needs a new tag, or a new
    field whose default is the old behaviour. Mappings that use either are then written as version 2.
    """

    tag: ClassVar[str] = ""
    label: ClassVar[str] = ""  # shown in reports
    # Set where undoing gives other numbers that compute the same, and says which.
    inexact: ClassVar[str] = ""
    # Whether a part of its result is what the variable held before.
    keeps_values: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if cls.tag:
            KINDS[cls.tag] = cls

    def describe(self) -> str:
        return self.label

    def only_moves(self) -> bool:
        """Whether each number that it gives is one that it took. An optimizer's slots can then move alike."""
        return isinstance(self, (Transpose, Reshape, Slice, Concat, Stack, Reorder, ChannelsLast, Flip))

    def output_shape(self, *shapes: Shape) -> Shape | None:
        (shape,) = shapes
        return shape

    def output_dtype(self, *given: str) -> str:
        return given[0]

    def scratch_size(self) -> int:
        """The size of its largest temporary array, if that can be far above those of its inputs and its result."""
        return 0

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def apply_beside(self, arrays: Sequence[np.ndarray], current: Current | None) -> np.ndarray:
        """For the few conversions that keep a part of what the variable holds."""
        return self.apply(*arrays)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Inputs of these shapes that give `array`, with zeros wherever it says nothing."""
        raise SessInitError(f"'{self.describe()}' cannot be undone")


def with_axis(shape: Shape, axis: int, size: int) -> Shape:
    require(-len(shape) <= axis < len(shape), f"the shape {shape} has no axis {axis}")
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def computable(array: np.ndarray) -> np.ndarray:
    """The array in a dtype that is wide enough for arithmetic."""
    return array if array.itemsize >= 4 and array.dtype.kind in "fc" else array.astype(np.float32)


@dataclass(frozen=True)
class Transpose(Conversion):
    tag = "transpose"
    label = "transpose"
    axes: Shape
    layer: str = ""  # the kind of layer that calls for it

    def describe(self) -> str:
        return f"{self.layer}: transpose {self.axes}" if self.layer else f"transpose {self.axes}"

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(sorted(self.axes) == list(range(len(shape))), f"{self.axes} is no order of the axes of {shape}")
        return tuple(shape[axis] for axis in self.axes)

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].transpose(self.axes)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [array.transpose(np.argsort(self.axes))]


@dataclass(frozen=True)
class Reshape(Conversion):
    tag = "reshape"
    label = "reshape"
    shape: Shape

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        fits = math.prod(shape) == math.prod(self.shape) and min(self.shape, default=0) >= 0
        require(fits, f"{shape} cannot be reshaped to {self.shape}")
        return self.shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].reshape(self.shape)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [array.reshape(shapes[0])]


@dataclass(frozen=True)
class Slice(Conversion):
    tag = "slice"
    label = "slice"
    axis: int
    start: int
    stop: int

    def describe(self) -> str:
        return f"part {self.start}:{self.stop} of axis {self.axis}"

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        result = with_axis(shape, self.axis, self.stop - self.start)
        require(0 <= self.start <= self.stop <= shape[self.axis], f"{shape} has no {self.describe()}")
        return result

    def _index(self, rank: int) -> tuple[slice, ...]:
        return (*[slice(None)] * (self.axis % rank), slice(self.start, self.stop))

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0][self._index(arrays[0].ndim)]

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        whole = np.zeros(shapes[0], array.dtype)
        whole[self._index(whole.ndim)] = array
        return [whole]


@dataclass(frozen=True)
class SkipRows(Slice):
    """A table without the leading rows that its original never looks up."""

    tag = "skip rows"
    label = "skip rows"
    inexact = "has zeros in the leading rows that the model never held and the original never reads"

    def describe(self) -> str:
        return f"skip the first {self.start} rows"


@dataclass(frozen=True)
class Concat(Conversion):
    tag = "join"
    label = "join"
    axis: int

    def describe(self) -> str:
        return f"join on axis {self.axis}"

    def output_shape(self, *shapes: Shape) -> Shape:
        others = {with_axis(shape, self.axis, 0) for shape in shapes}
        require(len(others) == 1, f"{list(shapes)} cannot be joined on axis {self.axis}")
        return with_axis(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))

    def output_dtype(self, *given: str) -> str:
        require(len(set(given)) == 1, "the entries to join differ in dtype")
        return given[0]

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return np.split(array, list(itertools.accumulate(shape[self.axis] for shape in shapes[:-1])), self.axis)


@dataclass(frozen=True)
class Stack(Conversion):
    tag = "stack"
    label = "stack"

    def output_shape(self, *shapes: Shape) -> Shape:
        require(len(set(shapes)) == 1, f"{list(shapes)} differ, so they cannot be stacked")
        return (len(shapes), *shapes[0])

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.stack(arrays)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return list(array)


@dataclass(frozen=True)
class Reorder(Conversion):
    """Equal blocks along an axis in another order, such as the gates of a recurrent layer."""

    tag = "reorder"
    label = "reorder"
    axis: int
    order: Shape
    meaning: str = ""

    def describe(self) -> str:
        return self.meaning or f"reorder the blocks of axis {self.axis} as {self.order}"

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        with_axis(shape, self.axis, 0)
        require(bool(self.order) and sorted(self.order) == list(range(len(self.order))), f"{self.order} is no order")
        require(shape[self.axis] % len(self.order) == 0, f"{shape} is not {len(self.order)} equal gates")
        return shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        blocks = np.split(arrays[0], len(self.order), self.axis)
        return np.concatenate([blocks[index] for index in self.order], self.axis)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [Reorder(self.axis, tuple(np.argsort(self.order))).apply(array)]


@dataclass(frozen=True)
class ChannelsLast(Conversion):
    """The rows of a kernel that followed a channels-first Flatten, in channels-last order."""

    tag = "reorder rows from channels-first"
    label = "reorder rows from channels-first"
    channels: int

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        fits = bool(shape) and self.channels > 0 and shape[0] % self.channels == 0
        require(fits, f"the rows of {shape} are no flattened image of {self.channels} channels")
        return shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        (array,) = arrays
        return array.reshape(self.channels, -1, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [ChannelsLast(len(array) // self.channels).apply(array)]


@dataclass(frozen=True)
class Flip(Conversion):
    tag = "flip"
    label = "flip"
    axes: Shape

    def describe(self) -> str:
        return f"flip axes {self.axes}"

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(set(self.axes) <= set(range(len(shape))), f"{shape} lacks one of the axes {self.axes}")
        require(len(set(self.axes)) == len(self.axes), f"{self.axes} names an axis twice")
        return shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.flip(arrays[0], self.axes)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [self.apply(array)]


@dataclass(frozen=True)
class Repeat(Conversion):
    tag = "repeat over positions"
    label = "repeat over positions"
    shape: Shape

    def output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(np.broadcast_shapes(shape, self.shape) == self.shape, f"{shape} does not repeat to {self.shape}")
        return self.shape

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.broadcast_to(arrays[0], self.shape)

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        padded = (1,) * (array.ndim - len(shapes[0])) + shapes[0]
        one = array[tuple(slice(size) for size in padded)]
        require(bool((array == one).all()), "its copies for each position have come to differ")
        return [one.reshape(shapes[0])]


@dataclass(frozen=True)
class Sum(Conversion):
    tag = "sum"
    label = "sum"
    inexact = "is one of several that were summed: the first now holds the whole sum, and the others are zero"
    what: str = "the two biases"

    def describe(self) -> str:
        return f"sum {self.what}"

    def output_shape(self, *shapes: Shape) -> Shape:
        require(len(set(shapes)) == 1, f"{self.what} differ in shape")
        return shapes[0]

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return sum(map(computable, arrays[1:]), computable(arrays[0]))

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [array, *(np.zeros_like(array) for _ in shapes[1:])]


@dataclass(frozen=True)
class Shift(Conversion):
    """A number added to a stretch of the last axis."""

    tag = "shift"
    label = "shift"
    inexact = "had a number added and taken away again, which can change its last bit"
    amount: float
    start: int
    stop: int

    def describe(self) -> str:
        return f"add {self.amount:g} to {self.start}:{self.stop}"

    def output_shape(self, *shapes: Shape) -> Shape:
        Slice(-1, self.start, self.stop).output_shape(*shapes)
        return shapes[0]

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        result = computable(arrays[0]).copy()
        result[..., self.start : self.stop] += self.amount
        return result

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [Shift(-self.amount, self.start, self.stop).apply(array)]


@dataclass(frozen=True)
class Fill(Conversion):
    """One number throughout, such as the zeros of a bias that the original lacks."""

    tag = "fill"
    label = "fill"
    number: float
    shape: Shape
    dtype: str
    meaning: str = ""

    def describe(self) -> str:
        return self.meaning or f"fill with {self.number:g}"

    def output_shape(self, *shapes: Shape) -> Shape:
        return self.shape

    def output_dtype(self, *given: str) -> str:
        require(dtypes.kind(self.dtype) in ("float", "int"), f"{self.dtype} is no type of number")
        return self.dtype

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return np.full(self.shape, self.number, dtypes.to_numpy(self.dtype))

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        unchanged = bool(shapes) or bool((array == self.number).all())
        require(unchanged, f"the source has no place for it, and it is no longer {self.number:g}")
        return []


@dataclass(frozen=True)
class Average(Conversion):
    """Marks an entry as standing in for the weight that it is the moving average of."""

    tag = "moving average"
    label = "moving average"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def undo(self, array: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [array]


@dataclass(frozen=True)
class Opaque(Conversion):
    """A user's function. It has no serial form and no inverse."""

    name: str
    function: Callable[[np.ndarray, Current], np.ndarray] = field(repr=False)
    shape: Shape | None = None

    def describe(self) -> str:
        return self.name

    def output_shape(self, *shapes: Shape) -> Shape | None:
        return self.shape

    def apply_beside(self, arrays: Sequence[np.ndarray], current: Current | None) -> np.ndarray:
        assert current
        return np.asarray(self.function(arrays[0], current))
