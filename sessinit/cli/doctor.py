"""sessinit doctor"""

import argparse
import contextlib
import importlib.metadata
import platform
import sys

import numpy as np

import sessinit
from sessinit.backends import diagnosis
from sessinit.cli.output import FINDING, Output, table
from sessinit.core.errors import SessInitError
from sessinit.report.render import GREEN, RED

_PACKAGES = ("tensorflow", "keras", "tf_keras", "numpy", "h5py", "jax", "torch", "fsspec", "huggingface_hub")
_TITLES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}


def run(arguments: argparse.Namespace) -> Output:
    try:
        backend = diagnosis.keras_backend()
    except (ImportError, ValueError) as error:
        raise SessInitError(
            f"Keras cannot be imported: {error}. Install TensorFlow, or set KERAS_BACKEND=jax or torch."
        ) from error
    found = diagnosis.examine(backend)
    versions = {"sessinit": sessinit.__version__, "python": platform.python_version()}
    versions[backend] = str(sys.modules[backend].__version__)  # its distribution may have another name
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.setdefault(name, importlib.metadata.version(name))
    loads = {device: {how: _outcome(trial) for how, trial in ways.items()} for device, ways in found.trials.items()}
    facts = {"backend": backend, "devices": loads, "fast_paths": found.fast_paths, "deferred": found.can_defer}
    result = Output({"versions": versions, **facts})
    result.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    result.say(f"Keras's back end: {backend}")
    rows = [[device, how, outcome] for device, outcomes in loads.items() for how, outcome in outcomes.items()]
    for row, line in zip(rows, table(rows), strict=True):
        result.say(line, GREEN if row[-1] == "ok" else RED)
    if not found.has_gpu:
        result.say(f"{_TITLES[backend]} sees no GPU.")
    for name, in_use in found.fast_paths.items():
        result.say(f"Fast path, {name}: {'in use' if in_use else 'off'}")
    why_not = "does not work with this TensorFlow" if backend == "tensorflow" else "exists only on TensorFlow"
    result.say(f"Restoring on creation: {'works' if found.can_defer else why_not}")
    if any(row[-1] != "ok" for row in rows):
        result.status = FINDING
    return result


def _outcome(trial: diagnosis.Trial) -> str:
    numbers = np.random.default_rng(0).uniform(1, 99, (256, 256))
    stored = {
        dtype: numbers.astype(dtype)
        for dtype in ("float32", "float16", "int32" if diagnosis.keras_backend() == "jax" else "int64")
    }
    try:
        loaded = trial(stored, sessinit.SmartInit(stored, strict=True).init)
    except Exception as error:
        return f"failed: {error}"
    wrong = [name for name in stored if not np.array_equal(loaded[name], stored[name])]
    return f"wrong values in {', '.join(wrong)}" if wrong else "ok"
