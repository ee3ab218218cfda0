"""Literal paths, local or served by tf.io.gfile. TensorFlow is imported only for the latter."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from sessinit.core import limits
from sessinit.core.errors import SessInitError, damaged, file_error
from sessinit.core.text import decode_text

PathLike = str | os.PathLike

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_REMOTE_CHUNK = 8 * limits.MIB


def as_path(path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise SessInitError(f"Expected a path (str or os.PathLike), not {type(path).__name__}.")
    text = os.fsdecode(path)
    if "\0" in text:
        raise file_error(text, "a path cannot hold a NUL character")
    return os.path.expanduser(text.removeprefix("file://"))


def is_remote(path: str) -> bool:
    return bool(_SCHEME.match(path))


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile


@contextlib.contextmanager
def reporting(path: str, action: str = "read") -> Iterator[None]:
    """Turn a file system's refusal into our error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
        elif hasattr(error, "error_code"):  # tf.errors.OpError
            cause = str(error)
        else:
            raise
        raise file_error(
            path, f"cannot be {action}: {cause}", "Check the path, its permissions and the disk."
        ) from error


def join(folder: str, *names: str) -> str:
    if is_remote(folder):
        return "/".join([folder.removesuffix("/"), *names])
    return os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    if is_remote(path):
        folder, _, name = path.rpartition("/")
        return (folder + "/" if folder.endswith(":/") else folder), name
    return os.path.split(path)


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    with reporting(path):
        if not _gfile().exists(path):
            return False
        # On ram://, isdir is true for any path that begins another's name, so ask the file itself.
        with contextlib.suppress(Exception):
            return not _gfile().isdir(path) or len(_gfile().GFile(path, "rb").read(1)) > 0
    return False


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with reporting(path):
        return bool(_gfile().isdir(path)) and bool(names_in(path))


def names_in(folder: str) -> list[str]:
    """The folder's own entries, or none if it is no folder."""
    with reporting(folder):
        if not is_remote(folder):
            return sorted(os.listdir(folder or ".")) if os.path.isdir(folder or ".") else []
        import tensorflow as tf

        try:
            listed = _gfile().listdir(folder)
        except tf.errors.NotFoundError:
            return []
        names = sorted({name.strip("/").split("/")[0] for name in listed} - {""})
        if folder.startswith("ram://"):  # which also lists whatever merely begins like the folder
            return [name for name in names if _gfile().exists(join(folder, name)) or _gfile().isdir(join(folder, name))]
        return names


def require_reachable(folder: str) -> None:
    """A local folder may be absent, but nothing may hide whether it is: neither permissions nor a dangling link."""
    path = os.path.abspath(folder)
    with reporting(folder, "looked into"):
        while not is_remote(folder):
            try:
                os.stat(os.path.join(path, "."))
                return
            except FileNotFoundError:
                if os.path.islink(path):
                    cause = f"cannot be looked into: {path} is a link to {os.readlink(path)}, which does not exist"
                    raise file_error(folder, cause, "Mount or create its target.") from None
                path = os.path.dirname(path)


def open_for_writing(path: str) -> Any:
    return _gfile().GFile(path, "wb") if is_remote(path) else open(path, "xb")


def make_folder(path: str) -> None:
    if is_remote(path):
        _gfile().makedirs(path)
    elif path:
        os.makedirs(path, exist_ok=True)


def replace(source: str, destination: str) -> None:
    if is_remote(source):
        _gfile().rename(source, destination, overwrite=True)
    else:
        os.replace(source, destination)


def remove(path: str) -> None:
    if is_file(path):
        (_gfile().remove if is_remote(path) else os.remove)(path)


class File:
    """An open file that several threads can read at any offset."""

    def __init__(self, path: str, stream: Any = None) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._local = stream is not None or not is_remote(path)
        with reporting(path):
            if self._local and stream is None and not stat.S_ISREG(os.stat(path).st_mode):
                raise file_error(path, "is not a regular file")
            self._stream = stream or (io.FileIO(path) if self._local else _gfile().GFile(path, "rb"))
            self.close = weakref.finalize(self, self._stream.close)
            self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def _current_stamp(self) -> tuple[int, int]:
        if not self._local:
            status = _gfile().stat(self.path)
            return status.length, status.mtime_nsec
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        with reporting(self.path):
            if self._current_stamp() != self._stamp:
                raise self._changed()

    def _changed(self) -> SessInitError:
        return file_error(self.path, "changed while it was being read", "Let its writer finish, then load again.")

    def require(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise damaged(
                self.path,
                f"it is cut short: {what} needs {offset + size:,} bytes, and there are {self.size:,}",
            )

    def read(self, offset: int, size: int, what: str = "its header") -> bytes:
        self.require(offset, size, what)
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_text(self) -> str:
        limits.require(self.path, "size in bytes", self.size, limits.HEADER_BYTES)
        return decode_text(self.read(0, self.size), "surrogateescape")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            try:
                count = self._read_some(buffer, offset)
            except Exception:
                with reporting(self.path):
                    raise
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self._local and hasattr(os, "preadv"):
            return os.preadv(self._stream.fileno(), [buffer[: 1 << 30]], offset)
        with self._lock:
            self._stream.seek(offset)
            data = self._stream.read(min(len(buffer), _REMOTE_CHUNK))
        buffer[: len(data)] = data
        return len(data)

    def __enter__(self) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Window(io.RawIOBase):
    """A stretch of a File as a stream, for parsers that want one. No read can ask for more than is there."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self._file, self._start, self._position = file, start, 0
        self._size = file.size - start if size is None else size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._file.read_into(view, self._start + self._position)
        self._position += len(view)
        return len(view)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)
