"""Values that are already in memory: arrays, tensors, variables, lists and scalars."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import six

from sessinit.conventions.writers import FLAX, TORCH
from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.sources.python.nested import flatten, key_text
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed, Tensor


def _is_torch(value: Any) -> bool:
    return any(cls.__module__ == "torch" for cls in type(value).__mro__)


def _is_keras_variable(value: Any) -> bool:
    return any(cls.__module__ == "keras.src.backend.common.variables" for cls in type(value).__mro__)


def as_array(value: Any) -> np.ndarray:
    """`value` as an array of a dtype that a variable can have, without a copy if possible."""
    if _is_torch(value):
        value = value.detach().cpu()
        name = str(value.dtype).removeprefix("torch.")
        value = (
            value.float().numpy().astype(dtypes.to_numpy(name)) if name.startswith(("bf", "float8")) else value.numpy()
        )
    elif hasattr(value, "numpy"):
        value = value.numpy()
    array = np.asarray(value, object if isinstance(value, (bytes, str)) else None)
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is None:
        raise TypeError(f"no variable can hold the dtype {array.dtype}")
    if dtype == dtypes.STRING:
        return np.array([six.ensure_binary(item) for item in array.ravel().tolist()], object).reshape(array.shape)
    return array.view(dtypes.to_numpy(dtype)) if array.dtype.names else array


def address_of(value: Any) -> int:
    """Where the values of an array, a PyTorch tensor or a Keras variable over one begin. Anything else gives 0."""
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    if _is_keras_variable(value):
        value = value.value
    return int(value.data_ptr()) if _is_torch(value) else 0


def _array(path: str, name: str, value: Any) -> np.ndarray:
    try:
        return as_array(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise file_error(
            path,
            f"'{name}' is a {type(value).__name__} that is no array ({error})",
            "Give arrays, eager tensors, lists or numbers, or leave it out.",
        ) from error


def in_memory(path: str, name: str, value: Any, holder: Mapping | None = None, key: Any = None) -> Tensor:
    """With a `holder`, the value is fetched from it again when needed, so a lazy mapping stays lazy."""
    # The load may overwrite this very variable. On TensorFlow and JAX, its present value can be kept at no cost.
    if _is_keras_variable(value):
        value, holder = value.value, None
    if hasattr(value, "read_value"):
        value, holder = value.read_value(), None
    array = _array(path, name, value)
    shape, dtype = array.shape, str(dtypes.from_numpy(array.dtype))
    if holder is not None:
        value = None
    return Computed(shape, dtype, lambda: _array(path, name, value if holder is None else holder[key]))


def read(source: Source, mapping: Mapping) -> None:
    others = []
    lazy = not isinstance(mapping, dict)
    for key in mapping:
        if not isinstance(key, (str, bytes)):
            raise SessInitError(f"The names in a mapping of weights must be strings, not {type(key).__name__}.")
        for name, value in flatten(source.path, mapping[key], _lists_as_arrays, key_text(key)):
            plain = isinstance(value, _PlainList)
            holder = mapping if lazy and name == key and not plain else None
            try:
                tensor = in_memory(source.path, name, value.array if plain else value, holder, key)
            except SessInitError:
                if name == key_text(key):
                    raise
                others.append(name)  # nested settings, as in what torch.load returns
                continue
            entry = source.add(name, tensor)
            source.addresses[entry] = address_of(value)
            entry.untyped = plain or type(value) in (int, float)
            if _is_torch(value):
                source.written_by = TORCH
            elif type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
                source.written_by = source.written_by or FLAX
    if others:
        source.notes.append(f"Passed over what is no array: {some(others)}.")


class _PlainList:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _lists_as_arrays(value: Any) -> Any:
    """A regular list is one value. A ragged one, such as Caffe's [weights, biases], is a container."""
    if isinstance(value, (list, tuple)):
        try:
            return _PlainList(as_array(value))
        except (TypeError, ValueError):
            pass
    return value
