"""Saved and live objects in one form, so that one walk can compare them whatever the file's format."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass, field
from enum import Enum

from sessinit.conventions.layer_names import automatic_kind, family_of, split_counter
from sessinit.conventions.leaf_names import plain_label
from sessinit.core import roles, trees
from sessinit.core.entries import Entry, Shape
from sessinit.core.live import Holder, Layer, Module, Variable
from sessinit.core.stored import Naming, Saved
from sessinit.core.value import Value

Leaf = Value | Variable


class Order(Enum):
    """What the order of a branch's items means."""

    USE = "the order in which the model uses them"
    CREATION = "little: the counters in their names say more"
    INDEX = "their keys, which shift when an item is inserted"
    KEY = "nothing: their keys are names"


@dataclass(eq=False, slots=True)
class Branch:
    origin: Saved | Holder | None = None
    key: str = ""  # under which its parent holds it
    leaves: dict[str, Leaf] = field(default_factory=dict)
    keyed: dict[str, Branch] = field(default_factory=dict)
    items: list[Branch] = field(default_factory=list)
    order: Order = Order.USE
    by_kind: bool = False  # its items are in order only within each kind
    name: str = ""
    naming: Naming = Naming.RECORDED
    kind: str = ""
    counter: int | None = None  # of a name that Keras made
    unbuilt: bool = False  # it, or something below, may still create variables
    opaque: bool = False  # only its leaves' shapes say anything about it
    wild: bool = False  # it loads its values itself, so even those shapes say nothing
    scales: int = 0  # how many of its leaves only go with quantised codes, and so count as no weights
    # Set by Outliner:
    depth: int = 0
    weights: int = 0  # how many lie below
    outline: int = 0  # equal for two branches that a file cannot tell apart by what lies below
    form: int = 0  # the same, leaving shapes aside

    @property
    def chosen(self) -> bool:
        """Whether somebody is known to have chosen its name."""
        return bool(self.name) and self.counter is None and self.naming is not Naming.GUESSED

    @property
    def label(self) -> str:
        return self.name or self.key

    @property
    def counts(self) -> bool:
        return bool(self.weights or self.unbuilt or self.wild)

    def inner(self) -> list[Branch]:
        return [*self.keyed.values(), *self.items]

    def attributes(self) -> dict[str, Branch]:
        """Its children by the attributes that hold them, also where a format lists them as items."""
        if not isinstance(self.origin, Layer) or self.origin.is_graph:
            return self.keyed
        items: dict[object, Branch] = {item.origin: item for item in self.items}
        return {label: items[child] for label, child in self.origin.children.items() if child in items} | self.keyed

    def owns(self, child: Branch) -> bool:
        """False for an edge back to a parent, or across to a sibling's part."""
        return child.depth > self.depth or not (child.keyed or child.items)

    def descend(self) -> Iterator[tuple[str, Branch]]:
        return trees.descend(self, lambda node: [(child.key, child) for child in node.inner() if node.owns(child)])

    def below(self) -> Iterator[Branch]:
        return (branch for _, branch in self.descend())

    def weight_shapes(self) -> list[tuple[str, Shape]]:
        return [(plain_label(label), shape_of(leaf)) for label, leaf in self.leaves.items() if is_weight(leaf)]

    def keyed_with_weights(self) -> dict[str, Branch]:
        return {plain_label(label): child for label, child in self.keyed.items() if child.counts and self.owns(child)}

    def items_with_weights(self) -> list[Branch]:
        items = [item for item in self.items if item.counts and self.owns(item)]
        return sorted(items, key=lambda item: item.kind) if self.by_kind else items

    def weights_below(self) -> list[Leaf]:
        return list(
            dict.fromkeys(leaf for branch in self.below() for leaf in branch.leaves.values() if is_weight(leaf))
        )

    def set_name(self, name: str, kinds: Container[str]) -> Branch:
        """Give it a name, which shows its kind and its counter if Keras made it."""
        self.name = name.replace("/", "_")  # Keras 3 forbids the slash, and its own models have "_" there
        automatic = automatic_kind(name, (self.kind,) if self.kind else kinds)
        trusted = self.naming in (Naming.RECORDED, Naming.LABEL)
        if automatic and trusted and family_of(self.kind) in ("", family_of(automatic)):
            self.kind, self.counter = self.kind or automatic, split_counter(name)[1]
        return self


def live_branch(node: Holder, key: str, partial: bool) -> Branch:
    """A branch for the object itself, with nothing below it yet."""
    branch = Branch(node, key, unbuilt=partial and isinstance(node, Module) and node.unbuilt)
    if isinstance(node, Layer):
        branch.kind, branch.order = node.kind, Order.USE if node.is_graph else Order.CREATION
        branch.set_name(node.name, ())
    elif isinstance(node, Module):
        branch.name, branch.naming = node.name, Naming.GUESSED
    return branch


def is_weight(leaf: Leaf) -> bool:
    if isinstance(leaf, Variable):
        return leaf.role == roles.WEIGHT and leaf.dtype != "state"
    return (leaf if isinstance(leaf, Entry) else leaf.entries[0]).role == roles.WEIGHT


def shape_of(leaf: Leaf) -> Shape:
    return leaf.sizes if isinstance(leaf, Variable) else leaf.shape or ()


class Outliner:
    """Numbers branches so that two get the same outline if their weights, shapes and parts are the same.

    Of names and classes, only what both sides record counts: these `names`, and the classes if `kinds` is set.
    """

    def __init__(self, names: Collection[str] = (), kinds: bool = False) -> None:
        self._names, self._kinds = names, kinds
        self._numbers: dict[object, int] = {}

    def __call__(self, root: Branch) -> Branch:
        root.depth, queue = 1, [root]
        for branch in queue:
            for child in branch.inner():
                if not child.depth:
                    child.depth = branch.depth + 1
                    queue.append(child)
        for branch in sorted(queue, key=lambda branch: (bool(branch.keyed or branch.items), -branch.depth)):
            self._describe(branch)
        return root

    def _describe(self, branch: Branch) -> None:
        leaves, items = branch.weight_shapes(), branch.items_with_weights()
        keyed = dict(sorted(branch.keyed_with_weights().items()))
        inner = [*keyed.values(), *items]
        branch.weights = len(leaves) - branch.scales + sum(child.weights for child in dict.fromkeys(inner))
        branch.unbuilt |= any(child.unbuilt for child in inner)
        if branch.opaque:
            leaves = [(label if label in self._names else "", shape) for label, shape in _by_scope(leaves)]
        else:
            leaves.sort()
        tags = (*keyed, *(self.tag(item) for item in items))
        labels, shapes = tuple(label for label, _ in leaves), tuple(shape for _, shape in leaves)
        branch.outline = self._number((labels, shapes, tags, *(child.outline for child in inner)))
        branch.form = self._number((labels, tuple(map(len, shapes)), tags, *(child.form for child in inner)))

    def tag(self, item: Branch) -> tuple[str, str]:
        return item.name if item.name in self._names else "", family_of(item.kind) if self._kinds else ""

    def _number(self, description: object) -> int:
        return self._numbers.setdefault(description, len(self._numbers) + 1)


def _by_scope(leaves: list[tuple[str, Shape]]) -> list[tuple[str, Shape]]:
    """Each leaf under the name of the innermost layer in its path."""
    return [(label.rpartition("/")[0].rpartition("/")[2], shape) for label, shape in leaves]
