"""Recurrent cells whose steps are written out one after another, as static_rnn and Keras's unroll=True leave them.

A kernel is recurrent if one product with it leads to the next. The nodes between the two are one step of its cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sessinit.backends.graph import Node, Op
from sessinit.core.value import Value
from sessinit.originals.graphs.dataflow import Dataflow


class TimeStep(NamedTuple):
    parameters: list[Value]  # in order of use
    features: int


def steps_in(flow: Dataflow) -> Iterator[TimeStep]:
    """A step for each recurrent kernel. Whether its parameters make a cell is for the caller to see."""
    products: dict[Value, list[Node]] = {}
    for node in flow.nodes:
        is_plain = node.op is Op.MATMUL and not any(node.attributes["turned"]) and node.inputs[0] in flow.dynamic
        if is_plain and node.inputs[1] in flow.values:
            products.setdefault(flow.values[node.inputs[1]], []).append(node)
    for alike in products.values():
        nodes = _between(flow, *alike[-2:]) if len(alike) > 1 else _only_step(flow, alike[0])
        if nodes and (step := _step(flow, nodes)):
            yield step


def _between(flow: Dataflow, first: Node, last: Node) -> list[Node]:
    """The nodes on any path from one to the other, with the first."""
    window = flow.nodes[flow.time[first] : flow.time[last]]
    after, before = set(first.outputs), set(last.inputs)
    for node in window:
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    found = []
    for node in reversed(window):
        if not after.isdisjoint(before.intersection(node.outputs)):
            before.update(node.inputs)
            found.append(node)
    return found[::-1]


def _only_step(flow: Dataflow, product: Node) -> list[Node]:
    """The last output of a bidirectional layer needs one backward step, whose input is joined to a state of zeros."""
    joined = flow.producers.get(product.inputs[0])
    if joined is None or joined.op is not Op.CONCAT or len(joined.inputs) != 2:
        return []
    given, state = joined.inputs
    if state in flow.dynamic or flow.array(state).any():
        return []
    # A GRU joins the input again, to what its gates have made of the state.
    others = (flow.next_node(node.outputs[0]) for node in flow.consumers[given] if node.op is Op.CONCAT)
    products = [product, *(other for other in others if other and _between(flow, product, other))]
    return [node for each in products for node in (each, flow.next_node(each.outputs[0])) if node]


def _step(flow: Dataflow, nodes: list[Node]) -> TimeStep | None:
    """TensorFlow 1 joins the input to the state. Keras has a product of the input alone, and adds that."""
    joined = flow.producers.get(nodes[0].inputs[0])
    if joined and joined.op is Op.CONCAT:
        given = joined.inputs[0]
    else:
        inner = {tensor for node in nodes for tensor in node.outputs}
        added = (tensor for node in nodes if node.op is Op.ADD for tensor in flow.dynamic_inputs(node))
        ways = [way for tensor in added if tensor not in inner and (way := _from_a_product(flow, tensor))]
        if not ways:
            return None
        given, nodes = ways[0][0].inputs[0], [*ways[0], *nodes]
    if given not in flow.arrays:
        return None
    parameters = dict.fromkeys(value for node in nodes for value in flow.parameters_of(node))
    return TimeStep(list(parameters), flow.arrays[given].shape[-1])


def _from_a_product(flow: Dataflow, tensor: str) -> list[Node]:
    """The nodes from a product to this tensor, if they only add a bias and take a part."""
    way: list[Node] = []
    while (node := flow.producers.get(tensor)) and len(flow.dynamic_inputs(node)) == 1:
        way.insert(0, node)
        if node.op not in (Op.ADD, Op.SPLIT, Op.SLICE):
            break
        (tensor,) = flow.dynamic_inputs(node)
    return way if way and way[0].op is Op.MATMUL else []
