"""Listing a Keras model, a tf.Module, a tf.train.Checkpoint or a container as a graph of live objects."""

import functools
import weakref
from collections import deque
from collections.abc import Mapping
from typing import cast

from sessinit.backends import libraries, naming, optimizers, variables
from sessinit.backends.keras import flattened_images, layer_internals, loaders, nests
from sessinit.backends.keras.protocols import KerasLayer
from sessinit.conventions.slots import AVERAGE_SLOTS, is_step
from sessinit.core import roles
from sessinit.core.live import (
    ASSETS,
    Container,
    Holder,
    Layer,
    Model,
    Module,
    Native,
    Optimizer,
    Slot,
    State,
    Steps,
    Variable,
)


@functools.lru_cache(maxsize=4096)
def _may_hold_state(cls: type) -> bool:
    known = ("Trackable", "Variable", "KerasVariable", "PartitionedVariable", "Layer", "Metric", "BaseOptimizer")
    return issubclass(cls, (list, tuple, Mapping)) or any(base.__name__ in known for base in cls.__mro__)


class Scan:
    """Walks the subject and leaves its listing in `model`.

    `training_state`: whether optimizers, and metrics outside a Keras model, are listed too.
    """

    def __init__(self, subject: object, training_state: bool = True, within: naming.ModulePlace | None = None) -> None:
        self.objects: dict[Holder, object] = {}
        self.optimizers: list[object] = []  # listed or not
        self._nodes: dict[int, Holder] = {}
        self._variables: dict[int, Variable] = {}
        self._training_state, self._metrics = training_state, training_state and not libraries.is_layer(subject)
        # Weights first, so that a variable which an optimizer also holds is known as a weight.
        self._queues: dict[str, deque[Holder]] = {
            role: deque() for role in (roles.WEIGHT, roles.STATE, roles.OPTIMIZER)
        }
        found = self._node(subject, roles.WEIGHT)
        root = found if isinstance(found, Holder) else Holder(children={"state": found} if found else {})
        while role := next((role for role, queue in self._queues.items() if queue), None):
            self._expand(self._queues[role].popleft(), role)
        is_checkpoint = libraries.is_tensorflow(subject, "Checkpoint")
        if is_checkpoint:
            root = _with_its_root(root)
        self._add_slots()
        self._mark_working_state()
        self.model = Model(list(self._variables.values()), [], root, is_checkpoint=is_checkpoint)
        self.model.is_bundle = isinstance(root, Container) or (is_checkpoint and not isinstance(root, Module))
        self.model.layer_kinds = self._layer_kinds()
        self._note_training_state()
        self._note_adapters()
        self._note_flattened_images()
        self.positions = naming.name_variables(self.model, isinstance(subject, (list, tuple)), within)

    def _node(self, obj: object, role: str) -> Holder | Variable | None:
        if variables.is_variable(obj):
            return self._variable(obj, role)
        if libraries.is_tensorflow(obj, "DelegatingTrackableMixin"):
            obj = vars(obj)["_trackable"]  # saved as the object it wraps, like Keras 2's LossScaleOptimizer
        if id(obj) not in self._nodes:
            if loaders.has_own_state(obj) and not libraries.is_optimizer(obj):
                return self._state(obj, role)
            if (node := self._describe(obj)) is None:
                return None
            self._nodes[id(obj)], self.objects[node] = node, obj
            is_state = libraries.is_metric(obj) or libraries.is_tensorflow(obj, "Generator")
            role = roles.OPTIMIZER if isinstance(node, Optimizer) else roles.STATE if is_state else role
            self._queues[role].append(node)
        return self._nodes[id(obj)]

    def _describe(self, obj: object) -> Holder | None:
        if isinstance(obj, (list, tuple, Mapping)):
            by_position = not isinstance(obj, Mapping) and not hasattr(obj, "_fields")
            return Container(type(obj), by_position=by_position) if len(obj) else None
        if libraries.is_optimizer(obj):
            self.optimizers.append(obj)
            unbuilt, keeps_averages = optimizers.may_create_slots(obj), bool(getattr(obj, "use_ema", False))
            return (
                Optimizer(type(obj), unbuilt=unbuilt, keeps_averages=keeps_averages) if self._training_state else None
            )
        if libraries.is_metric(obj):
            return Holder(type(obj)) if self._metrics else None
        if libraries.is_layer(obj):
            return layer_internals.describe(cast(KerasLayer, obj))
        if libraries.is_tensorflow(obj, "Module"):
            return Module(type(obj), name=str(vars(obj).get("_name") or ""))
        if libraries.is_tensorflow(obj, "DatasetV2", "Function", "ConcreteFunction"):
            return None
        return Holder(type(obj)) if libraries.is_tensorflow(obj, "Trackable") else None

    def _variable(self, obj: Native, role: str) -> Variable | None:
        inner = variables.unwrap(obj)
        if inner is None:
            return None
        identity = variables.identity_of(inner)
        if not (variable := self._variables.get(identity)):
            variable = self._variables[identity] = variables.describe(obj)
            variable.role = role
        return variable

    def _state(self, obj: object, role: str) -> Variable:
        from sessinit.backends.tensorflow.tables import StateLoader

        if id(obj) not in self._variables:
            role = role if libraries.is_tensorflow(obj, "TrackableResource") else roles.STATE
            loader = StateLoader(obj)
            self._variables[id(obj)] = State("", None, "state", (), id(obj), role, original=obj, loader=loader)
        return self._variables[id(obj)]

    def _expand(self, node: Holder, role: str) -> None:
        obj = self.objects[node]
        wrapped = layer_internals.wrapped_state(obj)
        attributes = {label: value for label, value in _attributes(obj).items() if _may_hold_state(value.__class__)}
        attributes.update(wrapped)
        if isinstance(node, Optimizer):
            attributes = optimizers.other_children(obj, attributes)
        elif isinstance(node, Layer) or libraries.is_metric(obj):
            attributes = layer_internals.without_bookkeeping(obj, attributes)
        node.children = {label: child for label, value in attributes.items() if (child := self._node(value, role))}
        if isinstance(node, Layer):
            layer = cast(KerasLayer, obj)
            self._expand_layer(node, layer, layer_internals.own_variables(layer, wrapped), role)
        elif isinstance(node, Module) and libraries.awaits_sonnet_initialize(obj):
            node.unbuilt = not any(isinstance(child, Variable) for child in node.children.values())

    def _expand_layer(self, node: Layer, layer: KerasLayer, weights: list[Native], role: str) -> None:
        inner = (self._node(sublayer, role) for sublayer in layer_internals.sublayers(layer))
        node.layers = [member for member in inner if isinstance(member, Layer)]
        node.loader = loaders.LayerLoader(layer) if loaders.loads_itself(layer) else None
        if loaders.has_assets(layer):
            assets = loaders.assets_of(layer, role)
            node.children[ASSETS] = self._variables[assets.identity] = assets
        held: set[Holder | Variable | None] = set(node.children.values())
        for child in node.children.values():
            if isinstance(child, Container):  # not expanded yet
                items = nests.flatten(list(_attributes(self.objects[child]).values()))
                held.update(self._variable(item, role) for item in items if variables.is_variable(item))
        for weight in weights:
            if own := self._variable(weight, role):
                own.trainable &= layer.trainable
                node.own.append(own)
                if own not in held:
                    node.children[own.leaf if own.leaf not in node.children else f"{own.leaf}#{len(node.own)}"] = own
        node.adapter = layer_internals.adapter_of(layer, node)
        if node.adapter:
            node.own = [variable for variable in node.own if variable not in (node.adapter.a, node.adapter.b)]

    def _add_slots(self) -> None:
        found = {node: obj for node, obj in self.objects.items() if isinstance(node, Optimizer)}
        weights = [v for v in self._variables.values() if v.role == roles.WEIGHT and v.is_tensor] if found else []
        for node, optimizer in found.items():
            for label, slot, owners in optimizers.slots_of(optimizer, weights):
                if variable := self._variable(slot, roles.OPTIMIZER):
                    variable.follows = owners if len(owners) == 1 else ()
                    node.slots.append(Slot(label, variable, owners))
            known = (
                self._variables.get(variables.identity_of(variables.unwrap(v))) for v in optimizers.in_order(optimizer)
            )
            node.ordered = [variable for variable in known if variable]

    def _note_training_state(self) -> None:
        for node in self.objects:
            if isinstance(node, Optimizer):
                averages = [slot.variable for slot in node.slots if slot.label in AVERAGE_SLOTS]
                self.model.averages.update({average: average.follows[0] for average in averages if average.follows})
                counters = [v for label, v in node.children.items() if isinstance(v, Variable) and is_step(label)]
                # Averages count among the moments: Keras 3 makes them as zeros, and seeds them only at step 0.
                self.model.steps.append(Steps(counters, [slot.variable for slot in node.slots], node))

    def _note_adapters(self) -> None:
        for node, obj in self.objects.items():
            if isinstance(node, Layer) and node.adapter:
                self.model.adapters.append(node.adapter)
            if isinstance(node, Layer) and libraries.is_backbone(obj):
                inner = (layer for layer in cast(KerasLayer, obj)._flatten_layers(include_self=False) if layer.weights)
                node.numbered = [cast(Layer, self._nodes.get(id(layer), Layer())) for layer in inner]

    def _note_flattened_images(self) -> None:
        layers = {node: obj for node, obj in self.objects.items() if isinstance(node, Layer)}
        graphs = flattened_images.Graphs()
        for obj in layers.values():
            graphs.add(obj)
        for node, obj in layers.items():
            node.flattened = graphs.flattened_image(obj) if node.own else flattened_images.image_within_code(obj)
            node.input_shapes = flattened_images.input_shapes(obj)

    def _mark_working_state(self) -> None:
        for node, obj in self.objects.items():
            if isinstance(node, Layer) and layer_internals.keeps_working_state(obj):
                held = [c.contents() if isinstance(c, Container) else [c] for c in node.children.values()]
                for variable in (item for items in held for item in items if isinstance(item, Variable)):
                    if variable.is_tensor and variable not in node.own:
                        variable.role, variable.optional = roles.STATE, True

    def _layer_kinds(self) -> frozenset[str]:
        kinds = {node.kind for node in self.objects if isinstance(node, Layer)}
        one_of_each = {type(variable.original): variable.original for variable in self._variables.values()}.values()
        if not kinds and any(map(libraries.is_keras_variable, one_of_each)):
            return frozenset({"layer"})
        return frozenset(kinds)


def _attributes(obj: Native) -> dict[str, Native]:
    if isinstance(obj, Mapping):
        return {str(key): item for key, item in obj.items()}
    if isinstance(obj, (list, tuple)):
        return dict(zip(map(str, getattr(obj, "_fields", range(len(obj)))), obj, strict=True))
    if libraries.is_tensorflow(obj, "Checkpoint"):
        counter = obj.save_counter  # made on first use
        private = ("_self_", "_save", "_attached")
        found = {label: value for label, value in vars(obj).items() if not label.startswith(private)}
        if isinstance(found.get("root"), weakref.ref):
            found["root"] = found["root"]()
        return {**found, "save_counter": counter}
    if not libraries.is_tensorflow(obj, "AutoTrackable") and not libraries.is_keras(
        obj, "Layer", "Metric", "BaseOptimizer"
    ):
        return dict(obj._trackable_children())
    # Attributes rather than TensorFlow's own list, which lacks the layers that Keras 3 keeps in lists.
    found = {label: value for label, value in layer_internals.fields_of(obj).items() if not label.startswith("_self_")}
    tracked = vars(obj).get("_self_unconditional_dependency_names", {})
    found.update({label: value for label, value in tracked.items() if label and label not in found})
    return found


def _with_its_root(checkpoint: Holder) -> Holder:
    """Checkpoint(root, step=...) saves the root's attributes as its own."""
    root = checkpoint.children.get("root")
    if not isinstance(root, Holder):
        return checkpoint
    root.children.update({label: child for label, child in checkpoint.children.items() if label != "root"})
    return root
