"""TensorFlow's messages for dtypes, shapes, slices and tensors."""

import math

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.errors import damaged, file_error
from sessinit.core.stored import Region, Shape
from sessinit.sources.source import parsing
from sessinit.sources.tensorflow import wire
from sessinit.sources.tensors import Computed, Tensor, valid_shape

_IN_ORDER = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16
    quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn
"""
DTYPES = dict(enumerate(_IN_ORDER.split(), start=1))

# TensorProto's typed fields. Every other dtype is in int_val.
_FIXED_WIDTH_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}
_CONTENT, _INT_VAL, _STRING_VAL, _FLOAT8_VAL = 4, 7, 8, 18


def dtype_of(path: str, name: str, code: int) -> str:
    if DTYPES.get(code, "resource") == "resource":
        raise file_error(path, f"'{name}' has the unknown dtype number {code}", "Save it as a numeric type.")
    return DTYPES[code]


def shape_of(path: str, name: str, data: wire.Bytes) -> Shape:
    return valid_shape(path, name, [wire.number(axis, 1) for axis in wire.children(wire.parse(data), 2)])


def extents_of(message: wire.Message) -> list[tuple[int, int]]:
    """A TensorSliceProto as (start, length), with length -1 for a whole axis."""
    return [(wire.number(e, 1), wire.number(e, 2) if 2 in e else -1) for e in wire.children(message, 1)]


def region_of(extents: list[tuple[int, int]], shape: Shape) -> Region:
    pairs = zip(extents, shape, strict=True)
    return tuple(slice(0, size) if length == -1 else slice(start, start + length) for (start, length), size in pairs)


def tensor_of(path: str, name: str, message: wire.Message, shape: Shape, dtype: str, in_graph: bool) -> Tensor:
    """A TensorProto. In a graph the last value may stand for all that follow, and nothing has a checksum."""
    count = math.prod(shape)
    stored = sum(1 if isinstance(item, int) else len(item) + 1 for items in message.values() for item in items)
    limits.require_plausible_expansion(path, name, stored, count * dtypes.itemsize(dtype))

    def get() -> np.ndarray:
        with parsing(path, f"'{name}'"):
            values = _values(message, dtype)
            if in_graph and len(values) < count:
                filled = np.full(count, b"" if dtype == dtypes.STRING else 0, values.dtype)
                filled[: len(values)] = values
                if len(values):
                    filled[len(values) :] = values[-1]
                values = filled
            if len(values) != count:
                raise damaged(path, f"'{name}' has {len(values):,} values for the shape {shape}")
            return values.reshape(shape)

    return Computed(shape, dtype, get, checksummed=not in_graph)


def _values(message: wire.Message, dtype: str) -> np.ndarray:
    target = dtypes.to_numpy(dtype)
    if target.hasobject:
        return np.array([b"".join([item]) for item in message.get(_STRING_VAL, ())], object)
    field = _FLOAT8_VAL if dtype.startswith("float8") else _FIXED_WIDTH_FIELDS.get(dtype)
    if content := wire.blob(message, _CONTENT):
        return np.frombuffer(content, target)
    if field:
        return np.frombuffer(b"".join(message.get(field, ())), target)
    numbers = np.array(wire.numbers(message, _VARINT_FIELDS.get(dtype, _INT_VAL)), np.int64)
    return numbers.astype(np.uint16).view(target) if dtype.endswith("float16") else numbers.astype(target)
