"""The callback for Keras 3 and tf_keras."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from sessinit.backends import frameworks, kinds
from sessinit.backends.keras import callback_state, layer_internals
from sessinit.backends.keras import training as keras_training
from sessinit.core.errors import SessInitError, file_error
from sessinit.core.warnings import Warn
from sessinit.loading import immediate
from sessinit.loading.chain import Chain
from sessinit.report.render import warn
from sessinit.report.report import Report
from sessinit.resuming import checkpoint_callbacks
from sessinit.resuming.checkpoint_callbacks import USE_FIT, FitCall
from sessinit.sources import files


@dataclass
class _History:
    """Where a model's present weights come from. A new callback of the same SessionInit must know it too."""

    inits: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)  # whose callbacks loaded last, in one call
    call: object = None  # the parameters of that call, which all its callbacks share
    steps: int = 0  # the optimizer's step then
    in_fit: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)  # those that took part in training since


@dataclass
class _RunInProgress:
    """The last `fit` of a model that looked into a run folder."""

    folder: str
    optimizer: weakref.ref
    has_resumed: bool
    has_ended: bool = False


_runs: weakref.WeakKeyDictionary[object, _RunInProgress] = weakref.WeakKeyDictionary()
_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


class LoadWeights(keras_training.callback_class()):  # type: ignore[misc]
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

    def _begin(self, job: str, has_its_function: bool = False) -> None:
        """Load now, or leave the chain waiting. `has_its_function`: the call will use the trace that it has."""
        self._waiting = None
        chain = self._chain_to_load()
        if chain is None:
            return
        if has_its_function and layer_internals.has_stale_trace(self.model, "test"):
            raise SessInitError(
                "tf_keras has already traced this evaluate, with constants that the load would change. "
                "Call init(model) before evaluate."
            )
        listed = kinds.open_target(self.model).model
        may_wait = not has_its_function and keras_training.can_load_in_first_batch(self.model, job)
        # Steps that run elsewhere cannot be waited for. Then the load says how to build first.
        if (listed.variables and not listed.unbuilt) or chain.builds_the_model or not may_wait:
            self.report, chain = immediate.load_newest(chain, lambda: self._placed(self._make_chain()), self.model)
            self._remember()
        else:
            self._waiting = chain
        if chain.resumed and self._is_fitting:
            self._undo.enter_context(keras_training.starting_at(self.model, chain.resumed.epoch or 0))

    def _chain_to_load(self) -> Chain | None:
        if not self._is_fitting or keras_training.has_initial_epoch(self.model):
            return self._make_chain() if self._should_load() else None
        last = _runs.get(self.model)
        is_same_optimizer = last is not None and last.optimizer() is self.model.optimizer
        if last and last.has_ended and is_same_optimizer and self._init in self._history.inits:
            return None
        chain = self._make_chain()
        if chain.run is None:
            return chain if chain.faults or self._should_load() else None
        folder = files.anchored(chain.run.folder)
        if last and last.folder == folder and not is_same_optimizer:
            if last.has_resumed:
                raise checkpoint_callbacks.another_phase(chain.run.folder)
            warn(Warn.RESTART_REFUSED(cause="its saves do not say which phase they are of", way_out=USE_FIT))
            return None
        chain = self._placed(chain)
        _runs[self.model] = _RunInProgress(folder, weakref.ref(self.model.optimizer or self.model), bool(chain.resumed))
        return chain if chain.resumed or self._should_load() else None

    def _placed(self, chain: Chain) -> Chain:
        """The chain with the epoch at which this fit goes on. It raises if the fit would do harm to the run."""
        run = chain.run
        if run is None or not self._is_fitting:
            return chain
        callbacks = getattr(callback_state.calling_list(), "callbacks", [])
        epochs = keras_training.given_initial_epoch(self.model), self.params.get("epochs") or 1
        fit = FitCall(callbacks, *epochs, self.params.get("steps"), keras_training.has_loss_scale(self.model))
        if run.save is None:
            checkpoint_callbacks.require_nothing_overwritten(run.folder, callbacks, run.cut_off)
            chain.warnings += checkpoint_callbacks.foreseen_refusals(fit)
            return chain
        if run.is_own:
            raise file_error(run.save.path, "was written by run.fit, and only that can go on from it", USE_FIT)
        epoch, warning = checkpoint_callbacks.next_epoch(run.save, fit)
        chain.warnings += filter(None, [warning])
        chain.notes += checkpoint_callbacks.not_resumed(fit)
        chain.run = replace(run, save=replace(run.save, epoch=epoch))
        return chain

    def _load_in_first_batch(self, job: str) -> None:
        chain, self._waiting = self._waiting, None
        if chain is None or not (chain.resumed or self._should_load()):
            return
        model, function = self.model, getattr(self.model, f"{job}_function")

        # Wrapping the call, rather than spanning two callbacks, closes the block even if the batch fails.
        def first_batch(*arguments: Any, **keywords: object) -> object:
            setattr(model, f"{job}_function", function)
            if frameworks.name_of(model) == frameworks.TENSORFLOW:
                from sessinit.loading import deferred

                with deferred.restore_on_creation(chain, model) as self.report:
                    result = function(*arguments, **keywords)
            else:
                keras_training.build_on(model, arguments[0][0])
                self.report = immediate.load(chain, model, assign=True)
                result = function(*arguments, **keywords)
            self._remember()
            return result

        vars(first_batch)["loading"] = True
        setattr(model, f"{job}_function", first_batch)

    def on_train_begin(self, logs: object = None) -> None:
        # A BackupAndRestore before us has shown itself by now; one after us overwrites what we load.
        self._fitted, self._is_first_epoch = self.model, True
        try:
            self._begin("train")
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
        if self.model in _runs:
            _runs[self.model].has_ended = True
        if self._waiting:
            self._waiting = None
            raise SessInitError(
                "Nothing was loaded: no epoch was left, and the model is not built. Build it before fit."
            )

    def on_test_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin("test", has_its_function=not layer_internals.is_keras_3(self.model))
            self._load_in_first_batch("test")

    def on_predict_begin(self, logs: object = None) -> None:
        if not self._is_fitting:
            self._begin("predict")
            self._load_in_first_batch("predict")
