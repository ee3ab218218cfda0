"""What a whole-model file's JSON says about its layers."""

from sessinit.core.layer_names import kind_of
from sessinit.core.stored import Saved

Config = dict[str, object]


def section(config: object, *keys: str) -> Config:
    """The dict at this path, or an empty one."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config if isinstance(config, dict) else {}


def name_in(config: Config) -> str:
    return str(section(config, "config").get("name") or "")


def of_layers(layers: list[Saved], config: Config | None) -> dict[Saved, Config]:
    """config.json lists a model's layers in the order in which their groups are numbered."""
    listed = section(config, "config").get("layers")
    by_kind: dict[str, list[Config]] = {}
    for item in listed if isinstance(listed, list) else ():
        if section(item, "config"):
            by_kind.setdefault(kind_of(str(item.get("class_name"))), []).append(item)
    found: dict[Saved, Config] = {}
    for kind, items in by_kind.items():
        alike = [layer for layer in layers if layer.kind == kind]
        if len(alike) == len(items):
            found.update(zip(alike, items, strict=True))
    return found
