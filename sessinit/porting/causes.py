"""Why two models differ at the first layer that does."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from sessinit.core.conversions import Transpose
from sessinit.core.value import conversions_in
from sessinit.porting import activations
from sessinit.porting.activations import Activation, value_error
from sessinit.porting.layer_trace import Station
from sessinit.porting.recording import Recording

_NONE, _GELU, _TANH_GELU = "no activation", "the exact GELU", "the tanh GELU"
_ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    _NONE: lambda x: x,
    "ReLU": tf.nn.relu,
    "ReLU6": tf.nn.relu6,
    _GELU: tf.nn.gelu,
    _TANH_GELU: lambda x: tf.nn.gelu(x, approximate=True),
    "the sigmoid GELU": lambda x: x * tf.sigmoid(1.702 * x),
    "SiLU": tf.nn.silu,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "softmax": tf.nn.softmax,
    "log-softmax": tf.nn.log_softmax,
    "ELU": tf.nn.elu,
    "SELU": tf.nn.selu,
    "softplus": tf.nn.softplus,
    "Mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "hard swish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    **{f"leaky ReLU ({slope})": functools.partial(tf.nn.leaky_relu, alpha=slope) for slope in (0.01, 0.1, 0.2, 0.3)},
}
_SAME = 1e-3


class Finding(NamedTuple):
    first: str
    cause: str


def within(station: Station, example: Activation | None) -> Finding:
    """Its input is right, and its output is not. `example`: the model's input, if no weights come before it."""
    return Finding(station.name, next(_reasons_within(station, example)))


def _reasons_within(station: Station, example: Activation | None) -> Iterator[str]:
    name, use = station.name, station.use
    if use is None or not (station.holds_its_values or station.is_shuffled):
        theirs = f"those of {use.name}" if use else "any of the original's"
        yield f"{name} was never loaded, or got other values: its weights are not {theirs}."
    assert use and station.counterpart and station.given
    ours, theirs_settings = station.settings, use.settings
    for setting in ("epsilon", "stride", "dilation"):
        mine, its = _plain(ours.get(setting)), _plain(theirs_settings.get(setting))
        if mine is not None and its is not None and mine != its:
            yield f"{name} has the {setting} {mine}, and its counterpart {use.name} has {its}."
    is_reordered = all((value_error(station.given, given) or 0) > 0.3 for given in use.inputs)
    if is_reordered and station.given.array.ndim == 2:
        yield (
            f"The flatten order differs: {name} is given the same values in another order, channels last against "
            "channels first. Reorder its kernel with transforms.flatten_to_channels_last()."
        )
    if example and activations.is_reordered(example, use.inputs):
        yield f"The input layout differs: {name} is given the original's values in another order of axes."
    steps = [step for value in station.counterpart.values.values() for step in conversions_in(value)]
    is_turned = any(isinstance(step, Transpose) for step in steps)
    is_square = len(station.variables[0].sizes) == 2 and len(set(station.variables[0].sizes)) == 1
    may_be_turned = is_square and (is_turned or use.is_torch) and "stride" not in ours
    if station.is_shuffled or (may_be_turned and not is_reordered):
        yield f"The kernel of {name} is transposed: it has the values of {use.name} in another order of axes."
    if "padding" in ours:
        mode = theirs_settings.get("padding_mode", "zeros")
        its_padding = f"{theirs_settings.get('padding')}" + ("" if mode == "zeros" else f" ({mode})")
        yield (
            f"The padding differs: {name} has padding={ours['padding']!r}, and {use.name} has {its_padding}. "
            'With a stride, "same" pads more at the end; use ZeroPadding before a "valid" layer.'
        )
    yield f"{name} computes something else than {use.name}, from the same input and weights."


def _plain(setting: object) -> object:
    """A number for (2, 2), and six digits of a float."""
    if isinstance(setting, (tuple, list)):
        return setting[0] if len(set(setting)) == 1 else tuple(setting)
    return float(f"{setting:.6g}") if isinstance(setting, float) else setting


def before(
    stations: list[Station], name: str, ours: Activation | None, theirs: list[Activation], recording: Recording
) -> Finding:
    """The stations are right, and what comes after them is not: the input of the layer `name`, or the output."""
    weighted = [index for index, station in enumerate(stations) if station.variables]
    if not weighted:
        return Finding(name, f"The inputs differ before {name}: in their layout, their scaling or their values.")
    last = stations[weighted[-1]]
    recent = [stations[index] for index in weighted[-3:]][::-1]
    between = stations[weighted[-1] + 1 :]
    if ours and (found := _activation(recent, ours, theirs) or _hidden_activation(last, between, recording)):
        source, mine, its = found
        applies = [station for station in (source, *between) if _activates(station)]
        first = applies[0].name if applies and mine != _NONE else name
        if mine == _NONE:
            return Finding(first, f"An activation is missing after {source.name}: the original applies {its}.")
        return Finding(
            first, f"The activation after {source.name} differs: the model applies {mine}, and the original {its}."
        )
    for station in between:
        is_pooling = "padding" in station.settings and "pooling" in station.layer.kind
        if is_pooling and station.output and recording.nearest(station.output)[0] > _SAME:
            padding = station.settings["padding"]
            cause = f"The pooling in {station.name} differs: check its padding ({padding!r}), size and stride."
            return Finding(station.name, cause)
    agreed = next((station.name for station in reversed(stations) if station.error is not None), "the input")
    return Finding(
        name,
        f"The difference arises between {agreed} and {name}. The cause may be an activation, a mask, a "
        "scale, positions, the number of heads, or two layers that have each other's weights.",
    )


def _activates(station: Station) -> bool:
    is_activation = station.layer.kind in ("activation", "relu", "leakyrelu", "elu", "softmax")
    return is_activation or station.output is not station.plain


class _Difference(NamedTuple):
    source: Station  # the layer whose output the two models treat differently
    ours: str
    theirs: str


def _applied(array: np.ndarray, gate: np.ndarray | float = 1) -> dict[str, Activation]:
    return {name: Activation(np.asarray(function(array)) * gate) for name, function in _ACTIVATIONS.items()}


def _activation(recent: list[Station], ours: Activation, theirs: list[Activation]) -> _Difference | None:
    """Where the next layer's input is a function of a recent output, perhaps times another."""
    outputs = [(station, station.plain.array) for station in recent if station.plain]
    for source, array in outputs:
        gates = [other for _, other in outputs if other is not array and other.shape == array.shape]
        for made in (_applied(array), *(_applied(array, gate) for gate in gates)):
            mine, its = _best(made, [ours]), _best(made, theirs)
            if mine and its and mine != its:
                return _Difference(source, mine, its)
    return None


def _hidden_activation(source: Station, between: list[Station], recording: Recording) -> _Difference | None:
    """Where something follows the activation, such as pooling. The original's modules may still show its result."""
    if source.plain is None:
        return None
    made = _applied(source.plain.array)
    results = [station.output for station in (source, *between) if station.output and _activates(station)]
    mine = _best(made, results[:1]) if results else _NONE
    del made[_NONE]
    its = _best(made, [shown for shown in recording.activations if shown.array.size == source.plain.array.size])
    return _Difference(source, mine, its) if mine and its and mine != its else None


def _best(made: dict[str, Activation], wanted: list[Activation]) -> str:
    distances = {name: min((a.distance(b) for b in wanted), default=math.inf) for name, a in made.items()}
    name = min(distances, key=distances.__getitem__)
    return name if distances[name] < _SAME else ""
