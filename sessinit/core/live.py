"""What a model holds, as metadata."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from sessinit.core import roles
from sessinit.core.stored import Region

# The ways to address a variable.
VARIABLE_NAMES = "variable names"
LAYER_NAMES = "layer names"
FULL_LAYER_NAMES = "layer names with the model's"
ATTRIBUTES = "attributes"
INNER_ATTRIBUTES = "the model's attributes"
KEYS = "dict keys"


class Owner(NamedTuple):
    """A layer around a variable, and the attribute under which it holds the next one in."""

    cls: type
    attribute: str


@dataclass(slots=True)
class Part:
    region: Region | None  # None: the whole variable
    handle: Any  # the target's own business


@dataclass(eq=False, slots=True)
class Variable:
    """One logical variable, however many partitions and replicas it has."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    parts: list[Part]
    identity: int  # the same in every listing of one model
    role: str = roles.WEIGHT
    names: dict[str, list[str]] = field(default_factory=dict)
    leaf: str = ""
    owners: tuple[Owner, ...] = ()  # innermost first
    follows: tuple[Variable, ...] = ()  # the weight that this is a slot of
    optional: bool = False  # never worth reporting as missing

    def aliases(self) -> list[str]:
        return [self.name, *(name for names in self.names.values() for name in names)]


class Restorer(Protocol):
    """An object that takes its stored values itself: a table, an iterator, a layer with its own loader."""

    def restore(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        """Load `values`, leaving `spare` as they are. A trial undoes everything again."""


@dataclass(slots=True)
class LiveSlot:
    label: str
    variable: Variable
    owners: tuple[Variable, ...]
    created: int  # its place among all the optimizer's variables


@dataclass(eq=False, slots=True)
class Live:
    """One live object: a variable, a layer, a container or an optimizer."""

    children: dict[str, Live] = field(default_factory=dict)
    members: list[Live] = field(default_factory=list)  # sublayers or items, in order
    own: list[Variable] = field(default_factory=list)  # a layer's variables, in the order Keras saves them
    variable: Variable | None = None
    cls: type = object
    name: str = ""
    kind: str = ""
    is_layer: bool = False
    is_container: bool = False
    is_optimizer: bool = False
    is_sequential: bool = False
    is_graph: bool = False  # Sequential or Functional: its layers are in order of use
    unbuilt: bool = False  # may still create variables
    restorer: Restorer | None = None
    slots: list[LiveSlot] = field(default_factory=list)

    def edges(self) -> Iterator[tuple[str, Live]]:
        """Children by attribute, then the sublayers that no attribute leads to, by name."""
        yield from self.children.items()
        if self.is_layer and self.members:
            held = set(self.children.values())
            containers = [child for child in held if child.is_container]
            for container in containers:
                containers += [m for m in container.members if m.is_container and m not in held]
                held.update(container.members)
            yield from ((member.name, member) for member in self.members if member not in held)

    def descend(self) -> Iterator[tuple[str, Live]]:
        """Every node outside the optimizers once, breadth first, with its path."""
        seen = {self}
        queue = deque([("", self)])
        while queue:
            path, node = queue.popleft()
            yield path, node
            if node.is_optimizer or node.variable:
                continue
            for label, child in node.edges():
                if child not in seen:
                    seen.add(child)
                    queue.append((f"{path}/{label}" if path else label, child))


@dataclass
class Model:
    variables: list[Variable]
    schemes: list[str]  # in order of preference
    root: Live | None = None
    is_bundle: bool = False  # a tf.train.Checkpoint or a dict: a holder of models rather than one
    is_checkpoint: bool = False
    unbuilt: list[list[str]] = field(default_factory=list)  # each unbuilt layer's names
