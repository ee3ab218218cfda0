"""Noticing a new variable just before it is first used.

At its creation a variable is not yet anybody's attribute, so it cannot be matched. By its first use it is.
"""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.framework import ops

from sessinit.backends.tensorflow import handles, variables

_OUTERMOST = 10_000  # before any strategy's creator, so that we see a mirrored variable once, and whole


class Watch:
    """Calls `on_use(variable)` at each use of a variable that was created in the block and not yet released."""

    def __init__(self, on_use: Callable[[tf.Variable], None]) -> None:
        self._on_use = on_use
        self._watched: dict[int, tf.Variable] = {}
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
            for plain in list(self._watched.values()):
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
            if handles.can_watch(plain):
                self._watched[id(plain)] = plain
                handles.watch(plain, self._heard)
        return variable

    @tf.autograph.experimental.do_not_convert
    def _heard(self, plain: tf.Variable) -> None:
        if not self._busy:
            with self.paused():
                self._on_use(plain)

    def release(self, plain: tf.Variable) -> None:
        if self._watched.pop(id(plain), None) is not None:
            handles.release(plain)
