"""The one error type."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from sessinit.core.text import printable
from sessinit.core.urls import redacted

if TYPE_CHECKING:
    import sessinit


class SessInitError(ValueError):
    """Every error that sessinit raises on purpose. Its one argument is the message.

    >>> try:
    ...     SmartInit({"fc/bias": [1.0, 2.0, 3.0]}).init(model)
    ... except SessInitError as error:
    ...     len(error.report.faults), error.written
    (1, [])
    """

    __module__ = "sessinit"

    report: "sessinit.Report | None" = None  # the Report, when a load was refused
    comparison: "sessinit.Comparison | None" = None  # when a port was refused because the outputs differ
    written: Sequence[str] = ()  # the variables that were written, when a load stopped midway
    is_damage = False  # the file itself is at fault, and not the disk, the network or a missing package

    def __init__(self, message: object = "", *rest: object) -> None:
        if isinstance(message, str):
            message = "\n".join(map(printable, redacted(message).split("\n")))
        super().__init__(message, *rest)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise SessInitError(message)


def raise_alone(error: SessInitError) -> NoReturn:
    """For a failure whose own error may quote a secret. `from None` would hide that one, but keep it as the context."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def file_error(path: str, cause: str, way_out: str = "", is_damage: bool = False) -> SessInitError:
    error = SessInitError(printable(f"{path}: {cause}. {way_out}".rstrip()))
    error.is_damage = is_damage
    return error


def damaged(path: str, cause: str) -> SessInitError:
    way_out = "Download or save it again, or use an earlier copy."
    return file_error(path, f"damaged file: {cause}", way_out, is_damage=True)


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return printable(", ".join(listed[:most])) + rest
