"""What `sessinit doctor` asks of the frameworks: their devices, and a small load on each."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sessinit.backends import fast_paths, frameworks
from sessinit.core.live import Native

Values = dict[str, np.ndarray]
Load = Callable[[object], object]
Trial = Callable[[Values, Load], Values]  # makes variables like the values, has them loaded, and reads them back


class Findings(NamedTuple):
    trials: dict[str, Mapping[str, Trial]]  # by device, and by kind of model
    has_gpu: bool
    fast_paths: dict[str, bool]
    can_defer: bool


def keras_backend() -> str:
    import keras

    return str(keras.backend.backend())


def examine(backend: str) -> Findings:
    frameworks.named(backend)
    if backend == frameworks.TENSORFLOW:
        return _examine_tensorflow()
    from sessinit.backends.keras import initialiser_hook

    devices = _jax_devices() if backend == frameworks.JAX else _torch_devices()
    in_place = backend == frameworks.TORCH and fast_paths.allowed()
    return Findings(
        {name: {"keras": functools.partial(_with_keras, device)} for name, device in devices.items()},
        any(not name.startswith("cpu") for name in devices),
        {
            "reading into a variable's memory": in_place,
            "building without random values": initialiser_hook.is_available(),
        },
        False,
    )


def _jax_devices() -> dict[str, Native]:
    import jax

    return {f"{each.platform}:{each.id}": each for each in (*jax.local_devices(backend="cpu"), *jax.local_devices())}


def _torch_devices() -> dict[str, Native]:
    import torch

    names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        names.append("mps:0")
    return {name: name for name in names}


def _with_keras(device: Native, stored: Values, load: Load) -> Values:
    import keras

    with keras.device(device):
        model = {name: keras.Variable(np.zeros_like(value), trainable=False) for name, value in stored.items()}
    load(model)
    if moved := [v.value.device for v in model.values() if str(v.value.device) != str(device)]:
        raise RuntimeError(f"a variable is on {moved[0]}")
    return {name: variable.numpy() for name, variable in model.items()}


def _examine_tensorflow() -> Findings:
    import tensorflow as tf

    from sessinit.backends.tensorflow import feed_runs, handles, host_buffers, lazy_initialisers

    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # it is in use already
            tf.config.experimental.set_memory_growth(gpu, True)
    devices = [device.name for device in tf.config.list_logical_devices() if device.device_type in ("CPU", "GPU")]
    ways = {"eager": _eagerly, "session": _in_session}
    fast = {
        "reading into a variable's memory": host_buffers.is_available(),
        "feeding without the graph optimiser": feed_runs.works(),
        "building without random values": lazy_initialisers.is_available(),
    }
    return Findings(
        {device: {how: functools.partial(way, device) for how, way in ways.items()} for device in devices},
        any("GPU" in device for device in devices),
        fast,
        handles.works(),
    )


def _eagerly(device: str, stored: Values, load: Load) -> Values:
    import tensorflow as tf

    with tf.device(device):
        model = {name: tf.Variable(np.zeros_like(value)) for name, value in stored.items()}
    load(model)
    if moved := [variable.device for variable in model.values() if not variable.device.endswith(device)]:
        raise RuntimeError(f"a variable is on {moved[0]}")
    return {name: variable.numpy() for name, variable in model.items()}


def _in_session(device: str, stored: Values, load: Load) -> Values:
    import tensorflow.compat.v1 as tf

    config = tf.ConfigProto(device_count={"CPU": len(tf.config.experimental.list_logical_devices("CPU"))})
    config.gpu_options.allow_growth = True
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        with tf.device(device):
            model = {name: tf.Variable(np.zeros_like(value), name=name) for name, value in stored.items()}
        session.run(tf.global_variables_initializer())
        load(session)
        return session.run(model)
