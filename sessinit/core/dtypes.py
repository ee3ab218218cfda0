"""Element types, known by name so that listing a file needs neither TensorFlow nor ml_dtypes."""

import functools
from typing import Any

import numpy as np

from sessinit.core.errors import SessInitError

STRING = "string"
VARIANT = "variant"

_QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint16": "int16", "quint16": "uint16", "qint32": "int32"}


@functools.cache
def to_numpy(name: str) -> np.dtype:
    if name in (STRING, VARIANT):
        return np.dtype(object)
    name = _QUANTIZED.get(name, name)
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise SessInitError(f"The dtype {name} needs a newer ml_dtypes: pip install -U ml_dtypes")
    return np.dtype(getattr(ml_dtypes, name))


@functools.cache
def from_numpy(dtype: np.dtype) -> str | None:
    """The name of a NumPy dtype, or None if no variable can have it."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.names:
        return dtype.names[0] if len(dtype.names) == 1 and dtype.names[0] in _QUANTIZED else None
    return dtype.name if kind(dtype.name) in ("bool", "int", "float", "complex") else None


@functools.cache
def itemsize(name: str) -> int:
    if name == "bfloat16":
        return 2
    if name.startswith(("float8", "float4_")) or name in ("int4", "uint4", "int2", "uint2"):
        return 1
    return to_numpy(name).itemsize


def kind(name: str) -> str:
    if name.startswith(("float", "bfloat")):
        return "float"
    if name.startswith(("int", "uint", "qint", "quint")):
        return "int"
    return "complex" if name.startswith("complex") else name


def info(name: str) -> Any:
    """The range of a numeric dtype: an iinfo or a finfo."""
    import ml_dtypes

    return (ml_dtypes.iinfo if kind(name) == "int" else ml_dtypes.finfo)(to_numpy(name))


@functools.cache
def widens(source: str, target: str) -> bool:
    """Whether `target` holds every value of `source` exactly."""
    if source == target:
        return True
    order = ["int", "float", "complex"]
    have, want = kind(source), kind(target)
    if have not in order or want not in order or order.index(have) > order.index(want):
        return False
    old, new = info(source), info(target)
    if want == "int":
        return bool(new.min <= old.min and old.max <= new.max)
    if have == "int":
        return bool(max(-int(old.min), int(old.max)) <= 2 ** (new.nmant + 1))
    return bool(old.nmant <= new.nmant and old.maxexp <= new.maxexp and old.minexp >= new.minexp)


def first_misfit(value: np.ndarray, target: str) -> Any:
    """A value that a cast to `target` would turn into another number altogether, or None."""
    if widens(str(from_numpy(value.dtype)), target):
        return None
    chunks = np.nditer(value, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 18)
    for chunk in map(np.asarray, chunks):
        if kind(target) == "int":
            bounds = info(target)
            for extreme in (int(chunk.min()), int(chunk.max())):
                if not bounds.min <= extreme <= bounds.max:
                    return extreme
            continue
        with np.errstate(all="ignore"):
            chunk = castable(chunk)
            lost = np.isfinite(chunk) & ~np.isfinite(chunk.astype(to_numpy(target)))
        if lost.any():
            return chunk[lost][0]
    return None


def castable(value: np.ndarray) -> np.ndarray:
    """NumPy has no casts among the one-byte ml_dtypes types, so those go by way of float32."""
    return value.astype(np.float32) if value.itemsize == 1 and value.dtype.isbuiltin == 2 else value


def copy_into(destination: np.ndarray, value: np.ndarray) -> None:
    if value.dtype != destination.dtype and destination.dtype.isbuiltin == 2:
        value = castable(value)
    with np.errstate(all="ignore"):
        np.copyto(destination, value, casting="unsafe")


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data
