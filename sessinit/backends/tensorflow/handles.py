"""Hearing of a variable's use, just before it happens.

Every use goes through its handle, so a watched variable has a subclass that reports there. TensorFlow has no public
way to do that.
"""

import functools
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

_LISTENER = "_sessinit_listener"


@functools.cache
def _watched_class(cls: type) -> type:
    def handle(self: tf.Variable) -> tf.Tensor:
        if listener := vars(self).get(_LISTENER):
            listener(self)
        return unwatched(self)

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


def unwatched(plain: tf.Variable) -> tf.Tensor:
    return vars(plain)["_handle"]


def can_watch(plain: tf.Variable) -> bool:
    return "_handle" in vars(plain) and _LISTENER not in vars(plain)


def watch(plain: tf.Variable, listener: Callable[[tf.Variable], None]) -> None:
    vars(plain)[_LISTENER] = listener
    plain.__class__ = _watched_class(plain.__class__)


def release(plain: tf.Variable) -> None:
    if vars(plain).pop(_LISTENER, None):
        plain.__class__ = plain.__class__.__base__


@functools.cache
def works() -> bool:
    """Whether, in this TensorFlow, reading, writing and computing are all heard of."""
    heard: list[tf.Variable] = []
    with tf.init_scope():
        probe = ResourceVariable([0.0])
        if not can_watch(probe):
            return False
        watch(probe, heard.append)
        for use in (probe.numpy, lambda: probe.assign([1.0]), lambda: tf.raw_ops.Identity(input=probe)):
            heard.clear()
            use()
            if not heard:
                return False
    return True
