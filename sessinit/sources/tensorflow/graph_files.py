"""Where a checkpoint or a SavedModel keeps its graph, and reading one without TensorFlow."""

import re
from collections.abc import Iterator

from sessinit.sources import files
from sessinit.sources.tensorflow import messages
from sessinit.sources.tensorflow.graph_nodes import GraphBody
from sessinit.sources.tensorflow.messages import Message

SAVED_MODEL = "saved_model.pb"


def beside(prefix: str) -> str:
    """The file that would hold the graph of the checkpoint at this prefix."""
    folder, name = files.split(prefix)
    outer, inner = files.split(folder)
    if name == inner == "variables":
        return files.join(outer, SAVED_MODEL)
    return re.sub(r"-[0-9?]{5}-of-[0-9]{5}$", "", prefix) + ".meta"


def find(prefix: str) -> str:
    """That file, if it is there."""
    return path if files.is_available(path := beside(prefix)) else ""


def read(file: files.File) -> Message:
    """The graph in a saved_model.pb, a .meta or a frozen file. Raises ValueError if it is malformed."""
    name, data = files.split(file.path)[1], file.read(0, file.size)
    if name == SAVED_MODEL:
        return for_inference(messages.parse("SavedModel", data)).graph_def
    return messages.parse("MetaGraph", data).graph_def if name.endswith(".meta") else messages.parse("Graph", data)


def for_inference(saved_model: Message) -> Message:
    """A SavedModel may hold further meta graphs, for training or for a TPU. It may be our message or TensorFlow's."""

    def unsuitability(meta: Message) -> tuple[bool, int]:
        tags = meta.meta_info_def.tags
        return not {"train", b"train"}.isdisjoint(tags), len(tags)

    return min(saved_model.meta_graphs, key=unsuitability)


def saved_functions(path: str) -> Iterator[tuple[GraphBody, dict[bytes, int]]]:
    """Each function of a saved_model.pb, with the object graph's node that each captured argument stands for."""
    if not path.endswith(SAVED_MODEL):
        return
    with files.File(path) as file:
        meta_graph = for_inference(messages.parse("SavedModel", file.read(0, file.size)))
    captures = {named.key: list(named.value.bound_inputs) for named in meta_graph.object_graph_def.concrete_functions}
    graph = GraphBody.of(meta_graph.graph_def)
    for name, function in graph.functions.items():
        arguments = [argument.name for argument in function.signature.input_arg]
        yield graph.call(name, {}), dict(zip(arguments[::-1], captures.get(name, [])[::-1], strict=False))
