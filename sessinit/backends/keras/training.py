"""What a Keras model keeps for its training: the optimizer's step, and the epoch that `fit` starts at."""

import contextlib
import sys
from collections.abc import Iterator

from sessinit.backends import callers, frameworks, libraries, variables
from sessinit.backends.keras.protocols import KerasModel
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.core.errors import SessInitError
from sessinit.core.live import Native

_KERAS_3_EPOCH = "_initial_epoch"
_KERAS_2_EPOCH = "_maybe_load_initial_counters_from_ckpt"


def steps_taken(model: KerasModel) -> int:
    variables.take_back_state(model)
    with frameworks.of(model).outside_traces(model):
        steps: Native = getattr(getattr(model, "optimizer", None), "iterations", 0)
        return int(steps.numpy() if variables.is_variable(steps) else steps)


def callback_class() -> Native:
    """Keras's Callback, from the generation that the program most likely uses."""
    import keras

    if keras.backend.backend() != frameworks.TENSORFLOW:
        return keras.callbacks.Callback
    import tensorflow as tf

    return tf.keras.callbacks.Callback


def can_load_in_first_batch(model: KerasModel, job: str) -> bool:
    """Whether the job's first batch is what builds an unbuilt model. On PyTorch that holds only for `predict`."""
    if frameworks.name_of(model) == frameworks.TENSORFLOW:
        return not type(model.distribute_strategy).__name__.startswith("ParameterServer")
    return frameworks.name_of(model) == frameworks.TORCH and job == "predict"


def build_on(model: KerasModel, batch: object) -> None:
    """Make a Keras 3 model's variables, without computing anything."""
    inputs = libraries.keras_of(model).utils.unpack_x_y_sample_weight(batch)[0]
    sys.modules["keras.src.backend"].compute_output_spec(model, inputs)


def has_loss_scale(model: KerasModel) -> bool:
    return hasattr(getattr(model, "optimizer", None), INNER_OPTIMIZER)


def has_initial_epoch(model: KerasModel) -> bool:
    return bool(getattr(model, _KERAS_3_EPOCH, None))


def given_initial_epoch(model: KerasModel) -> int:
    """The `initial_epoch` of the `fit` that is calling a callback."""
    calls = (frame for frame in callers.frames("fit") if frame.get("self") is model and "initial_epoch" in frame)
    return int(next(calls, {}).get("initial_epoch", 0))


def has_backup(model: KerasModel) -> bool:
    """Whether a BackupAndRestore has taken charge of this fit."""
    return getattr(model, _KERAS_3_EPOCH, None) is not None or getattr(model, "_training_state", None) is not None


@contextlib.contextmanager
def starting_at(model: KerasModel, epoch: int) -> Iterator[None]:
    """Neither Keras has a public way for a callback to set the first epoch. These are what BackupAndRestore uses."""
    fields = vars(model)
    if not epoch:
        yield
    elif _KERAS_3_EPOCH in fields:
        fields[_KERAS_3_EPOCH] = epoch
        try:
            yield
        finally:
            fields[_KERAS_3_EPOCH] = None
    elif hasattr(model, _KERAS_2_EPOCH):
        fields[_KERAS_2_EPOCH] = lambda steps_per_epoch, initial_epoch: (epoch, 0)
        try:
            yield
        finally:
            del fields[_KERAS_2_EPOCH]
    else:
        raise SessInitError(
            f"This Keras cannot be told where to go on. Use init(model), and fit(initial_epoch={epoch})."
        )
