"""Python values as JSON, with their arrays kept apart. Numbers, lists, strings and None stand for themselves, and
anything else is an object whose first key says what it is."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError
from sessinit.sources import safetensors


def is_storable(array: np.ndarray) -> bool:
    return array.dtype.name in safetensors.DTYPES.values()


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, str] = {}

    def store(self, array: np.ndarray, name: str) -> str:
        """The name that the array is stored under. One that comes twice is stored once."""
        if id(array) not in self._names:
            while name in self.arrays:
                name += "'"
            self._names[id(array)], self.arrays[name] = name, array
        return self._names[id(array)]

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic) and not isinstance(value, (str, bytes)):
            return {"number": self.encode(value.item(), name), "dtype": value.dtype.name}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(k, name), self.encode(v, f"{name}/{k}")] for k, v in value.items()]}
        if isinstance(value, complex):
            return {"complex": self.encode([value.real, value.imag], name)}
        if not hasattr(value, "__array__"):
            raise SessInitError(
                f"{name} is a {type(value).__name__}, which a save cannot hold. Use numbers, strings, bytes, None and "
                "arrays, in lists, tuples and dicts."
            )
        array = np.asarray(value)
        if is_storable(array):
            return {"tensor": self.store(array, name)}
        return {
            "array": self.encode(array.ravel().tolist(), name),
            "dtype": array.dtype.str,
            "shape": list(array.shape),
        }


def decode(value: Any, read: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()))
    content = decode(content, read)
    makers: dict[str, Callable[[Any], object]] = {
        "number": lambda number: dtypes.to_numpy(value["dtype"]).type(number),
        "float": float,
        "bytes": base64.b64decode,
        "tuple": tuple,
        "dict": dict,
        "complex": lambda pair: complex(*pair),
        "tensor": read,
        "array": lambda items: np.array(items, value["dtype"]).reshape(value["shape"]),
    }
    return makers[kind](content)
