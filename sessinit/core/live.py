"""What a model holds, as metadata."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from sessinit.core import roles, trees
from sessinit.core.entries import Region, Shape

Native: TypeAlias = Any  # a framework's own object, which only `backends` looks into

# The schemes: ways to address a variable.
VARIABLE_NAMES = "variable names"
LAYER_NAMES = "layer names"
FULL_LAYER_NAMES = "layer names with the model's"
ATTRIBUTES = "attributes"
INNER_ATTRIBUTES = "the model's attributes"
KEYS = "dict keys"

is_default_name = re.compile(r"([Vv]ariable(_\d+)?)?").fullmatch  # of a variable that nobody named

ASSETS = "assets"  # the label of a layer's vocabulary or other files
WORDS = "words.json"  # the key of a vocabulary that comes as a list, and not as a layer's own file


class Name(NamedTuple):
    scheme: str
    text: str


class Owner(NamedTuple):
    """An object around a variable, and the attribute under which it holds the next one in."""

    node: Holder
    attribute: str


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    """One way from the root to an object. The variables in it share this, so that none keeps all its names."""

    node: Holder
    owners: tuple[Owner, ...]  # the objects around it, innermost first
    starts: Mapping[str, str]  # how the names in it start, by scheme

    def name_of(self, scheme: str, attribute: str, leaf: str) -> str:
        if scheme in (LAYER_NAMES, FULL_LAYER_NAMES):
            return self.starts[scheme] + (attribute if is_default_name(leaf) else leaf)
        return self.starts[scheme] + roles.bare(attribute)

    def names_of(self, attribute: str, leaf: str) -> list[Name]:
        return [Name(scheme, self.name_of(scheme, attribute, leaf)) for scheme in self.starts]


class Part(NamedTuple):
    """A whole variable or one partition of it, with its copy on each replica."""

    region: Region | None  # None: the whole variable
    copies: tuple[Native, ...]
    summed: bool = False  # reading adds the copies up
    has_first: bool = True  # the first copy of all is in this process
    strategy: Native = None


class Loader(Protocol):
    """The code by which an object takes its stored values itself: a table, an iterator, some layers."""

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        """Load `values`, leaving `spare` as they are. A trial undoes everything again."""


class Copier(Loader, Protocol):
    def dump(self) -> dict[str, np.ndarray]:
        """What `load` would take to make another object the same."""


@dataclass(eq=False, slots=True)
class Variable:
    """One logical variable, however many partitions and replicas it has."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    storage: Native | tuple[Part, ...] = ()  # one plain variable, or else its parts
    identity: int = 0  # the same in every listing of one model
    role: str = roles.WEIGHT
    own_name: str = ""  # the one that TensorFlow or Keras gave it
    leaf: str = ""  # the last part of that
    scope: Scope | None = None  # the shortest way to it
    attribute: str = ""  # under which that scope holds it
    other_names: tuple[Name, ...] = ()  # by other ways to it
    follows: tuple[Variable, ...] = ()  # the weight that this is a slot of
    optional: bool = False  # never worth reporting as missing
    trainable: bool = True
    original: Native = None  # the user's own object

    is_tensor: ClassVar[bool] = True

    @property
    def sizes(self) -> Shape:
        """The shape, with 0 for what is unknown."""
        shape = self.shape or ()
        return tuple(size or 0 for size in shape) if None in shape else cast(Shape, shape)

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.storage if isinstance(self.storage, tuple) else (Part(None, (self.storage,)),)

    @property
    def is_split(self) -> bool:
        return isinstance(self.storage, tuple) and len(self.storage) > 1

    @property
    def is_spread(self) -> bool:
        """Whether some of it lies only in other processes."""
        if not isinstance(self.storage, tuple) or not self.storage or not self.storage[0].region:
            return False
        held = sum(math.prod(axis.stop - axis.start for axis in part.region or ()) for part in self.storage)
        return held < math.prod(self.sizes)

    @property
    def owners(self) -> tuple[Owner, ...]:
        """Innermost first."""
        return (Owner(self.scope.node, self.attribute.lstrip("_")), *self.scope.owners) if self.scope else ()

    @property
    def layer(self) -> Layer | None:
        return self.scope.node if self.scope and isinstance(self.scope.node, Layer) else None

    @property
    def flattened(self) -> Flattened | None:
        """The image that its first axis runs over, if its layer follows a Flatten."""
        layer = self.layer
        if not layer or not layer.flattened or self.leaf == "bias":
            return None
        return layer.flattened if self.sizes[:1] == (layer.flattened.width,) else None

    @property
    def names(self) -> list[Name]:
        names = self.scope.names_of(self.attribute, self.leaf) if self.scope else []
        if self.own_name:
            names.append(Name(VARIABLE_NAMES, self.own_name))
        return [*names, *self.other_names]

    def names_in(self, scheme: str) -> list[str]:
        others = [name.text for name in self.other_names if name.scheme == scheme] if self.other_names else []
        if scheme == VARIABLE_NAMES:
            return [self.own_name, *others] if self.own_name else others
        if self.scope and scheme in self.scope.starts:
            return [self.scope.name_of(scheme, self.attribute, self.leaf), *others]
        return others

    def name_in(self, scheme: str) -> str:
        return next(iter(self.names_in(scheme)), "")

    def aliases(self) -> list[str]:
        return [self.name, *(name.text for name in self.names)]

    @property
    def shown(self) -> str:
        """The name that people see in their model, where its attributes are private."""
        if not self.name.startswith("_") and "/_" not in self.name:
            return self.name
        return self.name_in(LAYER_NAMES) or self.name


@dataclass(eq=False, slots=True)
class State(Variable):
    """A table or an iterator: something to load that is no tensor."""

    loader: Copier | None = None
    stored_as: tuple[str, ...] = ()  # in a session: the names of its entries

    is_tensor: ClassVar[bool] = False


@dataclass(eq=False, slots=True)
class Vocabulary(State):
    """The words of a lookup layer."""

    checker: Loader | None = None  # accepts only the words that it already has
    is_given: bool = False  # to the layer's constructor, so that no load can change them
    is_empty: bool = False
    gives_indices: bool = True  # for an embedding, and not counts for a dense layer

    @property
    def user(self) -> Layer:
        """The layer that people know it by: a TextVectorization, not the lookup within that."""
        inner, *outer = (owner.node for owner in self.owners)
        layer = outer[0] if outer and isinstance(outer[0], Layer) and outer[0].kind == "textvectorization" else inner
        assert isinstance(layer, Layer)
        return layer


@dataclass(eq=False, slots=True)
class Holder:
    """A live object that holds variables or other objects."""

    cls: type = object
    children: dict[str, Holder | Variable] = field(default_factory=dict)

    def edges(self) -> Iterator[tuple[str, Holder | Variable]]:
        return iter(self.children.items())

    def descend(self) -> Iterator[tuple[str, Holder]]:
        """Every object once, with its path. It does not look into optimizers."""
        return trees.descend(self, _inner_objects)


def _inner_objects(node: Holder) -> list[tuple[str, Holder]]:
    if isinstance(node, Optimizer):
        return []
    return [(label, child) for label, child in node.edges() if isinstance(child, Holder)]


@dataclass(eq=False, slots=True)
class Container(Holder):
    by_position: bool = False  # a list or a tuple, whose keys shift when an item is inserted

    def contents(self) -> Iterator[Holder | Variable]:
        """Its items, with those of inner containers in their place."""
        stack: list[Holder | Variable] = [self]
        seen: set[Holder] = set()
        while stack:
            item = stack.pop()
            if not isinstance(item, Container):
                yield item
            elif item not in seen:
                seen.add(item)
                stack += reversed(item.children.values())


@dataclass(eq=False, slots=True)
class Module(Holder):
    name: str = ""
    unbuilt: bool = False  # may still create variables


class Style(Enum):
    LAYER = "layer"
    MODEL = "subclassed model"
    FUNCTIONAL = "functional model"
    SEQUENTIAL = "sequential model"


class Flattened(NamedTuple):
    """A layer's input vector that holds an image, in another order than PyTorch's."""

    width: int
    channels: int  # 0 unless the vector is just one image with its channels last


class Quantisation(NamedTuple):
    """How a Keras layer holds its weight as codes."""

    mode: str
    shape: Shape  # of the float kernel or table
    block: int  # how many inputs share a scale; 0: all
    is_custom: bool  # it was given a quantiser of its own
    spans_zero: bool  # whether this Keras widens a block's range to hold zero


class Adapter(NamedTuple):
    """LoRA on one layer, which computes with `base + scale * a @ b`."""

    base: Variable
    a: Variable
    b: Variable
    scale: float
    has_effect: bool  # neither factor is zero


@dataclass(eq=False, slots=True)
class Layer(Module):
    """A Keras layer or model."""

    style: Style = Style.LAYER
    kind: str = ""  # its class, in the one spelling of `conventions.layer_names.kind_of`
    made_by: str = ""  # its generation of Keras, as in `conventions.writers`
    layers: list[Layer] = field(default_factory=list)
    own: list[Variable] = field(default_factory=list)  # in the order in which Keras saves them
    loader: Loader | None = None
    flattened: Flattened | None = None  # its input; for a Flatten that only code connects, its output
    input_shapes: tuple[Shape, ...] = ()  # those that it was built for, with 0 for what is unknown
    adapter: Adapter | None = None  # its factors are not among `own`, since Keras saves their sum with the weight
    numbered: list[Layer] | None = None  # of a KerasHub backbone: its layers as a .lora.h5 file counts them
    settings: dict[str, str | bool | Shape] = field(default_factory=dict)  # those that decide what its weights mean
    quantisation: Quantisation | None = None

    @property
    def is_graph(self) -> bool:
        """Whether its layers are in order of use."""
        return self.style in (Style.FUNCTIONAL, Style.SEQUENTIAL)

    def inner_layers(self) -> Iterator[Layer]:
        """The layers within it, at any depth."""
        for layer in self.layers:
            yield layer
            yield from layer.inner_layers()

    def loose_layers(self) -> list[Layer]:
        """The layers that no attribute leads to."""
        held = set(self.children.values())
        for child in self.children.values():
            if isinstance(child, Container):
                held.update(child.contents())
        return [layer for layer in self.layers if layer not in held]

    def edges(self) -> Iterator[tuple[str, Holder | Variable]]:
        yield from self.children.items()
        if self.layers:
            yield from ((layer.name, layer) for layer in self.loose_layers())


@dataclass(frozen=True, slots=True)
class Slot:
    label: str
    variable: Variable
    owners: tuple[Variable, ...]  # more than one where the optimizer does not tell them apart


@dataclass(eq=False, slots=True)
class Optimizer(Holder):
    slots: list[Slot] = field(default_factory=list)
    ordered: list[Variable] = field(default_factory=list)  # all its variables, in the order of their creation
    unbuilt: bool = False  # may still create slots
    keeps_averages: bool = False

    @property
    def wraps_another(self) -> bool:
        return any(isinstance(child, Optimizer) for child in self.children.values())


class Steps(NamedTuple):
    """An optimizer's step and powers, and the moments that they correct."""

    counters: list[Variable]
    moments: list[Variable]
    optimizer: Optimizer | None = None  # in a session there is only what it made


@dataclass
class Model:
    variables: list[Variable]
    schemes: list[str]  # in order of preference
    root: Holder | None = None
    is_bundle: bool = False  # a tf.train.Checkpoint or a dict: a holder of models rather than one
    is_checkpoint: bool = False
    is_session: bool = False
    is_trained: bool = False  # its graph applies gradients, even if its optimizer keeps no slots
    unbuilt: dict[Module, list[Name]] = field(default_factory=dict)  # each layer yet to be built, with its names
    layer_kinds: frozenset[str] = frozenset()  # the classes of its Keras layers, whose names may be counters
    averages: dict[Variable, Variable] = field(default_factory=dict)  # each moving average, with its weight
    steps: list[Steps] = field(default_factory=list)
    adapters: list[Adapter] = field(default_factory=list)

    def weights(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.role == roles.WEIGHT]

    def let_go(self) -> None:
        """A listing is a reference cycle, which would keep a dropped model's memory until the next collection."""
        for variable in self.variables:
            variable.storage, variable.original = (), None
            if isinstance(variable, State):
                variable.loader = None
