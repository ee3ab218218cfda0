"""Finding an optimizer slot's variable by name, where the optimizer keeps no other record."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

INNER_OPTIMIZER = "inner_optimizer"  # the attribute of a loss-scale wrapper
AVERAGE_SLOTS = ("_model_variables_moving_average", "average")


class OwnersByName(Generic[T]):
    """Sonnet and tf_keras name a slot "<optimizer>/<slot>/<variable's name>"."""

    def __init__(self, variables: Iterable[tuple[str, tuple[int | None, ...] | None, T]]) -> None:
        named: dict[str, list[T]] = {}
        shaped: dict[tuple[str, tuple[int | None, ...] | None], list[T]] = {}
        for name, shape, variable in variables:
            named.setdefault(name, []).append(variable)
            shaped.setdefault((name, shape), []).append(variable)
        self._named = {name: tuple(group) for name, group in named.items()}
        self._shaped = {key: tuple(group) for key, group in shaped.items()}

    def find(self, slot_name: str, shape: tuple[int | None, ...] | None) -> tuple[T, ...]:
        parts = slot_name.split("/")
        for start in range(1, len(parts)):
            if (name := "/".join(parts[start:])) in self._named:
                # Factored slots, such as Adafactor's, have another shape than their variable.
                return self._shaped.get((name, shape), self._named[name])
        return ()
