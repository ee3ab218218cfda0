"""Writing to TensorFlow's variables eagerly, wherever they live."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.gen_resource_variable_ops import assign_variable_op

from sessinit.backends import fast_paths, variables
from sessinit.backends.target import Buffer, Writer
from sessinit.backends.tensorflow import host_buffers
from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.live import Part, Variable

_HOST = "/device:CPU:0"
_STRIP_BYTES = 8 << 20
_DIRECT_FROM = 1 << 15  # elements; below this, copying is quicker than another op


class EagerWriter(Writer):
    def obstacle(self, variable: Variable) -> str:
        return "a variant cannot be assigned from a file" if variable.dtype == dtypes.VARIANT else ""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        worthwhile = in_place and math.prod(shape) >= _DIRECT_FROM
        if worthwhile and (own := host_buffers.memory_of(part.copies[0], shape)):
            return Buffer(part, own[1], own[0])
        return Buffer(part, np.empty(shape, dtypes.to_numpy(dtype)))

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        # All values first: for small ones, TensorFlow takes a third longer if it makes and assigns them by turns.
        adopts = _adopts_arrays(fast_paths.allowed())
        values = [_value_of(buffer, adopts) for buffer in batch]
        # Values start on the host, so they must be copied even where the program forbids silent copies.
        with context.device_policy(context.DEVICE_PLACEMENT_SILENT):
            for index, value in enumerate(values):
                touching(index)
                _assign(batch[index].part, value)
        context.async_wait()  # or every batch for another device would wait in memory for its turn

    def read(self, variable: Variable) -> np.ndarray:
        return _assembled(variable, _pieces(variable))

    def snapshot(self, variable: Variable) -> Callable[[], np.ndarray]:
        pieces = _pieces(variable)
        if len(pieces) == len(pieces[0]) == 1:
            return pieces[0][0].numpy
        return functools.partial(_assembled, variable, pieces)


def _pieces(variable: Variable) -> list[list[tf.Tensor]]:
    return [[copy.read_value() for copy in part.copies[: None if part.summed else 1]] for part in variable.parts]


def _assembled(variable: Variable, pieces: list[list[tf.Tensor]]) -> np.ndarray:
    return variables.assemble(variable, [list(map(np.asarray, copies)) for copies in pieces])


def with_dtype_of(variable: tf.Variable, array: np.ndarray) -> np.ndarray:
    """TensorFlow tells its quantised integers from plain ones by NumPy dtypes of its own."""
    is_quantised = array.dtype.kind in "iu" and variable.dtype.is_quantized
    return array.view(variable.dtype.as_numpy_dtype) if is_quantised else array


def _value_of(buffer: Buffer, adopts: bool) -> tf.Tensor | np.ndarray:
    """An op also takes an array, which only costs it a fixed time. `tf.constant` would copy it, though it is ours."""
    if buffer.tensor is not None:
        return buffer.tensor
    array = with_dtype_of(buffer.part.copies[0], buffer.array)
    return EagerTensor(array, _HOST) if adopts and array.size < _DIRECT_FROM else array


@functools.cache
def _adopts_arrays(allowed: bool) -> bool:
    try:
        return allowed and float(EagerTensor(np.array(2, "f4"), _HOST)) == 2
    except (TypeError, ValueError, RuntimeError):
        return False


def _assign(part: Part, value: tf.Tensor | np.ndarray) -> None:
    """Each op runs on its variable's device by itself."""
    first, replicas = part.copies[0], part.copies[1:]
    if isinstance(value, np.ndarray) and not replicas and _is_large_and_remote(first, value):
        _send_in_strips(first, value)
        return
    # A sum stays exact, integers included, when one copy holds it all.
    others = np.zeros(value.shape, first.dtype.as_numpy_dtype) if part.summed else value
    assign_variable_op(first.handle, value if part.has_first else others)
    for replica in replicas:
        assign_variable_op(replica.handle, others)


def _is_large_and_remote(variable: tf.Variable, array: np.ndarray) -> bool:
    device = variable.device
    if array.nbytes <= 2 * _STRIP_BYTES or device.startswith("/job:localhost/") or "/device:CPU:" not in device:
        return False
    return bool(variable.shape == array.shape and tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def _send_in_strips(variable: tf.Variable, array: np.ndarray) -> None:
    """A message to another process is copied several times on its way, so each is kept small."""
    rows = max(1, _STRIP_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=variable.handle, begin=[start], end=[start + rows], strides=[1], value=array[start : start + rows]
        )
        context.async_wait()
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)  # which the partial writes turned on
