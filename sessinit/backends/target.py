"""What the engine needs of any kind of model, and of the framework that it runs on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from sessinit.backends.placeholders import Placeholders
from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.live import Holder, Model, Module, Native, Part, Variable

F = TypeVar("F", bound=Callable[..., Any])
_ALIGNMENT = 64


class Buffer(NamedTuple):
    """Memory for one part's new value. Any thread may fill `array`."""

    part: Part
    array: np.ndarray
    tensor: Native = None  # set when `array` is the variable's own memory


def aligned_array(shape: Shape, dtype: str, offset: int = 0) -> np.ndarray:
    """A new array that starts `offset` bytes after a multiple of 64. With 0, a framework adopts it without a copy."""
    size = math.prod(shape) * dtypes.itemsize(dtype)
    memory = np.empty(size + _ALIGNMENT + offset, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT + offset
    return memory[start : start + size].view(dtypes.to_numpy(dtype)).reshape(shape)


class Writer:
    """Gets values into variables, from one thread only. The defaults suit a framework that needs no session."""

    is_eager = True
    batch_bytes = 4 << 20  # how much is worth gathering for one assign()
    batch_jobs = 2000  # and how many variables at most

    def obstacle(self, variable: Variable) -> str:
        """Why the variable cannot be assigned, if it cannot."""
        raise NotImplementedError

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        """`in_place`: every check has passed, so the buffer may be the variable's own memory."""
        raise NotImplementedError

    def expecting(self, batches: Iterable[list[Part]]) -> AbstractContextManager[None]:
        """A block in which assign() is called for exactly these batches, in order."""
        return nullcontext()

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        """Write the batch. `touching` hears of each buffer's index before it is written, so that none goes unlisted."""
        raise NotImplementedError

    def read(self, variable: Variable) -> np.ndarray:
        """The present value, in a new array."""
        raise NotImplementedError

    def read_all(self, wanted: Sequence[Variable]) -> list[np.ndarray]:
        return [self.read(variable) for variable in wanted]

    def snapshot(self, variable: Variable) -> Callable[[], np.ndarray] | None:
        """A function that gives the present value whatever is assigned later, if keeping that costs nothing."""
        return None

    def addresses_within(self, written: Iterable[Variable], addresses: Iterable[int]) -> set[int]:
        """Those of the addresses whose memory changes when these variables are assigned."""
        return set()

    def uninitialised(self, wanted: Sequence[Variable]) -> list[Variable]:
        """Those of them that have no value."""
        return []

    def stale(self, unloaded: Sequence[Variable], loaded: Iterable[Variable]) -> dict[Variable, str]:
        """Those whose initial value was made from a variable that is now loaded, with a sentence on that."""
        return {}


@dataclass
class Target:
    model: Model
    writer: Writer
    objects: dict[Holder, object] = field(default_factory=dict)  # the user's object behind each node
    # Hears which variables were loaded, some perhaps twice, and whether any object loaded values itself.
    after_load: Callable[[Collection[Variable], bool], None] = lambda loaded, handed_over: None
    # Lists one of its unbuilt modules again, under the names that it has in the whole.
    part: Callable[[Module], Target] | None = None


class Cluster(Protocol):
    """The processes that hold a model together, which may be just this one. All must make the same calls."""

    size: int
    index: int
    replicas: int

    def gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """A row of int64 from each process."""

    def totals(self, numbers: list[int]) -> list[int]:
        """The sums over all replicas. It raises ConnectionError if a process does not answer."""


class Backend(Protocol):
    """The module `backend` of a framework. A `plain` variable is one that `variables.plain_variables` gives."""

    NAME: str

    def writer_for(self, model: Model) -> Writer: ...

    def storage_of(self, inner: Native) -> tuple[str, tuple[Part, ...]]:
        """The dtype and the parts of an unwrapped variable."""

    def copy_of(self, plain: Native) -> Native:
        """A tensor with the present value, which no later change reaches."""

    def set_value(self, plain: Native, tensor: Native) -> None: ...

    def to_host(self, plain: Native) -> np.ndarray:
        """As `copy_of`, but an array that must only be read."""

    def from_host(self, plain: Native, array: np.ndarray) -> None: ...

    def as_tensor(self, array: np.ndarray) -> Native: ...

    def as_array(self, value: object) -> np.ndarray | None:
        """None unless it is one of the framework's tensors, and holds numbers."""

    def reshape(self, tensor: Native, shape: Shape) -> Native: ...

    def is_tensor(self, value: object) -> bool: ...

    def is_tracing(self, arguments: object) -> bool:
        """Whether a call with these arguments is being recorded, and computes no values."""

    def outside_traces(self, subject: object) -> AbstractContextManager[object]:
        """A block in which variables are read and written at once, even while a function is traced."""

    def running_eagerly(self) -> AbstractContextManager[object]:
        """A block in which a model's code runs as Python, call by call."""

    def untraced(self, function: F) -> F:
        """The function, kept from any compiler of Python code."""

    def forget_traces(self) -> None:
        """Drop what the framework has compiled apart from a model's own functions."""

    def new_placeholders(self) -> Placeholders:
        """For one call of `build`."""

    def cluster_of(self, parts: Sequence[Part], model: object = None) -> Cluster | None:
        """The processes that share these parts, or that train this Keras model. None: there is one replica."""
