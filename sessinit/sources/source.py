"""An open weight file: its listing, and a way to read each entry."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from sessinit.core import limits, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, damaged
from sessinit.core.stored import Listing
from sessinit.sources.files import File
from sessinit.sources.tensors import Tensor

# What bytes that break a format's rules make a parser raise.
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    EOFError,
    OSError,
    RuntimeError,
    struct.error,
)


@contextlib.contextmanager
def parsing(path: str, what: str) -> Iterator[None]:
    try:
        yield
    except SessInitError:
        raise
    except _PARSE_ERRORS as error:
        raise damaged(path, f"{what} is malformed ({str(error)[:200] or type(error).__name__})") from error


@dataclass
class Source(Listing):
    tensors: dict[str, Tensor] = field(default_factory=dict)
    assets: dict[str, Tensor] = field(default_factory=dict)  # files for a layer, such as a vocabulary, as bytes
    unread: dict[Entry, int] = field(default_factory=dict)  # read late from a session's variable of this identity
    addresses: dict[Entry, int] = field(default_factory=dict)  # read late from the caller's memory at this address
    needs_a_model: str = ""  # why its tensors, read one by one, are not yet the weights
    files: list[File] = field(default_factory=list)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def open(self, path: str) -> File:
        self.files.append(self.cleanup.enter_context(File(path)))
        return self.files[-1]

    def adopt(self, other: Source) -> None:
        """Keep another source open, and watch its files, for as long as this one is."""
        self.cleanup.enter_context(other)
        self.files += other.files
        self.warnings += [warning for warning in other.warnings if warning not in self.warnings]

    def fetch(self, entries: Iterable[Entry], advance: Callable[[int], object] = lambda count: None) -> None:
        """Get these entries' bytes from remote files, all at once."""
        ranges: dict[File, list[tuple[int, int]]] = {}
        for entry in entries:
            for span in self.tensors[entry.name].spans():
                ranges.setdefault(span.file, []).append(span.extent)
        for file, wanted in ranges.items():
            file.fetch(wanted, advance)

    @property
    def is_remote(self) -> bool:
        return any(file.mirror for file in self.files)

    def add(self, name: str, tensor: Tensor) -> Entry:
        if name in self.entries:
            raise SessInitError(f"{self.path}: two stored tensors are called {name!r}. Save it with distinct names.")
        limits.require(self.path, "number of entries", len(self.entries) + 1, limits.ENTRIES)
        self.tensors[name] = tensor
        entry = self.entries[name] = Entry(name, tensor.shape, tensor.dtype, label=roles.bare(name))
        return entry

    def add_asset(self, name: str, tensor: Tensor) -> Entry:
        """An asset is no weight, so it is not listed among the entries. Layers of one name each keep their own."""
        unique = name if name not in self.assets and name not in self.tensors else f"{name}#{len(self.assets)}"
        self.assets[unique] = tensor
        return Entry(unique, tensor.shape, tensor.dtype, roles.STATE, name)

    def read(self, name: str) -> np.ndarray:
        if self.needs_a_model:
            raise SessInitError(f"{self.path}: {self.needs_a_model}")
        return self.tensors[name].read()

    def value_of(self, entry: Entry) -> np.ndarray:
        return (self.tensors.get(entry.name) or self.assets[entry.name]).read()

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()

    def close(self) -> None:
        self.cleanup.close()
        self.tensors, self.assets = {}, {}  # a report keeps the listing, and should not keep the values alive with it

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
