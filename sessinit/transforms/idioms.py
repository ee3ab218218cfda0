"""The one table of the ways in which stored parameters become a variable.

A load by names uses the row that the variable's layer calls for. A port tries the rows that could fit, and running
decides. `register_torch_layer` gives a class of the user's own its rows, for both.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from sessinit.core.conversions import Shift, SkipRows, Slice, Stack, Transpose
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Variable
from sessinit.core.value import Derived, Value, compute, convert, known_shape
from sessinit.transforms import torch_values
from sessinit.transforms.regroup import reshaped, without_ones
from sessinit.transforms.steps import How, apply_step
from sessinit.transforms.torch_values import AS_STORED, KINDS, Turn


def _shifted(amount: float, target: Shape, value: Value) -> Value:
    """Some norms scale by one plus their weight."""
    require(len(target) == 1 and value.shape == target, f"{value.shape} is no scale for {target}")
    return convert(Shift(amount, 0, target[0]), value)


def _offset_table(target: Shape, table: Value, offset: int | None = None) -> Value:
    """Some position tables start with rows that are never read. A port tries each likely offset.

    The shapes alone do not show it, since the model may also have fewer positions.
    """
    if offset is None:
        raise SessInitError("names do not show the table's offset, so register transforms.skip_rows(offset) for it")
    total = known_shape(table)[0]
    rows = convert(SkipRows(0, offset, total), table) if offset else table
    return rows if offset + target[0] == total else convert(Slice(0, 0, target[0]), rows)


def _squeezed(target: Shape, value: Value) -> Value:
    return reshaped(value, target) if without_ones(target) == without_ones(known_shape(value)) else value


def _stacked(target: Shape, *experts: Value) -> Value:
    return _squeezed(target, convert(Stack(), *experts))


def _stacked_linear(target: Shape, *experts: Value) -> Value:
    return _squeezed(target, convert(Transpose((0, 2, 1)), convert(Stack(), *experts)))


IDIOMS: dict[str, Turn] = {
    **KINDS,
    "squeezed": _squeezed,
    "per_channel": torch_values.per_channel,
    "one_plus": functools.partial(_shifted, 1.0),
    "minus_one": functools.partial(_shifted, -1.0),
    "offset_table": _offset_table,
    "stacked": _stacked,
    "stacked_linear": _stacked_linear,
}


def fitting(names: Sequence[str], target: Shape, *values: Value) -> list[Value]:
    """What these rows make of the values, as far as it has the target's shape."""
    found = []
    for name in names:
        with contextlib.suppress(ValueError):
            found.append(IDIOMS[name](target, *values))
    return [value for value in found if value.shape == target]


def of_cell(variables: Sequence[Variable], stored: Mapping[str, Value]) -> dict[Variable, Value]:
    """A recurrent cell's values, from a cell with a row for each unit. Empty unless both its kernels fit."""
    found = {}
    for variable in variables:
        is_gru = variable.layer is not None and "gru" in variable.layer.kind
        if variable.leaf in torch_values.CELL_LEAVES:
            leaves, turn = torch_values.for_cell(variable.leaf, is_gru)
            if not all(leaf in stored for leaf in leaves):
                continue
            try:
                found[variable] = turn(variable.sizes, *(stored[leaf] for leaf in leaves))
            except ValueError:
                return {}
    fits = all(value.shape == variable.sizes for variable, value in found.items())
    return found if fits and sorted(v.leaf for v in found if v.leaf != "bias") == ["kernel", "recurrent_kernel"] else {}


# The rows of the user's own classes

Registration = str | Mapping[str, str | How | tuple[str, str | How]]
_registered: dict[type, Registration] = {}


class NamedTurn(NamedTuple):
    name: str  # of the stored parameter, if it is stated. A * stands for each expert's number.
    turn: Turn


def register_torch_layer(layer_class: type, conversion: Registration) -> None:
    """Say how PyTorch's tensors go into a layer class of your own, and its subclasses. Ports try it too.

    Args:
        layer_class: The class.
        conversion: A kind ("linear", "conv", "conv_transpose", "depthwise", "embedding", "tensorflow"), which
            applies to each matrix of the layer; or {variable: how} or {variable: (torch_name, how)}. `how` is a
            kind, an idiom ("one_plus", "minus_one", "offset_table", "stacked", "stacked_linear"), a function of
            the value, or steps. For the two that stack experts, a * in the name stands for each one's number.
            "offset_table" leaves the offset for a port to find; a load by names needs `skip_rows` in its place.

    >>> class MyLinear(keras.layers.Layer): ...
    >>> transforms.register_torch_layer(MyLinear, {"matrix": ("weight", "linear")})
    """
    require(isinstance(layer_class, type), f"register_torch_layer needs a class, not {layer_class!r}.")
    hows, known = (conversion.values(), IDIOMS) if isinstance(conversion, Mapping) else ([conversion], KINDS)
    for given in hows:
        name, how = given if _is_named(given) else ("", given)
        require(not isinstance(how, str) or how in known, f"{how!r} is none of {', '.join(known)}.")
        stacks = how in ("stacked", "stacked_linear")
        require(stacks == ("*" in name), 'Experts need a name with a *, as in ("*.weight", "stacked_linear").')
    _registered[layer_class] = conversion


def _is_named(how: object) -> TypeGuard[tuple[str, str | How]]:
    return isinstance(how, tuple) and len(how) == 2 and isinstance(how[0], str)


def registered(variable: Variable) -> NamedTurn | None:
    if not _registered or not variable.owners:
        return None
    how: object = next((_registered[cls] for cls in variable.owners[0].node.cls.__mro__ if cls in _registered), None)
    if isinstance(how, Mapping):
        leaf, attribute = torch_values.own_names(variable)
        how = how.get(attribute, how.get(leaf))
    elif isinstance(how, str) and variable.shape is not None and len(without_ones(variable.sizes)) < 2:
        how = how if torch_values.torch_leaf(variable) == "weight" else AS_STORED
    if how is None:
        return None
    name, step = how if _is_named(how) else ("", cast("str | How", how))
    return NamedTurn(
        name, IDIOMS[step] if isinstance(step, str) else lambda shape, value: apply_step(step, value, shape)
    )


def as_registered(variable: Variable, *values: Value) -> list[Value]:
    """What the variable's own row makes of the values, if it has one and that fits."""
    row, target = registered(variable), variable.sizes
    if row is None:
        return []
    try:
        value = row.turn(target, *values)
        if isinstance(value, Derived) and value.shape is None:  # only running a function shows its shape
            with np.errstate(all="ignore"):
                made = compute(value, lambda entry: np.ones(entry.shape, "f4"), lambda: np.ones(target, "f4"))
            value = replace(value, shape=made.shape)
    except Exception:  # a function of the user's own, on a parameter that it was not written for
        return []
    return [value] if value.shape == target else []
