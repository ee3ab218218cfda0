"""A local copy of the parts of a remote file that are needed. Each byte is fetched once."""

import bisect
import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator

from sessinit.core.errors import file_error
from sessinit.core.limits import MIB
from sessinit.core.threads import Pool
from sessinit.sources.remote.store import Stat, Store, retrying

Range = tuple[int, int]
_SMALLEST, _LARGEST = 4 << 10, 4 * MIB
_GAP = 1 << 10  # not worth a request of its own


class Mirror:
    def __init__(self, store: Store, path: str, status: Stat) -> None:
        self._store, self._path, self.status = store, path, status
        with self._on_disk():
            self.copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._edges: list[int] = []  # the starts and stops of what is there, in turn
        self._fetching, self._writing = threading.Lock(), threading.Lock()
        self._ahead, self._last_stop = _SMALLEST, -1
        self._is_confirmed = True
        if status.size is None or (status.size > 1 and not store.has_ranges(path)):
            self.size = retrying(self._download)
            self._edges, self._is_confirmed = [0, self.size], False
        else:
            self.size = status.size

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"its temporary copy in {tempfile.gettempdir()} cannot be written: {error.strerror or error}"
            raise file_error(self._path, cause, "Make room there, or set TMPDIR to a folder that has it.") from error

    def _write(self, start: int, chunks: Iterable[bytes]) -> int:
        position = start
        for chunk in chunks:
            with self._writing, self._on_disk():
                self.copy.seek(position)
                rest = memoryview(chunk)
                while rest:
                    rest = rest[self.copy.write(rest) :]
            position += len(chunk)
        return position - start

    def _download(self) -> int:
        size = self._write(0, self._store.stream(self._path, self.status))
        if self.status.size not in (None, size):
            raise OSError("the download ended early")
        return size

    def _absent(self, start: int, stop: int) -> list[Range]:
        if start >= stop:
            return []
        low, high = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, stop)
        points = [*([] if low % 2 else [start]), *self._edges[low:high], *([] if high % 2 else [stop])]
        return [(a, b) for a, b in zip(points[::2], points[1::2], strict=False) if a < b]

    def _fetch(self, piece: Range) -> int:
        start, stop = piece

        def copy() -> None:
            size = self._write(start, self._store.read(self._path, self.status, start, stop))
            if size != stop - start:
                raise OSError(f"{size:,} bytes came where {stop - start:,} were due; it may have changed")

        retrying(copy)
        with self._writing:
            low, high = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, stop)
            self._edges[low:high] = [*([] if low % 2 else [start]), *([] if high % 2 else [stop])]
            self._is_confirmed = False
        return stop - start

    def require(self, start: int, stop: int) -> None:
        """For reads that nobody announced. Those that follow each other fetch further and further ahead."""
        with self._writing:
            if not self._absent(start, stop):
                return
        with self._fetching:
            for first, _ in self._absent(start, stop)[:1]:
                self._ahead = min(2 * self._ahead, _LARGEST) if first == self._last_stop else _SMALLEST
                self._last_stop = min(max(stop, first + self._ahead), self.size)
        self.fetch_all([(start, max(stop, min(self._last_stop, start + _LARGEST)))])

    def fetch_all(self, ranges: Iterable[Range], advance: Callable[[int], object] = lambda count: None) -> None:
        with self._fetching:
            absent = [gap for start, stop in _merged(ranges) for gap in self._absent(start, min(stop, self.size))]
            share = sum(stop - start for start, stop in absent) // (2 * self._store.connections)
            step = min(max(share, 256 << 10), _LARGEST)
            pieces = [(at, min(at + step, stop)) for start, stop in absent for at in range(start, stop, step)]
            pool, is_over = Pool(self._store.connections), threading.Event()

            def fetch(piece: Range) -> int:
                try:
                    return 0 if is_over.is_set() else self._fetch(piece)
                except BaseException:
                    is_over.set()  # or each further piece would wait for a dead server again
                    raise

            try:
                for count in (pool.map if len(pieces) > 1 else map)(fetch, pieces):
                    advance(count)
            finally:
                pool.shutdown(cancel_futures=True)

    def read_into(self, buffer: memoryview, start: int) -> int:
        self.require(start, min(start + len(buffer), self.size))
        with self._writing:
            self.copy.seek(start)
            return self.copy.readinto(buffer) or 0

    def is_unchanged(self) -> bool:
        """Whether all that was fetched is of one version. Once that is so, the store is no longer needed."""
        self._is_confirmed = self._is_confirmed or self._store.stat(self._path) == self.status
        return self._is_confirmed


def _merged(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + _GAP:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged
