"""The layers that a Keras 3 export's variables belong to.

A subclassed model without build() names all its kernels `net/kernel`. But the traced function reads each under
its layer's scope: `net/block0/proj/Cast/ReadVariableOp`.
"""

import re

from sessinit.sources import files
from sessinit.sources.source import parsing
from sessinit.sources.tensorflow import wire

_READS = ("ReadVariableOp", "ResourceGather")


def scopes_by_node(variables_prefix: str) -> dict[int, list[str]]:
    """For each node of the object graph that a function reads, the scope of the first read."""
    path = files.join(files.split(files.split(variables_prefix)[0])[0], "saved_model.pb")
    if not files.is_file(path):
        return {}
    scopes: dict[int, list[str]] = {}
    with files.File(path) as file, parsing(path, "the graph"):
        meta_graph = wire.child(wire.parse(memoryview(file.read(0, file.size))), 2)
        concrete = wire.children(wire.child(meta_graph, 7), 2)
        captures = {wire.text(pair, 1): wire.numbers(wire.child(pair, 2), 2) for pair in concrete}
        for function in wire.children(wire.child(wire.child(meta_graph, 2), 2), 1):
            signature = wire.child(function, 1)
            arguments = [wire.text(argument, 1).encode() for argument in wire.children(signature, 2)]
            bound = dict(zip(arguments[::-1], captures.get(wire.text(signature, 1), [])[::-1], strict=False))
            for node in wire.children(function, 3) if bound else ():
                if wire.text(node, 2) in _READS and bytes(node[3][0]) in bound:
                    scope = wire.text(node, 1).split("/")[: -2 if wire.text(node, 2) == _READS[0] else -1]
                    scopes.setdefault(bound[bytes(node[3][0])], scope)
    return scopes


def completed(name: str, scope: list[str]) -> list[str]:
    """The parts of a variable's name, with the layers that it leaves out."""
    *known, leaf = name.split("/")
    while scope and (scope[-1][:1].isupper() or re.fullmatch(r"(einsum|batchnorm)(_\d+)?", scope[-1])):
        scope = scope[:-1]  # an op's scope, not a layer's
    if known and scope and scope[0] == known[0] + "_1":
        scope = [re.sub(r"_\d+$", "", part) for part in scope]  # some versions number every scope
    return [*scope, leaf] if len(scope) > len(known) and scope[: len(known)] == known else [*known, leaf]
