"""SavedModels: their variables, or the constants of a graph that was frozen before it was saved."""

import functools
import math

from sessinit.core import dtypes, limits
from sessinit.core.errors import SessInitError, some
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import bundle, graph_files, messages, object_graph, protos
from sessinit.sources.tensors import Tensor

_VARIABLE_OPS = (b"VarHandleOp", b"Variable", b"VariableV2")
_LOOKED_INTO_BYTES = 32 * limits.MIB  # a larger graph is not read for the sake of a note


def is_frozen(prefix: str) -> bool:
    """Whether the graph is sound and has no variables, so that their files are absent with good reason."""
    try:
        with files.File(graph_files.beside(prefix)) as file:
            nodes = _nodes(file)
    except SessInitError:
        return False
    return bool(nodes) and not any(node.op in _VARIABLE_OPS for _, node in nodes)


def read(source: Source, prefix: str) -> None:
    path = graph_files.beside(prefix)
    source.find_graph = functools.partial(graph_files.find, prefix)
    if files.is_file(prefix + ".index") or not is_frozen(prefix):
        bundle.read(source, prefix)
    if source.entries.keys() - {object_graph.KEY}:
        source.notes += _about_constants(path)
    elif files.is_available(path):
        for name, tensor in _constants(source.open(path)).items():
            source.add(name, tensor)
        source.notes.append("It has no variables, so its constants are taken, except scalars, sizes and strings.")


def _about_constants(path: str) -> list[str]:
    try:
        if not files.is_available(path):
            return []
        with files.File(path) as file:
            if file.size > _LOOKED_INTO_BYTES:
                return [f"Passed over the constants in its graph of {file.size // limits.MIB:,} MiB."]
            names = list(_constants(file))
    except SessInitError as error:  # the variables do not need the graph
        return [f"Passed over the constants in its graph: {error}"]
    return [f"Passed over the constants in its graph, which are no variables: {some(names)}."] if names else []


def _nodes(file: files.File) -> list[tuple[str, messages.Message]]:
    """Each node of the graph, and of its functions with their names."""
    with parsing(file.path, "the graph"):
        graph = messages.parse("SavedModel", file.read(0, file.size)).meta_graphs[0].graph_def
    nodes = [("", node) for node in graph.node]
    for function in graph.library.function:
        nodes += [(messages.text(function.signature.name) + "/", node) for node in function.node_def]
    return nodes


def _constants(file: files.File) -> dict[str, Tensor]:
    found, first = {}, dict[str, messages.Message]()
    for function, node in _nodes(file):
        if node.op != b"Const":
            continue
        with parsing(file.path, "the graph"):
            name, message = messages.text(node.name), {item.key: item.value for item in node.attr}[b"value"].tensor
        dtype, shape = protos.DTYPES.get(message.dtype, ""), protos.shape_of(file.path, name, message.tensor_shape)
        least_rank = {"float": 1, "complex": 1, "int": 2}.get(dtypes.kind(dtype))
        if least_rank is None or len(shape) < least_rank or not math.prod(shape):
            continue
        if name in first and first[name] == message:
            continue  # each trace of a function repeats its constants
        first.setdefault(name, message)
        unique = function + name if name in found else name
        found[unique] = protos.tensor_of(file.path, name, message, shape, dtype, in_graph=True)
    return found
