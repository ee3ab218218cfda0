"""The layers that a Keras 3 export's variables belong to.

A subclassed model without build() names all its kernels `net/kernel`. But the traced function reads each under
its layer's scope: `net/block0/proj/Cast/ReadVariableOp`.
"""

import re

from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import graph_files, messages

_READS = {b"ReadVariableOp": 2, b"ResourceGather": 1}  # how many parts at the end of its name are the op's own


def scopes_by_node(source: Source) -> dict[int, list[str]]:
    """For each node of the object graph that a function reads, the scope of the first read."""
    scopes: dict[int, list[str]] = {}
    with parsing(path := source.find_graph(), "the graph"):
        for function, captured in graph_files.saved_functions(path):
            for node in function.nodes:
                if node.op in _READS and node.input and node.input[0] in captured:
                    scopes.setdefault(captured[node.input[0]], messages.text(node.name).split("/")[: -_READS[node.op]])
    return scopes


def completed(name: str, scope: list[str]) -> list[str]:
    """The parts of a variable's name, with the layers that it leaves out."""
    *known, leaf = name.split("/")
    while scope and (scope[-1][:1].isupper() or re.fullmatch(r"(einsum|batchnorm)(_\d+)?", scope[-1])):
        scope = scope[:-1]  # an op's scope, not a layer's
    if known and scope and scope[0] == known[0] + "_1":
        scope = [re.sub(r"_\d+$", "", part) for part in scope]  # some versions number every scope
    return [*scope, leaf] if len(scope) > len(known) and scope[: len(known)] == known else [*known, leaf]
