"""Which tensors of a graph's run depend on the example, and which stored tensors the others are made of."""

import contextlib
from dataclasses import replace
from enum import Enum

import numpy as np

from sessinit.backends.graph import GraphRun, Node, Op
from sessinit.core.conversions import Concat, Reshape, Slice, Transpose
from sessinit.core.value import Derived, Value, convert, known_shape
from sessinit.originals.activations import Activation
from sessinit.originals.recording import Recording
from sessinit.transforms.regroup import reshaped, size_of


class Treatment(Enum):
    """What a parameter went through on its way into a static tensor."""

    PLAIN = 0
    PRODUCT = 1  # it was multiplied by another parameter
    ROOT = 2


class Dataflow:
    """A tensor is dynamic if it depends on the values of a fed array or comes out of a table. Any other is static."""

    def __init__(self, run: GraphRun, recording: Recording) -> None:
        self.arrays, self._recording = run.arrays, recording
        self._origins = run.origins()
        self.nodes: list[Node] = []  # without identities
        self.producers: dict[str, Node] = {}
        self.consumers: dict[str, list[Node]] = {}
        self.dynamic = {tensor for tensor in run.fed if run.arrays[tensor].ndim}
        self.values = dict(run.stored)  # the static tensors that are parameters in another layout
        # Of each static tensor.
        self.parameters = {tensor: {value: Treatment.PLAIN} for tensor, value in run.stored.items()}
        self.added: dict[Value, float] = {}  # the number that is added to a parameter, as epsilon is to a variance
        self._activations: dict[str, Activation] = {}
        for node in run.nodes:
            if node.op not in (Op.IDENTITY, Op.SHAPE):
                self._add(replace(node, inputs=[self.origin(tensor) for tensor in node.inputs]))
        self.time = {node: index for index, node in enumerate(self.nodes)}

    def origin(self, tensor: str) -> str:
        return self._origins.get(tensor, tensor)

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        for tensor in dict.fromkeys(node.inputs):
            self.consumers.setdefault(tensor, []).append(node)
        if self.dynamic_inputs(node) or self.is_lookup(node):
            self.dynamic.update(node.outputs)
            return
        given = [self.parameters[tensor] for tensor in node.inputs if self.parameters.get(tensor)]
        if not given:
            return
        least = Treatment.PRODUCT if node.op in (Op.MULTIPLY, Op.DIVIDE) and len(given) > 1 else Treatment.PLAIN
        least = Treatment.ROOT if node.op is Op.ROOT else least
        made_of = {value: Treatment(max(how.value, least.value)) for each in given for value, how in each.items()}
        numbers = [self.arrays[t] for t in node.inputs if t in self.arrays and self.arrays[t].size == 1]
        if node.op is Op.ADD and numbers:
            self.added.update(dict.fromkeys(made_of, float(numbers[0].item())))
        for output in node.outputs:
            self.parameters[output] = made_of
            with contextlib.suppress(LookupError, ValueError):  # it is more than another layout
                self.values[output] = self._laid_out(node, output)

    def is_lookup(self, node: Node) -> bool:
        table = self.values.get(node.inputs[0]) if node.op is Op.GATHER else None
        return table is not None and len(known_shape(table)) == 2

    def _laid_out(self, node: Node, output: str) -> Value:
        value, shape = self.values[node.inputs[0]], self.arrays[output].shape
        if node.op is Op.RESHAPE:
            if isinstance(value, Derived) and isinstance(value.conversion, Reshape):
                value = value.inputs[0]
            return reshaped(value, shape)
        if node.op is Op.TRANSPOSE:
            order = self.arrays[node.inputs[1]].tolist() if node.inputs[1:] else node.attributes.get("order")
            order = tuple(order or reversed(range(len(shape))))
            return value if list(order) == sorted(order) else convert(Transpose(order), value)
        (axis,) = (axis for axis, (a, b) in enumerate(zip(known_shape(value), shape, strict=True)) if a != b)
        if node.op is Op.CONCAT:
            return convert(Concat(axis), *(self.values[tensor] for tensor in node.inputs))
        if node.op is Op.SPLIT:
            start = sum(self.arrays[earlier].shape[axis] for earlier in node.outputs[: node.outputs.index(output)])
        elif node.op is Op.SLICE:
            starts = self.arrays[node.inputs[1]].tolist() if node.inputs[1:] else node.attributes["starts"]
            start = max(starts, key=abs) % known_shape(value)[axis]
        else:
            raise ValueError(node.op)
        part = convert(Slice(axis, start, start + shape[axis]), value)
        if not np.array_equal(self._recording.compute(part), self.arrays[output]):
            raise ValueError("it takes every other row, say")
        return part

    def array(self, tensor: str) -> np.ndarray:
        return self.arrays[tensor] if tensor in self.arrays else self._recording.compute(self.values[tensor])

    def dynamic_inputs(self, node: Node) -> list[str]:
        return [tensor for tensor in node.inputs if tensor in self.dynamic]

    def parameters_of(self, node: Node) -> dict[Value, Treatment]:
        return {value: how for tensor in node.inputs for value, how in self.parameters.get(tensor, {}).items()}

    def next_node(self, tensor: str) -> Node | None:
        """The one node that takes the tensor, after any reshapes."""
        while len(consumers := self.consumers.get(tensor, [])) == 1:
            if consumers[0].op not in (Op.RESHAPE, Op.REGROUP):
                return consumers[0]
            tensor = consumers[0].outputs[0]
        return None

    def added_next(self, tensor: str, size: int) -> tuple[Node, Value] | None:
        """The addition of a parameter of this size that comes next, if one does."""
        node = self.next_node(tensor)
        if node is None or node.op is not Op.ADD:
            return None
        biases = [self.values[each] for each in node.inputs if each in self.values]
        return (node, biases[0]) if biases and size_of(biases[0]) == size else None

    def activations(self, *tensors: str) -> list[Activation]:
        """Those of the tensors that hold any numbers."""
        known = [tensor for tensor in tensors if tensor in self.arrays and self.arrays[tensor].size]
        for tensor in known:
            if tensor not in self._activations:
                self._activations[tensor] = self._recording.padding.activation(self.arrays[tensor])
        return [self._activations[tensor] for tensor in known]

    def activation(self, tensor: str) -> Activation | None:
        return next(iter(self.activations(tensor)), None)
