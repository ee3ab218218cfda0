"""Finding an optimizer slot's variable by name, where the optimizer keeps no other record."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

AVERAGE_SLOTS = ("_model_variables_moving_average", "average")


class OwnersByName(Generic[T]):
    """Sonnet and tf_keras name a slot "<optimizer>/<slot>/<variable's name>"."""

    def __init__(self, variables: Iterable[tuple[str, tuple | None, T]]) -> None:
        self._named: dict[str, list[tuple[tuple | None, T]]] = {}
        for name, shape, variable in variables:
            self._named.setdefault(name, []).append((shape, variable))

    def find(self, slot_name: str, shape: tuple | None) -> tuple[T, ...]:
        parts = slot_name.split("/")
        for start in range(1, len(parts)):
            if named := self._named.get("/".join(parts[start:])):
                # Factored slots, such as Adafactor's, have another shape than their variable.
                return tuple(v for s, v in named if s == shape) or tuple(v for _, v in named)
        return ()
