"""What is needed of a remote file system, from fsspec or from tf.io.gfile."""

import contextlib
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from sessinit.core import urls
from sessinit.core.errors import file_error
from sessinit.core.limits import MIB

T = TypeVar("T")
_TRIES = 5
_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "generation", "created")


class Stat(NamedTuple):
    is_file: bool
    size: int | None = None
    version: object = None  # changes with the content, where the store says so


class Store(Protocol):
    connections: int  # how many ranges are worth fetching at once

    def stat(self, path: str) -> Stat | None:
        """None if there is no such file or folder."""

    def names(self, folder: str) -> list[str]: ...
    def has_ranges(self, path: str, size: int) -> bool: ...
    def read(self, path: str, start: int, stop: int) -> bytes: ...
    def stream(self, path: str) -> Iterator[bytes]: ...
    def create(self, path: str) -> BinaryIO: ...
    def make_folder(self, path: str) -> None: ...
    def replace(self, source: str, destination: str) -> None: ...
    def remove(self, path: str) -> None: ...


def retrying(action: Callable[[], T]) -> T:
    """Connections drop. A refusal is final."""
    for attempt in range(_TRIES - 1):
        try:
            return action()
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            if getattr(error, "status", None) in (400, 401, 403, 404) or hasattr(error, "error_code"):
                raise
            time.sleep(0.05 * 3**attempt)
    return action()


class Gfile:
    """Its file systems buffer far ahead, so reads go one after the other."""

    connections = 1

    def __init__(self) -> None:
        import tensorflow as tf

        self._gfile, self._not_found = tf.io.gfile, tf.errors.NotFoundError
        self._reader = functools.lru_cache(maxsize=1)(lambda path: tf.io.gfile.GFile(path, "rb"))

    def stat(self, path: str) -> Stat | None:
        # On ram://, isdir is true for any path that begins another's name, so ask the file itself.
        with contextlib.suppress(self._not_found):
            is_folder = self._gfile.isdir(path)
            if self._gfile.exists(path) and not (is_folder and not self._has_content(path)):
                status = self._gfile.stat(path)
                return Stat(True, status.length, status.mtime_nsec)
            return Stat(False) if is_folder and self.names(path) else None
        return None

    def _has_content(self, path: str) -> bool:
        with contextlib.suppress(Exception):
            return len(self._gfile.GFile(path, "rb").read(1)) > 0
        return False

    def names(self, folder: str) -> list[str]:
        try:
            names = {name.strip("/").split("/")[0] for name in self._gfile.listdir(folder)} - {""}
        except self._not_found:
            return []
        if folder.startswith("ram://"):  # which also lists whatever merely begins like the folder
            paths = {name: f"{folder.removesuffix('/')}/{name}" for name in names}
            return [name for name, path in paths.items() if self._gfile.exists(path) or self._gfile.isdir(path)]
        return list(names)

    def has_ranges(self, path: str, size: int) -> bool:
        return True

    def read(self, path: str, start: int, stop: int) -> bytes:
        reader = self._reader(path)
        reader.seek(start)
        return bytes(reader.read(stop - start))

    def stream(self, path: str) -> Iterator[bytes]:
        return iter(functools.partial(self._gfile.GFile(path, "rb").read, MIB), b"")

    def create(self, path: str) -> BinaryIO:
        return self._gfile.GFile(path, "wb")

    def make_folder(self, path: str) -> None:
        self._gfile.makedirs(path)

    def replace(self, source: str, destination: str) -> None:
        self._gfile.rename(source, destination, overwrite=True)

    def remove(self, path: str) -> None:
        self._gfile.remove(path)


class Fsspec:
    connections = 16

    def __init__(self, path: str, **options: object) -> None:
        import fsspec

        self._system = fsspec.core.url_to_fs(urls.for_request(path), **options)[0]

    def stat(self, path: str) -> Stat | None:
        try:
            info = retrying(lambda: self._info(urls.for_request(path)))
        except FileNotFoundError:
            return None
        version = [info[key] for key in _VERSION_KEYS if info.get(key) is not None]
        return Stat(info["type"] != "directory", info.get("size"), version)

    def _info(self, url: str) -> dict:
        self._system.invalidate_cache()
        return self._system.info(url)

    def names(self, folder: str) -> list[str]:
        status = self.stat(folder)
        if status is None or status.is_file:
            return []
        listed = retrying(lambda: self._system.ls(urls.for_request(folder.rstrip("/") + "/"), detail=False))
        return list({path.rstrip("/").rpartition("/")[2] for path in listed if not path.endswith(folder[-200:] + "/")})

    def has_ranges(self, path: str, size: int) -> bool:
        return True

    def read(self, path: str, start: int, stop: int) -> bytes:
        return self._system.cat_file(urls.for_request(path), start=start, end=stop)

    def stream(self, path: str) -> Iterator[bytes]:
        with self._system.open(urls.for_request(path), "rb") as stream:
            yield from iter(functools.partial(stream.read, MIB), b"")

    def create(self, path: str) -> BinaryIO:
        return self._system.open(path, "wb")

    def make_folder(self, path: str) -> None:
        self._system.makedirs(path, exist_ok=True)

    def replace(self, source: str, destination: str) -> None:
        self._system.mv(source, destination)

    def remove(self, path: str) -> None:
        self._system.rm_file(path)


class Web(Fsspec):
    def __init__(self, path: str) -> None:
        import aiohttp

        timeout = aiohttp.ClientTimeout(total=None, sock_connect=20, sock_read=30)
        super().__init__(path, client_kwargs={"timeout": timeout, "headers": {"Accept-Encoding": "identity"}})

    def _info(self, url: str) -> dict:
        try:
            info = self._system.info(url)
        except FileNotFoundError as error:  # which fsspec makes of any failure
            if error.__cause__ is None or getattr(error.__cause__, "status", None) in (404, 410):
                raise
            raise error.__cause__ from None
        is_index = info.get("mimetype") == "text/html" and info.get("url", "").endswith("/")
        return {**info, "type": "directory" if is_index else "file"}

    def _open(self, path: str, **options: object) -> BinaryIO:
        return self._system.open(urls.for_request(path), "rb", block_size=0, size=1, **options)

    def has_ranges(self, path: str, size: int) -> bool:
        with self._open(path, headers={"Range": "bytes=0-0"}) as stream:
            return len(stream.read(2) + stream.read(2)) == 1

    def stream(self, path: str) -> Iterator[bytes]:
        with self._open(path) as stream:
            yield from iter(functools.partial(stream.read, MIB), b"")


def store_for(path: str) -> Store:
    scheme, cause = path.partition("://")[0].lower(), ""
    try:
        if scheme != "ram":
            return Web(path) if scheme in ("http", "https") else Fsspec(path)
    except (ImportError, ValueError) as error:
        cause = str(error)
    import tensorflow as tf

    if scheme == "ram" or (scheme in tf.io.gfile.get_registered_schemes() and not scheme.startswith("http")):
        return Gfile()
    if scheme in _PACKAGES or not importlib.util.find_spec("fsspec"):
        command = f"pip install fsspec {_PACKAGES.get(scheme, '')}".strip()
        raise file_error(path, f"cannot be read: {scheme}:// needs a plug-in", f"Install it with: {command}")
    raise file_error(path, f"cannot be read: {cause}", f"pip install the fsspec plug-in for {scheme}://.")
