"""Building a model without the random values that a load would overwrite.

A variable starts as a placeholder. It gets its initialiser's values when anything uses it, or when the load has left
it alone. So only initialisers that give the same values at any time are put off.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from sessinit.backends import libraries
from sessinit.core.live import Native

Initialiser = Callable[[], Native]


class Placeholders:
    """The record of one build. A back end says how its variables are made, watched and filled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._skipped: dict[int, tuple[weakref.ref, Initialiser]] = {}
        self._made: weakref.WeakValueDictionary[int, Native] = weakref.WeakValueDictionary()

    def creations(self) -> AbstractContextManager[None]:
        """In the block, this thread's new variables are placeholders where that is safe."""
        raise NotImplementedError

    def _release(self, variable: Native) -> None:
        """Stop watching the variable."""
        raise NotImplementedError

    def _initialise(self, variable: Native, initialiser: Initialiser) -> None:
        raise NotImplementedError

    def has_made(self, variables: Iterable[Native]) -> bool:
        return all(id(variable) in self._made for variable in variables)

    def _fill(self, variable: Native) -> None:
        with self._lock:
            if skipped := self._skipped.get(id(variable)):
                self._initialise(variable, skipped[1])
                del self._skipped[id(variable)]
            self._release(variable)

    def overwriting(self, variables: Iterable[Native]) -> None:
        """The load is about to write these whole, which is no use of them."""
        for variable in variables:
            if id(variable) in self._skipped:
                self._release(variable)

    def finish(self, written: Iterable[Native]) -> None:
        for variable in written:
            self._skipped.pop(id(variable), None)
        for reference, _ in list(self._skipped.values()):
            if (variable := reference()) is not None:
                self._fill(variable)


def is_keras_own(initialiser: object) -> bool:
    library, _, module = type(initialiser).__module__.partition(".")
    return library in libraries.KERAS and "initializers" in module


def has_settled_seed(initialiser: object) -> bool:
    """Whether it is one of Keras 3's own random initialisers, with a number for its seed."""
    return is_keras_own(initialiser) and isinstance(getattr(initialiser, "seed", None), int)
