"""The msgpack files of `flax.serialization`. An array is an extension value that holds its shape, dtype and bytes."""

import math
import re
from types import ModuleType

from sessinit.conventions.writers import FLAX
from sessinit.core import dtypes, limits
from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import extras
from sessinit.sources.files import File, Window
from sessinit.sources.python.nested import flatten
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Joined, Raw, Tensor, valid_shape

_CHUNKED = "__msgpack_chunked_array__"
_ARRAY_CODES = (1, 3)
_VALUE_BYTES = 16 * limits.MIB  # of one key, text or number
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_LENGTHS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}


def looks_like(head: bytes) -> bool:
    """A map whose first key is printable text."""
    match = re.match(rb"(?s)(?:[\x81-\x8f]|\xde..|\xdf\0...)(?:([\xa1-\xbf])|\xd9(.))", head)
    length = match and (match[1][0] - 0xA0 if match[1] else match[2][0])
    return bool(match and length and re.fullmatch(rb"[ -~]+", head[match.end() : match.end() + length]))


class _MsgpackReader:
    """Unpacks all but the arrays, which stay in the file."""

    def __init__(self, msgpack: ModuleType, file: File) -> None:
        self._msgpack, self._file, self._position = msgpack, file, 0
        self._count = 0

    def _items(self, method: str) -> range:
        count = self._next(method)
        assert isinstance(count, int)
        self._count += count
        limits.require(self._file.path, "number of entries", self._count, limits.ENTRIES)
        return range(count)

    def _key(self) -> object:
        key = self._next("unpack")
        if not isinstance(key, (str, bytes)):  # msgpack's own rule, which also catches the zeros of a broken download
            raise self._file.damaged("its msgpack data has a key that is no text")
        return key

    def root(self) -> object:
        root = self.value()
        if self._position != self._file.size:
            raise self._file.damaged(f"its msgpack data ends at byte {self._position:,} of {self._file.size:,}")
        return root

    def _next(self, method: str) -> object:
        limit = min(max(self._file.size, 64), _VALUE_BYTES)
        unpacker = self._msgpack.Unpacker(
            Window(self._file, self._position), read_size=min(512, limit), max_buffer_size=limit
        )
        try:
            value = getattr(unpacker, method)()
        except self._msgpack.UnpackException as error:
            raise self._file.damaged("its msgpack data is cut short or broken") from error
        self._position += unpacker.tell()
        return value

    def value(self, depth: int = 0) -> object:
        limits.require(self._file.path, "nesting depth", depth, limits.DEPTH)
        marker = self._file.read(self._position, 1, "its msgpack data")[0]
        if marker in _MAPS:
            return {self._key(): self.value(depth + 1) for _ in self._items("read_map_header")}
        if marker in _LISTS:
            return [self.value(depth + 1) for _ in self._items("read_array_header")]
        return self._extension(marker) if marker in _LENGTH_BYTES or marker in _FIXED_LENGTHS else self._next("unpack")

    def _extension(self, marker: int) -> Tensor | None:
        file, width = self._file, _LENGTH_BYTES.get(marker, 0)
        head = file.read(self._position + 1, width + 1)
        self._position += width + 2
        stop = self._position + (_FIXED_LENGTHS.get(marker) or int.from_bytes(head[:width], "big"))
        tensor = None
        if head[-1] in _ARRAY_CODES:
            _, sizes, name = self._next("read_array_header"), self._next("unpack"), self._next("unpack")
            shape, dtype = valid_shape(file.path, "an array", list(sizes)), str(name)  # type: ignore[call-overload]
            if not re.fullmatch(r"bool|(u?int|b?float|complex)[0-9]\w*", dtype):
                raise damaged(file.path, f"an array has the dtype {dtype!r:.40}")
            size = math.prod(shape) * dtypes.itemsize(dtype)
            if stop - size - self._position not in (2, 3, 5):  # the header of its bytes
                raise damaged(file.path, f"an array has the wrong number of bytes for {dtype} {shape}")
            tensor = Raw(Span(file, stop - size, size, "an array"), shape, dtype)
        self._position = stop
        return tensor


def read(source: Source, path: str) -> None:
    root = _MsgpackReader(extras.library("msgpack", path, "a Flax msgpack file"), source.open(path)).root()

    def without_chunks(value: object) -> object:
        if not isinstance(value, dict) or _CHUNKED not in value:
            return value
        shape = valid_shape(path, "an array", list(value["shape"].values()))
        chunks = list(value["chunks"].values())
        return Joined(path, [span for chunk in chunks for span in chunk.spans()], shape, chunks[0].dtype)

    others = []
    for name, value in flatten(path, root, without_chunks):
        if isinstance(value, Tensor):
            source.add(name, value)
        else:
            others.append(name)
    if others:
        source.notes.append(f"Passed over what is no array: {some(others)}.")
    source.written_by = FLAX
    if not source.entries:
        raise file_error(path, "is a msgpack file without Flax arrays", "Pass the model's parameters.")
