"""Everything that training changes in a Keras model, by keys that are the same in every process."""

import importlib
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sessinit.backends import frameworks, libraries, optimizers, variables
from sessinit.backends.keras import layer_internals
from sessinit.backends.keras.protocols import KerasModel
from sessinit.conventions.layer_names import automatic_kind, kind_of
from sessinit.core.live import ASSETS, Model, Native, State, Vocabulary
from sessinit.core.threads import Pool

METRICS, KERAS_SEED, TENSORFLOW_SEED = "metrics/", "global/keras_seed", "global/tensorflow_seed"
_NO_STATE = re.compile(
    r"_self_\w+|_(in|out)bound_nodes\w*|_obj_reference_counts_dict|_steps_per_execution|_compiled_trainable_state|"
    r"_checkpoint|_eval_\w+|_training_state|history|_jax_state|_torch_params|ddp_model"
)
_KERAS_HOLDERS = ("SeedGenerator", "RandomGenerator", "Container", "Loss", "LearningRateSchedule")
_LIBRARIES = {"tensorflow", "keras", "tf_keras", "jax", "jaxlib", "torch", "numpy", *sys.stdlib_module_names}
_LIBRARIES -= {"types", "__main__"}
_DEEPEST = 100
_COPYING_THREADS = 8
_NO_PLAIN_CONFIG = ("Lambda", "IndexLookup", "TorchModuleWrapper")  # theirs holds code or data
_NO_SETTING = {"name", "seed", "shared_object_id", "module", "registered_name", "jit_compile"}


class TrainingState:
    """A model's variables, layers and optimizers. Layers go by position, since automatic names are counters."""

    def __init__(self, model: KerasModel) -> None:
        self.variables: dict[str, Native] = {}
        self.layers: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self._seen: dict[int, object] = {}
        self._identities: set[int] = set()
        self._add_layer(model, "model")
        for index, metric in enumerate(getattr(model, "metrics", ())):
            self._visit(metric, f"{METRICS}{index}/{type(metric).__name__}")
        for key, layer in list(self.layers.items()):
            self._visit(vars(layer).get("_seed_generators"), f"{key}/seeds")
            self._visit_attributes(layer, key)
        for key, variable in _global_seeds().items():
            self._visit(variable, key)

    def _add_layer(self, layer: Any, key: str) -> None:
        if id(layer) not in self._seen:
            self._seen[id(layer)] = layer
            self.layers[key] = layer
            variables.take_back_state(layer)
            self._visit(layer_internals.own_variables(layer), f"{key}/vars")
            for index, inner in enumerate(layer_internals.sublayers(layer)):
                self._add_layer(inner, f"{key}/layers/{index}")

    def _visit(self, obj: Any, key: str) -> None:
        if obj is None or isinstance(obj, (str, bytes, int, float)) or id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        if variables.is_variable(obj):
            if variables.unwrap(obj) is not None and identity(obj) not in self._identities:
                self._identities.add(identity(obj))
                self.variables[key] = obj
        elif isinstance(obj, (list, tuple)):
            for index, item in enumerate(obj):
                self._visit(item, f"{key}/{index}")
        elif isinstance(obj, Mapping):
            for index, (label, item) in enumerate(list(obj.items())):
                self._visit(item, f"{key}/{label if isinstance(label, str) else index}")
        elif _may_hold_variables(obj) and key.count("/") < _DEEPEST:
            if libraries.is_optimizer(obj):
                self.optimizers[key] = obj
                self._visit(optimizers.in_order(obj), f"{key}/vars")
            elif libraries.is_metric(obj):
                self._visit(list(obj.variables), f"{key}/vars")
            self._visit_attributes(obj, key)

    def _visit_attributes(self, obj: object, key: str) -> None:
        for label, value in sorted(vars(obj).items()):
            if not _NO_STATE.fullmatch(label):
                self._visit(value, f"{key}/{label}")

    def settings(self) -> dict[str, dict[str, Any]]:
        """What makes it this model with these optimizers, as JSON holds it."""
        kinds = {kind_of(type(layer).__name__) for layer in self.layers.values()}
        layers = {}
        for key, layer in self.layers.items():
            is_plain = libraries.defined_by_keras(layer, "get_config") and not layer_internals.sublayers(layer)
            config = _config(layer) if is_plain and not libraries.is_keras(layer, *_NO_PLAIN_CONFIG) else {}
            name = "" if automatic_kind(layer.name, kinds) or libraries.is_keras(layer, "TFOpLambda") else layer.name
            layers[key] = {**config, "class": type(layer).__name__, "name": name, "trainable": layer.trainable}
        return {
            "layers": layers,
            "weights": {key: {"trainable": bool(v.trainable)} for key, v in self.variables.items() if is_weight(key)},
            "optimizers": {key: {**_config(o), "class": type(o).__name__} for key, o in self.optimizers.items()},
        }

    def layers_with_constants(self) -> Iterator[tuple[Any, list[str]]]:
        """The layers that compute with constants made from their variables, as Normalization does, with their keys."""
        for key, layer in self.layers.items():
            owner = next((cls for cls in type(layer).__mro__ if "finalize_state" in vars(cls)), None)
            if layer.built and owner and owner.__name__ != "Layer":
                yield layer, [name for name in self.variables if name.startswith(f"{key}/vars/")]


def is_weight(key: str) -> bool:
    return bool(re.fullmatch(r"model(/layers/\d+)*/vars/\d+", key))


def _may_hold_variables(obj: object) -> bool:
    if not hasattr(obj, "__dict__") or isinstance(obj, (type, types.ModuleType, types.FunctionType, types.MethodType)):
        return False
    if libraries.is_keras(obj, "Callback") or libraries.is_tensorflow(obj, "DatasetV2", "Function", "ConcreteFunction"):
        return False
    if libraries.is_optimizer(obj) or libraries.is_metric(obj) or libraries.is_keras(obj, "Layer", *_KERAS_HOLDERS):
        return True
    return libraries.is_tensorflow(obj, "Trackable") or type(obj).__module__.partition(".")[0] not in _LIBRARIES


def _config(obj: Any) -> dict[str, Any]:
    try:
        return dict(_plain_settings(obj.get_config(), ""))
    except (NotImplementedError, TypeError, ValueError, AttributeError):  # a schedule of one's own needs no config
        return {}


def _plain_settings(config: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in config.items():
        if name in _NO_SETTING or str(name).endswith(("_initializer", "shape")):
            continue
        if isinstance(value, Mapping):
            yield from _plain_settings(value, prefix if name == "config" else f"{prefix}{name}.")
        elif isinstance(value, (float, np.floating)):
            yield prefix + str(name), f"{value:.6g}"  # a rate is a float32 once it is a variable
        elif value is None or isinstance(value, (bool, int, str)):
            yield prefix + str(name), value
        elif isinstance(value, (list, tuple)) and len(value) < 9 and all(type(item) is int for item in value):
            yield prefix + str(name), list(value)


def _global_seeds() -> dict[str, object]:
    """The global generators of Keras 3 and TensorFlow, where something has used them."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    generators = {
        KERAS_SEED: state and state.get_global_attribute("global_seed_generator"),
        TENSORFLOW_SEED: getattr(
            sys.modules.get("tensorflow.python.ops.stateful_random_ops"), "global_generator", None
        ),
    }
    return {key: generator.state for key, generator in generators.items() if generator}


def create_global_seeds(keys: Mapping[str, object]) -> None:
    if KERAS_SEED in keys and "keras.src.backend.common.global_state" in sys.modules:
        importlib.import_module("keras.src.random.seed_generator").global_seed_generator()
    if TENSORFLOW_SEED in keys:
        importlib.import_module("tensorflow").random.get_global_generator()


def operation_seeds() -> Any:
    """The `random.Random` that seeds each eager random operation and each new shuffle, after `tf.random.set_seed`."""
    context = sys.modules.get("tensorflow.python.eager.context")
    return getattr(context and context.context_safe(), "_rng", None)


def python_generator(model: KerasModel) -> Any:
    """The `random.Random` that tf_keras draws its seeds from, if there is one."""
    backend = sys.modules.get(f"{libraries.keras_of(model).__name__}.src.backend")
    return getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None)


def torch_generators(model: KerasModel) -> dict[str, Any]:
    """PyTorch's default generators, if the model runs there."""
    if frameworks.name_of(model) != frameworks.TORCH:
        return {}
    import torch

    on_gpus = {f"torch cuda:{index}": generator for index, generator in enumerate(torch.cuda.default_generators)}
    return {"torch": torch.default_generator, **on_gpus}


def tables(model: Model) -> list[State]:
    """Vocabularies, assets and mutable tables. A lookup layer's own tables are made from its words."""
    return [
        state
        for state in model.variables
        if isinstance(state, State) and state.loader
        if isinstance(state, Vocabulary)
        or not (state.layer and isinstance(state.layer.children.get(ASSETS), Vocabulary))
    ]


def identity(variable: Native) -> int:
    return variables.identity_of(variables.unwrap(variable))


def shape_and_dtype(variable: Native) -> tuple[tuple[int | None, ...] | None, str]:
    described = variables.describe(variable)
    return described.shape, described.dtype


def differs_by_replica(variable: Native) -> bool:
    inner = variables.unwrap(variable)
    if not libraries.is_tensorflow(inner, "DistributedVariable"):
        return False
    return inner.synchronization.name == "ON_READ" or (inner.aggregation.name == "NONE" and inner.dtype.is_integer)


def read(variable: Native) -> list[np.ndarray]:
    """The value, or each local replica's if they differ. Later steps do not change it."""
    copies = variables.plain_variables(variable)
    return [frameworks.of(copy).to_host(copy) for copy in (copies if differs_by_replica(variable) else copies[:1])]


def combined(variable: Native, replicas: np.ndarray) -> np.ndarray:
    """The variable's value, from that of each replica."""
    how = variables.unwrap(variable).aggregation.name
    value = replicas.sum(0) if how == "SUM" else replicas.mean(0) if how == "MEAN" else replicas[0]
    return np.asarray(value, replicas.dtype)


def assign(variable: Native, value: np.ndarray, replicas: np.ndarray | None = None) -> None:
    """`replicas`: the value of each local replica, where they differ."""
    part = variables.describe(variable).parts[0]
    for index, copy in enumerate(part.copies):
        own = value if replicas is None else replicas[index]
        if replicas is None and part.summed and (index or not part.has_first):
            own = np.zeros_like(value)
        frameworks.of(copy).from_host(copy, own)


def detached(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Copies of those that still share a variable's memory, as `read` leaves them on TensorFlow.

    The next step would otherwise copy each variable before it changes it. One block is several times quicker, since
    NumPy asks for huge pages.
    """
    shared = {key: value for key, value in values.items() if isinstance(value.base, memoryview)}
    block, copies = np.empty(sum(value.nbytes for value in shared.values()), np.uint8), {}
    for key, value in sorted(shared.items(), key=lambda item: -item[1].itemsize):  # keeps each aligned
        copies[key], block = block[: value.nbytes].view(value.dtype).reshape(value.shape), block[value.nbytes :]
    with Pool(min(os.cpu_count() or 1, _COPYING_THREADS)) as pool:  # touching fresh memory is the slow part
        list(pool.map(np.copyto, copies.values(), map(shared.get, copies)))
    return copies
