"""Pairing optimizer slots through the variables that they belong to."""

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
    warning = (
        f"The slots {some(guessed)} were paired in order, because their variables share names and shapes. That is "
        "right if the optimizer gets its variables in the same order as before. Distinct names remove the doubt."
    )
    return pairs, waiting, [warning] * bool(guessed)
