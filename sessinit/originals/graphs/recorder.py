"""Finding the uses of parameters in one run of a graph: the nodes that take a dynamic tensor and a static one."""

from collections.abc import Mapping, Sequence

from sessinit.backends.graph import GraphRun, Node, Op
from sessinit.core import dtypes
from sessinit.core.conversions import Transpose
from sessinit.core.value import Derived, Value, known_shape
from sessinit.originals.activations import Activation
from sessinit.originals.graphs import cells, norms, unrolled
from sessinit.originals.graphs.dataflow import Dataflow
from sessinit.originals.recording import ONLY_OUTPUT, Operation, Outputs, Recording, Use
from sessinit.transforms import einsum
from sessinit.transforms.regroup import reshaped, size_of


def record(run: GraphRun, outputs: Mapping[str, str], recording: Recording) -> Recording:
    """Fill in the recording. `outputs`: the tensors, by the keys that the user knows them by."""
    flow = Dataflow(run, recording)
    _UseFinder(flow, recording, run.forget_bias).find_uses()
    recording.outputs = Outputs(has_keys=len(outputs) > 1 and not all(key.isdigit() for key in outputs))
    for key, tensor in outputs.items():
        if output := flow.activation(flow.origin(tensor)):
            recording.outputs.tensors[key or ONLY_OUTPUT] = output
        else:
            recording.outputs.others[key] = "a tensor without numbers"
    for node in flow.nodes:
        output = flow.activation(node.outputs[0]) if node.outputs[0] in flow.dynamic else None
        if output and output.is_float:
            recording.inner[node.outputs[0]] = output
            if node.op is Op.STEP and (given := flow.activation(node.inputs[0])):
                recording.operations.append(Operation(node.name, node.settings, given, output))
    integers = (entry for entry in recording.source.entries.values() if dtypes.kind(entry.dtype) == "int")
    recording.integers = {entry.name: entry for entry in integers if len(entry.shape) > 1}
    return recording


class _UseFinder:
    def __init__(self, flow: Dataflow, recording: Recording, forget_bias: float) -> None:
        self._flow, self._recording, self._forget_bias = flow, recording, forget_bias
        self._done: set[Node] = set()
        self._unrolled: dict[Value, list[cells.Cell]] = {}  # those that are yet to be met, by their first parameter
        self._in_cells: set[Value] = set()
        for parameters, features in unrolled.steps_in(flow):
            if self._in_cells.isdisjoint(parameters) and (found := self._cells(parameters, features)):
                self._unrolled[parameters[0]] = found
                self._in_cells.update(parameters)

    def find_uses(self) -> None:
        """Each finder says whether it has recognised the node."""
        flow = self._flow
        finders = {
            Op.MATMUL: self._matmul,
            Op.EINSUM: self._einsum,
            Op.CONVOLUTION: self._convolution,
            Op.GATHER: self._lookup,
            Op.RECURRENT: self._recurrent,
            Op.LOOP: self._loop,
        }
        for node in flow.nodes:
            parameters = flow.parameters_of(node)
            if node in self._done or node.outputs[0] not in flow.dynamic or not parameters:
                continue
            if not self._in_cells.isdisjoint(parameters):
                for value in parameters:
                    self._add_cells(node, self._unrolled.pop(value, ()), "")
            elif not finders.get(node.op, self._norm)(node):
                for value in parameters:
                    self._add(node, {"weight": value}, flow.activations(*flow.dynamic_inputs(node)[:1]))

    def _add(self, node: Node, values: dict[str, Value], inputs: list[Activation], outputs_first: bool = False) -> Use:
        uses = self._recording.uses
        uses.append(Use(node.name, values, len(uses), outputs_first, inputs))
        return uses[-1]

    def _add_product(self, node: Node, given: str, kernel: Value, width: int, outputs_first: bool) -> Use:
        flow, values, output = self._flow, {"weight": kernel}, node.outputs[0]
        bias = flow.values.get(node.inputs[2]) if node.inputs[2:] else None
        if bias is None and not node.attributes.get("is_fused") and (found := flow.added_next(output, width)):
            self._done.add(found[0])
            bias, output = found[1], found[0].outputs[0]
        if bias is not None:
            values["bias"] = reshaped(bias, (size_of(bias),)) if node.op is not Op.EINSUM else bias
        before = flow.producers.get(given)
        if before and before.op is Op.REGROUP:
            given = before.inputs[0]
        use = self._add(node, values, flow.activations(given), outputs_first)
        use.output = None if node.attributes.get("is_fused") else flow.activation(output)
        use.settings = node.settings
        return use

    def _matmul(self, node: Node) -> bool:
        side = 0 if node.inputs[1] in self._flow.dynamic else 1
        kernel = self._flow.values.get(node.inputs[side])
        if kernel is None or size_of(kernel) != known_shape(kernel)[-1] * (1, *known_shape(kernel))[-2]:
            return False
        kernel = reshaped(
            kernel, (*known_shape(kernel), 1)[:2] if len(known_shape(kernel)) < 3 else known_shape(kernel)[-2:]
        )
        is_turned = node.attributes["turned"][side] == bool(side)  # whether it is (outputs, inputs)
        if isinstance(kernel, Derived) and isinstance(kernel.conversion, Transpose):
            kernel, is_turned = kernel.inputs[0], not is_turned
        use = self._add_product(node, node.inputs[1 - side], kernel, known_shape(kernel)[not is_turned], is_turned)
        use.settings = {"kind": "linear"}
        return True

    def _einsum(self, node: Node) -> bool:
        kernel = self._flow.values.get(node.inputs[1]) if len(node.inputs) == 2 else None
        axes = einsum.axes_of(node.settings["equation"])
        if kernel is None or axes is None:
            return False
        self._add_product(node, node.inputs[0], kernel, axes.matrix(known_shape(kernel))[1], False)
        return True

    def _convolution(self, node: Node) -> bool:
        flow, is_first = self._flow, node.attributes["channels_first"]
        kernel = flow.values.get(node.inputs[1])
        if kernel is None:
            return False
        width = flow.arrays[node.outputs[0]].shape[1 if is_first else -1]
        use = self._add_product(node, node.inputs[0], kernel, width, node.attributes["is_torch"])
        if is_first:
            self._recording.convolved.update(given.array.shape for given in use.inputs)
        return True

    def _lookup(self, node: Node) -> bool:
        flow = self._flow
        if not flow.is_lookup(node):
            return False
        use = self._add(node, {"weight": flow.values[node.inputs[0]]}, flow.activations(node.inputs[1]))
        use.output, use.settings = flow.activation(node.outputs[0]), {"kind": "embedding"}
        return True

    def _norm(self, node: Node) -> bool:
        norm = norms.starting_at(self._flow, node)
        if norm is None:
            return False
        self._done.update(norm.nodes)
        if norm.values:
            use = self._add(node, norm.values, self._flow.activations(*norm.inputs))
            use.output, use.settings = self._flow.activation(norm.nodes[-1].outputs[0]), norm.settings
        return True

    def _recurrent(self, node: Node) -> bool:
        names = [name for name in node.inputs[1:4] if name]
        if not all(name in self._flow.values for name in names):
            return False
        packed = [self._flow.values[name] for name in names]
        for cell in cells.of_onnx(packed, node.attributes["gates"], node.settings.get("reset_after", False)):
            self._add_cells(node, [cell], node.inputs[0])
        return True

    def _loop(self, node: Node) -> bool:
        flow = self._flow
        feeders = (flow.producers[tensor] for tensor in node.inputs if tensor in flow.producers)
        sequences = [each.inputs[0] for each in feeders if each.op is Op.SEQUENCE]
        arrays = {
            tensor: flow.arrays[tensor] for tensor in [*sequences, *flow.dynamic_inputs(node)] if tensor in flow.arrays
        }
        sequence = next((tensor for tensor, array in arrays.items() if array.ndim == 3 and array.dtype.kind == "f"), "")
        if not sequence:
            return False
        found = self._cells(list(flow.parameters_of(node)), arrays[sequence].shape[-1])
        self._add_cells(node, found, sequence)
        return bool(found)

    def _cells(self, parameters: list[Value], features: int) -> list[cells.Cell]:
        if found := cells.of_tensorflow(parameters, features, self._forget_bias):
            return found
        # With a fixed batch size, the first state is a constant matrix of zeros.
        without_states = [p for p in parameters if len(known_shape(p)) < 2 or self._recording.compute(p).any()]
        return cells.of_tensorflow(without_states, features, self._forget_bias)

    def _add_cells(self, node: Node, stacked: Sequence[cells.Cell], sequence: str) -> None:
        # Flat, since the graph may hold it with time first or reversed, which says nothing against a counterpart.
        inputs = [Activation(given.array.ravel()) for given in self._flow.activations(sequence)]
        for cell in stacked:
            self._add(node, cell, inputs).settings = {"kind": "recurrent", **node.settings}
            inputs = []
