"""GGUF models, dequantised by the `gguf` package.

Its own reader maps the whole file and makes several arrays of each word of the vocabulary, so the header is read here.
"""

import io
import math
import struct
from collections.abc import Callable
from types import ModuleType

import numpy as np

from sessinit.core import limits
from sessinit.core.errors import damaged, file_error
from sessinit.core.stored import LIKE_TORCH, Region, Shape
from sessinit.core.warnings import Warn
from sessinit.sources import extras
from sessinit.sources.files import File, Window
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw, Tensor, valid_shape

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16"} | {
    f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)
}
_STRIP_VALUES = 1 << 19


class _Header:
    def __init__(self, file: File) -> None:
        self._file, self.stream = file, io.BufferedReader(Window(file, len(MAGIC)))

    def number(self, code: str) -> int:
        return struct.unpack("<" + code, self.stream.read(struct.calcsize(code)))[0]

    def count(self) -> int:
        count = self.number("Q")
        self._file.require(self.stream.tell(), count, "its header")
        return count

    def text(self) -> str:
        return self.stream.read(self.count()).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> object:
        """Arrays are skipped."""
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        limits.require(self._file.path, "nesting depth", depth, limits.DEPTH)
        item, count = self.number("I"), self.count()
        if item in _NUMBERS:
            self.stream.seek(count * struct.calcsize(_NUMBERS[item]), io.SEEK_CUR)
        else:
            for _ in range(count):
                self.value(item, depth + 1)
        return None


def read(source: Source, path: str) -> None:
    gguf = extras.library("gguf", path, "a GGUF model")
    file = source.open(path)
    header = _Header(file)
    if (version := header.number("I")) not in (2, 3):
        raise file_error(path, f"is a big-endian GGUF model, or of version {version}", "Convert it with llama.cpp.")
    tensor_count, field_count = header.count(), header.count()
    fields = {header.text(): header.value(header.number("I")) for _ in range(field_count)}
    listed = []
    for _ in range(tensor_count):
        name = header.text()
        shape = valid_shape(path, name, [header.number("Q") for _ in range(header.number("I"))][::-1])
        listed.append((name, shape, header.number("I"), header.number("Q")))
    if not listed:
        raise file_error(path, "is a GGUF file without tensors", "Pass the model, not its vocabulary.")
    end, alignment = len(MAGIC) + header.stream.tell(), fields.get("general.alignment", 32)
    start = end + -end % alignment  # type: ignore[operator]
    for name, shape, code, offset in listed:
        source.add(name, _tensor(gguf, file, name, shape, code, start + offset))
    source.written_by = LIKE_TORCH
    if fields.get("split.count", 1) not in (0, 1):
        source.warnings.append(Warn.GGUF_PART(path=path, count=fields["split.count"]))
    if fields.get("general.architecture") == "llama" and any("attn_q" in name for name in source.entries):
        source.warnings.append(Warn.GGUF_ROWS(path=path))


def _tensor(gguf: ModuleType, file: File, name: str, shape: Shape, code: int, offset: int) -> Tensor:
    kind = next((kind for kind in gguf.GGMLQuantizationType if kind == code), None)
    if kind is None:
        raise file_error(file.path, f"'{name}' has the unknown GGUF type {code}", "Try: pip install -U gguf")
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
