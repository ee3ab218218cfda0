"""The weighted mean of several sources."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.core import dtypes, roles
from sessinit.core.errors import SessInitError, some
from sessinit.core.stored import TORCH, Entry, Region
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw, Tensor, region_shape
from sessinit.sources.weights import Origin

_STRIP_VALUES = 1 << 20


@dataclass(frozen=True)
class Average:
    """The last source, with its structure, and with the mean in the place of each of its floating-point tensors."""

    origins: Sequence[Origin]
    shares: Sequence[float]

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            *others, last = sources = [opened.enter_context(origin.open()) for origin in self.origins]
            for other in others:
                _require_alike(other, last)
            for name, entry in last.entries.items():
                if _is_averaged(entry) and all(_kind(source.entries.get(name)) == _kind(entry) for source in others):
                    last.tensors[name] = _Mean([source.tensors[name] for source in sources], self.shares)
            opened.pop_all()
        for other in others:
            last.adopt(other)
        last.path = f"the average of {some((source.path for source in sources), 3)}"
        return last


def _kind(entry: Entry | None) -> str:
    return f"{entry.dtype} {entry.shape}" if entry else "absent"


def _is_averaged(entry: Entry) -> bool:
    is_setting = entry.role == roles.COUNTER or (entry.role == roles.OPTIMIZER and entry.shape == ())
    return dtypes.kind(entry.dtype) in ("float", "complex") and not is_setting


def _require_alike(first: Source, second: Source) -> None:
    differences = []
    for name in dict.fromkeys(entry.name for source in (first, second) for entry in source.weights()):
        one, other = first.entries.get(name), second.entries.get(name)
        if _kind(one) != _kind(other):
            differences.append(f"'{(one or other or first.entries[name]).label}' is {_kind(one)} and {_kind(other)}")
        elif one and other and re.sub(r"_[0-9]+", "", one.label) != re.sub(r"_[0-9]+", "", other.label):
            differences.append(f"'{one.label}' stands in the place of '{other.label}'")
    if first.written_by and second.written_by and (first.written_by == TORCH) != (second.written_by == TORCH):
        differences.append("only one of them has PyTorch's layout")
    codes = [e for e in second.weights() if dtypes.itemsize(e.dtype) == 1 and e.dtype != "bool" and len(e.shape) > 1]
    if codes and any("scale" in name or "/vars/" in name for name in second.entries):
        differences.append(f"'{codes[0].label}' holds quantised codes, each for its own scale")
    if _assets_of(first) != _assets_of(second):
        differences.append("their vocabularies or other assets differ")
    if differences:
        raise SessInitError(f"{first.path} and {second.path} cannot be averaged: {some(differences, 4)}.")


def _assets_of(source: Source) -> list[object]:
    return [tensor.read().tolist() for tensor in source.assets.values()]


class _Mean(Tensor):
    streams = False

    def __init__(self, tensors: list[Tensor], shares: Sequence[float]) -> None:
        self._tensors, self._shares = tensors, shares
        self.shape, self.dtype = tensors[0].shape, tensors[0].dtype
        self.checksummed = all(tensor.checksummed for tensor in tensors)

    def spans(self) -> list[Span]:
        return [span for tensor in self._tensors for span in tensor.spans()]

    def check(self) -> None:
        for tensor in self._tensors:
            tensor.check()

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        whole = region or tuple(slice(0, size) for size in self.shape)
        if not self.shape or not out.size:
            dtypes.copy_into(out, self._mean(whole))
            return
        # The sum is wider than the result, so it is made in strips: in few, where a tensor is read whole for each.
        values = _STRIP_VALUES if all(isinstance(t, Raw) and t.span.seekable for t in self._tensors) else out.size // 4
        rows = max(1, max(values, _STRIP_VALUES) // math.prod(out.shape[1:]))
        for done in range(0, len(out), rows):
            first = whole[0].start + done
            strip = (slice(first, min(first + rows, whole[0].stop)), *whole[1:])
            dtypes.copy_into(out[done : done + rows], self._mean(strip))

    def _mean(self, region: Region) -> np.ndarray:
        wide = np.complex128 if dtypes.kind(self.dtype) == "complex" else np.float64
        total, value = np.zeros(region_shape(region), wide), np.empty(region_shape(region), dtypes.to_numpy(self.dtype))
        for tensor, share in zip(self._tensors, self._shares, strict=True):
            if share:
                tensor.read_into(value, region or None)
                total += np.multiply(dtypes.castable(value).astype(wide), share)
        return np.divide(total, sum(self._shares), out=total)
