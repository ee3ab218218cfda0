import contextlib
import functools
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit

v1 = tf.compat.v1
ROOT = Path(__file__).parents[2]
KERASES = {"keras3" if keras.__version__ >= "3" else "keras2": keras}
if importlib.util.find_spec("tf_keras"):
    import tf_keras

    KERASES["keras2"] = tf_keras

for gpu in tf.config.list_physical_devices("GPU"):  # or the first worker would take all its memory
    tf.config.experimental.set_memory_growth(gpu, True)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

_seeds = itertools.count()


@functools.cache
def two_replicas():
    """One strategy for all tests: two on the same CPUs would reuse each other's collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def noise(*shape, dtype=np.float32):
    """Values that differ from call to call, so that no two variables are alike."""
    return np.random.default_rng(next(_seeds)).uniform(0.1, 0.9, shape).astype(dtype)


def variables_of(model):
    return list(model.values()) if isinstance(model, dict) else getattr(model, "weights", None) or model.variables


def randomise(model):
    for variable in variables_of(model):
        if tf.as_dtype(variable.dtype).is_floating:
            name = variable.name
            centred = len(variable.shape) > 1 and "varia" not in name
            variable.assign(tf.cast(noise(*variable.shape) - 0.5 * centred, variable.dtype))
    return model


def values_of(model):
    return [np.array(variable.numpy()) for variable in variables_of(model)]


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected, np.float64)
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, 0, tolerance * np.abs(expected).max())


def fresh(**shapes):
    """A dict of variables; "__" in a name stands for "/"."""
    return {name.replace("__", "/"): tf.Variable(noise(*shape)) for name, shape in shapes.items()}


@contextlib.contextmanager
def refused(model, match):
    """The block must raise our error, and leave the model as it was."""
    before = values_of(model)
    with pytest.raises(SessInitError, match=match) as caught:
        yield caught
    assert_same(values_of(model), before)


@contextlib.contextmanager
def session_of(build, config=None, target=""):
    """An initialised session on a new, finalised graph that is not the default one."""
    with tf.Graph().as_default() as graph:
        built = build()
        initializer = v1.global_variables_initializer()
    graph.finalize()
    session = v1.Session(target, graph, config)
    with contextlib.closing(session):
        session.run(initializer)
        yield session, built


def saved_by(saver, session, path, **options):
    with session.graph.as_default():
        return saver.save(session, str(path), **options)


def save_v1(path, arrays, step=None, **saver_options):
    """A checkpoint written by TensorFlow's own Saver."""

    def build():
        return v1.train.Saver({name: v1.Variable(value) for name, value in arrays.items()}, **saver_options)

    with session_of(build) as (session, saver):
        return saved_by(saver, session, path, global_step=step, write_meta_graph=False)


def python(*arguments, env=None, check=True, timeout=400, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, cwd=cwd)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def processes(*commands):
    """Python processes, each given as (arguments, environment), that do not outlive the block."""
    base = {**os.environ, "PYTHONPATH": str(ROOT)}
    started = [
        subprocess.Popen([sys.executable, *map(str, arguments)], env={**base, **env}, stdout=subprocess.PIPE, text=True)
        for arguments, env in commands
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


def save_as(model, keras, how, folder):
    is_keras3 = hasattr(keras, "ops")
    if how == "checkpoint":
        return tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    path = str(folder / f"model.{how}")
    if how == "h5" and is_keras3:
        from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

        with h5py.File(path, "w") as file:
            save_weights_to_hdf5_group(file, model)
    elif how in ("h5", "weights.h5"):
        model.save_weights(path)
    elif how == "export" and is_keras3:
        model.export(path, verbose=False)
    else:
        model.save(path)
    return path


def with_all_hints(source, model):
    options = {}
    for _ in range(6):
        for hint in SmartInit(source, **options).plan(model).hints[:1]:
            options |= hint.options
    return SmartInit(source, **options).init(model)
