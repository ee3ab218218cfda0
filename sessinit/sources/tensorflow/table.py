"""The sorted table that holds a V2 index or a whole V1 checkpoint."""

import struct
from collections.abc import Iterable, Iterator

from sessinit.core import limits
from sessinit.core.errors import damaged
from sessinit.sources.files import File
from sessinit.sources.spans import crc32c

Bytes = bytes | bytearray | memoryview

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER = 48
_MASK_DELTA = 0xA282EAD8
_BLOCK_BYTES = 256 << 10
_KEY_BYTES = 1 << 16


def varint(data: Bytes, position: int) -> tuple[int, int]:
    """A variable-length number, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")


def encode_varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def mask(crc: int) -> int:
    """A checksum as TensorFlow stores it."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def is_table(file: File) -> bool:
    return file.size >= _FOOTER and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


def rows(file: File) -> Iterator[tuple[bytes, Bytes]]:
    """Each key with its value, reading one block at a time."""
    if not is_table(file):
        raise damaged(file.path, "it is cut short: its table has no end" if file.size else "it is empty")
    footer = file.read(file.size - _FOOTER, _FOOTER)
    after_metaindex = varint(footer, varint(footer, 0)[1])[1]
    end = 0
    for _, handle in _block_rows(_block(file, footer[after_metaindex:])):
        offset, position = varint(handle, 0)
        if offset < end:
            raise ValueError("blocks overlap")
        end = offset + varint(handle, position)[0] + 5
        yield from _block_rows(_block(file, handle))


def _block(file: File, handle: Bytes) -> Bytes:
    offset, position = varint(handle, 0)
    size = varint(handle, position)[0]
    stored = memoryview(file.read(offset, size + 5, "a table block"))
    if mask(crc32c(stored[:-4])) != int.from_bytes(stored[-4:], "little"):
        raise damaged(file.path, f"the checksum of the block at byte {offset:,} does not match")
    if stored[size] > 1:
        raise ValueError("unknown compression")
    return _unsnappy(file.path, stored[:size]) if stored[size] else stored[:size]


def _block_rows(block: Bytes) -> Iterator[tuple[bytes, Bytes]]:
    end = len(block) - 4 - 4 * struct.unpack("<I", block[-4:])[0]
    position, key = 0, b""
    while position < end:
        shared, unshared, size = block[position : position + 3]
        if shared | unshared | size < 0x80:
            position += 3
        else:
            shared, position = varint(block, position)
            unshared, position = varint(block, position)
            size, position = varint(block, position)
        key = key[:shared] + block[position : position + unshared]
        position += unshared + size
        if position > end or len(key) > _KEY_BYTES:
            raise ValueError("a row runs past its block")
        yield key, block[position - size : position]


def _unsnappy(path: str, data: Bytes) -> bytes:
    import cramjam

    limits.require_plausible_expansion(path, "a table block", len(data), varint(data, 0)[0])
    try:
        return bytes(cramjam.snappy.decompress_raw(bytes(data)))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from error


def encode_table(sorted_rows: Iterable[tuple[bytes, bytes]]) -> bytes:
    out = bytearray()

    def write_block(block_rows: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in block_rows:
            restarts.append(len(block))
            block += b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = encode_varint(len(out)) + encode_varint(len(block))
        block.append(0)
        out.extend(block + struct.pack("<I", mask(crc32c(block))))
        return handle

    index: list[tuple[bytes, bytes]] = []
    waiting: list[tuple[bytes, bytes]] = []
    size = 0
    for key, value in sorted_rows:
        if size >= _BLOCK_BYTES:
            index.append((waiting[-1][0], write_block(waiting)))
            waiting, size = [], 0
        waiting.append((key, value))
        size += len(key) + len(value)
    index.append((waiting[-1][0], write_block(waiting)))
    handles = write_block([]) + write_block(index)
    return bytes(out + handles.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC)
