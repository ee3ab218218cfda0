"""Freezing the Keras layers that a load filled whole, and undoing that."""

import weakref
from collections.abc import Iterable, Mapping, Set
from typing import Any

from sessinit.backends.keras import layer_internals
from sessinit.backends.libraries import KERAS
from sessinit.core import roles
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Holder, Layer, Style, Variable


class Freezer:
    """Sets and restores the `trainable` flags of the loaded layers. It refers to them weakly, since reports live on."""

    def __init__(self, objects: Mapping[Holder, object], loaded: Iterable[int]) -> None:
        """`loaded`: the identities of the variables that got their whole value."""
        layers = [node for node in objects if isinstance(node, Layer)]
        identities = set(loaded) if layers else set()
        whole = {layer for layer in layers if _is_loaded(layer, identities)}
        # Keras's own container at the top stays trainable, so that a layer's flag can be set again by itself.
        whole -= {top for top in layers[:1] if top.is_graph and not top.own and _is_keras_own(top)}
        inner = {each for layer in whole for each in layer.layers}
        self._has_layers = bool(layers)
        self._layers = [weakref.ref(objects[layer]) for layer in layers if layer in whole and layer not in inner]
        self._models = [weakref.ref(objects[layer]) for layer in layers if layer.style is not Style.LAYER]
        self._before: list[tuple[weakref.ref, bool]] = []

    def freeze(self) -> None:
        require(self._has_layers, "Only Keras layers can be frozen. Train without report.loaded's variables.")
        layers: list[Any] = [reference() for reference in self._layers]
        if any(layer is None for layer in layers):
            raise SessInitError("The model of this report is gone.")
        # A layer's flag sets those of all within it, so each is noted, the outer ones first.
        within = [inner for layer in layers for inner in layer._flatten_layers()]
        weights = [
            v for layer in within if layer_internals.is_keras_3(layer) for v in layer_internals.own_variables(layer)
        ]
        self._before = self._before or [(weakref.ref(each), each.trainable) for each in (*within, *weights)]
        for layer in layers:
            layer.trainable = False
        self._apply_to_training()

    def unfreeze(self) -> None:
        for reference, trainable in self._before:
            if (each := reference()) is not None:
                each.trainable = trainable
        self._before = []
        self._apply_to_training()

    def _apply_to_training(self) -> None:
        """A compiled model would go on with the variables that it was compiled or traced with."""
        for model in filter(None, (reference() for reference in self._models)):
            fields = vars(model)
            if "_compiled_trainable_state" in fields and not layer_internals.is_keras_3(model):
                fields["_compiled_trainable_state"] = model._get_trainable_state()  # type: ignore[attr-defined]
            if fields.get("train_function") is not None:
                fields["train_function"] = None


def _is_keras_own(layer: Layer) -> bool:
    return layer.cls.__module__.partition(".")[0] in KERAS


def _is_loaded(layer: Layer, loaded: Set[int]) -> bool:
    held = (child for each in (layer, *layer.inner_layers()) for child in (*each.own, *each.children.values()))
    weights = [v for v in held if isinstance(v, Variable) and v.is_tensor and v.role == roles.WEIGHT]
    is_unbuilt = any(each.unbuilt for each in (layer, *layer.inner_layers()))
    return bool(weights) and not is_unbuilt and all(weight.identity in loaded for weight in weights)
