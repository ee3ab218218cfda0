"""Putting off Keras's initialisers on JAX and PyTorch, where a placeholder holds zeros."""

import contextlib
import contextvars
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

import keras

from sessinit.backends import fast_paths, frameworks
from sessinit.backends.placeholders import Initialiser, Placeholders, has_settled_seed
from sessinit.core.live import Native

Listener = Callable[[], None]
_METHOD = "_initialize_with_initializer"
# A back end's own method makes the sharded variables, and leaves the rest to this class.
_BASE: Native = keras.Variable.__mro__[-2]
_ORIGINAL: Native = vars(_BASE).get(_METHOD)
_current: contextvars.ContextVar["KerasPlaceholders | None"] = contextvars.ContextVar("placeholders", default=None)
_open_blocks: set[object] = set()  # of all threads
_patching = threading.Lock()


def is_available() -> bool:
    return fast_paths.allowed() and _ORIGINAL is not None and not getattr(keras.config, "is_nnx_enabled", bool)()


class KerasPlaceholders(Placeholders):
    def _watch(self, variable: Native, listener: Listener) -> None:
        """Have each use of the variable's values call the listener first, until `_release`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def creations(self) -> Iterator[None]:
        if not is_available():
            yield
            return
        token = _current.set(self)
        with _patching:
            _open_blocks.add(self)
            setattr(_BASE, _METHOD, _initialise_or_put_off)
        try:
            yield
        finally:
            _current.reset(token)
            with _patching:
                _open_blocks.remove(self)
                if not _open_blocks:
                    setattr(_BASE, _METHOD, _ORIGINAL)

    def create(self, variable: Native, initialiser: Native) -> None:
        is_put_off = has_settled_seed(initialiser) and getattr(variable, "_layout", None) is None
        _ORIGINAL(variable, keras.initializers.Zeros() if is_put_off else initialiser)
        self._made[id(variable)] = variable
        if is_put_off:
            # The model's code may go on to change the initialiser for its next layer.
            later = functools.partial(copy.copy(initialiser), variable.shape, dtype=variable._dtype)
            self._skipped[id(variable)] = weakref.ref(variable), later
            # The listener keeps the variable alive, since on PyTorch the model may hold only its Parameter.
            self._watch(variable, functools.partial(self._fill, variable))

    def _initialise(self, variable: Native, initialiser: Initialiser) -> None:
        self._release(variable)
        backend, device = frameworks.of(variable), variable._value.device
        with (
            backend.outside_traces(variable),
            keras.device(str(device) if backend.NAME == frameworks.TORCH else device),
        ):
            backend.set_value(variable, keras.ops.convert_to_tensor(initialiser(), variable._dtype))


def _initialise_or_put_off(variable: Native, initialiser: Native) -> None:
    if placeholders := _current.get():
        placeholders.create(variable, initialiser)
    else:
        _ORIGINAL(variable, initialiser)
