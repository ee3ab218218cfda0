"""GGUF models, dequantised by the `gguf` package.

Its own reader maps the whole file and makes several arrays of each word of the vocabulary, so the header is read here.
"""

import io
import itertools
import math
import re
import struct
from collections.abc import Callable
from types import ModuleType

import numpy as np

from sessinit.conventions.writers import LIKE_TORCH
from sessinit.core import limits
from sessinit.core.entries import Region, Shape
from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import extras, files
from sessinit.sources.exported import gguf_changes
from sessinit.sources.files import File, Window
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw, Tensor, valid_shape

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16"} | {
    f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)
}
_STRIP_VALUES = 1 << 19
_TEXT_BYTES = 1 << 16  # the most that the format allows a key
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


class _Header:
    """The metadata of one file, without its arrays and long texts, and the list of its tensors."""

    def __init__(self, file: File) -> None:
        self.file, self._stream = file, io.BufferedReader(Window(file, len(MAGIC)))
        if (version := self._number("I")) not in (2, 3):
            cause = f"is a big-endian GGUF model, or of version {version}"
            raise file_error(file.path, cause, "Convert it with llama.cpp.")
        tensor_count, field_count = self._count(), self._count()
        self.fields = {self._name(): self._value(self._number("I")) for _ in range(field_count)}
        self.listed = [self._described() for _ in range(tensor_count)]
        self.size = len(MAGIC) + self._stream.tell()

    def _number(self, code: str) -> int:
        return struct.unpack("<" + code, self._stream.read(struct.calcsize(code)))[0]

    def _count(self) -> int:
        count = self._number("Q")
        limits.require(self.file.path, "number of entries", count, limits.ENTRIES)
        return count

    def _skip(self, size: int) -> None:
        end = len(MAGIC) + self._stream.tell() + size
        if end > min(self.file.size, limits.HEADER_BYTES):
            self.file.require(0, end, "its header")
            limits.require(self.file.path, "header size", end, limits.HEADER_BYTES)
        self._stream.seek(size, io.SEEK_CUR)

    def _name(self) -> str:
        size = self._number("Q")
        if not 0 < size < _TEXT_BYTES:
            raise self.file.damaged(f"its header has a name of {size:,} bytes")
        return self._stream.read(size).decode(errors="replace")

    def _described(self) -> tuple[str, Shape, int, int]:
        name, rank = self._name(), self._number("I")
        limits.require(self.file.path, "number of axes", rank, limits.RANK)
        shape = valid_shape(self.file.path, name, [self._number("Q") for _ in range(rank)][::-1])
        return name, shape, self._number("I"), self._number("Q")

    def _value(self, kind: int, depth: int = 0) -> object:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            size = self._number("Q")
            if size < _TEXT_BYTES and not depth:
                return self._stream.read(size).decode(errors="replace")
            self._skip(size)
            return None
        if kind != _ARRAY:
            raise self.file.damaged(f"its header has a value of the unknown type {kind}")
        limits.require(self.file.path, "nesting depth", depth, limits.DEPTH)
        item = self._number("I")
        if item in _NUMBERS:
            self._skip(self._number("Q") * struct.calcsize(_NUMBERS[item]))
        else:
            for _ in range(self._count()):
                self._value(item, depth + 1)
        return None


def first_part(name: str) -> str:
    """The file that stands for a split model. Any other name stands for itself."""
    part = _PART.fullmatch(name)
    return f"{part[1]}-00001-of-{part[3]}.gguf" if part else name


def later_parts(path: str) -> list[str]:
    part = _PART.fullmatch(files.split(path)[1])
    if not part:
        return []
    return [f"{part[1]}-{number:05}-of-{part[3]}.gguf" for number in range(int(part[2]) + 1, int(part[3]) + 1)]


def _headers(source: Source, path: str) -> list[_Header]:
    """Those of all parts of the model, in order."""
    given = _Header(source.open(path))
    count = given.fields.get("split.count") or 1
    if count == 1:
        return [given]
    first = first_part(files.split(path)[1])
    names = [first, *later_parts(first)]
    if len(names) != count:
        cause = f"is one of {count} parts, and its name does not lead to the others"
        raise file_error(path, cause, f"Name the parts as they were written: NAME-00001-of-{count:05}.gguf and so on.")
    headers = []
    for number, name in enumerate(names):
        part = files.join(files.split(path)[0], name)
        if not files.is_file(part):
            raise file_error(path, f"is one of {count} parts, and {name} is missing", "Put all parts in one folder.")
        with parsing(part, "the GGUF data"):
            headers.append(given if part == path else _Header(source.open(part)))
        if (headers[-1].fields.get("split.no"), headers[-1].fields.get("split.count")) != (number, count):
            raise damaged(part, f"it is not part {number + 1} of {count}")
    found = sum(len(header.listed) for header in headers)
    if any(header.fields.get("split.tensors.count", found) != found for header in headers):
        raise damaged(path, "its parts do not hold as many tensors as they declare, so they are not of one model")
    return headers


def read(source: Source, path: str) -> None:
    gguf = extras.library("gguf", path, "a GGUF model")
    headers = _headers(source, path)
    alignment = headers[0].fields.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise damaged(path, f"its alignment is {alignment!r}")
    stored = [item for header in headers for item in _tensors(gguf, header, alignment).items()]
    if not stored:
        raise file_error(path, "is a GGUF file without tensors", "Pass the model, not its vocabulary.")
    tensors = dict(stored)
    if len(tensors) != sum(len(header.listed) for header in headers):
        raise damaged(path, "two of its tensors have one name")
    for name, tensor in gguf_changes.undone(source, gguf, headers[0].fields, tensors).items():
        source.add(name, tensor)
    if len(headers) > 1:
        source.notes.append(f"Read all parts: {some(files.split(header.file.path)[1] for header in headers)}.")
    source.written_by = LIKE_TORCH


def _tensors(gguf: ModuleType, header: _Header, alignment: int) -> dict[str, Tensor]:
    """The header has no checksum, but the tensors lie end to end, so a wrong size, type or count shows."""
    file, start = header.file, header.size + -header.size % alignment
    tensors = {name: _tensor(gguf, file, name, shape, code, start + at) for name, shape, code, at in header.listed}
    extents = sorted(span.extent for tensor in tensors.values() for span in tensor.spans())
    for (_, stop), (following, _) in itertools.pairwise([(0, header.size), *extents, (file.size, file.size)]):
        if not 0 <= following - stop < alignment:
            raise file.damaged(f"its header does not account for what lies at byte {min(stop, following):,}")
    return tensors


def _tensor(gguf: ModuleType, file: File, name: str, shape: Shape, code: int, offset: int) -> Tensor:
    if code not in gguf.GGML_QUANT_SIZES:
        raise file_error(file.path, f"'{name}' has the unknown GGUF type {code}", "Try: pip install -U gguf")
    kind = gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if math.prod(shape[-1:]) % block:
        raise damaged(file.path, f"the rows of '{name}' are no whole blocks")
    span = Span(file, offset, math.prod(shape) // block * block_bytes, name)
    if kind.name in _PLAIN:
        return Raw(span, shape, _PLAIN[kind.name])

    def dequantise(blocks: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                return gguf.quants.dequantize(blocks.reshape(-1, block_bytes), kind)
        except NotImplementedError as error:
            cause = f"'{name}' is of the type {kind.name}, which the gguf package cannot dequantise"
            raise file_error(file.path, cause, "Use another quantisation of the model.") from error

    return _Blocks(span, shape, block, block_bytes, dequantise)


class _Blocks(Tensor):
    """Dequantised a strip at a time, since that takes several times the strip's memory."""

    def __init__(
        self, span: Span, shape: Shape, block: int, size: int, decode: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self.checksummed = shape, "float32", False
        self._span, self._block, self._size, self._decode = span, block, size, decode

    def spans(self) -> list[Span]:
        return [self._span]

    def check(self) -> None:
        self._decode(np.zeros(self._size, np.uint8))

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if out.shape != self.shape:
            out[...] = self.read()[region]
            return
        flat = out.reshape(-1)
        for start in range(0, flat.size, _STRIP_VALUES):
            strip = flat[start : start + _STRIP_VALUES]
            blocks = np.empty(strip.size // self._block * self._size, np.uint8)
            self._span.read_into(blocks.data, start // self._block * self._size)
            strip[:] = self._decode(blocks).ravel()
