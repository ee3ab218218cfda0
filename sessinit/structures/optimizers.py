"""Pairing optimizer slots through the weights that they belong to."""

import itertools
from collections.abc import Mapping
from typing import TypeVar

from sessinit.conventions import state_names
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.live import Optimizer, Slot, Variable
from sessinit.core.stored import SavedOptimizer, SavedSlot
from sessinit.core.warnings import Warn
from sessinit.matching.pairing import ORDER, PLACE, Pair, Pairing

AnySlot = TypeVar("AnySlot", SavedSlot, Slot)
_Key = tuple[object, ...]
_HAS_SECOND_MOMENT = {
    **dict.fromkeys(("adam", "adamw", "nadam", "lamb", "rmsprop"), True),
    **dict.fromkeys(("sgd", "momentum", "lion", "adagrad"), False),
}


def pair_slots(saved: SavedOptimizer, live: Optimizer, pairing: Pairing) -> None:
    if _start_afresh_if_another_kind(saved, live, pairing):
        return
    entry_of = {pair.variable: pair.value.entries[0] for pair in reversed(pairing.pairs)}
    present = set(entry_of.values())
    pairs, waiting = _by_owner(saved, live, entry_of)
    if guessed := [pair.variable.name for pair in pairs if pair.reason == ORDER]:
        pairing.warnings.append(Warn.SLOTS_IN_ORDER(names=some(guessed)))
    if saved.loose and live.slots:
        pairs += _pair_loose(saved, live, entry_of, {pair.variable for pair in pairs})
    elif present.intersection(saved.listed):
        waiting += saved.loose
    pairing.pairs += pairs
    if live.unbuilt:
        if not live.slots:
            inner = {node for label, node in saved.objects() if label in live.children}
            waiting += [entry for _, entry in saved.leaves(lambda child: child not in inner) if entry not in present]
        if waiting := [entry for entry in waiting if entry.role != roles.WEIGHT]:
            pairing.waiting[live] = waiting


def _by_owner(
    saved: SavedOptimizer, live: Optimizer, entry_of: Mapping[Variable, Entry]
) -> tuple[list[Pair], list[Entry]]:
    """The pairs, and the entries of slots that do not exist yet."""
    stored = _grouped(saved.slots)
    group_of = {(slots[0].label, owner): key for key, slots in stored.items() for owner in slots[0].owners}
    wanted: dict[_Key, list[Variable]] = {}
    for alike in _grouped(live.slots).values():
        owners = [entry_of.get(owner) for owner in alike[0].owners]
        groups = {group_of.get((alike[0].label, owner)) if owner else None for owner in owners}
        if len(groups) == 1 and (group := groups.pop()):
            wanted.setdefault(group, []).extend(slot.variable for slot in alike)
    pairs: list[Pair] = []
    waiting = []
    present = set(entry_of.values())
    for group, slots in stored.items():
        variables = wanted.get(group, [])
        if len(variables) == len(slots):
            reason = PLACE if len(slots) == 1 else ORDER
            pairs += [Pair(variable, slot.entry, reason) for variable, slot in zip(variables, slots, strict=True)]
        elif not variables and present.intersection(slots[0].owners):
            waiting += [slot.entry for slot in slots]
    return pairs, waiting


def kind_of_optimizer(live: Optimizer) -> str:
    return next(filter(None, (state_names.optimizer_named_in(cls.__name__) for cls in live.cls.__mro__)), "")


def _start_afresh_if_another_kind(saved: SavedOptimizer, live: Optimizer, pairing: Pairing) -> bool:
    """To another kind of optimizer, the same labels mean other things, and so does the same learning rate."""
    own = [*saved.values().values(), *saved.loose, *(slot.entry for slot in saved.slots[:1])]
    names = (entry.variable_name for entry in own if isinstance(entry, Entry))
    then, now = next(filter(None, map(state_names.optimizer_named_in, names)), ""), kind_of_optimizer(live)
    if live.wraps_another or not now or not (then != now if then else _has_other_slots(saved, now)):
        return False
    its = set(live.children.values())
    pairing.pairs = [pair for pair in pairing.pairs if pair.variable not in its]
    pairing.warnings.append(Warn.OTHER_OPTIMIZER(then=then or "another kind", now=now))
    return True


def _has_other_slots(saved: SavedOptimizer, kind: str) -> bool:
    """For an optimizer that was saved under a name of its own: whether it had a second moment says most."""
    labels = {slot.label.lstrip("_") for slot in saved.slots}
    if kind not in _HAS_SECOND_MOMENT or not labels:
        return False
    return _HAS_SECOND_MOMENT[kind] == labels.isdisjoint(("velocities", "v", "rms", "ms"))


def _grouped(slots: list[AnySlot]) -> dict[_Key, list[AnySlot]]:
    """The slots that have the same label and the same candidates for their weight."""
    groups: dict[_Key, list[AnySlot]] = {}
    for slot in slots:
        # Thousands of variables may share a name, so the key is not the whole tuple.
        groups.setdefault((slot.label, slot.owners[:1], len(slot.owners)), []).append(slot)
    return groups


def _pair_loose(
    saved: SavedOptimizer, live: Optimizer, entry_of: Mapping[Variable, Entry], paired: set[Variable]
) -> list[Pair]:
    """Slots that were saved in order of creation alone. The live optimizer shows how that order comes about."""
    place = {entry: position for position, entry in enumerate(saved.listed)}
    created = {variable: position for position, variable in enumerate(live.ordered)}
    slots = sorted((s for s in live.slots if s.variable not in paired), key=lambda s: created.get(s.variable, 0))
    entries = [entry_of.get(slot.owners[0]) if slot.owners else None for slot in slots]
    owners = [place[entry] for entry in entries if entry in place]
    if not len(slots) == len(owners) == len(saved.loose):
        return []
    labels = list(dict.fromkeys(slot.label for slot in slots))
    weight_by_weight = len(list(itertools.groupby(owners))) == len(set(owners))
    keys = [
        (owner, index) if weight_by_weight else (labels.index(slot.label), owner)
        for index, (slot, owner) in enumerate(zip(slots, owners, strict=True))
    ]
    ordered = sorted(range(len(slots)), key=keys.__getitem__)
    return [Pair(slots[index].variable, entry, PLACE) for entry, index in zip(saved.loose, ordered, strict=True)]
