"""Nested lists, tuples and dicts, as Keras passes them around."""

from collections.abc import Callable, Mapping
from typing import Any


def flatten(nest: object) -> list[Any]:
    """The leaves. A dict's come in the order of its keys, as with `tf.nest`."""
    if isinstance(nest, Mapping):
        return flatten([nest[key] for key in sorted(nest, key=str)])
    return [leaf for item in nest for leaf in flatten(item)] if isinstance(nest, (list, tuple)) else [nest]


def map_leaves(function: Callable[[Any], object], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    if not isinstance(nest, (list, tuple)):
        return function(nest)
    items = [map_leaves(function, item) for item in nest]
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
