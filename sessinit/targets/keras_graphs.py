"""What the connections of a Functional or Sequential model say about a layer's weights."""

import math
from collections.abc import Iterator

import tensorflow as tf

from sessinit.core.stored import Shape
from sessinit.targets import libraries


def flattened_image(layer: object) -> Shape:
    """(channels, *other sizes) if the layer takes an image that was flattened with its channels last, or else ().

    PyTorch flattens with the channels first, so there the same inputs come in another order.
    """
    steps = _upstream(layer)
    given = next(steps, (None, ()))[1]
    if len(given) != 2:
        return ()
    flatten, shape = next(((step, shape) for step, shape in steps if shape != given or _mixes(step)), (None, ()))
    if not libraries.is_keras(flatten, "Flatten", "Reshape") or len(shape) < 3 or None in shape[1:]:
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


def _upstream(layer: object) -> Iterator[tuple[object, tuple]]:
    """The layer and those before it, each with the shape of its first input."""
    node = 0
    while nodes := getattr(layer, "_inbound_nodes", ())[node:]:
        given = next(iter(tf.nest.flatten(nodes[0].input_tensors)), None)
        history = getattr(given, "_keras_history", None)
        if history is None or history[0] is layer or getattr(given.shape, "rank", 0) is None:  # type: ignore[union-attr]
            return
        yield layer, tuple(given.shape)  # type: ignore[union-attr]
        layer, node = history[:2]
