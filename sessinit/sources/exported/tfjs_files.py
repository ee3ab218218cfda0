"""TensorFlow.js models: model.json, and shards that hold each group's tensors end to end."""

import bisect
import functools
import itertools
import json
import math
import posixpath
from typing import Any

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.entries import Shape
from sessinit.core.errors import damaged, file_error
from sessinit.sources import files
from sessinit.sources.files import File
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Computed, Joined, Tensor, valid_shape

MANIFEST = "weightsManifest"
_DTYPES = ("float32", "int32", "bool", "complex64", "float16", "uint8", "uint16")


def _groups(path: str) -> list[dict[str, Any]]:
    with File(path) as file, parsing(path, "the TensorFlow.js manifest"):
        return list(json.loads(file.read_text())[MANIFEST])


def shard_names(path: str) -> list[str]:
    with parsing(path, "the TensorFlow.js manifest"):
        return [name for group in _groups(path) for name in _shards_of(path, group)]


def _shards_of(path: str, group: dict[str, Any]) -> list[str]:
    """A browser writes their names as ./model.weights.bin."""
    return [posixpath.normpath(files.require_within(path, name)) for name in group["paths"]]


def read(source: Source, path: str) -> None:
    for group in _groups(path):
        shards = [source.open(files.beside(path, name)) for name in _shards_of(path, group)]
        starts, position = [0, *itertools.accumulate(shard.size for shard in shards)], 0
        for described in group["weights"]:
            name, coding = described["name"], described.get("quantization", {})
            shape, dtype = valid_shape(path, name, described["shape"]), coding.get("dtype", described["dtype"])
            if dtype == dtypes.STRING:
                strings, position = _strings(path, shards, starts, position, name, shape)
                source.add(name, strings)
                continue
            if dtype not in _DTYPES:
                raise file_error(path, f"'{name}' is a TensorFlow.js tensor of {dtype}", "Export the weights alone.")
            size = math.prod(shape) * dtypes.itemsize(dtype)
            stored = Joined(path, _spans(shards, starts, position, position + size, name), shape, dtype)
            source.add(name, _decoded(stored, coding, described["dtype"]) if coding else stored)
            position += size
        if position != starts[-1]:
            raise damaged(path, f"its shards have {starts[-1]:,} bytes, and its tensors {position:,}")


def _spans(shards: list[File], starts: list[int], start: int, stop: int, name: str) -> list[Span]:
    spans = []
    for index in range(bisect.bisect_right(starts, start) - 1, min(bisect.bisect_left(starts, stop), len(shards))):
        first, last = max(start, starts[index]), min(stop, starts[index + 1])
        spans.append(Span(shards[index], first - starts[index], last - first, name))
    return spans


def _strings(
    path: str, shards: list[File], starts: list[int], position: int, name: str, shape: Shape
) -> tuple[Tensor, int]:
    """The tensor, and where it ends. Each string follows its length in four bytes."""

    def stretch(start: int, size: int) -> Tensor:
        return Joined(path, _spans(shards, starts, start, start + size, name), (size,), "uint8")

    limits.require(path, "number of entries", math.prod(shape), limits.ENTRIES)
    items = []
    for _ in range(math.prod(shape)):
        size = int.from_bytes(stretch(position, 4).read().tobytes(), "little")
        items.append(stretch(position + 4, size))
        position += 4 + size

    def get() -> np.ndarray:
        return np.array([item.read().tobytes() for item in items], object).reshape(shape)

    return Computed(shape, dtypes.STRING, get, spans=[span for item in items for span in item.spans()]), position


def _decoded(stored: Tensor, coding: dict[str, Any], dtype: str) -> Tensor:
    if dtype not in ("float32", "int32"):
        raise ValueError(f"quantised {dtype}")
    scale, least = (1, 0) if stored.dtype == "float16" else (float(coding["scale"]), float(coding["min"]))
    return Computed(stored.shape, dtype, functools.partial(_scaled, stored, scale, least, dtype), spans=stored.spans())


def _scaled(stored: Tensor, scale: float, least: float, dtype: str) -> np.ndarray:
    value = stored.read().astype(np.float32)
    with np.errstate(all="ignore"):
        value *= scale
        value += least
        return value if dtype == "float32" else np.round(value).astype(dtype)
