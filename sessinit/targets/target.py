"""What the engine needs of any kind of model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sessinit.core.live import Live, Model, Part, Variable
from sessinit.core.stored import Shape


@dataclass(slots=True)
class Buffer:
    """Memory for one part's new value. Any thread may fill `array`."""

    array: np.ndarray
    tensor: Any = None  # set when `array` is the variable's own memory


class Writer(Protocol):
    """Gets values into variables. Called from one thread only."""

    batch_bytes: int  # how much is worth gathering for one assign()

    def obstacle(self, variable: Variable) -> str:
        """Why the variable cannot be assigned, if it cannot."""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        """`in_place`: every check has passed, so the buffer may be the variable's own memory."""

    def expecting(self, batches: list[list[Part]]) -> AbstractContextManager:
        """A block in which assign() is called for exactly these batches, in order."""

    def assign(self, batch: Sequence[tuple[Part, Buffer]], done: list[Part]) -> None:
        """Write the batch, adding each part to `done` as soon as it is written."""

    def read(self, variable: Variable) -> np.ndarray:
        """The present value, in a new array."""

    def why_stale(self, variable: Variable) -> str:
        """What to know about a variable that was not loaded, if anything."""


@dataclass
class Target:
    model: Model
    writer: Writer
    objects: dict[Live, Any] = field(default_factory=dict)
