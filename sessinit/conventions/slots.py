"""The names of optimizers' variables, and finding a slot's weight by them where there is no other record."""

import re
from collections.abc import Container, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

INNER_OPTIMIZER = "inner_optimizer"  # the attribute of a loss-scale wrapper
AVERAGE_SLOTS = ("_model_variables_moving_average", "average")
DEBIASING_SLOTS = ("biased", "local_step")  # what a moving average with zero_debias keeps
_POWER = re.compile(r"(?:^|/)(beta[12]_power)(_\d+)?$")
_STEP = re.compile(r"_?(iter|iterations?|step|counter|beta[12]_power(_\d+)?|u_product|m(omentum)?_cache|local_step)")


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


class SlotName(NamedTuple):
    """A slot's flat name holds its weight's: fc/W/Adam_1, Adam/fc/kernel/m, or net/net/w/Momentum within a scope."""

    lead: str
    weight: str
    tail: str


def split_slot_name(name: str, weights: Container[str]) -> SlotName | None:
    """Around the longest run of its parts that is the name of a weight, and ends at most one part before it does."""
    parts = name.split("/")
    spans = [
        (start, stop) for stop in (len(parts) - 1, len(parts)) for start in range(stop) if stop - start < len(parts)
    ]
    for start, stop in sorted(spans, key=lambda span: span[0] - span[1]):
        if (weight := "/".join(parts[start:stop])) in weights:
            return SlotName("/".join(parts[:start]), weight, "/".join(parts[stop:]))
    return None


def is_step(leaf: str) -> bool:
    """Whether an optimizer's variable counts its steps, so that its value is only right beside the moments."""
    return bool(_STEP.fullmatch(leaf))


def power_in(name: str) -> str:
    """Which of Adam's two powers a session's variable is, or ""."""
    found = _POWER.search(name)
    return found[1] if found else ""
