"""The weighted mean of several sources."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.backends import frameworks
from sessinit.core import dtypes
from sessinit.core.entries import Entry, Region
from sessinit.core.errors import some
from sessinit.derived.average_matching import counterparts, is_averaged
from sessinit.sources.combined import Combined
from sessinit.sources.source import Source
from sessinit.sources.spool import Spool
from sessinit.sources.tensors import Raw, Refused, Tensor, region_shape
from sessinit.sources.weights import Origin

_STRIP_VALUES = 1 << 20


@dataclass(frozen=True)
class Averaged:
    """The last source, with its structure, and with the mean in the place of each of its floating-point tensors."""

    origins: Sequence[Origin]
    shares: Sequence[float]

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            *others, last = sources = [opened.enter_context(origin.open()) for origin in self.origins]
            pairings = [counterparts(other, last) for other in others]
            for other, pairing in zip(others, pairings, strict=True):
                _set_aside(other, pairing.values())
            path = f"the average of {some((source.path for source in sources), 3)}"
            for name, entry in last.entries.items():
                if not all(entry in pairing for pairing in pairings):
                    continue
                tensors = [other.tensors[pairing[entry].name] for other, pairing in zip(others, pairings, strict=True)]
                what, own = _what_has_no_mean(last, name), last.tensors[name]
                if what and not all(np.array_equal(tensor.read(), own.read()) for tensor in tensors):
                    cause = f"'{entry.label}' is {what} that differs between them, so a mean would give a wrong weight"
                    way_out = "Load each source into a model and average the models, or ignore that layer."
                    last.tensors[name] = Refused(entry.shape, entry.dtype, path, cause, way_out)
                elif is_averaged(entry):
                    last.tensors[name] = _Mean([*tensors, own], self.shares)
            opened.pop_all()
        for other in others:
            last.adopt(other)
        last.path = path
        return last


def _set_aside(source: Source, entries: Iterable[Entry]) -> None:
    """Copy what may lie in the target's own memory. The load itself knows only where the last source's values lie."""
    spool = source.cleanup.enter_context(contextlib.closing(Spool()))
    writes_in_place = frameworks.of_keras() == frameworks.TORCH
    for entry in entries:
        if entry in source.unread or (writes_in_place and source.addresses.get(entry)):
            source.tensors[entry.name] = spool.keep(source.read(entry.name), entry.dtype)


def _what_has_no_mean(source: Source, name: str) -> str | None:
    """PyTorch computes a pruned or spectrally normed weight from a buffer that only fits the factor beside it."""
    stem, _, ending = name.rpartition("_")
    if ending not in ("mask", "u"):
        return None
    if f"{stem}_orig" in source.entries or re.search(r"parametrizations\W\w+\W\d+\W_u$", name):
        return "a pruning mask" if ending == "mask" else "a spectral norm's vector"
    return None


class _Mean(Combined):
    def __init__(self, tensors: list[Tensor], shares: Sequence[float]) -> None:
        super().__init__(tensors, tensors[0].dtype)
        self._shares = shares

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        whole = region or tuple(slice(0, size) for size in self.shape)
        if not self.shape or not out.size:
            dtypes.copy_into(out, self._mean(whole))
            return
        # The sum is wider than the result, so it is made in strips: in few, where a tensor is read whole for each.
        values = _STRIP_VALUES if all(isinstance(t, Raw) and t.span.seekable for t in self.parts) else out.size // 4
        rows = max(1, max(values, _STRIP_VALUES) // math.prod(out.shape[1:]))
        for done in range(0, len(out), rows):
            first = whole[0].start + done
            strip = (slice(first, min(first + rows, whole[0].stop)), *whole[1:])
            dtypes.copy_into(out[done : done + rows], self._mean(strip))

    def _mean(self, region: Region) -> np.ndarray:
        wide = np.complex128 if dtypes.kind(self.dtype) == "complex" else np.float64
        total, value = np.zeros(region_shape(region), wide), np.empty(region_shape(region), dtypes.to_numpy(self.dtype))
        for tensor, share in zip(self.parts, self._shares, strict=True):
            if share:
                tensor.read_into(value, region or None)
                total += np.multiply(dtypes.castable(value).astype(wide), share)
        return np.divide(total, sum(self._shares), out=total)
