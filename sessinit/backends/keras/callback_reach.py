"""What a user's callbacks can change outside the model: the variables, data and generators that they refer to."""

import dis
import functools
import inspect
import random
import re
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from sessinit.backends import libraries, variables
from sessinit.backends.keras import callback_state, training_state
from sessinit.backends.keras.callback_state import Callback
from sessinit.backends.keras.training_state import TrainingState

HELD = "global/callbacks/"
_DEEPEST = 6
_SHORT, _LONGEST = 16, 4096  # items in a list
_PLAIN = (str, bytes, int, float)
_GIVEN_BY_KERAS = {"model", "_model", "params"}
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def held_variables(callbacks: Iterable[Callback], of_model: Iterable[Any]) -> dict[str, Any]:
    """Those that are not the model's, such as the weight of a loss or a callback's averages, by keys that last.

    A callback with `get_state` answers for its own.
    """
    taken, found = {training_state.identity(variable) for variable in of_model}, {}
    for key, obj in _reached(callback for callback in callbacks if not callback_state.has_protocol(callback)):
        for name, variable in _variables_in(obj).items():
            if variables.unwrap(variable) is not None and training_state.identity(variable) not in taken:
                taken.add(training_state.identity(variable))
                found[HELD + key + name] = variable
    return found


def shown(key: str) -> str:
    return ".".join(key.removeprefix(HELD).split("/")[:3])


def _variables_in(obj: Any) -> dict[str, Any]:
    if variables.is_variable(obj):
        return {"": obj}
    if libraries.is_keras(obj, "SeedGenerator") or libraries.is_tensorflow(obj, "Generator"):
        return {"": obj.state}
    if libraries.is_optimizer(obj) or libraries.is_metric(obj):
        listed = obj.variables() if callable(obj.variables) else obj.variables
        return {f"/{index}": variable for index, variable in enumerate(listed)}
    if libraries.is_layer(obj):
        return {f"/{key}": v for key, v in TrainingState(obj).variables.items() if not key.startswith("global/")}
    return {}


def shared_shuffles(callbacks: Iterable[Callback], data: Iterable[object]) -> list[str]:
    """Where callbacks refer to a dataset that is shuffled with this data. Reading it moves the shuffle on."""
    shuffles = {identity for each in data for identity in _shuffles(each)}
    return [shown(key) for key, obj in _reached(callbacks) if shuffles.intersection(_shuffles(obj))]


def _shuffles(dataset: Any) -> Iterator[int]:
    if libraries.is_tensorflow(dataset, "DatasetV2"):
        if vars(dataset).get("_reshuffle_each_iteration"):
            yield id(dataset)
        for source in dataset._inputs():
            yield from _shuffles(source)


def generators_of_batch_hooks(callbacks: Iterable[Callback]) -> set[str]:
    """The global generators that the code of the user's batch hooks names, or that of the functions which they call."""
    found: set[str] = set()
    for callback in callbacks:
        hooks = [getattr(callback, name) for name in dir(callback) if name.startswith("on_") and "batch" in name]
        own = [getattr(hook, "__func__", hook) for hook in hooks]
        names = {name for hook in own if isinstance(hook, types.FunctionType) for name in hook.__code__.co_names}
        methods = [getattr(type(callback), name, None) for name in names]
        for _, function in _walk([own, methods], "", {}):
            if isinstance(function, types.FunctionType) and not callback_state.is_of_library(function):
                found.update(_generator_behind(value, function) for _, value in _used_by(function))
    return found - {""}


def _generator_behind(value: object, user: types.FunctionType) -> str:
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else value
    if owner is random or owner is vars(random)["_inst"]:
        return "python"
    if owner is np:
        code = " ".join(str(each.argval) for each in dis.get_instructions(user))
        return "numpy" if re.search(r"\b(np|numpy) random (?!default_rng|Generator|RandomState)", code) else ""
    return "numpy" if owner is np.random or owner is np.random.mtrand._rand else ""


def _reached(callbacks: Iterable[Callback]) -> Iterator[tuple[str, object]]:
    counts: Counter[str] = Counter()
    seen: dict[int, object] = {}
    for callback in callbacks:
        if not type(callback).__module__.startswith("sessinit.trainers"):
            name = type(callback).__name__
            counts[name] += 1
            yield from _walk(callback, f"{name}-{counts[name]}", seen)


def _walk(obj: object, key: str, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    if isinstance(obj, (*_PLAIN, type, types.ModuleType)) or id(obj) in seen:
        return
    seen[id(obj)] = obj
    yield key, obj
    if key.count("/") < _DEEPEST:
        for name, inner in _references(obj):
            yield from _walk(inner, f"{key}/{name}", seen)


def _references(obj: Any) -> list[tuple[object, object]]:
    if isinstance(obj, (list, tuple)):
        return [] if _is_data(obj) else list(enumerate(obj))
    if isinstance(obj, dict):
        items = list(obj.items()) if len(obj) <= _LONGEST else []
        return [(label if isinstance(label, str) else index, item) for index, (label, item) in enumerate(items)]
    if isinstance(obj, functools.partial):
        return [("function", obj.func), *enumerate(obj.args), *obj.keywords.items()]
    if isinstance(obj, types.MethodType):
        return [("self", obj.__self__), ("function", obj.__func__)]
    if isinstance(obj, types.FunctionType):
        return [] if callback_state.is_of_library(obj) else _used_by(obj)
    return _attributes(obj) if hasattr(obj, "__dict__") else []


def _attributes(obj: object) -> list[tuple[object, object]]:
    if not libraries.is_keras(obj, "Callback"):
        # Of any other object only the variables, since a logger or a client leads to half of the program.
        is_plain = not callback_state.is_of_library(type(obj)) and not libraries.is_keras(obj, "Layer", "Metric")
        if is_plain or libraries.is_tensorflow(obj, "ExponentialMovingAverage"):
            return [(name, value) for name, value in sorted(vars(obj).items()) if _holds_variables(value)]
        return []
    attributes = {name: value for name, value in sorted(vars(obj).items()) if name not in _GIVEN_BY_KERAS}
    if callback_state.is_of_library(type(obj)):
        return [(name, value) for name, value in attributes.items() if isinstance(value, _FUNCTIONS)]
    members = [item for cls in type(obj).__mro__ for item in vars(cls).items()]
    return [*attributes.items(), *((name, value) for name, value in members if not name.startswith("__"))]


def _is_data(items: Sequence[object]) -> bool:
    return len(items) > _LONGEST or (len(items) > _SHORT and isinstance(items[0], _PLAIN))


def _holds_variables(value: object) -> bool:
    """A list or dict is judged by its first item."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return bool(_variables_in(next(iter(items), None)))


def _used_by(function: types.FunctionType) -> list[tuple[object, object]]:
    """The values of its defaults, and of the outer and global names in its code."""
    used = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            used[name] = cell.cell_contents
        except ValueError:  # it is not assigned yet
            continue
    return [*sorted(used.items()), *enumerate(function.__defaults__ or ())]


@functools.lru_cache(256)
def _names(code: types.CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}.union(*inner)
