"""Listing a Keras model, a tf.Module, a tf.train.Checkpoint or a container as a graph of live objects."""

import functools
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from sessinit.core import roles
from sessinit.core.layer_names import kind_of
from sessinit.core.live import Live, LiveSlot, Model, Variable
from sessinit.targets import keras_layers, libraries, naming, optimizers, restorers, variables

_Trackable = tf.__internal__.tracking.Trackable
_AutoTrackable = tf.__internal__.tracking.AutoTrackable


@functools.lru_cache(maxsize=4096)
def _may_hold_state(cls: Any) -> bool:
    known = ("Variable", "KerasVariable", "PartitionedVariable", "Metric", "BaseOptimizer")
    return issubclass(cls, (_Trackable, list, tuple, Mapping)) or any(base.__name__ in known for base in cls.__mro__)


class Scan:
    def __init__(self, target: Any) -> None:
        self.objects: dict[Live, Any] = {}
        self.weights: list[tuple[Any, Variable]] = []
        self._nodes: dict[int, Live] = {}
        self._variables: list[Variable] = []
        self._weights_only = libraries.is_layer(target)  # a Keras model means its weights
        # Weights first, so that a variable which an optimizer also holds is known as a weight.
        self._queues: dict[str, deque[Live]] = {
            roles.WEIGHT: deque(),
            roles.STATE: deque(),
            roles.OPTIMIZER: deque(),
        }
        root = self._node(target, roles.WEIGHT) or Live()
        while queued := next(((role, queue) for role, queue in self._queues.items() if queue), None):
            self._expand(queued[1].popleft(), queued[0])
        is_checkpoint = isinstance(target, tf.train.Checkpoint)
        if is_checkpoint and "root" in root.children:
            root = _merged(root, root.children["root"])
        for node, obj in list(self.objects.items()):
            if node.is_optimizer:
                self._add_slots(node, obj)
        holder = root.is_container or (is_checkpoint and not root.is_layer and not root.name)
        self.model = Model(self._variables, [], root, is_bundle=holder, is_checkpoint=is_checkpoint)
        naming.name_variables(self.model, listed=isinstance(target, (list, tuple)))

    def _node(self, obj: Any, role: str) -> Live | None:
        if not _may_hold_state(obj.__class__):
            return None
        if variables.is_variable(obj):
            return self._variable_node(obj, role)
        if libraries.is_tensorflow(obj, "DelegatingTrackableMixin"):
            obj = obj._trackable  # saved as the object it wraps, like Keras 2's LossScaleOptimizer
        if id(obj) in self._nodes:
            return self._nodes[id(obj)]
        node = Live(cls=type(obj), kind=kind_of(type(obj).__name__))
        if isinstance(obj, (list, tuple, Mapping)):
            if not len(obj):
                return None
            node.is_container, node.kind = True, "container"
        elif libraries.is_optimizer(obj) or libraries.is_metric(obj):
            if self._weights_only:
                return None
            node.is_optimizer = libraries.is_optimizer(obj)
            role = roles.OPTIMIZER if node.is_optimizer else roles.STATE
        elif not isinstance(obj, _Trackable) or libraries.is_tensorflow(
            obj, "DatasetV2", "Function", "ConcreteFunction"
        ):
            return None
        elif isinstance(obj, tf.random.Generator):
            role = roles.STATE
        self._nodes[id(obj)], self.objects[node] = node, obj
        self._queues[role].append(node)
        return node

    def _variable_node(self, obj: Any, role: str) -> Live | None:
        inner = variables.unwrap(obj)
        if inner is None:
            return None
        if id(inner) not in self._nodes:
            variable = variables.describe(obj)
            variable.role = role
            self._variables.append(variable)
            node = self._nodes[id(inner)] = Live(variable=variable)
            self.objects[node] = obj
            if role == roles.WEIGHT:
                self.weights.append((obj, variable))
        return self._nodes[id(inner)]

    def _expand(self, node: Live, role: str) -> None:
        obj = self.objects[node]
        if node.is_container:
            items = (
                obj.items()
                if isinstance(obj, Mapping)
                else zip(getattr(obj, "_fields", range(len(obj))), obj, strict=True)
            )
            node.children = {str(key): child for key, item in items if (child := self._node(item, role))}
            node.members = [child for child in node.children.values() if not child.variable]
            return
        if restorers.has_own_state(obj) and not node.is_optimizer:
            is_table = isinstance(obj, tf.saved_model.experimental.TrackableResource)
            node.restorer = restorers.StateRestorer(obj)
            node.variable = Variable("", None, "state", [], id(obj), role if is_table else roles.STATE)
            self._variables.append(node.variable)
            return
        attributes = _attributes(obj)
        if node.is_optimizer:
            attributes = optimizers.other_children(obj, attributes)
            node.unbuilt = optimizers.may_create_slots(obj)
        elif libraries.is_layer(obj) or libraries.is_metric(obj):
            attributes = keras_layers.without_bookkeeping(obj, attributes)
        node.children = {label: child for label, value in attributes.items() if (child := self._node(value, role))}
        if libraries.is_layer(obj):
            self._expand_layer(node, obj, role)
        elif isinstance(obj, tf.Module) and not node.is_optimizer:
            node.name = str(vars(obj).get("_name") or "")
            node.unbuilt = libraries.awaits_sonnet_initialize(obj) and not any(
                child.variable for child in node.children.values()
            )

    def _expand_layer(self, node: Live, layer: Any, role: str) -> None:
        node.is_layer, node.name, node.is_sequential = True, layer.name, libraries.is_sequential(layer)
        node.members = [member for sublayer in keras_layers.sublayers(layer) if (member := self._node(sublayer, role))]
        node.is_graph = libraries.is_keras(layer, "Sequential", "Functional")
        node.unbuilt = keras_layers.is_unbuilt(layer)
        if restorers.loads_itself(layer):
            node.restorer = restorers.LayerRestorer(layer)
        held: set[Live | None] = set(node.children.values())
        for child in node.children.values():
            if child.is_container:  # not expanded yet
                items = self.objects[child]
                flat = tf.nest.flatten(list(items.values() if isinstance(items, Mapping) else items))
                held.update(self._node(item, role) for item in flat if variables.is_variable(item))
        for weight in keras_layers.own_variables(layer):
            own = self._node(weight, role)
            if own and own.variable:
                node.own.append(own.variable)
                if own not in held:
                    label = own.variable.leaf
                    node.children[label if label not in node.children else f"{label}#{len(node.own)}"] = own

    def _add_slots(self, node: Live, optimizer: Any) -> None:
        created = {id(variable): place for place, variable in enumerate(vars(optimizer).get("_variables", ()))}
        for label, slot, owners in optimizers.slots_of(optimizer, self.weights):
            child = self._variable_node(slot, roles.OPTIMIZER)
            if child and child.variable:
                child.variable.follows = owners if len(owners) == 1 else ()
                node.slots.append(LiveSlot(label, child.variable, owners, created.get(id(slot), 0)))


def _attributes(obj: Any) -> dict[str, Any]:
    if isinstance(obj, tf.train.Checkpoint):
        _ = obj.save_counter  # made on first use
        found = {
            label: value for label, value in vars(obj).items() if not label.startswith(("_self_", "_save", "_attached"))
        }
        if isinstance(found.get("root"), weakref.ref):
            found["root"] = found["root"]()
        return {**found, "save_counter": obj.save_counter}
    if not isinstance(obj, _AutoTrackable) and not libraries.is_keras(obj, "Metric", "BaseOptimizer"):
        return dict(obj._trackable_children())
    # Attributes rather than TensorFlow's own list, which lacks the layers that Keras 3 keeps in lists.
    found = {label: value for label, value in vars(obj).items() if not label.startswith("_self_")}
    tracked = vars(obj).get("_self_unconditional_dependency_names", {})
    return {**found, **{label: value for label, value in tracked.items() if label and label not in found}}


def _merged(checkpoint: Live, root: Live) -> Live:
    """Checkpoint(root, step=...) saves the root's attributes as its own."""
    extra = {label: child for label, child in checkpoint.children.items() if label != "root"}
    root.children = {**root.children, **extra}
    return root
