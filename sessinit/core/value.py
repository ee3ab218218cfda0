"""A value on its way to a variable: a stored entry, or a conversion of other values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sessinit.core.conversions import Conversion, Current, Opaque
from sessinit.core.entries import Entry, Shape


@dataclass(frozen=True, slots=True)
class Derived:
    conversion: Conversion
    inputs: tuple[Value, ...]
    shape: Shape | None  # None until a user's function has run
    dtype: str

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(dict.fromkeys(entry for value in self.inputs for entry in value.entries))

    @property
    def steps(self) -> tuple[str, ...]:
        earlier = dict.fromkeys(step for value in self.inputs for step in value.steps)
        return (*earlier, self.conversion.describe())

    @property
    def untyped(self) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].untyped

    @property
    def runs_user_code(self) -> bool:
        return isinstance(self.conversion, Opaque) or any(value.runs_user_code for value in self.inputs)


Value = Entry | Derived


def convert(conversion: Conversion, *values: Value) -> Derived:
    """Raises ValueError if the conversion does not apply to these shapes."""
    shapes = [value.shape for value in values if value.shape is not None]
    shape = conversion.output_shape(*shapes) if len(shapes) == len(values) else None
    return Derived(conversion, values, shape, conversion.output_dtype(*(value.dtype for value in values)))


def chain(value: Value, *conversions: Conversion) -> Value:
    for conversion in conversions:
        value = convert(conversion, value)
    return value


def compute(value: Value, read: Callable[[Entry], np.ndarray], current: Current | None = None) -> np.ndarray:
    if isinstance(value, Entry):
        return read(value)
    arrays = [compute(inner, read, current) for inner in value.inputs]
    return value.conversion.apply_beside(arrays, current)


def substitute(value: Value, exchange: Callable[[Entry], Value]) -> Value:
    """The same conversions on other entries of the same shapes."""
    if isinstance(value, Entry):
        return exchange(value)
    inputs = tuple(substitute(inner, exchange) for inner in value.inputs)
    return replace(value, inputs=inputs, dtype=value.conversion.output_dtype(*(inner.dtype for inner in inputs)))


def conversions_in(value: Value) -> list[Conversion]:
    if isinstance(value, Entry):
        return []
    return [*(found for inner in value.inputs for found in conversions_in(inner)), value.conversion]


def known_shape(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape


def label_of(value: Value) -> str:
    if isinstance(value, Entry):
        return value.label
    return " + ".join(entry.label for entry in value.entries)
