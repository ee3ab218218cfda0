"""TensorFlow's messages for dtypes, shapes, slices and tensors."""

import math

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.entries import Region, Shape
from sessinit.core.errors import damaged, file_error
from sessinit.sources.source import parsing
from sessinit.sources.tensorflow.messages import Message
from sessinit.sources.tensors import Computed, Tensor, valid_shape

_IN_ORDER = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16
    quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn
"""
DTYPES = dict(enumerate(_IN_ORDER.split(), start=1))

# TensorProto's typed fields. Every other dtype is in int_val.
_FIXED_WIDTH_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}
_VARINT_FIELDS = {"float16": "half_val", "bfloat16": "half_val"} | {
    dtype: f"{dtype}_val" for dtype in ("int64", "bool", "uint32", "uint64")
}


def dtype_of(path: str, name: str, code: int) -> str:
    if DTYPES.get(code, "resource") == "resource":
        raise file_error(path, f"'{name}' has the unknown dtype number {code}", "Save it as a numeric type.")
    return DTYPES[code]


def shape_of(path: str, name: str, message: Message) -> Shape:
    return valid_shape(path, name, [axis.size for axis in message.dim])


def extents_of(message: Message) -> list[tuple[int, int]]:
    """A TensorSliceProto as (start, length), with length -1 for a whole axis."""
    return [(axis.start, axis.length if axis.HasField("length") else -1) for axis in message.extent]


def region_of(extents: list[tuple[int, int]], shape: Shape) -> Region:
    pairs = zip(extents, shape, strict=True)
    return tuple(slice(0, size) if length == -1 else slice(start, start + length) for (start, length), size in pairs)


def tensor_of(path: str, name: str, message: Message, shape: Shape, dtype: str, in_graph: bool) -> Tensor:
    """A TensorProto. In a graph the last value may stand for all that follow, and nothing has a checksum."""
    count = math.prod(shape)
    limits.require_plausible_expansion(path, name, message.ByteSize(), count * dtypes.itemsize(dtype))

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


def _values(message: Message, dtype: str) -> np.ndarray:
    target = dtypes.to_numpy(dtype)
    if target.hasobject:
        return np.array(list(message.string_val), object)
    if content := message.tensor_content:
        return np.frombuffer(content, target)
    if field := "float8_val" if dtype.startswith("float8") else _FIXED_WIDTH_FIELDS.get(dtype):
        return np.frombuffer(b"".join(getattr(message, field)), target)
    numbers = np.array(getattr(message, _VARINT_FIELDS.get(dtype, "int_val")), np.int64)
    return numbers.astype(np.uint16).view(target) if dtype.endswith("float16") else numbers.astype(target)
