"""PyTorch's zip and legacy files, read without PyTorch."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sessinit.core import dtypes, limits, roles
from sessinit.core.errors import damaged, file_error, some
from sessinit.core.stored import TORCH
from sessinit.sources import archive
from sessinit.sources.files import Window
from sessinit.sources.python import unpickle
from sessinit.sources.python.mapping import in_memory
from sessinit.sources.python.nested import flatten, visits_for
from sessinit.sources.python.numpy_files import pickled_array
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import strided, valid_shape

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_SAVE_STATE_DICT = "Where the model's code is at hand, run torch.save(model.state_dict(), path) and load that."
_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}
_NEWER_DTYPES = {"uint16", "uint32", "uint64", "float8_e8m0fnu"} | {
    f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
}


@dataclass(eq=False)
class _Storage:
    key: str
    dtype: str
    count: int
    first: int  # legacy files can hold views of a storage


@dataclass(eq=False)
class _View:
    storage: _Storage
    offset: int
    shape: Any
    strides: Any
    dtype: str


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _View:
    return _View(storage, storage.first + offset, shape, strides, storage.dtype)


def _typed_view(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = rest[2].name.removeprefix("torch.")
    if dtype not in _NEWER_DTYPES and dtype not in _STORAGES.values():
        return unpickle.Call(f"a tensor of torch.{dtype}", ())
    return _View(storage, offset, shape, strides, dtype)


def _subclassed(function: unpickle.Global, _: Any, args: tuple, *rest: Any) -> Any:
    builder = _PLAIN_BUILDERS.get(function.name)
    return builder(*args) if builder else unpickle.Call(function.name, ())


_PLAIN_BUILDERS: unpickle.Builders = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _typed_view,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
}
_BUILDERS = {**_PLAIN_BUILDERS, "torch._tensor._rebuild_from_type_v2": _subclassed}


def is_legacy(head: bytes) -> bool:
    return head[:1] == b"\x80" and _LEGACY_MAGIC in head[:24]


def _unpickle(stream: Any, storages: dict[str, _Storage]) -> Any:
    def storage(described: tuple) -> Any:
        if unpickle.as_text(described[0]) == "module":
            return described[1]
        _, cls, key, _, count, *view = described
        dtype = _STORAGES[cls.name.rpartition(".")[2].removesuffix("Storage")]
        found = _Storage(unpickle.as_text(key), dtype, int(count), int(view[0][1]) if view and view[0] else 0)
        storages.setdefault(found.key, found)
        return found

    return unpickle.load(stream, _BUILDERS, storage)


def read_zip(source: Source, path: str) -> None:
    members = archive.members(source.open(path))
    top = min((name for name in members if name.endswith("data.pkl")), key=len).removesuffix("data.pkl")
    if top + "constants.pkl" in members:
        raise file_error(path, "is a TorchScript archive, which is a program and not data", _SAVE_STATE_DICT)
    pickle = members[top + "data.pkl"]
    limits.require(path, "header size", pickle.size, limits.HEADER_BYTES)
    big_endian = top + "byteorder" in members and members[top + "byteorder"].read() == b"big"

    def span_of(key: str) -> Span:
        if f"{top}data/{key}" not in members:
            raise damaged(path, f"the storage {key} is missing")
        return members[f"{top}data/{key}"]

    _add_tensors(source, _unpickle(io.BytesIO(pickle.read()), {}), pickle.size, span_of, big_endian)


class _Pickles(io.BufferedReader):
    size = 0

    def read(self, size: int | None = -1) -> bytes:
        if size and size > min(self.size, limits.HEADER_BYTES):
            raise EOFError("a pickled value is longer than the file")
        return super().read(size)


def read_legacy(source: Source, path: str) -> None:
    file = source.open(path)
    storages: dict[str, _Storage] = {}
    with _Pickles(Window(file)) as stream:
        stream.size = file.size
        *_, root, keys = (_unpickle(stream, storages) for _ in range(5))
        position = pickled = stream.tell()
    spans = {}
    for key in map(unpickle.as_text, keys):
        storage = storages[key]
        if int.from_bytes(file.read(position, 8, f"the storage {key}"), "little") != storage.count:
            raise damaged(path, f"the storage {key} does not have the size that is declared")
        spans[key] = Span(file, position + 8, storage.count * dtypes.itemsize(storage.dtype), f"storage {key}")
        position += 8 + spans[key].size
    _add_tensors(source, root, pickled, spans.__getitem__, False)


def _array_or_inert(value: Any) -> Any:
    try:
        return pickled_array(value)
    except ValueError:
        return value


def _add_tensors(source: Source, root: Any, pickled: int, span_of: Callable[[str], Span], swapped: bool) -> None:
    path = source.path
    foreign, modules = [], []
    for name, value in flatten(path, root, _array_or_inert, most=visits_for(pickled)):
        name = name or "tensor"
        if isinstance(value, _View):
            span = span_of(value.storage.key)
            span.name = name
            shape = valid_shape(path, name, value.shape)
            strides = [valid_shape(path, name, [stride])[0] for stride in value.strides]
            if len(strides) != len(shape) or type(value.offset) is not int:
                raise damaged(path, f"'{name}' has impossible strides")
            start = value.offset * dtypes.itemsize(value.dtype)
            source.add(name, strided(span, shape, value.dtype, start, tuple(strides), swapped))
        elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
            source.add(name, in_memory(path, name, value))
        elif isinstance(value, (unpickle.Call, unpickle.Global)):
            foreign.append(f"{name} ({value.name})")
            state = getattr(value, "state", None)
            if isinstance(state, dict) and ("_parameters" in state or b"_parameters" in state):
                modules.append(value.name)
    source.written_by = TORCH
    if (modules or foreign) and not _has_weights(source):
        what = f"a whole pickled module ({modules[0]})" if modules else f"only pickled objects: {some(foreign)}"
        raise file_error(path, f"holds {what}, which cannot be read safely", _SAVE_STATE_DICT)
    if foreign:
        source.notes.append(f"Passed over without running them: {some(foreign, 20)}.")


def _has_weights(source: Source) -> bool:
    named = [roles.Named(entry.label, entry.shape, entry.dtype) for entry in source.entries.values()]
    return len(roles.roles_by_name(named)) < len(named)
