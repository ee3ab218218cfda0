"""Looking at the calls that lead here, for what a trainer does not tell those whom it calls."""

import inspect
from collections.abc import Iterator
from typing import Any


def frames(function: str = "") -> Iterator[dict[str, Any]]:
    """The local variables of each call, or of those of one function. The innermost comes first."""
    frame = inspect.currentframe()
    while frame:
        if function in ("", frame.f_code.co_name):
            yield frame.f_locals
        frame = frame.f_back
