"""Text that comes from files: decoding it, and showing it safely."""

import io
import json
import re


def printable(text: str) -> str:
    """Escape whatever a terminal or a log would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a text file as editors save it: UTF-8, UTF-16 or UTF-32, with any line ending."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def natural_key(text: str) -> list[str | int]:
    """A sort key that puts 9 before 100."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def counted(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"
