"""Applying `rename` to a saved tree: objects move with their names, and keep what is known about them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sessinit.core import roles
from sessinit.core.stored import Saved
from sessinit.matching import renaming
from sessinit.matching.plan import Context

_PATHS_PER_NODE = 8
Steps = tuple[tuple[str, Saved], ...]


@dataclass
class RenamedTree:
    root: Saved
    wrapper: str = ""
    names: dict[str, list[str]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def renamed_trees(context: Context, root: Saved) -> Iterator[RenamedTree]:
    """The tree after `rename`, for each depth of wrapper at which every rule changes a name."""
    listing = context.listing
    if context.options.rename is None:
        yield RenamedTree(root)
        return
    labels = {name: entry.label for name, entry in listing.entries.items()}
    for wrapper in renaming.wrappers(listing, labels):
        start: Saved | None = root
        for part in wrapper.split("/")[:-1]:
            start = start and start.children.get(part)
        if start is None:
            return
        paths = list(_paths(start))
        before = ["/".join(_shown(label, node) for label, node in steps) for steps in paths]
        after, faults = renaming.renamed(before, context.options.rename)
        if not faults:
            yield _rebuilt(context, RenamedTree(_bare_copy(start), wrapper), start, paths, before, after)


def _shown(label: str, node: Saved) -> str:
    return label[1:] if node.entry and label in ("_kernel", "_embeddings") else label


def _paths(root: Saved) -> Iterator[Steps]:
    visits: dict[Saved, int] = {}
    queue: deque[tuple[Saved, Steps]] = deque([(root, ())])
    while queue:
        node, steps = queue.popleft()
        if steps and (node.entry or node.state or node.slots):
            yield steps
        for label, child in node.children.items():
            if visits.get(child, 0) < _PATHS_PER_NODE and child is not root and all(child is not n for _, n in steps):
                visits[child] = visits.get(child, 0) + 1
                queue.append((child, (*steps, (label, child))))


def _bare_copy(node: Saved) -> Saved:
    return replace(node, children={}, members=[])


def _rebuilt(
    context: Context, tree: RenamedTree, start: Saved, paths: list[Steps], before: list[str], after: list[str]
) -> RenamedTree:
    positions: dict[Saved, dict[str, int]] = {}
    old_positions: dict[Saved, dict[str, int]] = {}
    first_at: dict[str, str] = {}
    for steps, old, new in zip(paths, before, after, strict=True):
        entry = steps[-1][1].entry
        if entry:
            tree.names.setdefault(entry, [])[:0] = old, new
            if context.ignores_entry(entry) and new in first_at:
                continue
            other = first_at.setdefault(new, entry)
            if other != entry and not context.ignores_entry(other):
                labels = [context.listing.entries[name].label for name in (other, entry)]
                tree.faults += renaming.collisions(labels, [new, new])
        parent = tree.root
        for label, origin, old_parent in _moved(start, steps, roles.bare(new)):
            if label not in parent.children or (origin and origin.entry):
                parent.children[label] = _bare_copy(origin) if origin else Saved()
                parent.children[label].renamed = old_parent is None
                if old_parent and old_parent not in old_positions:
                    old_positions[old_parent] = {member: i for i, member in enumerate(old_parent.members)}
                if old_parent and label in old_positions[old_parent]:
                    positions.setdefault(parent, {})[label] = old_positions[old_parent][label]
            parent = parent.children[label]
    for node, order in positions.items():
        node.members = sorted(order, key=order.__getitem__)
    return tree


def _moved(start: Saved, steps: Steps, new: str) -> Iterator[tuple[str, Saved | None, Saved | None]]:
    """Each step of the new path: its label, the node that it was, and its old parent if the edge is unchanged."""
    parents = [start, *(node for _, node in steps)]
    low, high, rest = 0, len(steps), f"/{new}/"
    while high > low and rest.endswith(f"/{_shown(*steps[high - 1])}/"):
        high -= 1
        rest = rest[: -len(_shown(*steps[high])) - 1]
    while low < high and rest.startswith(f"/{steps[low][0]}/"):
        rest = rest[len(steps[low][0]) + 1 :]
        low += 1
    middle = [part for part in rest.split("/") if part]
    yield from ((*steps[i], parents[i]) for i in range(low))
    # What changed is aligned from the right, so that the object which held the unchanged tail still does.
    for distance, label in zip(range(len(middle), 0, -1), middle, strict=True):
        at = high - distance
        if at >= low and steps[at][0] == label:
            yield label, steps[at][1], parents[at]
        else:
            yield label, steps[at][1] if at >= low else None, None
    yield from ((*steps[i], parents[i]) for i in range(high, len(steps)))
