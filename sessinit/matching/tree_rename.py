"""Applying `rename`, `split` and `join` to a saved tree: objects move with their names, and keep what is known."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sessinit.conventions.stored_names import wrappers
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.stored import Naming, Saved, SavedOptimizer, SavedState
from sessinit.core.value import Value, label_of
from sessinit.matching import regrouping, renaming
from sessinit.matching.pairing import Renaming, Request

_PATHS_PER_NODE = 8


class _Edge(NamedTuple):
    label: str
    node: Saved | Value

    @property
    def shown(self) -> str:
        hidden = self.label in ("_kernel", "_embeddings") and not isinstance(self.node, Saved)
        return self.label[1:] if hidden else self.label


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
        paths = list(_paths(start))
        before = ["/".join(edge.shown for edge in edges) for edges in paths]
        after, faults = renaming.renamed(before, options.rename)
        if faults:
            continue
        tree = RenamedTree(_emptied(start), wrapper)
        moves = _without_collisions(request, tree, paths, before, [roles.bare(name) for name in after])
        if regrouped := _regrouped(request, tree, moves):
            _rebuild(tree.root, start, regrouped)
            yield tree


def _paths(root: Saved) -> Iterator[Way]:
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


def _without_collisions(
    request: Request, tree: RenamedTree, paths: list[Way], before: list[str], after: list[str]
) -> dict[str, Way]:
    moves: dict[str, Way] = {}
    for edges, old, new in zip(paths, before, after, strict=True):
        value, earlier = edges[-1].node, moves.setdefault(new, edges)[-1].node
        if isinstance(value, Entry) and (old != new or value not in tree.names):
            tree.names[value] = Renaming(old, new)
        if earlier is value or isinstance(value, Saved) or isinstance(earlier, Saved) or request.ignores(value):
            continue
        if not request.ignores(earlier):
            tree.faults += renaming.collisions([label_of(earlier), label_of(value)], [new, new])
        moves[new] = edges
    return moves


def _regrouped(request: Request, tree: RenamedTree, moves: dict[str, Way]) -> dict[str, Way] | None:
    """Each piece takes the way of the entry that it is made from. None if a rule finds nothing here."""
    if not request.options.regroups:
        return moves
    prefix = request.options.prefix_with_slash
    values = {prefix + new: [node] for new, edges in moves.items() if not isinstance(node := edges[-1].node, Saved)}
    ways = {edges[-1].node: edges for edges in moves.values()}
    idle, faults = regrouping.regroup(values, request.options.regroups, lambda name: name)
    tree.faults += faults
    kept = {new: edges for new, edges in moves.items() if isinstance(edges[-1].node, Saved)}
    for name, (value, *_) in values.items():
        way = moves[name.removeprefix(prefix)] if isinstance(value, Entry) else ways[value.entries[0]]
        kept[name.removeprefix(prefix)] = (*way[:-1], _Edge(way[-1].label, value))
    return None if idle else kept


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
    if high == len(edges) and middle[-2:-1] == ["vars"]:
        middle[-2:] = ["/".join(middle[-2:])]
    yield from ((*edges[i], parents[i]) for i in range(low))
    # What changed is aligned from the right, so that the object which held the unchanged tail still does.
    for at, label in enumerate(middle, high - len(middle)):
        unchanged = at >= low and edges[at].label == label
        yield label, edges[at].node if at >= low else None, parents[at] if unchanged else None
    yield from ((*edges[i], parents[i]) for i in range(high, len(edges)))
