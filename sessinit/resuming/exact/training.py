"""Saving while a phase trains. Each `on_` method gets a function that passes the event on to the user's callbacks."""

import contextlib
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from sessinit.backends.keras import callback_reach, callback_state, fit_loop, training_state
from sessinit.backends.keras.fit_loop import Model, StepFunction
from sessinit.backends.workers import Team
from sessinit.resuming.exact import state
from sessinit.resuming.exact.batch_draws import BatchDraws
from sessinit.resuming.exact.bookmarks import Bookmarks
from sessinit.resuming.exact.state import Position
from sessinit.resuming.exact.steering import Steering
from sessinit.resuming.exact.store import RunStore
from sessinit.resuming.exact.termination import Termination
from sessinit.sources.saves.marker import Record

Forward = Callable[..., None]
Logs = Any
_POLL_SECONDS = 1.0


class Schedule:
    """When to save. Workers have their own clocks and signals, so they ask each other, about once a second."""

    def __init__(self, every: int | timedelta | None, team: Team) -> None:
        self._every, self._team = every, team
        self._saved_at = self._polled_at = time.monotonic()
        self._interval = self._batches_to_poll = 1

    def is_due(self, at: str, steps: range, is_urgent: bool) -> tuple[bool, bool]:
        """Whether to save, and whether some worker cannot go on until then. `steps`: those that were just taken."""
        now, every = time.monotonic(), self._every
        is_late = isinstance(every, timedelta) and now - self._saved_at >= every.total_seconds()
        if self._team.size > 1:
            is_late, is_urgent = self._poll(at, is_late, is_urgent, now)
        if isinstance(every, int):
            is_late = steps.stop // every > steps.start // every
        return is_late or is_urgent or (every is None and at == "epoch"), is_urgent

    def _poll(self, at: str, is_late: bool, is_urgent: bool, now: float) -> tuple[bool, bool]:
        self._batches_to_poll -= 1
        if self._batches_to_poll > 0 and at == "batch":
            return False, False
        interval = self._interval * 2 if now - self._polled_at < _POLL_SECONDS / 2 else self._interval // 2
        answers = self._team.gather_numbers([is_late, is_urgent, min(max(interval, 1), 64)])
        self._interval = self._batches_to_poll = int(answers[:, 2].min())
        self._polled_at = now
        return bool(answers[:, 0].any()), bool(answers[:, 1].any())

    def restart(self) -> None:
        self._saved_at = time.monotonic()


class Training:
    def __init__(
        self,
        model: Model,
        arguments: Mapping[str, Any],
        call: Record,
        store: RunStore,
        team: Team,
        every: int | timedelta | None,
        step: int,
    ) -> None:
        """`call`: what each save says of this call of `fit`. `step`: how many the earlier phases took."""
        self.model, self.arguments, self.team = model, arguments, team
        self.callbacks: callback_state.CallbackList = None
        self.position = Position("batch", arguments["initial_epoch"], 0, step)
        self.logs: dict[str, Logs] = {"batch": {}, "epoch": {}}  # the last of each
        self.steering, self.bookmarks = Steering(model, arguments), Bookmarks(arguments)
        self.batch_draws = BatchDraws(self.steering, model, arguments)
        self.termination, self.schedule = Termination(), Schedule(every, team)
        self.unsaved: set[str] = set()  # attributes of the user's callbacks that change, and that no save holds
        self.watching = contextlib.ExitStack()  # holds what waits for the next step's iterator
        self.validating = contextlib.ExitStack()  # and what waits for the validation's
        self.first_pass: int | None = None  # how many batches the phase's first epoch had
        self._overwritten: dict[str, np.ndarray] = {}  # by a callback, only because the epoch was the last
        self._is_validation_new = False
        self._call, self._store = call, store
        self._first_values: dict[tuple[int, str], object] = {}
        self._first_variables: set[str] = set()
        self._before_end: dict[str, Any] | None = None
        self.steering.watch(state.held_variables(model, fit_loop.given_callbacks(arguments)))

    @property
    def is_abandoned(self) -> bool:
        """Whether a handler of SIGTERM has stopped the training, which is no end of the phase."""
        return self.termination.was_delivered and bool(self.model.stop_training)

    def handle(self, event: str, forward: Forward, *arguments: Any, **keywords: Any) -> None:
        def recorded(*given: Any, **named: Any) -> None:
            with self.batch_draws.recording(event, [*given, *named.values()]):
                forward(*given, **named)

        if method := getattr(self, event, None):
            method(recorded, *arguments, **keywords)
        else:
            recorded(*arguments, **keywords)

    def on_train_begin(self, forward: Forward, logs: Logs = None) -> None:
        with self.steering.recording("train begin", True):
            forward(logs)
        self._first_values = callback_state.unsaved_values(self.callbacks.callbacks)
        self._first_variables = set(self._held_variables())

    def _held_variables(self) -> dict[str, Any]:
        """Without the seeds and counters that the data moves on, since winding does that again."""
        wound = self.bookmarks.captured
        held = state.held_variables(self.model, self.callbacks.callbacks)
        return {key: variable for key, variable in held.items() if not state.is_wound(variable, wound)}

    def on_epoch_begin(self, forward: Forward, epoch: int, logs: Logs = None) -> None:
        self.position = Position("batch", epoch, 0, self.position.step)
        with self.steering.recording(f"begin {epoch}", self.bookmarks.runs_python):
            forward(epoch, logs)
        self.watching.enter_context(fit_loop.replaced(self.model, "train", self._bookmark_training))
        if self.bookmarks.has_validation:
            self.validating.enter_context(fit_loop.replaced(self.model, "test", self._bookmark_validation))

    def _bookmark_training(self, function: StepFunction, iterator: Any) -> Logs:
        if not self.bookmarks.take(iterator, self.position.epoch, self.position.batch):
            self.watching.close()
        return function(iterator)

    def _bookmark_validation(self, function: StepFunction, iterator: Any) -> Logs:
        if self._is_validation_new:  # and not an evaluation that a callback makes
            self._is_validation_new = False
            self.bookmarks.add_validation(iterator)
        return function(iterator)

    def on_train_batch_end(self, forward: Forward, batch: int, logs: Logs = None) -> None:
        forward(batch, logs)
        _, epoch, before, step, _ = self.position
        # Keras 3 counts the last execution as a whole one, and tf_keras lets a Sequence outgrow its first length.
        length = self.callbacks.params.get("steps") or 0
        done = min(batch + 1, int(length)) if before < length else batch + 1
        self.logs["batch"] = logs
        self.position = Position("batch", epoch, done, step + done - before)
        if not self.model.stop_training:  # or else the epoch's end comes next
            self._save_if_due(range(step, self.position.step))
        if self.model.stop_training:
            self.position = self.position._replace(stopped="batch")

    def on_test_begin(self, forward: Forward, logs: Logs = None) -> None:
        forward(logs)
        self._is_validation_new = True

    def on_epoch_end(self, forward: Forward, epoch: int, logs: Logs = None) -> None:
        self.watching.close()
        self.validating.close()
        self._is_validation_new = False
        self.bookmarks.end_epoch()
        self.first_pass = self.first_pass or self.position.batch
        finalizing = callback_state.finalizing_averages(self.callbacks.callbacks, self._keep_overwritten)
        with self.steering.recording(f"end {epoch}", self.bookmarks.runs_python), finalizing:
            forward(epoch, logs)
        stopped: Literal["", "batch", "epoch"] = self.position.stopped or ("epoch" if self.model.stop_training else "")
        self.logs["epoch"], self.position = logs, self.position._replace(at="epoch", stopped=stopped)
        if not self.is_abandoned:
            if not self._overwritten:  # only the final save, which comes next, can hold those values
                self._save_if_due(range(0))
            self.note_epoch_end()

    def _keep_overwritten(self, finalize: Callable[[], None]) -> None:
        live = state.TrainingState(self.model).variables
        before = {key: training_state.read(variable)[0] for key, variable in live.items()}
        finalize()
        self._overwritten = {
            k: v for k, v in before.items() if v.tobytes() != training_state.read(live[k])[0].tobytes()
        }

    def note_epoch_end(self) -> None:
        """The end of `fit` puts averages or the best weights in place. More epochs go on from before that."""
        if not self.position.stopped and self.position.epoch + 1 >= self.callbacks.params.get("epochs", 0):
            self._before_end = self._capture()
            if self.team.is_chief:
                self._before_end["variables"].update(self._overwritten)

    def on_train_end(self, forward: Forward, logs: Logs = None) -> None:
        forward(self.logs["epoch"])
        if not self.is_abandoned:
            self.position = self.position._replace(at="end")
            self._save()
        with self.team.together():
            self._store.wait()

    def _save_if_due(self, steps: range) -> None:
        is_urgent = self.termination.is_requested or self._store.has_failed
        is_due, is_urgent = self.schedule.is_due(self.position.at, steps, is_urgent)
        if is_due:
            self._save()
        if is_urgent:
            with self.team.together():
                self._store.wait()
            self.termination.deliver()

    def _capture(self) -> dict[str, Any]:
        fit_loop.finish_batch_events(self.callbacks)
        return state.capture(self.model, self.callbacks.callbacks, self._held_variables(), self.steering, self.team)

    def _save(self) -> None:
        with self.team.together():
            self._store.wait()  # so that there is never more than one snapshot
        now = self._capture()
        self.schedule.restart()
        if not self.team.is_chief:
            return
        callbacks, is_final = self.callbacks.callbacks, self.position.at == "end"
        if self.position.finished_epochs < self._call["epochs"] and not self.position.stopped:  # more steps follow
            live = state.TrainingState(self.model).variables.items()
            changing = [key for key, variable in live if variable.trainable or not training_state.is_weight(key)]
            now["variables"].update(training_state.detached({key: now["variables"][key] for key in changing}))
        values = callback_state.unsaved_values(callbacks)
        self.unsaved.update(key[1] for key, value in values.items() if self._first_values.get(key) != value)
        # A restart has nowhere to put the variables that a callback makes as it goes.
        late = {key for key in now["variables"] if key.startswith(callback_reach.HELD)} - self._first_variables
        self.unsaved.update(map(callback_reach.shown, late))
        record = {
            **self._call,
            "position": self.position._asdict(),
            "steps_per_epoch": self.callbacks.params.get("steps") and int(self.callbacks.params["steps"]),
            "first_pass": self.first_pass,
            "data_outline": self.bookmarks.outline,
            "optimizers_now": state.TrainingState(self.model).settings()["optimizers"],
            "unsaved": sorted(self.unsaved),
        }
        others = {"logs": self.logs, "bookmark": self.bookmarks.latest, "before_end": None}
        if is_final and self._before_end:
            others["before_end"] = _sharing(self._before_end, now)
        is_swapped = callback_state.are_averages_swapped(callbacks) and not is_final
        self._store.write(state.snapshot(self.model, record, now, others, is_swapped))


def _sharing(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The earlier state, with the very arrays of the present one where they are equal, so that they are stored once."""
    variables = {
        key: now["variables"][key] if np.array_equal(value, now["variables"].get(key)) else value
        for key, value in earlier["variables"].items()
    }
    return {**earlier, "variables": variables}
