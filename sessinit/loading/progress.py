"""The progress bar."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from sessinit.core.limits import MIB
from sessinit.sources.source import Source

_WORTH_A_BAR = 64 * MIB


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def bar(title: str, total: int, wanted: bool | None) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar by some bytes. Unasked, it shows only where somebody watches."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    if wanted is None and is_open and total >= _WORTH_A_BAR:
        is_shown = _in_notebook() or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
    else:
        is_shown = bool(wanted and is_open and total)
    if not is_shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # its monitor thread would outlive the load

    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with Bar(total=total, desc=title, leave=False, delay=0 if wanted else 0.25, **units) as shown:
        yield shown.update


class _Meter:
    """Finished tensors move the bar. Within a large one, the bytes read so far do."""

    def __init__(self, advance: Callable[[int], object], total: int) -> None:
        self._advance, self._total, self._lock = advance, total, threading.Lock()
        self._finished = self._read = self._shown = 0

    def note(self, finished: int = 0, read: int = 0) -> None:
        with self._lock:
            self._finished, self._read = self._finished + finished, self._read + read
            step = min(max(self._finished, self._read), self._total) - self._shown
            self._shown += step
            if step:
                self._advance(step)


@contextlib.contextmanager
def reading(
    title: str, total: int, wanted: bool | None, sources: Iterable[Source]
) -> Iterator[Callable[[int], object]]:
    """A bar that also follows the reads from these sources. The function that it yields hears of finished bytes."""
    with bar(title, total, wanted) as advance:
        meter = _Meter(advance, total)
        files = [file for source in sources for file in source.files] if wanted or total >= _WORTH_A_BAR else []
        for file in files:
            file.on_read = lambda count: meter.note(read=count)
        try:
            yield meter.note
        finally:
            for file in files:
                file.on_read = None
