"""Noticing a new variable just before it is first used, and finding the module that it belongs to.

At its creation a variable is not yet anybody's attribute, so it cannot be matched. By its first use it is.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf
from tensorflow.python.framework import ops

from sessinit.backends import libraries, variables
from sessinit.backends.keras import layer_internals
from sessinit.backends.target import Target
from sessinit.backends.tensorflow import handles
from sessinit.core.errors import require
from sessinit.core.live import Layer, Module

_OUTERMOST = 10_000  # before any strategy's creator, so that we see a mirrored variable once, and whole


class Watch:
    """Calls `on_use(variable)` at each use of a variable that was created in the block and not yet released."""

    def __init__(self, on_use: Callable[[tf.Variable], None]) -> None:
        require(handles.works(), "deferred() does not work with this TensorFlow. Build the model, then call init().")
        self._on_use = on_use
        self._modules: deque[tuple[Module, object]] = deque()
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
        if not self._busy and variables.is_variable(variable):
            for plain in filter(handles.can_watch, variables.plain_variables(variable)):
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

    def look_within(self, target: Target) -> None:
        """Note the target's innermost unbuilt modules, for `owner_of`."""
        unbuilt = target.model.unbuilt
        outer = {node for node in unbuilt if isinstance(node, Layer) and any(n in unbuilt for n in node.inner_layers())}
        inner = (node for node in unbuilt if node not in outer and node is not target.model.root)
        self._modules = deque((node, target.objects[node]) for node in inner)

    def owner_of(self, plain: tf.Variable) -> Module | None:
        """The module that has made this new variable."""
        # Layers are mostly built in the order of their listing, so the search goes on from the last one found.
        for _ in range(len(self._modules)):
            node, module = self._modules[0]
            if any(copy is plain for held in _variables_in(module) for copy in variables.plain_variables(held)):
                return node
            self._modules.rotate(-1)
        return None


def _variables_in(module: object) -> Iterable[tf.Variable]:
    if libraries.is_layer(module):
        held = (v for layer in module._flatten_layers() for v in layer_internals.own_variables(layer))  # type: ignore[attr-defined]
    else:
        held = (value for value in vars(module).values() if variables.is_variable(value))
    return (variable for variable in held if variables.unwrap(variable) is not None)
