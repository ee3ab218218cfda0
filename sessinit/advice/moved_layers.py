"""Stored layers that fit one place in the model only, and the rules that would take them there."""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from sessinit.conventions.leaf_names import spellings_of


class Size(NamedTuple):
    """What is left of a shape if its layout is not known."""

    elements: int
    is_matrix: bool


Names = Mapping[str, Size]
Numbers = tuple[str, ...]

_NUMBER = re.compile(r"[0-9]+(?=/|$|_)")


def template(scope: str) -> str:
    return _NUMBER.sub("#", scope)


def escape(text: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)


@dataclass(eq=False)
class _Series:
    """The layers whose scopes differ only in numbers, such as the query of every block."""

    scope: str  # with # for each number
    layers: dict[Numbers, dict[str, Size]] = field(default_factory=dict)

    def sizes(self) -> set[Size]:
        return {max(leaves.values()) for leaves in self.layers.values()}


class _Move(NamedTuple):
    old: str
    new: str
    leaves: dict[str, str]


def rules(stored: Names, wanted: Names, taken: Set[str]) -> dict[str, str]:
    """`stored`: the unused names. `wanted`: the unfilled ones. `taken`: those that are paired."""
    # A series that is partly paired may be off by one, and moving the rest would only hide that.
    begun = {template(_scope(name)) for name in taken if _NUMBER.search(_scope(name))}
    moves = _same_scopes(stored, wanted) + _moves(_series(stored, True), _series(wanted, True), begun)
    goal = _goal(stored, moves)
    filled = set(goal.values())
    left = [{n: size for n, size in side.items() if n not in done} for side, done in ((stored, goal), (wanted, filled))]
    moves += _moves(_series(left[0], False), _series(left[1], False), begun)
    goal = _goal(stored, moves)

    def reach_the_goal(found: dict[str, str], names: Iterable[str]) -> bool:
        return all(_applied(found, name) == goal.get(name, name) for name in names)

    longest_first = sorted(moves, key=lambda move: -len(move.old))
    short, full = (dict(rule for move in longest_first for rule in _spell(move, way)) for way in (True, False))
    if reach_the_goal(short, (*stored, *taken)):
        return short
    if (mixed := _shortened(moves, stored, goal, taken)) and reach_the_goal(mixed, stored):
        return mixed
    return full if reach_the_goal(full, stored) else {}


def _shortened(moves: list[_Move], stored: Names, goal: dict[str, str], taken: Set[str]) -> dict[str, str]:
    """The short form of each rule, where it moves nothing wrongly."""
    found: dict[str, str] = {}
    for move in moves[:40]:
        short = dict(_spell(move, True))
        safe = all(_applied(short, name) in (name, goal.get(name)) for name in (*stored, *taken))
        found.update(short if safe else _spell(move, False))
    return found


def _scope(name: str) -> str:
    return name[: name.rindex("/vars/")] if "/vars/" in name else name.rpartition("/")[0]


def _series(names: Names, numbered: bool) -> list[_Series]:
    found: dict[str, _Series] = {}
    for name, size in names.items():
        scope = _scope(name)
        key, numbers = (template(scope), tuple(_NUMBER.findall(scope))) if numbered else (scope, ())
        found.setdefault(key, _Series(key)).layers.setdefault(numbers, {})[name[len(scope) :].lstrip("/")] = size
    return [_with_constants(series) for series in found.values()]


def _with_constants(series: _Series) -> _Series:
    """A number that never changes, as in resnet_v2, is a part of the name."""
    columns = [set(column) for column in zip(*series.layers, strict=True)]
    texts = iter("#" if len(column) > 1 else min(column) for column in columns)
    varying = [index for index, column in enumerate(columns) if len(column) > 1]
    layers = {tuple(numbers[index] for index in varying): leaves for numbers, leaves in series.layers.items()}
    return _Series(re.sub("#", lambda _: next(texts, "#"), series.scope), layers)


def _same_scopes(stored: Names, wanted: Names) -> list[_Move]:
    """Layers that are in place, and whose leaves are spelled otherwise."""
    by_scope = {series.scope: series for series in _series(wanted, True)}
    moves = (_move(old, by_scope[old.scope]) for old in _series(stored, True) if old.scope in by_scope)
    return [move for move in moves if move]


def _moves(stored: list[_Series], wanted: list[_Series], begun: Set[str]) -> list[_Move]:
    in_place = {series.scope for series in stored} & {series.scope for series in wanted}
    moves: list[_Move] = []
    for old, new in _rivals(
        [s for s in stored if s.scope not in in_place], [s for s in wanted if s.scope not in in_place]
    ):
        couples = list(zip(old, new, strict=True)) if len(old) == len(new) == 1 else _by_ending(old, new)
        found = [_move(*couple) for couple in couples if begun.isdisjoint(template(s.scope) for s in couple)]
        if len(found) == len(old) == len(new) and all(found):
            moves += filter(None, found)
    return moves


def _rivals(stored: list[_Series], wanted: list[_Series]) -> Iterator[tuple[list[_Series], list[_Series]]]:
    """The series that compete for each other, because their largest values have a size in common."""
    leader: dict[Size, Size] = {}

    def find(size: Size) -> Size:
        while leader.setdefault(size, size) != size:
            size = leader[size]
        return size

    for series in (*stored, *wanted):
        first, *others = map(find, series.sizes())
        leader.update(dict.fromkeys(others, first))
    classes: dict[Size, tuple[list[_Series], list[_Series]]] = {}
    for side, row in enumerate((stored, wanted)):
        for series in row:
            classes.setdefault(find(min(series.sizes())), ([], []))[side].append(series)
    return iter(classes.values())


def _by_ending(stored: list[_Series], wanted: list[_Series]) -> list[tuple[_Series, _Series]]:
    """The pairs, if the last parts of the scopes tell all of them apart, and are the same on both sides."""
    for length in range(1, 4):
        old, new = ({tuple(s.scope.split("/")[-length:]): s for s in row} for row in (stored, wanted))
        if len(old) == len(stored) and len(new) == len(wanted) and old.keys() == new.keys():
            return [(old[ending], new[ending]) for ending in old]
    return []


def _move(old: _Series, new: _Series) -> _Move | None:
    """None unless the two have the same numbers, and each leaf has one counterpart of its size."""
    if old.layers.keys() != new.layers.keys() or not old.scope or not new.scope:
        return None
    leaves: dict[str, str] = {}
    for numbers, stored in old.layers.items():
        wanted = new.layers[numbers]
        for leaf, size in stored.items():
            meant = [leaf] if leaf in wanted else [o for o in wanted if o not in stored and leaf in spellings_of(o)]
            if len(meant) != 1 or wanted[meant[0]] != size or leaves.setdefault(leaf, meant[0]) != meant[0]:
                return None
        if len({leaves[leaf] for leaf in stored}) != len(wanted) or len(stored) != len(wanted):
            return None
    return _Move(old.scope, new.scope, {leaf: meant for leaf, meant in leaves.items() if leaf != meant})


def _goal(stored: Names, moves: list[_Move]) -> dict[str, str]:
    """The new name of each stored one that the moves change."""
    by_template: dict[str, dict[str, str]] = {}
    for move in moves:
        by_template.setdefault(template(move.old), {}).update(_spell(move, False))
    found = ((name, _applied(by_template.get(template(_scope(name)), {}), name)) for name in stored)
    return {name: new for name, new in found if new != name}


def _spell(move: _Move, short: bool) -> Iterator[tuple[str, str]]:
    """`short`: without the parts at the end that stay as they are, so that one rule serves a whole block."""
    old, new = move.old.split("/"), move.new.split("/")
    for leaf, meant in move.leaves.items():
        yield _rule(f"{move.old}/{leaf}", f"{move.new}/{meant}", "$")
    while short and old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    if old != new:
        before, after = ("".join(part + "/" for part in parts) for parts in (old, new))
        yield _rule(before, after, "" if short else _LEAF)


_LEAF = r"(?=(vars/)?\w+$)"


def _rule(old: str, new: str, after: str) -> tuple[str, str]:
    groups = iter(range(1, new.count("#") + 1))
    replacement = re.sub("#", lambda _: f"\\g<{next(groups)}>", new.replace("\\", "\\\\"))
    return "^" + escape(old).replace("#", r"(\d+)") + after, re.sub(r"\\g<(\d)>(?!\d)", r"\\\1", replacement)


def _applied(found: Mapping[str, str], name: str) -> str:
    for pattern, replacement in found.items():
        name = re.sub(pattern, replacement, name)
    return name
