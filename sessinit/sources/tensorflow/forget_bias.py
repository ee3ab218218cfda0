"""The `forget_bias` of TensorFlow 1's LSTM cells. It is in no variable, but a constant of the graph beside them."""

import contextlib
import re
from collections.abc import Iterator

from sessinit.core import limits
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import graph_files
from sessinit.sources.tensorflow.graph_nodes import GraphBody
from sessinit.sources.tensorflow.messages import Message

_CELL = re.compile(r"lstm|rnn|cell", re.IGNORECASE)
_ADDING = (b"BiasAdd", b"Add", b"AddV2")
_ACTIVATIONS = (b"Sigmoid", b"Tanh")
_FUSED_CELLS = (b"LSTMBlockCell", b"BlockLSTM")
_Settings = dict[str, float]
_OTHER_ORDER: _Settings = {"has_other_order": True}


def describe(source: Source) -> None:
    """Note it on each cell's bias. Without a graph that can be read, a load asks the user for it."""
    biases = [e for name, e in source.entries.items() if name.endswith(("/bias", "/biases")) and _CELL.search(name)]
    if not biases or not (path := source.find_graph()):
        return
    found: dict[str, list[_Settings]] = {}
    with contextlib.suppress(ValueError), parsing(path, "the graph"), files.File(path) as file:
        limits.require(path, "header size", file.size, limits.HEADER_BYTES)
        for variable, settings in list(_cells(graph_files.read(file))):
            found.setdefault(variable, []).append(settings)
    for entry in biases:
        uses = found.get(entry.name) or found.get(f"{entry.name}/part_0") or [{}]
        if _OTHER_ORDER in uses:
            entry.settings = _OTHER_ORDER
        elif uses[0] and all(settings == uses[0] for settings in uses):
            entry.settings = uses[0]


def _cells(graph: Message) -> Iterator[tuple[str, _Settings]]:
    """The name of each cell's bias, with what the graph shows of that cell."""
    for body in GraphBody.of(graph).descend():
        for node in body.nodes:
            if node.op in _FUSED_CELLS:
                inputs = [name for name in node.input if not name.startswith(b"^")]
                given = (attribute.value.f for attribute in node.attr if attribute.key == b"forget_bias")
                yield body.variable(inputs[-1]), {"forget_bias": next(given, 1.0)}
            elif node.op in _ACTIVATIONS:
                yield from _gate(body, node)
            elif node.op == b"Mul":
                yield from _candidate(body, node)


def _gate(body: GraphBody, activation: Message) -> Iterator[tuple[str, _Settings]]:
    """Of the quarters i, c, f and o, only c has a tanh, and only f has a number added."""
    total = body.producer(activation.input[0])
    if total is not None and total.op in _ADDING and (quarter := _quarter(body, total.input[0])):
        amount = body.number(total.input[1])
        if amount is None:
            yield quarter[0], {}
        else:
            yield quarter[0], {"forget_bias": float(amount)} if quarter[1] == 2 else _OTHER_ORDER
    elif (quarter := _quarter(body, activation.input[0])) and activation.op == b"Tanh" and quarter[1] != 1:
        yield quarter[0], _OTHER_ORDER


def _candidate(body: GraphBody, product: Message) -> Iterator[tuple[str, _Settings]]:
    """The gate that multiplies c is i."""
    factors = filter(None, map(body.producer, product.input))
    quarters = [_quarter(body, node.input[0]) for node in factors if node.op in _ACTIVATIONS]
    if len(quarters) == 2 and quarters[0] and quarters[1] and {quarters[0][1], quarters[1][1]} != {0, 1}:
        yield quarters[0][0], _OTHER_ORDER


def _quarter(body: GraphBody, tensor: bytes) -> tuple[str, int] | None:
    """The bias, and which output it is, if the tensor is a part of (... + bias)."""
    split = body.producer(tensor)
    gates = body.producer(split.input[1]) if split is not None and split.op == b"Split" else None
    if gates is None or gates.op not in _ADDING:
        return None
    return body.variable(gates.input[1]), int(tensor.rpartition(b":")[2]) if b":" in tensor else 0
