"""One call of `AutoResume.fit`: find its save, see that it is the same call, and run it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sessinit.backends import frameworks, libraries
from sessinit.backends.keras import callback_state, fit_loop
from sessinit.backends.keras.fit_loop import Model
from sessinit.backends.keras.training_state import TrainingState
from sessinit.backends.workers import Team
from sessinit.core.errors import SessInitError, file_error, require, some
from sessinit.core.warnings import WarningText
from sessinit.report import render
from sessinit.report.outcome import Resumed
from sessinit.report.report import Report
from sessinit.resuming import checkpoint_callbacks
from sessinit.resuming.exact import batch_draws
from sessinit.resuming.exact.rewinding import Rewinding
from sessinit.resuming.exact.state import NEW_FOLDER, Position, Restorer
from sessinit.resuming.exact.store import Choice, RunStore, Save
from sessinit.resuming.exact.training import Training
from sessinit.sources import save_order
from sessinit.sources.saves.marker import Record


@dataclass
class Phase:
    folder: str
    number: int
    step: int  # how many the earlier phases took
    save_every: int | timedelta | None
    keep: int | None
    rewind_data: bool
    start_afresh: Callable[[Model], list[object]]  # loads, or returns the callbacks that will
    announce: Callable[[Report], None]

    def run(self, model: Model, arguments: dict[str, Any]) -> tuple[Any, int | None]:
        """Returns the History, and the run's number of steps if the phase has come to its end."""
        callbacks = fit_loop.given_callbacks(arguments)
        _require_sound_call(arguments, callbacks)
        team, store = Team(model), RunStore(self.folder, self.keep)
        call = {
            "backend": frameworks.name_of(model),
            "keras": fit_loop.version(model),
            "replicas": team.replicas,
            "phase": self.number,
            "initial_epoch": int(arguments["initial_epoch"]),
            "epochs": int(arguments["epochs"]),
            "settings": TrainingState(model).settings(),
        }
        with contextlib.ExitStack() as stack:
            with team.together():
                if team.is_chief:
                    stack.enter_context(store.writable())
            with team.together():
                choice = store.choose(self.number)
                if choice.save:
                    stack.enter_context(choice.save.source)
                self._require_same_call(choice, call)
                if team.is_chief and not store.has_begun:
                    _require_nothing_to_lose(self.folder, callbacks)
            _require_one_choice(self.folder, choice, team)
            first = self.start_afresh(model) if self.number == 1 and not choice.save else []
            with team.together():
                if team.is_chief:
                    store.remove_leftovers()
                    if not choice.save:
                        self._begin_logs(store, callbacks)
            if choice.save:
                call["settings"] = choice.save.record["settings"]
            training = Training(model, arguments, call, store, team, self.save_every, self.step)
            stack.enter_context(training.termination.held_back())
            stack.callback(store.wait_quietly)
            stack.enter_context(training.watching)
            stack.enter_context(training.validating)
            if choice.save:
                rewinding = self._rewinding(training, choice.save, choice.warnings)
                stack.enter_context(rewinding.cleanup)
                history = fit_loop.fit(model, {**arguments, "initial_epoch": rewinding.first_epoch}, rewinding, [])
            else:
                for warning in choice.warnings:
                    render.warn(warning)
                history = fit_loop.fit(model, arguments, training, first)
        return history, training.position.step if training.position.at == "end" else None

    def _begin_logs(self, store: RunStore, callbacks: list[Any]) -> None:
        """A start that was killed before its first save may have added rows to a log."""
        loggers = {str(c.filename): c for c in callback_state.of_kind(callbacks, "CSVLogger") if c.append}
        logs = {name: callback_state.read_log(logger) for name, logger in loggers.items()}
        sizes = store.at_first_start(self.number, {name: len(log) for name, log in logs.items()})
        for name in logs.keys() & sizes.keys():
            callback_state.write_log(loggers[name], logs[name][: sizes[name]])

    def _require_same_call(self, choice: Choice, call: Record) -> None:
        save = choice.save
        if choice.has_later_phase and (save is None or save.record["position"]["at"] != "end"):
            cause = f"has saves of later phases, and no sound final save of phase {self.number}"
            raise file_error(self.folder, cause, "Restore that save from a backup, or move the later ones away.")
        if save is None:
            return
        if save.record["backend"] != call["backend"]:
            cause = f"was saved by Keras on {save.record['backend']}, and cannot be resumed on {call['backend']}"
            raise file_error(save.path, cause, f"Set KERAS_BACKEND={save.record['backend']}. {NEW_FOLDER}")
        if differences := list(_differences(save.record, call, choice.has_later_phase)):
            cause = f"this call of fit is not the run's phase {self.number}: {some(differences, 3)}"
            way_out = f"Make the same calls of fit, in the same order and on the same model. {NEW_FOLDER}"
            raise file_error(save.path, cause, way_out)

    def _rewinding(self, training: Training, save: Save, warnings: list[WarningText]) -> Rewinding:
        position, state = Position(**save.record["position"]), save.record["state"]
        if save.record["before_end"] and training.arguments["epochs"] > position.finished_epochs:
            position, state = position._replace(at="epoch"), save.record["before_end"]
        if self.rewind_data:
            batch_draws.require_repeatable(save.path, (worker["history"] for worker in state["generators"]))
        restorer = Restorer(training.model, save, state, training.team)
        restorer.check(is_built=False)
        restorer.restore_constants()

        def report_arrival(random_operations: set[str]) -> None:
            path = save.source.path
            report = Report(warnings=warnings, resumed=Resumed(path, position.finished_epochs, position.step))
            restorer.describe(report)
            report.notes.append(f"Resumed from {path}.")
            if position.at == "end":
                report.notes.append(f"Phase {self.number} is finished, and trains no more.")
            else:
                for cause in self._sources_of_chance(training, save, restorer, random_operations):
                    report.notes.append(f"The run may differ from an uninterrupted one: {cause}.")
            save.source.close()  # so that it can be rotated away
            self.announce(report)
            render.log(report)

        return Rewinding(training, save, position, restorer, self.rewind_data, report_arrival)

    def _sources_of_chance(self, training: Training, save: Save, restorer: Restorer, ops: set[str]) -> Iterator[str]:
        callbacks = training.callbacks.callbacks
        yield from fit_loop.sources_of_chance(training.model, training.arguments)
        if ops:
            yield (
                f"the model has stateful random operations ({some(sorted(ops))}), as tf_keras's dropout does, "
                "and no save can hold their state"
            )
        if not self.rewind_data:
            yield "rewind_data=False starts the data afresh"
        elif any(pipeline.has_unseeded_shuffle for pipeline in training.bookmarks.pipelines.values()):
            yield "the dataset is shuffled without a seed"
        if save.record["replicas"] != training.team.replicas:
            yield f"it was saved with {save.record['replicas']} replicas, and has {training.team.replicas}"
        yield from training.steering.sources_of_chance(callbacks)
        if training.unsaved:
            yield f"{some(sorted(training.unsaved))} start again, for lack of get_state() and set_state()"
        if new := restorer.new_callbacks(callbacks):
            yield f"the save has no state for the callbacks {some(new)}"


def _require_sound_call(arguments: Mapping[str, Any], callbacks: list[Any]) -> None:
    first, epochs = arguments["initial_epoch"], arguments["epochs"]
    require(first < epochs, f"fit would train nothing, with initial_epoch={first} and epochs={epochs}. Raise epochs.")
    for callback in callbacks:
        is_ours = type(callback).__module__.startswith("sessinit.trainers")
        if is_ours or libraries.is_keras(callback, "BackupAndRestore"):
            raise SessInitError(
                f"fit loads and resumes by itself, and the callback {type(callback).__name__} would undo that. "
                "Leave it out, and give the weights for a fresh start as otherwise=."
            )
    callback_state.with_state(callbacks)  # raises for half of the protocol


def _require_nothing_to_lose(folder: str, callbacks: list[Any]) -> None:
    if names := [name.text for name in save_order.list_saves(folder).series]:
        cause = f"holds saves that AutoResume.fit did not write, and which lack a run's position: {some(names)}"
        raise file_error(folder, cause, f"Go on from them with as_callback(). {NEW_FOLDER}")
    checkpoint_callbacks.require_nothing_overwritten(folder, callbacks)


def _require_one_choice(folder: str, choice: Choice, team: Team) -> None:
    mine = [choice.save.number, choice.save.record["position"]["step"]] if choice.save else [0, 0]
    if (team.gather_numbers(mine) != mine).any():
        raise file_error(folder, "the workers do not see the same newest save", "Give them one shared folder.")


def _differences(saved: Record, call: Record, has_later_phase: bool) -> Iterator[str]:
    position = Position(**saved["position"])
    if saved["keras"].partition(".")[0] != call["keras"].partition(".")[0]:
        yield f"it ran on Keras {saved['keras']}, and this is {call['keras']}"
    if saved["initial_epoch"] != call["initial_epoch"]:
        yield f"its initial_epoch was {saved['initial_epoch']} and is {call['initial_epoch']}"
    if call["epochs"] <= position.epoch:
        yield f"it has reached epoch {position.epoch + 1}, and epochs is {call['epochs']}"
    elif has_later_phase and not position.stopped and call["epochs"] != saved["epochs"]:
        yield f"it had {saved['epochs']} epochs, and only the last phase can have more"
    then, now = saved["settings"], call["settings"]
    yield from _changed_settings("the model's layer", then["layers"], now["layers"])
    yield from _changed_settings("the model's weight", then["weights"], now["weights"])
    # After an exception, the same process may call again with the rate that a callback has set.
    if list(_changed_settings("", saved["optimizers_now"], now["optimizers"])):
        yield from _changed_settings("the optimizer", then["optimizers"], now["optimizers"])


def _changed_settings(what: str, then: Record, now: Record) -> Iterator[str]:
    """Only what both have. Keras adds settings over time, and what is absent shows among the variables."""
    for key in then.keys() & now.keys():
        for name, value in then[key].items():
            if now[key].get(name, value) != value:
                label = now[key].get("name") or key.removeprefix("model/")
                yield f"{what} '{label}' had {name}={value} and has {now[key][name]}"
