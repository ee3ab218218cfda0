"""Where a source comes from, and a source as a mapping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sessinit.core.errors import file_error
from sessinit.sources import structure
from sessinit.sources.files import PathLike
from sessinit.sources.locate import locate
from sessinit.sources.python import in_memory
from sessinit.sources.source import Source


class Origin(Protocol):
    """Whatever a source can be opened from, any number of times: a file, a dict, a live model, an average."""

    def open(self) -> Source:
        """A newly opened source, for the caller to close."""


@dataclass(frozen=True)
class InMemory:
    values: Mapping[str, object]

    def open(self) -> Source:
        source = Source("<dict>", "mapping")
        in_memory.read(source, self.values)
        structure.infer(source)
        return source


class Weights(Mapping[str, np.ndarray]):
    """Stored names and their values. Each value is read, and checked, when it is asked for."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._source: Source | None = None
        self._closed = False

    @property
    def _opened(self) -> Source:
        if self._source is None:
            self._source = self.origin.open()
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

    def __reduce__(self) -> tuple[type, tuple[Origin]]:
        return Weights, (self.origin,)

    def close(self) -> None:
        self._closed = True
        if self._source:
            self._source.close()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def origin_of(given: PathLike | Mapping[str, object]) -> Origin:
    if isinstance(given, Weights):
        return given.origin
    if isinstance(given, Mapping):
        return InMemory(dict(given) if isinstance(given, dict) else given)
    return locate(given)


def open_weights(path: PathLike | Mapping[str, object]) -> Weights:
    """Open any weight file, folder, URL or mapping as a lazy, read-only mapping of names to NumPy arrays.

    Args:
        path: What to open. Close the result, or use it in a `with` block.

    >>> save_checkpoint_vars({"w": np.ones(2, "float32")}, "model.npz")
    >>> with open_weights("model.npz") as weights:
    ...     weights["w"].shape
    (2,)
    """
    weights = Weights(origin_of(path))
    len(weights)  # a damaged file should fail here, not at first use
    return weights
