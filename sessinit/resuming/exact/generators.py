"""The global random generators of Python, NumPy, tf_keras and PyTorch, as JSON holds them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from sessinit.backends.keras import training_state
from sessinit.backends.keras.fit_loop import Model

States = dict[str, Any]


class Generators:
    """Data that runs Python draws from them too. To wind it forward without the callbacks, they must be as they were
    when the phase began and after each callback that drew from them. `history` holds those states, by event."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.history: dict[str, States] = {"start": self.get()}

    def _pythons(self) -> dict[str, Any]:
        found = {"python": random, "keras": training_state.python_generator(self._model)}
        found["tensorflow"] = training_state.operation_seeds()
        return {name: generator for name, generator in found.items() if generator}

    def get(self) -> States:
        return self.random_states()

    def random_states(self) -> States:
        states: States = {"numpy": _as_json(np.random.get_state(legacy=False))}
        for name, generator in self._pythons().items():
            version, words, gauss = generator.getstate()
            states[name] = [version, list(words), gauss]
        return {**states, **self._torch_states()}

    def _torch_states(self) -> States:
        generators = training_state.torch_generators(self._model)
        return {name: generator.get_state().numpy().tobytes().hex() for name, generator in generators.items()}

    def set(self, states: States) -> None:
        if "numpy" in states:
            np.random.set_state(states["numpy"])
        for name, generator in self._pythons().items():
            if name in states:
                version, words, gauss = states[name]
                generator.setstate((version, tuple(words), gauss))
        for name, generator in training_state.torch_generators(self._model).items():
            if name in states:
                generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(states[name]))))

    @contextlib.contextmanager
    def recording(self, event: str, is_needed: bool) -> Iterator[None]:
        before = self.get() if is_needed else {}
        yield
        if is_needed and (changed := self.changed_since(before)):
            self.history[event] = changed
        # Steps and the data's shuffling draw from the same generator there, and winding runs no steps.
        if event.startswith("begin") and (states := self._torch_states()):
            self.history[event] = {**self.history.get(event, {}), **states}

    def replay(self, event: str) -> None:
        self.set(self.history.get(event, {}))

    def changed_since(self, before: States) -> States:
        """PyTorch's are left out: no thread reads ahead with them."""
        changed = {name: state for name, state in self.get().items() if state != before.get(name)}
        return {name: state for name, state in changed.items() if not name.startswith("torch")}


def _as_json(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_json(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
