"""The datasets and groups of an HDF5 file, kept within that file."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

import numpy as np

from sessinit.core import dtypes, limits, trees
from sessinit.core.errors import damaged, file_error
from sessinit.sources.files import File, Window
from sessinit.sources.python.in_memory import as_array
from sessinit.sources.python.unpickle import as_text
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Computed, Raw, Tensor

if TYPE_CHECKING:
    import h5py

Groups = dict[str, "h5py.Group"]
_Subgroups = list[tuple[str, "h5py.h5g.GroupID"]]
MAGIC = b"\x89HDF\r\n\x1a\n"


class _CheckedHeaps(Window):
    """HDF5 loops forever on a string heap whose entries do not advance, so we look at each heap before it does."""

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start = self._start + self.tell()
        count = super().readinto(buffer)
        if memoryview(buffer)[:5] == b"GCOL\1":
            size = int.from_bytes(self._file.read(start + 8, 8), "little")
            heap, position = self._file.read(start, size, "a heap"), 16
            while position + 16 <= size:
                index, length = struct.unpack_from("<H6xQ", heap, position)
                position += 16 + length + -length % 8 if index else length
                if position > size or not (index or length):
                    raise damaged(self._file.path, "a heap of strings is malformed")
        return count


def add_datasets(source: Source, file: File, within: Span | None = None) -> Groups:
    """Add every dataset to the source, and return the groups by path. The root's is ""."""
    import h5py

    span = within or Span(file, 0, file.size, "the HDF5 data")
    root = source.cleanup.enter_context(h5py.File(_CheckedHeaps(file, span.offset, span.size), "r"))
    groups, inner = {}, dict[h5py.h5g.GroupID, _Subgroups]()
    for path, group in trees.descend(root["/"].id, inner.pop):  # it asks for a group's edges after it has yielded it
        limits.require(source.path, "nesting depth", path.count("/") + 1, limits.DEPTH)
        groups[path], inner[group] = h5py.Group(group), _add_members(source, path, group, span)
    return groups


def _add_members(source: Source, path: str, group: h5py.h5g.GroupID, span: Span) -> _Subgroups:
    """Add the group's own datasets, and return the groups in it."""
    import h5py

    subgroups = []
    for key in list(group):
        name = f"{path}/{as_text(key)}" if path else as_text(key)
        link = group.links.get_info(key).type
        if link == h5py.h5l.TYPE_SOFT:
            continue  # another name for something listed anyway, or a way round the next check
        if link != h5py.h5l.TYPE_HARD:
            raise _outside(source, name, "an external link")
        item = h5py.h5o.open(group, key)
        if isinstance(item, h5py.h5g.GroupID):
            subgroups.append((as_text(key), item))
        elif isinstance(item, h5py.h5d.DatasetID) and (tensor := _tensor(source, name, item, span)):
            source.add(name, tensor)
    return subgroups


def _outside(source: Source, name: str, what: str) -> Exception:
    return file_error(source.path, f"'{name}' is {what}, which points outside the file", "Save a self-contained copy.")


def _tensor(source: Source, name: str, dataset: h5py.h5d.DatasetID, span: Span) -> Tensor | None:
    import h5py

    properties = dataset.get_create_plist()
    if properties.get_layout() == h5py.h5d.VIRTUAL:
        raise _outside(source, name, "a virtual dataset")
    if properties.get_external_count():
        raise _outside(source, name, "an external dataset")
    shape, stored = dataset.shape, dataset.dtype
    dtype = dtypes.from_numpy(stored)
    if stored.kind == "V" and stored.itemsize == 2 and h5py.Dataset(dataset).attrs.get("dtype") == "bfloat16":
        dtype = "bfloat16"
    if shape is None or dtype is None:
        source.notes.append(f"Passed over {name}, which is no array of numbers.")
        return None
    size = math.prod(shape) * stored.itemsize
    offset = dataset.get_offset()
    standard = dtype == "bfloat16" or dataset.get_type() == h5py.h5t.py_create(stored)
    if offset is not None and dtype != dtypes.STRING and standard:
        if not span.crc:
            span, offset = Span(span.file, span.offset + offset, size, name), 0
        return Raw(span, shape, dtype, offset, not stored.isnative)
    limits.require_plausible_expansion(source.path, name, min(dataset.get_storage_size(), span.size), size)

    def get() -> np.ndarray:
        span.verify()
        with parsing(source.path, f"'{name}'"):
            value = np.asarray(h5py.Dataset(dataset)[()])
            return value.view(dtypes.to_numpy("bfloat16")) if dtype == "bfloat16" else as_array(value)

    return Computed(
        shape,
        dtype,
        get,
        checksummed=bool(span.crc) or properties.get_filter_by_id(h5py.h5z.FILTER_FLETCHER32) is not None,
    )
