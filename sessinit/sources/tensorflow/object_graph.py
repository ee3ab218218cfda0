"""The object graph of a TF2 checkpoint, with the differences between Keras generations taken out."""

import re
from collections import Counter

from sessinit.core import limits, roles
from sessinit.core.stored import KERAS_NAMES, OBJECT_GRAPH, Saved, SavedSlot
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import export_scopes, saved_optimizers, wire

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_ATTRIBUTES = "/.ATTRIBUTES/"
_LAYER_EDGE = re.compile(r"layer(_with_weights)?-([0-9]+)")
_KERAS_3_EDGES = {"_kernel", "_embeddings", "_operations", "_trainable_variables_indices"}
_SAVED_MODEL_LISTS = ("variables", "trainable_variables", "non_trainable_variables", "regularization_losses")


def describe(source: Source) -> None:
    """Give the source its tree, and each entry its role and a readable label."""
    source.entries[KEY].role = roles.METADATA
    nodes = _parse(source)
    root = nodes[0]
    root.children.pop("root", None)
    _require_shallow(source.path, root)
    source.tree, source.structure = root, OBJECT_GRAPH
    parents = [node for node in nodes if node.children]
    source.from_keras_3 = any(node.children.keys() & _KERAS_3_EDGES for node in parents)
    optimizers = saved_optimizers.find(source, root)
    metrics = {node for node in parents if _is_metric(node)}
    for node in parents:
        _gather_layers(node)
    if "_all_variables" in root.children and "variables" in root.children and not root.members:
        _describe_export(source, nodes)
        return
    for node in parents:
        _name_layers(source, node, set(optimizers))
    _label(source, root, set(optimizers), metrics)
    saved_optimizers.describe(source, optimizers)


def _parse(source: Source) -> list[Saved]:
    messages = list(wire.children(wire.parse(source.read(KEY).item()), 1))
    nodes = [Saved() for _ in messages]
    by_object: dict[str, dict[str, str]] = {}
    for name, entry in source.entries.items():
        owner, found, attribute = name.rpartition(_ATTRIBUTES)
        if found:
            entry.label = owner if attribute == "VARIABLE_VALUE" else f"{owner}/{attribute}"
            entry.role = roles.STATE  # until the graph shows it to be something else
            if attribute == "OBJECT_CONFIG_JSON":
                entry.role = roles.METADATA
            else:
                by_object.setdefault(owner, {})[attribute] = name
    for node, message in zip(nodes, messages, strict=True):
        if 1 in message:
            node.children = {wire.text(e, 2): nodes[wire.number(e, 1)] for e in wire.children(message, 1)}
        for saved in wire.children(message, 2):
            key = wire.text(saved, 3)
            if key.endswith("VARIABLE_VALUE") and key in source.entries:
                node.entry = key
                source.entries[key].variable_name = wire.text(saved, 2)
            else:
                node.state = by_object.get(key.rpartition(_ATTRIBUTES)[0], {})
    for node, message in zip(nodes, messages, strict=True):
        for slot in wire.children(message, 3) if 3 in message else ():
            owner_node, slot_node = nodes[wire.number(slot, 1)], nodes[wire.number(slot, 3)]
            if slot_node.entry:
                node.slots.append(SavedSlot(wire.text(slot, 2), slot_node.entry, (owner_node.entry,)))
    return nodes


def _require_shallow(path: str, root: Saved) -> None:
    seen, level, depth = {root}, {root}, 0
    while level := {child for node in level for child in node.children.values()} - seen:
        seen |= level
        depth += 1
        limits.require(path, "nesting depth", depth, limits.DEPTH)


def _is_metric(node: Saved) -> bool:
    return {"total", "count"} <= node.children.keys() or bool(
        node.children.keys() & {"true_positives", "false_positives", "total_cm"}
    )


def _gather_layers(node: Saved) -> None:
    """Make a Sequential or Functional model's layers its members."""
    children = node.children
    if children.pop("keras_api", None):
        for label in _SAVED_MODEL_LISTS:
            children.pop(label, None)
    functional = children.pop("_functional", node)
    layers: list[Saved] = []
    if operations := functional.children.get("_operations"):
        layers = list(operations.children.values())
        for label in ("_operations", "_operations_by_depth", "_layers"):
            children.pop(label, None)
    else:
        edges = [match for label in children if label.startswith("layer") and (match := _LAYER_EDGE.fullmatch(label))]
        # The plain edges list every layer, so they come first and decide the order.
        edges.sort(key=lambda match: (bool(match[1]), int(match[2])))
        layers = [children.pop(match[0]) for match in edges]
    for position, layer in enumerate(dict.fromkeys(layers)):
        node.members.append(f"layer-{position}")
        children[node.members[-1]] = layer


def _name_layers(source: Source, model: Saved, optimizers: set[Saved]) -> None:
    """Work out the members' layer names from their variables' names, and label them with those."""
    if not model.members:
        return
    layers = [model.children[label] for label in model.members]
    for layer in layers:
        guesses: set[str] = set()
        direct: set[str] = set()
        for path, node in layer.descend(lambda child: child not in optimizers and child is not model):
            if node.entry:
                scopes = source.entries[node.entry].variable_name.split("/")[:-1]
                depth = sum(not part.isdigit() for part in path.split("/"))
                (direct if depth == 1 else guesses).add(scopes[-depth] if 0 < depth <= len(scopes) else "")
        names = direct or guesses
        layer.name, layer.name_is_guess = (min(names) if len(names) == 1 else ""), not direct
    uses = Counter(layer.name for layer in layers)
    for position, layer in enumerate(layers):
        if uses[layer.name] > 1:
            layer.name = ""
        elif layer.name and layer.name not in model.children:
            model.children[layer.name] = model.children.pop(model.members[position])
            model.members[position] = layer.name


def _label(source: Source, root: Saved, optimizers: set[Saved], metrics: set[Saved]) -> None:
    """Label each entry with a shortest path, by way of the model wherever there is one."""
    done: set[Saved] = set()
    for barred, role in (
        (optimizers | metrics, roles.WEIGHT),
        (optimizers, roles.STATE),
        (set(), roles.OPTIMIZER),
    ):
        if done and not optimizers and not metrics:
            break
        for path, node in root.descend(lambda child: child not in barred):  # noqa: B023
            if node in done:
                continue
            done.add(node)
            for attribute, name in node.state.items():
                entry = source.entries[name]
                entry.label = f"{path}/{attribute}"
                entry.role = role if attribute.endswith(("-keys", "-values")) else roles.STATE
            if node.entry:
                entry = source.entries[node.entry]
                scope, slash, leaf = path.rpartition("/")
                entry.label = scope + slash + (leaf[1:] if leaf in ("_kernel", "_embeddings") else leaf)
                entry.role = roles.role_by_name(leaf, entry.shape) if role == roles.WEIGHT else role
                if not scope and entry.shape == () and entry.dtype.startswith("int"):
                    entry.role = roles.COUNTER


def _describe_export(source: Source, nodes: list[Saved]) -> None:
    """Keras 3's export() keeps one flat list of variables, so their names are all there is."""
    source.tree, source.structure = Saved(flat=True), KERAS_NAMES
    scopes = {nodes[number]: scope for number, scope in export_scopes.scopes_by_node(source.path).items()}
    for node in nodes[0].children["variables"].children.values():
        if node.entry:
            entry = source.entries[node.entry]
            entry.role = roles.role_by_name(entry.variable_name, None)
            if entry.role == roles.WEIGHT:
                source.tree.add_path(export_scopes.completed(entry.variable_name, scopes.get(node, [])), entry.name)
    for path, node in source.tree.descend():
        if node.entry:
            source.entries[node.entry].label = path
