"""V2 checkpoints: PREFIX.index and its data shards."""

import functools
import math
import struct
from collections.abc import Iterator

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.entries import Shape
from sessinit.core.errors import damaged, file_error
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span, crc32c
from sessinit.sources.tensorflow import forget_bias, graph_files, messages, protos, table
from sessinit.sources.tensorflow.table import Bytes, varint
from sessinit.sources.tensors import Computed, Raw, Sliced, Tensor


def read(source: Source, prefix: str) -> None:
    index = source.open(prefix + ".index")
    limits.require(index.path, "header size", index.size, limits.HEADER_BYTES)
    index.fetch([(0, index.size)])
    rows = table.rows(index)
    header = _header(rows)
    slices: dict[bytes, Bytes] = {}  # their keys sort before all names
    shards = _open_shards(source, prefix, header.num_shards)
    big_endian = header.endianness == 1

    @functools.cache  # most entries are like an earlier one
    def described(code: int, shape_message: bytes) -> tuple[str, Shape, int]:
        dtype = protos.dtype_of(index.path, "a tensor", code)
        shape = protos.shape_of(index.path, "a tensor", messages.parse("Shape", shape_message))
        return dtype, shape, math.prod(shape) * dtypes.itemsize(dtype)

    def tensor(name: str, row: Bytes, whole: bool) -> Tensor:
        entry = messages.parse("BundleEntry", row)
        dtype, shape, nbytes = described(entry.dtype, entry.shape)
        if whole and entry.slices:
            pieces = []
            for extents in map(protos.extents_of, entry.slices):
                if (key := _slice_key(name, extents)) not in slices:
                    raise damaged(index.path, f"a slice of '{name}' is missing")
                pieces.append((protos.region_of(extents, shape), tensor(name, slices[key], False)))
            return Sliced(index.path, name, shape, dtype, pieces)
        shard, expected = shards[entry.shard_id], table.unmask(entry.crc32c)
        if dtype in (dtypes.STRING, dtypes.VARIANT):
            return _framed(Span(shard, entry.offset, entry.size, name), shape, dtype, expected)
        if entry.size != nbytes:
            raise damaged(index.path, f"'{name}' has {entry.size:,} bytes for {dtype} {shape}")
        return Raw(Span(shard, entry.offset, nbytes, name, crc32c, expected), shape, dtype, swapped=big_endian)

    for key, row in rows:
        if key.startswith(b"\0"):
            slices[key] = row
        else:
            name = messages.text(key)
            source.add(name, tensor(name, row, True))
    source.find_graph = functools.partial(graph_files.find, prefix)
    forget_bias.describe(source)


def _header(rows: Iterator[tuple[bytes, Bytes]]) -> messages.Message:
    key, row = next(rows, (None, b""))
    if key != b"":
        raise ValueError("it has no header")
    return messages.parse("BundleHeader", row)


def shard_paths(prefix: str) -> list[str]:
    with files.File(prefix + ".index") as index, parsing(index.path, "the index"):
        count = _header(table.rows(index)).num_shards
    return [_shard_path(prefix, number, count) for number in range(min(count, 99_999))]


def _shard_path(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05d}-of-{count:05d}"


def _open_shards(source: Source, prefix: str, count: int) -> dict[int, files.File]:
    shards = {}
    for number in range(count):
        path = _shard_path(prefix, number, count)
        if not files.is_file(path):
            raise file_error(
                path, "this shard is missing", "Copy the .index and every .data file together.", is_damage=True
            )
        shards[number] = source.open(path)
    return shards


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    escapes = {0: b"\0\xff", 0xFF: b"\xff\0"}
    escaped = b"".join(escapes.get(byte, bytes([byte])) for byte in name.encode("utf-8", "surrogateescape"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(n) for extent in extents for n in extent)


def _ordered(number: int) -> bytes:
    width = (number if number >= 0 else ~number).bit_length() // 7 + 1
    flipped = (number % (1 << 8 * width)) ^ ((1 << width) - 1 << 7 * width)
    return flipped.to_bytes(width, "big")


def lengths_crc(lengths: list[int]) -> int:
    return crc32c(b"".join(struct.pack("<I" if length < 1 << 32 else "<Q", length) for length in lengths))


def _framed(span: Span, shape: Shape, dtype: str, expected: int) -> Tensor:
    """Strings, or variants as their serialised messages."""
    count = math.prod(shape)
    if count > span.size:
        raise damaged(span.file.path, f"'{span.name}' has too few bytes for {shape}")

    def get() -> np.ndarray:
        with parsing(span.file.path, f"'{span.name}'"):
            items, crc = (_strings if dtype == dtypes.STRING else _variants)(bytes(span.read()), count)
        if crc != expected:
            raise span.file.damaged(f"the checksum of '{span.name}' does not match")
        return np.array(items, object).reshape(shape)

    return Computed(shape, dtype, get, True, [span])


def _strings(data: bytes, count: int) -> tuple[list[bytes], int]:
    lengths, position = [], 0
    for _ in range(count):
        length, position = varint(data, position)
        lengths.append(length)
    crc = crc32c(data[position:], lengths_crc(lengths))
    items = []
    position += 4
    for length in lengths:
        items.append(data[position : position + length])
        position += length
    return items, crc


def _variants(data: bytes, count: int) -> tuple[list[bytes], int]:
    items, position, crc = [], 0, 0
    for _ in range(count):
        length, position = varint(data, position)
        items.append(data[position : position + length])
        crc = crc32c(struct.pack("<Q", length) + data[position : position + length + 4], crc)
        position += length + 4
    return items, crc
