"""The optimizers in an object graph, and which weight each of their slots belongs to."""

import re

from sessinit.conventions.slots import AVERAGE_SLOTS, OwnersByName
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.stored import Saved, SavedOptimizer, SavedSlot
from sessinit.sources.source import Source

_MARKS = {"_iterations", "_trainable_variables_indices", "_index_dict", "beta1_power"}
_SONNET_PARTS = {"step", "m", "v", "mom", "ms", "mg", "accumulated_momentum", "learning_rate"}
_OPTIMIZER_LABEL = re.compile(r"(.*_)?opt(im(izer)?)?(_.*)?")


def find(root: Saved) -> dict[SavedOptimizer, str]:
    """Put a SavedOptimizer in the place of each object that is one. Returns them with their paths."""
    objects = list(root.descend())
    found: dict[Saved, tuple[SavedOptimizer, str]] = {}
    for path, node in objects[1:]:
        if isinstance(node, SavedOptimizer):
            found[node] = node, path
        elif _is_optimizer(node, path.rpartition("/")[2]):
            found[node] = SavedOptimizer(node.children), path
    if found:
        for _, node in objects:
            node.children.update({label: found[child][0] for label, child in node.objects() if child in found})
    return dict(found.values())


def _is_optimizer(node: Saved, label: str) -> bool:
    labels = node.children.keys()
    if labels & _MARKS or {"iter", "decay"} <= labels:
        return True
    if not labels or not labels <= _SONNET_PARTS:
        return False
    has_slots = any(node.objects()) and (labels >= {"step", "m", "v"} or labels & {"mom", "accumulated_momentum"})
    return bool(has_slots or _OPTIMIZER_LABEL.fullmatch(label))


def describe(source: Source, optimizers: dict[SavedOptimizer, str]) -> None:
    """Turn lists of slots into slots with owners, and note the weights that only an optimizer holds."""
    if not optimizers:
        return
    by_name = OwnersByName((entry.variable_name, entry.shape, entry) for entry in source.weights())
    for optimizer in optimizers:
        _gather_slots(optimizer, by_name)
        _note_orphans(source, optimizer)
    for optimizer, path in optimizers.items():
        for slot in optimizer.slots:
            slot.entry.role = roles.OPTIMIZER
            if len(slot.owners) == 1:
                slot.entry.label = f"{path}/{slot.label}/{slot.owners[0].label}"
                if slot.label in AVERAGE_SLOTS:
                    slot.entry.role = roles.AVERAGE
                    source.averages.setdefault(slot.owners[0], []).append(slot.entry)


def _entries(node: object) -> dict[str, Entry]:
    children = node.children if isinstance(node, Saved) else {}
    return {label: child for label, child in children.items() if isinstance(child, Entry)}


def _gather_slots(optimizer: SavedOptimizer, by_name: OwnersByName[Entry]) -> None:
    everything = _entries(optimizer.children.pop("_variables", None))
    listed = _entries(optimizer.children.pop("_trainable_variables", None))
    for label, child in list(optimizer.objects()):
        if child.children and all(map(str.isdigit, child.children)):
            for index, entry in _entries(optimizer.children.pop(label)).items():
                owners = (listed[index],) if index in listed else by_name.find(entry.variable_name, entry.shape)
                optimizer.slots.append(SavedSlot(label, entry, owners))
    optimizer.listed = list(listed.values())
    known = {slot.entry for slot in optimizer.slots} | {entry for _, entry in optimizer.leaves()}
    optimizer.loose = [entry for entry in everything.values() if entry not in known]


def _note_orphans(source: Source, optimizer: SavedOptimizer) -> None:
    # Keras 3 names a slot "<optimizer>/<the variable's path with underscores>_<slot>".
    slot_names = {slot.owners[0]: slot.entry.variable_name for slot in optimizer.slots if slot.owners}
    for entry in optimizer.listed:
        if entry.role == roles.OPTIMIZER or (entry in source.orphans and entry in slot_names):
            entry.role = roles.WEIGHT
            leaf = "_" + entry.variable_name.rpartition("/")[2]
            stem, found, _ = slot_names.get(entry, "").rpartition("/")[2].rpartition(leaf + "_")
            source.orphans[entry] = stem + leaf if found else entry.variable_name.replace("/", "_")
