"""The order in which Keras lists a model's layers, which differs between its generations."""

from collections.abc import Iterator

from sessinit.conventions.writers import KERAS_3
from sessinit.core.live import Container, Holder, Layer, Variable


def layers_as_listed(layer: Layer, by_keras_3: bool) -> list[Layer]:
    """A layer's layers in the order in which that generation of Keras lists them. Keras 2 sorts a dict's by key."""
    if layer.is_graph or (layer.made_by == KERAS_3) == by_keras_3:
        return layer.layers
    found = [inner for child in layer.children.values() for inner in _layers_in(child, not by_keras_3, ())]
    own = set(layer.layers)
    return list(dict.fromkeys([*(inner for inner in found if inner in own), *layer.layers]))


def _layers_in(node: Holder | Variable, sort: bool, outer: tuple[Holder, ...]) -> Iterator[Layer]:
    if isinstance(node, Layer):
        yield node
    elif isinstance(node, Container) and node not in outer:
        for key in sorted(node.children) if sort and not node.by_position else node.children:
            yield from _layers_in(node.children[key], sort, (*outer, node))
