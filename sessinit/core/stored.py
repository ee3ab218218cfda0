"""What a source holds, as metadata."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from sessinit.core import roles, trees
from sessinit.core.entries import Entry
from sessinit.core.value import Value
from sessinit.core.warnings import WarningText


class Naming(Enum):
    """What the name of a saved object is worth."""

    RECORDED = "recorded"
    GUESSED = "guessed"  # worked out from variable names: good enough to pair by, not to keep layers apart by
    STATED = "stated"  # the user's rule made it
    LABEL = "label"  # all that is left of the structure, so it may be an attribute or a layer's name


@dataclass(eq=False, slots=True)
class Saved:
    """A saved object that holds values or other objects: a module, a layer or a container."""

    children: dict[str, Saved | Value] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)  # the children known by position, not by attribute
    name: str = ""
    naming: Naming = Naming.RECORDED
    kind: str = ""  # its class, where the file says
    switches: dict[str, bool] = field(default_factory=dict)  # which of its optional weights it has, by its config

    def objects(self) -> Iterator[tuple[str, Saved]]:
        return ((label, child) for label, child in self.children.items() if isinstance(child, Saved))

    def values(self) -> dict[str, Value]:
        return {label: child for label, child in self.children.items() if not isinstance(child, Saved)}

    def descend(self, enter: Callable[[Saved], bool] | None = None) -> Iterator[tuple[str, Saved]]:
        """Every object once, with its path, but for those that `enter` turns down."""
        if enter is None:
            return trees.descend(self, Saved.objects)
        return trees.descend(self, lambda node: (edge for edge in node.objects() if enter(edge[1])))

    def leaves(self, enter: Callable[[Saved], bool] | None = None) -> Iterator[tuple[str, Entry]]:
        """Every entry below, by each edge that leads to it, nearest first."""
        for path, node in self.descend(enter):
            for label, child in node.children.items():
                if isinstance(child, Entry):
                    yield (f"{path}/{label}" if path else label), child

    def reach(self, parts: list[str]) -> Saved:
        """The object at this path, made if need be."""
        node = self
        for part in parts:
            child = node.children.get(part)
            if not isinstance(child, Saved):
                child = Saved()
                node.add(part, child)
            node = child
        return node

    def add(self, label: str, child: Saved | Value) -> None:
        unique, copies = label, 1
        while unique in self.children:
            copies += 1
            unique = f"{label}#{copies}"
        self.children[unique] = child


@dataclass(eq=False, slots=True)
class SavedScopes(Saved):
    """A layer of which only its variables' names were saved. What lies below is those names, split at "/"."""


@dataclass(eq=False, slots=True)
class SavedState(Saved):
    """A table or an iterator. Its children go to the live object together."""


@dataclass(frozen=True, slots=True)
class SavedSlot:
    label: str
    entry: Entry
    owners: tuple[Entry, ...]  # more than one where the file cannot tell them apart


@dataclass(eq=False, slots=True)
class SavedOptimizer(Saved):
    slots: list[SavedSlot] = field(default_factory=list)
    listed: list[Entry] = field(default_factory=list)  # the weights that it trains, in its order
    loose: list[Entry] = field(default_factory=list)  # its variables that only their order identifies
    holds_rate: bool = False  # the second of those is the learning rate
    rate: float | None = None  # the learning rate in the file's config
    has_averages: bool | None = None  # None: the file does not say
    trains_all: bool = False  # the config shows that no layer was frozen


Averages = dict[Entry, list[Entry]]  # a weight, and its moving averages


class SavedVocabulary(NamedTuple):
    """The words of one lookup layer, from a config, an asset or a live model."""

    layer: str
    kind: str
    entries: dict[str, Entry]  # what the live layer's loader takes
    copies: tuple[Entry, ...] = ()  # the same words elsewhere in the source


class SavedAdapter(NamedTuple):
    """The two LoRA factors of one layer, whose weight is `base + scale * a @ b`."""

    base: Entry | int  # or the layer's number in a KerasHub backbone, which is all that a .lora.h5 file says
    a: Entry
    b: Entry
    scale: float = 1.0


@dataclass
class Listing:
    path: str
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    tree: Saved | None = None
    structure: Enum | None = None  # how the tree was recorded
    aliases: dict[str, Entry] = field(default_factory=dict)  # a tied name, and the entry that holds it
    averages: Averages = field(default_factory=dict)
    vocabularies: list[SavedVocabulary] = field(default_factory=list)
    adapters: list[SavedAdapter] = field(default_factory=list)
    orphans: dict[Entry, str] = field(default_factory=dict)  # weights only an optimizer lists, with a clue
    digests: dict[Entry, int] = field(default_factory=dict)  # checksums of the values, where a port took them
    written_by: str = ""  # one of `conventions.writers`, where the file shows it
    names_only: bool = False  # the tree was read off the names, as in a converted file
    is_list_of_weights: bool = False  # a user's list of live variables, whose order is no accident
    notes: list[str] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)
    find_graph: Callable[[], str] = str  # looks for the file that holds its graph; empty if there is none

    @functools.cached_property
    def port_call(self) -> str:
        """How a message offers a port. PortFrom takes no file of weights alone."""
        if not self.find_graph():
            return "PortFrom(original, inputs) with the model that it was saved from"
        path = re.sub(r"[/\\]variables[/\\]variables$", "", self.path)
        return f"PortFrom({path!r}, inputs)"

    def weights(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.role == roles.WEIGHT]
