"""A mapping, and its JSON form."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error, require, some
from sessinit.core.stored import Entry, Shape
from sessinit.core.text import decode_text
from sessinit.core.value import Value
from sessinit.mappings import serial
from sessinit.sources import files, writers
from sessinit.sources.source import parsing
from sessinit.sources.tensors import valid_shape

FORMAT, VERSION = "sessinit mapping", 1


@dataclass(frozen=True, slots=True)
class Item:
    """How one variable gets its value."""

    variable: str
    shape: Shape
    value: Value | None  # None: code made it, such as its layer's own, which no mapping can repeat


@dataclass(frozen=True)
class Section:
    """What one source of a load gave."""

    items: Sequence[Item]
    entries: Sequence[Entry]  # all that it held, used or not
    ties: Mapping[str, Entry]  # further names of some entries
    written_by: str = ""
    digests: Mapping[Entry, int] = field(default_factory=dict)  # of a ported model's values


@dataclass(frozen=True, repr=False)
class WeightMapping:
    """The pairs and conversions of a load. It holds no weights."""

    sections: Sequence[Section] = ()
    others: Sequence[str] = ()  # the model's weights that were not loaded; they count among its automatic names

    def __repr__(self) -> str:
        return f"<mapping of {sum(len(section.items) for section in self.sections):,} variables>"

    def itself(self) -> WeightMapping:
        return self

    def as_data(self) -> WeightMapping:
        """Without the user's functions."""

        def plain(item: Item) -> Item:
            return replace(item, value=None) if item.value and item.value.runs_user_code else item

        return replace(self, sections=[replace(s, items=list(map(plain, s.items))) for s in self.sections])

    def variable_names(self) -> list[str]:
        return [*(item.variable for section in self.sections for item in section.items), *self.others]

    def only(self, index: int) -> WeightMapping:
        """The mapping of one source of a chain."""
        rest = [item.variable for i, section in enumerate(self.sections) if i != index for item in section.items]
        return WeightMapping([self.sections[index]], [*self.others, *rest])

    def save(self, path: files.PathLike) -> None:
        """Write it as JSON, with a line for each variable and each stored tensor. It replaces only a mapping."""
        path = files.as_path(path)
        if files.is_file(path) and not _may_be_replaced(path):
            raise file_error(path, "exists, and is no mapping", "Save to another path, or remove the file first.")
        writers.write_bytes(path, _text(self).encode())


def _may_be_replaced(path: str) -> bool:
    with files.File(path) as file:
        head = decode_text(file.read(0, min(file.size, 4096)), "replace")
    return not head or bool(re.match(rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"', head))


def _text(mapping: WeightMapping) -> str:
    items = [item for section in mapping.sections for item in section.items]
    if opaque := [item.variable for item in items if item.value is None or item.value.runs_user_code]:
        raise SessInitError(
            f"The mapping cannot be saved: {some(opaque)} went through a function of your own, and a mapping holds "
            "data only. Use the steps in sessinit.transforms, or leave those out and pass transform= again."
        )

    def lines(rows: Mapping[str, object]) -> str:
        return "{" + ",".join(f"\n      {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items()) + "\n    }"

    sections = [
        f'{{\n    "written_by": {json.dumps(section.written_by)},\n    "variables": {lines(_variables(section))},\n'
        f'    "tensors": {lines({entry.name: _entry(entry, section) for entry in section.entries})},\n'
        f'    "ties": {json.dumps({name: entry.name for name, entry in section.ties.items()})}\n  }}'
        for section in mapping.sections
    ]
    head = f'  "format": "{FORMAT}",\n  "version": {VERSION},\n'
    return f'{{\n{head}  "sources": [{", ".join(sections)}],\n  "not_loaded": {json.dumps(list(mapping.others))}\n}}\n'


def _variables(section: Section) -> dict[str, object]:
    return {item.variable: {"shape": item.shape, **serial.to_json(item.value)} for item in section.items if item.value}


def _entry(entry: Entry, section: Section) -> dict[str, object]:
    described: dict[str, object] = {"shape": entry.shape, "dtype": entry.dtype, "role": entry.role}
    if entry.label != entry.name:
        described["label"] = entry.label
    if entry in section.digests:
        described["crc32c"] = section.digests[entry]
    return described


def as_mapping(given: WeightMapping | files.PathLike) -> WeightMapping:
    if isinstance(given, WeightMapping):
        return given
    path = files.as_path(given)
    again = "Save it again with report.mapping.save()."
    with files.File(path) as file, parsing(path, "the mapping's text"):
        text = file.read_text()
    try:
        data = json.loads(text)
        require(isinstance(data, dict) and data.get("format") == FORMAT, f'it lacks "format": "{FORMAT}"')
        require(type(data["version"]) is int and data["version"] > 0, "its version is no number")
        if data["version"] <= VERSION:
            return WeightMapping([_section(path, part) for part in data["sources"]], list(map(str, data["not_loaded"])))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise file_error(path, f"is no sound sessinit mapping: {error!s:.300}", again) from error
    cause = f"is a mapping of version {data['version']}, which is newer than this sessinit's {VERSION}"
    raise file_error(path, cause, "Upgrade sessinit.")


def _section(path: str, data: dict[str, Any]) -> Section:
    entries = {}
    for name, row in data["tensors"].items():
        dtypes.to_numpy(row["dtype"])
        shape = valid_shape(path, name, row["shape"])
        entries[name] = Entry(name, shape, row["dtype"], str(row["role"]), str(row.get("label", name)))
    items = []
    for name, row in data["variables"].items():
        shape = valid_shape(path, name, row["shape"])
        items.append(Item(name, shape, serial.from_json(row, entries, shape)))
    ties = {name: entries[held] for name, held in data["ties"].items()}
    digests = {entries[name]: int(row["crc32c"]) for name, row in data["tensors"].items() if "crc32c" in row}
    return Section(items, list(entries.values()), ties, str(data["written_by"]), digests)
