"""Arrays that look into a variable's own memory, so that a file can be read straight into it.

Most of a stock loader's time goes into touching fresh memory, and this touches none. All unusual buffer handling
is here. Wherever it is not known to be safe, `memory_of` returns None and the caller assigns a new tensor.
"""

import ctypes
import functools
import types

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from sessinit.backends import fast_paths
from sessinit.core import dtypes
from sessinit.core.entries import Shape

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "int8", "uint8")


def is_local_host(device: str) -> bool:
    return device.startswith("/job:localhost/") and "/device:CPU:" in device


def memory_of(variable: tf.Variable, shape: Shape) -> tuple[tf.Tensor, np.ndarray] | None:
    """The variable's tensor, and a writable array over it that keeps it alive."""
    if variable.dtype.name not in _DTYPES or not shape or 0 in shape or not is_local_host(variable.device):
        return None
    with tf.device(variable.device):
        if not is_available() or not tf.raw_ops.VarIsInitializedOp(resource=variable.handle):
            return None
        if (
            tuple(tf.raw_ops.VariableShape(input=variable.handle).numpy()) != shape
        ):  # what it holds, not what it declares
            return None
        return _unshared(variable)


def is_available() -> bool:
    # A debugging check such as enable_check_numerics would look at the old values, which are of no concern.
    return fast_paths.allowed() and not fast_paths.is_forked() and not context.context().op_callbacks and _works()


def _unshared(variable: tf.Variable) -> tuple[tf.Tensor, np.ndarray]:
    # Snapshots and other variables may share the buffer. Any sparse access, even of no rows, makes TensorFlow
    # give the variable a buffer of its own if it has not; the second op ends the sparse mode that this begins.
    tf.raw_ops.ResourceGather(resource=variable.handle, indices=np.zeros(0, np.int64), dtype=variable.dtype)
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    tensor = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    view = tensor._numpy()
    memory = (ctypes.c_uint8 * view.nbytes).from_address(view.ctypes.data)  # `view` may be marked read-only
    vars(memory)["owner"] = view, tensor
    return tensor, np.frombuffer(memory, dtypes.to_numpy(variable.dtype.name)).reshape(view.shape)


@functools.cache
def _works() -> bool:
    """Whether, in this TensorFlow, a write reaches the variable and spares an earlier snapshot."""
    try:
        with tf.device("/job:localhost/device:CPU:0"):  # elsewhere the write would go to a copy
            handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[64], shared_name="sessinit_probe")
            snapshot = tf.fill([64], 1.0)
            tf.raw_ops.AssignVariableOp(resource=handle, value=snapshot)
            _unshared(types.SimpleNamespace(handle=handle, dtype=tf.float32))[1][:] = 2
            now = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
        return bool((snapshot.numpy() == 1).all() and (now.numpy() == 2).all())
    except (AttributeError, tf.errors.OpError):
        return False
