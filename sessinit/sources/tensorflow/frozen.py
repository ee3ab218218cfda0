"""The constants of a frozen GraphDef."""

import functools
import re

from sessinit.core import dtypes
from sessinit.core.errors import file_error
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import constants, messages

# A GraphDef has no magic number. It starts with a node, which starts with its name and then its op.
_FIRST_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x80-\xff]?[\x00-\x7f][\w./>-]+\x12[\x01-\x7f][A-Z_]")


def looks_like(head: bytes) -> bool:
    return bool(_FIRST_NODE.match(head))


def read(source: Source, path: str) -> None:
    source.find_graph = functools.partial(str, path)
    file = source.open(path)
    for name, constant in constants.among(messages.parse("Graph", file.read(0, file.size)).node).items():
        if constant.dtype not in ("resource", dtypes.VARIANT):
            source.add(name, constant.tensor(path, name))
    if not source.entries:
        raise file_error(path, "is a GraphDef without constants", "Pass the checkpoint that goes with it.")
