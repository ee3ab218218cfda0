"""What a port needs of a stored graph, in the same terms for TensorFlow's graphs and for ONNX's."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from sessinit.conventions.layer_settings import Settings
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.value import Value
from sessinit.sources.source import Source

Replaced = Mapping[str, np.ndarray]  # by entry name: values that stand in for the stored ones during one run


class Op(Enum):
    """What the recorder needs to know of an operator. The comments give the inputs and the attributes."""

    IDENTITY = auto()
    RESHAPE = auto()  # or a cast: the same numbers in the same order
    REGROUP = auto()  # between space and batch, around a dilated convolution
    TRANSPOSE = auto()  # x and the order, or else the attribute `order`
    SLICE = auto()  # x and the starts, or else the attribute `starts`
    SPLIT = auto()
    CONCAT = auto()
    SHAPE = auto()  # it reads no values
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    ROOT = auto()  # a square root or its inverse
    MEAN = auto()
    ARITHMETIC = auto()  # another step that a norm may be written with
    MATMUL = auto()  # a, b, bias; `turned` for each of the two, `is_fused` with an activation
    EINSUM = auto()  # x, kernel
    CONVOLUTION = auto()  # x, kernel, bias; `channels_first`, `is_torch`, `is_fused`
    GATHER = auto()  # table, indices
    NORM = auto()  # x, scale, offset, mean, variance
    RECURRENT = auto()  # ONNX's x, W, R, B; `gates`
    SEQUENCE = auto()  # x, cut into steps for a loop
    LOOP = auto()  # whatever it reads, in the order in which it first does
    STEP = auto()  # an activation or a pooling
    OTHER = auto()


@dataclass(eq=False)
class Node:
    op: Op
    name: str
    inputs: list[str]  # an input that is left out is ""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)


@dataclass
class GraphRun:
    nodes: list[Node]  # each after those that it reads
    arrays: dict[str, np.ndarray]  # of every tensor of numbers that is fed or computed, except by an identity
    fed: Collection[str]
    stored: dict[str, Value]  # the tensors that may be parameters
    forget_bias: float = 0  # what its TensorFlow 1 LSTM cells add

    def origins(self) -> dict[str, str]:
        """For each tensor that an identity hands on, the first tensor that held its value."""
        found: dict[str, str] = {}
        for node in self.nodes:
            if node.op is Op.IDENTITY:
                found.update(zip(node.outputs, [found.get(tensor, tensor) for tensor in node.inputs], strict=False))
        return found


class TensorSpec(NamedTuple):
    """What a graph declares of a tensor."""

    shape: tuple[int | None, ...] | None = None
    dtype: np.dtype | None = None


class SignatureDef(NamedTuple):
    """The inputs and outputs that a graph declares, as tensors by their keys."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Graph(Protocol):
    source: Source
    signatures: dict[str, SignatureDef]

    def find(self, name: str) -> str | None:
        """The full name of the tensor that a user's name means."""

    def spec(self, tensor: str) -> TensorSpec: ...

    def inputs_of(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        """The tensors that must still be fed to compute these."""

    def parsed_from(self, strings: str, outputs: Sequence[str]) -> list[str]:
        """The first tensors of numbers that are made of this input on the way to the outputs."""

    def likely_outputs(self) -> list[str]:
        """The ends of its forward pass, the likeliest first."""

    def run(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], replaced: Replaced) -> GraphRun: ...


def reachable(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """Everything that can be reached, each after its neighbours unless they form a cycle."""
    found: list[str] = []
    seen: set[str] = set()
    stack = [("", iter(starts))]
    while stack:
        following = next((name for name in stack[-1][1] if name not in seen), None)
        if following is None:
            found.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(neighbours(following))))
    return found[:-1]


def forbidden(path: str, operators: Iterable[str]) -> SessInitError:
    return file_error(
        path,
        f"its outputs need {some(operators)}, which a port does not run: it runs only operators that are known to "
        "reach no files, network or Python",
        "Feed the tensor that comes after it, by its name in a dict of inputs, or choose outputs= before it.",
    )


def missing(path: str, operators: Iterable[str], runtime: str) -> SessInitError:
    return file_error(
        path,
        f"its outputs need the custom operator {some(operators)}, which {runtime} does not have",
        "Feed the tensor that comes after it, choose outputs= before it, or load the weights with SmartInit.",
    )


def quantised(path: str, operators: Iterable[str]) -> SessInitError:
    return file_error(
        path,
        f"it computes with quantised values, in {some(operators)}, so no float model can be proven equal to it",
        "Port from the graph as it was before it was quantised.",
    )
