"""Assignments as work: producing the value of one variable, or of one of its parts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from sessinit.core import dtypes
from sessinit.core.live import Part
from sessinit.core.stored import Shape
from sessinit.core.value import Inputs
from sessinit.matching.plan import Assignment, Plan
from sessinit.sources.source import Source
from sessinit.sources.tensors import Tensor, region_shape
from sessinit.targets.target import Buffer, Writer

_TILE = 128


@dataclass(eq=False, slots=True)
class Feed:
    """An assignment, with the open source that serves it."""

    assignment: Assignment
    plan: Plan
    source: Source
    writer: Writer
    earlier: Feed | None = None  # what an earlier source of the chain has for the same variable
    tensor: Tensor | None = None  # the value, if it needs no computing

    def __post_init__(self) -> None:
        if self.assignment.value.recipe is None:
            self.tensor = self.source.tensors[self.assignment.value.entries[0]]

    @property
    def shape(self) -> Shape:
        """The shape that the variable will have."""
        wanted = self.assignment.variable.shape
        if wanted is None or None in wanted:
            return self.tensor.shape if self.tensor else self.assignment.value.shape or ()
        return wanted  # type: ignore[return-value]

    @property
    def stored_bytes(self) -> int:
        return sum(self.source.entries[entry].nbytes for entry in self.assignment.value.entries)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.source.read, self._current)

    def value(self) -> np.ndarray:
        return self.tensor.read() if self.tensor else self.assignment.value.compute(self.inputs)

    def _current(self) -> np.ndarray:
        if self.earlier is None:
            return self.writer.read(self.assignment.variable)
        out = np.empty(self.earlier.shape, dtypes.to_numpy(self.assignment.variable.dtype))
        dtypes.copy_into(out, self.earlier.value().reshape(out.shape))
        return out

    def jobs(self) -> list[Job]:
        parts = self.assignment.variable.parts
        if len(parts) > 1 and self.tensor and self.tensor.shape == self.shape:
            return [Job(self, [part]) for part in parts]  # each shard reads only its own rows
        return [Job(self, parts)]


@dataclass(slots=True)
class Job:
    feed: Feed
    parts: list[Part]
    shapes: list[Shape] = field(init=False)
    nbytes: int = field(init=False)
    buffers: list[Buffer] = field(default_factory=list)

    def __post_init__(self) -> None:
        assignment = self.feed.assignment
        self.shapes = [region_shape(part.region) if part.region else self.feed.shape for part in self.parts]
        size = dtypes.itemsize(assignment.variable.dtype)
        if self.feed.tensor is None or self.feed.tensor.dtype != assignment.variable.dtype:
            size += dtypes.itemsize(assignment.value.dtype)  # the value as stored exists beside the buffer
        self.nbytes = sum(map(math.prod, self.shapes)) * size

    def allocate(self, in_place: bool = False) -> None:
        dtype = self.feed.assignment.variable.dtype
        self.buffers = [
            self.feed.writer.allocate(p, s, dtype, in_place) for p, s in zip(self.parts, self.shapes, strict=True)
        ]

    def stored_value(self) -> np.ndarray:
        """The value of this job's parts before the cast: of the one part, or of the whole variable."""
        tensor = self.feed.tensor
        if tensor and tensor.shape == self.feed.shape:
            value = np.empty(self.shapes[0], dtypes.to_numpy(tensor.dtype))
            tensor.read_into(value, self.parts[0].region)
            return value
        return self.feed.value().reshape(self.feed.shape)

    def fill(self) -> None:
        tensor = self.feed.tensor
        by_part = tensor is not None and tensor.shape == self.feed.shape
        if tensor and by_part and tensor.dtype == self.feed.assignment.variable.dtype:
            tensor.read_into(self.buffers[0].array, self.parts[0].region)
            return
        value = self.stored_value()
        for part, buffer in zip(self.parts, self.buffers, strict=True):
            _copy(buffer.array, value if by_part else value[part.region or ...])


def _copy(destination: np.ndarray, value: np.ndarray) -> None:
    if value.ndim < 2 or value.size < 1 << 16 or value.strides[-1] <= value.itemsize:
        dtypes.copy_into(destination, value)
        return
    # A transposed copy misses the cache at every element unless it goes in narrow strips.
    for start in range(0, value.shape[-1], _TILE):
        dtypes.copy_into(destination[..., start : start + _TILE], value[..., start : start + _TILE])


def in_groups(jobs: Iterable[Job], most_bytes: int, most_jobs: int) -> Iterator[list[Job]]:
    """Consecutive jobs within the bounds. A larger job is a group of its own."""
    group: list[Job] = []
    size = 0
    for job in jobs:
        if group and (size + job.nbytes > most_bytes or len(group) == most_jobs):
            yield group
            group, size = [], 0
        group.append(job)
        size += job.nbytes
    if group:
        yield group
