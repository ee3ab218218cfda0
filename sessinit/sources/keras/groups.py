"""The structure of a Keras v3 file: a group per object, with its variables under vars/ by position."""

from typing import Any

from sessinit.core import roles
from sessinit.core.layer_names import kind_of, split_counter
from sessinit.core.stored import KERAS_GROUPS, Saved
from sessinit.core.text import natural_key
from sessinit.sources.python.unpickle import as_text
from sessinit.sources.source import Source

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_METRICS = {"metrics", "_metrics", "_compile_metrics", "compiled_metrics", "_loss_tracker", "_compile_loss"}


def _parts(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")  # Keras 2 on Windows joined paths with backslashes


def applies(groups: dict[str, Any]) -> bool:
    return any(_parts(path)[-1] == "vars" for path in groups)


def describe(source: Source, groups: dict[str, Any], config: Any = None) -> None:
    root = source.tree = Saved()
    source.structure = KERAS_GROUPS

    def node_at(parts: list[str]) -> Saved:
        node = root
        for part in parts:
            if part not in node.children:
                node.children[part] = Saved(kind=kind_of(split_counter(part)[0]))
            node = node.children[part]
        return node

    for path in sorted(groups, key=natural_key):
        *parts, last = _parts(path)
        if last == "vars":
            node = node_at(parts)
            node.name = as_text(groups[path].attrs.get("name", node.name))
    for name in sorted(source.entries, key=natural_key):
        parts = _parts(name)
        if "vars" not in parts[:-1]:
            continue
        at = len(parts) - 2 - parts[-2::-1].index("vars")
        if any(part == "optimizer" or part.endswith("_optimizer") for part in parts[:at]):
            source.entries[name].role = roles.OPTIMIZER
        elif _METRICS.intersection(parts[:at]):
            source.entries[name].role = roles.STATE
        else:
            node_at(parts[:at]).children["/".join(parts[at:])] = Saved(entry=name)
    _gather_layers(root, config)
    for label, node in root.descend():
        if node.entry:
            source.entries[node.entry].label = label


def _gather_layers(node: Saved, config: Any) -> None:
    """Make the layers of each model its members, labelled with their names where those are known."""
    configs: dict[Saved, Any] = {}
    for holder in _LAYER_LISTS:
        layers = node.children.pop(holder, Saved()).children
        configs.update(_configs_of(list(layers.values()), config))
        for key, layer in layers.items():
            if layer in configs and not layer.name:
                layer.name = str(configs[layer]["config"].get("name") or "")
            node.members.append(layer.name if layer.name and layer.name not in node.children else f"{holder}/{key}")
            node.children[node.members[-1]] = layer
    for child in node.children.values():
        _gather_layers(child, configs.get(child))


def _configs_of(layers: list[Saved], config: Any) -> dict[Saved, Any]:
    """config.json lists a model's layers in the order in which their groups are numbered."""
    settings = config.get("config") if isinstance(config, dict) else None
    listed = settings.get("layers") if isinstance(settings, dict) else None
    by_class: dict[str, list[Any]] = {}
    for item in listed if isinstance(listed, list) else ():
        if isinstance(item, dict) and isinstance(item.get("config"), dict):
            by_class.setdefault(kind_of(str(item.get("class_name"))), []).append(item)
    configs: dict[Saved, Any] = {}
    for kind, items in by_class.items():
        alike = [layer for layer in layers if layer.kind == kind]
        # Sequential and Functional share a kind, but are numbered apart.
        if len(alike) == len(items) and len({item["class_name"] for item in items}) == 1:
            configs.update(zip(alike, items, strict=True))
    return configs
