"""The initialisers of an ONNX model.

`onnx.load` would hold them all in memory. So this finds where each lies, and `onnx` parses them one at a time.
"""

import functools
import math
import re
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import damaged, file_error
from sessinit.core.stored import LIKE_TORCH
from sessinit.sources import extras, files
from sessinit.sources.files import File
from sessinit.sources.python.mapping import as_array
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensorflow.varints import varint
from sessinit.sources.tensors import Computed, Raw, Tensor, valid_shape

_PRODUCER, _GRAPH, _INITIALIZER, _RAW_DATA = 2, 7, 5, 9
_TYPED_DATA = (4, 5, 6, 7, 10, 11)


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: int
    stop: int


def looks_like(head: bytes) -> bool:
    return bool(re.match(rb"\x08[\x02-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", head))


def _fields(file: File, position: int, stop: int) -> Iterator[_Field]:
    while position < stop:
        head = file.read(position, min(20, stop - position))
        tag, content = varint(head, 0)
        if tag & 7 == 2:
            size, content = varint(head, content)
        else:
            size = varint(head, content)[1] - content if tag & 7 == 0 else {1: 8, 5: 4}[tag & 7]
        field = _Field(tag >> 3, position, position + content, position + content + size)
        if field.stop > stop:
            raise file.damaged("it is cut short within an ONNX message")
        yield field
        position = field.stop


def _initialisers(source: Source, file: File) -> Iterator[_Field]:
    for field in _fields(file, 0, file.size):
        if field.number == _PRODUCER and file.read(field.content, min(field.stop - field.content, 7)) == b"pytorch":
            source.written_by = LIKE_TORCH
        elif field.number == _GRAPH:
            yield from (inner for inner in _fields(file, field.content, field.stop) if inner.number == _INITIALIZER)


def _described(onnx: ModuleType, file: File, whole: _Field) -> tuple[object, _Field | None]:
    """The tensor's message without its values, and where its raw bytes are."""
    fields = list(_fields(file, whole.content, whole.stop))
    small = (field for field in fields if field.number not in (_RAW_DATA, *_TYPED_DATA))
    raw = next((field for field in fields if field.number == _RAW_DATA), None)
    return _parsed(onnx, b"".join(file.read(field.start, field.stop - field.start) for field in small)), raw


def _parsed(onnx: ModuleType, data: bytes) -> object:
    from google.protobuf.message import DecodeError

    try:
        return onnx.TensorProto.FromString(data)
    except DecodeError as error:
        raise ValueError(str(error)) from error


def external_files(path: str) -> list[str]:
    """The names of the files beside the model that hold its data."""
    onnx = extras.library("onnx", path, "an ONNX model")
    with Source(path, "ONNX") as source, parsing(path, "the ONNX data"):
        file = source.open(path)
        places = (_place(_described(onnx, file, field)[0]) for field in _initialisers(source, file))
        return sorted({files.require_within(path, place["location"]) for place in places if place})


def _place(tensor: object) -> dict[str, str]:
    return {item.key: item.value for item in tensor.external_data} if tensor.data_location else {}  # type: ignore[attr-defined]


def read(source: Source, path: str) -> None:
    onnx = extras.library("onnx", path, "an ONNX model")
    file, opened = source.open(path), functools.cache(source.open)

    def tensor_of(described: "onnx.TensorProto", whole: _Field, raw: _Field | None) -> Tensor | None:  # type: ignore[name-defined]
        name, shape = described.name, valid_shape(path, described.name, list(described.dims))
        dtype = dtypes.from_numpy(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(described.data_type)))
        if dtype is None or re.search(r"(int|float)[246](?!\d)", dtype):
            source.notes.append(f"Passed over {name}, whose numbers are packed into less than a byte.")
            return None
        size = math.prod(shape) * dtypes.itemsize(dtype)
        if place := _place(described):
            holder = opened(files.beside(path, place["location"]))
            span = Span(holder, int(place.get("offset", 0)), int(place.get("length", size)), name)
        elif raw and dtype != dtypes.STRING:
            span = Span(file, raw.content, raw.stop - raw.content, name)
        else:
            span = Span(file, whole.content, whole.stop - whole.content, name)
            if math.prod(shape) > span.size:
                raise damaged(path, f"'{name}' has too few bytes for {shape}")
            return Computed(shape, dtype, functools.partial(_typed_values, onnx, span), spans=[span])
        if span.size != size:
            raise damaged(path, f"'{name}' has {span.size:,} bytes for {dtype} {shape}")
        return Raw(span, shape, dtype)

    for whole in _initialisers(source, file):
        described, raw = _described(onnx, file, whole)
        if tensor := tensor_of(described, whole, raw):
            source.add(described.name, tensor)  # type: ignore[attr-defined]
    if not source.entries:
        raise file_error(path, "is an ONNX model without initialisers", "Export it with its parameters.")


def _typed_values(onnx: ModuleType, span: Span) -> np.ndarray:
    with parsing(span.file.path, f"'{span.name}'"):
        return as_array(onnx.numpy_helper.to_array(_parsed(onnx, bytes(span.read()))))
