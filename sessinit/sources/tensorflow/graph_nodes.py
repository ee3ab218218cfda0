"""Following the nodes of a TensorFlow graph back to its variables and constants, also through its functions."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessinit.core import limits, trees
from sessinit.sources.tensorflow import messages, protos
from sessinit.sources.tensorflow.messages import Message

VARIABLE_OPS = (b"Variable", b"VariableV2", b"VarHandleOp")
_PASSING = (b"Identity", b"Enter", b"RefEnter", b"Switch", b"RefSwitch", b"ReadVariableOp", b"Cast")


@dataclass(frozen=True)
class GraphBody:
    """The nodes of a graph, or of one of its functions with the variables that its arguments stand for."""

    graph: Message = field(compare=False)
    functions: Mapping[bytes, Message] = field(compare=False)
    function: bytes = b""
    arguments: tuple[tuple[bytes, str], ...] = ()

    @classmethod
    def of(cls, graph: Message) -> GraphBody:
        return cls(graph, {function.signature.name: function for function in graph.library.function})

    @property
    def nodes(self) -> Sequence[Message]:
        return self.functions[self.function].node_def if self.function else self.graph.node

    @functools.cached_property
    def _producers(self) -> dict[bytes, Message]:
        return {node.name: node for node in self.nodes}

    @functools.cached_property
    def _variables(self) -> dict[bytes, str]:
        return dict(self.arguments)

    def call(self, function: bytes, arguments: Mapping[bytes, str]) -> GraphBody:
        return GraphBody(self.graph, self.functions, function, tuple(arguments.items()))

    def descend(self) -> Iterator[GraphBody]:
        """This one, and those that it calls at any depth."""
        return (body for _, body in trees.descend(self, GraphBody._calls))

    def _calls(self) -> Iterator[tuple[str, GraphBody]]:
        for node in self.nodes:
            for attribute in node.attr:
                if function := self.functions.get(attribute.value.func.name):
                    inputs = node.input[1:] if node.op.endswith((b"If", b"Case")) else node.input
                    pairs = zip(function.signature.input_arg, inputs, strict=False)
                    yield "", self.call(function.signature.name, {arg.name: self.variable(name) for arg, name in pairs})

    def producer(self, tensor: bytes) -> Message | None:
        return self._producers.get(tensor.partition(b":")[0])

    def origin(self, tensor: bytes, *further_ops: bytes) -> bytes:
        """The tensor before it was read, cast or passed on, or went through one of the further operators."""
        for _ in range(limits.DEPTH):
            node = self.producer(tensor)
            if node is None or node.op not in (*_PASSING, *further_ops):
                break
            tensor = node.input[0]
        return tensor

    def variable(self, tensor: bytes) -> str:
        """The name of the variable that the tensor holds, or ""."""
        node = self.producer(origin := self.origin(tensor))
        if node is None:
            return self._variables.get(origin, "")
        return messages.text(node.name) if node.op in VARIABLE_OPS else ""

    def number(self, tensor: bytes) -> np.ndarray | None:
        """Its value, if it is a scalar constant."""
        node = self.producer(self.origin(tensor))
        if node is None or node.op != b"Const":
            return None
        value = {attribute.key: attribute.value for attribute in node.attr}[b"value"].tensor
        if value.tensor_shape.dim:
            return None
        name = messages.text(node.name)
        dtype = protos.dtype_of("the graph", name, value.dtype)
        return protos.tensor_of("the graph", name, value, (), dtype, in_graph=True).read()
