"""Every name by which a live variable can be addressed."""

import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sessinit.conventions import state_names
from sessinit.conventions.writers import BACKBONE
from sessinit.core import live, roles
from sessinit.core.live import Container, Holder, Layer, Model, Module, Name, Optimizer, Owner, Scope, Style, Variable

_PATHS_PER_NODE = 8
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


class ModulePlace(NamedTuple):
    """Where a module stands in a model, so that it can be listed again by itself."""

    routes: list[_Route]
    rules: _Rules


def name_variables(model: Model, listed: bool, within: ModulePlace | None = None) -> dict[Module, ModulePlace]:
    """Returns the position of each module that may yet create variables."""
    root = model.root
    assert root
    scheme = live.KEYS if isinstance(root, Container) else live.ATTRIBUTES
    rules = within.rules if within else _Rules(listed, scheme, model.is_bundle, _goes_by_layer_names(root))
    optimizers: dict[Optimizer, str] = {}
    positions: dict[Module, ModulePlace] = {}
    for node, route in _routes(root, within.routes if within else [_Route()]):
        _name_held(node, route, rules, model.is_checkpoint)
        if isinstance(node, Optimizer):
            optimizers.setdefault(node, "/".join(route.attributes))
        elif isinstance(node, Module) and (node.unbuilt or not node.children):
            positions.setdefault(node, ModulePlace([], rules)).routes.append(route)
            if node.unbuilt:
                model.unbuilt.setdefault(node, []).extend(_module_names(node, route, rules))
    for optimizer, path in optimizers.items():
        _name_slots(optimizer, path)
    _make_distinct(model.variables)
    used = _schemes_of(model.variables)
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


def _schemes_of(variables: list[Variable]) -> set[str]:
    used = {scheme for scope in {variable.scope for variable in variables} if scope for scheme in scope.starts}
    used.update(name.scheme for variable in variables for name in variable.other_names)
    if any(variable.own_name for variable in variables):
        used.add(live.VARIABLE_NAMES)
    return used


def _routes(root: Holder, starts: list[_Route]) -> Iterator[tuple[Holder, _Route]]:
    visits: Counter[Holder] = Counter()
    queue = deque((root, start) for start in starts)
    while queue:
        node, route = queue.popleft()
        yield node, route
        layers = _layers_in(node, route)
        around = {node, *(owner.node for owner in route.owners)}
        for label, child in _edges(node):
            if isinstance(child, Holder) and visits[child] < _PATHS_PER_NODE and child not in around:
                visits[child] += 1
                owners = (Owner(node, label.lstrip("_")), *route.owners)
                queue.append((child, _Route((*route.attributes, label), layers, owners)))


def _layers_in(node: Holder, route: _Route) -> tuple[str, ...]:
    return (*route.layers, node.name) if isinstance(node, Module) and node.name else route.layers


def _edges(node: Holder) -> Iterator[tuple[str, Holder | Variable]]:
    yield from node.edges()
    if f"_{BACKBONE}" in node.children:  # which a KerasHub task shows without the underscore
        yield BACKBONE, node.children[f"_{BACKBONE}"]
    # Like PyTorch's, a Sequential also answers to positions, unless its layers are named with numbers.
    is_sequential = isinstance(node, Layer) and node.style is Style.SEQUENTIAL
    if isinstance(node, Layer) and is_sequential and not any(layer.name.isdigit() for layer in node.layers):
        yield from ((str(position), layer) for position, layer in enumerate(node.layers))


def _paths(attributes: tuple[str, ...], layers: tuple[str, ...], rules: _Rules) -> dict[str, tuple[str, ...]]:
    """The path in each scheme. Without `layers`, only the attributes count."""
    paths = {} if rules.listed else {rules.attribute_scheme: attributes}
    if layers:
        paths.update({live.LAYER_NAMES: layers[1:], live.FULL_LAYER_NAMES: layers})
        if rules.is_bundle:
            paths[live.INNER_ATTRIBUTES] = attributes[1:]
    return paths


def _module_names(module: Module, route: _Route, rules: _Rules) -> list[Name]:
    paths = _paths(route.attributes, (*route.layers, module.name), rules)
    paths[live.LAYER_NAMES] = (*route.layers[1:], module.name)  # even the outermost has its own
    return [Name(scheme, roles.bare("/".join(path))) for scheme, path in paths.items()]


def _scope(node: Holder, route: _Route, layers: tuple[str, ...], rules: _Rules) -> Scope:
    paths = _paths(route.attributes, layers, rules)
    return Scope(node, route.owners, {scheme: "/".join((*path, "")) for scheme, path in paths.items()})


def _name_held(node: Holder, route: _Route, rules: _Rules, in_checkpoint: bool) -> None:
    """Name the variables that the node holds itself. Only weights go by the names of layers."""
    held = [(label, child) for label, child in node.children.items() if isinstance(child, Variable)]
    if not held:
        return
    of_weights = _scope(node, route, _layers_in(node, route), rules)
    in_layer = isinstance(node, Layer) or any(isinstance(owner.node, Layer) for owner in route.owners)
    for label, variable in held:
        scope = of_weights if variable.role == roles.WEIGHT else _scope(node, route, (), rules)
        if variable.scope:
            _add_names(variable, scope.names_of(label, variable.leaf))
            continue
        variable.scope, variable.attribute, variable.own_name = scope, label, sys.intern(variable.name)
        variable.name = _main_name(variable, scope, route, rules)
        _settle_role(variable, in_layer, at_top=in_checkpoint and not route.owners)


def _add_names(variable: Variable, names: list[Name]) -> None:
    known = variable.names
    if len(known) < _PATHS_PER_NODE * len(_SCHEMES):
        variable.other_names += tuple(name for name in names if name not in known)


def _main_name(variable: Variable, scope: Scope, route: _Route, rules: _Rules) -> str:
    if rules.listed:
        by_layers = variable.name_in(live.FULL_LAYER_NAMES)
        return by_layers or variable.own_name or "/".join((*route.attributes, variable.attribute))
    by_layers = variable.name_in(live.LAYER_NAMES) if rules.by_layer_names else ""
    return by_layers or scope.name_of(rules.attribute_scheme, variable.attribute, variable.leaf)


def _settle_role(variable: Variable, in_layer: bool, at_top: bool) -> None:
    """`at_top`: a tf.train.Checkpoint holds it itself."""
    variable.optional |= variable.attribute == "save_counter" or (in_layer and not variable.is_tensor)
    is_plain_weight = variable.trainable and variable.shape != ()
    if is_plain_weight or variable.role != roles.WEIGHT or not variable.is_tensor:
        return
    at_top = at_top and not (variable.layer and variable in variable.layer.own)
    if at_top and variable.shape == () and variable.dtype.startswith("int"):
        variable.role = roles.COUNTER
    elif at_top or not in_layer:
        variable.role = state_names.role_by_leaf(variable.name, variable.shape, variable.dtype)


def _name_slots(optimizer: Optimizer, path: str) -> None:
    for position, slot in enumerate(optimizer.slots):
        variable = slot.variable
        if variable.scope:
            variable.scope, variable.other_names = replace(variable.scope, starts={}), ()
        elif not variable.own_name:
            owner = slot.owners[0].name if len(slot.owners) == 1 else position
            variable.own_name, variable.name = variable.name, f"{path}/{slot.label}/{owner}"


def _make_distinct(variables: list[Variable]) -> None:
    uses: dict[str, int] = {}
    for variable in variables:
        count = uses[variable.name] = uses.get(variable.name, 0) + 1
        if count > 1:
            variable.name += f"#{count}"
