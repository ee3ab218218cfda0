"""One run of the original, in the same terms for every library. A recorder makes it, and a port reads it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from sessinit.backends.graph import Replaced
from sessinit.conventions.layer_settings import Settings
from sessinit.core.conversions import Current
from sessinit.core.entries import Entry, Shape
from sessinit.core.live import Variable
from sessinit.core.value import Value, compute
from sessinit.originals.activations import PRINT_SIZE, Activation, Padding, distances
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed

ONLY_OUTPUT = "output"  # the name of a result that is one tensor


def is_table(variable: Variable) -> bool:
    return variable.leaf == "embeddings"


@dataclass(eq=False)
class Use:
    """One use of one group of parameters, such as a weight and its bias."""

    name: str
    values: dict[str, Value]  # by role
    time: int
    has_outputs_first: bool  # its kernel is (outputs, inputs, ...), and a convolution's channels come first
    inputs: list[Activation] = field(default_factory=list)  # none: it was used from outside its own module
    output: Activation | None = None  # None: its module does more than apply it
    settings: Settings = field(default_factory=dict)
    follows: Use | None = None  # of one without inputs: a use that its input is known to depend on

    @property
    def given(self) -> Activation | None:
        return self.inputs[0] if self.inputs else None

    @property
    def is_table(self) -> bool:
        return self.settings.get("kind") == "embedding"

    @property
    def is_convolution(self) -> bool:
        return "stride" in self.settings

    @property
    def is_bare(self) -> bool:
        """Whether its inputs say little about which layer it is: a table, a class token, a layer scale."""
        return self.is_table or self.output is None or not any(activation.is_float for activation in self.inputs)


@dataclass(eq=False)
class Operation:
    """A step without parameters, such as an activation or a pooling. It helps to explain a difference."""

    name: str
    settings: Settings
    given: Activation
    output: Activation


@dataclass
class Outputs:
    """What a model returned, by key or position. Nested ones have names such as `hidden_states/2`."""

    tensors: dict[str, Activation] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # the type of each that is no tensor of numbers
    has_keys: bool = False

    @staticmethod
    def of(result: object, read: Callable[[object], list[Activation]]) -> Outputs:
        """`read` gives a tensor's activation, and none for anything else."""
        if _parts(result) is None and not read(result) and hasattr(result, "__dict__"):
            result = vars(result) or result  # a class of the author's own
        outputs = Outputs(has_keys=not all(key.isdigit() for key in _parts(result) or ()))
        for name, leaf in _leaves(result, ""):
            if found := read(leaf):
                outputs.tensors[name] = found[0]
            elif leaf is not None:
                outputs.others[name] = type(leaf).__name__
        return outputs

    def differing_from(self, other: Outputs) -> set[str]:
        arrays = {key: (own.array, other.tensors[key].array) for key, own in self.tensors.items()}
        return {key for key, pair in arrays.items() if not np.array_equal(*pair, equal_nan=True)}


def _parts(value: object) -> dict[str, object] | None:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def _leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    parts = _parts(value)
    if parts is None:
        yield name or ONLY_OUTPUT, value
        return
    for key, part in parts.items():
        yield from _leaves(part, f"{name}/{key}" if name else key)


@dataclass
class Recording:
    """A port needs `source`, `uses` and `outputs`. A recorder fills in as much of the rest as it can see."""

    source: Source
    uses: list[Use] = field(default_factory=list)  # in order of time
    outputs: Outputs = field(default_factory=Outputs)
    inner: dict[str, Activation] = field(default_factory=dict)  # the values that can stand in for an output, by name
    operations: list[Operation] = field(default_factory=list)  # in order of time
    dropouts: list[tuple[str, float]] = field(default_factory=list)  # the names and rates of those that it never ran
    idle: list[Use] = field(default_factory=list)  # the groups that the example never reached
    integers: dict[str, Value] = field(default_factory=dict)  # its integer tensors, such as position ids
    convolved: set[Shape] = field(default_factory=set)  # the shapes that its channels-first convolutions were given
    padding: Padding = field(default_factory=Padding)
    replaced: Replaced = field(default_factory=dict)
    rounded: list[str] = field(default_factory=list)  # constants that it holds in 16 bits and that no file stores
    hidden_in: str = ""  # what hides the calls of some of its layers, such as "TorchScript"

    def compute(self, value: Value, current: Current | None = None) -> np.ndarray:
        return compute(value, self._peek, current)

    def _peek(self, entry: Entry) -> np.ndarray:
        if entry.name in self.replaced:
            return self.replaced[entry.name]
        tensor = self.source.tensors[entry.name]
        return tensor.peek() if isinstance(tensor, Computed) else tensor.read()

    @functools.cached_property
    def _inputs(self) -> tuple[np.ndarray, np.ndarray]:
        given = [(index, activation) for index, use in enumerate(self.uses) for activation in use.inputs]
        prints = np.array([activation.fingerprint for _, activation in given]).reshape(-1, PRINT_SIZE)
        return np.array([index for index, _ in given], int), prints

    def input_distances(self, given: Activation | None) -> np.ndarray:
        """For each use, how far the nearest of its inputs is from this value."""
        owners, prints = self._inputs
        nearest = np.full(len(self.uses), np.inf)
        if given and len(owners):
            np.minimum.at(nearest, owners, distances(given.fingerprint, prints))
        return nearest

    def nearest_input(self, given: Activation | None) -> float:
        """How far this value is from the nearest input of any use."""
        return float(self.input_distances(given).min(initial=np.inf))
