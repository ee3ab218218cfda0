"""What the engine needs of any kind of model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from sessinit.core.live import Holder, Model, Module, Part, Variable
from sessinit.core.stored import Shape

if TYPE_CHECKING:
    import tensorflow as tf


class Buffer(NamedTuple):
    """Memory for one part's new value. Any thread may fill `array`."""

    part: Part
    array: np.ndarray
    tensor: tf.Tensor | None = None  # set when `array` is the variable's own memory


class Writer(Protocol):
    """Gets values into variables. Called from one thread only."""

    is_eager: bool
    batch_bytes: int  # how much is worth gathering for one assign()
    batch_jobs: int  # and how many variables at most

    def obstacle(self, variable: Variable) -> str:
        """Why the variable cannot be assigned, if it cannot."""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        """`in_place`: every check has passed, so the buffer may be the variable's own memory."""

    def expecting(self, batches: Iterable[list[Part]]) -> AbstractContextManager[None]:
        """A block in which assign() is called for exactly these batches, in order."""

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        """Write the batch. `touching` hears of each buffer's index before it is written, so that none goes unlisted."""

    def read(self, variable: Variable) -> np.ndarray:
        """The present value, in a new array."""

    def read_all(self, wanted: Sequence[Variable]) -> list[np.ndarray]:
        """The same for several at once."""

    def uninitialised(self, wanted: Sequence[Variable]) -> list[Variable]:
        """Those of them that have no value."""

    def stale(self, unloaded: Sequence[Variable], loaded: Iterable[Variable]) -> dict[Variable, str]:
        """Those whose initial value was made from a variable that is now loaded, with a sentence on that."""


@dataclass
class Target:
    model: Model
    writer: Writer
    objects: dict[Holder, object] = field(default_factory=dict)  # the user's object behind each node
    # Hears which variables were loaded, and whether any object loaded values itself.
    after_load: Callable[[Collection[Variable], bool], None] = lambda loaded, handed_over: None
    # Lists one of its unbuilt modules again, under the names that it has in the whole.
    part: Callable[[Module], Target] | None = None


@dataclass(frozen=True)
class Backend:
    """One kind of model."""

    description: str
    recognises: Callable[[object], bool]
    open: Callable[[object], Target]
