"""How callbacks steer the data, as a curriculum does. Winding calls no callback, so it repeats what they have set."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.keras import callback_reach, callback_state, training_state
from sessinit.backends.keras.callback_state import Callback
from sessinit.backends.keras.fit_loop import Model
from sessinit.resuming.exact import generators
from sessinit.resuming.exact.generators import States

_DATA = ("x", "validation_data")
_UNREPEATABLE = "unrepeatable"
_PLAIN = (type(None), bool, int, float, str)
_MOST_NUMBERS = 16  # in a variable that counts as a setting


class Steering:
    """The global generators, and the settings that callbacks change: a loader's plain attributes, and small variables.

    `history` holds them as they were when the phase began, and after each event in which a callback changed them.
    Other settings stay as this start has made them, so that the data may have moved to another folder.
    """

    def __init__(self, model: Model, arguments: Mapping[str, Any]) -> None:
        self._model = model
        self.history: dict[str, States] = {"start": generators.get_states(model)}
        self._data = {name: arguments.get(name) for name in _DATA}
        self._loaders = {name: d for name, d in self._data.items() if libraries.is_keras(d, "PyDataset", "Sequence")}
        self._variables: dict[str, Any] = {}
        self._left: States = {}  # the settings as the callbacks last left them
        self._moving: set[str] = set()  # a loader's own, such as a cursor, which its thread may change at any time

    def watch(self, held: Mapping[str, Any]) -> None:
        """`held`: the variables that the callbacks refer to."""
        shapes = {key: training_state.shape_and_dtype(variable) for key, variable in held.items()}
        self._variables = {
            key: held[key]
            for key, (shape, dtype) in shapes.items()
            if shape is not None and None not in shape and np.prod(np.array(shape)) <= _MOST_NUMBERS
            if dtype.startswith(("float", "int", "uint", "bool"))
        }

    def _attributes(self) -> dict[str, object]:
        return {f"{name}.{k}": v for name, loader in self._loaders.items() for k, v in list(vars(loader).items())}

    def _settings(self) -> States:
        values = {key: training_state.read(variable)[0].tolist() for key, variable in self._variables.items()}
        values.update({key: value for key, value in self._attributes().items() if isinstance(value, _PLAIN)})
        return {key: json.dumps(value) for key, value in values.items()}

    def _others(self) -> dict[str, object]:
        return {k: callback_state.summary(v) for k, v in self._attributes().items() if not isinstance(v, _PLAIN)}

    def get(self) -> States:
        changed = {name for event, states in self.history.items() if event != _UNREPEATABLE for name in states}
        settings = {key: value for key, value in self._settings().items() if key in changed}
        return {**generators.get_states(self._model), **settings}

    def set(self, states: States) -> None:
        generators.set_states(self._model, states)
        for key, text in states.items():
            name, _, attribute = key.partition(".")
            if key in self._variables:
                _, dtype = training_state.shape_and_dtype(self._variables[key])
                training_state.assign(self._variables[key], np.array(json.loads(text), dtype))
            elif name in self._loaders:
                vars(self._loaders[name])[attribute] = json.loads(text)
                self._left[key] = text

    @contextlib.contextmanager
    def recording(self, event: str, is_needed: bool) -> Iterator[None]:
        settings, others = self._settings(), self._others()
        self._moving |= (_changed(self._left, settings) & self._left.keys()) - self._variables.keys()
        before = self.get() if is_needed else {}
        yield
        if is_needed:
            self._add(event, self.changed_since(before))
        if event.startswith("begin"):  # PyTorch's steps draw from the generator that shuffles, and winding runs none
            self._add(event, {k: v for k, v in generators.get_states(self._model).items() if k.startswith("torch")})
        self._left = self._settings()
        changed = _changed(settings, self._left)
        self._add(event, {key: self._left[key] for key in changed - self._moving})
        self._add(_UNREPEATABLE, dict.fromkeys((changed & self._moving) | _changed(others, self._others()), ""))

    def replay(self, event: str) -> None:
        self.set(self.history.get(event, {}))

    def changed_since(self, before: States) -> States:
        """PyTorch's generators are left out: no thread reads ahead with them."""
        return {k: v for k, v in self.get().items() if v != before.get(k) and not k.startswith("torch")}

    def _add(self, event: str, states: States) -> None:
        if states:
            self.history[event] = {**self.history.get(event, {}), **states}

    def sources_of_chance(self, callbacks: list[Callback]) -> list[str]:
        """What callbacks do to the data, and winding cannot repeat."""
        causes = [f"a callback changes the data's {name}" for name in sorted(self.history.get(_UNREPEATABLE, {}))]
        for name in callback_reach.shared_shuffles(callbacks, self._data.values()):
            causes.append(f"each time that {name} is read, it shuffles the data anew. Give it a dataset of its own")
        return causes


def _changed(before: States, after: States) -> set[str]:
    return {key for key, value in after.items() if value != before.get(key)}
