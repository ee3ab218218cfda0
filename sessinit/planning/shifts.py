"""Refusing a list of PyTorch's whose indices have shifted against the model's, as a fused activation makes them do.

The numbers in such names are names. But if a layer before a paired one stays unfilled, and a stored one of its size
after that stays unused, or the other way round, then the pair between them is probably the wrong one.
"""

import math
from collections.abc import Iterator

from sessinit.core.entries import Entry
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.matching.request import Request
from sessinit.planning.plan import Plan

_REMEDY = (
    "Give each stored index the model's with rename=, or use PortFrom. If the two are unrelated, ignore= one of them."
)


def shifted_indices(plan: Plan, request: Request) -> list[Fault]:
    unused = [entry for entry in plan.unused if len(entry.shape) > 1]
    if not request.dialect or plan.is_stated or not unused:
        return []
    spare: dict[tuple[str, int], list[tuple[int, Entry]]] = {}  # by the list's name and the tensor's size
    for entry in unused:
        name = plan.names[entry].after if entry in plan.names else entry.label.removeprefix(plan.wrapper)
        for owner, index in _indices(request.with_slashes(name)):
            spare.setdefault((owner, math.prod(entry.shape)), []).append((index, entry))
    filled, paired = plan.filled(), dict[str, set[int]]()
    for variable in filled:
        for owner, index in _indices(*variable.names_in(plan.scheme)):
            paired.setdefault(owner, set()).add(index)
    for variable in request.model.weights():
        if variable in filled or variable in plan.left_alone or len(variable.sizes) < 2:
            continue
        for owner, own in _indices(*variable.names_in(plan.scheme)):
            for stored, entry in spare.get((owner, math.prod(variable.sizes)), ()):
                if any(min(own, stored) < index < max(own, stored) for index in paired.get(owner, ())):
                    return [_fault(variable, entry)]
    return []


def _indices(*names: str) -> Iterator[tuple[str, int]]:
    """Each index in these names, with the name of its list."""
    for parts in (name.split("/") for name in names):
        yield from (("/".join(parts[:place]), int(part)) for place, part in enumerate(parts) if part.isdecimal())


def _fault(variable: Variable, entry: Entry) -> Fault:
    cause = (
        f"its indices seem shifted against the model's, as by a fused activation: '{entry.label}' would stay unused "
        f"and {variable.shown} unfilled, although they have one size and a layer between them is paired"
    )
    return Fault(Kind.AMBIGUOUS, cause, _REMEDY)
