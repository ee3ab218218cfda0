"""The weights of an ONNX model: initialisers and constants, dense or sparse, in the graph and its subgraphs."""

import functools
import re
from collections import Counter

from sessinit.conventions.writers import LIKE_TORCH
from sessinit.core import dtypes, roles, trees
from sessinit.core.entries import Entry
from sessinit.core.errors import file_error, some
from sessinit.sources.exported import onnx_operators
from sessinit.sources.exported.onnx_messages import OnnxFile, OnnxNode, read_graph
from sessinit.sources.exported.onnx_operators import Takers
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensors import Refused, Tensor

_TORCH_NAME = re.compile(r"(.*\.)?(weight|bias|running_mean|running_var|in_proj_weight)")
_EXPORTER_NAME = re.compile(r"onnx::\w+|val_\d+|\d+")  # what PyTorch's exporters call a tensor that they computed
_NOT_AS_EXPORTED = "Load the model from before it was quantised or exported, or leave this tensor out with ignore=."


def looks_like(head: bytes) -> bool:
    return bool(re.match(rb"\x08[\x02-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", head))


def external_files(path: str) -> list[str]:
    """The names of the files beside the model that hold its data."""
    with Source(path, "ONNX") as source, parsing(path, "the ONNX data"):
        return sorted(read_graph(source, path, opens_data=False).external)


def read(source: Source, path: str) -> None:
    source.find_graph = functools.partial(str, path)
    graph = read_graph(source, path)
    takers: dict[str, list[OnnxNode]] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            takers.setdefault(value, []).append(node)
    decoded = _dequantise(source, graph, takers)
    _refuse_what_operators_change(path, graph, takers)
    entries = _list(source, graph, takers)
    _restore_names(source, graph, takers, entries, decoded)
    if any(_TORCH_NAME.fullmatch(entry.label) for entry in entries.values()):
        source.written_by = LIKE_TORCH
    for key, entry in entries.items():
        if len(entry.shape) > 1 and (key in takers or source.written_by):
            entry.operand = onnx_operators.operand_of(takers, key, len(entry.shape))
    if graph.passed_over:
        source.notes.append(f"Passed over {some(graph.passed_over, 20)}.")
    if not entries:
        cause = " ".join(["is an ONNX model without weights", *(f"({note[:-1]})" for note in source.notes)])
        raise file_error(path, cause, "Export it with its parameters.")


def _dequantise(source: Source, graph: OnnxFile, takers: Takers) -> list[str]:
    """Put the output of each DequantizeLinear in the place of its codes, and drop the scales that only it takes."""
    stored, decoded, applied = dict(graph.tensors), [], set[int]()
    for key, codes in stored.items():
        if dtypes.kind(codes.dtype) == "float" and not codes.dtype.startswith("float8"):
            continue
        nodes = [node for node in takers.get(key, ()) if _dequantises(node, key)]
        try:
            if not nodes:
                _require_no_later_decoding(takers, key, codes)
                continue
            if any((node.inputs, node.attributes) != (nodes[0].inputs, nodes[0].attributes) for node in nodes):
                raise ValueError("the graph dequantises it in several ways")
            graph.tensors[key] = onnx_operators.dequantised(codes, nodes[0], stored)
        except ValueError as error:
            cause = f"'{key}' holds the codes of a DequantizeLinear or the like, and {error}"
            graph.tensors[key] = Refused(codes.shape, "float32", source.path, cause, _NOT_AS_EXPORTED)
            continue
        decoded.append(key)
        applied.update(map(id, nodes))
    for key in stored.keys() - decoded:
        if key in takers and all(id(node) in applied for node in takers[key]):
            del graph.tensors[key]
    if decoded:
        source.notes.append(f"Applied DequantizeLinear's scales and zero points to {some(decoded)}.")
    return decoded


def _dequantises(node: OnnxNode, value: str) -> bool:
    return node.operator == "DequantizeLinear" and node.inputs[0] == value


def _require_no_later_decoding(takers: Takers, key: str, codes: Tensor) -> None:
    rank = len(codes.shape)
    for node in takers.get(key, ()):
        if rank > 1 and node.operator in ("Transpose", "Gather", "Identity", "Reshape") and node.inputs[0] == key:
            outputs = [(later, output) for output in node.outputs for later in takers.get(output, ())]
            if any(_dequantises(later, output) for later, output in outputs):
                raise ValueError(f"they pass through {node.operator} first")
    if codes.dtype.startswith("float8") and rank > 1:  # integers are never taken for weights, but these would be
        passing = ("Cast", "CastLike", "Identity", "Transpose")

        def outputs_of(value: str) -> list[tuple[str, str]]:
            return [("", out) for node in takers.get(value, ()) if node.operator in passing for out in node.outputs]

        for _, value in trees.descend(key, outputs_of):
            for node in takers.get(value, ()):
                if node.operator not in (*passing, "MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Shape"):
                    raise ValueError(f"they pass through {node.operator} first")


def _refuse_what_operators_change(path: str, graph: OnnxFile, takers: Takers) -> None:
    for key, tensor in graph.tensors.items():
        for node, value, _ in onnx_operators.uses(takers, key, len(tensor.shape)):
            factor = node.attributes.get("beta" if node.inputs.index(value) == 2 else "alpha", 1)
            if node.operator in onnx_operators.ON_CODES and len(tensor.shape) > 1 and "int8" in tensor.dtype:
                cause = f"'{key}' holds quantised codes for {node.operator}, which sessinit does not decode"
                graph.tensors[key] = Refused(tensor.shape, "float32", path, cause, _NOT_AS_EXPORTED)
            elif node.operator == "Gemm" and factor != 1:
                cause = f"'{key}' is not its layer's weight, since Gemm multiplies it by {factor:g}"
                graph.tensors[key] = Refused(tensor.shape, tensor.dtype, path, cause, _NOT_AS_EXPORTED)


def _list(source: Source, graph: OnnxFile, takers: Takers) -> dict[str, Entry]:
    counts, entries, small = Counter(graph.names.values()), {}, []
    for key, tensor in graph.tensors.items():
        is_float = dtypes.kind(tensor.dtype) == "float"
        if key in graph.constants and len(tensor.shape) < (1 if is_float else 2):
            small.append(key)
            continue
        name = graph.names[key]
        entries[key] = source.add(name if counts[name] == 1 else key, tensor)
        is_unnamed = key in graph.constants and "Constant" in name
        if is_unnamed and not onnx_operators.operand_of(takers, key, len(tensor.shape)).axes:
            entries[key].role = roles.STATE  # a mask or a table of the graph's own, which no model is expected to have
    if small:
        source.notes.append(f"Passed over the constants that are scalars, sizes or indices: {some(small, 3)}.")
    return entries


def _restore_names(
    source: Source, graph: OnnxFile, takers: Takers, entries: dict[str, Entry], decoded: list[str]
) -> None:
    """Label tensors with the names that they had before the export, where the graph shows them."""
    for key in entries.keys() & decoded:
        entries[key].label = entries[key].label.removesuffix("_quantized")
    for node in graph.nodes:
        # The exporter keeps one of several equal tensors.
        if node.operator == "Identity" and node.inputs[0] in entries and _TORCH_NAME.fullmatch(node.outputs[0]):
            source.aliases[node.outputs[0]] = entries[node.inputs[0]]
    renamed = {key: entry for key, entry in entries.items() if _EXPORTER_NAME.fullmatch(entry.label)}
    names = {key: _linear_weight_name(takers, key, entry) for key, entry in renamed.items()}
    counts = Counter([*names.values(), *(entry.label for entry in entries.values()), *source.aliases])
    changed: dict[str, list[str]] = {}
    for key, entry in renamed.items():
        if names[key] and counts[names[key]] == 1:
            entry.label = names[key]
        for node in takers.get(key, ()):
            changed.setdefault(node.operator, []).append(entry.name)
    if folded := changed.get("Conv"):
        source.notes.append(f"The exporter renamed {some(folded)}, as it does when it folds batch norm into them.")
    if packed := [name for operator in ("LSTM", "GRU", "RNN") for name in changed.get(operator, ())]:
        source.notes.append(f"The exporter packed a recurrent layer into {some(packed)}, with ONNX's order of gates.")


def _linear_weight_name(takers: Takers, key: str, entry: Entry) -> str:
    """The name of the bias that is added next shows whose a MatMul's operand is, and else the node's own name."""
    nodes = [node for node, _, _ in onnx_operators.uses(takers, key, len(entry.shape))]
    if len(entry.shape) != 2 or [node.operator for node in nodes] != ["MatMul"]:
        return ""
    following = takers.get(nodes[0].outputs[0], ())
    if [node.operator for node in following] == ["Add"]:
        for name in following[0].inputs:
            if name.endswith(".bias"):
                return name.removesuffix("bias") + "weight"
    scope = re.fullmatch(r"/(.+)/MatMul", nodes[0].name)
    if not scope:
        return ""
    parts = scope[1].split("/")  # an item of a container repeats the container's name: blocks/blocks.0/fc
    kept = [part for part, inner in zip(parts, [*parts[1:], ""], strict=True) if not inner.startswith(part + ".")]
    return ".".join([*kept, "weight"])
