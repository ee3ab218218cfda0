"""Splitting one stored value into several, joining several into one, and reshaping or measuring one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sessinit.core.conversions import Concat, Reshape, Slice, with_axis
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.value import Value, convert, known_shape


@dataclass(frozen=True)
class Regroup:
    names: tuple[str, ...]
    axis: int
    joins: bool
    sizes: tuple[int, ...] | None = None


def split(*names: str, axis: int, sizes: Sequence[int] | None = None) -> Regroup:
    """Cut the stored entry that the pattern names into pieces, before names are matched.

    Args:
        names: What the pieces are called. Each * stands for what the same * matched in the pattern.
        axis: Where to cut, counted in the stored layout.
        sizes: The size of each piece, unless they are equal.

    >>> halves = {"both/bias": transforms.split("fc/bias", "gate/bias", axis=0)}
    >>> _ = SmartInit({"both/bias": [1.0, 2.0, 3.0, 4.0]}, transform=halves).init(model)
    >>> model.get_weights()[1].tolist()
    [1.0, 2.0]
    """
    require(
        len(names) > 1 and len(sizes or names) == len(names),
        "split needs two or more names, and a size for each",
    )
    return Regroup(names, axis, False, tuple(sizes) if sizes else None)


def join(*names: str, axis: int) -> Regroup:
    """Concatenate the stored entries called `names` into one, which the pattern names.

    Args:
        names: The entries, in order. Each * stands for what the same * is in the pattern.
        axis: Where to join, counted in the stored layout.

    >>> whole = {"fc/bias": transforms.join("left", "right", axis=0)}
    >>> _ = SmartInit({"left": [1.0], "right": [2.0]}, transform=whole).init(model)
    >>> model.get_weights()[1].tolist()
    [1.0, 2.0]
    """
    require(len(names) > 1, "join needs two or more names")
    return Regroup(names, axis, True)


def split_value(value: Value, count: int, axis: int, sizes: Sequence[int] | None = None) -> list[Value]:
    shape = known_shape(value)
    with_axis(shape, axis, 0)
    sizes = sizes or [shape[axis] // count] * count
    require(sum(sizes) == shape[axis], f"axis {axis} of {shape} does not split into {list(sizes)}")
    stops = itertools.accumulate(sizes)
    return [convert(Slice(axis, stop - size, stop), value) for stop, size in zip(stops, sizes, strict=True)]


def join_values(values: Sequence[Value], axis: int) -> Value:
    return convert(Concat(axis), *values)


def reshaped(value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else convert(Reshape(shape), value)


def size_of(value: Value) -> int:
    return math.prod(known_shape(value))


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
