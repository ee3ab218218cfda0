"""Postponing signals during a framework's C code, which may lose a KeyboardInterrupt or disguise it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1") if hasattr(signal, name)]
_deliveries: list[Callable[[], None]] = []  # one for each open block of the main thread


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """The handlers of signals that arrive in the block run at its end."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs them
        yield
        return
    handlers = {number: handler for number in _STOPPING if callable(handler := signal.getsignal(number))}
    arrived: list[tuple[int, FrameType | None]] = []

    def run_handlers() -> None:
        while arrived:
            number, frame = arrived.pop(0)
            handlers[number](number, frame)

    try:
        _deliveries.append(run_handlers)
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        _deliveries.pop()
        with contextlib.ExitStack() as restore:  # all of them, even if one that is back raises at once
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, handler)
        run_handlers()


def deliver() -> None:
    """Run the postponed handlers now. Long work calls this wherever it is safe to stop."""
    if threading.current_thread() is threading.main_thread():
        for run_handlers in reversed(_deliveries):
            run_handlers()
