"""Stretches of a file, with their checksums."""

import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator

from fastcrc import crc32

from sessinit.core.errors import damaged
from sessinit.core.limits import MIB
from sessinit.core.threads import Pool
from sessinit.sources.files import File

Crc = Callable[..., int]
crc32c: Crc = crc32.iscsi
zip_crc: Crc = crc32.iso_hdlc

_CHUNK = MIB // 4  # stays in the processor's cache between the read and the checksum
_SPLIT_FROM = 64 * MIB
_LOCKS = [threading.Lock() for _ in range(251)]
_scratch = threading.local()


class Span:
    """Bytes that are stored as they are."""

    __slots__ = ("crc", "expected", "file", "name", "offset", "size")
    seekable = True

    def __init__(
        self, file: File, offset: int, size: int, name: str, crc: Crc | None = None, expected: int = 0
    ) -> None:
        self.file, self.offset, self.size, self.name = file, offset, size, name
        self.crc = crc
        self.expected = expected if crc else None  # None: there is nothing, or nothing more, to check
        stop = self.extent[1]
        if offset < 0 or size < 0 or stop > file.size:
            file.require(offset, stop - offset, f"'{name}'")

    @property
    def extent(self) -> tuple[int, int]:
        """Where it starts and stops in the file."""
        return self.offset, self.offset + self.size

    def chunks(self) -> Iterator[memoryview]:
        """The content piece by piece, unchecked. Each piece is valid until the next."""
        if not hasattr(_scratch, "buffer"):
            _scratch.buffer = memoryview(bytearray(_CHUNK))
        for start in range(0, self.size, _CHUNK):
            chunk = _scratch.buffer[: min(_CHUNK, self.size - start)]
            self.file.read_into(chunk, self.offset + start)
            yield chunk

    def verify(self) -> None:
        # Many tensors may lie in one span, as in a .keras file. Spans share locks, which would double their size.
        with _LOCKS[self.offset % len(_LOCKS)]:
            if self.expected is None or self.crc is None:
                return
            value = 0
            for chunk in self.chunks():
                value = self.crc(chunk, value)
            self._compare(value)

    def _compare(self, value: int) -> None:
        if self.expected not in (value, None):
            raise self.file.damaged(f"the checksum of '{self.name}' does not match")
        self.expected = None

    def peek(self, size: int) -> bytes:
        """The first bytes, unchecked."""
        return self.file.read(self.offset, min(size, self.size))

    def read(self) -> bytearray:
        buffer = bytearray(self.size)
        self.read_into(memoryview(buffer))
        return buffer

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        if self.expected is None or self.crc is None:
            self._fill(buffer, start)
        elif start <= _CHUNK and start + len(buffer) == self.size:
            self._fill(buffer, start)
            self._compare(self.crc(buffer, self.crc(self.peek(start)) if start else 0))
        else:
            self.verify()
            self._fill(buffer, start)

    def _fill(self, buffer: memoryview, start: int) -> None:
        if len(buffer) < _SPLIT_FROM:
            self.file.read_into(buffer, self.offset + start)
            return
        # Touching fresh memory is the slow part, and two threads do it twice as fast.
        half = len(buffer) // 2
        with Pool(1) as pool:
            second = pool.submit(self.file.read_into, buffer[half:], self.offset + start + half)
            self.file.read_into(buffer[:half], self.offset + start)
            second.result()


class DeflatedSpan(Span):
    """A compressed zip member."""

    seekable = False

    def __init__(self, file: File, offset: int, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self._archive, self._info = archive, info
        super().__init__(file, offset, info.file_size, info.filename, zip_crc, info.CRC)

    @property
    def extent(self) -> tuple[int, int]:
        return self.offset, self.offset + self._info.compress_size

    def chunks(self, step: int = _CHUNK) -> Iterator[memoryview]:
        try:
            with self._archive.open(self._info) as member:
                for start in range(0, self.size, step):
                    chunk = member.read(step)
                    if len(chunk) < min(step, self.size - start):
                        raise EOFError("it is shorter than it declares")
                    yield memoryview(chunk)
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise damaged(self.file.path, f"'{self.name}' does not decompress to its checksum ({error})") from error

    def peek(self, size: int) -> bytes:
        return bytes(next(self.chunks(size or 1), b""))[:size]

    def _fill(self, buffer: memoryview, start: int) -> None:
        position = -start
        for chunk in self.chunks():
            low, high = max(position, 0), min(position + len(chunk), len(buffer))
            if low < high:
                buffer[low:high] = chunk[low - position : high - position]
            position += len(chunk)
            if position >= len(buffer):
                break
