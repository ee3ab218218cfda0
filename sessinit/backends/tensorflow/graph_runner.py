"""Running a TensorFlow graph in a session of our own, and translating its nodes."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sessinit.backends import graph
from sessinit.backends.graph import GraphRun, Node, Op, Replaced, SignatureDef, TensorSpec, reachable
from sessinit.backends.tensorflow import graph_operators
from sessinit.backends.tensorflow.graph_nodes import (
    ENTERS,
    Nodes,
    definition,
    full_name,
    make_node,
    node_of,
    typed_outputs,
    with_inputs,
)
from sessinit.backends.tensorflow.graph_operators import ALLOWED, INPUTS, QUANTISING, VARIABLES, NodeDef
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import file_error, some
from sessinit.core.value import Value, compute
from sessinit.sources import registry
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import constants, messages

v1 = tf.compat.v1
_UPDATES = re.compile(r"Assign|Apply")
_BACKWARD = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_PRODUCTS = (Op.MATMUL, Op.EINSUM, Op.CONVOLUTION, Op.LOOP)


class TensorFlowGraph:
    def __init__(self, source: Source, graph_def: Any) -> None:
        self.source, self._graph_def, self._versions = source, graph_def, graph_def.versions
        self.signatures: dict[str, SignatureDef] = {}
        self.variables: dict[str, Value] = {}  # by node
        for node in graph_def.node:
            node.input[:] = list(map(full_name, node.input))
        functions = {function.signature.name: function for function in graph_def.library.function}
        self.nodes = Nodes(source.path, graph_def.node, functions)
        self.nodes.inline_calls()

    def find(self, name: str) -> str | None:
        tensor = full_name(name)
        node, index = self.nodes.get(node_of(tensor)), tensor.partition(":")[2]
        if node is None or not index.isdigit():
            return None
        return tensor if definition(node.op) is None or int(index) < len(typed_outputs(node)) else None

    def spec(self, tensor: str) -> TensorSpec:
        node, index, dtype = self.nodes[node_of(tensor)], int(tensor.partition(":")[2]), self.nodes.dtype(tensor)
        shape = tf.TensorShape(None)
        if node.op.startswith("Placeholder") and "shape" in node.attr:
            # Early versions wrote an unknown shape like that of a scalar.
            if node.attr["shape"].shape.dim or self._versions.producer > 21:
                shape = tf.TensorShape(node.attr["shape"].shape)
        elif "_output_shapes" in node.attr:
            shape = _declared_shape(node, index)
        else:
            with contextlib.suppress(LookupError, ValueError, tf.errors.OpError):  # an operator that TensorFlow lacks
                shape = self._inferred_shape(tensor)
        is_plain = dtype is not None and dtype.is_numpy_compatible
        return TensorSpec(
            None if shape.rank is None else tuple(shape), np.dtype(dtype.as_numpy_dtype) if dtype and is_plain else None
        )

    def _inferred_shape(self, tensor: str) -> tf.TensorShape:
        """TensorFlow runs operators to infer a shape, ReadFile among them. So placeholders stand for unlisted ones."""
        nodes, stand_ins = self.nodes.part([tensor]), {}
        for name, node in list(nodes.items()):
            within = Nodes(nodes.path, [node], nodes.functions).with_function_bodies()
            if all(each.op in ALLOWED or each.op in nodes.functions or each.op == "Placeholder" for each in within):
                continue
            del nodes[name]
            stand_ins[f"^{name}"] = ""
            for index, (_, dtype) in enumerate(typed_outputs(node)):
                own, shape = f"{name}/unlisted_{index}", _declared_shape(node, index).as_proto()
                nodes[own] = make_node("Placeholder", own, dtype={"type": dtype}, shape={"shape": shape})
                stand_ins[f"{name}:{index}"] = f"{own}:0"
        nodes.rename(stand_ins)
        tensor = stand_ins.get(tensor, tensor)
        return self._imported(nodes.part([tensor])).get_tensor_by_name(tensor).shape

    def inputs_of(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        def is_input(tensor: str) -> bool:
            return bool(INPUTS.fullmatch(self.nodes[node_of(tensor)].op))

        def read_by(tensor: str) -> Sequence[str]:
            return () if tensor in fed or is_input(tensor) else self.nodes[node_of(tensor)].input

        found = {t for t in reachable(outputs, read_by) if is_input(t) and t not in fed and not t.startswith("^")}
        order = {name: position for position, name in enumerate(self.nodes)}
        return sorted(found, key=lambda tensor: (order[node_of(tensor)], tensor))

    def parsed_from(self, strings: str, outputs: Sequence[str]) -> list[str]:
        nodes = self.nodes.part(outputs)
        takers, read = nodes.takers(), {tensor for node in nodes.values() for tensor in node.input}

        def onward(tensor: str) -> list[str]:
            made = (each for name in takers[node_of(tensor)] for each in nodes.outputs_of(name))
            return [] if _holds_numbers(nodes, tensor) else [each for each in made if each in read]

        return [tensor for tensor in reachable([strings], onward) if _holds_numbers(nodes, tensor)]

    def likely_outputs(self) -> list[str]:
        """The last floats that are computed from each set of inputs: before any labels come in, and after."""
        nodes, loops, takers = self.nodes, self.nodes.loops(), self.nodes.takers()

        def onward(tensor: str) -> Iterator[str]:
            for node in map(nodes.__getitem__, takers[node_of(tensor)]):
                is_forward = not _BACKWARD.search(node.name) and not _UPDATES.search(node.op)
                if tensor in node.input and is_forward and ALLOWED.get(node.op) is not Op.SHAPE:
                    yield from nodes.outputs_of(node.name)

        def is_result(tensor: str) -> bool:
            node, dtype = nodes[node_of(tensor)], nodes.dtype(tensor)
            is_main = tensor.endswith(":0") or node.op == "IdentityN"
            is_inner = node.name in loops or node.op.startswith(("Switch", "TensorArray"))
            return is_main and not is_inner and (dtype is None or dtype.is_floating)

        data: dict[str, tuple[str, ...]] = {}  # by tensor: the inputs of the graph that it is computed from
        for given in (t for name, node in nodes.items() if INPUTS.fullmatch(node.op) for t in nodes.outputs_of(name)):
            if self.spec(given).shape != ():
                for tensor in reachable([given], onward):
                    data[tensor] = (*data.get(tensor, ()), given)
        ends: list[str] = []
        for sources in dict.fromkeys(data.values()):
            alike = [t for t in data if data[t] == sources and t not in sources and is_result(t)]
            earlier = nodes.part(each for tensor in alike for each in nodes[node_of(tensor)].input)
            ends += [tensor for tensor in alike if node_of(tensor) not in earlier]
        return self._likeliest(ends, data) if len(ends) > 1 else ends

    def _likeliest(self, ends: list[str], data: Mapping[str, Sequence[str]]) -> list[str]:
        """An output comes after a product with weights, and before none. A loss needs labels, or is a scalar."""
        nodes = self.nodes
        products = [node for node in nodes.values() if ALLOWED.get(node.op) in _PRODUCTS and f"{node.name}:0" in data]
        weighted = {node.name for node in products if not data.keys() >= set(node.input)}
        inner = nodes.part(tensor for name in weighted for tensor in nodes[name].input)
        outer = [t for t in ends if node_of(t) not in inner and not weighted.isdisjoint(nodes.part([t]))]
        return sorted(outer or ends, key=lambda t: (self.spec(t).shape == (), len(data[t]), -len(nodes.part([t]))))

    def run(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], replaced: Replaced) -> GraphRun:
        nodes = self.nodes.part(outputs, feeds)
        fed = {tensor: f"{tensor.replace(':', '/fed_')}:0" for tensor in feeds}
        nodes.rename({**fed, **{"^" + node_of(tensor): "" for tensor in feeds}})
        given = {fed[tensor]: array for tensor, array in feeds.items()}
        for tensor, array in given.items():
            nodes[node_of(tensor)] = _placeholder(node_of(tensor), array)
        wanted = [fed.get(tensor, tensor) for tensor in outputs]
        execute = functools.partial(self._execute, given=given, replaced=replaced)
        while conditions := nodes.next_conditions():
            outcomes = execute(nodes.part(conditions.values()), list(set(conditions.values())))
            nodes.settle({name: bool(outcomes[predicate]) for name, predicate in conditions.items()})
            if untaken := [tensor for tensor in wanted if node_of(tensor) not in nodes]:
                cause = f"{some(untaken)} lies in a branch that the example does not take"
                raise file_error(self.source.path, cause, "Choose other outputs=.")
            nodes = nodes.part(wanted)
        nodes = nodes.part(wanted)
        self._require_allowed(nodes, given)
        stored = self._parameters(nodes)
        translated = self._translated(nodes, wanted, {*stored, *given})
        read = {*wanted, *(tensor for node in translated for tensor in node.inputs)}
        computed = [(node, t) for node in translated if node.op is not Op.IDENTITY for t in node.outputs]
        fetches = [t for node, t in computed if (t in read or node.op is Op.SPLIT) and _holds_numbers(nodes, t)]
        arrays = {**execute(nodes, fetches), **given}
        return GraphRun(translated, arrays, given.keys(), stored, _forget_bias(nodes))

    def _require_allowed(self, nodes: Nodes, given: Collection[str]) -> None:
        path = self.source.path
        others: dict[str, str] = {}
        for node in nodes.with_function_bodies():
            is_fed = node.op == "Placeholder" and f"{node.name}:0" in given
            if node.op not in ALLOWED and node.op not in nodes.functions and not is_fed and not nodes.is_constant(node):
                others.setdefault(node.op, f"{node.op} (at {node.name!r})")
        if found := [shown for operator, shown in others.items() if QUANTISING.fullmatch(operator)]:
            raise graph.quantised(path, found)
        if found := [shown for operator, shown in others.items() if definition(operator) is None]:
            raise graph.missing(path, found, "TensorFlow")
        if others:
            raise graph.forbidden(path, others.values())

    def _parameters(self, nodes: Nodes) -> dict[str, Value]:
        variables = [name for name, node in nodes.items() if node.op in VARIABLES]
        if absent := [name for name in variables if name not in self.variables]:
            cause = f"it has no value for the variables {some(absent)}, which its outputs need"
            way_out = "Pass the checkpoint that was saved with this graph, or a session in which they are initialised."
            raise file_error(self.source.path, cause, way_out)
        found = {name: self.variables[name] for name in variables}
        for name, node in nodes.items():
            if nodes.is_constant(node) and (entry := self._constant(nodes, node)):
                found[name] = entry
        return {f"{name}:0": value for name, value in found.items() if dtypes.kind(value.dtype) == "float"}

    def _constant(self, nodes: Nodes, node: NodeDef) -> Entry | None:
        """Its entry, if it may be a weight. A scalar is one only if it was a variable before the graph was frozen."""
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            sizes = [axis.size for axis in tensor.tensor_shape.dim]
            if (
                not tf.as_dtype(tensor.dtype).is_floating
                or not all(sizes)
                or not (sizes or f"{node.name}/read" in nodes)
            ):
                return None
        function, name = nodes.written_as.get(node.name, ("", node.name))
        keys = (f"{function}/{name}", name) if function else (name,)
        if not self.variables and (not function or self.source.format == registry.SAVED_MODEL):
            for key in filter(self.source.entries.__contains__, keys):
                return self.source.entries[key]
        key = next(filter(self._constants.__contains__, keys), "")
        return constants.add_unlisted(self.source, key, self._constants[key]) if key else None

    @functools.cached_property
    def _constants(self) -> dict[str, constants.Constant]:
        """Under the names by which a replay will find them."""
        return constants.weights_in(messages.parse("Graph", self._graph_def.SerializeToString()))

    def _translated(self, nodes: Nodes, outputs: Sequence[str], known: Collection[str]) -> list[Node]:
        """A TensorFlow 1 loop becomes one node, from what enters it to what leaves it."""
        loops, producers = nodes.loops(), dict[str, Node]()
        whole = {loop: Node(Op.LOOP, loop.removesuffix("/while_context"), [], []) for loop in loops.values()}
        for name in {**self.nodes, **nodes}:  # in the order in which they were made
            message = nodes.get(name)
            if message is None or f"{name}:0" in known:
                continue
            tensors = [f"{name}:{index}" for index in range(len(typed_outputs(message)))]
            if name not in loops:
                node = graph_operators.translated(message, tensors)
            else:
                node = whole[loops[name]]
                node.inputs += [
                    each for each in message.input[:1] if message.op in ENTERS and node_of(each) not in loops
                ]
                tensors = tensors if message.op == "Exit" else []
                node.outputs += tensors
            producers.update(dict.fromkeys(tensors, node))
        order = reachable(outputs, lambda tensor: producers[tensor].inputs if tensor in producers else ())
        return list(dict.fromkeys(producers[tensor] for tensor in order if tensor in producers))

    def _imported(self, nodes: Nodes) -> tf.Graph:
        graph_def = v1.GraphDef(versions=self._versions)
        graph_def.node.extend(nodes.values())
        graph_def.library.function.extend(nodes.functions[name] for name in nodes.called_functions())
        for node in (*graph_def.node, *(n for function in graph_def.library.function for n in function.node_def)):
            node.device = ""
            for key in [key for key in node.attr if key.startswith("_")]:  # placements, and hints for compilers
                del node.attr[key]
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(graph_def, name="")
        return imported

    def _execute(
        self, nodes: Nodes, fetches: list[str], given: Mapping[str, np.ndarray], replaced: Replaced
    ) -> dict[str, np.ndarray]:
        self._require_allowed(nodes, given)
        nodes = nodes.part(nodes)
        feeds = {tensor: array for tensor, array in given.items() if node_of(tensor) in nodes}
        for tensor, value in self._parameters(nodes).items():
            if nodes[node_of(tensor)].op not in VARIABLES and value.entries[0].name in replaced:
                feeds[tensor] = replaced[value.entries[0].name]
        initial = {}
        for name in [name for name, node in nodes.items() if node.op in VARIABLES]:
            array = initial[name] = compute(
                self.variables[name], lambda e: replaced[e.name] if e.name in replaced else self.source.read(e.name)
            )
            nodes.update(_with_initialiser(nodes[name], array))
        config = v1.ConfigProto(device_count={"GPU": 0})  # a GPU may round products to 19 bits
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        with v1.Session(graph=self._imported(nodes), config=config) as session:
            values = {f"{name}/stored:0": array for name, array in initial.items()}
            session.run([f"{name}/restore" for name in initial], values)
            return dict(zip(fetches, map(np.asarray, session.run(fetches, feeds)), strict=True))


def _declared_shape(node: NodeDef, index: int) -> tf.TensorShape:
    for key in ("_output_shapes", "output_shapes"):  # the second is an iterator's
        if key in node.attr and index < len(node.attr[key].list.shape):
            return tf.TensorShape(node.attr[key].list.shape[index])
    return tf.TensorShape(None)


def _placeholder(name: str, array: np.ndarray) -> NodeDef:
    dtype, shape = tf.as_dtype(array.dtype).as_datatype_enum, tf.TensorShape(array.shape).as_proto()
    return make_node("Placeholder", name, dtype={"type": dtype}, shape={"shape": shape})


def _with_initialiser(variable: NodeDef, array: np.ndarray) -> dict[str, NodeDef]:
    name, dtype = variable.name, {"type": variable.attr["dtype"].type}
    own = with_inputs(variable, ())
    own.attr["shared_name"].s = name.encode()  # a SavedModel may give two variables one name
    stored, inputs = _placeholder(f"{name}/stored", array), [name, f"{name}/stored"]
    if variable.op == "VarHandleOp":
        assign = make_node("AssignVariableOp", f"{name}/restore", inputs, dtype=dtype)
    else:
        assign = make_node("Assign", f"{name}/restore", inputs, T=dtype, validate_shape={"b": False})
    return {node.name: node for node in (own, stored, assign)}


def _holds_numbers(nodes: Nodes, tensor: str) -> bool:
    dtype = nodes.dtype(tensor)
    return dtype is not None and (dtype.is_floating or dtype.is_integer or dtype.is_bool)


def _forget_bias(nodes: Nodes) -> float:
    """What a TensorFlow 1 LSTM cell adds to the third quarter of its gates."""
    for body in (nodes.values(), *(nodes.functions[name].node_def for name in nodes.called_functions())):
        by_name = {node.name: node for node in body}
        for node in by_name.values():
            if node.op in ("BlockLSTM", "LSTMBlockCell"):
                return float(node.attr["forget_bias"].f) if "forget_bias" in node.attr else 1.0
            if node.op in ("Add", "AddV2") and node.input[0].endswith(":2"):
                split, number = (by_name.get(node_of(tensor)) for tensor in node.input[:2])
                if split is not None and number is not None and (split.op, number.op) == ("Split", "Const"):
                    return float(tf.make_ndarray(number.attr["value"].tensor).flat[0])
    return 0.0
