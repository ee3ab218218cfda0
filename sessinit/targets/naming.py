"""Every name by which a live variable can be addressed."""

import re
import sys
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from sessinit.core import live, roles
from sessinit.core.live import Container, Holder, Layer, Model, Module, Name, Optimizer, Owner, Style, Variable

_PATHS_PER_NODE = 8
_DEFAULT_NAME = re.compile(r"[Vv]ariable(_\d+)?")
_SCHEMES = [live.KEYS, live.LAYER_NAMES, live.FULL_LAYER_NAMES, live.ATTRIBUTES, live.INNER_ATTRIBUTES]


class _Route(NamedTuple):
    """One way from the root to a node."""

    attributes: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()  # the names of the modules around it
    owners: tuple[Owner, ...] = ()


class _Rules(NamedTuple):
    """What the root decides for all names."""

    listed: bool  # it is a list, whose positions are no names
    attribute_scheme: str
    is_bundle: bool
    by_layer_names: bool  # it is a Sequential or Functional model, whose layers have no attributes


class Position(NamedTuple):
    """Where a module stands in a model, so that it can be listed again by itself."""

    routes: list[_Route]
    rules: _Rules


def name_variables(model: Model, listed: bool, within: Position | None = None) -> dict[Module, Position]:
    """Returns the position of each module that may yet create variables."""
    root = model.root
    assert root
    scheme = live.KEYS if isinstance(root, Container) else live.ATTRIBUTES
    rules = within.rules if within else _Rules(listed, scheme, model.is_bundle, _goes_by_layer_names(root))
    optimizers: dict[Optimizer, str] = {}
    positions: dict[Module, Position] = {}
    for node, route in _routes(root, within.routes if within else [_Route()]):
        if isinstance(node, Variable):
            _name(node, route, rules, model.is_checkpoint)
        elif isinstance(node, Optimizer):
            optimizers.setdefault(node, "/".join(route.attributes))
        elif isinstance(node, Module) and (node.unbuilt or not node.children):
            positions.setdefault(node, Position([], rules)).routes.append(route)
            if node.unbuilt:
                model.unbuilt.setdefault(node, []).extend(_names(route, node.name, rules, in_layer=True))
    for optimizer, path in optimizers.items():
        _name_slots(optimizer, path)
    _make_distinct(model.variables)
    used = {name.scheme for variable in model.variables for name in variable.names}
    order = [live.VARIABLE_NAMES, *_SCHEMES] if listed else [*_SCHEMES, live.VARIABLE_NAMES]
    model.schemes = [scheme for scheme in order if scheme in used] or [live.VARIABLE_NAMES]
    if listed:
        model.root = None
    return positions


def _goes_by_layer_names(root: Holder) -> bool:
    if not isinstance(root, Layer) or not root.layers or root.layers[0] in root.children.values():
        return False
    held = (
        item for child in root.children.values() if isinstance(child, Container) for item in child.children.values()
    )
    return not any(isinstance(item, Holder) for item in held)


def _routes(root: Holder, starts: list[_Route]) -> Iterator[tuple[Holder | Variable, _Route]]:
    visits: Counter[Holder] = Counter()
    queue = deque((root, start) for start in starts)
    while queue:
        node, route = queue.popleft()
        yield node, route
        layers = (*route.layers, node.name) if isinstance(node, Module) and node.name else route.layers
        around = {node, *(owner.node for owner in route.owners)}
        for label, child in _edges(node):
            inner = _Route((*route.attributes, label), layers, (Owner(node, label.lstrip("_")), *route.owners))
            if isinstance(child, Variable):
                yield child, inner
            elif visits[child] < _PATHS_PER_NODE and child not in around:
                visits[child] += 1
                queue.append((child, inner))


def _edges(node: Holder) -> Iterator[tuple[str, Holder | Variable]]:
    yield from node.edges()
    # Like PyTorch's, a Sequential also answers to positions, unless its layers are named with numbers.
    is_sequential = isinstance(node, Layer) and node.style is Style.SEQUENTIAL
    if isinstance(node, Layer) and is_sequential and not any(layer.name.isdigit() for layer in node.layers):
        yield from ((str(position), layer) for position, layer in enumerate(node.layers))


def _names(route: _Route, leaf: str, rules: _Rules, in_layer: bool) -> list[Name]:
    names = [] if rules.listed else [Name(rules.attribute_scheme, roles.bare("/".join(route.attributes)))]
    if in_layer:
        names.append(Name(live.LAYER_NAMES, "/".join((*route.layers[1:], leaf))))
        names.append(Name(live.FULL_LAYER_NAMES, "/".join((*route.layers, leaf))))
        if rules.is_bundle:
            names.append(Name(live.INNER_ATTRIBUTES, roles.bare("/".join(route.attributes[1:]))))
    return names


def _name(variable: Variable, route: _Route, rules: _Rules, in_checkpoint: bool) -> None:
    leaf = variable.leaf if variable.leaf and not _DEFAULT_NAME.fullmatch(variable.leaf) else route.attributes[-1]
    names = _names(route, leaf, rules, bool(route.layers) and variable.role == roles.WEIGHT)
    if variable.owners:
        if len(variable.names) < _PATHS_PER_NODE * len(_SCHEMES):
            variable.names += tuple(name for name in names if name not in variable.names)
        return
    own_name, variable.owners = variable.name, route.owners
    variable.names = (*names, Name(live.VARIABLE_NAMES, sys.intern(own_name))) if own_name else tuple(names)
    if rules.listed:
        variable.name = variable.name_in(live.FULL_LAYER_NAMES) or own_name or "/".join(route.attributes)
    else:
        variable.name = (rules.by_layer_names and variable.name_in(live.LAYER_NAMES)) or names[0].text
    _settle_role(variable, route, in_checkpoint)


def _settle_role(variable: Variable, route: _Route, in_checkpoint: bool) -> None:
    label = route.attributes[-1]
    in_layer = any(isinstance(owner.node, Layer) for owner in route.owners)
    variable.optional |= label == "save_counter" or (in_layer and not variable.parts)
    if variable.role != roles.WEIGHT or not variable.parts:
        return
    holder = route.owners[0].node
    at_top = in_checkpoint and len(route.owners) == 1 and not (isinstance(holder, Layer) and variable in holder.own)
    if at_top and variable.shape == () and variable.dtype.startswith("int"):
        variable.role = roles.COUNTER
    elif (at_top or not in_layer) and (variable.shape == () or not variable.trainable):
        variable.role = roles.role_by_leaf(variable.name, variable.shape, variable.dtype)


def _name_slots(optimizer: Optimizer, path: str) -> None:
    for position, slot in enumerate(optimizer.slots):
        variable = slot.variable
        if variable.owners or variable.names:
            variable.names = tuple(name for name in variable.names if name.scheme == live.VARIABLE_NAMES)
        else:
            owner = slot.owners[0].name if len(slot.owners) == 1 else position
            variable.names, variable.name = (Name(live.VARIABLE_NAMES, variable.name),), f"{path}/{slot.label}/{owner}"


def _make_distinct(variables: list[Variable]) -> None:
    uses: dict[str, int] = {}
    for variable in variables:
        count = uses[variable.name] = uses.get(variable.name, 0) + 1
        if count > 1:
            variable.name += f"#{count}"
