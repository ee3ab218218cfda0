"""Running a Keras model on the example, eagerly and in inference mode."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import cast

import numpy as np
import tensorflow as tf

from sessinit.core import roles
from sessinit.core.errors import SessInitError
from sessinit.core.live import Layer, Variable
from sessinit.porting.activations import Activation
from sessinit.porting.inputs import Inputs
from sessinit.porting.recording import Settings
from sessinit.sources.python.mapping import as_array
from sessinit.targets import backends, layer_calls, libraries, snapshot
from sessinit.targets.layer_calls import LayerCall
from sessinit.targets.protocols import KerasLayer

_SETTINGS = {
    "epsilon": "epsilon",
    "strides": "stride",
    "padding": "padding",
    "dilation_rate": "dilation",
    "equation": "equation",
}


def activations_in(value: object) -> list[Activation]:
    return [Activation(array) for array in layer_calls.arrays_in(value) if array.size]


def settings_of(layer: KerasLayer) -> Settings:
    return {ours: vars(layer)[theirs] for theirs, ours in _SETTINGS.items() if theirs in vars(layer)}


class Runner:
    """Making one builds the model, if it is not built."""

    def __init__(self, model: object, inputs: Inputs, what: str = "model") -> None:
        if not libraries.is_layer(model):
            raise SessInitError(f"The {what} must be a Keras 3 or tf_keras model, not {type(model).__name__}.")
        self.model, self._inputs, self._what = cast(KerasLayer, model), inputs.map(_as_tensor), what
        self._list()
        if self.target.model.unbuilt or not self.model.built:
            self.run()
            self._list()

    def _list(self) -> None:
        self.target = backends.open_target(self.model)
        objects = self.target.objects
        self.layers = {node: cast(KerasLayer, obj) for node, obj in objects.items() if isinstance(node, Layer)}
        # A recurrent layer counts as one with its cell, which it calls at every step.
        recurrent = [node for node, layer in self.layers.items() if libraries.is_keras(layer, "RNN")]
        self.cells = {
            node: [c for _, c in node.descend() if isinstance(c, Layer) and c is not node] for node in recurrent
        }
        for cell in (cell for cells in self.cells.values() for cell in cells):
            self.layers.pop(cell, None)

    def variables_of(self, node: Layer) -> list[Variable]:
        own = [*node.own, *(variable for cell in self.cells.get(node, ()) for variable in cell.own)]
        return [variable for variable in own if variable.role == roles.WEIGHT and "float" in variable.dtype]

    def is_leaf(self, node: Layer) -> bool:
        """Whether no layer within it has variables."""
        return node in self.cells or all(self.is_leaf(inner) and not self.variables_of(inner) for inner in node.layers)

    def name_of(self, node: Layer) -> str:
        """Its name, after those of the layers around it where that is needed to find it."""
        return self._paths.get(node) or node.name

    @functools.cached_property
    def _paths(self) -> dict[Layer, str]:
        root = self.target.model.root
        assert isinstance(root, Layer)
        paths, queue = {root: ""}, [root]
        for node in queue:
            fresh = {inner: f"{paths[node]}/{inner.name}".lstrip("/") for inner in node.layers if inner not in paths}
            paths.update(fresh)
            queue += fresh
        return paths

    def variables_by_called_layer(self) -> dict[Layer, list[Variable]]:
        """Each called layer's variables, with those of the layers in it that are never called but may be read."""
        called: set[Layer] = set()

        def note(call: LayerCall) -> object:
            called.add(call.node)
            return call.proceed()

        def owned_by(node: Layer) -> Iterator[Variable]:
            yield from self.variables_of(node)
            for inner in node.layers:
                if inner in self.layers and inner not in called:
                    yield from owned_by(inner)

        with self.watched(note):
            self.run()
        return {node: variables for node in called if (variables := list(dict.fromkeys(owned_by(node))))}

    def watched(self, handle: Callable[[LayerCall], object]) -> contextlib.AbstractContextManager[None]:
        return layer_calls.intercepted(self.layers, handle)

    def run(self) -> list[Activation]:
        with self._state_kept():
            try:
                return activations_in(self._call())
            except SessInitError:
                raise
            except Exception as error:
                raise SessInitError(
                    f"The {self._what} cannot run on the example: {' '.join(str(error).split()):.600} "
                    "If the two models take different inputs or another input layout, pass model_inputs=."
                ) from error

    def _call(self) -> object:
        arguments, keywords = self._inputs
        names = inspect.signature(type(self.model).call).parameters
        takes_several = len(names.keys() - {"self", "training", "mask", "kwargs"}) > 1
        if keywords and not keywords.keys() <= names.keys():
            arguments, keywords = (keywords,), {}
        elif keywords and (first := list(names)[1]) in keywords:  # tf_keras wants its first argument by position
            arguments, keywords = (keywords[first],), {key: value for key, value in keywords.items() if key != first}
        elif len(arguments) > 1 and not takes_several:
            arguments = (list(arguments),)
        return self.model(*arguments, **keywords, training=False)

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        """Such as a stateful RNN's, which changes in inference too."""
        state = (v for v in self.target.model.variables if v.role != roles.WEIGHT)
        with snapshot.values_kept(copy for variable in state for part in variable.parts for copy in part.copies):
            yield


def _as_tensor(value: object) -> tf.Tensor:
    array = as_array(value)
    return tf.constant(array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


def default_inputs(model: object, inputs: Inputs, convolved: Set[int]) -> Inputs:
    """The original's inputs for the model: by position if it has other keywords, and in its order of axes."""
    declared = list(getattr(model, "inputs", None) or ())
    names = [getattr(tensor, "name", "") for tensor in declared]
    accepted = {*names, *_keys(model), *inspect.signature(cast(KerasLayer, model).call).parameters}
    if not inputs.keywords.keys() <= accepted:
        inputs = Inputs(tuple(inputs.keywords.values()), {})
    shapes = {name: tuple(tensor.shape) for name, tensor in zip(names, declared, strict=True)}
    keys = list(inputs.keywords) or names
    formats = {getattr(layer, "data_format", None) for layer in cast(KerasLayer, model)._flatten_layers()}
    count = itertools.count()

    def move(value: object) -> np.ndarray:
        array, index = as_array(value), next(count)
        shape = shapes.get(keys[index]) if index < len(keys) else None
        if array.ndim < 3 or (shape and not _fits(np.moveaxis(array, 1, -1), shape)):
            return array
        wanted = (shape and not _fits(array, shape)) or (index in convolved and "channels_first" not in formats)
        return np.moveaxis(array, 1, -1) if wanted else array

    return inputs.map(move)


def _keys(model: object) -> list[str]:
    given = getattr(model, "input", None) if getattr(model, "inputs", None) else None
    return list(given) if isinstance(given, Mapping) else []


def _fits(array: np.ndarray, shape: tuple[int | None, ...]) -> bool:
    return array.ndim == len(shape) and all(b in (a, None) for a, b in zip(array.shape[1:], shape[1:], strict=True))
