"""A save as a source of weights: its tensors with their checksums, and the structure of the saved model."""

import functools

from sessinit.conventions.slots import AVERAGE_SLOTS
from sessinit.conventions.writers import Structure
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import damaged, file_error
from sessinit.core.stored import Saved, SavedAdapter, SavedOptimizer, SavedSlot, SavedState, SavedVocabulary
from sessinit.sources import files, safetensors
from sessinit.sources.saves import marker, values
from sessinit.sources.saves.marker import Record
from sessinit.sources.source import Source
from sessinit.sources.spans import Span, crc32c
from sessinit.sources.tensors import Computed, Raw

_TYPES: dict[str, type[Saved]] = {"object": Saved, "optimizer": SavedOptimizer, "table": SavedState}


def describe(model: Source, encoder: values.Encoder) -> Record:
    """The structure of a live model, whose entries the encoder has stored under their own names."""
    assert model.tree
    numbers = {node: number for number, (_, node) in enumerate(model.tree.descend())}
    objects = []
    for node in numbers:
        children = {
            label: numbers[child] if isinstance(child, Saved) else child.entries[0].name
            for label, child in node.children.items()
        }
        type_name = next(name for name, cls in _TYPES.items() if type(node) is cls)
        record: Record = {"type": type_name, "name": node.name, "kind": node.kind, "layers": node.members}
        if isinstance(node, SavedOptimizer):
            record["slots"] = [[s.label, s.entry.name, [owner.name for owner in s.owners]] for s in node.slots]
        objects.append({**record, "children": children})
    assets = {
        name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "value": encoder.encode(tensor.read(), name)}
        for name, tensor in model.assets.items()
    }
    return {
        "variables": {name: {"role": e.role, "name": e.variable_name} for name, e in model.entries.items()},
        "assets": assets,
        "objects": objects,
        "lora": [
            {"weight": each.base.name, "a": each.a.name, "b": each.b.name, "scale": each.scale}
            for each in model.adapters
            if isinstance(each.base, Entry)
        ],
        "vocabularies": [
            {"layer": found.layer, "kind": found.kind, "assets": {key: e.name for key, e in found.entries.items()}}
            for found in model.vocabularies
        ],
    }


def read(source: Source, path: str) -> None:
    record = marker.read(path)
    for part, part_path in marker.tensor_files(path).items():
        _read_tensors(source, part_path, record["tensors"][part])
    model = record["model"]
    for name, entry in source.entries.items():
        variable = model["variables"].get(name, {"role": roles.STATE, "name": ""})
        entry.role, entry.variable_name = variable["role"], variable["name"]
    entries = dict(source.entries)
    for name, asset in model["assets"].items():
        get = functools.partial(values.decode, asset["value"], source.read)
        entries[name] = source.add_asset(name, Computed(tuple(asset["shape"]), asset["dtype"], get))
    for found in model["vocabularies"]:
        assets = {key: entries[name] for key, name in found["assets"].items()}
        source.vocabularies.append(SavedVocabulary(found["layer"], found["kind"], assets))
    for each in model.get("lora", ()):
        source.adapters.append(
            SavedAdapter(entries[each["weight"]], entries[each["a"]], entries[each["b"]], each["scale"])
        )
    _read_objects(source, model["objects"], entries)


def _read_tensors(source: Source, path: str, listed: Record) -> None:
    folder, own_name = files.split(path)
    if not files.is_file(path) and own_name not in files.names_in(folder):
        raise file_error(path, "this part of the save is missing", "Copy it beside the marker.", is_damage=True)
    stored = Source(path, "safetensors")
    source.cleanup.enter_context(stored)
    safetensors.read(stored, path)
    source.files += stored.files
    for name, described in listed.items():
        tensor = stored.tensors.get(name)
        if not isinstance(tensor, Raw) or [tensor.dtype, list(tensor.shape)] != [
            described["dtype"],
            described["shape"],
        ]:
            raise damaged(path, f"it does not hold '{name}' as the save's marker lists it")
        span = Span(tensor.span.file, tensor.span.offset, tensor.span.size, name, crc32c, described["crc32c"])
        source.add(name, Raw(span, tensor.shape, tensor.dtype))


def _read_objects(source: Source, records: list[Record], entries: dict[str, Entry]) -> None:
    nodes = [_TYPES[r["type"]](members=r["layers"], name=r["name"], kind=r["kind"]) for r in records]
    for node, record in zip(nodes, records, strict=True):
        for label, child in record["children"].items():
            if isinstance(child, int):
                node.children[label] = nodes[child]
            elif child in entries:  # a variable of strings is in the marker alone
                node.children[label] = entries[child]
        if isinstance(node, SavedOptimizer):
            for label, name, owners in record["slots"]:
                node.slots.append(SavedSlot(label, entries[name], tuple(entries[owner] for owner in owners)))
                if label in AVERAGE_SLOTS and len(owners) == 1:
                    source.averages.setdefault(entries[owners[0]], []).append(entries[name])
    source.tree, source.structure = nodes[0], Structure.OBJECT_GRAPH
