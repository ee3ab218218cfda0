"""Keeping Python's cycle collector out of a load."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Listing makes many small objects that all stay alive, and each full collection walks all of TensorFlow's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
