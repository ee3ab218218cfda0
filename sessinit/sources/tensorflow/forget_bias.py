"""The `forget_bias` of TensorFlow 1's LSTM cells. It is in no variable, but a constant of the graph beside them."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from sessinit.core import limits
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import messages, protos
from sessinit.sources.tensorflow.messages import Message

_CELL = re.compile(r"lstm|rnn|cell", re.IGNORECASE)
_PASSING = (b"Identity", b"Enter", b"RefEnter", b"Switch", b"RefSwitch", b"ReadVariableOp", b"Cast")
_VARIABLES = (b"Variable", b"VariableV2", b"VarHandleOp")
_FUSED_CELLS = (b"LSTMBlockCell", b"BlockLSTM")


def describe(source: Source, prefix: str) -> None:
    """Note it on each cell's bias. Without a graph that can be read, a load asks the user for it."""
    biases = [e for name, e in source.entries.items() if name.endswith(("/bias", "/biases")) and _CELL.search(name)]
    if not biases:
        return
    found: dict[str, set[float | None]] = {}
    with contextlib.suppress(ValueError), parsing(prefix, "the graph"):
        for variable, amount in [use for graph in _graphs(prefix) for use in _Body.of(graph).cells()]:
            found.setdefault(variable, set()).add(amount)
    for entry in biases:
        amounts = found.get(entry.name) or found.get(f"{entry.name}/part_0") or {None}
        if len(amounts) == 1 and None not in amounts:
            entry.settings = {"forget_bias": next(iter(amounts))}


def _graphs(prefix: str) -> list[Message]:
    folder, name = files.split(prefix)
    is_saved_model = name == "variables"
    path = files.beside(folder, "saved_model.pb") if is_saved_model else prefix + ".meta"
    if not files.is_available(path):
        return []
    with files.File(path) as file:
        limits.require(path, "header size", file.size, limits.HEADER_BYTES)
        data = file.read(0, file.size)
    metas = messages.parse("SavedModel", data).meta_graphs if is_saved_model else [messages.parse("MetaGraph", data)]
    return [meta.graph_def for meta in metas]


class _Body:
    """The nodes of a graph, or of a function with the variables that its arguments stand for."""

    def __init__(self, nodes: Sequence[Message], functions: dict[bytes, Message], arguments: dict[bytes, str]) -> None:
        self._nodes, self._functions, self._arguments = {node.name: node for node in nodes}, functions, arguments

    @classmethod
    def of(cls, graph: Message) -> "_Body":
        return cls(graph.node, {function.signature.name: function for function in graph.library.function}, {})

    def cells(self) -> Iterator[tuple[str, float | None]]:
        """The name of each cell's bias, with what is added to its forget gate."""
        bodies, seen = [self], set()
        for body in bodies:
            for node in body._nodes.values():
                if node.op in _FUSED_CELLS:
                    inputs = [name for name in node.input if not name.startswith(b"^")]
                    given = (attribute.value.f for attribute in node.attr if attribute.key == b"forget_bias")
                    yield body._variable(inputs[-1]), next(given, 1.0)
                elif node.op == b"Sigmoid":
                    yield from body._forget_gate(node)
                for name, arguments in body._calls(node):
                    if (call := (name, *arguments.items())) not in seen:
                        seen.add(call)
                        bodies.append(_Body(self._functions[name].node_def, self._functions, arguments))

    def _calls(self, node: Message) -> Iterator[tuple[bytes, dict[bytes, str]]]:
        for attribute in node.attr:
            if function := self._functions.get(attribute.value.func.name):
                inputs = node.input[1:] if node.op.endswith((b"If", b"Case")) else node.input
                pairs = zip(function.signature.input_arg, inputs, strict=False)
                yield function.signature.name, {argument.name: self._variable(name) for argument, name in pairs}

    def _forget_gate(self, sigmoid: Message) -> Iterator[tuple[str, float | None]]:
        """sigmoid(the third quarter of (... + bias), plus a number)"""
        total = self._producer(sigmoid.input[0])
        if total is None or total.op not in (b"Add", b"AddV2") or not total.input[0].endswith(b":2"):
            return
        split = self._producer(total.input[0])
        gates = self._producer(split.input[1]) if split is not None and split.op == b"Split" else None
        if gates is not None and gates.op in (b"BiasAdd", b"Add", b"AddV2"):
            yield self._variable(gates.input[1]), self._number(total.input[1])

    def _producer(self, tensor: bytes) -> Message | None:
        return self._nodes.get(tensor.partition(b":")[0])

    def _origin(self, tensor: bytes) -> bytes:
        for _ in range(limits.DEPTH):
            node = self._producer(tensor)
            if node is None or node.op not in _PASSING:
                break
            tensor = node.input[0]
        return tensor

    def _variable(self, tensor: bytes) -> str:
        node = self._producer(origin := self._origin(tensor))
        if node is None:
            return self._arguments.get(origin, "")
        return messages.text(node.name) if node.op in _VARIABLES else ""

    def _number(self, tensor: bytes) -> float | None:
        node = self._producer(self._origin(tensor))
        if node is None or node.op != b"Const":
            return None
        value = {attribute.key: attribute.value for attribute in node.attr}[b"value"].tensor
        if value.tensor_shape.dim:
            return None
        dtype = protos.dtype_of("the graph", "forget_bias", value.dtype)
        return float(protos.tensor_of("the graph", "forget_bias", value, (), dtype, in_graph=True).read())
