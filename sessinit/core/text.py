"""Text that comes from files: decoding it, and showing it safely."""

import codecs
import re


def printable(text: str) -> str:
    """Escape whatever a terminal or a log would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a text file as editors save it: UTF-8, UTF-16 or UTF-32, with any line ending."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[1:2] == b"\0" and data[:1] != b"\0":
        encoding = "utf-16-le"
    elif data[:1] == b"\0" and data[1:2] not in (b"\0", b""):
        encoding = "utf-16-be"
    else:
        encoding = "utf-8-sig"
    text = data.decode(encoding, errors).replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def natural_key(text: str) -> list[str | int]:
    """A sort key that puts 9 before 100."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def counted(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"
