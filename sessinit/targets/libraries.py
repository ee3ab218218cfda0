"""Recognising Keras, tf_keras and Sonnet objects without importing a library that the program has not."""

import functools
from typing import Any

KERAS = ("keras", "tf_keras")


@functools.lru_cache(maxsize=4096)
def _class_descends(cls: Any, libraries: tuple[str, ...], names: tuple[str, ...]) -> bool:
    return any(base.__name__ in names and base.__module__.partition(".")[0] in libraries for base in cls.__mro__)


def _descends(obj: Any, libraries: tuple[str, ...], *names: str) -> bool:
    return _class_descends(type(obj), libraries, names)  # type: ignore[arg-type]


def is_keras_variable(obj: Any) -> bool:
    return _descends(obj, ("keras",), "Variable", "KerasVariable")


def is_metric(obj: Any) -> bool:
    return _descends(obj, KERAS, "Metric")


def is_layer(obj: Any) -> bool:
    return _descends(obj, (*KERAS, "tensorflow"), "Layer") and not is_metric(obj)


def is_sequential(obj: Any) -> bool:
    return _descends(obj, KERAS, "Sequential")


def is_keras(obj: Any, *names: str) -> bool:
    return _descends(obj, KERAS, *names)


def is_sonnet(obj: Any) -> bool:
    return _descends(obj, ("sonnet",), "Module")


def awaits_sonnet_initialize(obj: Any) -> bool:
    """Sonnet makes variables in an `_initialize` that runs once."""
    return is_sonnet(obj) and hasattr(obj, "_initialize") and not getattr(obj, "_snt_once", None)


def is_tensorflow(obj: Any, *names: str) -> bool:
    return _descends(obj, ("tensorflow",), *names)


def is_optimizer(obj: Any) -> bool:
    names = ("Optimizer", "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer")
    return _descends(obj, (*KERAS, "sonnet", "tensorflow"), *names)


def defined_by_keras(obj: Any, method: str) -> bool:
    function = getattr(type(obj), method, None)
    return function is None or function.__module__.partition(".")[0] in KERAS
