"""The callback for Keras 3 and tf_keras."""

import contextlib
import weakref
from collections.abc import Callable

import tensorflow as tf

from sessinit.loading import deferred, immediate
from sessinit.loading.chain import Chain
from sessinit.report.render import logger
from sessinit.report.report import Report
from sessinit.targets import backends, keras_layers, keras_training

# For each SessionInit, the models that it has started. A new callback in a second fit must know too.
_started: weakref.WeakKeyDictionary[object, weakref.WeakSet[object]] = weakref.WeakKeyDictionary()


class LoadWeights(tf.keras.callbacks.Callback):
    """Loads before a fresh model's first batch, in `fit`, `evaluate` or `predict`. `report` holds the outcome."""

    # What tf_keras asks of a callback, so that this one serves whichever Keras `tf.keras` is not.
    _supports_tf_logs = True
    _chief_worker_only = False

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def __init__(self, init: object, make_chain: Callable[[], Chain]) -> None:
        super().__init__()
        self._init, self._make_chain = init, make_chain
        self._waiting: Chain | None = None  # for the first batch to build the model
        self._is_fitting = False
        self._undo = contextlib.ExitStack()
        self.report: Report | None = None

    def _is_fresh(self) -> bool:
        if self.model in _started.get(self._init, ()):
            return False
        steps = keras_training.steps_taken(self.model)
        if steps or (self._is_fitting and keras_training.has_initial_epoch(self.model)):
            logger.warning("Not loading: this model has already trained for %d steps. init(model) loads anyway.", steps)
            self._remember()
            return False
        return True

    def _remember(self) -> None:
        _started.setdefault(self._init, weakref.WeakSet()).add(self.model)

    def _begin(self, may_wait: bool = True) -> None:
        """Load now, or leave the chain waiting."""
        self._waiting = None
        if not self._is_fresh():
            return
        listed, chain = backends.open_target(self.model).model, self._make_chain()
        may_wait &= not type(self.model.distribute_strategy).__name__.startswith("ParameterServer")
        # Steps that run elsewhere cannot be waited for. Then the load says how to build first.
        if (listed.variables and not listed.unbuilt) or chain.builds_the_model or not may_wait:
            self.report, chain = immediate.load_newest(chain, self._make_chain, self.model)
            self._remember()
        else:
            self._waiting = chain
        if chain.resumed and self._is_fitting:
            skips_steps = keras_training.has_loss_scale(self.model)
            epoch, warning = chain.resumed.next_epoch(self.params.get("steps"), skips_steps)
            self._undo.enter_context(keras_training.starting_at(self.model, epoch))
            chain.warnings += filter(None, [warning])
            if warning and self.report:
                self.report.warnings.append(warning)
                logger.warning("%s", warning)

    def _load_in_first_batch(self, job: str) -> None:
        chain, self._waiting = self._waiting, None
        if chain is None or not self._is_fresh():
            return
        model, function = self.model, getattr(self.model, f"{job}_function")

        # Wrapping the call, rather than spanning two callbacks, closes the block even if the batch fails.
        def first_batch(*arguments: object, **keywords: object) -> object:
            setattr(model, f"{job}_function", function)
            with deferred.restore_on_creation(chain, model) as self.report:
                result = function(*arguments, **keywords)
            self._remember()
            return result

        vars(first_batch)["loading"] = True
        setattr(model, f"{job}_function", first_batch)

    def on_train_begin(self, logs: object = None) -> None:
        # A BackupAndRestore before us has shown itself by now; one after us overwrites what we load.
        self._is_fitting = True
        self._begin()

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._undo.close()
        self._load_in_first_batch("train")

    def on_train_end(self, logs: object = None) -> None:
        self._undo.close()
        self._is_fitting = False
        if self._waiting:
            self._waiting = None
            logger.warning("Nothing was loaded: no epoch was left, and the model is not built. Build it before fit.")

    def on_test_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin(may_wait=keras_layers.is_keras_3(self.model))  # tf_keras has already taken its function
            self._load_in_first_batch("test")

    def on_predict_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin()
            self._load_in_first_batch("predict")
