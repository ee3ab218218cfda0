"""A mapping, and its JSON form."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sessinit.conventions.writers import TORCH
from sessinit.core import dtypes, limits
from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import SessInitError, file_error, require, some
from sessinit.core.text import decode_text
from sessinit.core.value import Value, conversions_in, known_shape
from sessinit.mappings import steps_json
from sessinit.sources import files, writers
from sessinit.sources.source import parsing
from sessinit.sources.tensors import Tensor, valid_shape
from sessinit.transforms.surgery import Overlap

FORMAT = "sessinit mapping"
_Names = tuple[str, ...]
_UNRECORDED = "a later source gave a part of it, and sessinit 0.2 did not record whether an earlier one gave the rest"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True, slots=True)
class Item:
    """How one variable gets its value."""

    variable: str
    shape: Shape
    value: Value | None
    obstacle: str = "its layer or a function of your own loaded it, which no mapping can repeat"  # if it has no value

    @property
    def is_data(self) -> bool:
        return self.value is not None and not self.value.runs_user_code

    @property
    def keeps_values(self) -> bool:
        """Whether what the variable held before, perhaps from an earlier source, can show through."""
        return self.value is not None and (self.value.runs_user_code or _leaves_gaps(self.value))


def _leaves_gaps(value: Value) -> bool:
    if isinstance(value, Entry):
        return False
    step = value.conversion
    if isinstance(step, Overlap):
        has_gaps = any(given < wanted for given, wanted in zip(known_shape(value.inputs[0]), step.shape, strict=True))
    else:
        has_gaps = step.keeps_values and not step.only_moves()
    return has_gaps or any(map(_leaves_gaps, value.inputs))


@dataclass(frozen=True)
class Section:
    """What one source of a load gave, even if a later source then overrode it."""

    items: Sequence[Item]
    entries: Sequence[Entry]  # all that it held, used or not
    ties: Mapping[str, Entry]  # further names of some entries
    written_by: str = ""
    digests: Mapping[Entry, int] = field(default_factory=dict)  # of a ported model's values

    def write(self, path: str, tensors: Mapping[str, Tensor]) -> None:
        """Write tensors that have this source's layout, and say so in the file where it can."""
        writers.write(path, tensors, self.written_by)


@dataclass(frozen=True, repr=False)
class WeightMapping:
    """The pairs and conversions of a load. It holds no weights."""

    sections: Sequence[Section] = ()
    others: Sequence[str] = ()  # the model's weights that were not loaded; they count among its automatic names
    is_part: bool = False  # of a chain's mapping, whose other parts may give all the values

    def __repr__(self) -> str:
        return f"<mapping of {len({item.variable for item in self.items}):,} variables>"

    @property
    def items(self) -> list[Item]:
        return [item for section in self.sections for item in section.items]

    @property
    def version(self) -> int:
        """The oldest version of the format that can hold it."""
        steps = (step for item in self.items if item.value for step in conversions_in(item.value))
        return max(map(steps_json.version_of, steps), default=1)

    def itself(self) -> WeightMapping:
        return self

    def as_data(self) -> WeightMapping:
        """Without the user's functions."""

        def plain(item: Item) -> Item:
            return replace(item, value=None) if item.value and item.value.runs_user_code else item

        return replace(self, sections=[replace(s, items=list(map(plain, s.items))) for s in self.sections])

    def variable_names(self) -> list[str]:
        return [*(item.variable for item in self.items), *self.others]

    def only(self, index: int) -> WeightMapping:
        """The mapping of one source of a chain."""
        rest = [item.variable for i, section in enumerate(self.sections) if i != index for item in section.items]
        return WeightMapping([self.sections[index]], [*self.others, *rest], is_part=bool(self.items))

    def merged(self) -> Section:
        """A chain's sources as one, with the last word on each variable."""
        if len(self.sections) == 1:
            return self.sections[0]
        from_torch = any(section.written_by == TORCH for section in self.sections)
        return Section(
            list({item.variable: item for item in self.items}.values()),
            [entry for section in self.sections for entry in section.entries],
            {name: entry for section in self.sections for name, entry in section.ties.items()},
            TORCH if from_torch else "",
        )

    def layered(self) -> set[str]:
        """The variables whose last value is laid over an earlier source's."""
        counts = Counter(item.variable for item in self.items)
        return {item.variable for item in self.merged().items if counts[item.variable] > 1 and item.keeps_values}

    def save(self, path: files.PathLike) -> None:
        """Write it as JSON, with a line for each variable and each stored tensor. It replaces only a mapping."""
        path = files.as_path(path)
        if files.is_file(path) and not _may_be_replaced(path):
            raise file_error(path, "exists, and is no mapping", "Save to another path, or remove the file first.")
        writers.write_bytes(path, _text(self).encode())


def repeated_names(entries: Iterable[Entry]) -> list[str]:
    """The names that one file could not hold apart."""
    counts = Counter(name for entry in entries for name in {entry.name, entry.label})
    return sorted(name for name, count in counts.items() if count > 1)


def _may_be_replaced(path: str) -> bool:
    with files.File(path) as file:
        head = decode_text(file.read(0, min(file.size, 4096)), "replace")
    return not head or bool(re.match(rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"', head))


def _text(mapping: WeightMapping) -> str:
    if opaque := [item.variable for item in mapping.items if not item.is_data]:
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
    others = list(dict.fromkeys([*mapping.others, *_laid_over_nothing(mapping)]))
    head = f'  "format": "{FORMAT}",\n  "version": {mapping.version},\n'
    return f'{{\n{head}  "sources": [{", ".join(sections)}],\n  "not_loaded": {json.dumps(others)}\n}}\n'


def _laid_over_nothing(mapping: WeightMapping) -> list[str]:
    """The variables that a later source fills in part and no earlier one at all, though one has a likely tensor.

    A file lists them as not loaded. One that does not is of release 0.2, which recorded only the last source.
    """
    found: list[str] = []
    filled: set[str] = set()
    unused: list[Entry] = []
    for section in mapping.sections:
        for item in section.items:
            is_first_part = item.variable not in filled and item.keeps_values
            if is_first_part and any(_may_have_filled(entry, item) for entry in unused):
                found.append(item.variable)
        filled.update(item.variable for item in section.items)
        used = {entry for item in section.items if item.value for entry in item.value.entries}
        unused += [entry for entry in section.entries if entry not in used]
    return found


def _may_have_filled(entry: Entry, item: Item) -> bool:
    """It has one of the variable's names, or its shape in some order, or its shape but for one axis."""
    assert item.value
    if entry.label in (item.variable, *(own.label for own in item.value.entries)):
        return True
    other_sizes = Counter(entry.shape) - Counter(item.shape)
    return len(entry.shape) == len(item.shape) and other_sizes.total() <= (len(item.shape) > 1)


def _variables(section: Section) -> dict[str, object]:
    return {
        item.variable: {"shape": item.shape, **steps_json.to_json(item.value)} for item in section.items if item.value
    }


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
    again = "Mend it, or save it again with report.mapping.save()."
    with files.File(path) as file, parsing(path, "the mapping's text"):
        text = file.read_text()
    try:
        data = json.loads(text, object_pairs_hook=steps_json.without_duplicates)
        require(isinstance(data, dict) and data.get("format") == FORMAT, f'it lacks "format": "{FORMAT}"')
        require(type(data.get("version")) is int and data["version"] > 0, "its version is no number")
        if data["version"] <= steps_json.NEWEST:
            return _mapping(path, data)
    except _MALFORMED as error:
        raise file_error(path, f"is no sound sessinit mapping: {error!s:.400}", again) from error
    cause = f"is a mapping of version {data['version']}, which is newer than this sessinit's {steps_json.NEWEST}"
    raise file_error(path, cause, "Upgrade sessinit.")


def _mapping(path: str, data: dict[str, Any]) -> WeightMapping:
    steps_json.require_keys(data, "it", ["format", "version", "sources", "not_loaded"])
    require(isinstance(data["sources"], list), "'sources' is no list")
    sections = [_section(path, part) for part in data["sources"]]
    mapping = WeightMapping(sections, list(steps_json.typed(data["not_loaded"], _Names, "'not_loaded'")))
    require(mapping.version <= data["version"], f"it has steps that version {data['version']} does not")
    unclear = set(_laid_over_nothing(mapping)).difference(mapping.others)

    def checked(item: Item) -> Item:
        return Item(item.variable, item.shape, None, _UNRECORDED) if item.variable in unclear else item

    return replace(mapping, sections=[replace(each, items=list(map(checked, each.items))) for each in sections])


def _section(path: str, data: dict[str, Any]) -> Section:
    steps_json.require_keys(data, "a source", ["written_by", "variables", "tensors", "ties"])
    for key in ("variables", "tensors", "ties"):
        require(isinstance(data[key], dict), f"'{key}' is no JSON object")
        require(len(data[key]) <= limits.ENTRIES, f"it has more {key} than the limit of {limits.ENTRIES:,}")
    entries, digests, items = {}, {}, []
    for name, row in data["tensors"].items():
        with _about(f"the tensor '{name}'"):
            steps_json.require_keys(row, "it", ["shape", "dtype", "role"], ["label", "crc32c"])
            dtype, role, label = (steps_json.typed(row.get(key, name), str, key) for key in ("dtype", "role", "label"))
            dtypes.to_numpy(dtype)
            entries[name] = Entry(name, valid_shape(path, name, row["shape"]), dtype, role, label)
            if "crc32c" in row:
                digests[entries[name]] = steps_json.typed(row["crc32c"], int, "crc32c")
    for name, row in data["variables"].items():
        with _about(f"the variable '{name}'"):
            steps_json.require_keys(row, "it", ["shape", "from"], ["steps"])
            shape = valid_shape(path, name, row.pop("shape"))
            items.append(Item(name, shape, steps_json.from_json(row, entries, shape)))
    for name, held in data["ties"].items():
        require(held in entries and name not in entries, f"the tie '{name}' is no further name of a tensor")
    ties = {name: entries[held] for name, held in data["ties"].items()}
    return Section(
        items, list(entries.values()), ties, steps_json.typed(data["written_by"], str, "written_by"), digests
    )


@contextlib.contextmanager
def _about(what: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise ValueError(f"{what}: {error}") from error
