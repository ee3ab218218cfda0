"""Applying `rename` to names."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sessinit.core import literals, roles
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.matching.options import Rename, Rules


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
    index = literals.Index([literals.in_regex(pattern) for pattern in patterns])
    idle = dict(enumerate(patterns))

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


def collisions(before: list[str], after: list[str]) -> list[Fault]:
    origins: dict[str, dict[str, None]] = {}
    for old, new in zip(before, after, strict=True):
        origins.setdefault(new, {})[roles.bare(old)] = None
    remedy = "Make the rules more specific, or ignore= all but one."
    return [
        Fault(Kind.OPTION, f"rename gives {some(olds)} the one name '{new}'", remedy)
        for new, olds in origins.items()
        if len(olds) > 1
    ]
