"""SavedModels: their variables, or the constants of a graph that was frozen before it was saved."""

import functools

from sessinit.core import limits
from sessinit.core.errors import SessInitError, some
from sessinit.sources import files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import bundle, constants, graph_files, object_graph
from sessinit.sources.tensorflow.graph_nodes import VARIABLE_OPS

_LOOKED_INTO_BYTES = 32 * limits.MIB  # a larger graph is not read for the sake of a note


def is_frozen(prefix: str) -> bool:
    """Whether the graph is sound and has no variables, so that their files are absent with good reason."""
    try:
        with files.File(graph_files.beside(prefix)) as file, parsing(file.path, "the graph"):
            graph = graph_files.read(file)
    except SessInitError as error:
        if error.is_damage or not files.is_file(graph_files.beside(prefix)):
            return False
        raise  # an outage must not look like a save that lacks its variables
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return bool(nodes) and not any(node.op in VARIABLE_OPS for node in nodes)


def read(source: Source, prefix: str) -> None:
    path = graph_files.beside(prefix)
    source.find_graph = functools.partial(graph_files.find, prefix)
    if files.is_file(prefix + ".index") or not is_frozen(prefix):
        bundle.read(source, prefix)
    if source.entries.keys() - {object_graph.KEY}:
        source.notes += _about_constants(path)
    elif files.is_available(path):
        for name, constant in _constants(source.open(path)).items():
            source.add(name, constant.tensor(path, name))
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


def _constants(file: files.File) -> dict[str, constants.Constant]:
    with parsing(file.path, "the graph"):
        return constants.weights_in(graph_files.read(file))
