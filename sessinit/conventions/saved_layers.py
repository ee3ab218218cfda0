"""How Keras saves a model: in which groups, in which order of its layers, and which variables not as they are."""

from collections.abc import Iterator

from sessinit.conventions.writers import KERAS_3
from sessinit.core.live import Container, Holder, Layer, State, Variable

OWN_VARIABLES = "vars"  # the group that holds a layer's own values, by position
LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # whose items are called by class and position: dense_1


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


def follows_a_schedule(variable: Variable) -> bool:
    """tf_keras sets this learning rate anew at each step."""
    return variable.name.endswith("_current_learning_rate")


def is_saved_merged(weight: Variable) -> bool:
    """A LoRA factor, which Keras adds to its kernel when it saves."""
    return bool(weight.layer and weight.layer.settings.get("lora_enabled") and weight.leaf.startswith("lora_"))


def vocabulary_tables(layer: Layer) -> list[State]:
    """The tables in which a Keras 2 checkpoint holds a lookup layer's words. Another counts them while it adapts."""
    return [child for label, child in layer.children.items() if isinstance(child, State) and "count" not in label]
