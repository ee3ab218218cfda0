"""The structure of a Keras v3 file: a group per object, with its variables under vars/ by position."""

from collections import Counter
from collections.abc import Mapping

from sessinit.conventions import state_names
from sessinit.conventions.layer_names import kind_of, split_counter
from sessinit.conventions.leaf_names import leaves_in_order
from sessinit.conventions.saved_layers import LAYER_LISTS, OWN_VARIABLES
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.conventions.writers import KERAS_2, KERAS_3, Structure
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import damaged
from sessinit.core.live import ASSETS
from sessinit.core.stored import Saved, SavedOptimizer, SavedVocabulary
from sessinit.core.text import natural_key
from sessinit.sources.keras import config as configs
from sessinit.sources.keras.config import Config
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw

_METRICS = {"metrics", "_metrics", "_compile_metrics", "compiled_metrics", "_loss_tracker", "_compile_loss"}


def parts_of(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")  # Keras 2 on Windows joined paths with backslashes


def is_own_variables(path: str) -> bool:
    return parts_of(path)[-1] == OWN_VARIABLES


def describe(source: Source, names: Mapping[str, str], config: Config | None, assets: Mapping[str, Span]) -> None:
    """`names`: each vars group's path, with the layer's name if the file has it."""
    root = source.tree = Saved()
    source.structure = Structure.KERAS_GROUPS
    if any(names.values()):
        source.written_by = KERAS_3
    for path in sorted(names, key=natural_key):
        root.reach(parts_of(path)[:-1]).name = names[path]
    for name in sorted(source.entries, key=natural_key):
        parts = parts_of(name)
        if OWN_VARIABLES in parts[:-1]:
            at = len(parts) - 2 - parts[-2::-1].index(OWN_VARIABLES)
            if _METRICS.intersection(parts[:at]):
                source.entries[name].role = roles.STATE
            else:
                root.reach(parts[:at]).children["/".join(parts[at:])] = source.entries[name]
    if any("_layer_checkpoint_dependencies" in node.children for _, node in root.descend()):
        source.written_by = KERAS_2
    with_variables = {root.reach(parts_of(path)[:-1]) for path in names}
    containers = {node for _, node in root.descend() if names and node not in with_variables} - {root}
    for path, span in assets.items():
        _add_asset(source, root, parts_of(path), span)
    _gather(root, config)
    _describe_layers(source, root, config)
    if isinstance(optimizer := root.children.get("optimizer"), SavedOptimizer):
        configs.describe_optimizer(optimizer, configs.section(config, "compile_config", "optimizer"), config)
    for node in containers:
        if not node.members and not node.values():
            node.kind = "container"
    if not source.names_only:
        for label, entry in root.leaves(lambda child: not isinstance(child, SavedOptimizer)):
            entry.label = label
    configs.add_gate_activations(source, config)


def _add_asset(source: Source, root: Saved, parts: list[str], span: Span) -> None:
    """A file goes to the innermost saved object on its path."""
    name, node, rest = "/".join(parts), root, parts[1:]
    if ".." in parts or any(not part or ":" in part for part in parts):
        raise damaged(source.path, f"the asset '{name}' lies outside its folder")
    while len(rest) > 1 and isinstance(child := node.children.get(rest[0]), Saved):
        node, rest = child, rest[1:]
    node.children["/".join([ASSETS, *rest])] = source.add_asset(name, Raw(span, (span.size,), "uint8"))


def _describe_layers(source: Source, root: Saved, config: Config | None) -> None:
    """Add the vocabularies, each value's leaf, and the switches of the layers that only their names identify."""
    configs.add_vocabularies(source, config)
    layers = list(configs.all_layers(config))
    uses = Counter(map(configs.name_in, layers))
    by_name = {configs.name_in(layer): layer for layer in layers if uses[configs.name_in(layer)] == 1}
    for _, node in root.descend():
        if node.name in by_name:
            node.switches = node.switches or configs.switches_in(by_name[node.name])
        entries = {label: child for label, child in node.children.items() if isinstance(child, Entry)}
        for position, leaf in enumerate(leaves_in_order(node.kind, len(entries))):
            if entry := entries.get(f"vars/{position}"):
                entry.leaf = leaf
        if node.kind in configs.LOOKUPS and f"{ASSETS}/vocabulary.txt" in entries:
            copies = tuple(entry for _, entry in node.leaves())
            source.vocabularies.append(SavedVocabulary(node.name, node.kind, entries, copies))


def _gather(node: Saved, config: Config | None) -> None:
    """Make the layers of each model its members, labelled with their names where those are known."""
    for label, child in list(node.objects()):
        child.kind = kind_of(split_counter(label)[0])
        if _is_optimizer(label, child):
            node.children[label] = _as_optimizer(child)
    inner: dict[Saved, Config] = {}
    for holder in LAYER_LISTS:
        listed = node.children.pop(holder, None)
        layers = dict(listed.objects()) if isinstance(listed, Saved) else {}
        for key, layer in layers.items():
            layer.kind = kind_of(split_counter(key)[0])
        inner.update(configs.of_layers(list(layers.values()), config))
        for key, layer in layers.items():
            if layer in inner and not layer.name:
                layer.name = configs.name_in(inner[layer])
            node.members.append(layer.name if layer.name and layer.name not in node.children else f"{holder}/{key}")
            node.children[node.members[-1]] = layer
    node.switches = configs.switches_in(config or {})
    for _, child in node.objects():
        _gather(child, inner.get(child))


def _is_optimizer(label: str, node: Saved) -> bool:
    """An optimizer begins with its step. So may a layer, so its name or its learning rate must bear that out."""
    first, second = node.children.get("vars/0"), node.children.get("vars/1")
    if isinstance(first, Entry):
        is_named = "opt" in label.lower() or bool(state_names.optimizer_named_in(f"{node.name}/{label}"))
        has_rate = isinstance(second, Entry) and (second.shape, second.dtype) == ((), "float32")
        is_alike = has_rate and len(node.children) > 3 and not any(node.objects())
        return first.shape == () and (
            label == "optimizer" or (first.dtype.startswith("int") and (is_named or is_alike))
        )
    return label == "optimizer" or INNER_OPTIMIZER in node.children


def _as_optimizer(node: Saved) -> SavedOptimizer:
    for _, entry in node.leaves():
        entry.role = roles.OPTIMIZER
    ordered = [child for child in node.children.values() if isinstance(child, Entry)]
    inner = node.children.get(INNER_OPTIMIZER)
    if isinstance(inner, Saved):  # whose variables a loss-scale wrapper lists again, after its own
        ordered = ordered[: len(ordered) - len(inner.values())]
    # Keras 3 keeps a constant learning rate in a variable. The slots of a scalar weight come in the same place.
    holds_rate = bool(node.name) and len(ordered) > 1 and ordered[1].shape == () and ordered[1].dtype == "float32"
    return SavedOptimizer(dict(node.objects()), name=node.name, loose=ordered, holds_rate=holds_rate)
