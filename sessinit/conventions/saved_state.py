"""The variables that Keras does not save as they are, so that a load cannot expect a value for them."""

from sessinit.core.live import Layer, State, Variable


def follows_a_schedule(variable: Variable) -> bool:
    """tf_keras sets this learning rate anew at each step."""
    return variable.name.endswith("_current_learning_rate")


def is_saved_merged(weight: Variable) -> bool:
    """A LoRA factor, which Keras adds to its kernel when it saves."""
    return bool(weight.layer and weight.layer.settings.get("lora_enabled") and weight.leaf.startswith("lora_"))


def vocabulary_tables(layer: Layer) -> list[State]:
    """The tables in which a Keras 2 checkpoint holds a lookup layer's words. Another counts them while it adapts."""
    return [child for label, child in layer.children.items() if isinstance(child, State) and "count" not in label]
