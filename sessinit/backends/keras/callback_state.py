"""The callbacks of a `fit`: finding them, and taking and giving back their state."""

import contextlib
import copy
import csv
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from sessinit.backends import callers, libraries
from sessinit.core.errors import SessInitError
from sessinit.sources import files, writers

Callback = Any  # of Keras 3 or tf_keras
CallbackList = Any
_SAMPLES = 64
_SWAPPED = "_ema_weights_in_model"
# Each generation of Keras has some of these.
_ATTRIBUTES = {
    "History": ("epoch", "history"),
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen", "epochs_since_last_save"),
    "CSVLogger": ("keys", "append_header"),
    "SwapEMAWeights": (_SWAPPED,),
    "TensorBoard": ("_global_train_batch", "_global_test_batch", "_previous_epoch_iterations"),
}


def calling_list() -> CallbackList | None:
    """The list that is calling a callback. Keras tells a callback nothing of the others."""
    objects = (frame.get("self") for frame in callers.frames())
    return next((obj for obj in objects if libraries.is_keras(obj, "CallbackList")), None)


def of_kind(callbacks: Iterable[Callback], *kinds: str) -> list[Callback]:
    return [callback for callback in callbacks if libraries.is_keras(callback, *kinds)]


@contextlib.contextmanager
def finalizing_averages(callbacks: Iterable[Callback], around: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """SwapEMAWeights overwrites the trained weights as the last epoch ends. In this block `around` gets that call."""
    with contextlib.ExitStack() as undo:
        for callback in of_kind(callbacks, "SwapEMAWeights"):
            callback.__dict__["_finalize_ema_values"] = functools.partial(around, callback._finalize_ema_values)
            undo.callback(callback.__dict__.pop, "_finalize_ema_values")
        yield


def are_averages_swapped(callbacks: Iterable[Callback]) -> bool:
    return any(vars(callback).get(_SWAPPED) for callback in of_kind(callbacks, "SwapEMAWeights"))


def has_protocol(callback: Callback) -> bool:
    found = [callable(getattr(callback, name, None)) for name in ("get_state", "set_state")]
    if any(found) and not all(found):
        raise SessInitError(f"The callback {type(callback).__name__} needs both get_state() and set_state(state).")
    return all(found)


def _attributes(callback: Callback) -> list[str]:
    return [name for kind, names in _ATTRIBUTES.items() if libraries.is_keras(callback, kind) for name in names]


def with_state(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Those that have state, by keys that do not depend on the rest of the list."""
    found: dict[str, Callback] = {}
    counts: Counter[str] = Counter()
    for callback in callbacks:
        if _attributes(callback) or has_protocol(callback):
            words = [type(callback).__name__, getattr(callback, "monitor", "")]
            words.append("best" if getattr(callback, "save_best_only", False) else "")
            key = "-".join(str(word) for word in words if word)
            counts[key] += 1
            found[f"{key}-{counts[key]}"] = callback
    return found


def get_state(callback: Callback) -> dict[str, Any]:
    # Keras replaces its arrays and never changes them, so the best weights need no copy.
    attributes = {
        name: _containers_copied(vars(callback)[name]) for name in _attributes(callback) if name in vars(callback)
    }
    state: dict[str, Any] = {"attributes": attributes, "has_mode": getattr(callback, "monitor_op", None) is not None}
    if libraries.is_keras(callback, "CSVLogger"):
        state["has_rows"] = callback.writer is not None
        state["log"] = read_log(callback) if callback.append or state["has_rows"] else b""
    if has_protocol(callback):
        state["own"] = copy.deepcopy(callback.get_state())
    return state


def _containers_copied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _containers_copied(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


def set_state(callback: Callback, state: dict[str, Any], is_running: bool) -> None:
    """`is_running`: it has had its `on_train_begin`, and training goes on."""
    if state["has_mode"] and getattr(callback, "monitor_op", True) is None:
        callback._set_monitor_op()
    if is_running and "log" in state:
        _reopen_log(callback, state)
    for name in _attributes(callback):
        if name in state["attributes"]:
            setattr(callback, name, _containers_copied(state["attributes"][name]))
    if "own" in state and has_protocol(callback):
        callback.set_state(copy.deepcopy(state["own"]))


def read_log(logger: Callback) -> bytes:
    path = files.as_path(logger.filename)
    if not files.is_file(path):
        return b""
    with files.File(path) as file:
        return file.read(0, file.size)


def write_log(logger: Callback, content: bytes) -> None:
    if read_log(logger) != content:
        writers.write_bytes(files.as_path(logger.filename), content)


def _reopen_log(logger: Callback, state: dict[str, Any]) -> None:
    """Put the file back as it was at the save, and append to that."""
    logger.csv_file.close()
    write_log(logger, state["log"])
    appends, logger.append = logger.append, True
    libraries.keras_of(logger).callbacks.CSVLogger.on_train_begin(logger)
    logger.append = appends
    if state["has_rows"]:
        logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *state["attributes"]["keys"]], delimiter=logger.sep)


def unsaved_values(callbacks: Iterable[Callback]) -> dict[tuple[int, str], object]:
    """A summary of the plain attributes of the user's callbacks that no save holds, to see whether they change."""
    found: dict[tuple[int, str], object] = {}
    for index, callback in enumerate(callbacks):
        if is_of_library(type(callback)) or has_protocol(callback):
            continue
        for name in vars(callback).keys() - {*_attributes(callback), "params"}:
            if (value := summary(vars(callback)[name])) is not None:
                found[index, f"{type(callback).__name__}.{name}"] = value
    return found


def summary(value: object, depth: int = 2) -> object:
    """Something small that changes with plain data, or None for any other object. Large data is sampled."""
    if isinstance(value, (int, float, str, np.generic)):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.flat[:: value.size // _SAMPLES + 1].tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, (list, tuple, dict, set)):
        items = list(itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLES if depth else 0))
        return len(value), [summary(item, depth - 1) for item in items]
    return None


def is_of_library(definition: Any) -> bool:
    """Whether a class or function is not the user's."""
    module = str(definition.__module__)
    return module.partition(".")[0] in (*libraries.KERAS, "tensorflow") or module.startswith("sessinit.trainers")
