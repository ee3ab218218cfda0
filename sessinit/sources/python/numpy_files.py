"""NumPy's arrays in .npz archives, .npy files and plain pickles. Pickles go through the reader that runs nothing."""

import functools
import io
import math
import re
import tokenize
import warnings
from typing import Any, NamedTuple

import numpy as np

from sessinit.conventions.writers import FLAX
from sessinit.core import dtypes, limits
from sessinit.core.entries import Shape
from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import archive
from sessinit.sources.python import unpickle
from sessinit.sources.python.in_memory import as_array, in_memory
from sessinit.sources.python.nested import flatten, visits_for
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Computed, Tensor, strided, valid_shape

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 10_000
_DESCRIPTOR = re.compile(r"[<>|=]?([biufcSUV][0-9]{1,9}|O[48]?)")
_ARRAY, _SCALAR = "numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar"
_FROM_BUFFER = "numpy.core.numeric._frombuffer"
_JAX_ARRAY = "jax._src.array._reconstruct_array"  # its arguments are those of NumPy's pickle of the same array
# Nothing is ever run. These are refused all the same, so that the user learns what the file is.
_REACHES_THE_SYSTEM = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|socket|runpy|pty)\..*|(builtins|__builtin__)\.(eval|exec|open|__import__)"
)
_FROZEN_DICTS = ("flax.core.frozen_dict.FrozenDict", "haiku._src.data_structures.FlatMap")


def read_npz(source: Source, path: str) -> None:
    for member, span in archive.members(source.open(path)).items():
        if member.endswith(".npy") and not member.startswith("__MACOSX/"):
            with parsing(path, f"'{member}'"):
                _add_member(source, member.removesuffix(".npy"), span)


def read_npy(source: Source, path: str) -> None:
    file = source.open(path)
    span = Span(file, 0, file.size, "the array")
    if not _header(span)[0].hasobject:
        raise file_error(
            path, "holds one array, without a name", 'Say whose it is: SmartInit({"name": numpy.load(path)}).'
        )
    _add_member(source, "", span)


def is_pickle(head: bytes) -> bool:
    """Protocol 2 and later, or a dict or list in the two that Python 2 wrote by default."""
    return bool(re.match(rb"\x80[\x02-\x05]|\([dl]p[0-9]+\r?\n|[}\]]q[\0\1]", head))


def read_pickle(source: Source, path: str) -> None:
    file = source.open(path)
    _add_pickled(source, "", Span(file, 0, file.size, "the pickle"), 0)
    if not any(entry.shape and not entry.untyped for entry in source.entries.values()):
        raise file_error(path, "is a plain pickle without arrays", "Pass the model's weights.")
    if "" in source.entries:
        raise file_error(path, "is a plain pickle of one array, without a name", "Pickle a dict of names and arrays.")


def _dtype(descriptor: Any) -> np.dtype:
    if not isinstance(descriptor, str) or not _DESCRIPTOR.fullmatch(descriptor):
        raise ValueError("its dtype is none that a variable can have")
    return np.dtype(object if "O" in descriptor else descriptor)


def _header(span: Span) -> tuple[np.dtype, Shape, bool, int]:
    stream = io.BytesIO(span.peek(128))
    version = np.lib.format.read_magic(stream)
    width = 2 if version[0] == 1 else 4
    size = int.from_bytes(stream.read(width), "little")
    limits.require(span.file.path, "array header size", size, _HEADER_BYTES)
    start = np.lib.format.MAGIC_LEN + width + size
    head = stream.getvalue() if start <= 128 else span.peek(start)
    dtype, shape, fortran = _parsed_header(head[np.lib.format.MAGIC_LEN : start], version[0])
    return _dtype(dtype.str), valid_shape(span.file.path, span.name, shape), fortran, start


@functools.lru_cache(maxsize=1024)  # the members of an archive are mostly alike
def _parsed_header(header: bytes, version: int) -> tuple[np.dtype, Shape, bool]:
    read = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on Python 2's headers
            shape, fortran, dtype = read(io.BytesIO(header))
    except (SyntaxError, MemoryError, tokenize.TokenError) as error:
        raise ValueError("its header does not parse") from error
    return dtype, shape, fortran


def _add_member(source: Source, name: str, span: Span) -> None:
    dtype, shape, fortran, start = _header(span)
    if dtype.hasobject:
        _add_pickled(source, name, span, start)
        return
    if start + math.prod(shape) * dtype.itemsize != span.size or not dtype.itemsize:
        raise damaged(source.path, f"'{name}' has {span.size - start:,} bytes for {dtype} {shape}")
    if dtype.kind in "SU":

        def strings() -> np.ndarray:
            with parsing(source.path, f"'{name}'"):
                return as_array(_from_bytes(span.read()[start:], dtype, shape, fortran))

        source.add(name, Computed(shape, dtypes.STRING, strings, checksummed=span.crc is not None))
    elif known := dtypes.from_numpy(dtype):
        source.add(name, strided(span, shape, known, start, _strides(shape, fortran), not dtype.isnative))
    else:
        raise file_error(
            source.path,
            f"'{name}' is stored as raw bytes ({dtype}): npz cannot record bfloat16 or float8",
            "Save it as safetensors, or cast it to float32 first.",
        )


def _add_pickled(source: Source, name: str, span: Span, start: int) -> None:
    named: list[str] = []

    def look_at(found: str) -> None:
        if _REACHES_THE_SYSTEM.fullmatch(found):
            cause = f"it is a plain pickle that would run {found}, as no file of weights needs to"
            raise file_error(source.path, cause, "Do not unpickle it. Get the weights from a source that you trust.")
        named.append(found)

    in_place = span.seekable and not span.crc
    with unpickle.Stream(span.file, span.offset + start) if in_place else io.BytesIO(span.read()[start:]) as stream:
        root = unpickle.load(stream, {}, on_global=look_at, lazy=in_place)

    def convert(value: object) -> object:
        if isinstance(value, unpickle.Call) and value.name in _FROZEN_DICTS and value.args:
            return value.args[0]
        array = _described(value)
        if array and isinstance(array.data, unpickle.Stored):
            stored = array.data
            return _left_in_place(
                Span(span.file, span.offset + start + stored.position, stored.size, "an array"), array
            )
        value = pickled_array(value)
        is_numbers = isinstance(value, (list, tuple)) and value and all(type(item) in (int, float) for item in value)
        return np.array(value) if is_numbers else value

    objects, has_arrays = [], False
    for leaf, value in flatten(source.path, root, convert, name, visits_for(span.size)):
        if isinstance(value, (unpickle.Call, unpickle.Global)):
            objects.append(f"{leaf or 'its content'} ({value.name})")
        elif isinstance(value, unpickle.Stored):
            objects.append(f"{leaf} ({value.size:,} bytes)")
        elif value is not None:
            entry = source.add(leaf, value if isinstance(value, Tensor) else in_memory(source.path, leaf, value))
            entry.untyped = type(value) in (int, float)
            has_arrays |= bool(entry.shape)
    if objects and not has_arrays and not name:
        raise file_error(
            source.path,
            f"is a plain pickle with no arrays outside objects, which cannot be read safely: {some(objects)}",
            "Where it was written, save the weights as a dict of arrays.",
        )
    if objects:
        source.notes.append(f"Passed over without running them, with any arrays in them: {some(objects, 20)}.")
    if any(found.startswith(("jax.", "flax.")) for found in named):
        source.written_by = FLAX


class _Pickled(NamedTuple):
    shape: Shape
    dtype: np.dtype
    fortran: bool
    data: Any


def _left_in_place(span: Span, array: _Pickled) -> Tensor:
    shape, dtype, fortran, stored = array
    known = dtypes.from_numpy(dtype)
    if known is None or math.prod(shape) * dtype.itemsize > span.size:
        raise ValueError(f"an array has {span.size:,} bytes for {dtype} {shape}")
    if not stored.is_text and known != dtypes.STRING:
        return strided(span, shape, known, 0, _strides(shape, fortran), not dtype.isnative)

    def get() -> np.ndarray:
        with parsing(span.file.path, "a pickled array"):
            data = span.read().decode().encode("latin1") if stored.is_text else span.read()
            return as_array(_from_bytes(data, dtype, shape, fortran))

    return Computed(shape, known, get, spans=[span])


def _strides(shape: Shape, fortran: bool) -> Shape:
    return tuple(math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))


def _described(value: object) -> _Pickled | None:
    shape: Shape
    if not isinstance(value, unpickle.Call):
        return None
    if value.name == _JAX_ARRAY and value.args[0].name != _JAX_ARRAY:
        return _described(unpickle.Call(value.args[0].name, *value.args[1:3]))
    if value.name == _SCALAR:
        shape, described, fortran, data = (), value.args[0], False, value.args[1]
    elif value.name == _ARRAY:
        shape, described, fortran, data = value.state[-4:]
    elif value.name == _FROM_BUFFER:
        data, described, shape, fortran = *value.args[:3], value.args[3] == "F"
        if value.args[3] == "K":
            raise ValueError("an array has its axes in an order of its own; pickle it with protocol 4")
    else:
        return None
    return _Pickled(valid_shape("a pickled array", "it", shape), _pickled_dtype(described), fortran, data)


def _pickled_dtype(described: unpickle.Call) -> np.dtype:
    kind = described.args[0]
    if isinstance(kind, unpickle.Global) and re.fullmatch(r"ml_dtypes\.(bfloat16|float8_\w+)", kind.name):
        return dtypes.to_numpy(kind.name.removeprefix("ml_dtypes."))
    return _dtype(unpickle.as_text(described.state[1]) + unpickle.as_text(kind))


def pickled_array(value: Any) -> Any:
    """The array that a pickled NumPy object stands for; an object array becomes its items."""
    array = _described(value)
    if array is None:
        return value
    shape, dtype, fortran, data = array
    if not dtype.hasobject:
        return _from_bytes(data, dtype, shape, fortran)
    if not isinstance(data, list):
        raise ValueError("an object array has no items")
    if data and all(isinstance(item, (str, bytes)) for item in data):
        return np.array(data, object).reshape(shape)
    return pickled_array(data[0]) if shape == () else data


def _from_bytes(data: Any, dtype: np.dtype, shape: Shape, fortran: bool) -> np.ndarray:
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    if dtype.kind == "U" and (np.frombuffer(data, dtype.str[0] + "u4") > 0x10FFFF).any():
        raise ValueError("text with impossible characters")
    return array
