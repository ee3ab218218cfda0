"""Weights that Keras 3 stored only in its optimizer's list, because the layers were in a Python list.

The names of their slots spell out their layers: `net_block0_dense_3_kernel_momentum`.
"""

import re
from collections.abc import Collection

from sessinit.conventions.layer_names import automatic_kind, kind_of, split_counter
from sessinit.core import live, roles
from sessinit.core.entries import Entry
from sessinit.core.live import Container, Holder, Layer, Variable
from sessinit.core.stored import Saved
from sessinit.matching.pairing import NAME, Pair, Pairing
from sessinit.matching.request import Request

_CAUSE = (
    "tf.train.Checkpoint does not save Keras 3 layers that are held in a list or dict, and the optimizer's "
    "list does not prove which weight is this one; save with save_weights()"
)
_COUNTER = re.compile(r"_[0-9]{1,9}(?=_)")
_Counted = tuple[list[int], Variable]  # a variable, after the counters in its name


def recover(request: Request, root: Holder, pairing: Pairing) -> None:
    """Pair each such weight whose slot spells its name, if as many are stored as the model has under that name."""
    if not request.listing.orphans:
        return
    stored: dict[str, list[tuple[str, Entry]]] = {}
    for entry, clue in request.listing.orphans.items():
        stored.setdefault(_COUNTER.sub("", clue), []).append((clue, entry))
    for (stem, expression), group in _by_spelling(root, stored, pairing.weights()).items():
        matches = [(match, entry) for clue, entry in stored[stem] if (match := re.fullmatch(expression, clue))]
        saved = {tuple(int(n or 0) for n in match.groups()): entry for match, entry in matches}
        if len(saved) == len(matches) and (len(saved) == len(group) or (request.partial and len(saved) > len(group))):
            group.sort(key=lambda item: item[0])
            pairing.pairs += [Pair(v, saved[key], NAME) for key, (_, v) in zip(sorted(saved), group, strict=False)]
            pairing.notes[:] = ["Weights that only the optimizer's list holds were identified by their slots' names."]


def _by_spelling(root: Holder, stems: Collection[str], paired: set[Variable]) -> dict[tuple[str, str], list[_Counted]]:
    """The unpaired weights, by their name without counters and the expression that their slots' names must match."""
    wanted: dict[tuple[str, str], list[_Counted]] = {}
    for variable in _weights_under(root):
        parts = variable.name_in(live.FULL_LAYER_NAMES).split("/")
        kinds = {kind_of(owner.node.cls.__name__) for owner in variable.owners}
        endings = (parts[start:] for start in range(len(parts) - 1))  # the name may begin at any enclosing layer
        ending = next((ending for ending in endings if _COUNTER.sub("", "_".join(ending)) in stems), None)
        if ending and variable not in paired:
            key = _COUNTER.sub("", "_".join(ending)), _expression(ending, kinds)
            wanted.setdefault(key, []).append(([split_counter(part)[1] for part in parts], variable))
    return wanted


def explain(saved: Saved, layer: Layer, pairing: Pairing) -> None:
    """Record why the weights in the layer's lists and dicts are missing, if the file lacks those."""
    for label, child in layer.children.items():
        if isinstance(child, Container) and label not in saved.children:
            pairing.causes.update(dict.fromkeys(_weights_under(child), _CAUSE))


def _weights_under(root: Holder) -> list[Variable]:
    found = (child for _, node in root.descend() for child in node.children.values() if isinstance(child, Variable))
    return [variable for variable in dict.fromkeys(found) if variable.role == roles.WEIGHT]


def _expression(parts: list[str], kinds: set[str]) -> str:
    """The name with Keras's own counters left open, since they differ from process to process."""
    return "_".join(
        re.escape(split_counter(part)[0]) + "(?:_([0-9]{1,9}))?" if automatic_kind(part, kinds) else re.escape(part)
        for part in parts
    )
