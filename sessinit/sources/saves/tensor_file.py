"""Writing one safetensors file of a save, in a single pass that leaves the processor and the memory to the training.

It needs no temporary name, since a save counts only once its marker is written.
"""

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator

import numpy as np

from sessinit.core import dtypes
from sessinit.core.limits import MIB
from sessinit.sources import files, safetensors
from sessinit.sources.saves.marker import Record
from sessinit.sources.spans import crc32c

_PIECE, _BLOCK = MIB // 4, 8 * MIB  # a piece stays in the processor's cache between its checks and its copy


def write(path: str, arrays: dict[str, np.ndarray]) -> tuple[Record, set[str]]:
    """Returns what the marker says of each array, and the names of those that hold NaN."""
    listed: Record = {name: {"dtype": a.dtype.name, "shape": list(a.shape), "crc32c": 0} for name, a in arrays.items()}
    with_nan = set()
    header, names = safetensors.lay_out({name: (a.dtype.name, a.shape) for name, a in arrays.items()})

    def pieces() -> Iterator[memoryview]:
        yield memoryview(header)
        for name in names:
            for piece in _pieces_of(arrays[name]):
                listed[name]["crc32c"] = crc32c(dtypes.as_bytes(piece), listed[name]["crc32c"])
                if any_nan(piece):
                    with_nan.add(name)
                yield dtypes.as_bytes(piece)

    with files.reporting(path, "written"), files.open_for_writing(path) as stream:
        if files.is_remote(path):
            for data in pieces():
                stream.write(bytes(data))
        else:
            _write_uncached(stream.fileno(), pieces())
    return listed, with_nan


def _pieces_of(array: np.ndarray) -> Iterator[np.ndarray]:
    flat, size = array.ravel(), _PIECE // array.itemsize
    return (flat[start : start + size] for start in range(0, flat.size, size))


def any_nan(array: np.ndarray) -> bool:
    is_inexact = dtypes.kind(array.dtype.name) in ("float", "complex")
    return is_inexact and any(np.isnan(piece).any() for piece in _pieces_of(array))


def _write_uncached(descriptor: int, pieces: Iterable[memoryview]) -> None:
    """Filling the system's file cache costs ten times the rest of a write. A direct write needs aligned blocks."""
    block, filled = memoryview(mmap.mmap(-1, _BLOCK)), 0
    _set_direct(descriptor, True)
    for piece in pieces:
        while piece:
            count = min(len(piece), _BLOCK - filled)
            block[filled : filled + count], piece, filled = piece[:count], piece[count:], filled + count
            if filled == _BLOCK:
                _write_all(descriptor, block)
                filled = 0
    _set_direct(descriptor, False)
    _write_all(descriptor, block[:filled])
    os.fsync(descriptor)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except OSError:  # some file systems take the flag and then refuse the write; any other failure comes again
            _set_direct(descriptor, False)
            data = data[os.write(descriptor, data) :]


def _set_direct(descriptor: int, is_direct: bool) -> None:
    if hasattr(os, "O_DIRECT"):
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)
