"""Running an ONNX model in onnxruntime, and translating its nodes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sessinit.backends import graph
from sessinit.backends.graph import GraphRun, Node, Op, Replaced, SignatureDef, TensorSpec, reachable
from sessinit.conventions import layer_settings
from sessinit.core import dtypes
from sessinit.core.errors import file_error
from sessinit.core.value import Value
from sessinit.sources import extras
from sessinit.sources.exported import onnx_messages, onnx_operators
from sessinit.sources.source import Source

Message = Any

_OLDEST_OPSET = 7  # that onnxruntime runs
# ONNX's standard operators only compute. Of onnxruntime's own, these are known to.
_MICROSOFT = re.compile(
    r"Fused(Conv|Gemm|MatMul)|(Bias|Fast|Quick)?Gelu|(Skip|Embed)(Simplified)?LayerNormalization|"
    r"(MultiHead)?Attention|RotaryEmbedding|DequantizeLinear"
)
_QUANTISING = re.compile(r"(Dynamic)?Quantize\w+|QLinear\w+")
_OPS = {
    Op.IDENTITY: "Identity Dropout",
    Op.RESHAPE: "Reshape Squeeze Unsqueeze Flatten Cast CastLike",
    Op.TRANSPOSE: "Transpose",
    Op.SLICE: "Slice",
    Op.SPLIT: "Split",
    Op.CONCAT: "Concat",
    Op.SHAPE: "Shape Size",
    Op.ADD: "Add",
    Op.SUBTRACT: "Sub",
    Op.MULTIPLY: "Mul",
    Op.DIVIDE: "Div",
    Op.ROOT: "Sqrt",
    Op.MEAN: "ReduceMean ReduceSum GlobalAveragePool",
    Op.ARITHMETIC: "Pow Neg Reciprocal Max",
    Op.MATMUL: "MatMul Gemm FusedGemm FusedMatMul",
    Op.EINSUM: "Einsum",
    Op.CONVOLUTION: "Conv ConvTranspose FusedConv",
    Op.GATHER: "Gather",
    Op.NORM: "BatchNormalization LayerNormalization InstanceNormalization GroupNormalization RMSNormalization "
    "SimplifiedLayerNormalization",
    Op.RECURRENT: "LSTM GRU RNN",
    Op.LOOP: "Loop Scan",
    Op.STEP: "Relu LeakyRelu Elu Selu Gelu Sigmoid HardSigmoid HardSwish Tanh Softplus Softmax LogSoftmax Clip "
    "MaxPool AveragePool GlobalMaxPool Resize Upsample",
}
_OP_OF = {name: op for op, names in _OPS.items() for name in names.split()}


class OnnxGraph:
    def __init__(self, source: Source, path: str) -> None:
        self.source = source
        self._onnx = onnx = extras.library("onnx", source.path, "an ONNX model")
        self._runtime = extras.library("onnxruntime", source.path, "a port from an ONNX model")
        self._tensors = onnx_messages.read_graph(source, path).tensors  # as stored, and from its own folder only
        file = source.open(path)
        model = onnx.ModelProto.FromString(bytes(file.read(0, file.size)))
        if model.functions:
            from onnx import inliner

            model = inliner.inline_local_functions(model)
        self._model, body = model, model.graph
        self._producers = {output: node for node in body.node for output in node.output if output}
        self._declared = {info.name: info for info in (*body.value_info, *body.output, *body.input)}
        inputs = {info.name: info.name for info in body.input if info.name not in self._tensors}
        self.signatures = {"default": SignatureDef(inputs, {info.name: info.name for info in body.output})}

    def find(self, name: str) -> str | None:
        return name if name in self._producers or name in self._declared else None

    def spec(self, tensor: str) -> TensorSpec:
        declared = self._declared[tensor].type.tensor_type if tensor in self._declared else None
        if declared is None or not declared.elem_type:
            return TensorSpec()
        shape = tuple(size.dim_value if size.dim_value > 0 else None for size in declared.shape.dim)
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        return TensorSpec(shape if declared.HasField("shape") else None, dtype)

    def inputs_of(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        needed = set(self._needed(outputs, fed))
        return [name for name in self.signatures["default"].inputs if name in needed and name not in fed]

    def parsed_from(self, strings: str, outputs: Sequence[str]) -> list[str]:
        return [node.output[0] for node in self._model.graph.node if strings in node.input]

    def likely_outputs(self) -> list[str]:
        products = [node for node in self._model.graph.node if _OP_OF.get(node.op_type) in (Op.MATMUL, Op.ADD)]
        return [node.output[0] for node in products[-1:]]

    def _needed(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        def read_by(tensor: str) -> list[str]:
            return _inputs(self._producers[tensor]) if tensor in self._producers and tensor not in fed else []

        return reachable(outputs, read_by)

    def run(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], replaced: Replaced) -> GraphRun:
        stored = self._parameters()
        given = dict(feeds)
        for tensor, value in stored.items():
            if (name := value.entries[0].name) in replaced:
                given[tensor] = replaced[name]
        needed = set(self._needed(outputs, given))
        unknown = needed.difference(given, [""])
        nodes = [node for node in self._model.graph.node if not unknown.isdisjoint(node.output)]
        self._require_allowed(nodes)
        translated = [_translated(node, self._onnx) for node in nodes if node.output[0] not in stored]
        computed = [name for node in translated if node.op is not Op.IDENTITY for name in node.outputs if name]
        arrays = self._execute(nodes, needed, given, list(dict.fromkeys([*computed, *outputs])))
        for name in needed.intersection(self._tensors).difference(stored, arrays):
            arrays[name] = self._tensors[name].read()
        stored = {tensor: value for tensor, value in stored.items() if tensor in needed}
        return GraphRun(translated, {**arrays, **feeds}, feeds.keys(), stored)

    def _parameters(self) -> dict[str, Value]:
        """The reader lists quantised weights under the name of their codes, already decoded."""
        entries = {n: e for n, e in self.source.entries.items() if e.shape and dtypes.kind(e.dtype) == "float"}
        stored: dict[str, Value] = dict(entries)
        for node in self._model.graph.node:
            if node.op_type == "DequantizeLinear" and node.input[0] in entries:
                stored[node.output[0]] = entries[node.input[0]]
                stored.pop(node.input[0], None)
        return stored

    def _require_allowed(self, nodes: Sequence[Message]) -> None:
        path = self.source.path
        kinds = dict.fromkeys((inner.domain, inner.op_type) for node in nodes for inner in _with_inner_nodes(node))
        if found := [name for _, name in kinds if _QUANTISING.fullmatch(name) or name in onnx_operators.ON_CODES]:
            raise graph.quantised(path, found)
        others = [
            (domain, name)
            for domain, name in kinds
            if not (domain in ("", "ai.onnx") and (self._onnx.defs.has(name) or name in _OP_OF))
            and not (domain == "com.microsoft" and _MICROSOFT.fullmatch(name))
        ]
        if custom := [f"{d}.{name}".lstrip(".") for d, name in others if d not in ("com.microsoft", "ai.onnx.ml")]:
            raise graph.missing(path, custom, "onnxruntime")
        if others:
            raise graph.forbidden(path, (f"{domain}.{name}" for domain, name in others))

    def _execute(
        self, nodes: Sequence[Message], needed: set[str], given: dict[str, np.ndarray], fetches: list[str]
    ) -> dict[str, np.ndarray]:
        # The runtime gets the values that lie in other files from us, so that it opens none.
        held = {tensor.name: tensor for tensor in self._model.graph.initializer}
        held.update({node.output[0]: node for node in nodes if node.op_type == "Constant"})
        given = {name: array for name, array in given.items() if name in needed}
        for name in needed.intersection(held).difference(given):
            if _is_external(held[name]):
                given[name] = self._tensors[name].read()
        model = self._part([node for node in nodes if node.output[0] not in given], needed.difference(given), given)
        model.graph.output.extend(self._onnx.ValueInfoProto(name=name) for name in fetches)
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        session = self._runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = zip(fetches, session.run(fetches, given), strict=True)
        return {name: array for name, array in results if isinstance(array, np.ndarray) and array.dtype.kind in "fiub"}

    def _part(self, nodes: Sequence[Message], kept: Collection[str], given: Mapping[str, np.ndarray]) -> Message:
        """A model that the runtime accepts, of these nodes and those initialisers that are `kept`."""
        onnx, whole = self._onnx, self._model
        inputs = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in given.items()
        ]
        body = onnx.helper.make_graph(
            nodes,
            "port",
            inputs,
            [],
            [tensor for tensor in whole.graph.initializer if tensor.name in kept],
            sparse_initializer=[tensor for tensor in whole.graph.sparse_initializer if tensor.values.name in kept],
        )
        if _is_external(body):
            cause = "a subgraph or an attribute keeps its data in another file, which the runtime may not open"
            raise file_error(self.source.path, cause, "Save the model with that data inside it.")
        # Before version 4, each initialiser had to be an input too.
        model = onnx.helper.make_model(body, opset_imports=whole.opset_import, ir_version=max(whole.ir_version, 4))
        if any(not opset.domain and opset.version < _OLDEST_OPSET for opset in model.opset_import):
            from onnx import version_converter

            model = version_converter.convert_version(model, _OLDEST_OPSET + 1)
        return model


def _subgraphs(node: Message) -> list[Message]:
    return [body for each in node.attribute for body in (*each.graphs, *([each.g] if each.HasField("g") else []))]


def _with_inner_nodes(node: Message) -> Iterator[Message]:
    yield node
    for body in _subgraphs(node):
        for inner in body.node:
            yield from _with_inner_nodes(inner)


def _inputs(node: Message) -> list[str]:
    """With those that its subgraphs take from outside."""
    returned = [info.name for inner in _with_inner_nodes(node) for body in _subgraphs(inner) for info in body.output]
    return [*(name for inner in _with_inner_nodes(node) for name in inner.input), *returned]


def _is_external(message: Message) -> bool:
    """Whether any tensor within it keeps its data in another file."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.data_location or message.external_data)
    inner = (value for field, value in message.ListFields() if field.message_type)
    return any(_is_external(item) for value in inner for item in ([value] if hasattr(value, "ListFields") else value))


def _translated(message: Message, onnx: Any) -> Node:
    name, op = message.op_type, _OP_OF.get(message.op_type, Op.OTHER)
    node = Node(op, message.name or message.output[0], _inputs(message), list(message.output))
    if op is Op.OTHER:
        return node
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in message.attribute}
    node.attributes = {"is_fused": "activation" in given, "order": given.get("perm"), "starts": given.get("starts")}
    if op is Op.IDENTITY:
        node.outputs = node.outputs[:1]
    elif name == "CastLike":
        node.inputs = node.inputs[:1]
    elif op is Op.GATHER and given.get("axis", 0):
        node.op = Op.OTHER
    elif op is Op.MATMUL:
        node.attributes["turned"] = bool(given.get("transA")), bool(given.get("transB"))
    elif op is Op.EINSUM:
        node.settings = {"equation": given["equation"].decode().replace(" ", "")}
    elif op is Op.CONVOLUTION:
        node.attributes.update(channels_first=True, is_torch=True)
        node.settings = {
            "kind": "transposed convolution" if name == "ConvTranspose" else "convolution",
            **_window(given),
        }
    elif op is Op.NORM:
        node.settings = {
            **layer_settings.kind_of([name.replace("SimplifiedLayer", "RMS")]),
            "epsilon": given.get("epsilon", 1e-5),
        }
    elif op is Op.RECURRENT:
        node.attributes["gates"] = {"LSTM": 4, "GRU": 3, "RNN": 1}[name]
        node.settings = {"reset_after": bool(given.get("linear_before_reset"))} if name == "GRU" else {}
    elif op is Op.STEP:
        node.settings = {**layer_settings.kind_of([name]), **(_window(given) if "kernel_shape" in given else {})}
        node.settings |= layer_settings.bounds_in_a_graph(name)
    return node


def _window(given: Mapping[str, Any]) -> layer_settings.Settings:
    stated: layer_settings.Settings = {
        "stride": tuple(given.get("strides", (1,))),
        "dilation": tuple(given.get("dilations", (1,))),
    }
    if "kernel_shape" in given:
        stated["size"] = tuple(given["kernel_shape"])
    pads = tuple(given.get("pads", (0, 0)))
    if given.get("auto_pad") == b"SAME_UPPER":
        stated["padding"] = "same"
    elif given.get("auto_pad") != b"SAME_LOWER" and pads[: len(pads) // 2] == pads[len(pads) // 2 :]:
        stated["padding"] = pads[: len(pads) // 2]
    return stated
