"""Where no hint is safe: the unused values beside the missing weights, as a short table with shapes."""

import itertools
import re
from collections.abc import Collection

from sessinit.advice.hints import size_of
from sessinit.core import roles
from sessinit.core.entries import Shape
from sessinit.core.live import Variable
from sessinit.planning.plan import Plan

_NUMBER = re.compile(r"[0-9]+(?=[/._]|$)")
_ROWS = 6
_WIDTH = 64
_ADVICE = (
    "Names and shapes do not say which of these belong together. {} pairs them by running both. "
    "Otherwise state the pairs with rename=."
)


def table(plans: Collection[Plan], missing: Collection[Variable]) -> list[str]:
    """A sentence and the rows, or nothing unless some unused value has the size of some missing weight."""
    if not missing:
        return []
    stored = [
        (e.shown(), e.shape) for plan in plans if not plan.is_stated for e in plan.unused if e.role == roles.WEIGHT
    ]
    wanted = [(variable.shown, variable.sizes) for variable in missing]
    common = {size_of(shape) for _, shape in stored} & {size_of(shape) for _, shape in wanted}
    if not common:
        return []
    left, right = ([title, *_rows(side)] for title, side in (("In the source", stored), ("In the model", wanted)))
    width = max(map(len, left))
    advice = _ADVICE.format(next(iter(plans)).listing.port_call if len(plans) == 1 else "PortFrom(original, inputs)")
    return [advice, *(f"{a:{width}}  |  {b}".rstrip() for a, b in itertools.zip_longest(left, right, fillvalue=""))]


def _rows(side: list[tuple[str, Shape]]) -> list[str]:
    alike: dict[tuple[str, Shape], list[str]] = {}
    for name, shape in side:
        alike.setdefault((_NUMBER.sub("N", name), shape), []).append(name)
    rows = [
        f"{mask} {shape} x{len(names)}" if len(names) > 1 else f"{names[0]} {shape}"
        for (mask, shape), names in alike.items()
    ]
    rows = [row if len(row) <= _WIDTH else "..." + row[3 - _WIDTH :] for row in rows]
    return rows if len(rows) <= _ROWS else [*rows[: _ROWS - 1], f"... and {len(rows) - _ROWS + 1:,} more kinds"]
