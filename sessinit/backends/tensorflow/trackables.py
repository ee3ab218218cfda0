"""TensorFlow's objects that save and restore themselves: tables, dataset iterators and PythonState."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from sessinit.core.errors import SessInitError
from sessinit.core.live import Variable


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

    def dump(self) -> dict[str, np.ndarray]:
        tensors = {key: tf.convert_to_tensor(value) for key, value in self._obj._serialize_to_tensors().items()}
        is_readable = all(tensor.dtype != tf.variant for tensor in tensors.values())  # unlike an iterator's state
        return {key: np.asarray(tensor.numpy()) for key, tensor in tensors.items()} if is_readable else {}


def _tensor(value: np.ndarray, is_variant: bool) -> tf.Tensor:
    if not is_variant:
        return tf.constant(value)
    proto = tf.make_tensor_proto([], tf.float32)
    proto.dtype = tf.variant.as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
    for item in value.flat:
        proto.variant_val.add().ParseFromString(item)
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)
