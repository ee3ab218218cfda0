"""PyTorch's zip and legacy files, read without PyTorch."""

import io
import re
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from sessinit.conventions import state_names
from sessinit.conventions.writers import TORCH
from sessinit.core import dtypes, limits
from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import archive
from sessinit.sources.python import unpickle
from sessinit.sources.python.in_memory import in_memory
from sessinit.sources.python.nested import flatten, visits_for
from sessinit.sources.python.numpy_files import pickled_array
from sessinit.sources.python.torch_tensors import BUILDERS, Storage, View, tensor_of
from sessinit.sources.source import Source
from sessinit.sources.spans import Span

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_SAVE_STATE_DICT = "Where the model's code is at hand, run torch.save(model.state_dict(), path) and load that."
_PACKED = re.compile(r"_packed_params\._packed_params/([01])$")  # a quantised Linear's weight and bias


def is_legacy(head: bytes) -> bool:
    return head[:1] == b"\x80" and _LEGACY_MAGIC in head[:24]


def _unpickle(stream: BinaryIO, storages: dict[str, Storage]) -> Any:
    def storage(described: tuple) -> Any:
        if unpickle.as_text(described[0]) == "module":
            return described[1]
        _, cls, key, _, count, *view = described
        kind = cls.name.rpartition(".")[2].removesuffix("Storage")
        found = Storage(unpickle.as_text(key), kind, int(count), int(view[0][1]) if view and view[0] else 0)
        storages.setdefault(found.key, found)
        return found

    return unpickle.load(stream, BUILDERS, storage)


def read_zip(source: Source, path: str) -> None:
    members = archive.members(source.open(path))
    top = min((name for name in members if name.endswith("data.pkl")), key=len).removesuffix("data.pkl")
    if top + "constants.pkl" in members:
        raise file_error(path, "is a TorchScript archive, which is a program and not data", _SAVE_STATE_DICT)
    pickle = members[top + "data.pkl"]
    if not any(span.expected for span in members.values()):  # torch.serialization.set_crc32_options(False)
        for span in members.values():
            span.crc = None
    limits.require(path, "header size", pickle.size, limits.HEADER_BYTES)
    big_endian = top + "byteorder" in members and members[top + "byteorder"].read() == b"big"

    def span_of(key: str) -> Span:
        if f"{top}data/{key}" not in members:
            raise damaged(path, f"the storage {key} is missing")
        return members[f"{top}data/{key}"]

    _add_tensors(source, _unpickle(io.BytesIO(pickle.read()), {}), pickle.size, span_of, big_endian)


def read_legacy(source: Source, path: str) -> None:
    file = source.open(path)
    storages: dict[str, Storage] = {}
    with unpickle.Stream(file) as stream:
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
        if isinstance(value, View):
            name = _PACKED.sub(lambda match: ("weight", "bias")[int(match[1])], name)
            source.add(name, tensor_of(name, value, span_of, swapped))
        elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
            source.add(name, in_memory(path, name, value))
        elif isinstance(value, np.ndarray) and value.ndim:
            foreign.append(f"{name} (an array of {value.dtype})")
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
    named = [state_names.Named(entry.label, entry.shape, entry.dtype) for entry in source.entries.values()]
    return len(state_names.roles_by_name(named)) < len(named)
