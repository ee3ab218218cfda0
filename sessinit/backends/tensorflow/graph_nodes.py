"""A TensorFlow graph as a flat table of nodes: with its functions inlined, and its conditions settled."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from sessinit.backends.graph import reachable
from sessinit.backends.tensorflow.graph_operators import CALLS, NodeDef
from sessinit.core import limits
from sessinit.core.trees import descend

SWITCHES, IFS = ("Switch", "RefSwitch"), ("If", "StatelessIf")
ENTERS, _MERGES = ("Enter", "RefEnter"), ("Merge", "RefMerge")


@functools.cache
def definition(operator: str) -> Any:
    """None if TensorFlow has no such operator."""
    try:
        return tf.Graph().op_def_for_type(operator)
    except (tf.errors.NotFoundError, RuntimeError):
        return None


def typed_outputs(node: NodeDef) -> list[tuple[str, int]]:
    """For each output, the name of the operator's result that it belongs to, and the number of its dtype."""
    operator = definition(node.op)
    if operator is None:
        return []
    given = {**{each.name: each.default_value for each in operator.attr}, **node.attr}
    found = []
    for result in operator.output_arg:
        if result.type_list_attr:
            types = list(given[result.type_list_attr].list.type)
        else:
            count = min(given[result.number_attr].i, limits.ENTRIES) if result.number_attr else 1
            types = [given[result.type_attr].type if result.type_attr else result.type] * count
        found += [(result.name, dtype) for dtype in types]
    return found


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def full_name(tensor: str) -> str:
    return tensor if ":" in tensor or tensor.startswith("^") else tensor + ":0"


def data_inputs(node: NodeDef) -> list[str]:
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def make_node(operator: str, name: str, inputs: Iterable[str] = (), **attributes: dict[str, object]) -> NodeDef:
    values = {key: tf.compat.v1.AttrValue(**fields) for key, fields in attributes.items()}
    return tf.compat.v1.NodeDef(op=operator, name=name, input=inputs, attr=values)


def with_inputs(node: NodeDef, inputs: Iterable[str]) -> NodeDef:
    copy = tf.compat.v1.NodeDef()
    copy.CopyFrom(node)
    copy.input[:] = list(inputs)
    return copy


class Nodes(dict[str, NodeDef]):
    """By name. A change puts a new message in the place of the old one, so that a copy of the table is safe from it."""

    def __init__(self, path: str, nodes: Iterable[NodeDef], functions: Mapping[str, Any]) -> None:
        super().__init__((node.name, node) for node in nodes)
        self.path, self.functions = path, functions
        self.written_as: dict[str, tuple[str, str]] = {}  # of an inlined node: its function, and its name there

    def part(self, tensors: Iterable[str], fed: Collection[str] = ()) -> "Nodes":
        """What these tensors need, each node after those that it reads."""
        cut = {*fed, *("^" + node_of(tensor) for tensor in fed)}
        starts = (node_of(tensor) for tensor in tensors if tensor not in cut)
        names = reachable(starts, lambda name: (node_of(each) for each in self[name].input if each not in cut))
        part = Nodes(self.path, map(self.__getitem__, names), self.functions)
        part.written_as = self.written_as
        return part

    def outputs_of(self, name: str) -> list[str]:
        return [f"{name}:{index}" for index in range(len(typed_outputs(self[name])) or 1)]

    def dtype(self, tensor: str) -> tf.DType | None:
        """None if TensorFlow does not have its operator."""
        types = typed_outputs(self[node_of(tensor)])
        return tf.as_dtype(types[int(tensor.partition(":")[2])][1]).base_dtype if types else None

    def is_constant(self, node: NodeDef) -> bool:
        """A Const, or a quantised weight: a Dequantize of such."""
        if node.op != "Dequantize" or self.get(node.name) is not node:
            return node.op == "Const"
        return all(self[node_of(tensor)].op == "Const" for tensor in data_inputs(node))

    def takers(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self}
        for node in self.values():
            for name in dict.fromkeys(map(node_of, node.input)):
                found.setdefault(name, []).append(node.name)
        return found

    def rename(self, tensors: Mapping[str, str]) -> None:
        """Let the nodes read other tensors in the place of these. An empty name drops the input."""
        for name, node in self.items():
            if not tensors.keys().isdisjoint(node.input):
                self[name] = with_inputs(node, filter(None, (tensors.get(each, each) for each in node.input)))

    def called_functions(self) -> list[str]:
        def named_by(nodes: Iterable[NodeDef]) -> Iterator[str]:
            for node in nodes:
                named = (each.name for value in node.attr.values() for each in (value.func, *value.list.func))
                yield from (name for name in (node.op, *named) if name and (name != node.op or name in self.functions))

        return reachable(named_by(self.values()), lambda name: named_by(self.functions[name].node_def))

    def with_function_bodies(self) -> list[NodeDef]:
        return [*self.values(), *(node for name in self.called_functions() for node in self.functions[name].node_def)]

    def inline_calls(self) -> None:
        for _ in range(limits.DEPTH):
            calls = [node for node in self.values() if node.op in CALLS or node.op in self.functions]
            if not calls:
                return
            for node in calls:
                self._inline(node, node.attr["f"].func.name if node.op in CALLS else node.op, data_inputs(node))
        limits.require(self.path, "nesting depth", limits.DEPTH + 1, limits.DEPTH)

    def _inline(self, call: NodeDef, function_name: str, arguments: list[str]) -> None:
        function = self.functions[function_name]
        bound = dict(zip((each.name for each in function.signature.input_arg), arguments, strict=True))
        body, scope = {node.name: node for node in function.node_def}, call.name + "/"
        while any(scope + name in self for name in body):
            scope += "body/"

        def outside(tensor: str) -> str:
            name, *result = tensor.lstrip("^").split(":")
            if tensor.startswith("^"):
                return "^" + (node_of(bound[name]) if name in bound else scope + name)
            if name in bound:
                return bound[name]
            inner = self.functions.get(body[name].op)
            results = (
                [a.name for a in inner.signature.output_arg] if inner else [r for r, _ in typed_outputs(body[name])]
            )
            return f"{scope}{name}:{(results.index(result[0]) if results else 0) + int(result[1])}"

        for name, node in body.items():
            copy = with_inputs(node, map(outside, node.input))
            copy.name = scope + name
            self[copy.name], self.written_as[copy.name] = copy, (function_name, name)
        limits.require(self.path, "number of entries", len(self), limits.ENTRIES)
        results = function.signature.output_arg
        inputs = [outside(function.ret[result.name]) for result in results]
        inputs += [f"^{scope}{name}" for name in function.control_ret.values()]
        inputs += [tensor for tensor in call.input if tensor.startswith("^")]
        if results:
            self[call.name] = make_node("IdentityN", call.name, inputs, T={"list": {"type": [r.type for r in results]}})
        else:
            self[call.name] = make_node("NoOp", call.name, inputs)

    def loops(self) -> dict[str, str]:
        """For each node within a TensorFlow 1 loop, the name of the outermost one."""
        takers, found = self.takers(), dict[str, str]()

        def onward(place: tuple[str, int]) -> Iterator[tuple[str, tuple[str, int]]]:
            """A place is a node, and the number of loops that are open after it."""
            name, depth = place
            for taker in takers[name]:
                if depth and taker not in found:
                    yield "", (taker, depth + (self[taker].op in ENTERS) - (self[taker].op == "Exit"))

        enters = [node for node in self.values() if node.op in ENTERS]
        for enter in sorted(enters, key=lambda node: len(node.attr["frame_name"].s)):  # an inner name is longer
            for _, (name, _) in descend((enter.name, 1), onward):
                found.setdefault(name, enter.attr["frame_name"].s.decode())
        return found

    def next_conditions(self) -> dict[str, str]:
        """The predicate of each condition outside a loop, unless it depends on another such condition."""
        loops, takers = self.loops(), self.takers()
        nodes = [node for node in self.values() if node.op in (*SWITCHES, *IFS) and node.name not in loops]
        behind = set(reachable((node.name for node in nodes), takers.__getitem__))
        predicates = {node.name: node.input[node.op in SWITCHES] for node in nodes}
        return {name: tensor for name, tensor in predicates.items() if node_of(tensor) not in behind}

    def settle(self, outcomes: Mapping[str, bool]) -> None:
        """Keep only the branch that each of these conditions takes."""
        switches = {name: taken for name, taken in outcomes.items() if self[name].op in SWITCHES}
        self._drop_after({f"{name}:{int(not taken)}" for name, taken in switches.items()})
        for name, taken in outcomes.items():
            node = self.get(name)
            if node is not None and name in switches:
                operator = node.op.replace("Switch", "Identity")
                self[name] = make_node(operator, name, node.input[:1], T={"type": node.attr["T"].type})
            elif node is not None:
                self._inline(
                    node, node.attr["then_branch" if taken else "else_branch"].func.name, data_inputs(node)[1:]
                )
        self.rename({f"{name}:1": f"{name}:0" for name in switches})
        self.inline_calls()

    def _drop_after(self, untaken: set[str]) -> None:
        takers, dead = self.takers(), set[str]()

        def is_dead(tensor: str) -> bool:
            return tensor in untaken or node_of(tensor) in dead

        def dies(node: NodeDef) -> bool:
            if node.op in _MERGES:
                return all(is_dead(each) or self[node_of(each)].op == "NextIteration" for each in data_inputs(node))
            return any(map(is_dead, node.input))

        def dying_after(name: str) -> list[tuple[str, str]]:
            return [("", taker) for taker in takers[name] if taker not in dead and dies(self[taker])]

        for switch in map(node_of, untaken):
            for _, name in descend(switch, dying_after):
                if name != switch:
                    dead.add(name)
        for name, node in list(self.items()):
            if name in dead:
                del self[name]
            elif any(map(is_dead, node.input)):  # where the branches join
                alive = [each for each in data_inputs(node) if not is_dead(each)]
                self[name] = make_node(
                    "Merge" if alive[1:] else "Identity", name, alive, T={"type": node.attr["T"].type}
                )
                if alive[1:]:
                    self[name].attr["N"].i = len(alive)
