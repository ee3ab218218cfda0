"""Noticing a new variable just before it is first used.

At its creation a variable is not yet anybody's attribute, so it cannot be matched. By its first use it is.
Every use goes through its handle, so each new variable gets a subclass that reports there, until released.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.framework import ops

from sessinit.targets import variables

_LISTENER = "_sessinit_listener"
_OUTERMOST = 10_000  # before any strategy's creator, so that we see a mirrored variable once, and whole


@functools.cache
def _watched_class(cls: type) -> type:
    def handle(self: tf.Variable) -> tf.Tensor:
        if listener := vars(self).get(_LISTENER):
            listener(self)
        return vars(self)["_handle"]

    def private_handle(self: tf.Variable) -> tf.Tensor:
        # Eager ops fetch this from C, which would crash on an exception. A handle to nothing fails the op instead.
        try:
            return handle(self)
        except BaseException:
            with tf.init_scope():
                return tf.raw_ops.VarHandleOp(dtype=self.dtype, shape=self.shape, shared_name="refused_by_sessinit")

    members = {
        "handle": property(handle),
        "_handle": property(private_handle, lambda self, value: vars(self).update(_handle=value)),
        "__module__": cls.__module__,
    }
    return type(cls)(cls.__name__, (cls,), members)


class Watch:
    """Calls `on_use(variable)` at each use of a variable that was created in the block and not yet released."""

    def __init__(self, on_use: Callable[[tf.Variable], None]) -> None:
        self._on_use = on_use
        self._watched: dict[int, tuple[tf.Variable, type]] = {}
        self._busy = False

    def watches(self, plain: tf.Variable) -> bool:
        return id(plain) in self._watched

    @contextlib.contextmanager
    def creations(self) -> Iterator[None]:
        try:
            with ops.get_default_graph()._variable_creator_scope(self._create, priority=_OUTERMOST):
                yield
        finally:
            self._on_use = lambda _: None  # a trace in progress may still hold the creator
            self._busy = True
            for plain, _ in list(self._watched.values()):
                self.release(plain)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = busy

    def _create(self, next_creator: Callable[..., tf.Variable], **kwargs: object) -> tf.Variable:
        variable = next_creator(**kwargs)
        for plain in variables.plain_variables(variable) if not self._busy and variables.is_variable(variable) else ():
            if id(plain) not in self._watched and "_handle" in vars(plain):
                self._watched[id(plain)] = plain, type(plain)
                vars(plain)[_LISTENER] = self._heard
                plain.__class__ = _watched_class(plain.__class__)
        return variable

    @tf.autograph.experimental.do_not_convert
    def _heard(self, plain: tf.Variable) -> None:
        if not self._busy:
            with self.paused():
                self._on_use(plain)

    def release(self, plain: tf.Variable) -> None:
        if watched := self._watched.pop(id(plain), None):
            plain.__class__ = watched[1]
            vars(plain).pop(_LISTENER, None)
