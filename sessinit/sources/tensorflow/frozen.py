"""The constants of a frozen GraphDef."""

import re

from sessinit.core import dtypes
from sessinit.core.errors import file_error
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import protos, wire

# A GraphDef has no magic number. It starts with a node, which starts with its name and then its op.
_FIRST_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x80-\xff]?[\x00-\x7f][\w./>-]+\x12[\x01-\x7f][A-Z_]")


def looks_like(head: bytes) -> bool:
    return bool(_FIRST_NODE.match(head))


def read(source: Source, path: str) -> None:
    file = source.open(path)
    graph = wire.parse(memoryview(file.read(0, file.size)))
    nodes = list(wire.children(graph, 1))
    for node in nodes:
        if wire.text(node, 2) != "Const":
            continue
        name = wire.text(node, 1)
        attributes = {wire.text(pair, 1): pair for pair in wire.children(node, 5)}
        tensor = wire.child(wire.child(attributes["value"], 2), 8)
        if protos.DTYPES.get(wire.number(tensor, 1)) in ("resource", dtypes.VARIANT):
            continue
        dtype = protos.dtype_of(path, name, wire.number(tensor, 1))
        shape = protos.shape_of(path, name, wire.blob(tensor, 2))
        source.add(name, protos.tensor_of(path, name, tensor, shape, dtype, in_graph=True))
    if not source.entries:
        raise file_error(path, "is a GraphDef without constants", "Pass the checkpoint that goes with it.")
    source.assign_roles_by_name()
