"""What a save holds of a job, and giving that back."""

import contextlib
import json
import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np

from sessinit.backends import kinds as backends
from sessinit.backends.keras import callback_reach, callback_state, layer_internals, training_state
from sessinit.backends.keras.fit_loop import Model
from sessinit.backends.keras.training_state import TrainingState
from sessinit.backends.workers import Team
from sessinit.core import roles
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.live import State
from sessinit.derived import live_models
from sessinit.report.outcome import Loaded, SourceUse
from sessinit.report.report import Report
from sessinit.resuming.exact.steering import Steering
from sessinit.resuming.exact.store import Save, Snapshot
from sessinit.sources.saves import contents, values
from sessinit.sources.saves.marker import Record

NEW_FOLDER = "To start from its weights, use a new folder with otherwise=SmartInit(this folder)."


class Position(NamedTuple):
    at: Literal["batch", "epoch", "end"]  # after the end of a batch, of an epoch, or of the phase
    epoch: int  # counted from 0, as callbacks see it
    batch: int  # how many of that epoch's batches are done
    step: int  # how many batches the run has trained on, in all its phases
    stopped: Literal["", "batch", "epoch"] = ""  # at whose end a callback stopped the training

    @property
    def finished_epochs(self) -> int:
        return self.epoch + (self.at != "batch")


def held_variables(model: Model, callbacks: list[Any]) -> dict[str, Any]:
    return callback_reach.held_variables(callbacks, TrainingState(model).variables.values())


def is_wound(variable: Any, captured: Collection[int]) -> bool:
    """Whether it is a seed or counter that the dataset changes, so that winding the data restores it."""
    return training_state.identity(variable) in captured and "int" in training_state.shape_and_dtype(variable)[1]


def capture(model: Model, callbacks: list[Any], held: dict[str, Any], steering: Steering, team: Team) -> dict[str, Any]:
    """All that changes as the job trains. `held`: the callbacks' variables. Only the chief's result is whole."""
    live = {**TrainingState(model).variables, **held}
    by_replica = {
        key: np.stack(training_state.read(v)) for key, v in live.items() if training_state.differs_by_replica(v)
    }
    replicas = _of_all_workers(by_replica, team)
    own = json.dumps({"now": steering.get(), "history": steering.history})
    workers = [json.loads(each) for each in team.gather(own.encode())]
    if not team.is_chief:
        return {}
    return {
        "variables": {
            key: training_state.combined(variable, replicas[key])
            if key in replicas
            else training_state.read(variable)[0]
            for key, variable in live.items()
        },
        "replicas": replicas,
        "generators": workers,
        "callbacks": {key: callback_state.get_state(c) for key, c in callback_state.with_state(callbacks).items()},
    }


def _of_all_workers(arrays: dict[str, np.ndarray], team: Team) -> dict[str, np.ndarray]:
    if team.size == 1:
        return arrays
    gathered, start = team.gather(b"".join(array.tobytes() for array in arrays.values())), 0
    whole = {}
    for key, array in arrays.items():
        pieces = [np.frombuffer(data, array.dtype, array.size, start).reshape(array.shape) for data in gathered]
        whole[key] = np.concatenate(pieces)
        start += array.nbytes
    return whole


def snapshot(
    model: Model, record: Record, state: dict[str, Any], others: dict[str, Any], is_swapped: bool = False
) -> Snapshot:
    """`others`: further values for the record. `is_swapped`: the weights and their averages have changed places."""
    encoder = values.Encoder()
    keys = {training_state.identity(variable): key for key, variable in TrainingState(model).variables.items()}
    target = backends.open_target(backends.WithOptimizer(model))
    source, entries = live_models.of_target(target, model, with_state=True)
    with source:
        partners = {**target.model.averages, **{w: a for a, w in target.model.averages.items()}} if is_swapped else {}
        for variable, entry in entries.items():
            key = keys.get(partners.get(variable, variable).identity)
            array = state["variables"][key] if key else source.read(entry.name)
            if values.is_storable(array):
                encoder.store(array, entry.name)
        described = contents.describe(source, encoder)
    tables = [_dump(table) for table in training_state.tables(target.model)]
    target.model.let_go()
    parts = {"state": state, "tables": tables, **others}
    encoded = {name: _encoded(part, name, encoder) for name, part in parts.items()}
    return Snapshot({**record, "model": described, **encoded}, encoder.arrays)


def _encoded(part: Any, name: str, encoder: values.Encoder) -> Any:
    """A state keeps its keys as those of a JSON object, so that each value can be read by itself."""
    if not isinstance(part, dict) or "variables" not in part:
        return encoder.encode(part, name)
    kinds = ("variables", "replicas", "callbacks")
    each = {kind: {key: encoder.encode(v, f"{name}/{key}") for key, v in part[kind].items()} for kind in kinds}
    return {**each, "generators": part["generators"]}


def _dump(table: State) -> dict[str, np.ndarray]:
    return table.loader.dump() if table.loader else {}


class Restorer:
    def __init__(self, model: Model, save: Save, state: Record, team: Team) -> None:
        self._model, self._save, self._state, self._team = model, save, state, team
        self._shapes = {
            name: (tuple(tensor["shape"]), tensor["dtype"])
            for part in save.record["tensors"].values()
            for name, tensor in part.items()
        }
        self._wound: Collection[int] = ()
        self.generators = state["generators"][team.index % len(state["generators"])]

    def check(self, is_built: bool) -> None:
        """`is_built`: the training step has been traced, so every variable must exist by now."""
        saved, live = self._state["variables"], TrainingState(self._model).variables
        # Metrics and optimizers get their places among the keys only as they are built.
        live = {
            k: v for k, v in live.items() if training_state.is_weight(k) or (is_built and not k.startswith("global/"))
        }
        differences = []
        for key, variable in live.items():
            shape, dtype = training_state.shape_and_dtype(variable)
            then = self._shapes.get(saved[key].get("tensor")) if key in saved else None
            if key not in saved:
                differences.append(f"it has no value for {_shown(variable)}")
            elif then and shape is not None and None not in shape and then != (shape, dtype):
                differences.append(f"{_shown(variable)} was {then[1]} {then[0]} and is {dtype} {shape}")
        if is_built:
            # Metrics start again with each epoch, and some are made only by validation.
            absent = [
                key for key in saved if key not in live and not key.startswith(("global/", training_state.METRICS))
            ]
            differences += [f"the model has no variable for {saved[key].get('tensor', key)}" for key in absent]
        if differences:
            way_out = f"Build and compile the model as it was saved. {NEW_FOLDER}"
            raise file_error(self._save.path, f"is of another model: {some(differences, 3)}", way_out)

    def restore_constants(self) -> None:
        """Give back what traces hold as constants: vocabularies, and the statistics of Normalization."""
        state, is_stale = TrainingState(self._model), self._restore_tables()
        for layer, keys in state.layers_with_constants():
            saved = {key: self._value(key) for key in keys}
            if not all(np.array_equal(training_state.read(state.variables[key])[0], saved[key]) for key in keys):
                for key, value in saved.items():
                    training_state.assign(state.variables[key], value)
                layer.finalize_state()
                is_stale = True
        if is_stale:
            layer_internals.retrace([self._model])

    def _restore_tables(self) -> bool:
        listed = backends.open_target(backends.WithOptimizer(self._model)).model
        with contextlib.ExitStack() as stack:
            stack.callback(listed.let_go)
            tables, saved = training_state.tables(listed), self._save.decode(self._save.record["tables"])
            if len(tables) != len(saved):
                if listed.unbuilt:
                    return False
                cause = f"is of another model: it has {len(saved)} vocabularies and tables, and not {len(tables)}"
                raise file_error(self._save.path, cause, NEW_FOLDER)
            changed = [(t, v) for t, v in zip(tables, saved, strict=True) if v and not _are_equal(_dump(t), v)]
            for trial in (True, False):
                for table, stored in changed:
                    assert table.loader
                    try:
                        table.loader.load(stored, (), trial)
                    except SessInitError as error:
                        raise file_error(self._save.path, f"is of another model: {table.shown}: {error}") from error
        return bool(changed)

    def _value(self, key: str) -> np.ndarray:
        return np.asarray(self._save.decode(self._state["variables"][key]))

    def restore_variables(self, wound: Collection[int]) -> None:
        """`wound`: the identities of variables that the data has moved on by itself, as augmentation does its seeds."""
        self._wound = wound
        training_state.create_global_seeds(self._state["variables"])
        for key, variable in TrainingState(self._model).variables.items():
            if key in self._state["variables"] and not is_wound(variable, wound):
                training_state.assign(variable, self._value(key), self._local_replicas(key))

    def _local_replicas(self, key: str) -> np.ndarray | None:
        if key not in self._state["replicas"] or self._save.record["replicas"] != self._team.replicas:
            return None
        return np.split(self._save.decode(self._state["replicas"][key]), self._team.size)[self._team.index]

    def restore_callbacks(self, callbacks: list[Any], is_running: bool) -> None:
        for key, variable in held_variables(self._model, callbacks).items():
            if key in self._state["variables"]:
                value, (shape, _) = self._value(key), training_state.shape_and_dtype(variable)
                if shape is not None and None not in shape and shape != value.shape:
                    cause = f"is of another job: a callback's {_shown(variable)} was {value.shape} and is {shape}"
                    raise file_error(self._save.path, cause, NEW_FOLDER)
                training_state.assign(variable, value, self._local_replicas(key))
        for key, callback in callback_state.with_state(callbacks).items():
            if key in self._state["callbacks"]:
                state = self._save.decode(self._state["callbacks"][key])
                # The workers may share one log file, which only the chief puts back.
                callback_state.set_state(callback, state, is_running and self._team.is_chief)

    def new_callbacks(self, callbacks: list[Any]) -> list[str]:
        new = [key for key in callback_state.with_state(callbacks) if key not in self._state["callbacks"]]
        held = held_variables(self._model, callbacks).items()
        lost = [key for key, v in held if key not in self._state["variables"] and not is_wound(v, self._wound)]
        return new + sorted(set(map(callback_reach.shown, lost)))

    def describe(self, report: Report) -> None:
        """Enter the variables in the report."""
        listed = self._save.record["model"]["variables"]
        for key, variable in TrainingState(self._model).variables.items():
            if key in self._state["variables"]:
                name = self._state["variables"][key].get("tensor", key)
                report.loaded[name] = Loaded.of(variable, self._save.source.path, name, (), "place")
                if name in listed and listed[name]["role"] == roles.WEIGHT:
                    report.parameters += math.prod(self._shapes[name][0])
                else:
                    report.training_state.add(name)
        report.variables, report.parameters_loaded = len(report.loaded), report.parameters
        report.sources.append(SourceUse(self._save.source.path, self._save.source.format, "position", report.variables))
        report.applied = True


def _shown(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def _are_equal(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)
