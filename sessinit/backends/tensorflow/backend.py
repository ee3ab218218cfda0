"""The back end for TensorFlow: its variables and sessions, tf_keras, and Keras 3 on it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from sessinit.backends import libraries, variables
from sessinit.backends.target import F, Writer
from sessinit.backends.tensorflow import host_buffers, session
from sessinit.backends.tensorflow.eager import EagerWriter
from sessinit.backends.tensorflow.lazy_initialisers import TensorFlowPlaceholders
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError
from sessinit.core.live import Model, Native, Part

NAME = "tensorflow"
_TIMEOUT_SECONDS = 600


def writer_for(model: Model) -> Writer:
    if not any(map(variables.is_in_graph, variables.first_copies(model))):
        return EagerWriter()
    default = tf.compat.v1.get_default_session()
    if default is None:
        raise SessInitError(
            "These variables belong to a graph, and there is no default session. Pass the session as the "
            "target, or load inside `with sess.as_default():`."
        )
    return session.SessionWriter(default)


def storage_of(inner: tf.Variable) -> tuple[str, tuple[Part, ...]]:
    return variables.dtype_name(inner.dtype), variables.parts_of(inner)


def copy_of(plain: tf.Variable) -> tf.Tensor:
    return plain.read_value()  # shares the buffer until one side changes


def set_value(plain: tf.Variable, tensor: tf.Tensor) -> None:
    with tf.device(plain.device):
        tf.raw_ops.AssignVariableOp(resource=plain.handle, value=tensor)


def to_host(plain: tf.Variable) -> np.ndarray:
    """On the host this copies nothing: TensorFlow copies a buffer that is still held when it next writes to it."""
    tensor = plain.read_value()
    is_float = plain.dtype in (tf.float32, tf.float16, tf.float64)
    if host_buffers.is_local_host(plain.device) and is_float and tensor.shape.rank:
        return np.asarray(memoryview(tensor))
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)


def from_host(plain: tf.Variable, array: np.ndarray) -> None:
    set_value(plain, tf.constant(array, plain.dtype))


def as_tensor(array: np.ndarray) -> tf.Tensor:
    return tf.constant(array)


def as_array(value: Native) -> np.ndarray | None:
    if isinstance(value, tf.RaggedTensor):
        value = value.flat_values
    return np.asarray(value) if isinstance(value, tf.Tensor) and value.dtype != tf.string else None


def reshape(tensor: tf.Tensor, shape: Shape) -> tf.Tensor:
    return tf.reshape(tensor, shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, tf.Tensor)


def is_tracing(arguments: object) -> bool:
    return not tf.executing_eagerly()


@contextlib.contextmanager
def outside_traces(subject: object) -> Iterator[None]:
    raw = session.raw_session(subject)
    with raw.graph.as_default() if raw else tf.init_scope():
        # Within a session's own `with` block, the default graph would capture an eager model's variables.
        is_held_up = not raw and not tf.executing_eagerly() and _is_eager_layer(subject)
        with context.eager_mode() if is_held_up else contextlib.nullcontext():
            yield


def _is_eager_layer(subject: Any) -> bool:
    weights = subject.weights[:1] if libraries.is_layer(subject) and subject.built else []
    return any(not variables.is_in_graph(plain) for weight in weights for plain in variables.plain_variables(weight))


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with context.eager_mode():
            yield
    finally:
        tf.config.run_functions_eagerly(before)


def untraced(function: F) -> F:
    return tf.autograph.experimental.do_not_convert(function)


def forget_traces() -> None:
    pass


def new_placeholders() -> TensorFlowPlaceholders:
    return TensorFlowPlaceholders()


class _Strategy:
    """Only a MultiWorkerMirroredStrategy has several processes that make the same calls."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, extended = strategy, strategy.extended
        self.size: int = extended._num_workers if type(extended).__name__ == "CollectiveAllReduceExtended" else 1
        self.index: int = extended._id_in_cluster if self.size > 1 else 0
        self.replicas: int = strategy.num_replicas_in_sync

    def gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        rows = np.zeros((self.size, len(numbers)), np.int64)
        rows[self.index] = numbers
        local = self.replicas // self.size
        values = self._strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(rows * (replica.replica_id_in_sync_group % local == 0))
        )
        return np.asarray(self._strategy.reduce("SUM", values, axis=None))

    def totals(self, numbers: list[int]) -> list[int]:
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=_TIMEOUT_SECONDS)

        def exchange() -> tf.Tensor:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.constant(numbers, tf.int64), options)

        try:
            results = self._strategy.run(tf.function(exchange, autograph=False))
            return self._strategy.experimental_local_results(results)[0].numpy().tolist()
        except tf.errors.OpError as error:
            raise ConnectionError(error.message) from error


def cluster_of(parts: Sequence[Part], model: Native = None) -> _Strategy | None:
    if model is not None:
        return _Strategy(model.distribute_strategy)
    strategy = next((part.strategy for part in parts if part.strategy), None) if parts else tf.distribute.get_strategy()
    return _Strategy(strategy) if strategy and tf.executing_eagerly() else None
