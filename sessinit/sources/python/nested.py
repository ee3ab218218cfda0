"""Nested containers as flat names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sessinit.core import limits
from sessinit.sources.python.unpickle import as_text


def key_text(key: Any) -> str:
    if isinstance(key, (str, bytes)):
        return as_text(key)
    if isinstance(key, np.ndarray) and key.shape == ():
        return key_text(key.item())
    return str(key) if isinstance(key, (int, float, tuple)) or key is None else ""


def flatten(
    path: str, root: Any, convert: Callable[[Any], Any], name: str = "", most: int = limits.ENTRIES * 4
) -> Iterator[tuple[str, Any]]:
    """Each leaf with its keys joined by "/". `convert` sees every object first, and may replace it.

    Shared containers can multiply a few bytes into endless paths, so a file bounds the visits with `most`.
    """
    visits = 0

    def visit(name: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        visits += 1
        limits.require(path, "number of entries", visits, most)
        limits.require(path, "nesting depth", len(parents), limits.DEPTH)
        if id(value) in parents:
            return
        inner = (*parents, id(value))
        value = convert(value)
        if isinstance(value, (Mapping, list, tuple)):
            for index, (key, item) in enumerate(value.items() if isinstance(value, Mapping) else enumerate(value)):
                text = key_text(key if isinstance(key, (str, tuple)) else convert(key))
                text = text if text or isinstance(key, (str, bytes)) else f"#{index}"  # an object as a key
                yield from visit(f"{name}/{text}" if name else text, item, inner)
        else:
            yield name, value

    return visit(name, root, ())


def visits_for(pickle_bytes: int) -> int:
    return min(limits.ENTRIES * 4, 20_000 + pickle_bytes)
