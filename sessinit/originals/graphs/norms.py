"""Finding the norms in a graph, whether each is one operator or is written out in plain ones."""

from typing import NamedTuple

from sessinit.backends.graph import Node, Op
from sessinit.conventions.layer_settings import Settings
from sessinit.core.value import Value
from sessinit.originals.graphs.dataflow import Dataflow, Treatment
from sessinit.transforms.regroup import size_of

_ELEMENTWISE = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)
_WITHIN_A_NORM = (*_ELEMENTWISE, Op.RESHAPE, Op.ROOT, Op.MEAN, Op.ARITHMETIC, Op.NORM)
_MOST_STEPS = 24


class Norm(NamedTuple):
    values: dict[str, Value]  # by role
    inputs: list[str]
    nodes: list[Node]  # those that take its parameters, and last the one that gives its output
    settings: Settings


def starting_at(flow: Dataflow, node: Node) -> Norm | None:
    if node.op is Op.NORM:
        return _fused(flow, node)
    return _by_own_statistics(flow, node) or _by_stored_statistics(flow, node)


def _fused(flow: Dataflow, node: Node) -> Norm | None:
    given = zip(("weight", "bias", "mean", "variance"), node.inputs[1:], strict=False)
    values = {role: flow.values[tensor] for role, tensor in given if tensor in flow.values}
    following = flow.next_node(node.outputs[0])
    is_scaled_next = following and following.op is Op.MULTIPLY and flow.parameters_of(following)
    if following and is_scaled_next and node.outputs[0] not in following.inputs and "mean" not in values:
        return Norm({}, [], [node], {})  # a group norm: the operator has dummies, and the parameters follow a reshape
    return Norm(values, node.inputs[:1], [node], node.settings) if values else None


def _by_own_statistics(flow: Dataflow, node: Node) -> Norm | None:
    """A layer, group, instance or RMS norm, from the multiplication by its scale."""
    parameters, dynamic = flow.parameters_of(node), flow.dynamic_inputs(node)
    if node.op is not Op.MULTIPLY or len(parameters) != 1 or not (inputs := _normalised(flow, dynamic[0])):
        return None
    (scale,) = parameters
    values, nodes = {"weight": scale}, [node]
    # It may scale the statistics, which meet the input later.
    if flow.arrays[dynamic[0]].size < flow.arrays[inputs[0]].size:
        nodes += _until_joined(flow, node)
        if offsets := [value for later in nodes[1:] for value in flow.parameters_of(later)]:
            values["bias"] = offsets[0]
    if "bias" not in values and (found := flow.added_next(nodes[-1].outputs[0], size_of(scale))):
        nodes.append(found[0])
        values["bias"] = next(iter(flow.parameters_of(found[0])))
    return Norm(values, inputs, nodes, {"kind": "norm"})


def _normalised(flow: Dataflow, tensor: str) -> list[str]:
    """The one tensor whose statistics made this one. If that is centred, what it was before comes first."""
    frontier, passed = {tensor}, set[Op]()
    found: list[str] = []
    for _ in range(_MOST_STEPS):
        producers = [flow.producers[each] for each in frontier if each in flow.producers]
        latest = max(producers, key=flow.time.__getitem__, default=None)
        if latest is None or latest.op not in _WITHIN_A_NORM:
            break
        if latest.op is Op.NORM:
            inner = _fused(flow, latest)
            return found if found or (inner and inner.values) else latest.inputs[:1]
        if any(size_of(value) > 1 for value in flow.parameters_of(latest)):
            break
        passed.add(latest.op)
        frontier = frontier - set(latest.outputs) | set(flow.dynamic_inputs(latest))
        if len(frontier) > 1:
            continue
        if found:
            return [*frontier, *found] if passed - {Op.RESHAPE} == {Op.SUBTRACT, Op.MEAN} else found
        # The input has several consumers, unlike the steps between it and its variance.
        if {Op.ROOT, Op.MEAN} <= passed and any(len(flow.consumers[each]) > 1 for each in frontier):
            found, passed = list(frontier), set()
    return found


def _until_joined(flow: Dataflow, start: Node) -> list[Node]:
    """The nodes after this one, up to the first through which all their results pass."""
    nodes: list[Node] = []
    waiting = set(flow.consumers.get(start.outputs[0], ()))
    while waiting and len(nodes) < _MOST_STEPS:
        node = min(waiting, key=flow.time.__getitem__)
        waiting.remove(node)
        nodes.append(node)
        if node.op not in _WITHIN_A_NORM:
            return []
        if not waiting and node.op is not Op.RESHAPE:
            break
        waiting.update(flow.consumers.get(node.outputs[0], ()))
    return nodes


def _by_stored_statistics(flow: Dataflow, start: Node) -> Norm | None:
    """A batch norm as a row of steps with static operands. An exporter may have left only a scale and an offset."""
    values: dict[str, Value] = {}
    nodes: list[Node] = []
    node: Node | None = start
    while node and node.op in _ELEMENTWISE and len(flow.dynamic_inputs(node)) == 1 and "bias" not in values:
        fresh = {value: how for value, how in flow.parameters_of(node).items() if value not in values.values()}
        size = max(map(size_of, [*values.values(), *fresh]), default=1)
        fresh = {value: how for value, how in fresh.items() if size_of(value) > 1 or size == 1}
        is_scaled = not values.keys().isdisjoint(("weight", "variance"))
        roles = {_role(node, how, is_scaled): value for value, how in fresh.items()}
        is_alike = all(size_of(value) == size for value in [*values.values(), *fresh])
        if not roles or len(roles) < len(fresh) or roles.keys() & values.keys() or not is_alike:
            break
        values.update(roles)
        nodes.append(node)
        node = flow.next_node(node.outputs[0])
    if "variance" in values:
        settings = {"kind": "norm", "norm": "batch", "epsilon": flow.added.get(values["variance"], 0.0)}
    elif values.keys() == {"weight", "bias"}:
        settings = {"kind": "norm", "is_affine": True}
    else:
        return None
    return Norm(values, flow.dynamic_inputs(start), nodes, settings)


def _role(node: Node, how: Treatment, is_scaled: bool) -> str:
    if node.op in (Op.MULTIPLY, Op.DIVIDE):
        return "variance" if how is Treatment.ROOT else "weight"
    return "mean" if how is Treatment.PRODUCT or (node.op is Op.SUBTRACT and not is_scaled) else "bias"
