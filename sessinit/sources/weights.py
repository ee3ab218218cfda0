"""A weight file as a mapping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sessinit.core.errors import file_error
from sessinit.sources.locate import Location, locate
from sessinit.sources.python import mapping
from sessinit.sources.source import Source


class Weights(Mapping[str, np.ndarray]):
    """Stored names and their values. Each value is read, and checked, when it is asked for."""

    def __init__(self, location: Location | Mapping) -> None:
        self._origin = location
        self._source: Source | None = None
        self._closed = False

    @property
    def _opened(self) -> Source:
        if self._source is None:
            self._source = source_of(self)
        return self._source

    def __getitem__(self, name: str) -> np.ndarray:
        if self._closed:
            raise file_error(self._opened.path, "is closed", "Read inside the with block, or open it again.")
        value = self._opened.read(name)
        self._opened.require_unchanged()
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._opened.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened.entries)

    def __len__(self) -> int:
        return len(self._opened.entries)

    def __repr__(self) -> str:
        return f"<Weights: {len(self):,} entries in {self._opened.path!r}>"

    def __reduce__(self) -> tuple:
        return Weights, (self._origin,)

    def close(self) -> None:
        self._closed = True
        if self._source:
            self._source.close()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def source_of(weights: Mapping) -> Source:
    """A newly opened source, for the caller to close."""
    origin = weights._origin if isinstance(weights, Weights) else weights
    if isinstance(origin, Location):
        return origin.open()
    if isinstance(origin, Weights):
        return source_of(origin)
    source = Source("<dict>", "mapping")
    mapping.read(source, origin)
    return source


def open_weights(path: Any) -> Weights:
    """Open any weight file, folder, hf:// address or mapping as a lazy, read-only mapping of NumPy arrays."""
    weights = Weights(path if isinstance(path, Mapping) else locate(path))
    len(weights)  # a damaged file should fail here, not at first use
    return weights
