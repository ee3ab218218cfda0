"""A value on its way to a variable: which entries it comes from, and what is done to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessinit.core.stored import Entry, Shape


class Inputs(NamedTuple):
    read: Callable[[str], np.ndarray]
    current: Callable[[], np.ndarray]  # what the variable would hold without this value


@dataclass(slots=True)
class Value:
    entries: tuple[str, ...]
    shape: Shape | None  # None until a user's function has run
    dtype: str
    steps: tuple[str, ...] = ()
    recipe: Callable[[Inputs], np.ndarray] | None = None  # None: the entry as it is stored
    untyped: bool = False
    runs_user_code: bool = False

    @staticmethod
    def of(entry: Entry) -> Value:
        return Value((entry.name,), entry.shape, entry.dtype, untyped=entry.untyped)

    def compute(self, inputs: Inputs) -> np.ndarray:
        return self.recipe(inputs) if self.recipe else inputs.read(self.entries[0])

    def then(
        self,
        step: str,
        function: Callable[[np.ndarray, Inputs], np.ndarray],
        shape: Shape | None,
        user_code: bool = False,
    ) -> Value:
        return Value(
            self.entries,
            shape,
            self.dtype,
            (*self.steps, step),
            lambda inputs: function(self.compute(inputs), inputs),
            self.untyped,
            self.runs_user_code or user_code,
        )


def combine(values: Sequence[Value], step: str, function: Callable[..., np.ndarray], shape: Shape) -> Value:
    return Value(
        tuple(dict.fromkeys(entry for value in values for entry in value.entries)),
        shape,
        values[0].dtype,
        (*dict.fromkeys(earlier for value in values for earlier in value.steps), step),
        lambda inputs: function(*(value.compute(inputs) for value in values)),
    )
