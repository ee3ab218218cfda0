"""Older layouts of recurrent cells: cuDNN's, Keras 1's and TensorFlow 1's."""

import re

from sessinit.conventions.old_keras import OF_ONE_GATE
from sessinit.conventions.writers import OLD_HARD_SIGMOID
from sessinit.core.conversions import Concat, Reorder, Reshape, Shift, Slice, Sum, Transpose
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Layer
from sessinit.core.value import Value, chain, convert, known_shape

_GATES = {"lstmcell": "ifco", "grucell": "zrh"}
# The scopes of TensorFlow's own plain cells. Others, such as layer_norm_basic_lstm_cell, compute something else.
_TF1_CELL = re.compile(r"(^|/)(basic_|cudnn_compatible_)?lstm_cell(_\d+)?/")
_HOW_TO_BUILD = {
    "sigmoid": 'recurrent_activation="sigmoid"',
    OLD_HARD_SIGMOID: "a recurrent_activation that returns tf.clip_by_value(0.2 * x + 0.5, 0, 1)",
}


class CellError(SessInitError):
    """A refusal that needs another remedy than the usual one."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


def is_cell(layer: Layer) -> bool:
    return layer.kind in _GATES or "recurrent_activation" in layer.settings


def joined_gates(values: dict[str, Value]) -> dict[str, Value] | None:
    """Keras 1 stored W, U and b for each gate."""
    found = {(match[1], match[2]): value for name, value in values.items() if (match := OF_ONE_GATE.fullmatch(name))}
    for gates in _GATES.values():
        if len(values) == len(found) and found.keys() == {(part, gate) for part in "WUb" for gate in gates}:
            leaves = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}
            return {leaf: convert(Concat(-1), *(found[part, gate] for gate in gates)) for leaf, part in leaves.items()}
    return None


def is_fused(layer: Layer, values: dict[str, Value]) -> bool:
    """Whether one stored kernel serves the inputs and the state, as in TensorFlow 1."""
    shapes = {variable.leaf: variable.sizes for variable in layer.own}
    if "recurrent_kernel" not in shapes or "kernel" not in values or "recurrent_kernel" in values:
        return False
    units, width = shapes["recurrent_kernel"][0], shapes["recurrent_kernel"][-1]
    return values["kernel"].shape == (shapes["kernel"][0] + units, width)


def converted(
    layer: Layer, values: dict[str, Value], stored: dict[str, Entry], states_forget_bias: bool
) -> dict[str, Value] | None:
    """The cell's values in today's layout, by leaf, or None if they have it. Raises SessInitError if they cannot.

    `stored`: all of the cell's entries, also those that are in no pair.
    """
    shapes = {variable.leaf: variable.sizes for variable in layer.own}
    if layer.kind not in _GATES or "recurrent_kernel" not in shapes:
        return None
    units, gates = shapes["recurrent_kernel"][0], len(_GATES[layer.kind])
    bias = values["bias"].shape if "bias" in values else None
    if is_fused(layer, values):
        found = _from_tf1(values, stored, units, states_forget_bias)
        _require_gate_activation(layer, "sigmoid")
        return found
    if bias is None and "bias" in stored and stored["bias"].shape == (2 * gates * units,):
        raise SessInitError("it was saved by cuDNN, with a bias that the layer does not take")
    if bias == (2 * gates * units,):
        require(gates == 4 or len(shapes["bias"]) == 2, "it was saved by cuDNN's GRU, which needs reset_after=True")
        _require_gate_activation(layer, "sigmoid")
        return {leaf: _from_cudnn(leaf, value, gates, units) for leaf, value in values.items()}
    if gates == 3 and bias in ((3 * units,), (2, 3 * units)) and bias != shapes.get("bias"):
        raise SessInitError(f"it was saved with reset_after={len(bias) == 2}, which computes something else")
    return None


def require_same_gates(layer: Layer, entries: tuple[Entry, ...]) -> None:
    for entry in entries:
        _require_gate_activation(layer, (entry.settings or {}).get("recurrent_activation", ""))


def _require_gate_activation(layer: Layer, saved: str) -> None:
    now = layer.settings.get("recurrent_activation", saved)
    if saved in _HOW_TO_BUILD and now != saved:
        remedy = (
            f"Build it with {_HOW_TO_BUILD[saved]}. If the change is meant, pass its values through a function "
            "of your own in transform=."
        )
        raise CellError(f"its gates were trained with {saved}, and the layer has {now}", remedy)


def _from_cudnn(leaf: str, value: Value, gates: int, units: int) -> Value:
    """cuDNN keeps each gate's matrix transposed within the space of the usual one, and has two biases."""
    width = gates * units
    if leaf == "bias":
        halves = [convert(Slice(0, start, start + width), value) for start in (0, width)]
        return convert(Sum(), *halves) if gates == 4 else convert(Reshape((2, width)), value)
    rows = known_shape(value)[0]
    by_gate = chain(value, Reshape((rows, gates, units)), Transpose((1, 0, 2), "cuDNN"), Reshape((gates, units, rows)))
    return chain(by_gate, Transpose((2, 0, 1), "cuDNN"), Reshape((rows, width)))


def _from_tf1(values: dict[str, Value], stored: dict[str, Entry], units: int, is_stated: bool) -> dict[str, Value]:
    kernel = values["kernel"]
    label = kernel.entries[0].label
    settings = (values["bias"].entries[0].settings if "bias" in values else None) or {}
    # The cell that was made to load cuDNN's weights has none.
    forget_bias = settings.get("forget_bias", 0.0 if "cudnn_compatible" in label else None)
    require(
        bool(_TF1_CELL.search(label) or "forget_bias" in settings) and "has_other_order" not in settings,
        "its kernel is fused with the recurrent one, and nothing gives the order of its gates",
    )
    require(len(stored) <= 2, "it is a TensorFlow 1 LSTM cell with peepholes or a projection, which Keras lacks")
    gates = Reorder(-1, (0, 2, 1, 3), "gates i,c,f,o to i,f,c,o")
    rows = known_shape(kernel)[0]
    found = {
        "kernel": chain(kernel, Slice(0, 0, rows - units), gates),
        "recurrent_kernel": chain(kernel, Slice(0, rows - units, rows), gates),
    }
    if "bias" not in values:
        require("bias" not in stored, "it is a TensorFlow 1 LSTM cell with a bias, which the layer does not take")
        return found
    found["bias"] = convert(gates, values["bias"])
    if is_stated or forget_bias == 0:
        return found
    if forget_bias is None:
        remedy = (
            "Put the checkpoint's .meta file beside it, or state what the cell was made with (1 by default), "
            'as in transform={"*lstm_cell/bias": transforms.forget_bias(1)}.'
        )
        raise CellError("TensorFlow 1 added a forget_bias at each step, which is in its graph and not here", remedy)
    return {**found, "bias": convert(Shift(forget_bias, units, 2 * units), found["bias"])}
