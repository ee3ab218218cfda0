"""Leading a restarted `fit` to its saved position.

Keras's own loop runs, so it treats the data exactly as it did the first time. Until the position is reached, its
steps only take their batches, and the user's callbacks hear nothing. Then the state is given back, and `Training`
takes over.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from sessinit.backends.keras import fit_loop
from sessinit.backends.keras.dry_run import DryRun
from sessinit.backends.keras.fit_loop import StepFunction
from sessinit.backends.tensorflow import pipelines
from sessinit.core.errors import SessInitError, file_error
from sessinit.resuming.exact.bookmarks import Bookmark
from sessinit.resuming.exact.state import Position, Restorer
from sessinit.resuming.exact.store import Save
from sessinit.resuming.exact.training import Forward, Logs, Training

_OTHER_DATA = "Give it the data and batch size that it had, or pass rewind_data=False to start the data afresh."


class Rewinding:
    def __init__(
        self,
        training: Training,
        save: Save,
        position: Position,
        restorer: Restorer,
        rewinds_data: bool,
        on_arrival: Callable[[set[str]], None],
    ) -> None:
        """`on_arrival` is told the stateful random operations that the steps have."""
        self._training, self._model, arguments = training, training.model, training.arguments
        self._save, self._goal, self._restorer, self._on_arrival = save, position, restorer, on_arrival
        self.callbacks: Any = None
        self.has_arrived = False
        self._dry_run = DryRun(self._model)
        is_last = position.finished_epochs >= arguments["epochs"]
        self._is_over = position.at == "end" or bool(position.stopped) or is_last
        self.winds = rewinds_data and not (self._is_over and fit_loop.has_only_arrays(arguments))
        self.bookmark = self._usable_bookmark(arguments)
        training.first_pass = save.record.get("first_pass")
        self._teaching_epoch = None
        if self.winds:
            self.first_epoch = self.bookmark.epoch if self.bookmark else arguments["initial_epoch"]
            is_learned = training.first_pass and not save.record["steps_per_epoch"]
            if is_learned and self.first_epoch > arguments["initial_epoch"]:
                # Keras takes an unknown length from its first pass. An epoch of idle steps tells it that again.
                self._teaching_epoch = self.first_epoch = self.first_epoch - 1
        else:
            self.first_epoch = position.epoch if self._is_over else position.finished_epochs
        self._epoch, self._batch, self._validated = self.first_epoch, 0, False
        self._is_verbose = arguments.get("verbose", "auto") != 0
        self._forwards: dict[str, Forward] = {}  # of the events that were held back
        self._generators_before: dict[str, Any] = {}
        self._progress: Any = None
        self.cleanup = contextlib.ExitStack()

        training.logs = save.decode(save.record["logs"])
        training.unsaved = set(save.record["unsaved"])
        training.bookmarks.latest = self.bookmark
        training.steering.history = restorer.generators["history"]
        if self.winds:
            training.steering.replay("start")

    def _usable_bookmark(self, arguments: Mapping[str, Any]) -> Bookmark | None:
        record = self._save.record
        if not self.winds or not record["bookmark"] or record["data_outline"] != self._training.bookmarks.outline:
            return None
        bookmark = Bookmark(*self._save.decode(record["bookmark"]))
        # tf_keras makes one dataset of arrays for all epochs, whose number may have changed.
        is_of_arrays = fit_loop.has_only_arrays(arguments) and bookmark.epoch == arguments["initial_epoch"]
        return None if is_of_arrays else bookmark

    def handle(self, event: str, forward: Forward, *arguments: Any, **keywords: Any) -> None:
        if self.has_arrived:
            self._training.handle(event, forward, *arguments, **keywords)
        else:
            self._forwards[event] = forward
            key = self._training.batch_draws.key(event, [*arguments, *keywords.values()])
            if self.winds:
                self._training.steering.replay(key)
            if method := getattr(self, event, None):
                method(*arguments, **keywords)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._training.callbacks = self.callbacks
        then, now = self._save.record["steps_per_epoch"], self.callbacks.params.get("steps")
        if self.winds and not self._is_over and then != now:
            cause = f"was saved with {then or 'unknown'} batches in an epoch, and there are now {now or 'unknown'}"
            raise file_error(self._save.path, cause, _OTHER_DATA)
        if self._goal.at != "end":
            history = dict(self._training.steering.history)
            self._training.on_train_begin(self._forwards["on_train_begin"], logs)
            self._training.steering.history = history
        self._training.steering.replay("train begin")
        total = now and (self._goal.epoch - self.first_epoch) * now + self._goal.batch
        is_shown = self.winds and self._is_verbose
        bar = tqdm(
            total=total, desc="Winding the data forward", unit="batch", leave=False, delay=1, disable=not is_shown
        )
        self._progress = self.cleanup.enter_context(bar)
        self.cleanup.enter_context(fit_loop.replaced(self._model, "train", self._training_step))
        self.cleanup.enter_context(fit_loop.replaced(self._model, "test", self._validation_step))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._batch = epoch, 0
        self._training.steering.replay(f"begin {epoch}")
        self._generators_before = self._training.steering.get()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batch = batch

    def _training_step(self, function: StepFunction, iterator: Any) -> Logs:
        self._training.termination.deliver()  # there is nothing new to save
        self._training.bookmarks.see("train", iterator)
        bookmark = self.bookmark
        if not self.winds:
            self._dry_run.peek(function, iterator)
            if self._epoch > self._goal.epoch:
                return self._begin_next_epoch(iterator)
        elif self._epoch == self._teaching_epoch:
            if self._batch == self._training.first_pass:
                raise StopIteration
            if not self._batch:  # tracing builds the metrics, which Keras reads as the epoch ends
                self._dry_run.consume("train", function, iterator)
        elif bookmark is None or (self._epoch, self._batch) >= (bookmark.epoch, bookmark.batch):
            if bookmark and (self._epoch, self._batch) == (bookmark.epoch, bookmark.batch):
                pipelines.restore(iterator, bookmark.training)
            self._dry_run.consume("train", function, iterator)
        return self._training.logs["batch"]

    def _begin_next_epoch(self, iterator: Any) -> Logs:
        """Only the first step could make the variables, so the epoch begins for the callbacks within that step."""
        self._arrive()
        self._model.reset_metrics()
        self._training.on_epoch_begin(self._forwards["on_epoch_begin"], self._epoch)
        self._training.watching.close()  # this iterator has begun, so it is too late for a bookmark
        self._forwards["on_train_batch_begin"](0)
        return fit_loop.train_step(self._model, self._dry_run.rest_of(iterator))

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._progress.update(batch + 1 - self._batch)
        is_there = self._epoch == self._goal.epoch and batch + 1 >= self._goal.batch
        if self._goal.at == "batch" and is_there:
            self._arrive(functools.partial(self._forwards["on_epoch_begin"], self._epoch))
            if not self.winds:
                self._training.watching.enter_context(fit_loop.replaced(self._model, "train", self._first_real_step))
        elif (self._is_over and not self.winds) or (self._goal.stopped == "batch" and is_there):
            self._model.stop_training = True

    def _first_real_step(self, function: StepFunction, iterator: Any) -> Logs:
        self._training.watching.close()
        return function(self._dry_run.rest_of(iterator))

    def _validation_step(self, function: StepFunction, iterator: Any) -> Logs:
        self._training.bookmarks.see("test", iterator)
        bookmark = self.bookmark
        if bookmark and bookmark.validation is not None and self._epoch >= bookmark.epoch and not self._validated:
            pipelines.restore(iterator, bookmark.validation)
            self._validated = True
        self._dry_run.consume("test", function, iterator)
        return {}

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._training.steering.replay(f"end {epoch}")
        if epoch < self._goal.epoch:
            return
        if self._goal.at == "batch":
            raise self._too_short()
        if self._goal.at == "epoch":
            self._arrive()
            self._training.note_epoch_end()
        self._model.stop_training = self._is_over

    def on_train_end(self, logs: Logs = None) -> None:
        if self._goal.at != "end":
            raise self._too_short()
        self._arrive()
        self._model.stop_training = bool(self._goal.stopped)

    def _too_short(self) -> SessInitError:
        cause = (
            f"was saved after batch {self._goal.batch} of epoch {self._goal.epoch + 1}, which the data does not reach"
        )
        return file_error(self._save.path, cause, _OTHER_DATA)

    def _arrive(self, begin_epoch: Callable[[], None] | None = None) -> None:
        """Give back the saved state, and hand over to `Training`.

        `begin_epoch`: tells the callbacks of an epoch that is under way. What they change for it is undone.
        """
        self.cleanup.close()
        training, restorer = self._training, self._restorer
        restorer.check(is_built=True)
        restorer.restore_constants()
        generators = restorer.generators["now"]
        if self.winds and training.bookmarks.runs_python:
            # The data reads ahead on a thread. What it draws from is right as it is, and was ahead when it was saved.
            in_use = training.steering.changed_since(self._generators_before)
            generators = {name: state for name, state in generators.items() if name not in in_use}
        self._restore()
        if begin_epoch:
            redrawn = training.steering.history.get(f"begin {self._epoch}", {})
            generators = {
                name: state for name, state in training.steering.get().items() if name in redrawn
            } | generators
            begin_epoch()
            self._restore()
        training.steering.set(generators)
        training.position = self._goal
        training.schedule.restart()
        self.has_arrived = True
        self._on_arrival(self._dry_run.random_operations)

    def _restore(self) -> None:
        self._restorer.restore_variables(self._training.bookmarks.captured if self.winds else set())
        self._restorer.restore_callbacks(self.callbacks.callbacks, is_running=self._goal.at != "end")
