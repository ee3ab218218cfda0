"""sessinit doctor"""

import argparse
import contextlib
import importlib.metadata
import platform
from collections.abc import Callable

import numpy as np

import sessinit
from sessinit.cli.output import FINDING, Result, table
from sessinit.report.render import GREEN, RED

_PACKAGES = ("keras", "tf_keras", "numpy", "h5py", "torch", "fsspec", "huggingface_hub")
Values = dict[str, np.ndarray]


def run(arguments: argparse.Namespace) -> Result:
    import tensorflow as tf

    from sessinit.targets import feed_runs, handles, host_buffers, placeholders

    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # it is in use already
            tf.config.experimental.set_memory_growth(gpu, True)
    versions = {"sessinit": sessinit.__version__, "python": platform.python_version(), "tensorflow": tf.__version__}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    devices = [device.name for device in tf.config.list_logical_devices() if device.device_type in ("CPU", "GPU")]
    loads = {
        device: {"eager": _outcome(_eagerly, device), "session": _outcome(_in_session, device)} for device in devices
    }
    fast = {
        "reading into a variable's memory": host_buffers.is_available(),
        "feeding without the graph optimiser": feed_runs.works(),
        "building without random values": placeholders.is_available(),
    }
    result = Result({"versions": versions, "devices": loads, "fast_paths": fast, "deferred": handles.works()})
    result.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    rows = [[device, how, outcome] for device, outcomes in loads.items() for how, outcome in outcomes.items()]
    for row, line in zip(rows, table(rows), strict=True):
        result.say(line, GREEN if row[-1] == "ok" else RED)
    if not any("GPU" in device for device in devices):
        result.say("TensorFlow sees no GPU.")
    for name, in_use in fast.items():
        result.say(f"Fast path, {name}: {'in use' if in_use else 'off'}")
    result.say(f"Restoring on creation: {'works' if handles.works() else 'does not work with this TensorFlow'}")
    if any(row[-1] != "ok" for row in rows):
        result.status = FINDING
    return result


def _outcome(load: Callable[[Values, str], Values], device: str) -> str:
    numbers = np.random.default_rng(0).uniform(1, 99, (256, 256))
    stored = {dtype: numbers.astype(dtype) for dtype in ("float32", "float16", "int64")}
    try:
        loaded = load(stored, device)
    except Exception as error:
        return f"failed: {error}"
    wrong = [name for name in stored if not np.array_equal(loaded[name], stored[name])]
    return f"wrong values in {', '.join(wrong)}" if wrong else "ok"


def _eagerly(stored: Values, device: str) -> Values:
    import tensorflow as tf

    with tf.device(device):
        model = {name: tf.Variable(np.zeros_like(value)) for name, value in stored.items()}
    sessinit.SmartInit(stored, strict=True).init(model)
    if moved := [variable.device for variable in model.values() if not variable.device.endswith(device)]:
        raise RuntimeError(f"a variable is on {moved[0]}")
    return {name: variable.numpy() for name, variable in model.items()}


def _in_session(stored: Values, device: str) -> Values:
    import tensorflow.compat.v1 as tf

    config = tf.ConfigProto(device_count={"CPU": len(tf.config.experimental.list_logical_devices("CPU"))})
    config.gpu_options.allow_growth = True
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        with tf.device(device):
            model = {name: tf.Variable(np.zeros_like(value), name=name) for name, value in stored.items()}
        session.run(tf.global_variables_initializer())
        sessinit.SmartInit(stored, strict=True).init(session)
        return session.run(model)
