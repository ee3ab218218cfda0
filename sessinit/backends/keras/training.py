"""What a Keras model keeps for its training: the compiled optimizer, and the epoch that `fit` starts at."""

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


def is_compiled(model: object) -> bool:
    return libraries.is_layer(model) and libraries.is_optimizer(getattr(model, "optimizer", None))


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
    """On PyTorch only `predict` begins with an unbuilt model, and on JAX nothing does."""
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
    """That of the `fit` which is calling a callback."""
    calls = (frame for frame in callers.frames("fit") if frame.get("self") is model and "initial_epoch" in frame)
    return int(next(calls, {}).get("initial_epoch", 0))


def has_backup(model: KerasModel) -> bool:
    """Whether a BackupAndRestore has taken charge of this fit."""
    return getattr(model, _KERAS_3_EPOCH, None) is not None or getattr(model, "_training_state", None) is not None


def build_optimizer(model: KerasModel) -> None:
    """As the first step would. A `train_step` of one's own may train other variables, so it is left to that."""
    if model.optimizer is None or not libraries.defined_by_keras(model, "train_step"):
        return
    if frameworks.name_of(model) != frameworks.TENSORFLOW:
        if not vars(model.optimizer)["built"]:
            model.optimizer.build(model.trainable_variables)
        return
    import tensorflow as tf

    optimizer = vars(model.optimizer).get("_trackable", model.optimizer)  # Keras 2's loss scale delegates
    with model.distribute_strategy.scope():
        if hasattr(optimizer, "_create_all_weights"):
            optimizer._create_all_weights(model.trainable_variables)
        elif not (vars(optimizer).get("built") or vars(optimizer).get("_built")):
            with tf.name_scope(optimizer.name):
                optimizer.build(model.trainable_variables)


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
