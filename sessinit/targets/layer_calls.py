"""Watching a Keras model's layers being called."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from sessinit.core.live import Layer
from sessinit.targets import libraries
from sessinit.targets.protocols import KerasLayer


@dataclass
class LayerCall:
    """A call that is about to be made. It can be made any number of times."""

    node: Layer
    layer: KerasLayer
    arguments: tuple[tuple[object, ...], dict[str, object]]
    proceed: Callable[[], object]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of its first argument, if that is a tensor."""
        first = next(iter(self.arguments[0]), None)
        return tuple(first.shape) if isinstance(first, tf.Tensor) else ()

    def before_activation(self) -> tuple[object, object]:
        """Make the call. Returns what its own activation was given, if it has one, and then its result."""
        activation = vars(self.layer).get("activation")
        if not callable(activation) or libraries.is_layer(activation) or self.node.layers:
            result = self.proceed()
            return result, result
        given = []

        def noting(value: object) -> object:
            given.append(value)
            return activation(value)

        vars(self.layer)["activation"] = noting
        try:
            result = self.proceed()
        finally:
            vars(self.layer)["activation"] = activation
        return given[0] if len(given) == 1 else result, result


@contextlib.contextmanager
def intercepted(layers: Mapping[Layer, KerasLayer], handle: Callable[[LayerCall], object]) -> Iterator[None]:
    """In the block, `handle` makes each eager call of these layers. Each gets an attribute `call` for the time."""

    def wrap(node: Layer, layer: KerasLayer) -> Callable[..., object]:
        own = _over_all_steps(layer) if libraries.is_keras(layer, "TimeDistributed") else layer.call

        @functools.wraps(own)
        def call(*arguments: object, **keywords: object) -> object:
            proceed = functools.partial(own, *arguments, **keywords)
            if not tf.executing_eagerly():
                return proceed()
            return handle(LayerCall(node, layer, (arguments, keywords), proceed))

        return tf.autograph.experimental.do_not_convert(call)

    with contextlib.ExitStack() as undo:
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        for node, layer in layers.items():
            fields = vars(layer)
            if "call" in fields:
                undo.callback(fields.update, call=fields["call"])
            else:
                undo.callback(fields.pop, "call", None)
            fields["call"] = wrap(node, layer)
        yield


def _over_all_steps(wrapper: KerasLayer) -> Callable[..., object]:
    """Keras 3 calls the wrapped layer once for each step. One call on all steps, as others make it, gives the same."""
    own = wrapper.call

    @functools.wraps(own)
    def call(inputs: object, *arguments: object, **keywords: object) -> object:
        if not isinstance(inputs, tf.Tensor) or keywords.get("mask") is not None:
            return own(inputs, *arguments, **keywords)
        outputs = vars(wrapper)["layer"](tf.reshape(inputs, (-1, *inputs.shape[2:])), training=False)
        return tf.nest.map_structure(lambda output: tf.reshape(output, (*inputs.shape[:2], *output.shape[1:])), outputs)

    return call


def arrays_in(value: object) -> list[np.ndarray]:
    """The tensors in any nesting of lists, tuples and dicts, in order."""
    if isinstance(value, (list, tuple, Mapping)):
        return [
            array for item in (value.values() if isinstance(value, Mapping) else value) for array in arrays_in(item)
        ]
    is_number = isinstance(value, (tf.Tensor, np.ndarray)) and value.dtype not in (tf.string, object)
    return [np.asarray(value)] if is_number else []


def consumers_of(layer: KerasLayer) -> list[KerasLayer]:
    """The layers that take this one's output, as far as Sequential and Functional models have recorded it."""
    nodes = vars(layer).get("_outbound_nodes") or vars(layer).get("_outbound_nodes_value") or ()
    found = (getattr(node, "operation", None) or node.layer for node in nodes)
    return list({id(consumer): consumer for consumer in found}.values())
