"""Names such as `block/dense_3/kernel` as branches, in which Keras's counters and the indices of lists are order."""

from collections.abc import Callable, Iterable
from enum import Enum

from sessinit.conventions.layer_names import Path, automatic_kind, split_counter
from sessinit.core.stored import Naming
from sessinit.matching.branches import Branch, Leaf, Order, Outliner
from sessinit.matching.walk import Walk


class NamePart(Enum):
    """What one part of a name is."""

    CHOSEN = "chosen"
    STATED = "stated"
    COUNTER = "counter"
    INDEX = "index"


def name_tree(
    scopes: Iterable[tuple[Path, dict[str, Leaf]]], classify: Callable[[Path], NamePart], kinds: frozenset[str]
) -> dict[Path, Branch]:
    """Each scope's branch; the root's path is (). `classify` says what the last part of a path is."""
    branches: dict[Path, Branch] = {(): Branch(order=Order.CREATION)}

    def reach(path: Path) -> Branch:
        if path not in branches:
            parent, part = reach(path[:-1]), classify(path)
            branch = branches[path] = Branch(key=path[-1], order=Order.CREATION)
            if part is NamePart.COUNTER:
                branch.name, branch.kind = path[-1], automatic_kind(path[-1], kinds)
                branch.counter, parent.by_kind = split_counter(path[-1])[1], True
            elif part is NamePart.STATED:
                branch.name, branch.naming = path[-1], Naming.STATED
            elif part is NamePart.INDEX:
                parent.order = Order.INDEX
            if part in (NamePart.COUNTER, NamePart.INDEX):
                parent.items.append(branch)
            else:
                parent.keyed[path[-1]] = branch
        return branches[path]

    for path, leaves in scopes:
        reach(path).leaves.update(leaves)
    for branch in branches.values():
        branch.items.sort(key=lambda item: int(item.key) if item.counter is None else item.counter)
    return branches


def walk_name_trees(walk: Walk, saved: dict[Path, Branch], live: dict[Path, Branch], reason: str) -> Walk:
    """Counters are all the order that such trees have, so those of every scope must agree."""
    outlined = Outliner(kinds=True)
    return walk.run(outlined(saved[()]), outlined(live[()]), reason).doubt_reshuffles()
