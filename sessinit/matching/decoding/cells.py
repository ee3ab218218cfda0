"""Older layouts of recurrent cells: cuDNN's, Keras 1's and TensorFlow 1's."""

import re
from typing import NamedTuple

from sessinit.core.conversions import Concat, Reorder, Reshape, Shift, Slice, Sum, Transpose
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Layer
from sessinit.core.stored import Entry
from sessinit.core.value import Value, chain, convert, known_shape
from sessinit.core.warnings import Warn, WarningText

_GATES = {"lstmcell": "ifco", "grucell": "zrh"}
_KERAS_1 = re.compile(r".*_([WUb])_([ifcozrh])(_\d+)?")


class Cell(NamedTuple):
    values: dict[str, Value]  # by the live variable's leaf
    warning: WarningText | None = None


def is_cell(layer: Layer) -> bool:
    return layer.kind in _GATES


def joined_gates(values: dict[str, Value]) -> dict[str, Value] | None:
    """Keras 1 stored W, U and b for each gate."""
    found = {(match[1], match[2]): value for name, value in values.items() if (match := _KERAS_1.fullmatch(name))}
    for gates in _GATES.values():
        if len(values) == len(found) and found.keys() == {(part, gate) for part in "WUb" for gate in gates}:
            leaves = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}
            return {leaf: convert(Concat(-1), *(found[part, gate] for gate in gates)) for leaf, part in leaves.items()}
    return None


def converted(layer: Layer, values: dict[str, Value], siblings: dict[str, Entry]) -> Cell | None:
    """None if the values are in today's layout. Raises SessInitError with the cause if no conversion applies."""
    shapes = {variable.leaf: variable.sizes for variable in layer.own}
    if "recurrent_kernel" not in shapes:
        return None
    units, gates = shapes["recurrent_kernel"][0], len(_GATES[layer.kind])
    bias = values["bias"].shape if "bias" in values else None
    fused = (shapes["kernel"][0] + units, gates * units)
    if "kernel" in values and "recurrent_kernel" not in values and values["kernel"].shape == fused:
        return _from_tf1(values, siblings, units)
    if bias == (2 * gates * units,):
        require(gates == 4 or len(shapes["bias"]) == 2, "it was saved by cuDNN's GRU, which needs reset_after=True")
        return Cell({leaf: _from_cudnn(leaf, value, gates, units) for leaf, value in values.items()})
    if gates == 3 and bias in ((3 * units,), (2, 3 * units)) and bias != shapes.get("bias"):
        raise SessInitError(f"it was saved with reset_after={len(bias) == 2}, which computes something else")
    return None


def _from_cudnn(leaf: str, value: Value, gates: int, units: int) -> Value:
    """cuDNN keeps each gate's matrix transposed within the space of the usual one, and has two biases."""
    width = gates * units
    if leaf == "bias":
        halves = [convert(Slice(0, start, start + width), value) for start in (0, width)]
        return convert(Sum(), *halves) if gates == 4 else convert(Reshape((2, width)), value)
    rows = known_shape(value)[0]
    by_gate = chain(value, Reshape((rows, gates, units)), Transpose((1, 0, 2), "cuDNN"), Reshape((gates, units, rows)))
    return chain(by_gate, Transpose((2, 0, 1), "cuDNN"), Reshape((rows, width)))


def _from_tf1(values: dict[str, Value], siblings: dict[str, Entry], units: int) -> Cell:
    kernel = values["kernel"]
    label = kernel.entries[0].label
    require(
        "lstm_cell" in label, "its kernel is fused with the recurrent one, and nothing gives the order of its gates"
    )
    require(len(siblings) <= 2, "it is a TensorFlow 1 LSTM cell with peepholes or a projection, which Keras lacks")
    gates = Reorder(-1, (0, 2, 1, 3), "gates i,c,f,o to i,f,c,o")
    rows = known_shape(kernel)[0]
    found = {
        "kernel": chain(kernel, Slice(0, 0, rows - units), gates),
        "recurrent_kernel": chain(kernel, Slice(0, rows - units, rows), gates),
    }
    if "bias" not in values:
        return Cell(found)
    if "cudnn_compatible" in label:  # which has no forget bias
        return Cell({**found, "bias": chain(values["bias"], gates)})
    return Cell({**found, "bias": chain(values["bias"], gates, Shift(1.0, units, 2 * units))}, Warn.FORGET_BIAS())
