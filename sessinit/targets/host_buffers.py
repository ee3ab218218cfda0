"""Arrays that look into a tensor's own memory, so that a file can be read straight into a variable's next value.

Memory that TensorFlow did not allocate would only postpone a copy to the first update. All unusual buffer
handling is here, and wherever it is not known to work, `writable_tensor` returns None and the caller copies.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from sessinit.core import dtypes
from sessinit.core.stored import Shape

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "int8", "uint8")


def is_local_host(device: str) -> bool:
    return device.startswith("/job:localhost/") and "/device:CPU:" in device


def writable_tensor(device: str, shape: Shape, dtype: str) -> tuple[Any, np.ndarray] | None:
    """A new, uninitialised tensor, and an array over its memory that keeps it alive."""
    if dtype not in _DTYPES or not math.prod(shape) or not is_local_host(device) or not _views_work():
        return None
    return _allocate(device, shape, dtype)


def _allocate(device: str, shape: Shape, dtype: str) -> tuple[Any, np.ndarray]:
    with tf.device(device):
        tensor = tf.raw_ops.Empty(shape=shape, dtype=dtype)
    size = math.prod(shape) * dtypes.itemsize(dtype)
    # The array that _numpy() gives holds a reference to the buffer, which would force a copy at the first update.
    memory: Any = (ctypes.c_uint8 * size).from_address(tensor._numpy().ctypes.data)
    memory.owner = tensor
    return tensor, np.frombuffer(memory, dtypes.to_numpy(dtype)).reshape(shape)


@functools.cache
def _views_work() -> bool:
    """Whether this TensorFlow's _numpy() shows the tensor's memory rather than a copy."""
    try:
        with tf.device("/job:localhost/device:CPU:0"):
            tensor = tf.raw_ops.Empty(shape=[64], dtype=tf.float32)
        return bool(np.shares_memory(tensor._numpy(), tensor._numpy()))
    except (AttributeError, tf.errors.OpError):
        return False
