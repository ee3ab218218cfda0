"""Which variable each saved optimizer slot belongs to."""

import re

from sessinit.core import roles
from sessinit.core.slots import AVERAGE_SLOTS, OwnersByName
from sessinit.core.stored import Saved, SavedSlot
from sessinit.sources.source import Source

_MARKS = {"_iterations", "_trainable_variables_indices", "_index_dict", "beta1_power"}
_SONNET_PARTS = {"step", "m", "v", "mom", "ms", "mg", "accumulated_momentum", "learning_rate"}
_OPTIMIZER_LABEL = re.compile(r"(.*_)?opt(im(izer)?)?(_.*)?")


def find(source: Source, root: Saved) -> dict[Saved, str]:
    """Each optimizer, with its path."""
    found = {}
    for path, node in root.descend(lambda child: bool(child.children or child.slots)):
        labels = node.children.keys()
        if node is root:
            continue
        sonnet = labels <= _SONNET_PARTS and (
            _OPTIMIZER_LABEL.fullmatch(path.rpartition("/")[2])
            or (
                any(not child.entry for child in node.children.values())
                and (labels >= {"step", "m", "v"} or labels & {"mom", "accumulated_momentum"})
            )
        )
        if node.slots or labels & _MARKS or {"iter", "decay"} <= labels or sonnet:
            found[node] = path
    return found


def describe(source: Source, optimizers: dict[Saved, str]) -> None:
    """Turn lists of slots into slots with owners, and note the weights that only an optimizer holds."""
    if not optimizers:
        return
    weights = [entry for entry in source.entries.values() if entry.role == roles.WEIGHT]
    by_name = OwnersByName((entry.variable_name, entry.shape, entry.name) for entry in weights)
    for optimizer in optimizers:
        everything = optimizer.children.pop("_variables", Saved()).children.values()
        listed = optimizer.children.pop("_trainable_variables", Saved()).children
        for label, child in list(optimizer.children.items()):
            if not child.children or not all(key.isdigit() for key in child.children):
                continue
            for index, node in child.children.items():
                if node.entry:
                    entry = source.entries[node.entry]
                    owners = (
                        (listed[index].entry,) if index in listed else by_name.find(entry.variable_name, entry.shape)
                    )
                    optimizer.slots.append(SavedSlot(label, node.entry, owners))
            del optimizer.children[label]
        optimizer.listed = [node.entry for node in listed.values() if node.entry]
        known = {slot.entry for slot in optimizer.slots} | {node.entry for _, node in optimizer.descend()}
        optimizer.loose_slots = [node.entry for node in everything if node.entry not in known]
        _note_orphans(source, optimizer)
    for optimizer, path in optimizers.items():
        for slot in optimizer.slots:
            entry = source.entries[slot.entry]
            entry.role = roles.OPTIMIZER
            if len(slot.owners) == 1 and slot.owners[0]:
                entry.label = f"{path}/{slot.label}/{source.entries[slot.owners[0]].label}"
                if slot.label in AVERAGE_SLOTS:
                    entry.role = roles.AVERAGE
                    source.averages[slot.owners[0]] = slot.entry


def _note_orphans(source: Source, optimizer: Saved) -> None:
    # Keras 3 names a slot "<optimizer>/<the variable's path with underscores>_<slot>".
    slot_names = {slot.owners[0]: source.entries[slot.entry].variable_name for slot in optimizer.slots if slot.owners}
    for name in optimizer.listed:
        entry = source.entries[name]
        if entry.role != roles.OPTIMIZER:
            continue
        entry.role = roles.WEIGHT
        leaf = "_" + entry.variable_name.rpartition("/")[2]
        stem, found, _ = slot_names.get(name, "").rpartition("/")[2].rpartition(leaf + "_")
        source.orphans[name] = stem + leaf if found else entry.variable_name.replace("/", "_")
