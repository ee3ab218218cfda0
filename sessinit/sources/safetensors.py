"""safetensors files."""

import json
import math
import struct
from collections.abc import Mapping

from sessinit.conventions.writers import FLAX, TORCH
from sessinit.core import dtypes, limits
from sessinit.core.entries import Shape
from sessinit.core.errors import damaged, file_error
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw, valid_shape

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
LIBRARIES = {"pt": TORCH, "flax": FLAX}  # by the `format` in the metadata


def looks_like(head: bytes) -> bool:
    return head[8:].lstrip(b" \n\r\t")[:1] == b"{" and (b"\0" in head[:8] or head[8:10] == b'{"')


def read(source: Source, path: str) -> None:
    file = source.open(path)
    size = int.from_bytes(file.read(0, 8), "little")
    limits.require(path, "header size", size, limits.HEADER_BYTES)
    header = json.loads(file.read(8, size), object_pairs_hook=_without_repeats)
    metadata = header.pop("__metadata__", None) or {}
    extents = []
    for name, described in header.items():
        if described["dtype"] not in DTYPES:
            raise file_error(path, f"'{name}' has the unknown dtype {described['dtype']}", "Save it as a wider type.")
        dtype, shape = DTYPES[described["dtype"]], valid_shape(path, name, described["shape"])
        start, stop = described["data_offsets"]
        if type(start) is not int or start < 0 or stop - start != math.prod(shape) * dtypes.itemsize(dtype):
            raise damaged(path, f"the offsets of '{name}' do not fit {dtype} {shape}")
        source.add(name, Raw(Span(file, 8 + size + start, int(stop) - start, name), shape, dtype))
        extents.append((start, stop, name))
    end = 0
    for start, stop, name in sorted(extents):
        if start != end:
            raise damaged(path, f"'{name}' does not start where the tensor before it ends")
        end = stop
    for name, held in metadata.items():
        if held in header and name not in header and name != "format":
            source.aliases[name] = source.entries[held]
    source.written_by = LIBRARIES.get(metadata.get("format", ""), "")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a name is repeated")
    return mapping


def lay_out(tensors: Mapping[str, tuple[str, Shape]], written_by: str = "") -> tuple[bytes, list[str]]:
    """The header of a file with tensors of these dtypes and shapes, and the order in which they must follow it."""
    codes = {name: code for code, name in DTYPES.items()}
    names = sorted(tensors, key=lambda name: -dtypes.itemsize(tensors[name][0]))  # keeps each aligned
    format = {library: name for name, library in LIBRARIES.items()}.get(written_by)
    header: dict[str, object] = {"__metadata__": {"format": format}} if format else {}
    end = 0
    for name in names:
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * dtypes.itemsize(dtype)
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return struct.pack("<Q", len(encoded)) + encoded, names
