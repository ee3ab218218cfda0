"""Pairing optimizer slots through the variables that they belong to."""

import itertools
from collections.abc import Mapping

from sessinit.core.errors import some
from sessinit.core.live import Live, Variable
from sessinit.core.stored import Saved


def pair_slots(
    saved: Saved, live: Live, entry_of: Mapping[Variable, str]
) -> tuple[list[tuple[str, Variable]], list[str], list[str]]:
    """The pairs, the entries of slots that do not exist yet, and warnings."""
    stored: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    group_of = {}
    for slot in saved.slots:
        stored.setdefault((slot.label, slot.owners), []).append(slot.entry)
        group_of.update({(slot.label, owner): (slot.label, slot.owners) for owner in slot.owners})
    wanted: dict[tuple[str, tuple[str, ...]], list[Variable]] = {}
    for live_slot in live.slots:
        groups = {group_of.get((live_slot.label, entry_of.get(owner, ""))) for owner in live_slot.owners}
        if len(groups) == 1 and (group := groups.pop()):
            wanted.setdefault(group, []).append(live_slot.variable)
    pairs: list[tuple[str, Variable]] = []
    waiting, guessed = [], []
    present = set(entry_of.values())
    for group, entries in stored.items():
        variables = wanted.get(group, [])
        if len(variables) == len(entries):
            pairs += zip(entries, variables, strict=True)
            guessed += [variable.name for variable in variables if len(entries) > 1]
        elif not variables and present.intersection(group[1]):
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
