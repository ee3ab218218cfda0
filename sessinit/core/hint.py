"""A suggestion, as text and as options."""


class Hint(str):
    """The text to read or paste. `options` holds the same as keyword arguments."""

    options: dict[str, object]

    def __new__(cls, text: str, options: dict[str, object] | None = None) -> "Hint":
        hint = super().__new__(cls, text)
        hint.options = options or {}
        return hint
