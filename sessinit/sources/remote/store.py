"""The interface of a remote file system, and the rules for waiting on one."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from sessinit.core.errors import SessInitError

T = TypeVar("T")
SILENT_SECONDS = 20.0  # a request that times out is made once more
SLOW_SECONDS, SLOW_BYTES_A_SECOND = 30.0, 1024
TRIES = 5


class Stat(NamedTuple):
    is_file: bool
    size: int | None = None
    version: object = None  # changes with the content, where the store says so


class Final(OSError):
    """A failure that another try would not mend."""


class Changed(Final):
    """The bytes are of another version of the file than its `Stat`."""


class Store(Protocol):
    connections: int  # how many ranges are worth fetching at once

    def stat(self, path: str) -> Stat | None:
        """None if there is no such file or folder."""

    def has_ranges(self, path: str) -> bool:
        """Whether `read` works. Otherwise the whole file comes from `stream`."""
        return True

    def names(self, folder: str) -> list[str]: ...
    def read(self, path: str, status: Stat, start: int, stop: int) -> Iterator[bytes]: ...
    def stream(self, path: str, status: Stat) -> Iterator[bytes]: ...
    def create(self, path: str) -> BinaryIO: ...
    def make_folder(self, path: str) -> None: ...
    def replace(self, source: str, destination: str) -> None: ...
    def remove(self, path: str) -> None: ...


def retrying(transfer: Callable[[], T]) -> T:
    """Clients try a request again, but not a transfer that breaks off midway."""
    has_timed_out = False
    for attempt in range(TRIES - 1):
        try:
            return transfer()
        except (Final, FileNotFoundError, PermissionError, SessInitError):
            raise
        except TimeoutError:
            if has_timed_out:
                raise
            has_timed_out = True
        except Exception:
            time.sleep(0.05 * 3**attempt)
    return transfer()


def at_least_trickling(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The chunks, unless they come too slowly to be worth waiting for."""
    began, count = time.monotonic(), 0
    for chunk in chunks:
        count += len(chunk)
        if count >= SLOW_SECONDS * SLOW_BYTES_A_SECOND:
            began, count = time.monotonic(), 0
        elif time.monotonic() - began > SLOW_SECONDS:
            raise Final("the server sends less than 1 KiB a second")
        yield chunk


def silence() -> TimeoutError:
    return TimeoutError(f"the server was silent for {SILENT_SECONDS:g} s")
