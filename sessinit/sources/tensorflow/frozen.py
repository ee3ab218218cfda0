"""The constants of a frozen GraphDef."""

import functools
import re

from sessinit.core import dtypes
from sessinit.core.errors import file_error
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import messages, protos

# A GraphDef has no magic number. It starts with a node, which starts with its name and then its op.
_FIRST_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x80-\xff]?[\x00-\x7f][\w./>-]+\x12[\x01-\x7f][A-Z_]")


def looks_like(head: bytes) -> bool:
    return bool(_FIRST_NODE.match(head))


def read(source: Source, path: str) -> None:
    source.find_graph = functools.partial(str, path)
    file = source.open(path)
    for node in messages.parse("Graph", file.read(0, file.size)).node:
        if node.op != b"Const":
            continue
        name = messages.text(node.name)
        tensor = {attribute.key: attribute.value for attribute in node.attr}[b"value"].tensor
        if protos.DTYPES.get(tensor.dtype) in ("resource", dtypes.VARIANT):
            continue
        dtype, shape = protos.dtype_of(path, name, tensor.dtype), protos.shape_of(path, name, tensor.tensor_shape)
        source.add(name, protos.tensor_of(path, name, tensor, shape, dtype, in_graph=True))
    if not source.entries:
        raise file_error(path, "is a GraphDef without constants", "Pass the checkpoint that goes with it.")
