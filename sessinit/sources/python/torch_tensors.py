"""What PyTorch's pickles say of a tensor, as inert data."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import damaged
from sessinit.sources.combined import Dequantised
from sessinit.sources.python import unpickle
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Computed, Tensor, strided, valid_shape

STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_NEWER_DTYPES = {"uint16", "uint32", "uint64", "float8_e8m0fnu"} | {
    f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
}


@dataclass(eq=False)
class Storage:
    key: str
    kind: str  # a key of STORAGES
    count: int
    first: int  # legacy files can hold views of a storage

    @property
    def dtype(self) -> str:
        return STORAGES[self.kind]


@dataclass(eq=False)
class View:
    storage: Storage
    offset: int
    shape: Sequence[object]
    strides: Sequence[object]
    dtype: str
    bits: Mapping[str, bool] = field(default_factory=dict)  # "conj" and "neg", which torch applies lazily
    coding: Sequence[object] = ()  # of a quantised tensor: its scale, its zero point, and their axis if they have one


def _view(storage: Storage, offset: int, shape: Sequence[object], strides: Sequence[object], *rest: dict) -> View:
    return View(storage, storage.first + offset, shape, strides, storage.dtype, dict(rest[2] or {}) if rest[2:] else {})


def _typed_view(storage: Storage, offset: int, shape: tuple, strides: tuple, *rest: Any) -> object:
    dtype = rest[2].name.removeprefix("torch.")
    if dtype not in _NEWER_DTYPES and dtype not in STORAGES.values():
        return unpickle.Call(f"a tensor of torch.{dtype}", ())
    return View(storage, offset, shape, strides, dtype, dict(rest[3] or {}) if rest[3:] else {})


def _quantised(storage: Storage, offset: int, shape: tuple, strides: tuple, coding: tuple, *_: object) -> object:
    if "x" in storage.kind:
        return unpickle.Call(f"a tensor of torch.{storage.kind.lower()}", ())
    return View(storage, storage.first + offset, shape, strides, storage.dtype, coding=coding[1:])


def _subclassed(function: unpickle.Global, _: object, arguments: tuple, *rest: object) -> object:
    builder = _PLAIN_BUILDERS.get(function.name)
    return builder(*arguments) if builder else unpickle.Call(function.name, ())


_WRAPPERS = (
    "parameter",
    "parameter_with_state",
    "device_tensor_from_cpu_tensor",
    "device_tensor_from_numpy",
    "xla_tensor",
)
_PLAIN_BUILDERS: unpickle.Builders = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _typed_view,
    "torch._utils._rebuild_qtensor": _quantised,
    **{f"torch._utils._rebuild_{name}": lambda data, *_: data for name in _WRAPPERS},
}
BUILDERS = {**_PLAIN_BUILDERS, "torch._tensor._rebuild_from_type_v2": _subclassed}


def tensor_of(name: str, view: View, span_of: Callable[[str], Span], swapped: bool) -> Tensor:
    span = span_of(view.storage.key)
    span.name, path = name, span.file.path
    shape = valid_shape(path, name, view.shape)
    strides = tuple(valid_shape(path, name, [stride])[0] for stride in view.strides)
    if len(strides) != len(shape) or type(view.offset) is not int:
        raise damaged(path, f"'{name}' has impossible strides")
    stored = strided(span, shape, view.dtype, view.offset * dtypes.itemsize(view.dtype), strides, swapped)
    if view.coding:
        scale, zero = (
            tensor_of(name, part, span_of, swapped) if isinstance(part, View) else _numbers(part)
            for part in view.coding[:2]
        )
        grid = tuple(size if (axis,) == tuple(view.coding[2:]) else 1 for axis, size in enumerate(shape))
        if not math.prod(scale.shape) == math.prod(zero.shape) == math.prod(grid):
            raise damaged(path, f"the scales of '{name}' do not fit it")
        return Dequantised([stored, scale, zero], grid)
    if any(view.bits.values()):
        return Computed(shape, view.dtype, functools.partial(_with_bits, stored, view.bits), stored.checksummed, [span])
    return stored


def _numbers(pickled: object) -> Tensor:
    """Those that stand in the pickle itself, whose checksum covers them."""
    value = np.array(pickled, float)
    return Computed(value.shape, "float64", value.copy, checksummed=True)


def _with_bits(stored: Tensor, bits: Mapping[str, bool]) -> np.ndarray:
    value = stored.read()
    if bits.get("conj") and value.dtype.kind == "c":
        np.conjugate(value, out=value)
    return np.negative(value, out=value) if bits.get("neg") and value.dtype.kind != "b" else value
