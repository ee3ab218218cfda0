"""What a weight file holds, as metadata."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sessinit.core import dtypes, roles

Shape = tuple[int, ...]
Region = tuple[slice, ...]

# How a file records the model's structure.
OBJECT_GRAPH = "object graph"
KERAS_GROUPS = "Keras file structure"
KERAS_NAMES = "Keras layer names"


@dataclass(slots=True)
class Entry:
    name: str
    shape: Shape
    dtype: str
    role: str = roles.WEIGHT
    label: str = ""  # the name that people read and write rules against
    variable_name: str = ""  # what the writer's variable was called, if that is stored apart
    untyped: bool = False  # a Python number or list: nobody chose its dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)


@dataclass(slots=True)
class SavedSlot:
    label: str
    entry: str
    owners: tuple[str, ...]  # more than one where the file cannot tell them apart


@dataclass(eq=False, slots=True)
class Saved:
    """One saved object: a variable, a layer, a container or an optimizer."""

    children: dict[str, Saved] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)  # children known by position, not by attribute
    name: str = ""
    name_is_guess: bool = False
    kind: str = ""
    entry: str = ""
    state: dict[str, str] = field(default_factory=dict)  # the entries of a table or an iterator
    slots: list[SavedSlot] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)  # an optimizer's weights, in its order
    loose_slots: list[str] = field(default_factory=list)  # its slots that no attribute leads to, in order
    flat: bool = False  # what lies below is variable names split at "/", not objects
    renamed: bool = False

    def descend(self, enter: Callable[[Saved], bool] | None = None) -> Iterator[tuple[str, Saved]]:
        """Every node once, breadth first, with its path."""
        seen = {self}
        queue = deque([("", self)])
        while queue:
            path, node = queue.popleft()
            yield path, node
            for label, child in node.children.items():
                if child not in seen and (enter is None or enter(child)):
                    seen.add(child)
                    queue.append((f"{path}/{label}" if path else label, child))

    def add_path(self, parts: list[str], entry: str) -> None:
        node = self
        for part in parts[:-1]:
            node = node.children.setdefault(part, Saved())
        label, copies = parts[-1], 1
        while label in node.children:
            copies += 1
            label = f"{parts[-1]}#{copies}"
        node.children[label] = Saved(entry=entry)


@dataclass
class Listing:
    path: str
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    tree: Saved | None = None
    structure: str = ""
    aliases: dict[str, str] = field(default_factory=dict)  # a tied name, and the entry that holds it
    averages: dict[str, str] = field(default_factory=dict)  # a weight, and its moving average
    orphans: dict[str, str] = field(default_factory=dict)  # weights only an optimizer lists, with a clue
    from_torch: bool = False
    from_keras_3: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
