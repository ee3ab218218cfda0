"""Inferring `rename` rules from the unused and the unfilled names, where only one answer is possible.

Evidence is a separator, a known spelling of a leaf, a wrapper's prefix, or a whole layer that fits one place only.
A shared word or an equal shape is not enough, and a layer's variables always move together.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sessinit.advice import moved_layers
from sessinit.advice.moved_layers import Names, Size
from sessinit.conventions.layer_names import has_a_chosen_name
from sessinit.conventions.leaf_names import USUAL_RENAMES, spellings_of

_SEPARATORS = (".", "__", ":", "-")


@dataclass
class Inference:
    """`stored`: the unused names. `wanted`: the unfilled ones. `taken`: those of either side that are paired."""

    stored: dict[str, Size]
    wanted: Names
    taken: frozenset[str]
    dotted: bool  # PyTorch's names, in which "." and "/" are the same
    rules: dict[str, str] = field(default_factory=dict)
    prefix: str = ""  # what the only rule about scopes puts before every name

    def run(self) -> "Inference":
        self._add(self._separator())
        self._add(self._usual_renames())
        self._add(self._common_ending())
        self._add(self._leaves())
        drop, add = self._wrapper()
        if drop or add:
            self.prefix = "" if drop else add
            self._add({"^" + self._pattern(drop): add})
        rest = {name: size for name, size in self.stored.items() if name not in self.wanted}
        unfilled = {name: size for name, size in self.wanted.items() if name not in self.stored}
        taken = self.taken | (self.stored.keys() & self.wanted.keys())
        if moves := moved_layers.rules(rest, unfilled, taken):
            self.prefix = ""
            self._add({self._either_separator(pattern): new for pattern, new in moves.items()})
        return self

    def _pattern(self, text: str) -> str:
        return self._either_separator(moved_layers.escape(text))

    def _either_separator(self, pattern: str) -> str:
        return pattern.replace("/", "[./]") if self.dotted else pattern

    def _add(self, rules: Mapping[str, str]) -> None:
        for pattern, replacement in rules.items():
            self.rules[pattern] = replacement
            substitute = re.compile(pattern).sub
            self.stored = {substitute(replacement, name): size for name, size in self.stored.items()}

    def _separator(self) -> dict[str, str]:
        if self.dotted:
            return {}
        for separator in _SEPARATORS:
            if all(separator in name for name in self.stored) and not any(separator in name for name in self.wanted):
                return {re.escape(separator): "/"}
        return {}

    def _usual_renames(self) -> dict[str, str]:
        def occurs(pattern: str, names: Names) -> bool:
            return any(re.search(pattern, name) for name in names)

        return {
            old: new for old, new in USUAL_RENAMES.items() if occurs(old, self.stored) and not occurs(old, self.wanted)
        }

    def _common_ending(self) -> dict[str, str]:
        """Such as the `/value` after every name."""
        endings = {name.rpartition("/")[2] for name in self.stored}
        inner = {name.rpartition("/")[0].rpartition("/")[2] for name in self.stored}
        leaves = {name.rpartition("/")[2] for name in self.wanted}
        known = {spelling for leaf in leaves for spelling in spellings_of(leaf)}
        if len(endings) == 1 and endings.isdisjoint(known) and inner <= known:
            return {self._pattern(f"/{endings.pop()}") + "$": ""}
        return {}

    def _leaves(self) -> dict[str, str]:
        wanted = {(name.rpartition("/")[2], size) for name, size in self.wanted.items()}
        in_use = {name.rpartition("/")[2] for name in self.taken} | {leaf for leaf, _ in wanted}
        meanings: dict[str, set[str]] = {}
        for leaf, size in dict.fromkeys((name.rpartition("/")[2], size) for name, size in self.stored.items()):
            if leaf not in in_use:
                meant = {other for other, its in wanted if its == size and leaf in spellings_of(other)}
                meanings.setdefault(leaf, set()).update(meant)
        return {
            self._pattern(f"/{leaf}") + "$": f"/{min(meant)}" for leaf, meant in meanings.items() if len(meant) == 1
        }

    def _wrapper(self) -> tuple[str, str]:
        """What to take off the stored names and what to put on, if one such change matches and no other competes."""
        stored = {name: size for name, size in self.stored.items() if name not in self.wanted}
        wanted = {name: size for name, size in self.wanted.items() if name not in self.stored}
        found = list(_changes_of_prefix(stored, wanted))
        if not found:
            return "", ""
        best, drop, add = max(found, key=lambda item: (len(item[0]), -len(item[1]) - len(item[2])))
        sources = {new: old for old, new in best.items()}
        for moves, _, _ in found:
            clashes = any(best.get(old, new) != new or sources.get(new, old) != old for old, new in moves.items())
            if clashes and 2 * len(moves) >= len(best):
                return "", ""
        moves_the_paired = not drop and bool(self.taken or len(stored) < len(self.stored))
        return ("", "") if moves_the_paired else (drop, add)


def _changes_of_prefix(stored: Names, wanted: Names) -> Iterator[tuple[dict[str, str], str, str]]:
    """Each change that matches most of what lies below it: the new names by the old, and what it drops and adds."""
    for (drop, old), (add, new) in itertools.product(_by_prefix(stored), _by_prefix(wanted)):
        common = [rest for rest, _ in old.items() & new.items()]
        if 3 * len(common) >= 2 * min(len(old), len(new)) and _may_be_wrappers(drop, add, common):
            yield {drop + rest: add + rest for rest in common}, drop, add


def _by_prefix(names: Names) -> Iterator[tuple[str, dict[str, Size]]]:
    """Each leading run of scopes that holds a fair share of the names, with what lies below it."""
    counts = Counter(
        "".join(part + "/" for part in name.split("/")[:-1][:depth])
        for name in names
        for depth in range(4)
        if depth <= name.count("/")
    )
    for prefix, count in counts.items():
        if 8 * count >= len(names):
            yield prefix, {name[len(prefix) :]: size for name, size in names.items() if name.startswith(prefix)}


def _may_be_wrappers(drop: str, add: str, common: list[str]) -> bool:
    """Scopes that differ by a number are siblings, and names that are mere leaves or counters prove nothing."""
    if not common or moved_layers.template(drop) == moved_layers.template(add):
        return False
    return not drop or not add or any(has_a_chosen_name(name.split("/")[:-1]) for name in common)
