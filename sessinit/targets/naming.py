"""Every name by which a live variable can be addressed."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from sessinit.core import live, roles
from sessinit.core.live import Live, Model, Owner, Variable

_PATHS_PER_NODE = 8
_DEFAULT_NAME = re.compile(r"[Vv]ariable(_\d+)?")


class _Way(NamedTuple):
    attributes: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()
    owners: tuple[Owner, ...] = ()
    nodes: tuple[Live, ...] = ()
    in_layer: bool = False


def name_variables(model: Model, listed: bool) -> None:
    """`listed`: the root is a list, whose positions are no names."""
    root = model.root
    assert root
    own_names = {variable: variable.name for variable in model.variables}
    shown: dict[Variable, str] = {}
    graph_root = (
        root.is_layer
        and any(member not in root.children.values() for member in root.members[:1])
        and not any(child.is_container and child.members for child in root.children.values())
    )
    optimizers: dict[Live, str] = {}
    for node, way in _ways(root):
        path = "/".join(way.attributes)
        if node.is_optimizer:
            optimizers.setdefault(node, path)
        elif node.unbuilt:
            model.unbuilt.append([path or node.name, "/".join((*way.layers, node.name)[1:])])
        if not (variable := node.variable):
            continue
        leaf = variable.leaf if variable.leaf and not _DEFAULT_NAME.fullmatch(variable.leaf) else way.attributes[-1]
        names = {live.KEYS if root.is_container else live.ATTRIBUTES: path} if not listed else {}
        if way.layers and variable.role == roles.WEIGHT:
            names[live.LAYER_NAMES] = "/".join((*way.layers[1:], leaf))
            names[live.FULL_LAYER_NAMES] = "/".join((*way.layers, leaf))
            if model.is_bundle:
                names[live.INNER_ATTRIBUTES] = "/".join(way.attributes[1:])
        if own_names[variable]:
            names[live.VARIABLE_NAMES] = own_names[variable]
        for scheme, name in names.items():
            name = roles.bare(name)
            if scheme not in variable.names:
                variable.names[scheme] = [name]
            elif name not in variable.names[scheme]:
                variable.names[scheme].append(name)
        if variable not in shown:
            if listed:
                shown[variable] = names.get(live.FULL_LAYER_NAMES) or own_names[variable] or path
            else:
                shown[variable] = names.get(live.LAYER_NAMES, path) if graph_root else roles.bare(path)
            variable.owners = way.owners
            _settle_role(variable, way, shown[variable], model.is_checkpoint)
    for node, path in optimizers.items():
        for position, slot in enumerate(node.slots):
            owner = shown.get(slot.owners[0]) if len(slot.owners) == 1 else None
            shown.setdefault(slot.variable, f"{path}/{slot.label}/{owner or position}")
            slot.variable.names = {live.VARIABLE_NAMES: [own_names[slot.variable]]}
    _make_distinct(model.variables, shown)
    order = [live.KEYS, live.LAYER_NAMES, live.FULL_LAYER_NAMES, live.ATTRIBUTES, live.INNER_ATTRIBUTES]
    order.insert(0 if listed else len(order), live.VARIABLE_NAMES)
    used = {scheme for variable in model.variables for scheme in variable.names}
    model.schemes = [scheme for scheme in order if scheme in used] or [live.VARIABLE_NAMES]
    if listed:
        model.root = None


def _ways(root: Live) -> Iterator[tuple[Live, _Way]]:
    visits: dict[Live, int] = {}
    queue = deque([(root, _Way())])
    while queue:
        node, way = queue.popleft()
        yield node, way
        if node.variable:
            continue
        layers = (*way.layers, node.name) if node.name else way.layers
        nodes, in_layer = (*way.nodes, node), way.in_layer or node.is_layer
        for label, child in _edges(node):
            if (count := visits.get(child, 0)) < _PATHS_PER_NODE and child not in nodes:
                visits[child] = count + 1
                owners = (Owner(node.cls, label.lstrip("_")), *way.owners)
                queue.append((child, _Way((*way.attributes, label), layers, owners, nodes, in_layer)))


def _edges(node: Live) -> Iterator[tuple[str, Live]]:
    yield from node.edges()
    # Like PyTorch's, a Sequential also answers to positions, unless its layers are named with numbers.
    if node.is_sequential and not any(member.name.isdigit() for member in node.members):
        yield from ((str(position), member) for position, member in enumerate(node.members))


def _settle_role(variable: Variable, way: _Way, name: str, in_checkpoint: bool) -> None:
    label = way.attributes[-1]
    variable.optional = label == "save_counter" or (way.in_layer and not variable.parts)
    if variable.role != roles.WEIGHT or not variable.parts:
        return
    at_top = in_checkpoint and len(way.attributes) == 1 and variable not in way.nodes[0].own
    if at_top and variable.shape == () and variable.dtype.startswith("int"):
        variable.role = roles.COUNTER
    elif at_top or not way.in_layer:
        trainable = variable.shape != () and variable.parts[0].handle.variables[0].trainable
        if not trainable:
            in_container = all(node.is_container for node in way.nodes)
            variable.role = roles.role_by_name(name if in_container else label, variable.shape)


def _make_distinct(variables: list[Variable], shown: dict[Variable, str]) -> None:
    uses: dict[str, int] = {}
    for variable in variables:
        name = shown.get(variable, variable.name)
        count = uses[name] = uses.get(name, 0) + 1
        variable.name = name if count == 1 else f"{name}#{count}"
