"""Watching a Keras model's layers being called."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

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
    function: Callable[..., object]

    def proceed(self) -> object:
        return self.function(*self.arguments[0], **self.arguments[1])

    def with_input(self, value: object) -> "LayerCall":
        """The same call with another first argument."""
        return replace(self, arguments=((value, *self.arguments[0][1:]), self.arguments[1]))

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
            if not tf.executing_eagerly():
                return own(*arguments, **keywords)
            return handle(LayerCall(node, layer, (arguments, keywords), own))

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
    if isinstance(value, tf.RaggedTensor):
        return arrays_in(value.flat_values)
    is_number = isinstance(value, (tf.Tensor, np.ndarray)) and value.dtype not in (tf.string, object)
    return [np.asarray(value)] if is_number else []


def as_tensor(array: np.ndarray) -> tf.Tensor:
    return tf.constant(array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array)


def narrow_dtype(model: KerasLayer) -> str:
    """The 16-bit type that any of its layers computes in, or ""."""
    found = (getattr(layer, "compute_dtype", None) for layer in model._flatten_layers())
    return next((dtype for dtype in found if dtype in ("bfloat16", "float16")), "")


def float32_twin(model: KerasLayer) -> KerasLayer:
    """A new model from the same config, with float32 wherever that names a 16-bit type."""

    def widened(value: object) -> object:
        return "float32" if isinstance(value, str) and re.fullmatch("(mixed_)?b?float16", value) else value

    library = sys.modules[
        next(cls for cls in type(model).__mro__ if cls.__name__ == "Layer").__module__.partition(".")[0]
    ]
    classes = {
        type(layer).__name__: type(layer) for layer in model._flatten_layers() if not has_keras_call(type(layer))
    }
    config = {**library.utils.serialize_keras_object(model), "compile_config": None}
    # The config comes from a live model and not from a file, so its Lambda layers are the user's own code.
    return library.utils.deserialize_keras_object(tf.nest.map_structure(widened, config), classes, safe_mode=False)


def has_keras_call(cls: type[KerasLayer]) -> bool:
    return cls.call.__module__.partition(".")[0] in libraries.KERAS


def is_traced(layer: KerasLayer) -> bool:
    """Whether it runs a SavedModel's graph, and not Python code that can be watched."""
    return libraries.is_keras(layer, "TFSMLayer", "RevivedLayer")


def consumers_of(layer: KerasLayer) -> list[KerasLayer]:
    """The layers that take this one's output, as far as Sequential and Functional models have recorded it."""
    nodes = vars(layer).get("_outbound_nodes") or vars(layer).get("_outbound_nodes_value") or ()
    found = (getattr(node, "operation", None) or node.layer for node in nodes)
    return list({id(consumer): consumer for consumer in found}.values())
