"""What a whole-model file's JSON says about its layers, their vocabularies and its optimizer."""

import json
from collections.abc import Iterator

import numpy as np

from sessinit.conventions.layer_names import Path, kind_of
from sessinit.conventions.leaf_names import SWITCHES
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.conventions.writers import OLD_HARD_SIGMOID
from sessinit.core.live import WORDS
from sessinit.core.stored import Saved, SavedOptimizer, SavedVocabulary
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed

Config = dict[str, object]
LOOKUPS = ("textvectorization", "stringlookup", "integerlookup")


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
    if isinstance(listed, list):
        for item in listed:
            if section(item, "config"):
                by_kind.setdefault(kind_of(str(item.get("class_name"))), []).append(item)
    found: dict[Saved, Config] = {}
    for kind, items in by_kind.items():
        alike = [layer for layer in layers if layer.kind == kind]
        if len(alike) == len(items):
            found.update(zip(alike, items, strict=True))
    return found


def layers_with_paths(config: object) -> Iterator[tuple[Path, Config]]:
    """Each object with a class and a config, at any depth, also in the config of a subclass.

    Its path has the names of the objects around it, and then its own.
    """
    stack: list[tuple[Path, object]] = [((), config)]
    while stack:
        path, item = stack.pop()
        if isinstance(item, dict):
            if section(item, "config") and "class_name" in item:
                path = (*path, name_in(item))
                yield path, item
            item = [value for key, value in item.items() if key not in ("vocabulary", "inbound_nodes")]
        if isinstance(item, list):
            stack += ((path, inner) for inner in reversed(item))


def all_layers(config: object) -> Iterator[Config]:
    return (layer for _, layer in layers_with_paths(config))


def switches_in(config: Config) -> dict[str, bool]:
    settings = section(config, "config")
    return {name: value for name in SWITCHES if isinstance(value := settings.get(name), bool)}


def add_gate_activations(source: Source, config: object) -> None:
    """Note them on the weights of the recurrent layers that Keras 1 or 2 saved. Their defaults have changed since."""
    if not any(map(_old_gate_activation, all_layers(config))):
        return
    by_name = {
        name_in(layer): set(filter(None, map(_old_gate_activation, all_layers(layer)))) for layer in all_layers(config)
    }
    for entry in source.weights():
        scopes = (by_name[scope] for scope in reversed(entry.label.split("/")[:-1]) if by_name.get(scope))
        if len(found := next(scopes, set())) == 1:
            (name,) = found
            entry.settings = {"recurrent_activation": OLD_HARD_SIGMOID if name == "hard_sigmoid" else name}


def _old_gate_activation(layer: Config) -> str:
    settings = section(layer, "config")
    name = settings.get("recurrent_activation", settings.get("inner_activation"))
    return name if isinstance(name, str) and "seed" not in settings else ""  # only Keras 3's have a seed


def add_vocabularies(source: Source, config: object) -> None:
    """Keras keeps the words that a lookup layer was given in its config, and writes no asset for them."""
    found: dict[tuple[str, str, str], None] = {}
    for layer in all_layers(config):
        kind, settings = kind_of(str(layer["class_name"])), section(layer, "config")
        words = _plain(settings.get("vocabulary"))
        if kind in LOOKUPS and isinstance(words, list):
            stored = {
                "words": words,
                "start": _start(kind, settings),
                "idf_weights": _plain(settings.get("idf_weights")),
            }
            found[name_in(layer), kind, json.dumps(stored)] = None  # a shared layer may stand there twice
    for name, kind, text in found:
        data = np.frombuffer(text.encode(), np.uint8)
        entry = source.add_asset(f"{name}/vocabulary", Computed(data.shape, "uint8", data.copy))
        source.vocabularies.append(SavedVocabulary(name, kind, {WORDS: entry}))


def _start(kind: str, settings: Config) -> int:
    """The index of the first word. The mask's token and those for unknown words come before it."""
    has_mask = kind == "textvectorization" or settings.get("mask_token") is not None
    unknown = settings.get("num_oov_indices", 1)
    return (has_mask and settings.get("output_mode", "int") == "int") + (unknown if isinstance(unknown, int) else 1)


def _plain(value: object) -> object:
    """Keras wraps tuples, arrays and bytes in objects that say their type."""
    if isinstance(value, dict):
        value = value.get("items", section(value, "config").get("value"))
    return [_plain(item) for item in value] if isinstance(value, list) else value


def describe_optimizer(saved: SavedOptimizer, config: Config, model: object) -> None:
    """`model`: the config of the whole model."""
    if wrapped := section(config, "config", INNER_OPTIMIZER):
        inner = saved.children.get(INNER_OPTIMIZER, saved)  # Keras 2 saves the inner one in the wrapper's place
        if isinstance(inner, SavedOptimizer):
            describe_optimizer(inner, wrapped, model)
    elif settings := section(config, "config"):
        rate = settings.get("learning_rate", settings.get("lr"))
        saved.name = saved.name or str(config.get("class_name", "")).rpartition(">")[2]
        saved.rate = rate if isinstance(rate, float) else None
        saved.holds_rate &= not isinstance(rate, dict)
        saved.has_averages = bool(settings.get("use_ema"))
        is_frozen = any(section(layer, "config").get("trainable") is False for layer in all_layers(model))
        saved.trains_all = "layers" in section(model, "config") and not is_frozen
