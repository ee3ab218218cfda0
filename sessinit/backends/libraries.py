"""Recognising Keras, tf_keras and Sonnet objects without importing a library that the program has not."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

KERAS = ("keras", "tf_keras")


def _search_bases(cls: type, libraries: tuple[str, ...], *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.partition(".")[0] in libraries for base in cls.__mro__)


descends: Callable[..., bool] = functools.lru_cache(maxsize=4096)(_search_bases)


def is_keras_variable(obj: object) -> bool:
    return descends(type(obj), ("keras",), "Variable", "KerasVariable")


def is_metric(obj: object) -> bool:
    return descends(type(obj), KERAS, "Metric")


def is_layer(obj: object) -> bool:
    return descends(type(obj), (*KERAS, "tensorflow"), "Layer") and not is_metric(obj)


def is_keras(obj: object, *names: str) -> bool:
    return descends(type(obj), KERAS, *names)


def keras_of(obj: object) -> ModuleType:
    """The generation of Keras that the object belongs to."""
    homes = (base.__module__.partition(".")[0] for base in type(obj).__mro__)
    return sys.modules[next(home for home in homes if home in KERAS)]


def is_backbone(obj: object) -> bool:
    return descends(type(obj), ("keras_hub", "keras_nlp"), "Backbone")


def is_torch(obj: object) -> bool:
    """A torch.nn.Module, which every Keras layer on PyTorch is too."""
    return descends(type(obj), ("torch",), "Module")


def is_torch_module(obj: object) -> bool:
    return is_torch(obj) and not is_layer(obj)


def is_torch_tensor(obj: object) -> bool:
    return descends(type(obj), ("torch",), "Tensor")


def is_torch_stream(obj: object) -> bool:
    return descends(type(obj), ("torch",), "IterableDataset")


def is_sonnet(obj: object) -> bool:
    return descends(type(obj), ("sonnet",), "Module")


def awaits_sonnet_initialize(obj: object) -> bool:
    """Sonnet makes variables in an `_initialize` that runs once."""
    return is_sonnet(obj) and hasattr(obj, "_initialize") and not getattr(obj, "_snt_once", None)


def is_tensorflow(obj: object, *names: str) -> bool:
    return descends(type(obj), ("tensorflow",), *names)


def is_optimizer(obj: object) -> bool:
    names = ("Optimizer", "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer")
    return descends(type(obj), (*KERAS, "sonnet", "tensorflow"), *names)


def defined_by_keras(obj: object, method: str) -> bool:
    function = getattr(type(obj), method, None)
    return function is None or function.__module__.partition(".")[0] in KERAS
