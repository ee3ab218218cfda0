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

ToTensor = Callable[[np.ndarray, tf.DType], tf.Tensor]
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
        by_device: dict[str, list[int]] = {}
        for index, buffer in enumerate(batch):
            by_device.setdefault(buffer.part.copies[0].device, []).append(index)
        # Values start on the host, so they must be copied even where the program forbids silent copies.
        with context.device_policy(context.DEVICE_PLACEMENT_SILENT):
            for device, indices in by_device.items():
                to_tensor = _tensor_maker(device)
                with tf.device(device):
                    for index in indices:
                        touching(index)
                        _assign(batch[index], device, to_tensor)
        if not all(map(host_buffers.is_local_host, by_device)):
            context.async_wait()  # or every batch would wait in memory for its turn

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


def _assign(buffer: Buffer, device: str, to_tensor: ToTensor) -> None:
    part = buffer.part
    first = part.copies[0]
    if len(part.copies) == 1 and _is_large_and_remote(first, buffer.array, device):
        _send_in_strips(first, buffer.array, to_tensor)
        return
    value = buffer.tensor if buffer.tensor is not None else to_tensor(buffer.array, first.dtype)
    # A sum stays exact, integers included, when one copy holds it all.
    others = to_tensor(np.zeros_like(buffer.array), first.dtype) if part.summed else value
    assign_variable_op(first.handle, value if part.has_first else others)
    for copy in part.copies[1:]:
        with tf.device(copy.device):
            assign_variable_op(copy.handle, others)


def _is_large_and_remote(variable: tf.Variable, array: np.ndarray, device: str) -> bool:
    if array.nbytes <= 2 * _STRIP_BYTES or device.startswith("/job:localhost/") or "/device:CPU:" not in device:
        return False
    return bool(variable.shape == array.shape and tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def _send_in_strips(variable: tf.Variable, array: np.ndarray, to_tensor: ToTensor) -> None:
    """A message to another process is copied several times on its way, so each is kept small."""
    rows = max(1, _STRIP_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        strip = to_tensor(array[start : start + rows], variable.dtype)
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=variable.handle, begin=[start], end=[start + rows], strides=[1], value=strip
        )
        context.async_wait()
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)  # which the partial writes turned on


def _tensor_maker(device: str) -> ToTensor:
    adopts = host_buffers.is_local_host(device) and _adopts_arrays(fast_paths.allowed())

    def to_tensor(array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
        if dtype.is_quantized:
            array = array.view(dtype.as_numpy_dtype)
        if adopts:
            return EagerTensor(array, device, dtype.as_datatype_enum)  # tf.constant would copy it, and it is ours
        with tf.device("/device:CPU:0" if device.startswith("/job:localhost/") else None):
            return tf.constant(array, dtype)

    return to_tensor


@functools.cache
def _adopts_arrays(allowed: bool) -> bool:
    try:
        return allowed and float(EagerTensor(np.array(2, "f4"), "/device:CPU:0", tf.float32.as_datatype_enum)) == 2
    except (TypeError, ValueError, RuntimeError):
        return False
