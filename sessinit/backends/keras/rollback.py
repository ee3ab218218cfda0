"""Putting a layer back as it was after its own code has run, whatever that code changed in place."""

import contextlib
import types
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from sessinit.backends import frameworks, libraries, variables
from sessinit.backends.keras import layer_internals
from sessinit.core.live import Native

_LIBRARIES = {"tensorflow", *libraries.KERAS, "jax", "jaxlib", "numpy"}
_LIBRARIES |= {"builtins", "threading", "logging", "weakref", "inspect"}


@contextlib.contextmanager
def values_kept(copies: Iterable[Native]) -> Iterator[None]:
    before = [(copy, frameworks.of(copy).copy_of(copy)) for copy in copies]
    try:
        yield
    finally:
        for copy, value in before:
            frameworks.of(copy).set_value(copy, value)


@contextlib.contextmanager
def everything_kept(layer: object) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        seen, queue = {id(layer)}, [layer]
        for obj in queue:
            fresh = {id(inner): inner for inner in _keep(obj, undo) if id(inner) not in seen}
            seen.update(fresh)
            queue += fresh.values()
        yield


def _keep(obj: object, undo: contextlib.ExitStack) -> list[object]:
    """Arrange for one object to be put back. Returns the objects that it holds."""
    if variables.is_variable(obj):
        if variables.unwrap(obj) is not None:
            undo.enter_context(values_kept(variables.plain_variables(obj)))
        return []
    if libraries.is_tensorflow(obj, "MutableHashTable", "DenseHashTable"):
        table: Native = obj
        undo.callback(table._restore_from_tensors, table._serialize_to_tensors())
        return []
    if isinstance(obj, np.ndarray):
        if obj.flags.writeable:
            undo.callback(np.copyto, obj, obj.copy())
        return []
    if libraries.is_tensorflow(obj, "TrackableDataStructure"):
        return [getattr(obj, "__wrapped__", None), getattr(obj, "__dict__", None)]
    if isinstance(obj, (dict, list, set, deque, bytearray)):
        return _keep_contents(obj, undo)
    if isinstance(obj, tuple):
        return list(obj)
    is_theirs = type(obj).__module__.partition(".")[0] in _LIBRARIES and not libraries.is_layer(obj)
    if is_theirs or isinstance(obj, (type, types.ModuleType)) or not hasattr(obj, "__dict__"):
        return []
    undo.callback(_refill, vars(obj), dict, dict(vars(obj)))
    attributes = {**vars(obj), **layer_internals.wrapped_state(obj)}
    return [value for name, value in attributes.items() if not name.endswith("bound_nodes")]


def _keep_contents(obj: dict | list | set | deque | bytearray, undo: contextlib.ExitStack) -> list[object]:
    # The plain type's own methods, since Keras's lists and dicts would track or refuse the change.
    plain = next(
        cls for cls in type(obj).__mro__ if cls.__module__ in ("builtins", "collections") and cls is not object
    )
    undo.callback(_refill, obj, plain, dict(obj) if isinstance(obj, dict) else list(obj))
    return [] if isinstance(obj, bytearray) else list(obj.values() if isinstance(obj, dict) else obj)


def _refill(obj: object, plain: type, contents: object) -> None:
    for method, arguments in (("clear", ()), ("update" if hasattr(plain, "update") else "extend", (contents,))):
        getattr(plain, method)(obj, *arguments)
