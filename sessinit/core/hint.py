"""A suggestion, as text and as options."""

from typing import Any


class Hint(str):
    """The text to read or paste. `options` holds the same as keyword arguments."""

    options: dict[str, Any]

    def __new__(cls, text: str, options: dict[str, Any] | None = None) -> "Hint":
        hint = super().__new__(cls, text)
        hint.options = options or {}
        return hint
