"""The global random generators of Python, NumPy, tf_keras, TensorFlow and PyTorch, as JSON holds them."""

import random
from typing import Any

import numpy as np

from sessinit.backends.keras import training_state
from sessinit.backends.keras.fit_loop import Model

States = dict[str, Any]


def get_states(model: Model) -> States:
    states: States = {"numpy": _as_json(np.random.get_state(legacy=False))}
    for name, generator in _of_python(model).items():
        version, words, gauss = generator.getstate()
        states[name] = [version, list(words), gauss]
    for name, generator in training_state.torch_generators(model).items():
        states[name] = generator.get_state().numpy().tobytes().hex()
    return states


def set_states(model: Model, states: States) -> None:
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    for name, generator in _of_python(model).items():
        if name in states:
            version, words, gauss = states[name]
            generator.setstate((version, tuple(words), gauss))
    for name, generator in training_state.torch_generators(model).items():
        if name in states:
            generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(states[name]))))


def _of_python(model: Model) -> dict[str, Any]:
    """Those that are a `random.Random`."""
    found = {"python": random, "keras": training_state.python_generator(model)}
    found["tensorflow"] = training_state.operation_seeds()
    return {name: generator for name, generator in found.items() if generator}


def _as_json(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_json(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
