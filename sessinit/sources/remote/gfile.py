"""TensorFlow's file systems, for the schemes that fsspec does not serve, such as ram://.

This is the one module of `sources` that imports a framework. It is itself imported only for such a path.
"""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import tensorflow as tf

from sessinit.core.limits import MIB
from sessinit.sources.remote.store import Stat, Store

gfile = tf.io.gfile


def serves(scheme: str) -> bool:
    return scheme in gfile.get_registered_schemes()


class Gfile(Store):
    """Its file systems buffer far ahead, so reads go one after the other."""

    connections = 1

    def __init__(self) -> None:
        self._reader = functools.lru_cache(maxsize=1)(lambda path: gfile.GFile(path, "rb"))

    def stat(self, path: str) -> Stat | None:
        # On ram://, isdir is true for any path that begins another's name, so ask the file itself.
        with contextlib.suppress(tf.errors.NotFoundError):
            is_folder = gfile.isdir(path)
            if gfile.exists(path) and not (is_folder and not self._has_content(path)):
                status = gfile.stat(path)
                return Stat(True, status.length, status.mtime_nsec)
            return Stat(False) if is_folder and self.names(path) else None
        return None

    def _has_content(self, path: str) -> bool:
        with contextlib.suppress(Exception):
            return len(gfile.GFile(path, "rb").read(1)) > 0
        return False

    def names(self, folder: str) -> list[str]:
        try:
            names = {name.strip("/").split("/")[0] for name in gfile.listdir(folder)} - {""}
        except tf.errors.NotFoundError:
            return []
        if folder.startswith("ram://"):  # which also lists whatever merely begins like the folder
            paths = {name: f"{folder.removesuffix('/')}/{name}" for name in names}
            return [name for name, path in paths.items() if gfile.exists(path) or gfile.isdir(path)]
        return list(names)

    def read(self, path: str, status: Stat, start: int, stop: int) -> Iterator[bytes]:
        reader = self._reader(path)
        reader.seek(start)
        yield bytes(reader.read(stop - start))

    def stream(self, path: str, status: Stat) -> Iterator[bytes]:
        return iter(functools.partial(gfile.GFile(path, "rb").read, MIB), b"")

    def create(self, path: str) -> BinaryIO:
        return cast(BinaryIO, _OutputFile(path))

    def make_folder(self, path: str) -> None:
        gfile.makedirs(path)

    def replace(self, source: str, destination: str) -> None:
        gfile.rename(source, destination, overwrite=True)

    def remove(self, path: str) -> None:
        gfile.remove(path)


class _OutputFile(io.RawIOBase):
    """A GFile takes only bytes, is created at its first write, and claims to seek while writing but cannot."""

    def __init__(self, path: str) -> None:
        self._file = gfile.GFile(path, "wb")
        self._file.write(b"")

    def write(self, data: Any) -> int:
        self._file.write(bytes(data))
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()
