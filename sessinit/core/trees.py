"""The one way through saved and live objects, which may share their parts or refer to each other."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Node = TypeVar("Node")


def descend(root: Node, edges: Callable[[Node], Iterable[tuple[str, Node]]]) -> Iterator[tuple[str, Node]]:
    """Every node once, breadth first, with the shortest path to it."""
    seen, queue = {root}, deque([("", root)])
    while queue:
        path, node = queue.popleft()
        yield path, node
        for label, child in edges(node):
            if child not in seen:
                seen.add(child)
                queue.append((f"{path}/{label}" if path else label, child))
