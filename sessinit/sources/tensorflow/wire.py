"""The protocol-buffer wire format. TensorFlow's compiled messages would cost seconds to import."""

from collections.abc import Iterator
from typing import Any

Bytes = bytes | bytearray | memoryview
Message = dict[int, list[Any]]


def varint(data: Bytes, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        position += 1
        byte = data[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
    raise ValueError("a number is too long")


def signed(value: int) -> int:
    return value - (1 << 64) if value >= 1 << 63 else value


def parse(data: Bytes) -> Message:
    """Field number to values: an int for a varint, else the bytes."""
    if isinstance(data, int):
        raise ValueError("a number stands where a message should")
    message: Message = {}
    position, end = 0, len(data)
    while position < end:
        tag = data[position]
        position += 1
        if tag >= 0x80:
            tag, position = varint(data, position - 1)
        wire_type = tag & 7
        value: Any
        if wire_type == 2 or not wire_type:
            value = data[position]
            position += 1
            if value >= 0x80:
                value, position = varint(data, position - 1)
        elif wire_type in (1, 5):
            value = 8 if wire_type == 1 else 4
        else:
            raise ValueError("unknown field type")
        if wire_type:
            value, position = data[position : position + value], position + value
        field = tag >> 3
        if field in message:
            message[field].append(value)
        else:
            message[field] = [value]
    if position != end:
        raise ValueError("a field runs past the end")
    return message


def number(message: Message, field: int) -> int:
    value = message[field][-1] if field in message else 0
    return value if value < 1 << 63 else signed(value)


def blob(message: Message, field: int) -> Bytes:
    value = message[field][-1] if field in message else b""
    if isinstance(value, int):
        raise ValueError("a number stands where bytes should")
    return value


def text(message: Message, field: int) -> str:
    return str(blob(message, field), "utf-8", "surrogateescape")


def child(message: Message, field: int) -> Message:
    return parse(blob(message, field))


def children(message: Message, field: int) -> Iterator[Message]:
    return map(parse, message.get(field, ()))


def numbers(message: Message, field: int) -> list[int]:
    """A repeated varint field, packed or not."""
    values = []
    for item in message.get(field, ()):
        if isinstance(item, int):
            values.append(signed(item))
            continue
        position = 0
        while position < len(item):
            value, position = varint(item, position)
            values.append(signed(value))
    return values


def encode_varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def encode_field(field: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return encode_varint(field << 3) + encode_varint(value)
    return encode_varint(field << 3 | 2) + encode_varint(len(value)) + value
