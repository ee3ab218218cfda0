"""Zip members as spans, so that stored ones are read in place."""

import struct
import zipfile

from sessinit.core import limits
from sessinit.core.errors import damaged, file_error
from sessinit.sources.files import File, Window
from sessinit.sources.spans import DeflatedSpan, Span, zip_crc

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_HEAD_BYTES = 384  # enough for a member's header, and for that of an array in it
_DEFLATE_CEILING = 1040  # no deflate stream expands further


class _Directory(Window):
    def read(self, size: int | None = -1) -> bytes:
        limits.require(self._file.path, "header size", size or 0, limits.HEADER_BYTES)
        return super().read(size)


def listing(file: File) -> list[zipfile.ZipInfo]:
    return _opened(file).infolist()


def _opened(file: File) -> zipfile.ZipFile:
    """It holds nothing that needs closing."""
    try:
        archive = zipfile.ZipFile(_Directory(file))
    except zipfile.BadZipFile as error:
        raise damaged(file.path, f"its zip directory is cut short or broken ({error})") from error
    infos = archive.infolist()
    limits.require(file.path, "number of entries", len(infos), limits.ENTRIES)
    # zipfile ignores the declared count, so a flipped length in the directory could hide members.
    size = min(file.size, 22 if file.read(file.size - 22, 4) == MAGICS[1] else (1 << 16) + 22)
    tail = file.read(file.size - size, size)
    declared = struct.unpack_from("<H", tail, tail.rfind(MAGICS[1], 0, size - 18) + 10)[0]
    if declared not in (len(infos) & 0xFFFF, 0xFFFF):
        raise damaged(file.path, f"its zip directory declares {declared:,} members and lists {len(infos):,}")
    return archive


def members(file: File) -> dict[str, Span]:
    archive = _opened(file)
    infos = archive.infolist()
    file.fetch((info.header_offset, info.header_offset + _HEAD_BYTES + len(info.filename)) for info in infos)
    spans = {info.filename: _span(file, archive, info) for info in infos}
    if len(spans) != len(infos):
        raise damaged(file.path, "two zip members have one name")
    return {name: span for name, span in spans.items() if not name.endswith("/")}


def _span(file: File, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Span:
    name = info.filename
    header = file.read(info.header_offset, 30, f"'{name}'")
    name_size, extra_size = struct.unpack_from("<HH", header, 26)
    # The directory has no checksum, but each member repeats its name.
    repeated = file.read(info.header_offset + 30, name_size, f"'{name}'")
    encoding = "utf-8" if info.flag_bits & 0x800 else "cp437"
    if not header.startswith(MAGICS[0]) or repeated.decode(encoding, "replace") != info.orig_filename:
        raise damaged(file.path, f"the zip directory and the member '{name}' disagree")
    offset = info.header_offset + 30 + name_size + extra_size
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise file_error(file.path, f"'{name}' is encrypted or unusually compressed", "Save it as a plain zip.")
    if info.compress_type == zipfile.ZIP_STORED:
        return Span(file, offset, info.file_size, name, zip_crc, info.CRC)
    limits.require_plausible_expansion(file.path, name, info.compress_size, info.file_size)
    if info.file_size > info.compress_size * _DEFLATE_CEILING:
        raise damaged(file.path, f"'{name}' declares more bytes than it can hold")
    return DeflatedSpan(file, offset, archive, info)
