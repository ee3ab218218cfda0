"""What can be inferred of a source that records no structure: roles, quantisation, and the saved model's objects.

A dict from `load_checkpoint_vars`, or a converted file, still has the keys or labels of a structured one.
"""

import contextlib
import json
from typing import Any

from sessinit.conventions import state_names
from sessinit.conventions.writers import TORCH
from sessinit.core import dtypes, roles
from sessinit.core.stored import Naming, Saved, SavedOptimizer, SavedSlot
from sessinit.core.text import natural_key
from sessinit.core.warnings import Warn
from sessinit.sources import files
from sessinit.sources.keras import groups
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import object_graph

_VARIABLE = object_graph.ATTRIBUTES + "VARIABLE_VALUE"


def infer(source: Source) -> None:
    graph = source.entries.get(object_graph.KEY)
    if graph and graph.dtype == dtypes.STRING and graph.shape == ():
        with parsing(source.path, "the object graph"):
            object_graph.describe(source)
        return
    _assign_roles(source)
    _describe_quantisation(source)
    if source.written_by == TORCH:
        return
    if any("vars/" in name and groups.is_own_variables(name.rpartition("/")[0]) for name in source.entries):
        source.names_only = True
        groups.describe(source, {}, None, {})
    elif any(map(_is_from_object_graph, source.entries)):
        source.names_only = True
        _rebuild_objects(source)
    if source.tree:
        _take_labels_as_names(source.tree)


def _assign_roles(source: Source) -> None:
    entries = source.entries.values()
    found = state_names.roles_by_name(state_names.Named(entry.label, entry.shape, entry.dtype) for entry in entries)
    by_label = {entry.label: entry for entry in entries}
    for entry in entries:
        entry.role = found.get(entry.label, entry.role)
        if entry.role == roles.AVERAGE:
            source.averages.setdefault(by_label[str(state_names.averaged_name(entry.label, by_label))], []).append(
                entry
            )
    # Beside a state dict, a loss or a score is no weight.
    homes: tuple[str, ...] = ("state_dict/", "model_state_dict/", "model_state/")
    if source.written_by == TORCH:
        homes += ("model/", "net/")
    if any(label.startswith(homes) for label in by_label):
        for entry in source.weights():
            if not entry.label.startswith(homes) and ("/" not in entry.label or entry.shape == ()):
                entry.role = roles.STATE


def _is_from_object_graph(name: str) -> bool:
    if name == "save_counter" or name.endswith(_VARIABLE):
        return True
    return "layer-" in name and any(map(object_graph.LAYER_EDGE.fullmatch, name.split("/")))


def _rebuild_objects(source: Source) -> None:
    root = Saved()
    for name in sorted(source.entries, key=natural_key):
        entry = source.entries[name]
        path = entry.label.removesuffix(_VARIABLE)
        if "/.OPTIMIZER_SLOT/" in path:
            entry.role = roles.OPTIMIZER
        elif object_graph.ATTRIBUTES in path:
            entry.role = roles.STATE
        else:
            *outer, leaf = path.split("/")
            if name.endswith(_VARIABLE):
                *outer, leaf = (part.replace(".S", "/").replace("..", ".") for part in (*outer, leaf))
                entry.role = state_names.role_by_leaf(path, entry.shape, entry.dtype)
            root.reach(outer).add(leaf, entry)
    optimizers = object_graph.describe_objects(source, root)
    for optimizer in optimizers:
        _rebuild_slots(source, optimizer)


def _rebuild_slots(source: Source, optimizer: SavedOptimizer) -> None:
    """A slot's label ends with its weight's."""
    if "_trainable_variables" in optimizer.children:
        source.warnings.append(Warn.NO_OBJECT_GRAPH(path=source.path, key=object_graph.KEY))
    optimizer.children.pop("_variables", None)
    for path, entry in list(optimizer.leaves()):
        entry.role = roles.OPTIMIZER
        label, _, rest = path.partition("/")
        if rest in source.entries:
            optimizer.slots.append(SavedSlot(label, entry, (source.entries[rest],)))
            optimizer.children.pop(label, None)


def _take_labels_as_names(root: Saved) -> None:
    for _, node in root.descend():
        members = set(node.members)
        for label, child in node.objects():
            if label not in members:
                child.name, child.naming = label, Naming.LABEL


def _describe_quantisation(source: Source) -> None:
    """Note on each tensor of codes, and on its scales, the `method` and `blocks` that config.json declares."""
    entries = source.entries.values()
    codes = [e for e in entries if len(e.shape) > 1 and e.dtype.startswith(("float8", "int8", "uint8"))]
    codes += [entry for entry in entries if entry.label.endswith("weight_scale")]
    if not codes:
        return
    declared = _declared_quantisation(source.path) if source.files else {}
    for entry in codes:
        entry.settings = declared or entry.settings
        order = source.entries.get(entry.name + "_format")  # bitsandbytes: 0 is row by row, and the rest are a GPU's
        if order and order.shape == () and dtypes.kind(order.dtype) == "int" and source.read(order.name):
            entry.settings = {"method": "bitsandbytes in a GPU's tile order"}


def _declared_quantisation(path: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError), parsing(path, "the config"):  # the signature of names then has to do
        if not files.is_available(beside := files.beside(path, "config.json")):
            return {}
        with files.File(beside) as file:
            model = json.loads(file.read_text())
        config = model.get("quantization_config") or model.get("text_config", {}).get("quantization_config")
        if not config:
            return {}
        groups = (config.get("config_groups") or {}).values()  # that of a preset is only a list of layers
        schemes = [group.get("weights") or {} for group in groups if isinstance(group, dict)]
        blocks = [config.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
        blocks += [(1, scheme["group_size"]) for scheme in schemes if scheme.get("group_size")]
        method = str(config.get("quant_method", ""))
        return {
            "method": f"{method} with rotated weights" if config.get("transform_config") else method,
            "blocks": sorted({tuple(map(int, block)) for block in blocks if block and min(block) > 0}),
        }
    return {}
