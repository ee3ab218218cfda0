"""The `forget_bias` of TensorFlow 1's LSTM cells. It is in no variable, but a constant of the graph beside them."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from sessinit.core import limits
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import graph_files, messages, protos
from sessinit.sources.tensorflow.messages import Message

_CELL = re.compile(r"lstm|rnn|cell", re.IGNORECASE)
_PASSING = (b"Identity", b"Enter", b"RefEnter", b"Switch", b"RefSwitch", b"ReadVariableOp", b"Cast")
_VARIABLES = (b"Variable", b"VariableV2", b"VarHandleOp")
_ADDING = (b"BiasAdd", b"Add", b"AddV2")
_FUSED_CELLS = (b"LSTMBlockCell", b"BlockLSTM")
_Settings = dict[str, float]
_OTHER_ORDER: _Settings = {"has_other_order": True}


def describe(source: Source) -> None:
    """Note it on each cell's bias. Without a graph that can be read, a load asks the user for it."""
    biases = [e for name, e in source.entries.items() if name.endswith(("/bias", "/biases")) and _CELL.search(name)]
    if not biases or not (path := source.find_graph()):
        return
    found: dict[str, list[_Settings]] = {}
    with contextlib.suppress(ValueError), parsing(path, "the graph"):
        for variable, settings in list(_cells_in(path)):
            found.setdefault(variable, []).append(settings)
    for entry in biases:
        uses = found.get(entry.name) or found.get(f"{entry.name}/part_0") or [{}]
        if _OTHER_ORDER in uses:
            entry.settings = _OTHER_ORDER
        elif uses[0] and all(settings == uses[0] for settings in uses):
            entry.settings = uses[0]


def _cells_in(path: str) -> Iterator[tuple[str, _Settings]]:
    with files.File(path) as file:
        limits.require(path, "header size", file.size, limits.HEADER_BYTES)
        return _Body.of(graph_files.read(file)).cells()


class _Body:
    """The nodes of a graph, or of a function with the variables that its arguments stand for."""

    def __init__(self, nodes: Sequence[Message], functions: dict[bytes, Message], arguments: dict[bytes, str]) -> None:
        self._nodes, self._functions, self._arguments = {node.name: node for node in nodes}, functions, arguments

    @classmethod
    def of(cls, graph: Message) -> "_Body":
        return cls(graph.node, {function.signature.name: function for function in graph.library.function}, {})

    def cells(self) -> Iterator[tuple[str, _Settings]]:
        """The name of each cell's bias, with what the graph shows of that cell."""
        bodies, seen = [self], set()
        for body in bodies:
            for node in body._nodes.values():
                if node.op in _FUSED_CELLS:
                    inputs = [name for name in node.input if not name.startswith(b"^")]
                    given = (attribute.value.f for attribute in node.attr if attribute.key == b"forget_bias")
                    yield body._variable(inputs[-1]), {"forget_bias": next(given, 1.0)}
                elif node.op in (b"Sigmoid", b"Tanh"):
                    yield from body._gate(node)
                elif node.op == b"Mul":
                    yield from body._candidate(node)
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

    def _gate(self, activation: Message) -> Iterator[tuple[str, _Settings]]:
        """Of the quarters i, c, f and o, only c has a tanh, and only f has a number added."""
        total = self._producer(activation.input[0])
        if total is not None and total.op in _ADDING and (quarter := self._quarter(total.input[0])):
            amount = self._number(total.input[1])
            if amount is None:
                yield quarter[0], {}
            else:
                yield quarter[0], {"forget_bias": amount} if quarter[1] == 2 else _OTHER_ORDER
        elif (quarter := self._quarter(activation.input[0])) and activation.op == b"Tanh" and quarter[1] != 1:
            yield quarter[0], _OTHER_ORDER

    def _candidate(self, product: Message) -> Iterator[tuple[str, _Settings]]:
        """The gate that multiplies c is i."""
        factors = filter(None, map(self._producer, product.input))
        quarters = [self._quarter(node.input[0]) for node in factors if node.op in (b"Sigmoid", b"Tanh")]
        if len(quarters) == 2 and quarters[0] and quarters[1] and {quarters[0][1], quarters[1][1]} != {0, 1}:
            yield quarters[0][0], _OTHER_ORDER

    def _quarter(self, tensor: bytes) -> tuple[str, int] | None:
        """The bias, and which output it is, if the tensor is a part of (... + bias)."""
        split = self._producer(tensor)
        gates = self._producer(split.input[1]) if split is not None and split.op == b"Split" else None
        if gates is None or gates.op not in _ADDING:
            return None
        return self._variable(gates.input[1]), int(tensor.rpartition(b":")[2]) if b":" in tensor else 0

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
