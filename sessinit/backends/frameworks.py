"""Finding the back end that an object runs on. A back end's module, and so its framework, is imported on first use."""

import importlib
import sys
from typing import cast

from sessinit.backends import libraries
from sessinit.backends.target import Backend
from sessinit.core.errors import SessInitError

TENSORFLOW, JAX, TORCH = "tensorflow", "jax", "torch"


def named(name: str) -> Backend:
    if name not in (TENSORFLOW, JAX, TORCH):
        raise SessInitError(
            f"Keras runs on {name}, which is not supported. Set KERAS_BACKEND=tensorflow, jax or torch."
        )
    module = f"sessinit.backends.{name}.backend"
    return cast(Backend, sys.modules.get(module) or importlib.import_module(module))


def of_keras() -> str:
    """The name of the back end that Keras has been imported with, or ""."""
    keras = sys.modules.get("keras")
    return str(keras.backend.backend()) if keras else ""


def name_of(obj: object) -> str:
    """The name of the back end of a model, a variable, an optimizer or a session, or "" for any other object."""
    if libraries.is_tensorflow(obj, "Trackable", "PartitionedVariable", "SessionInterface"):
        return TENSORFLOW
    if hasattr(obj, "_tf_sess") or hasattr(obj, "_sess"):  # the wrappers of a monitored session
        return TENSORFLOW if sys.modules.get(TENSORFLOW) else ""
    return of_keras() if libraries.is_keras(obj, "Layer", "Variable", "KerasVariable", "BaseOptimizer") else ""


def of(obj: object) -> Backend:
    """The object's back end. For a list or a dict it is that of Keras, if that is imported, or else TensorFlow."""
    return named(name_of(obj) or of_keras() or TENSORFLOW)


def of_tensor(value: object) -> Backend:
    return named(TENSORFLOW if libraries.is_tensorflow(value, "Tensor", "RaggedTensor") else of_keras() or TENSORFLOW)


def in_use() -> Backend | None:
    """The back end that a model is likely to be made on, if the program has imported any."""
    name = of_keras() or (TENSORFLOW if sys.modules.get(TENSORFLOW) else "")
    return named(name) if name else None


def require_tensorflow(obj: object, feature: str, way_out: str) -> None:
    if (name := name_of(obj) or of_keras() or TENSORFLOW) != TENSORFLOW:
        raise SessInitError(f"{feature} exists only on TensorFlow, and Keras runs on {name}. {way_out}")


def require_installed(feature: str) -> None:
    try:
        importlib.import_module(TENSORFLOW)
    except ImportError as error:
        raise SessInitError(f"{feature} exists only on TensorFlow, which is missing: pip install tensorflow") from error
