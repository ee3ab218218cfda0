"""What the connections of a Functional or Sequential model say about a layer's weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from sessinit.core.stored import Shape
from sessinit.targets import libraries


def callers_of_inputs(models: Iterable[Any]) -> dict[int, object]:
    """For the id of each input layer of a nested model, the tensor that the outer model gives it."""
    found = {}
    for model in models:
        if given := _inputs_of(model, 0):
            for inner, outer in zip(getattr(model, "inputs", None) or (), given, strict=False):
                found[id(inner._keras_history[0])] = outer
    return found


def flattened_image(layer: object, callers: Mapping[int, object]) -> Shape:
    """(channels, *other sizes) if the layer takes an image that was flattened with its channels last, or else ().

    PyTorch flattens with the channels first, so there the same inputs come in another order.
    """
    steps = _upstream(layer, callers)
    given = next(steps, (None, ()))[1]
    if len(given) != 2:
        return ()
    flatten, shape = next(((step, shape) for step, shape in steps if shape != given or _mixes(step)), (None, ()))
    flattens = libraries.is_keras(flatten, "Flatten", "Reshape") or getattr(flatten, "symbol", "") == "reshape"
    if not flattens or len(shape) < 3 or None in shape[1:]:
        return ()
    moves_channels = getattr(flatten, "data_format", "") == "channels_first"
    channels, *others = shape[1:] if moves_channels else (shape[-1], *shape[1:-1])
    is_image = moves_channels or _has_channels_last(steps, len(shape))
    return (channels, *others) if is_image and channels > 1 and math.prod(others) > 1 else ()


def _mixes(layer: object) -> bool:
    return libraries.is_keras(layer, "Dense", "EinsumDense")


def _has_channels_last(steps: Iterator[tuple[object, tuple]], rank: int) -> bool:
    for step, _ in steps:
        if data_format := getattr(step, "data_format", ""):
            return data_format == "channels_last"
        name = f"{type(step).__name__} {getattr(step, 'symbol', '')}".lower()
        if _mixes(step) or libraries.is_keras(step, "RNN", "Bidirectional") or "permute" in name or "transpose" in name:
            return False
    return rank > 3


def _inputs_of(layer: object, node: int) -> list[Any]:
    nodes = getattr(layer, "_inbound_nodes", ())[node:]
    return tf.nest.flatten(nodes[0].input_tensors) if nodes else []


def _upstream(layer: Any, callers: Mapping[int, object]) -> Iterator[tuple[object, tuple]]:
    """The layer and those before it, through nested models, each with the shape of its first input."""
    node, output, seen = 0, 0, set()
    while (id(layer), node) not in seen:
        seen.add((id(layer), node))
        outputs = libraries.is_keras(layer, "Functional", "Sequential") and getattr(layer, "outputs", None)
        if outputs:
            given = outputs[min(output, len(outputs) - 1)]
        elif libraries.is_keras(layer, "InputLayer"):
            given = callers.get(id(layer))
        else:
            given = next(iter(_inputs_of(layer, node)), None)
        history = getattr(given, "_keras_history", None)
        if history is None or getattr(given.shape, "rank", 0) is None:
            return
        if not outputs and id(layer) not in callers:
            yield layer, tuple(given.shape)
        layer, node, output = history
