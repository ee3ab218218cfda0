"""Splitting one stored entry into several, and joining several into one, before names are matched."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.core.stored import Shape
from sessinit.core.value import Value, combine
from sessinit.transforms.steps import require, with_axis


@dataclass(frozen=True)
class Regroup:
    names: tuple[str, ...]
    axis: int
    joins: bool
    sizes: tuple[int, ...] | None = None


def split(*names: str, axis: int, sizes: Sequence[int] | None = None) -> Regroup:
    """Cut the stored entry that the pattern names into pieces called `names`, of equal size unless `sizes` says.

    Each * in a name stands for what the same * matched in the pattern. `axis` counts in the stored layout.
    """
    require(
        len(names) > 1 and len(sizes or names) == len(names),
        "split needs two or more names, and a size for each",
    )
    return Regroup(names, axis, False, tuple(sizes) if sizes else None)


def join(*names: str, axis: int) -> Regroup:
    """Concatenate the stored entries called `names` into one, which the pattern names."""
    require(len(names) > 1, "join needs two or more names")
    return Regroup(names, axis, True)


def split_value(value: Value, count: int, axis: int, sizes: Sequence[int] | None = None) -> list[Value]:
    shape = known_shape(value)
    with_axis(shape, axis, 0)
    sizes = sizes or [shape[axis] // count] * count
    require(sum(sizes) == shape[axis], f"axis {axis} of {shape} does not split into {list(sizes)}")

    def piece(number: int, start: int, size: int) -> Value:
        index = (*[slice(None)] * (axis % len(shape)), slice(start, start + size))
        return value.then(f"part {number + 1} of {count}", lambda array, _: array[index], with_axis(shape, axis, size))

    starts = itertools.accumulate(sizes, initial=0)
    return [piece(number, start, size) for number, (start, size) in enumerate(zip(starts, sizes, strict=False))]


def join_values(values: Sequence[Value], axis: int) -> Value:
    shapes = [known_shape(value) for value in values]
    require(len({with_axis(shape, axis, 0) for shape in shapes}) == 1, f"{shapes} cannot be joined on axis {axis}")
    require(len({value.dtype for value in values}) == 1, "the entries to join differ in dtype")
    shape = with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))
    return combine(values, f"join {len(values)} entries", lambda *arrays: np.concatenate(arrays, axis), shape)


def known_shape(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape
