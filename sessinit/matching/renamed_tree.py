"""A saved tree after `renaming` has changed its paths. Each object moves with its values, and keeps what is known."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sessinit.conventions.saved_layers import OWN_VARIABLES
from sessinit.conventions.stored_names import public_label, wrappers
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.stored import Naming, Saved, SavedOptimizer, SavedState
from sessinit.core.value import Value, label_of
from sessinit.matching import renaming
from sessinit.matching.pairing import Renaming
from sessinit.matching.request import Request

_PATHS_PER_NODE = 8


class _Edge(NamedTuple):
    label: str
    node: Saved | Value

    @property
    def shown(self) -> str:
        return self.label if isinstance(self.node, Saved) else public_label(self.label)


Way = tuple[_Edge, ...]


@dataclass
class RenamedTree:
    root: Saved
    wrapper: str = ""
    names: dict[Entry, Renaming] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)


def renamed_trees(request: Request, root: Saved) -> Iterator[RenamedTree]:
    """The tree after the options, for each depth of wrapper at which every rule applies."""
    options, listing = request.options, request.listing
    if options.rename is None and not options.regroups:
        yield RenamedTree(root)
        return
    for wrapper in wrappers(listing, {entry: entry.label for entry in listing.entries.values()}):
        start: Saved | Value | None = root
        for part in wrapper.split("/")[:-1]:
            start = start.children.get(part) if isinstance(start, Saved) else None
        if not isinstance(start, Saved):
            return
        ways = list(_ways(start))
        before = ["/".join(edge.shown for edge in way) for way in ways]
        entries = [node if isinstance(node := way[-1].node, Entry) else None for way in ways]
        spelling = renaming.spell(request, wrapper, before, entries)
        if spelling.idle:
            continue
        tree = RenamedTree(_emptied(start), wrapper, faults=spelling.faults or _shared_names(request, spelling))
        for entry, old, new in zip(entries, before, spelling.after, strict=True):
            new = new.removeprefix(options.prefix_with_slash)
            if entry and (old != new or entry not in tree.names):
                tree.names[entry] = Renaming(old, new)
        _rebuild(tree.root, start, _new_ways(request, spelling, ways))
        yield tree


def _ways(root: Saved) -> Iterator[Way]:
    """The ways to each value, table and optimizer."""
    visits: Counter[int] = Counter()
    queue: deque[tuple[Saved, Way]] = deque([(root, ())])
    while queue:
        node, edges = queue.popleft()
        for label, child in node.children.items():
            if visits[id(child)] >= _PATHS_PER_NODE or child is root or any(child is edge.node for edge in edges):
                continue
            visits[id(child)] += 1
            way = (*edges, _Edge(label, child))
            if not isinstance(child, Saved) or isinstance(child, (SavedState, SavedOptimizer)):
                yield way
            if isinstance(child, Saved) and not isinstance(child, SavedState):
                queue.append((child, way))


def _shared_names(request: Request, spelling: renaming.Spelling) -> list[Fault]:
    """A tree has room for only one value under each name."""
    wanted = [(label_of(value), name) for name in spelling.shared for value in spelling.wanted(name, request)]
    return renaming.collisions(wanted)


def _new_ways(request: Request, spelling: renaming.Spelling, ways: list[Way]) -> dict[str, Way]:
    """The old way for each new path. The result of a split or a join takes that of the entry that it is made from."""
    found = {name: way for name, way in zip(spelling.after, ways, strict=True) if isinstance(way[-1].node, Saved)}
    by_name = {(name, way[-1].node): way for name, way in zip(spelling.after[::-1], ways[::-1], strict=True)}
    by_node = {way[-1].node: way for way in ways}
    for name in spelling.values:
        value = spelling.wanted(name, request)[0]
        *outer, last = by_name.get((name, value)) or by_node[value.entries[0]]
        found[name] = (*outer, _Edge(last.label, value))
    return {name.removeprefix(request.options.prefix_with_slash): way for name, way in found.items()}


def _emptied(node: Saved) -> Saved:
    return replace(node, children=dict(node.children) if isinstance(node, SavedState) else {}, members=[])


def _rebuild(root: Saved, start: Saved, moves: dict[str, Way]) -> None:
    positions: dict[Saved, dict[str, int]] = {}
    old_positions = {node: {label: i for i, label in enumerate(node.members)} for _, node in start.descend()}
    for new, edges in moves.items():
        parent = root
        for label, origin, old_parent in _moved(start, edges, new):
            if origin is not None and not isinstance(origin, Saved):
                parent.children[label] = origin
                break
            child = parent.children.get(label)
            if not isinstance(child, Saved):
                child = parent.children[label] = _emptied(origin) if origin else Saved()
                if old_parent is None:
                    child.name, child.naming = label, Naming.STATED
                elif label in old_positions[old_parent]:
                    positions.setdefault(parent, {})[label] = old_positions[old_parent][label]
            parent = child
    for node, order in positions.items():
        node.members = sorted(order, key=order.__getitem__)


def _moved(start: Saved, edges: Way, new: str) -> Iterator[tuple[str, Saved | Value | None, Saved | None]]:
    """Each edge of the new path: its label, the node that it was, and its old parent if the edge is unchanged."""
    parents = [start, *(edge.node for edge in edges if isinstance(edge.node, Saved))]
    low, high, rest = 0, len(edges), f"/{new}/"
    while high > low and rest.endswith(f"/{edges[high - 1].shown}/"):
        high -= 1
        rest = rest[: -len(edges[high].shown) - 1]
    while low < high and low < len(edges) - 1 and rest.startswith(f"/{edges[low].label}/") and rest.count("/") > 1:
        rest = rest[len(edges[low].label) + 1 :]
        low += 1
    middle = [part for part in rest.split("/") if part]
    if high == len(edges) and middle[-2:-1] == [OWN_VARIABLES]:
        middle[-2:] = ["/".join(middle[-2:])]
    yield from ((*edges[i], parents[i]) for i in range(low))
    # What changed is aligned from the right, so that the object which held the unchanged tail still does.
    for at, label in enumerate(middle, high - len(middle)):
        unchanged = at >= low and edges[at].label == label
        yield label, edges[at].node if at >= low else None, parents[at] if unchanged else None
    yield from ((*edges[i], parents[i]) for i in range(high, len(edges)))
