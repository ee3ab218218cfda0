"""The numbers in flat names that are no names: Keras's counters (`dense_1`) and the indices of lists (`blocks/2`)."""

from dataclasses import dataclass, field

from sessinit.conventions.layer_names import Path, automatic_kind, without_counters
from sessinit.core import live
from sessinit.core.faults import Fault
from sessinit.core.live import Container, Variable
from sessinit.core.value import Value
from sessinit.matching.branches import Leaf
from sessinit.matching.name_tree import NamePart, name_tree, walk_name_trees
from sessinit.matching.pairing import NAME, ORDER
from sessinit.matching.renaming import Spelling
from sessinit.matching.request import Request
from sessinit.matching.walk import Walk

_BY_ATTRIBUTE = (live.ATTRIBUTES, live.KEYS, live.INNER_ATTRIBUTES)


@dataclass
class Respelling:
    stored_as: dict[str, tuple[str, str]] = field(default_factory=dict)  # a live name: the stored one, and the reason
    doubts: list[Fault] = field(default_factory=list)


class Counters:
    """Tells the counters and indices in the names of one scheme."""

    def __init__(self, request: Request, scheme: str) -> None:
        self._request, self._scheme, self._kinds = request, scheme, request.model.layer_kinds
        self._lists: set[Path] = set()
        self._attributes: set[Path] = set()
        if scheme in _BY_ATTRIBUTE and request.model.root:
            skip = int(scheme == live.INNER_ATTRIBUTES)
            for name, node in request.model.root.descend():
                path = tuple(name.split("/")) if name else ()
                if isinstance(node, Container) and node.by_position:
                    self._lists.add(self._masked(path[skip:]))
                if self._kinds:
                    for label in node.children:
                        parts = (*path, *label.split("/"))[skip:]
                        ends = range(max(len(path) - skip, 0) + 1, len(parts) + 1)
                        self._attributes.update((*self._masked(parts[: end - 1]), parts[end - 1]) for end in ends)

    def _masked(self, path: Path) -> Path:
        return without_counters(("#" if part.isdecimal() else part for part in path), self._kinds)

    def _classify(self, path: Path) -> NamePart:
        if path[-1].isdecimal():
            return NamePart.INDEX if self._masked(path[:-1]) in self._lists else NamePart.CHOSEN
        if not self._kinds or not automatic_kind(path[-1], self._kinds):
            return NamePart.CHOSEN
        return NamePart.CHOSEN if (*self._masked(path[:-1]), path[-1]) in self._attributes else NamePart.COUNTER

    def _scope(self, name: str) -> tuple[Path, str]:
        """A variable in a list is a scope of its own, so that it can shift."""
        parts = tuple(name.split("/"))
        return (parts, "") if self._classify(parts) is NamePart.INDEX else (parts[:-1], parts[-1])

    def _parts_of(self, name: str) -> set[NamePart]:
        scope = self._scope(name)[0]
        return {self._classify(scope[:end]) for end in range(1, len(scope) + 1)}

    def occur_in(self, name: str) -> bool:
        return bool(self._kinds or self._lists) and not self._parts_of(name) <= {NamePart.CHOSEN}

    def reason_for(self, name: str) -> str:
        return ORDER if self._kinds and NamePart.COUNTER in self._parts_of(name) else NAME

    def respell(self, variables: dict[str, Variable], spelling: Spelling) -> Respelling:
        """For each of the model's names, the stored one that stands at its place."""
        patterns = {self._masked(self._scope(name)[0][:1]) for name in variables}
        values = {name: v for name, v in spelling.values.items() if self._masked(self._scope(name)[0][:1]) in patterns}
        result = Respelling()
        if not values:
            return result
        stated = {path for name, value in values.items() for path in _stated(name, value, spelling)}
        scopes = [[(path, {leaf: item}) for path, leaf, item in self._leaves(side)] for side in (values, variables)]
        saved = name_tree(
            scopes[0], lambda path: NamePart.STATED if path in stated else self._classify(path), self._kinds
        )
        coming = self._coming() if self._request.partial else set()
        present = name_tree([*scopes[1], *((path, {}) for path in coming)], self._classify, self._kinds)
        for path, branch in present.items():
            branch.unbuilt = path in coming or (self._request.partial and branch.key.isdecimal())
        path_of = {branch: path for side in (saved, present) for path, branch in side.items()}
        walk = walk_name_trees(Walk(self._request.within(spelling.wrapper), flat=True), saved, present, NAME)
        result.doubts = walk.doubts
        for old, new, reason in walk.matches:
            for leaf in old.leaves.keys() & new.leaves.keys():
                stored, wanted = ("/".join(filter(None, (*path_of[side], leaf))) for side in (old, new))
                result.stored_as[wanted] = stored, reason
        return result

    def _leaves(self, named: dict[str, Value] | dict[str, Variable]) -> list[tuple[Path, str, Leaf]]:
        return [(*self._scope(name), item) for name, item in named.items()]

    def _coming(self) -> set[Path]:
        """The scopes of the layers that are yet to be built."""
        scheme = live.FULL_LAYER_NAMES if self._scheme == live.VARIABLE_NAMES else self._scheme
        names = (name for names in self._request.model.unbuilt.values() for name in names)
        return {tuple(name.text.split("/")) for name in names if name.scheme == scheme and name.text}


def _stated(name: str, value: Value, spelling: Spelling) -> list[Path]:
    """The scopes in the name whose last part the user's options made."""
    changed = spelling.names.get(value.entries[0])
    if changed is None:
        return []
    parts, old = tuple(name.split("/")), changed.before.split("/")
    if len(parts) == len(old):
        return [parts[: index + 1] for index, part in enumerate(parts) if part != old[index]]
    return [parts[: index + 1] for index, part in enumerate(parts) if part not in old]
