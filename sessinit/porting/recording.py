"""One run of the original: which parameters belong together, and what went in and out of each group."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sessinit.core.stored import Entry
from sessinit.core.value import Value, compute
from sessinit.porting.activations import PRINT_SIZE, Activation, distances
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed

# A parameter's role in its group, by the names that the libraries give it.
_ROLES = {
    **dict.fromkeys(("weight", "kernel", "depthwise_kernel", "embeddings", "gamma", "scale", "alpha"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    **dict.fromkeys(("running_mean", "moving_mean", "adapt_mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance", "adapt_variance"), "variance"),
}
Settings = dict[str, object]  # epsilon, stride, padding, dilation, equation: those that the layer has


def role_of(leaf: str) -> str:
    return _ROLES.get(leaf, leaf)


@dataclass(eq=False)
class Use:
    """One use of one group of parameters, such as a weight and its bias."""

    name: str
    values: dict[str, Value]  # by role
    time: int
    is_torch: bool
    inputs: list[Activation] = field(default_factory=list)  # none: it was used from outside its own module
    output: Activation | None = None  # None: its module does more than apply it
    settings: Settings = field(default_factory=dict)
    is_table: bool = False

    @property
    def is_bare(self) -> bool:
        """Whether its inputs say little about which layer it is: a table, a class token, a layer scale."""
        return self.is_table or self.output is None or not any(activation.is_float for activation in self.inputs)


@dataclass
class Recording:
    source: Source
    uses: list[Use]  # in order of time
    activations: list[Activation]  # whatever went in or out of any module
    outputs: list[Activation]
    idle: list[Use] = field(default_factory=list)  # the groups that the example never reached
    convolved: set[int] = field(default_factory=set)  # which inputs went straight into a channels-first convolution

    def compute(self, value: Value) -> np.ndarray:
        return compute(value, self._peek)

    def _peek(self, entry: Entry) -> np.ndarray:
        tensor = self.source.tensors[entry.name]
        return tensor.peek() if isinstance(tensor, Computed) else tensor.read()

    @functools.cached_property
    def _inputs(self) -> tuple[np.ndarray, np.ndarray]:
        given = [(index, activation) for index, use in enumerate(self.uses) for activation in use.inputs]
        prints = np.array([activation.fingerprint for _, activation in given]).reshape(-1, PRINT_SIZE)
        return np.array([index for index, _ in given], int), prints

    def input_distances(self, given: Sequence[Activation]) -> np.ndarray:
        """For each use, how far the nearest of its inputs is from the nearest of these."""
        owners, prints = self._inputs
        nearest = np.full(len(self.uses), np.inf)
        for activation in given if len(owners) else ():
            np.minimum.at(nearest, owners, distances(activation.fingerprint, prints))
        return nearest

    def nearest(self, activation: Activation) -> tuple[float, Activation | None]:
        """Of everything of the same size that flowed in the original."""
        alike = [other for other in self.activations if other.array.size == activation.array.size]
        return min(
            ((activation.distance(other), other) for other in alike), key=lambda found: found[0], default=(np.inf, None)
        )
