"""Assignments as work: producing the value of one variable, or of one of its parts."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from sessinit.backends.target import Buffer, Writer
from sessinit.core import dtypes
from sessinit.core.entries import Entry, Region, Shape
from sessinit.core.live import Part, Variable
from sessinit.core.value import Value, compute
from sessinit.planning.plan import Assignment
from sessinit.sources.source import Source
from sessinit.sources.tensors import Tensor, region_shape

_TILE = 128
_SAMPLE = 1 << 14  # elements


class Job:
    """Reads, converts and casts one assignment's value into the buffers that a writer then assigns."""

    __slots__ = (
        "assignment",
        "buffers",
        "earlier",
        "nbytes",
        "shape",
        "shard",
        "source",
        "tensor",
        "variable",
        "writer",
    )

    def __init__(self, assignment: Assignment, source: Source, writer: Writer, earlier: Job | None = None) -> None:
        self.variable: Variable = assignment.variable
        self.source, self.writer = source, writer
        self.earlier = earlier  # what an earlier source of the chain has for the same variable
        self.shard: Part | None = None  # None: the job is for the whole variable
        self.buffers: tuple[Buffer, ...] = ()
        value = assignment.value
        self.serve(assignment, source.tensors[value.name] if isinstance(value, Entry) else None)

    def serve(self, assignment: Assignment, tensor: Tensor | None) -> None:
        """Set what the job produces. `tensor` holds the value, if that needs no computing."""
        self.assignment, self.tensor = assignment, tensor
        variable, shape = self.variable, self.variable.shape
        if shape is None or None in shape:
            shape = tensor.shape if tensor else assignment.value.shape or ()
        self.shape: Shape = shape  # type: ignore[assignment]
        size = dtypes.itemsize(variable.dtype)
        if tensor is None or tensor.dtype != variable.dtype:
            size += dtypes.itemsize(assignment.value.dtype)  # the value as stored exists beside the buffer
        self.nbytes = size * math.prod(self._shape_of(self.shard.region) if self.shard else self.shape)

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.shard,) if self.shard else self.variable.parts

    @property
    def stored_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.assignment.value.entries)

    def _shape_of(self, region: Region | None) -> Shape:
        return region_shape(region) if region else self.shape

    @property
    def _as_stored(self) -> Tensor | None:
        """The tensor, if it has the variable's shape, so that each part can read just its own region."""
        return self.tensor if self.tensor and self.tensor.shape == self.shape else None

    def by_part(self) -> list[Job]:
        """A job for each shard, where each can read only its own rows."""
        if not self._as_stored:
            return [self]
        jobs = [copy.copy(self) for _ in self.parts]
        for job, part in zip(jobs, self.parts, strict=True):
            job.shard = part
            job.serve(self.assignment, self.tensor)
        return jobs

    def is_stored_whole(self) -> bool:
        if tensor := self._as_stored:
            return tensor.holds(None) or all(tensor.holds(part.region) for part in self.parts)
        return all(self.source.tensors[entry.name].holds(None) for entry in self.assignment.value.entries)

    def compute(self, value: Value) -> np.ndarray:
        return compute(value, self.source.value_of, self._current)

    def _whole(self) -> np.ndarray:
        return (self.tensor.read() if self.tensor else self.compute(self.assignment.value)).reshape(self.shape)

    def _current(self) -> np.ndarray:
        if self.earlier is None:
            return self.writer.read(self.variable)
        out = np.empty(self.earlier.shape, dtypes.to_numpy(self.variable.dtype))
        dtypes.copy_into(out, self.earlier._whole())
        return out

    def allocate(self, in_place: bool = False) -> None:
        allocate, dtype = self.writer.allocate, self.variable.dtype
        self.buffers = tuple([allocate(part, self._shape_of(part.region), dtype, in_place) for part in self.parts])

    def _stored(self, region: Region | None) -> np.ndarray:
        """A region of the value before the cast."""
        if not (tensor := self._as_stored):
            return self._whole()[region or ...]
        value = np.empty(self._shape_of(region), dtypes.to_numpy(tensor.dtype))
        tensor.read_into(value, region)
        return value

    def stored_value(self) -> np.ndarray:
        """The value of this job's parts before the cast: of the one part, or of the whole variable."""
        return self._stored(self.parts[0].region if self._as_stored else None)

    def first_rows(self) -> np.ndarray:
        """A small sample of the value before the cast."""
        count, *others = self.shape
        rows = min(count, max(1, _SAMPLE // math.prod(others)))
        return self._stored(tuple(slice(0, size) for size in (rows, *others)))

    def fill(self) -> None:
        tensor = self._as_stored
        if tensor and tensor.dtype == self.variable.dtype:
            tensor.read_into(self.buffers[0].array, self.buffers[0].part.region)
            return
        value = self.stored_value()
        for buffer in self.buffers:
            _copy(buffer.array, value if tensor else value[buffer.part.region or ...])


def _copy(destination: np.ndarray, value: np.ndarray) -> None:
    if value.ndim < 2 or value.size < 1 << 16 or value.strides[-1] <= value.itemsize:
        dtypes.copy_into(destination, value)
        return
    # A transposed copy misses the cache at every element unless it goes in narrow strips.
    for start in range(0, value.shape[-1], _TILE):
        dtypes.copy_into(destination[..., start : start + _TILE], value[..., start : start + _TILE])


def total_bytes(jobs: Iterable[Job]) -> int:
    return sum(map(operator.attrgetter("nbytes"), jobs))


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
