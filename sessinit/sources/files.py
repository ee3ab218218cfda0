"""Literal paths, local or remote."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from sessinit.core import limits, urls
from sessinit.core.errors import SessInitError, damaged, file_error, raise_alone
from sessinit.core.text import decode_text
from sessinit.sources import unsupported
from sessinit.sources.remote.fsspec_stores import PLUG_INS, S3, Fsspec
from sessinit.sources.remote.mirror import Mirror
from sessinit.sources.remote.store import Changed, Stat, Store

PathLike = str | os.PathLike

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ONE_SLASH = re.compile(r"(https?|s3|gs|hf):/(?!/)")
_CHUNK = 8 * limits.MIB
# What was fetched to recognise a remote file waits here for the load that follows.
_sniffed: dict[str, Mirror] = {}
_MOST_SNIFFED = 4


class Forbidden(SessInitError):
    """A store denies access. S3 and others say that of an absent file too, unless one may list its folder."""


def as_path(path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise SessInitError(f"Expected a path (str or os.PathLike), not {type(path).__name__}.")
    text = os.fsdecode(path).removeprefix("file://")
    if "\0" in text:
        raise file_error(text, "a path cannot hold a NUL character")
    if found := _ONE_SLASH.match(text):  # the rest is not quoted, since it may hold a secret
        cause = "is an address with one slash after its scheme, as pathlib makes it"
        raise file_error(f"{found[0]}...", cause, f"Pass it as a string that begins with {found[0]}/.")
    return urls.as_path(text) if is_remote(text) else os.path.expanduser(text)


def anchored(path: str) -> str:
    """The path in a form that means the same after a change of the working directory."""
    return path if is_remote(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path)


def as_before(path: str, anchor: str) -> str:
    """The path as the user wrote it while that still means the same, and otherwise its `anchored` form."""
    with contextlib.suppress(FileNotFoundError):  # the working directory is gone
        return path if anchored(path) == anchor else anchor
    return anchor


def is_remote(path: str) -> bool:
    return bool(_SCHEME.match(path))


@contextlib.contextmanager
def reporting(path: str, action: str = "read") -> Iterator[None]:
    """Turn a file system's refusal into our error. Remote ones raise errors of all kinds, which may quote a secret."""
    try:
        yield
    except SessInitError:
        raise
    except Changed:
        raise_alone(_changed(path))
    except Exception as error:
        if not isinstance(error, OSError) and not is_remote(path):
            raise
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if not is_remote(path):
            raise file_error(
                path, f"cannot be {action}: {cause}", "Check the path, its permissions and the disk."
            ) from error
        cause = f"cannot be {action}: {urls.without_secrets_of(path, cause)}"
        ours = file_error(path, cause, "Check the path, its permissions and the network.")
        raise_alone(Forbidden(str(ours)) if isinstance(error, PermissionError) else ours)


def _changed(path: str) -> SessInitError:
    return file_error(path, "changed while it was being read", "Let its writer finish, then load again.")


def join(folder: str, *names: str) -> str:
    if is_remote(folder):
        return functools.reduce(urls.with_name, names, folder.removesuffix("/"))
    return os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    if is_remote(path):
        folder = path.rpartition("/")[0]
        return (folder + "/" if folder.endswith(":/") else folder), urls.last_name(path)
    return os.path.split(path)


def require_within(path: str, name: str) -> str:
    """`name`, if that file lies in the folder of `path`. A link counts, since a hub cache is made of links."""
    if re.match(r"[/\\]|[A-Za-z][\w+.-]*:", name) or ".." in re.split(r"[/\\]", name) or "\0" in name:
        raise file_error(path, f"names the shard '{name}', outside its folder", "Keep shards beside their index.")
    return name


def beside(path: str, name: str) -> str:
    return join(split(path)[0], *require_within(path, name).split("\\"))


def store_for(path: str) -> Store:
    if urls.is_web(path):
        from sessinit.sources.remote.web import Web  # importing requests takes longer than a small local load

        return Web()
    scheme = path.partition("://")[0].lower()
    try:
        return S3(path) if PLUG_INS.get(scheme) == "s3fs" else Fsspec(path)
    except (ImportError, ValueError) as error:
        cause = urls.without_secrets_of(path, str(error))
    with contextlib.suppress(ImportError):
        from sessinit.sources.remote import gfile

        if gfile.serves(scheme):  # what TensorFlow's own loaders read needs no plug-in
            return gfile.Gfile()
    plug_in = PLUG_INS.get(scheme, f"and its plug-in for {scheme}://")
    raise file_error(path, f"cannot be read: {cause}", f"It needs: pip install fsspec {plug_in}")


def _stat(path: str) -> Stat | None:
    with reporting(path):
        return store_for(path).stat(path)


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    status = _stat(path)
    return status is not None and status.is_file


def is_available(path: str) -> bool:
    """`is_file` for a neighbour that a load can do without. A signed address, for one, opens no other file."""
    try:
        return is_file(path)
    except Forbidden:
        return False


def is_empty(path: str) -> bool:
    with File(path) as file:
        return not file.size


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    status = _stat(path)
    return status is not None and not status.is_file


def names_in(folder: str) -> list[str]:
    """The folder's own entries, or none if it is no folder."""
    with reporting(folder):
        if is_remote(folder):
            return [] if folder.endswith("://") and folder != "ram://" else sorted(store_for(folder).names(folder))
        return sorted(os.listdir(folder or ".")) if os.path.isdir(folder or ".") else []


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


def open_for_writing(path: str) -> BinaryIO:
    return store_for(path).create(path) if is_remote(path) else open(path, "xb")


def make_folder(path: str) -> None:
    if is_remote(path):
        store_for(path).make_folder(path)
    elif path:
        os.makedirs(path, exist_ok=True)


def replace(source: str, destination: str) -> None:
    (store_for(source).replace if is_remote(source) else os.replace)(source, destination)


def remove(path: str) -> None:
    if is_file(path):
        (store_for(path).remove if is_remote(path) else os.remove)(path)


def _mirror_of(path: str) -> Mirror:
    status, earlier = _stat(path), _sniffed.pop(path, None)
    if status is None or not status.is_file:
        raise file_error(path, "no such file")
    return earlier if earlier and earlier.status == status else Mirror(store_for(path), path, status)


class File:
    """An open file that several threads can read at any offset."""

    def __init__(self, path: str, stream: BinaryIO | None = None) -> None:
        self.path = path
        self._lock = threading.Lock()
        self.mirror: Mirror | None = None
        with reporting(path):
            if stream is None and is_remote(path):
                self.mirror = _mirror_of(path)
            elif stream is None and not stat.S_ISREG(os.stat(path).st_mode):
                raise file_error(path, "is not a regular file")
            self._stream = self.mirror.copy if self.mirror else stream or io.FileIO(path)
            self.close = weakref.finalize(self, self._stream.close)
            self._stamp = self._current_stamp()
        self.size = self.mirror.size if self.mirror else self._stamp[0]

    def keep_fetched(self) -> None:
        """Leave what was fetched to whoever opens this file next."""
        if self.mirror and self.close.detach():
            _sniffed[self.path] = self.mirror
            for path in list(_sniffed)[:-_MOST_SNIFFED]:
                _sniffed.pop(path).copy.close()

    def fetch(self, ranges: Iterable[tuple[int, int]], advance: Callable[[int], object] = lambda count: None) -> None:
        """Announce what will be read, so that a remote file can fetch it side by side."""
        if self.mirror:
            with reporting(self.path):
                self.mirror.fetch_all(ranges, advance)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        with reporting(self.path):
            if not (self.mirror.is_unchanged() if self.mirror else self._current_stamp() == self._stamp):
                raise _changed(self.path)

    def placeholder(self) -> SessInitError | None:
        """The error for a Git LFS pointer or an HTML page, if that is what this file is."""
        return unsupported.placeholder(self.path, self.read(0, min(self.size, 256)))

    def damaged(self, cause: str) -> SessInitError:
        return self.placeholder() or damaged(self.path, cause)

    def require(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.damaged(f"it is cut short: {what} needs {offset + size:,} bytes, and there are {self.size:,}")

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
                raise _changed(self.path)
            buffer, offset = buffer[count:], offset + count

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self.mirror:
            return self.mirror.read_into(buffer[:_CHUNK], offset)
        if hasattr(os, "preadv"):
            return os.preadv(self._stream.fileno(), [buffer[:_CHUNK]], offset)
        with self._lock:
            self._stream.seek(offset)
            data = self._stream.read(min(len(buffer), _CHUNK))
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

    def readinto(self, buffer: bytearray | memoryview) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._file.read_into(view, self._start + self._position)
        self._position += len(view)
        return len(view)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)
