"""Opening the graph of a file, a loaded SavedModel or a session, with its signatures and its variables' values."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from sessinit.backends.graph import SignatureDef
from sessinit.backends.tensorflow.graph_nodes import Nodes, full_name, make_node, node_of
from sessinit.backends.tensorflow.graph_operators import VARIABLES
from sessinit.backends.tensorflow.graph_runner import TensorFlowGraph
from sessinit.backends.tensorflow.session import raw_session
from sessinit.core import roles
from sessinit.core.conversions import Slice
from sessinit.core.errors import SessInitError, damaged, file_error
from sessinit.core.value import Value, convert
from sessinit.sources import files, registry
from sessinit.sources.locate import locate
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import graph_files, messages, object_graph

Message = Any
_CALL = "__call__"


def of_file(source: Source, path: str) -> TensorFlowGraph:
    if source.format not in registry.TENSORFLOW_CHECKPOINTS:
        return TensorFlowGraph(source, _parsed(tf.compat.v1.GraphDef, source, path))
    path = graph_files.beside(path)
    if path.endswith(graph_files.SAVED_MODEL):
        meta = graph_files.for_inference(_parsed(SavedModel, source, path))
    else:
        meta = _parsed(tf.compat.v1.MetaGraphDef, source, path)
    graph = TensorFlowGraph(source, meta.graph_def)
    graph.variables = {**_by_name(graph), **_as_restored(graph, meta.saver_def.restore_op_name)}
    for name, signature in sorted(meta.signature_def.items()):
        if not name.startswith("__saved_model_"):
            sides = (signature.inputs, signature.outputs)
            tensors = ({key: full_name(side[key].name) for key in sorted(side) if side[key].name} for side in sides)
            graph.signatures[name] = SignatureDef(*tensors)
    if not graph.signatures and meta.object_graph_def.nodes:
        _add_call(graph, meta.object_graph_def)
    return graph


def of_loaded(loaded: object, cleanup: contextlib.ExitStack) -> TensorFlowGraph:
    """Saved again, it has the keys of its file, and its graph can be checked before anything of it runs."""
    with contextlib.ExitStack() as until_open:
        folder = until_open.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        shown = f"<{type(loaded).__name__}>"
        try:
            tf.saved_model.save(loaded, folder, dict(getattr(loaded, "signatures", {})))
        except Exception as error:
            raise file_error(shown, f"it is no SavedModel ({error!s:.300})", "Pass the path of one.") from error
        location = locate(folder)
        source = cleanup.enter_context(location.open())
        source.cleanup.push(until_open.pop_all())
    source.path = shown
    return of_file(source, location.path)


def of_session(session: object, open_variables: Callable[[], Source]) -> TensorFlowGraph:
    live = raw_session(session).graph
    graph_def = live.as_graph_def()
    has_variables = any(node.op in VARIABLES for node in graph_def.node)
    source = open_variables() if has_variables else Source("<Session>", "live model")
    graph = TensorFlowGraph(source, graph_def)
    for name, value in {**_by_name(graph), **_partitions(live, source)}.items():
        (entry,) = value.entries
        try:
            source.tensors[entry.name].check()
            graph.variables[name] = value
        except SessInitError:  # it is not initialised, which matters only if the outputs need it
            entry.role = roles.STATE
    return graph


def _partitions(live: tf.Graph, source: Source) -> dict[str, Value]:
    """The source has a partitioned variable as one entry, and the graph a node for each part."""
    found = {}
    with live.as_default():
        for variable in tf.compat.v1.global_variables():
            part = variable.to_proto().save_slice_info_def
            if whole := source.entries.get(roles.bare(part.full_name)):
                found[variable.op.name] = _part_of(
                    whole, ":".join(map("{},{}".format, part.var_offset, part.var_shape))
                )
    return found


def _parsed(kind: Any, source: Source, path: str) -> Message:
    if not files.is_available(path):
        way_out = "Copy it there, rebuild the graph and pass its session, or load the weights with SmartInit."
        raise file_error(path, "this file, which would hold the graph, is missing", way_out)
    file = source.open(path)
    try:
        return kind.FromString(bytes(file.read(0, file.size)))
    except DecodeError as error:
        raise damaged(path, f"the graph is malformed ({error})") from error


def _by_name(graph: TensorFlowGraph) -> dict[str, Value]:
    entries = {name.removesuffix(":0"): entry for name, entry in graph.source.entries.items()}
    return {name: entries[name] for name, node in graph.nodes.items() if node.op in VARIABLES and name in entries}


def _as_restored(graph: TensorFlowGraph, restore: str) -> dict[str, Value]:
    """What the graph's own saver would assign to each variable. The saver is read, and never run."""
    nodes, entries, found = graph.nodes, graph.source.entries, {}
    lists: dict[str, list[bytes]] = {}
    for node in nodes.part([restore] if node_of(restore) in nodes else []).values():
        if node.op not in ("Assign", "AssignVariableOp"):
            continue
        variable, value = (_before_identities(nodes, tensor) for tensor in node.input[:2])
        reader = nodes[node_of(value)]
        if reader.op not in ("RestoreV2", "RestoreSlice"):
            continue
        for tensor in reader.input[1:3]:
            if tensor not in lists:
                lists[tensor] = tf.make_ndarray(nodes[node_of(tensor)].attr["value"].tensor).ravel().tolist()
        key, part = (messages.text(lists[tensor][int(value.partition(":")[2])]) for tensor in reader.input[1:3])
        if key in entries:
            found[node_of(variable)] = _part_of(entries[key], part)
    return found


def _before_identities(nodes: Nodes, tensor: str) -> str:
    seen = set()
    while tensor not in seen and nodes[node_of(tensor)].op == "Identity":
        seen.add(tensor)
        tensor = nodes[node_of(tensor)].input[0]
    return tensor


def _part_of(value: Value, part: str) -> Value:
    """`part`: empty, or the whole shape and then each axis's start and length, as in "10 4 5,5:-"."""
    for axis, extent in enumerate(part.rpartition(" ")[2].split(":")):
        if "," in extent:
            start, length = map(int, extent.split(","))
            value = convert(Slice(axis, start, start + length), value)
    return value


def _add_call(graph: TensorFlowGraph, objects: Message) -> None:
    """A model from TF Hub may have no signature, but can be called. This adds a call of its trace for inference."""
    nodes, source = graph.nodes, graph.source
    calls = [objects.nodes[child.node_id] for child in objects.nodes[0].children if child.local_name == _CALL]
    traces = [name for call in calls for name in call.function.concrete_functions]
    if not traces:
        return
    name = min(traces, key=lambda n: str(objects.concrete_functions[n].canonicalized_input_signature).count(": true"))
    function, captured = nodes.functions[name], objects.concrete_functions[name].bound_inputs
    inputs = {}
    for argument in function.signature.input_arg[: len(function.signature.input_arg) - len(captured)]:
        node = make_node("Placeholder", f"call/{argument.name}", dtype={"type": argument.type})
        nodes[node.name], inputs[argument.name] = node, f"{node.name}:0"
    arguments = list(inputs.values())
    saved = messages.parse("TrackableObjectGraph", source.read(object_graph.KEY).item()).nodes
    for number in captured:
        held = objects.nodes[number]
        if held.HasField("constant"):
            arguments.append(full_name(held.constant.operation))
            continue
        if held.HasField("variable"):
            dtype, shape = {"type": held.variable.dtype}, {"shape": held.variable.shape}
            node = make_node("VarHandleOp", f"call/variable_{number}", dtype=dtype, shape=shape)
            key = messages.parse("TrackableObject", saved[number]).attributes[0].checkpoint_key
            graph.variables[node.name] = source.entries[messages.text(key)]
        else:  # a lookup table or an asset, which is refused if the outputs need it
            node = make_node("HashTableV2", f"call/resource_{number}")
        nodes[node.name] = node
        arguments.append(f"{node.name}:0")
    nodes["call"] = make_node(name, "call", arguments)
    nodes.inline_calls()
    outputs = {str(index): f"call:{index}" for index in range(len(function.signature.output_arg))}
    graph.signatures[_CALL] = SignatureDef(inputs, outputs)
