"""Watching a Keras model's layers being called."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sessinit.backends import frameworks, libraries
from sessinit.backends.keras import layer_internals, nests
from sessinit.backends.keras.protocols import KerasLayer
from sessinit.core.live import Layer, Native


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
        first: Native = next(iter(self.arguments[0]), None)
        return tuple(first.shape) if frameworks.of(self.layer).is_tensor(first) else ()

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
        backend = frameworks.of(layer)
        own = _over_all_steps(layer) if libraries.is_keras(layer, "TimeDistributed") else layer.call

        @functools.wraps(own)
        def call(*arguments: object, **keywords: object) -> object:
            if backend.is_tracing((arguments, keywords)):
                return own(*arguments, **keywords)
            return handle(LayerCall(node, layer, (arguments, keywords), own))

        return backend.untraced(call)

    with contextlib.ExitStack() as undo:
        for backend in {frameworks.of(layer) for layer in layers.values()}:
            undo.enter_context(backend.running_eagerly())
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
    own, backend = wrapper.call, frameworks.of(wrapper)

    @functools.wraps(own)
    def call(inputs: Native, *arguments: object, **keywords: object) -> object:
        if not backend.is_tensor(inputs) or keywords.get("mask") is not None:
            return own(inputs, *arguments, **keywords)
        steps = backend.reshape(inputs, (-1, *inputs.shape[2:]))
        outputs = layer_internals.fields_of(wrapper)["layer"](steps, training=False)
        return nests.map_leaves(lambda output: backend.reshape(output, (*inputs.shape[:2], *output.shape[1:])), outputs)

    return call


def arrays_in(value: object) -> list[np.ndarray]:
    """The tensors in any nesting of lists, tuples and dicts, in order."""
    if isinstance(value, (list, tuple, Mapping)):
        return [
            array for item in (value.values() if isinstance(value, Mapping) else value) for array in arrays_in(item)
        ]
    if isinstance(value, np.ndarray):
        return [] if value.dtype.hasobject else [value]
    array = frameworks.of_tensor(value).as_array(value)
    return [] if array is None else [array]


def as_tensor(array: np.ndarray, model: object) -> Native:
    return frameworks.of(model).as_tensor(
        array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array
    )


def narrow_dtype(model: KerasLayer) -> str:
    """The 16-bit type that any of its layers computes in, or ""."""
    found = (getattr(layer, "compute_dtype", None) for layer in model._flatten_layers())
    return next((dtype for dtype in found if dtype in ("bfloat16", "float16")), "")


def float32_twin(model: KerasLayer) -> KerasLayer:
    """A new model from the same config, with float32 wherever that names a 16-bit type."""

    def widened(value: object) -> object:
        return "float32" if isinstance(value, str) and re.fullmatch("(mixed_)?b?float16", value) else value

    library = libraries.keras_of(model)
    classes = {
        type(layer).__name__: type(layer) for layer in model._flatten_layers() if not has_keras_call(type(layer))
    }
    config = {**library.utils.serialize_keras_object(model), "compile_config": None}
    # The config comes from a live model and not from a file, so its Lambda layers are the user's own code.
    return library.utils.deserialize_keras_object(nests.map_leaves(widened, config), classes, safe_mode=False)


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
