"""Object stores and other file systems, through fsspec."""

import contextlib
import errno
import functools
from collections.abc import Iterator
from typing import Any, BinaryIO

from sessinit.core import urls
from sessinit.core.limits import MIB
from sessinit.sources.remote import store
from sessinit.sources.remote.store import Stat, Store

PLUG_INS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "LastModified", "last_modified", "mtime", "generation", "created")


class Fsspec(Store):
    connections = 16

    def __init__(self, path: str) -> None:
        import fsspec

        self._system = fsspec.core.url_to_fs(urls.for_request(path))[0]
        self._moves_by_pattern = type(self._system).mv is fsspec.AbstractFileSystem.mv

    def _ask(self, method: str, path: str, **options: object) -> Any:
        self._system.invalidate_cache()
        return getattr(self._system, method)(urls.for_request(path), **options)

    def stat(self, path: str) -> Stat | None:
        try:
            info = self._ask("info", path)
        except FileNotFoundError:
            return None
        version = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), None)
        return Stat(info["type"] != "directory", info.get("size"), version)

    def names(self, folder: str) -> list[str]:
        status = self.stat(folder)
        if status is None or status.is_file:
            return []
        listed = self._ask("ls", folder.rstrip("/") + "/", detail=False)
        return list({path.rstrip("/").rpartition("/")[2] for path in listed if not path.endswith(folder[-200:] + "/")})

    def read(self, path: str, status: Stat, start: int, stop: int) -> Iterator[bytes]:
        data = self._system.cat_file(urls.for_request(path), start=start, end=stop)
        if len(data) > stop - start:
            raise store.Final("the store sent more than the range that was asked for")
        yield data

    def stream(self, path: str, status: Stat) -> Iterator[bytes]:
        with self._system.open(urls.for_request(path), "rb") as stream:
            yield from iter(functools.partial(stream.read, MIB), b"")

    def create(self, path: str) -> BinaryIO:
        return self._system.open(urls.for_request(path), "wb")

    def make_folder(self, path: str) -> None:
        # makedirs would also create a bucket that is not there, as after a typing mistake.
        if self._ask("exists", "/".join(path.split("/")[:3]) + "/"):
            self._system.makedirs(urls.for_request(path), exist_ok=True)

    def replace(self, source: str, destination: str) -> None:
        source, destination = urls.for_request(source), urls.for_request(destination)
        if self._moves_by_pattern:  # fsspec's own mv is a copy too, but reads brackets as a glob
            self._system.cp_file(source, destination)
            self._system.rm_file(source)
        else:
            self._system.mv(source, destination)

    def remove(self, path: str) -> None:
        self._system.rm_file(urls.for_request(path))


class S3(Fsspec):
    """s3fs's cat_file can neither name the version that it wants nor tell how fast the bytes come."""

    def _ask(self, method: str, path: str, **options: object) -> Any:
        with self._in_time():
            return super()._ask(method, path, timeout=2 * store.SILENT_SECONDS, **options)

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        from fsspec.exceptions import FSTimeoutError

        try:
            yield
        except FSTimeoutError:
            raise store.silence() from None

    def read(self, path: str, status: Stat, start: int, stop: int) -> Iterator[bytes]:
        from fsspec.asyn import sync

        system, seconds = self._system, store.SILENT_SECONDS
        bucket, key, version = system.split_path(urls.for_request(path))
        wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **system.req_kw}
        if version:
            wanted["VersionId"] = version
        elif isinstance(status.version, str):
            wanted["IfMatch"] = status.version
        with self._in_time():
            try:
                answer = system.call_s3("get_object", timeout=seconds, **wanted)
            except OSError as error:
                if error.errno == errno.EINVAL and "PreconditionFailed" in str(error.__cause__):
                    raise store.Changed from None
                raise
            body = answer["Body"]
            try:
                if answer.get("ETag", status.version) != status.version or answer["ContentLength"] != stop - start:
                    raise store.Changed
                chunks = iter(lambda: sync(system.loop, body.read, MIB, timeout=seconds), b"")
                yield from store.at_least_trickling(chunks)
            finally:
                system.loop.call_soon_threadsafe(body.close)
