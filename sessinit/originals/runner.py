"""Running a Keras model on the example, eagerly and in inference mode."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from sessinit.backends import kinds, libraries
from sessinit.backends.keras import layer_calls, rollback
from sessinit.backends.keras.layer_calls import LayerCall
from sessinit.backends.keras.protocols import KerasLayer
from sessinit.backends.variables import copies_of
from sessinit.conventions import layer_settings
from sessinit.conventions.layer_settings import Settings
from sessinit.core import roles
from sessinit.core.errors import SessInitError
from sessinit.core.live import Layer, Variable
from sessinit.core.trees import descend
from sessinit.loading import signals
from sessinit.originals.activations import Activation, Padding
from sessinit.originals.inputs import Inputs
from sessinit.originals.recording import Outputs
from sessinit.sources.python.in_memory import as_array


class Runner:
    """Making one builds the model, if it is not built."""

    def __init__(self, model: object, inputs: Inputs, padding: Padding, what: str = "model") -> None:
        if not libraries.is_layer(model):
            raise SessInitError(f"The {what} must be a Keras 3 or tf_keras model, not {type(model).__name__}.")
        self.model, self.padding, self._what = cast(KerasLayer, model), padding, what
        self._inputs = inputs.map(lambda value: layer_calls.as_tensor(as_array(value), model))
        self._is_watched = False
        self._list()
        if self.target.model.unbuilt or not self.model.built:
            self.run()
            self._list()

    def _list(self) -> None:
        self.target = kinds.open_target(self.model)
        objects = self.target.objects
        self.layers = {node: cast(KerasLayer, obj) for node, obj in objects.items() if isinstance(node, Layer)}
        # A recurrent layer counts as one with its cell, which it calls at every step.
        recurrent = [node for node, layer in self.layers.items() if libraries.is_keras(layer, "RNN")]
        self.cells = {
            node: [c for _, c in node.descend() if isinstance(c, Layer) and c is not node] for node in recurrent
        }
        for cell in (cell for cells in self.cells.values() for cell in cells):
            self.layers.pop(cell, None)

    def as_tensor(self, array: np.ndarray) -> object:
        return layer_calls.as_tensor(array, self.model)

    arrays_in = staticmethod(layer_calls.arrays_in)

    @property
    def narrow_dtype(self) -> str:
        """The 16-bit type that any of its layers computes in, or ""."""
        return layer_calls.narrow_dtype(self.model)

    @property
    def output_names(self) -> list[str]:
        """The layers that give the outputs, if the model is a Functional one."""
        return list(getattr(self.model, "output_names", None) or ())

    def activations_in(self, value: object) -> list[Activation]:
        return [self.padding.activation(array) for array in layer_calls.arrays_in(value) if array.size]

    def settings_of(self, node: Layer) -> Settings:
        fields = vars(self.target.objects[node])
        if len(cells := self.cells.get(node, [])) == 1:
            fields = {**vars(self.target.objects[cells[0]]), **fields}
        classes = [cls.__name__ for cls in reversed(node.cls.__mro__) if cls.__module__.startswith(libraries.KERAS)]
        stated = {
            **layer_settings.read(fields, "keras"),
            **layer_settings.kind_of([c for c in classes if c[-7:] != "Pooling"]),
        }
        kind = stated.get("kind")
        if "ReLU" in classes:
            ceiling = fields.get("max_value")  # an array in Keras 2
            stated |= layer_settings.bounds_of("relu", ceiling=None if ceiling is None else float(ceiling))
            if fields.get("negative_slope") or fields.get("threshold"):
                del stated["floor"]
        elif kind != "recurrent" and not node.layers:
            stated |= layer_settings.bounds_of(getattr(fields.get("activation"), "__name__", ""))
        # Other layers have attributes of these names too, with other meanings.
        for setting, owner in (("state_activation", "recurrent"), ("axes", "norm")):
            if kind != owner:
                stated.pop(setting, None)
        if kind == "depthwise convolution":
            stated.pop("groups", None)
        if fields.get("rms_scaling"):
            stated["norm"] = "rms"
        defaults = {"resizing": {"align_corners": False}, "pooling": {"ceil_mode": False, "count_include_pad": False}}
        return {"padding_mode": "zeros", **defaults.get(str(kind), {}), **stated}

    def dropout_rates(self) -> dict[str, float]:
        """By layer. A layer that only hands its rate to a Dropout within it is left out."""
        rates = {node: self.settings_of(node).get("dropout") for node in self.layers}
        return {
            self.name_of(node): rate
            for node, rate in rates.items()
            if isinstance(rate, float) and rate and rate not in map(rates.get, node.inner_layers())
        }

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
        return {node: path for path, node in descend(root, lambda node: ((each.name, each) for each in node.layers))}

    @contextlib.contextmanager
    def watched(self, handle: Callable[[LayerCall], object]) -> Iterator[None]:
        """In the block, `handle` makes each call of a layer. Ctrl-C takes effect between two calls."""

        def guarded(call: LayerCall) -> object:
            signals.deliver()
            if call.arguments[1].get("training"):  # a batch norm that is forced to train would change its statistics
                call = replace(call, function=functools.partial(_keeping, self.variables_of(call.node), call.function))
            return handle(call)

        self._is_watched = True
        try:
            with layer_calls.intercepted(self.layers, guarded):
                yield
        finally:
            self._is_watched = False

    def run(self) -> Outputs:
        if not self._is_watched and self.model.built and not self.target.model.unbuilt:
            with self.watched(LayerCall.proceed):
                return self.run()
        # A stateful RNN's state changes in inference too.
        with _kept([variable for variable in self.target.model.variables if variable.role != roles.WEIGHT]):
            try:
                return Outputs.of(self._call(), self.activations_in)
            except SessInitError:
                raise
            except Exception as error:
                raise SessInitError(
                    f"The {self._what} cannot run on the example: {' '.join(str(error).split()):.600} "
                    "If the two models take different inputs or another input layout, pass model_inputs=."
                ) from error

    def _call(self) -> object:
        arguments, keywords, _ = self._inputs
        names = inspect.signature(type(self.model).call).parameters
        takes_several = len(names.keys() - {"self", "training", "mask", "kwargs"}) > 1
        if keywords and not keywords.keys() <= names.keys():
            arguments, keywords = (keywords,), {}
        elif keywords and (first := list(names)[1]) in keywords:  # tf_keras wants its first argument by position
            arguments, keywords = (keywords[first],), {key: value for key, value in keywords.items() if key != first}
        elif len(arguments) > 1 and not takes_several:
            arguments = (list(arguments),)
        return self.model(*arguments, **keywords, training=False)


def has_stock_call(layer: Layer) -> bool:
    """Whether Keras wrote the code that it runs."""
    return layer_calls.has_keras_call(layer.cls)


def is_norm(layer: Layer, variables: list[Variable]) -> bool:
    return "normalization" in layer.kind and any(variable.leaf in ("gamma", "moving_mean") for variable in variables)


def mean_after(layer: object) -> object:
    """The moving mean of the batch norm that alone takes this layer's output, with no activation between them."""
    consumers = layer_calls.consumers_of(cast(KerasLayer, layer))
    is_linear = getattr(getattr(layer, "activation", None), "__name__", "") == "linear"
    return getattr(consumers[0], "moving_mean", None) if len(consumers) == 1 and is_linear else None


def _kept(variables: list[Variable]) -> contextlib.AbstractContextManager[None]:
    return rollback.values_kept(copies_of(variables))


def _keeping(
    variables: list[Variable], function: Callable[..., object], /, *args: object, **keywords: object
) -> object:
    with _kept(variables):
        return function(*args, **keywords)
