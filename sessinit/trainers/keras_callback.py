"""The callback for Keras 3 and tf_keras."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from sessinit.core.errors import SessInitError
from sessinit.core.warnings import Warn
from sessinit.loading import deferred, immediate
from sessinit.loading.chain import Chain
from sessinit.report.render import warn
from sessinit.report.report import Report
from sessinit.targets import backends, keras_layers, keras_training


@dataclass
class _History:
    """Where a model's present weights come from. A new callback of the same SessionInit must know it too."""

    inits: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)  # whose callbacks loaded last, in one call
    call: object = None  # the parameters of that call, which all its callbacks share
    steps: int = 0  # the optimizer's step then
    in_fit: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)  # those that took part in training since


_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


class LoadWeights(tf.keras.callbacks.Callback):
    """Loads before the first batch of `evaluate`, `predict`, or a fresh model's `fit`. `report` holds the outcome."""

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
        self._fitted: object = None  # the model whose fit is going on
        self._is_first_epoch = False
        self._undo = contextlib.ExitStack()
        self.report: Report | None = None

    @property
    def _history(self) -> _History:
        return _histories.setdefault(self.model, _History())

    @property
    def _is_fitting(self) -> bool:
        """Keras does not end a fit that raises, so this is asked of the model."""
        return self._fitted is self.model

    def _should_load(self) -> bool:
        history, steps = self._history, keras_training.steps_taken(self.model)
        if self._init in history.inits and (self._is_fitting or self._init in history.in_fit or steps == history.steps):
            return False
        if self._is_fitting and (steps or keras_training.has_initial_epoch(self.model)):
            warn(Warn.ALREADY_TRAINED(steps=steps))
            return False
        if not self._is_fitting and steps != history.steps:
            raise SessInitError(
                "This model has trained, and the callback would replace what it has learnt. To use the callback's "
                "weights, call init(model) in its place. To use the trained ones, leave it out."
            )
        return True

    def _remember(self) -> None:
        history = self._history
        if history.call is not self.params:
            history = _histories[self.model] = _History(call=self.params)
        history.inits.add(self._init)
        history.steps = keras_training.steps_taken(self.model)
        if self._is_fitting:
            history.in_fit.add(self._init)

    def _begin(self, has_its_function: bool = False) -> None:
        """Load now, or leave the chain waiting. `has_its_function`: the call will use the trace that it has."""
        self._waiting = None
        if not self._should_load():
            return
        if has_its_function and keras_layers.has_stale_trace(self.model, "test"):
            raise SessInitError(
                "tf_keras has already traced this evaluate, with constants that the load would change. "
                "Call init(model) before evaluate."
            )
        listed, chain = backends.open_target(self.model).model, self._make_chain()
        may_wait = not has_its_function and not type(self.model.distribute_strategy).__name__.startswith(
            "ParameterServer"
        )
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
                warn(warning)

    def _load_in_first_batch(self, job: str) -> None:
        chain, self._waiting = self._waiting, None
        if chain is None or not self._should_load():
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
        self._fitted, self._is_first_epoch = self.model, True
        try:
            self._begin()
        except BaseException:
            self._fitted = None
            raise

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._undo.close()
        self._load_in_first_batch("train")
        if self._is_first_epoch:
            self._is_first_epoch = False
            # A run that goes on at a later epoch, or from a backup, began with this load in an earlier process.
            is_resumed = epoch or keras_training.has_backup(self.model)
            if self._init in self._history.inits:
                self._history.in_fit.add(self._init)
            elif is_resumed:
                self._remember()

    def on_train_end(self, logs: object = None) -> None:
        self._undo.close()
        self._fitted = None
        if self._waiting:
            self._waiting = None
            raise SessInitError(
                "Nothing was loaded: no epoch was left, and the model is not built. Build it before fit."
            )

    def on_test_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin(has_its_function=not keras_layers.is_keras_3(self.model))
            self._load_in_first_batch("test")

    def on_predict_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin()
            self._load_in_first_batch("predict")
