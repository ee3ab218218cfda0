"""Formats that other packages add through the entry point group `sessinit.formats`."""

import functools
import importlib.metadata
import io
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, Protocol

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, damaged
from sessinit.sources.files import Window
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensors import Computed, valid_shape

GROUP = "sessinit.formats"


class Plugin(Protocol):
    """What an entry point names, usually a module."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is of this format."""

    def tensors(self, stream: BinaryIO) -> Iterable[tuple[str, Sequence[int], str, Callable[[], np.ndarray]]]:
        """Each tensor's name, shape and dtype, and a function that reads it from the stream."""


def installed() -> dict[str, Plugin]:
    found = {}
    for point in importlib.metadata.entry_points(group=GROUP):
        try:
            found[point.name] = point.load()
        except Exception as error:
            raise SessInitError(
                f"The plug-in for {point.name} files does not import: {error!r}. Mend or uninstall it."
            ) from error
    return found


def read(plugin: Plugin, source: Source, path: str) -> None:
    lock = threading.Lock()  # all its functions share one stream

    def checked(name: str, shape: tuple[int, ...], dtype: str, get: Callable[[], np.ndarray]) -> np.ndarray:
        with lock, parsing(path, f"'{name}'"):
            value = np.asarray(get())
        if value.shape != shape or dtypes.from_numpy(value.dtype) != dtype:
            raise damaged(path, f"'{name}' is listed as {dtype} {shape}, and read as {value.dtype} {value.shape}")
        return value

    for name, sizes, dtype, get in plugin.tensors(io.BufferedReader(Window(source.open(path)))):
        shape = valid_shape(path, name, sizes)
        source.add(name, Computed(shape, str(dtype), functools.partial(checked, name, shape, str(dtype), get)))
