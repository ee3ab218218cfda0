"""Putting off Keras's initialisers on TensorFlow, where a placeholder has memory that nobody has written."""

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context

from sessinit.backends import fast_paths, libraries
from sessinit.backends.placeholders import Initialiser, Placeholders, has_settled_seed, is_keras_own
from sessinit.backends.tensorflow import handles

_DTYPES = (tf.float16, tf.float32, tf.float64)


class TensorFlowPlaceholders(Placeholders):
    @contextlib.contextmanager
    def creations(self) -> Iterator[None]:
        with tf.variable_creator_scope(self._create) if is_available() else contextlib.nullcontext():
            yield

    def _create(self, next_creator: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        variable = self._make(next_creator, arguments)
        self._made[id(variable)] = variable
        return variable

    def _make(self, next_creator: Callable[..., tf.Variable], arguments: dict[str, object]) -> tf.Variable:
        found = _repeatable(arguments.get("initial_value")) if tf.executing_eagerly() else None
        if found is None or tf.distribute.has_strategy():
            return next_creator(**arguments)
        initialiser, shape, dtype = found.run, tf.TensorShape(found.shape), tf.as_dtype(arguments["dtype"])
        blank = tf.raw_ops.Empty(shape=shape.as_list(), dtype=dtype) if dtype in _DTYPES else tf.zeros(shape, dtype)
        variable = next_creator(**{**arguments, "initial_value": blank})
        if handles.can_watch(variable):
            self._skipped[id(variable)] = weakref.ref(variable), initialiser
            handles.watch(variable, self._on_use)
        else:
            variable.assign(initialiser())
        return variable

    @tf.autograph.experimental.do_not_convert
    def _on_use(self, variable: tf.Variable) -> None:
        # Both generations of Keras find shapes in a graph of this name, which never runs.
        graph = "" if tf.executing_eagerly() else getattr(tf.compat.v1.get_default_graph(), "name", "")
        if not graph.endswith("scratch_graph"):
            self._fill(variable)

    def _release(self, variable: tf.Variable) -> None:
        handles.release(variable)

    def _initialise(self, variable: tf.Variable, initialiser: Initialiser) -> None:
        handle = handles.unwatched(variable)
        with tf.init_scope(), context.eager_mode(), tf.device(handle.device):  # an export has no eager scope around it
            tf.raw_ops.AssignVariableOp(resource=handle, value=initialiser())


def is_available() -> bool:
    # A creator that runs after ours, as a strategy's does, would get the placeholder to work on.
    others = getattr(tf.compat.v1.get_default_graph(), "_variable_creator_stack", True)
    is_checked = context.context().op_callbacks  # a debugging check would see the memory that nobody has written
    return fast_paths.allowed() and not is_checked and tf.executing_eagerly() and not others and handles.works()


class _Repeatable(NamedTuple):
    run: Initialiser
    shape: Sequence[int]


def _repeatable(given: object) -> _Repeatable | None:
    """`given`, if it is the call of one of Keras's own random initialisers, whose seed is settled by now."""
    if isinstance(given, functools.partial) and is_keras_own(given.func) and given.args:  # Keras 2
        generator = getattr(given.func, "_random_generator", None)
        if getattr(generator, "_rng_type", "") != "stateless" or generator is None:
            return None
        generator.make_seed_for_stateless_op()  # it draws its seed at its first call, and later draws must not shift
        return _Repeatable(functools.partial(copy.copy(given.func), *given.args, **given.keywords), given.args[0])
    if inspect.isfunction(given) and given.__module__.startswith("keras."):
        cells = zip(given.__code__.co_freevars, given.__closure__ or (), strict=True)
        known = {name: cell.cell_contents for name, cell in cells}
        if has_settled_seed(known.get("initializer")) and libraries.is_keras_variable(known.get("self")):
            # The model's code may go on to change the initialiser for its next layer.
            own = {**known, "initializer": copy.copy(known["initializer"])}
            closure = tuple(map(types.CellType, own.values()))
            return _Repeatable(
                types.FunctionType(given.__code__, given.__globals__, closure=closure), known["self"].shape
            )
    return None
