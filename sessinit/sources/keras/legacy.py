"""The structure of a Keras 2 HDF5 file: layers in order, each with its weights' names."""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import TYPE_CHECKING

from sessinit.conventions import old_keras
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.conventions.writers import KERAS_2, KERAS_3, OLD_HARD_SIGMOID, THEANO, Structure
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.errors import damaged
from sessinit.core.stored import Saved, SavedOptimizer, SavedScopes
from sessinit.sources.keras import config, lora_factors
from sessinit.sources.keras.hdf5 import Groups
from sessinit.sources.python.unpickle import as_text
from sessinit.sources.source import Source

if TYPE_CHECKING:
    import h5py

_OPTIMIZER = "optimizer_weights"
_OWN_WEIGHTS = "top_level_model_weights"


def home_of(groups: Groups) -> str | None:
    """The group that lists the layers, if this is such a file."""
    for path in ("model_weights", ""):
        if path in groups and ("layer_names" in groups[path].attrs or "layer_names0" in groups[path].attrs):
            return path
    return None


def describe(source: Source, groups: Groups, home: str) -> None:
    root = source.tree = Saved()
    source.structure, source.written_by = Structure.KERAS_NAMES, _writer(source, groups[home])
    in_order = {}
    for layer in [*_names(groups[home], "layer_names"), _OWN_WEIGHTS]:
        path = f"{home}/{layer}" if home else layer
        if path not in groups:
            if layer == _OWN_WEIGHTS:
                continue
            raise damaged(source.path, f"the layer '{layer}' is listed and not stored")
        node = root if layer == _OWN_WEIGHTS else SavedScopes(name=layer)
        for entry in _listed(source, groups[path], path):
            in_order[entry.name] = entry
            # The name scopes up to the layer's own say nothing about the weight's place within it.
            *inside, leaf = f"/{entry.variable_name}".split(f"/{layer}/", 1)[-1].strip("/").split("/")
            node.reach([] if node is root else inside).add(leaf, entry)
        if node is not root and node.children:
            root.children[layer] = node
            root.members.append(layer)
    # HDF5 lists by name. Keras's own order is evidence, so the entries take it.
    source.entries = {**in_order, **source.entries}
    for label, entry in root.leaves():
        entry.label = label
    model = json.loads(as_text(groups[""].attrs.get("model_config", "{}")))
    config.add_vocabularies(source, model)
    lora_factors.add_from_config(source, model)
    for entry in in_order.values():
        if old_keras.RECURRENT_KERNEL.fullmatch(entry.variable_name):  # its default, unless the config says otherwise
            entry.settings = {"recurrent_activation": OLD_HARD_SIGMOID}
    config.add_gate_activations(source, model)
    _add_dim_orderings(list(in_order.values()), model)
    if _OPTIMIZER in groups:
        for name, entry in source.entries.items():
            if name.startswith(_OPTIMIZER + "/"):
                entry.role = roles.OPTIMIZER
        optimizer = _optimizer(_listed(source, groups[_OPTIMIZER], _OPTIMIZER))
        with contextlib.suppress(ValueError):  # the weights are sound without it
            training = json.loads(as_text(groups[""].attrs.get("training_config", "{}")))
            config.describe_optimizer(optimizer, config.section(training, "optimizer_config"), model)
        root.add("optimizer", optimizer)


def is_keras_1_kernel(entry: Entry) -> bool:
    """Whether it is that of a convolution in Keras 1."""
    name = entry.variable_name
    return len(entry.shape) > 3 and bool(old_keras.KERNEL.fullmatch(name)) and not old_keras.OF_ONE_GATE.fullmatch(name)


def _add_dim_orderings(weights: list[Entry], model: object) -> None:
    """Note the order of each Keras 1 kernel's axes, if the config or the length of the bias after it shows that."""
    stated = {config.name_in(c): config.section(c, "config").get("dim_ordering") for c in config.all_layers(model)}
    for kernel, following in itertools.zip_longest(weights, weights[1:]):
        if not is_keras_1_kernel(kernel):
            continue
        layer = kernel.variable_name.rpartition("_W")[0]
        bias = following.shape if following and following.variable_name.startswith(layer + "_b") else None
        fitting = [name for name, axis in (("th", 0), ("tf", -1)) if bias == (kernel.shape[axis],)]
        if stated.get(layer) in ("th", "tf"):
            kernel.settings = {"dim_ordering": stated[layer]}
        elif len(fitting) == 1:
            kernel.settings = {"dim_ordering": fitting[0]}


def _optimizer(variables: list[Entry]) -> SavedOptimizer:
    steps = [index for index, entry in enumerate(variables) if entry.variable_name.endswith("/iteration")]
    own = variables[: steps[1]] if len(steps) > 1 else variables
    optimizer = SavedOptimizer(loose=own, holds_rate=len(own) > 1 and own[1].variable_name.endswith("learning_rate"))
    if len(steps) > 1:  # Keras 3's loss-scale wrapper
        optimizer.children[INNER_OPTIMIZER] = _optimizer(variables[steps[1] :])
    return optimizer


def _writer(source: Source, group: h5py.Group) -> str:
    # Keras 1 does not record its back end. On TensorFlow, its weights' names end in ":0".
    has_bare_names = any(old_keras.KERNEL.fullmatch(name.rpartition("/")[2]) for name in source.entries)
    if as_text(group.attrs.get("backend", "theano" if has_bare_names else "")) == "theano":
        return THEANO
    return KERAS_3 if as_text(group.attrs.get("keras_version", "")).startswith("3.") else KERAS_2


def _listed(source: Source, group: h5py.Group, path: str) -> list[Entry]:
    entries = []
    for weight in _names(group, "weight_names"):
        entry = source.entries.get(f"{path}/{weight}")
        if entry is None:
            raise damaged(source.path, f"'{path}/{weight}' is listed and not stored")
        entry.variable_name = roles.bare(weight)
        entries.append(entry)
    return entries


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """A list of names, which Keras splits over numbered attributes when it is long."""
    if attribute in group.attrs:
        return [as_text(name) for name in group.attrs[attribute]]
    names: list[str] = []
    part = 0
    while f"{attribute}{part}" in group.attrs:
        names += map(as_text, group.attrs[f"{attribute}{part}"])
        part += 1
    return names
