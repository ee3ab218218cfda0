"""Finding the module that a new variable belongs to, without listing the whole model again."""

from collections import deque
from collections.abc import Iterable

import tensorflow as tf

from sessinit.backends import libraries
from sessinit.backends.keras import keras_layers
from sessinit.backends.target import Target
from sessinit.backends.tensorflow import variables
from sessinit.core.live import Layer, Module


class Growing:
    """The innermost modules that were unbuilt when the target was listed."""

    def __init__(self, target: Target) -> None:
        unbuilt = target.model.unbuilt
        outer = {node for node in unbuilt if isinstance(node, Layer) and any(n in unbuilt for n in node.inner_layers())}
        inner = (node for node in unbuilt if node not in outer and node is not target.model.root)
        self._modules = deque((node, target.objects[node]) for node in inner)

    def owner_of(self, plain: tf.Variable) -> Module | None:
        # Layers are mostly built in the order of their listing, so the search goes on from the last one found.
        for _ in range(len(self._modules)):
            node, module = self._modules[0]
            if any(copy is plain for held in _variables_in(module) for copy in variables.plain_variables(held)):
                return node
            self._modules.rotate(-1)
        return None


def _variables_in(module: object) -> Iterable[tf.Variable]:
    if libraries.is_layer(module):
        held = (v for layer in module._flatten_layers() for v in keras_layers.own_variables(layer))  # type: ignore[attr-defined]
    else:
        held = (value for value in vars(module).values() if variables.is_variable(value))
    return (variable for variable in held if variables.unwrap(variable) is not None)
