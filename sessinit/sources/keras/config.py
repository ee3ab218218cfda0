"""What a whole-model file's JSON says about its layers and its optimizer."""

from sessinit.core.layer_names import kind_of
from sessinit.core.slots import INNER_OPTIMIZER
from sessinit.core.stored import Saved, SavedOptimizer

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


def describe_optimizer(saved: SavedOptimizer, config: Config) -> None:
    if wrapped := section(config, "config", INNER_OPTIMIZER):
        inner = saved.children.get(INNER_OPTIMIZER, saved)  # Keras 2 saves the inner one in the wrapper's place
        if isinstance(inner, SavedOptimizer):
            describe_optimizer(inner, wrapped)
    elif settings := section(config, "config"):
        rate = settings.get("learning_rate", settings.get("lr"))
        saved.name = saved.name or str(config.get("class_name", "")).rpartition(">")[2]
        saved.rate = rate if isinstance(rate, float) else None
        saved.holds_rate &= not isinstance(rate, dict)
        saved.has_averages = bool(settings.get("use_ema"))
