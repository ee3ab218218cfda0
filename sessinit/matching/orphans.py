"""Weights that Keras 3 stored only in its optimizer's list, because the layers were in a Python list.

The names of their slots spell out their layers: `net_block0_dense_3_kernel_momentum`.
"""

import re
from collections.abc import Iterable

from sessinit.core import live
from sessinit.core.layer_names import automatic_kind, kind_of, split_counter
from sessinit.core.live import Variable
from sessinit.core.stored import Listing

CAUSE = (
    "tf.train.Checkpoint does not save Keras 3 layers that are held in a list or dict, and the optimizer's "
    "list does not prove which weight is this one; save with save_weights()"
)
_COUNTER = re.compile(r"_[0-9]{1,9}(?=_)")


def recover(listing: Listing, variables: Iterable[Variable], partial: bool) -> list[tuple[str, Variable]]:
    stored: dict[str, list[tuple[str, str]]] = {}
    for entry, clue in listing.orphans.items():
        stored.setdefault(_COUNTER.sub("", clue), []).append((clue, entry))
    wanted: dict[tuple[str, str], list[tuple[list[int], Variable]]] = {}
    for variable in variables:
        parts = variable.names.get(live.FULL_LAYER_NAMES, [""])[0].split("/")
        kinds = {kind_of(owner.cls.__name__) for owner in variable.owners}
        for start in range(len(parts) - 1):  # the name may begin at any enclosing layer
            if (key := _COUNTER.sub("", "_".join(parts[start:]))) in stored:
                wanted.setdefault((key, _expression(parts[start:], kinds)), []).append(
                    ([split_counter(part)[1] for part in parts], variable)
                )
                break
    pairs = []
    for (key, expression), group in wanted.items():
        matches = [(re.fullmatch(expression, clue), entry) for clue, entry in stored[key]]
        saved = {tuple(int(n or 0) for n in match.groups()): entry for match, entry in matches if match}
        proven = len(saved) == sum(bool(match) for match, _ in matches)
        if proven and (len(saved) == len(group) or (partial and len(saved) > len(group))):
            group.sort(key=lambda item: item[0])
            pairs += [(saved[numbers], variable) for numbers, (_, variable) in zip(sorted(saved), group, strict=False)]
    return pairs


def _expression(parts: list[str], kinds: set[str]) -> str:
    """The name with Keras's own counters left open, since they differ from process to process."""
    return "_".join(
        re.escape(split_counter(part)[0]) + "(?:_([0-9]{1,9}))?" if automatic_kind(part, kinds) else re.escape(part)
        for part in parts
    )
