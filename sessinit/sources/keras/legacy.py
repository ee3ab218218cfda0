"""The structure of a Keras 2 HDF5 file: layers in order, each with its weights' names."""

from typing import Any

from sessinit.core import roles
from sessinit.core.errors import damaged
from sessinit.core.stored import KERAS_NAMES, Saved
from sessinit.sources.python.unpickle import as_text
from sessinit.sources.source import Source

_OWN_WEIGHTS = "top_level_model_weights"


def home_of(groups: dict[str, Any]) -> str | None:
    """The group that lists the layers, if this is such a file."""
    for path in ("model_weights", ""):
        if path in groups and ("layer_names" in groups[path].attrs or "layer_names0" in groups[path].attrs):
            return path
    return None


def describe(source: Source, groups: dict[str, Any], home: str) -> None:
    root = source.tree = Saved()
    source.structure = KERAS_NAMES
    for entry in source.entries.values():
        entry.role = roles.OPTIMIZER if entry.name.startswith("optimizer_weights/") else roles.WEIGHT
    for layer in [*_names(groups[home], "layer_names"), _OWN_WEIGHTS]:
        path = f"{home}/{layer}" if home else layer
        if path not in groups:
            if layer == _OWN_WEIGHTS:
                continue
            raise damaged(source.path, f"the layer '{layer}' is listed and not stored")
        node = root if layer == _OWN_WEIGHTS else Saved(name=layer, flat=True)
        for weight in _names(groups[path], "weight_names"):
            name = f"{path}/{weight}"
            if name not in source.entries:
                raise damaged(source.path, f"'{name}' is listed and not stored")
            source.entries[name].variable_name = roles.bare(weight)
            # The name scopes up to the layer's own say nothing about the weight's place within it.
            inside = f"/{roles.bare(weight)}".split(f"/{layer}/", 1)[-1].strip("/").split("/")
            node.add_path(inside[-1:] if node is root else inside, name)
        if node is not root and node.children:
            root.children[layer] = node
            root.members.append(layer)
    for label, node in root.descend():
        if node.entry:
            source.entries[node.entry].label = label


def _names(group: Any, attribute: str) -> list[str]:
    """A list of names, which Keras splits over numbered attributes when it is long."""
    if attribute in group.attrs:
        return [as_text(name) for name in group.attrs[attribute]]
    names: list[str] = []
    part = 0
    while f"{attribute}{part}" in group.attrs:
        names += map(as_text, group.attrs[f"{attribute}{part}"])
        part += 1
    return names
