"""Objects that take stored values through code of their own."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from sessinit.core.errors import SessInitError
from sessinit.core.live import ASSETS, Variable
from sessinit.targets import libraries, snapshot
from sessinit.targets.protocols import KerasLayer


def has_own_state(obj: object) -> bool:
    """Tables, dataset iterators and PythonState."""
    method = getattr(type(obj), "_serialize_to_tensors", None)
    return method is not None and method is not tf.__internal__.tracking.Trackable._serialize_to_tensors


class StateLoader:
    def __init__(self, obj: tf.__internal__.tracking.Trackable) -> None:
        self._obj = obj

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        before = self._obj._serialize_to_tensors()
        tensors = {}
        for key, present in before.items():
            # The stored name is the attribute's with the key's suffix: "table-keys" for "-keys".
            stored = [name for name in values if name.endswith(key)]
            if len(stored) != 1:
                raise SessInitError(f"the file has {', '.join(values)} for it, and it needs {', '.join(before)}")
            tensors[key] = _tensor(values[stored[0]], tf.convert_to_tensor(present).dtype == tf.variant)
        try:
            self._obj._restore_from_tensors(tensors)
        finally:
            if trial:
                self._obj._restore_from_tensors({key: tf.convert_to_tensor(v) for key, v in before.items()})


def _tensor(value: np.ndarray, is_variant: bool) -> tf.Tensor:
    if not is_variant:
        return tf.constant(value)
    proto = tf.make_tensor_proto([], tf.float32)
    proto.dtype = tf.variant.as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
    for item in value.flat:
        proto.variant_val.add().ParseFromString(item)
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)


def loads_itself(layer: KerasLayer) -> bool:
    """Whether the layer's entries in a Keras file are anything but its variables in order."""
    custom = not all(libraries.defined_by_keras(layer, m) for m in ("load_own_variables", "save_own_variables"))
    altered = getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None)
    return bool(custom or altered or libraries.is_keras(layer, "IndexLookup", "TextVectorization", "Discretization"))


class LayerLoader:
    def __init__(self, layer: KerasLayer) -> None:
        self._layer = layer

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        spared = (copy for variable in spare for part in variable.parts for copy in part.copies)
        with snapshot.everything_kept(self._layer) if trial else snapshot.values_kept(spared):
            self._layer.load_own_variables(dict(values))


def has_assets(layer: KerasLayer) -> bool:
    """Whether a .keras file holds files for it. A vocabulary that it was given is a part of its config."""
    if libraries.is_keras(layer, "TextVectorization") or vars(layer).get("input_vocabulary") is not None:
        return False
    return callable(getattr(type(layer), "load_assets", None)) and not libraries.is_keras(layer, "Model")


class AssetLoader:
    def __init__(self, layer: KerasLayer) -> None:
        self._layer = layer

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        # A layer may read its files later, so they stay for as long as it lives.
        folder = tempfile.mkdtemp(prefix="sessinit-")
        remove = weakref.finalize(self._layer, shutil.rmtree, folder, ignore_errors=True)
        own = {key.removeprefix("vars/"): value for key, value in values.items() if key.startswith("vars/")}
        for key in (key for key in values if key.startswith(ASSETS + "/")):
            path = Path(folder, key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(values[key].tobytes())
        with snapshot.everything_kept(self._layer) if trial else contextlib.nullcontext():
            if trial and own and loads_itself(self._layer):  # a vocabulary needs the weights of its words first
                self._layer.load_own_variables(own)
            self._layer.load_assets(str(Path(folder, ASSETS)))
        if trial:
            remove()
