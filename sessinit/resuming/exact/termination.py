"""Holding SIGTERM back until the job has saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Termination:
    def __init__(self) -> None:
        self.is_requested = False
        self.was_delivered = False  # and the user's handler let the process live
        self._process = os.getpid()
        self._previous: Any = None

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self._previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        if threading.current_thread() is not threading.main_thread() or self._previous == signal.SIG_IGN:
            yield
            return
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note:
                signal.signal(signal.SIGTERM, self._previous)
            self.deliver()

    def _note(self, number: int, frame: object) -> None:
        self.is_requested = True
        if os.getpid() != self._process:  # a data loader's process has nothing to save
            self.deliver()

    def deliver(self) -> None:
        """Do what the signal would have done, if it has come."""
        if not self.is_requested:
            return
        self.is_requested, self.was_delivered = False, True
        current = signal.signal(signal.SIGTERM, self._previous)
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            if signal.getsignal(signal.SIGTERM) == self._previous:
                signal.signal(signal.SIGTERM, current)
