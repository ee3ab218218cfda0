"""The ways a tensor can lie in a file. Readers build these; nothing is read until somebody asks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.entries import Region, Shape
from sessinit.core.errors import SessInitError, damaged, file_error
from sessinit.sources.spans import Span

_STRIP_BYTES = 8 * limits.MIB


def region_shape(region: Region) -> Shape:
    return tuple(axis.stop - axis.start for axis in region)


def valid_shape(path: str, name: str, shape: Sequence[object]) -> Shape:
    sizes = tuple(size for size in shape if type(size) is int and size >= 0)
    if len(sizes) != len(shape) or len(sizes) > limits.RANK or math.prod(filter(None, sizes)) >= 1 << 56:
        raise damaged(path, f"'{name}' has an impossible shape")
    return sizes


class Tensor:
    __slots__ = ("checksummed", "dtype", "shape")
    shape: Shape
    dtype: str
    checksummed: bool
    streams = True  # check() takes no memory to speak of

    def read(self) -> np.ndarray:
        """The value, checked, in an array that nothing else holds."""
        out = np.empty(self.shape, dtypes.to_numpy(self.dtype))
        self.read_into(out)
        return out

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        """Fill `out`, a C-contiguous array of this dtype, with the value or a region of it."""
        raise NotImplementedError

    def holds(self, region: Region | None) -> bool:
        """Whether the file has all of this region, or of the whole."""
        return True

    def check(self) -> None:
        """Raise whatever reading would, with as little memory as the format allows."""
        self.read()

    def spans(self) -> Sequence[Span]:
        """The stretches of files that reading it needs, as far as they are known."""
        return ()


class Computed(Tensor):
    """A value that can only be had whole."""

    __slots__ = ("_get", "_spans")
    streams = False

    def __init__(
        self,
        shape: Shape,
        dtype: str,
        get: Callable[[], np.ndarray],
        checksummed: bool = False,
        spans: Sequence[Span] = (),
    ) -> None:
        self.shape, self.dtype, self._get, self.checksummed, self._spans = shape, dtype, get, checksummed, spans

    def spans(self) -> Sequence[Span]:
        return self._spans

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        dtypes.copy_into(out, self._get()[region or ...])

    def peek(self) -> np.ndarray:
        """The value without a copy, to be looked at only."""
        return self._get()

    def check(self) -> None:
        self._get()


class Refusal(SessInitError):
    """The error from reading a `Refused` tensor. Its way out is that of a load."""

    fact = ""  # the message without the way out


@contextlib.contextmanager
def refusals_saying(way_out: str) -> Iterator[None]:
    """For callers that read a whole source and have no `ignore=`."""
    try:
        yield
    except Refusal as refusal:
        raise SessInitError(f"{refusal.fact} {way_out}") from None


class Refused(Tensor):
    """A tensor that is listed, but whose value cannot be had. The file's other tensors can still be read."""

    def __init__(self, shape: Shape, dtype: str, path: str, cause: str, way_out: str) -> None:
        self.shape, self.dtype, self.checksummed = shape, dtype, False
        self._fact, self._way_out = str(file_error(path, cause)), way_out

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        self.check()

    def check(self) -> None:
        refusal = Refusal(f"{self._fact} {self._way_out}")
        refusal.fact = self._fact
        raise refusal


class Raw(Tensor):
    """C-order bytes within a span."""

    __slots__ = ("span", "start", "swapped")

    def __init__(self, span: Span, shape: Shape, dtype: str, start: int = 0, swapped: bool = False) -> None:
        self.span, self.shape, self.dtype, self.start, self.swapped = span, shape, dtype, start, swapped
        self.checksummed = span.crc is not None
        if start < 0 or start + math.prod(shape) * dtypes.itemsize(dtype) > span.size:
            raise damaged(span.file.path, f"'{span.name}' has too few bytes for {dtype} {shape}")

    def check(self) -> None:
        self.span.verify()

    def spans(self) -> Sequence[Span]:
        return (self.span,)

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if region is None or out.shape == self.shape:
            self._read_rows(out, 0)
        elif out.shape[1:] == self.shape[1:]:
            self._read_rows(out, region[0].start)
        elif not self.span.seekable:
            out[...] = self.read()[region]
        else:
            rows = max(1, _STRIP_BYTES // max(1, math.prod(self.shape[1:]) * out.itemsize))
            for done in range(0, len(out), rows):
                strip = np.empty((min(rows, len(out) - done), *self.shape[1:]), out.dtype)
                self._read_rows(strip, region[0].start + done)
                out[done : done + rows] = strip[(slice(None), *region[1:])]

    def _read_rows(self, out: np.ndarray, first: int) -> None:
        skipped = first and first * math.prod(self.shape[1:]) * out.itemsize
        self.span.read_into(dtypes.as_bytes(out), self.start + skipped)
        if self.swapped:
            unit = out.itemsize // 2 if out.dtype.kind == "c" else out.itemsize
            out.reshape(-1).view(f"u{unit}").byteswap(inplace=True)


class Strided(Tensor):
    """A view of other bytes: PyTorch's strides, or NumPy's Fortran order. Strides count elements."""

    def __init__(self, span: Span, shape: Shape, dtype: str, start: int, strides: Shape, swapped: bool) -> None:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._storage = Raw(span, (reach,), dtype, start, swapped)
        self.shape, self.dtype, self.checksummed = shape, dtype, self._storage.checksummed
        self._strides = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        size = dtypes.itemsize(dtype)
        limits.require_plausible_expansion(span.file.path, span.name, reach * size, math.prod(shape) * size)

    def check(self) -> None:
        self._storage.check()

    def spans(self) -> Sequence[Span]:
        return self._storage.spans()

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        storage = self._storage.read().view(f"V{out.itemsize}")
        view = np.lib.stride_tricks.as_strided(storage, self.shape, [s * out.itemsize for s in self._strides])
        out[...] = view.view(out.dtype)[region or ...]


def strided(span: Span, shape: Shape, dtype: str, start: int, strides: Shape, swapped: bool) -> Tensor:
    if 0 in shape:
        return Raw(span, shape, dtype)
    if all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
        return Raw(span, shape, dtype, start, swapped)
    return Strided(span, shape, dtype, start, strides, swapped)


class Joined(Tensor):
    """C-order bytes that go on from one span to the next."""

    def __init__(self, path: str, spans: list[Span], shape: Shape, dtype: str) -> None:
        self.shape, self.dtype, self.checksummed, self._spans = shape, dtype, False, spans
        if sum(span.size for span in spans) != math.prod(shape) * dtypes.itemsize(dtype):
            raise damaged(path, f"it is cut short: a tensor has too few bytes for {dtype} {shape}")

    def check(self) -> None:
        pass

    def spans(self) -> Sequence[Span]:
        return self._spans

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if out.shape != self.shape:
            out[...] = self.read()[region]
            return
        rest = dtypes.as_bytes(out)
        for span in self._spans:
            span.read_into(rest[: span.size])
            rest = rest[span.size :]


class Sliced(Tensor):
    """A tensor stored in pieces. They may leave gaps: in a scope, TensorFlow names each slice of a slot apart."""

    def __init__(self, path: str, name: str, shape: Shape, dtype: str, pieces: list[tuple[Region, Tensor]]) -> None:
        self.shape, self.dtype, self._pieces = shape, dtype, pieces
        self.checksummed = all(piece.checksummed for _, piece in pieces)
        self.gap = damaged(path, f"the stored slices of '{name}' do not cover it; a shard may be missing")
        sound = all(piece.shape == region_shape(region) and piece.dtype == dtype for region, piece in pieces)
        if not sound or not _are_disjoint([region for region, _ in pieces], shape):
            raise self.gap

    def _overlaps(self, wanted: Region) -> Iterator[tuple[Region, Region, Tensor]]:
        for held, piece in self._pieces:
            common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held, strict=True))
            if all(axis.start < axis.stop for axis in common):
                yield common, held, piece

    def holds(self, region: Region | None) -> bool:
        wanted = region or tuple(slice(0, size) for size in self.shape)
        held = sum(math.prod(region_shape(common)) for common, _, _ in self._overlaps(wanted))
        return held == math.prod(region_shape(wanted))

    def check(self) -> None:
        for _, piece in self._pieces:
            piece.check()

    def spans(self) -> Sequence[Span]:
        return [span for _, piece in self._pieces for span in piece.spans()]

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if not self.holds(region):
            raise self.gap
        wanted = region or tuple(slice(0, size) for size in self.shape)
        for common, held, piece in self._overlaps(wanted):
            destination = out[_relative(common, wanted) or ...]
            buffer = destination if destination.flags.c_contiguous else np.empty(destination.shape, out.dtype)
            piece.read_into(buffer, _relative(common, held))
            if buffer is not destination:
                destination[...] = buffer


def _relative(region: Region, origin: Region) -> Region:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin, strict=True))


def _are_disjoint(regions: list[Region], shape: Shape) -> bool:
    """Whether the regions lie within the shape, and no two overlap."""
    if any(not 0 <= a.start <= a.stop <= size for r in regions for a, size in zip(r, shape, strict=True)):
        return False
    starts = np.array([[axis.start for axis in region] for region in regions], np.int64)
    stops = np.array([[axis.stop for axis in region] for region in regions], np.int64)
    return not any(
        (np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])).all(axis=1).any()
        for i in range(1, len(regions))
    )
