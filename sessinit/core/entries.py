"""One stored tensor, as metadata."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from sessinit.core import dtypes, roles

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Operand(NamedTuple):
    """How the graph in a file takes a stored matrix or kernel."""

    operator: str  # empty if none takes it
    axes: Shape | None  # the transposition that gives PyTorch's layout; None if the graph does not show it


@dataclass(eq=False, slots=True)
class Entry:
    """One stored tensor. It is also the simplest Value: itself, unconverted."""

    name: str
    shape: Shape
    dtype: str
    role: str = roles.WEIGHT
    label: str = ""  # the name that people read and write rules against
    variable_name: str = ""  # what the writer's variable was called, if that is stored apart
    untyped: bool = False  # a Python number or list: nobody chose its dtype
    settings: dict[str, Any] | None = None  # what the file or its config says of the layer that it belongs to
    operand: Operand | None = None

    leaf: str = ""  # what it is to its layer, where its label ends in a position such as vars/2

    steps: ClassVar[tuple[str, ...]] = ()
    runs_user_code: ClassVar[bool] = False

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (self,)

    def shown(self, leaf: str = "") -> str:
        """The label as people know it. `leaf`: that of the variable that it goes to."""
        scope, found, position = self.label.rpartition("vars/")
        return scope + (self.leaf or leaf) if found and position.isdecimal() and (self.leaf or leaf) else self.label

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)
