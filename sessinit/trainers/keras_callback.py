"""The callback for Keras 3 and tf_keras `fit`."""

import weakref
from typing import Any

import tensorflow as tf

from sessinit.report.render import logger
from sessinit.targets import backends

# For each SessionInit, the models that it has started. A new callback in a second fit must know too.
_started: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


class LoadWeights(tf.keras.callbacks.Callback):
    """Loads before the first batch of a fresh run. `report` holds the outcome."""

    # What tf_keras asks of a callback, so that this one serves whichever Keras `tf.keras` is not.
    _supports_tf_logs = True
    _chief_worker_only = False

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def __init__(self, init: Any) -> None:
        super().__init__()
        self._init = init
        self._waits_for_build = False
        self.report: Any = None

    def _is_fresh(self) -> bool:
        if self.model in _started.get(self._init, ()):
            return False
        with tf.init_scope():
            steps = int(tf.convert_to_tensor(getattr(getattr(self.model, "optimizer", None), "iterations", 0)))
        if steps or getattr(self.model, "_initial_epoch", None):
            logger.warning("Not loading: this model has already trained for %d steps. init(model) loads anyway.", steps)
            self._remember()
            return False
        return True

    def _remember(self) -> None:
        _started.setdefault(self._init, weakref.WeakSet()).add(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        # A BackupAndRestore before us has shown itself by now; one after us overwrites what we load.
        if not self._is_fresh():
            return
        listed = backends.open_target(self.model).model
        self._waits_for_build = not listed.variables or bool(listed.unbuilt)
        if not self._waits_for_build:
            self.report = self._init.init(self.model)
            self._remember()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        waits, self._waits_for_build = self._waits_for_build, False
        if not waits or not self._is_fresh():
            return
        model, train_function = self.model, self.model.train_function

        # Wrapping the call, rather than spanning two callbacks, closes the block even if the batch fails.
        def first_batch(*args: Any, **kwargs: Any) -> Any:
            model.train_function = train_function
            with self._init.deferred(model) as self.report:
                result = train_function(*args, **kwargs)
            self._remember()
            return result

        vars(first_batch)["loading"] = True
        if type(model.distribute_strategy).__name__.startswith("ParameterServer"):
            self.report = self._init.init(model)  # its steps run elsewhere; init says how to build first
            self._remember()
        else:
            model.train_function = first_batch
