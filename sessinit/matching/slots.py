"""Pairing optimizer slots through the variables that they belong to."""

import itertools
from collections.abc import Mapping
from typing import TypeVar

from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.live import VARIABLE_NAMES, Live, LiveSlot, Variable
from sessinit.core.stored import Listing, Saved, SavedSlot

Slot = TypeVar("Slot", SavedSlot, LiveSlot)


def pair_slots(
    saved: Saved, live: Live, entry_of: Mapping[Variable, str]
) -> tuple[list[tuple[str, Variable]], list[str], list[str]]:
    """The pairs, the entries of slots that do not exist yet, and warnings."""
    stored = _grouped(saved.slots)
    group_of = {(slots[0].label, owner): key for key, slots in stored.items() for owner in slots[0].owners}
    wanted: dict[tuple, list[Variable]] = {}
    for alike in _grouped(live.slots).values():
        groups = {group_of.get((alike[0].label, entry_of.get(owner, ""))) for owner in alike[0].owners}
        if len(groups) == 1 and (group := groups.pop()):
            wanted.setdefault(group, []).extend(slot.variable for slot in alike)
    pairs: list[tuple[str, Variable]] = []
    waiting, guessed = [], []
    present = set(entry_of.values())
    for group, slots in stored.items():
        variables, entries = wanted.get(group, []), [slot.entry for slot in slots]
        if len(variables) == len(entries):
            pairs += zip(entries, variables, strict=True)
            guessed += [variable.name for variable in variables if len(entries) > 1]
        elif not variables and present.intersection(slots[0].owners):
            waiting += entries
    if saved.loose_slots and live.slots:
        pairs += _pair_loose(saved, live, entry_of, {variable for _, variable in pairs})
    elif present.intersection(saved.listed):
        waiting += saved.loose_slots
    warning = (
        f"The slots {some(guessed)} were paired in order, because their variables share names and shapes. That is "
        "right if the optimizer gets its variables in the same order as before. Distinct names remove the doubt."
    )
    return pairs, waiting, [warning] * bool(guessed)


def other_kind(listing: Listing, pairs: list[tuple[str, Variable]]) -> list[str]:
    """A warning if the slots were saved by another kind of optimizer, to which the same labels mean other things."""
    if not pairs:
        return []
    entry, variable = pairs[0]
    saved = roles.optimizer_named_in(listing.entries[entry].variable_name)
    now = roles.optimizer_named_in(variable.names.get(VARIABLE_NAMES, [""])[0])
    if not saved or not now or saved == now:
        return []
    return [
        f"The optimizer was saved as '{saved}' and is now '{now}', and it took over the old one's slots and "
        "learning rate. To start it afresh, pass weights_only=True."
    ]


def _grouped(slots: list[Slot]) -> dict[tuple, list[Slot]]:
    """The slots that have the same label and the same candidates for their variable."""
    groups: dict[tuple, list[Slot]] = {}
    for slot in slots:
        # Thousands of variables may share a name, so the key is not the whole tuple.
        groups.setdefault((slot.label, slot.owners[:1], len(slot.owners)), []).append(slot)
    return groups


def _pair_loose(
    saved: Saved, live: Live, entry_of: Mapping[Variable, str], paired: set[Variable]
) -> list[tuple[str, Variable]]:
    """Slots that were saved in order of creation alone. The live optimizer shows how that order comes about."""
    place = {entry: position for position, entry in enumerate(saved.listed)}
    slots = sorted((slot for slot in live.slots if slot.variable not in paired), key=lambda slot: slot.created)
    owners = [place.get(entry_of.get(slot.owners[0], "")) if slot.owners else None for slot in slots]
    if len(slots) != len(saved.loose_slots) or None in owners:
        return []
    labels = list(dict.fromkeys(slot.label for slot in slots))
    variable_by_variable = len(list(itertools.groupby(owners))) == len(set(owners))
    keys = [
        (owner, slot.created) if variable_by_variable else (labels.index(slot.label), owner)
        for slot, owner in zip(slots, owners, strict=True)
    ]
    ordered = sorted(range(len(slots)), key=keys.__getitem__)
    return [(entry, slots[index].variable) for entry, index in zip(saved.loose_slots, ordered, strict=True)]
