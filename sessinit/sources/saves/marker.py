"""A save's marker, and the names of its files."""

import json
import re
from collections.abc import Iterable
from typing import Any

from sessinit.core.errors import damaged, file_error
from sessinit.sources import files
from sessinit.sources.source import parsing
from sessinit.sources.spans import crc32c

KEY, VERSION = "sessinit_save", 1
MODEL, TRAINING = "model", "training"
_FILE = re.compile(rf"sessinit-([0-9]{{6,18}})\.(json|({MODEL}|{TRAINING})\.safetensors)")

Record = dict[str, Any]  # as JSON holds it


def path_of(folder: str, number: int) -> str:
    return files.join(folder, f"sessinit-{number:06d}.json")


def tensor_files(path: str) -> dict[str, str]:
    return {part: f"{path.removesuffix('.json')}.{part}.safetensors" for part in (MODEL, TRAINING)}


def parts(path: str) -> list[str]:
    return [files.split(part)[1] for part in tensor_files(path).values()]


def numbers(names: Iterable[str]) -> tuple[list[int], list[int]]:
    """The complete saves among a folder's names, and those without a marker. The newest come first."""
    found = [match for match in map(_FILE.fullmatch, names) if match]
    complete = {int(match[1]) for match in found if match[2] == "json"}
    return sorted(complete, reverse=True), sorted({int(match[1]) for match in found} - complete, reverse=True)


def _checksum(record: Record) -> int:
    return crc32c(json.dumps(record, separators=(",", ":")).encode())


def encode(record: Record) -> bytes:
    return json.dumps({KEY: VERSION, "crc32c": _checksum(record), "save": record}, allow_nan=False).encode()


def read(path: str) -> Record:
    with files.File(path) as file, parsing(path, "the marker"):
        stored = json.loads(file.read_text())
        if stored[KEY] != VERSION:
            cause = f"cannot be read: it is a save of version {stored[KEY]}, and this sessinit knows version {VERSION}"
            raise file_error(path, cause, "Upgrade sessinit.")
        if stored["crc32c"] != _checksum(stored["save"]):
            raise damaged(path, "its checksum does not match")
        return dict(stored["save"])


def newest(folder: str, names: list[str]) -> str | None:
    """The newest complete save without NaN, if there is one, and otherwise the newest."""
    complete, cut_off = numbers(names)
    if cut_off and not complete:
        cause = "this marker is missing, so the save is not complete"
        raise file_error(path_of(folder, cut_off[0]), cause, "Wait for the job to write it, or copy it there.")
    paths = [path_of(folder, number) for number in complete]
    return next((path for path in paths if not read(path)["nan"]), next(iter(paths), None))
