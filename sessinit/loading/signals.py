"""Keeping signals out of TensorFlow's C code, which turns a KeyboardInterrupt into some other error, or loses it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1") if hasattr(signal, name)]


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """The handlers of signals that arrive in the block run at its end."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs them
        yield
        return
    handlers = {number: handler for number in _STOPPING if callable(handler := signal.getsignal(number))}
    arrived: list[tuple[int, FrameType | None]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        with contextlib.ExitStack() as restore:  # all of them, even if one that is back raises at once
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
