"""Bookmarks in the data: saved states of `tf.data` iterators, so that winding need not begin at the first epoch.

One is taken as each epoch begins, when a finite pipeline's buffers are still empty. It counts once the state of the
validation data is known for the same epoch.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sessinit.backends.tensorflow import pipelines
from sessinit.backends.tensorflow.pipelines import Pipeline

_TRIES = 8  # an endless pipeline may be between two rounds of its shuffle for the first few batches
_ARGUMENTS = ("x", "validation_data", "batch_size", "validation_batch_size", "validation_split", "shuffle")


class Bookmark(NamedTuple):
    epoch: int
    batch: int
    training: np.ndarray
    validation: np.ndarray | None = None


class Bookmarks:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.outline = [pipelines.outline(arguments.get(name)) for name in _ARGUMENTS]
        self.latest: Bookmark | None = None
        self.pipelines: dict[str, Pipeline] = {}  # "train" and "test", once they are seen
        self.has_validation = arguments.get("validation_data") is not None or bool(arguments.get("validation_split"))
        self._has_steps = bool(arguments.get("steps_per_epoch"))
        self._pending: Bookmark | None = None
        self._iterator: weakref.ref | None = None

    def see(self, job: str, iterator: object) -> bool:
        """Note an iterator. Returns whether it is a new one."""
        if job not in self.pipelines:
            self.pipelines[job] = Pipeline(iterator)
        if job != "train":
            return True
        is_new = self._iterator is None or self._iterator() is not iterator
        self._iterator = weakref.ref(iterator)
        return is_new

    @property
    def runs_python(self) -> bool:
        """True while that is not known."""
        return not self.pipelines or any(pipeline.runs_python for pipeline in self.pipelines.values())

    @property
    def captured(self) -> set[int]:
        """The identities of the variables that the data uses."""
        return {identity for pipeline in self.pipelines.values() for identity in pipeline.captured}

    def take(self, iterator: object, epoch: int, batch: int) -> bool:
        """Called before a training step. Returns whether to call it before the next one too."""
        is_new, pipeline = self.see("train", iterator), self.pipelines["train"]
        self._pending = None
        # Where Keras counts its way through finite data across epochs, that count is state too.
        is_whole = pipeline.is_endless or (is_new and (pipeline.cardinality >= 0 or not self._has_steps))
        if not is_whole or not all(each.can_be_saved for each in self.pipelines.values()):
            return False
        state = pipeline.state(iterator, is_new and not pipeline.is_endless)
        if state is None:
            return pipeline.is_endless and batch < _TRIES
        self._pending = Bookmark(epoch, batch, state)
        # Keras learns an unknown length in its first pass, which a restart must therefore wind through to the end.
        if not self.has_validation and (pipeline.is_endless or pipeline.cardinality >= 0):
            self.end_epoch()
        return False

    def add_validation(self, iterator: object) -> None:
        """Called before the first step of a validation."""
        self.see("test", iterator)
        if self._pending:
            self._pending = self._pending._replace(validation=self.pipelines["test"].state(iterator, True))

    def end_epoch(self) -> None:
        pending, self._pending = self._pending, None
        if pending and (pending.validation is not None or not self.has_validation):
            self.latest = pending
