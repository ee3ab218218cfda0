"""The object graph of a TF2 checkpoint, with the differences between Keras generations taken out."""

import re
import sys
from collections import Counter
from collections.abc import Collection

from sessinit.conventions import state_names
from sessinit.conventions.stored_names import public_label
from sessinit.conventions.writers import KERAS_3, Structure
from sessinit.core import limits, roles, trees
from sessinit.core.entries import Entry
from sessinit.core.stored import Naming, Saved, SavedOptimizer, SavedScopes, SavedSlot, SavedState
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import export_scopes, messages, saved_optimizers

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
LAYER_EDGE = re.compile(r"layer(_with_weights)?-([0-9]+)")
_KERAS_3_EDGES = {"_kernel", "_embeddings", "_operations", "_trainable_variables_indices"}
_SAVED_MODEL_LISTS = ("variables", "trainable_variables", "non_trainable_variables", "regularization_losses")


def describe(source: Source) -> None:
    """Give the source its tree, and each entry its role and a readable label."""
    source.entries[KEY].role = roles.METADATA
    nodes = _parse(source)
    root = nodes[0]
    if not isinstance(root, Saved):
        root = Saved({"root": root})
    elif "_all_variables" in root.children and "variables" in root.children and "layer-0" not in root.children:
        _describe_export(source, root, nodes)
        return
    else:
        root.children.pop("root", None)
    _require_shallow(source.path, root)
    optimizers = describe_objects(source, root)
    _label(root, set(optimizers))
    saved_optimizers.describe(source, optimizers)


def describe_objects(source: Source, root: Saved) -> dict[SavedOptimizer, str]:
    """Find the optimizers and the Keras models. Returns each optimizer with its path."""
    source.tree, source.structure = root, Structure.OBJECT_GRAPH
    optimizers = saved_optimizers.find(root)
    objects = [node for _, node in root.descend()]
    if any(node.children.keys() & _KERAS_3_EDGES for node in objects):
        source.written_by = KERAS_3
    for node in objects:
        _gather_layers(node)
    for node in objects:
        _name_layers(node, optimizers)
    return optimizers


def _parse(source: Source) -> list[Saved | Entry]:
    states: dict[str, SavedState] = {}
    for name, entry in source.entries.items():
        owner, found, attribute = name.rpartition(ATTRIBUTES)
        if found:
            entry.label = owner if attribute == "VARIABLE_VALUE" else f"{owner}/{attribute}"
            entry.role = roles.METADATA if attribute == "OBJECT_CONFIG_JSON" else roles.STATE  # until placed
            if attribute not in ("OBJECT_CONFIG_JSON", "VARIABLE_VALUE"):
                states.setdefault(owner, SavedState()).children[attribute] = entry
    nodes: list[Saved | Entry] = []
    holders: list[tuple[Saved, messages.Message]] = []
    for data in messages.parse("TrackableObjectGraph", source.read(KEY).item()).nodes:
        message = messages.parse("TrackableObject", data)
        nodes.append(node := _node(source, message, states))
        if isinstance(node, Saved) and not isinstance(node, SavedState):
            holders.append((node, message))
    for holder, message in holders:
        holder.children = {_word(edge.local_name): nodes[edge.node_id] for edge in message.children}
        for slot in message.slot_variables:
            weight, value = nodes[slot.original_variable_node_id], nodes[slot.slot_variable_node_id]
            if isinstance(holder, SavedOptimizer) and isinstance(weight, Entry) and isinstance(value, Entry):
                holder.slots.append(SavedSlot(messages.text(slot.slot_name), value, (weight,)))
    return nodes


def _word(name: bytes) -> str:
    return sys.intern(messages.text(name))  # most recur, in the file or in the model


def _node(source: Source, message: messages.Message, states: dict[str, SavedState]) -> Saved | Entry:
    for attribute in message.attributes:
        key = messages.text(attribute.checkpoint_key)
        if key.endswith("VARIABLE_VALUE") and (entry := source.entries.get(key)):
            entry.variable_name = _word(attribute.full_name)
            return entry
        if state := states.get(key.rpartition(ATTRIBUTES)[0]):
            return state
    return SavedOptimizer() if message.slot_variables else Saved()


def _require_shallow(file: str, root: Saved) -> None:
    """With one letter for each edge, a path shows its depth whatever the labels hold."""
    for path, _ in trees.descend(root, lambda node: (("x", edge[1]) for edge in node.objects())):
        limits.require(file, "nesting depth", path.count("x"), limits.DEPTH)


def _is_metric(node: Saved) -> bool:
    return {"total", "count"} == node.children.keys() & {"total", "count", "kernel", "_kernel", "w"} or bool(
        node.children.keys() & {"true_positives", "false_positives", "total_cm"}
    )


def _gather_layers(node: Saved) -> None:
    """Make a Sequential or Functional model's layers its members."""
    children = node.children
    if children.pop("keras_api", None):
        for label in _SAVED_MODEL_LISTS:
            children.pop(label, None)
    functional = children.pop("_functional", node)
    operations = functional.children.get("_operations") if isinstance(functional, Saved) else None
    if isinstance(operations, Saved):
        layers = list(operations.children.values())
        for label in ("_operations", "_operations_by_depth", "_layers"):
            children.pop(label, None)
    else:
        edges = [match for label in children if label.startswith("layer") and (match := LAYER_EDGE.fullmatch(label))]
        # The plain edges list every layer, so they come first and decide the order.
        edges.sort(key=lambda match: (bool(match[1]), int(match[2])))
        layers = [children.pop(match[0]) for match in edges]
    for position, layer in enumerate(dict.fromkeys(layers)):
        node.members.append(f"layer-{position}")
        children[node.members[-1]] = layer


def _name_layers(holder: Saved, optimizers: Collection[Saved]) -> None:
    """Work out the names of a model's layers, or a list's, from their variables' names. A model's become labels."""
    is_list = all(map(str.isdigit, holder.children))
    labels = set(holder.children if is_list else holder.members)
    if not labels:
        return
    layers = {label: layer for label, layer in holder.objects() if label in labels}
    for layer in layers.values():
        _name_layer(layer, holder, optimizers)
    uses = Counter(layer.name for layer in layers.values())
    positions = {label: position for position, label in enumerate(holder.members)}
    for label, layer in layers.items():
        if uses[layer.name] > 1:
            layer.name = ""
        elif label in positions and layer.name and layer.name not in holder.children:
            holder.children[layer.name] = holder.children.pop(label)
            holder.members[positions[label]] = layer.name


def _name_layer(layer: Saved, holder: Saved, optimizers: Collection[Saved]) -> None:
    guesses: set[str] = set()
    direct = {_scope(entry, 1) for entry in layer.children.values() if isinstance(entry, Entry)}
    if not direct:
        for path, entry in layer.leaves(lambda child: child not in optimizers and child is not holder):
            guesses.add(_scope(entry, sum(not part.isdigit() for part in path.split("/"))))
            if len(guesses) > 1:
                break
    names = direct or guesses
    layer.name = min(names) if len(names) == 1 else ""
    layer.naming = Naming.RECORDED if direct else Naming.GUESSED


def _scope(entry: Entry, depth: int) -> str:
    scopes = entry.variable_name.split("/")[:-1]
    return scopes[-depth] if 0 < depth <= len(scopes) else ""


def _label(root: Saved, optimizers: set[Saved]) -> None:
    """Label each entry with a shortest path, by way of the model wherever there is one."""
    metrics = {node for _, node in root.descend() if node is not root and _is_metric(node)}
    done: set[Saved | Entry] = set()
    for barred, role in ((optimizers | metrics, roles.WEIGHT), (optimizers, roles.STATE), (set(), roles.OPTIMIZER)):
        for path, node in root.descend(lambda child: child not in barred):  # noqa: B023
            if node in done:
                continue
            done.add(node)
            for leaf, entry in node.children.items():
                if isinstance(entry, Entry) and entry not in done:
                    done.add(entry)
                    entry.label = f"{path}/{public_label(leaf)}" if path else public_label(leaf)
                    entry.role = _role(entry, node, role, at_top=not path)
        if not barred:  # so that this walk has reached everything
            return


def _role(entry: Entry, holder: Saved, role: str, at_top: bool) -> str:
    if isinstance(holder, SavedState):
        return role if entry.name.endswith(("-keys", "-values")) else roles.STATE
    if at_top and entry.shape == () and entry.dtype.startswith("int"):
        return roles.COUNTER
    return state_names.role_by_leaf(entry.label, entry.shape, entry.dtype) if role == roles.WEIGHT else role


def _describe_export(source: Source, root: Saved, nodes: list[Saved | Entry]) -> None:
    """Keras 3's export() keeps one flat list of variables, so their names are all there is."""
    tree = source.tree = SavedScopes()
    source.structure, source.written_by = Structure.KERAS_NAMES, KERAS_3
    scopes = {nodes[number]: scope for number, scope in export_scopes.scopes_by_node(source).items()}
    for _, entry in root.reach(["variables"]).leaves():
        entry.role = state_names.role_by_leaf(entry.variable_name, None, entry.dtype)
        if entry.role == roles.WEIGHT:
            *outer, leaf = export_scopes.completed(entry.variable_name, scopes.get(entry, []))
            tree.reach(outer).add(leaf, entry)
    for path, entry in tree.leaves():
        entry.label = path
