"""A live model as a source."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sessinit.backends import libraries, variables
from sessinit.backends.target import Target
from sessinit.conventions.writers import TORCH, Structure
from sessinit.core import dtypes, live, trees
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError
from sessinit.core.live import ASSETS, Holder, Layer, Model, Optimizer, State, Variable, Vocabulary
from sessinit.core.stored import Saved, SavedAdapter, SavedOptimizer, SavedSlot, SavedState, SavedVocabulary
from sessinit.sources import structure
from sessinit.sources.python.in_memory import address_of, as_array
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed

TorchModule = Any  # torch is optional, so its types cannot be named


def is_live(obj: object) -> bool:
    """Told by the class alone, so that asking imports nothing."""
    kinds = ("Trackable", "BaseSession", "_MonitoredSession")
    return libraries.is_torch_module(obj) or libraries.is_layer(obj) or libraries.is_tensorflow(obj, *kinds)


@dataclass(frozen=True)
class LiveModel:
    """Its values are those that it has when the load runs."""

    model: object
    with_optimizer: bool = False  # for the moving averages of a compiled Keras model

    def open(self) -> Source:
        if libraries.is_torch_module(self.model):
            return of_torch(self.model)
        from sessinit.backends import kinds as backends
        from sessinit.backends import optimizers

        with backends.outside_traces(self.model):
            is_wanted = self.with_optimizer and optimizers.is_compiled(self.model)
            target = backends.open_target(backends.WithOptimizer(self.model) if is_wanted else self.model)
            source, _ = of_target(target, self.model, with_state=True)
        source.cleanup.callback(target.model.let_go)
        return source


def _source_for(model: object) -> Source:
    return Source(f"<{type(model).__name__}>", "live model")


def of_torch(module: TorchModule) -> Source:
    source = _source_for(module)
    source.written_by = TORCH
    first: dict[int, Entry] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not hasattr(tensor, "detach") or tensor.is_quantized or tensor.is_sparse:
            source.notes.append(f"Passed over {name}, which is no plain tensor.")
        elif tensor.is_meta or type(tensor).__name__.startswith("Uninitialized"):
            raise SessInitError(f"{source.path}: {name} has no value yet. Load or run the module first.")
        elif id(tensor) in first:
            source.aliases[name] = first[id(tensor)]
        else:
            dtype = str(tensor.dtype).removeprefix("torch.")
            first[id(tensor)] = source.add(
                name, Computed(tuple(tensor.shape), dtype, functools.partial(as_array, tensor))
            )
            source.addresses[first[id(tensor)]] = address_of(tensor)
    structure.infer(source)
    return source


def of_target(target: Target, model: object, with_state: bool = False) -> tuple[Source, dict[Variable, Entry]]:
    """`with_state`: also its tables, vocabularies and other assets."""
    source, entries = _source_for(model), {}
    variables.require_held_here(target.model.variables)
    for variable in target.model.variables:
        if variable.is_tensor and variable.dtype != dtypes.VARIANT:
            snapshot = target.writer.snapshot(variable)  # the load may overwrite this very variable
            read = functools.partial(_array_from, snapshot or functools.partial(target.writer.read, variable))
            shape = read().shape if variable.shape is None or None in variable.shape else variable.sizes
            entry = entries[variable] = source.add(variable.name, Computed(shape, variable.dtype, read))
            entry.role, entry.variable_name = variable.role, variable.name_in(live.VARIABLE_NAMES)
            if snapshot is None:
                source.unread[entry] = variable.identity
    if not entries:
        raise SessInitError(f"{source.path} has no variables yet. Build it first (call it once on a batch).")
    states = _add_states(source, target.model) if with_state else {}
    if target.model.root:
        source.tree, source.structure = _tree(target.model, entries, states), Structure.OBJECT_GRAPH
        for average, weight in target.model.averages.items():
            source.averages.setdefault(entries[weight], []).append(entries[average])
        for base, a, b, scale, _ in target.model.adapters:
            source.adapters.append(SavedAdapter(entries[base], entries[a], entries[b], scale))
    else:
        if not target.model.is_session:
            source.is_list_of_weights = True
        structure.infer(source)
    return source, entries


def _add_states(source: Source, model: Model) -> dict[Variable, SavedState]:
    found: dict[Variable, SavedState] = {}
    for state in model.variables:
        if not isinstance(state, State) or not state.loader:
            continue
        entries = {}
        for key, value in state.loader.dump().items():
            tensor = Computed(value.shape, str(dtypes.from_numpy(value.dtype)), value.copy)
            entries[key] = (
                source.add(key, tensor) if state.stored_as else source.add_asset(f"{state.name}/{key}", tensor)
            )
        if entries and isinstance(state, Vocabulary):
            source.vocabularies.append(SavedVocabulary(state.user.name, state.user.kind, entries))
        elif entries and not (state.layer and isinstance(state.layer.children.get(ASSETS), Vocabulary)):
            found[state] = SavedState(dict(entries))  # a lookup's own tables are made from its words
    return found


def _array_from(read: Callable[[], np.ndarray]) -> np.ndarray:
    return as_array(read())


def _tree(model: Model, entries: dict[Variable, Entry], states: dict[Variable, SavedState]) -> Saved:
    """The model as a checkpoint would record it, with the names of its layers."""
    assert model.root
    objects = (node for _, node in trees.descend(model.root, _inner_objects))
    nodes = {node: SavedOptimizer() if isinstance(node, Optimizer) else Saved() for node in objects}
    for node, copy in nodes.items():
        for label, child in node.children.items():
            if isinstance(child, Holder):
                copy.children[label] = nodes[child]
            elif stored := entries.get(child) or states.get(child):
                copy.children[label] = stored
        if isinstance(node, Layer):
            copy.name, copy.kind = node.name, node.kind
            for layer in node.layers if node.is_graph else node.loose_layers():
                copy.members.append(layer.name if layer.name not in copy.children else f"layer-{len(copy.members)}")
                copy.children[copy.members[-1]] = nodes[layer]
        if isinstance(node, Optimizer) and isinstance(copy, SavedOptimizer):
            copy.slots = [
                SavedSlot(s.label, entries[s.variable], tuple(entries[o] for o in s.owners)) for s in node.slots
            ]
    return nodes[model.root]


def _inner_objects(node: Holder) -> list[tuple[str, Holder]]:
    children = [*node.children.values(), *(node.layers if isinstance(node, Layer) else ())]
    return [("", child) for child in children if isinstance(child, Holder)]
