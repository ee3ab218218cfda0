"""Applying `rename`, `prefix`, `split` and `join` to stored names, be they flat or the paths in a saved tree."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.value import Value
from sessinit.matching.options import Rename, Rules
from sessinit.matching.pairing import Renaming
from sessinit.matching.patterns import ByStart
from sessinit.matching.request import Request
from sessinit.transforms.regroup import Regroup, join_values, split_value


@dataclass
class Spelling:
    """A source's values under the names that the options give them."""

    wrapper: str  # what was taken off the stored names first
    after: list[str]  # the new name for each given one, before any split or join
    naming: str = ""  # which of the file's names these were, if it has several kinds
    values: dict[str, Value] = field(default_factory=dict)
    shared: dict[str, dict[Value, None]] = field(default_factory=dict)  # the names that several values have
    names: dict[Entry, Renaming] = field(default_factory=dict)  # those that the options changed
    idle: list[Fault] = field(default_factory=list)  # the rules were not written for these names
    faults: list[Fault] = field(default_factory=list)

    def add(self, name: str, value: Value) -> None:
        first = self.values.setdefault(name, value)
        if first is not value:
            self.shared.setdefault(name, {first: None})[value] = None

    def wanted(self, name: str, request: Request) -> list[Value]:
        """The values of this name that are not ignored, or else the first."""
        return [value for value in self.shared.get(name, ()) if not request.ignores(value)] or [self.values[name]]


def spell(request: Request, wrapper: str, before: list[str], entries: Sequence[Entry | None]) -> Spelling:
    """Apply the options to these names. One without an entry, such as a saved table's, is only renamed."""
    options, prefix, is_beyond = request.options, request.options.prefix_with_slash, request.reaches_beyond_prefix
    after, idle = renamed(before, options.rename)
    spelling = Spelling(wrapper, [prefix + roles.bare(name) for name in after], idle=idle)
    for entry, old, new in zip(entries, before, spelling.after, strict=True):
        if entry is None:
            continue
        if new != roles.bare(old):
            spelling.names.setdefault(entry, Renaming(roles.bare(old), new))
        spelling.add(request.with_slashes(new), entry)
        if is_beyond and not new.removeprefix(prefix).startswith(prefix):
            spelling.add(request.with_slashes(new.removeprefix(prefix)), entry)
    if options.rename and spelling.shared:
        spelling.faults += collisions(
            [
                (old, new)
                for entry, old, new in zip(entries, before, spelling.after, strict=True)
                if entry and request.with_slashes(new) in spelling.shared and not request.ignores(entry)
            ]
        )
    if request.dialect:
        for name, product in list(request.dialect.products(spelling.values)):
            spelling.add(name, product)
    for pattern, how in options.regroups.items():
        _regroup(request, spelling, pattern, how)
    return spelling


class Renamed(NamedTuple):
    names: list[str]
    faults: list[Fault]


def renamed(names: list[str], rename: Rename | None) -> Renamed:
    if rename is None:
        return Renamed(names, [])
    try:
        after, idle = _by_rules(names, rename) if isinstance(rename, Mapping) else _by_function(names, rename)
    except Exception as error:
        return Renamed(names, [Fault(Kind.OPTION, f"rename raised {error!r}", "It must handle every stored name.")])
    if wrong := [name for name, new in zip(names, after, strict=True) if not isinstance(new, str)]:
        cause = f"the rename function returned no string for {some(wrong)}"
        return Renamed(names, [Fault(Kind.OPTION, cause, "Use ignore= to drop an entry.")])
    remedy = f"Mend or remove it; the names it sees are like {some(after, 3)}."
    return Renamed(after, [Fault(Kind.OPTION, f"{rule} changes no name", remedy) for rule in idle])


def _by_function(names: list[str], function: Callable[[str], str]) -> tuple[list[str], list[str]]:
    after = [function(name) for name in names]
    return after, ["the rename function"] if after == names else []


def _by_rules(names: list[str], rules: Rules) -> tuple[list[str], list[str]]:
    patterns, replacements = [re.compile(pattern) for pattern in rules], list(rules.values())
    index, idle = ByStart(map(_plain_start, patterns)), dict(enumerate(patterns))

    def apply(name: str, first: int) -> tuple[str, int]:
        """The name after the next rule that changes it, and the number of the rule after that."""
        for number in index.candidates(name):
            if number >= first and (new := patterns[number].sub(replacements[number], name)) != name:
                idle.pop(number, None)
                return new, number + 1
        return name, len(patterns)

    after = []
    for name in names:
        number = 0
        while number < len(patterns):
            name, number = apply(name, number)
        after.append(name)
    return after, [f"the rename rule '{pattern.pattern}'" for pattern in idle.values()]


def _plain_start(pattern: re.Pattern[str]) -> str:
    """The text that a name must start with for the rule to apply, as far as that is plain to see."""
    found = re.fullmatch(r"\^((?:[\w/]|\\\.)*)(?![*?{])[^|#]*", pattern.pattern)
    return found[1].replace("\\", "") if found and pattern.flags == re.UNICODE else ""


def collisions(moves: list[tuple[str, str]]) -> list[Fault]:
    """A fault for each new name that several old ones get."""
    origins: dict[str, dict[str, None]] = {}
    for old, new in moves:
        origins.setdefault(new, {})[roles.bare(old)] = None
    remedy = "Make the rules more specific, or ignore= all but one."
    return [
        Fault(Kind.OPTION, f"rename gives {some(olds)} the one name '{new}'", remedy)
        for new, olds in origins.items()
        if len(olds) > 1
    ]


def _regroup(request: Request, spelling: Spelling, pattern: str, how: Regroup) -> None:
    whole, pieces = request.with_slashes(pattern), list(map(request.with_slashes, how.names))
    rule = f"transform '{pattern}' ({'join' if how.joins else 'split'})"
    if any(piece.count("*") != whole.count("*") for piece in pieces):
        spelling.faults.append(Fault(Kind.OPTION, f"{rule}: each name needs as many * as the pattern has"))
        return
    lead = pieces[0] if how.joins else whole
    expression = re.compile("(.*)".join(map(re.escape, lead.split("*"))))
    matches = [match for name in spelling.values if (match := expression.fullmatch(name))]
    if not matches:
        remedy = f"After renaming, the names are like {some(spelling.values, 3)}."
        spelling.idle.append(Fault(Kind.OPTION, f"{rule} finds no '{lead}'", remedy))
    for match in matches:
        try:
            _split_or_join(
                request, spelling, how, *(_filled(template, match.groups()) for template in (whole, *pieces))
            )
        except SessInitError as error:
            spelling.faults.append(Fault(Kind.OPTION, f"{rule} on {match[0]}: {error}"))


def _split_or_join(request: Request, spelling: Spelling, how: Regroup, whole: str, *pieces: str) -> None:
    taken, made = (pieces, (whole,)) if how.joins else ((whole,), pieces)
    offered = [spelling.wanted(name, request) if name in spelling.values else [] for name in taken]
    unclear = [name for name, values in zip(taken, offered, strict=True) if len(values) != 1]
    require(not unclear, f"there is no single {some(unclear)}")
    for name in taken:
        spelling.values.pop(name, None)
        spelling.shared.pop(name, None)
    given = [value for (value,) in offered]
    values = [join_values(given, how.axis)] if how.joins else split_value(given[0], len(made), how.axis, how.sizes)
    for name, value in zip(made, values, strict=True):
        spelling.add(name, value)


def _filled(template: str, captured: tuple[str, ...]) -> str:
    return "".join(literal + text for literal, text in zip(template.split("*"), (*captured, ""), strict=True))
