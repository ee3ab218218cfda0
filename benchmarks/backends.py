"""1 GiB from a .weights.h5 file into a Keras 3 model, on each back end that is named, on its default device.

    python benchmarks/backends.py jax torch

The sides are sessinit, Keras's `load_weights`, and a plain copy of arrays from the host's memory to the device. Each
figure is the median of RUNS (default 5) alternating runs in fresh processes. It needs only the back ends that it times.
"""

import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

SIDES = ("sessinit", "load_weights", "plain copy")
LAYERS, WIDTH = int(os.environ.get("LAYERS", 64)), 2048  # of 16 MiB each


def memory(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024


def measure(side: str, path: str) -> dict:
    import keras
    import numpy as np

    from sessinit import SmartInit

    layers = [keras.layers.Dense(WIDTH, use_bias=False, kernel_initializer="ones") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    arrays = [np.full((WIDTH, WIDTH), index, "f4") for index in range(LAYERS if side in ("write", "plain copy") else 0)]
    keras.ops.convert_to_numpy(model.weights[-1].value[0, 0])  # waits for the device
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), time.perf_counter()
    if side == "sessinit":
        SmartInit(path).init(model)
    elif side == "load_weights":
        model.load_weights(path)
    else:
        model.set_weights(arrays)
    last = keras.ops.convert_to_numpy(model.weights[-1].value[0, 0])
    result = {"seconds": time.perf_counter() - start, "MiB": memory("VmHWM") - before}
    assert last == LAYERS - 1
    if side == "write":
        model.save_weights(path)
    return {**result, "device": str(model.weights[0].value.device)}


def in_fresh_process(backend: str, side: str, path: str) -> dict:
    command = [sys.executable, __file__, "--one", side, path]
    output = subprocess.check_output(command, env={**os.environ, "KERAS_BACKEND": backend}, text=True)
    return json.loads(output.splitlines()[-1])


def main(backends: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.weights.h5"
        in_fresh_process(backends[0], "write", path)
        for backend in backends:
            count = int(os.environ.get("RUNS", 5))
            runs = [{side: in_fresh_process(backend, side, path) for side in SIDES} for _ in range(count)]
            for side in SIDES:
                seconds, extra = (statistics.median(run[side][key] for run in runs) for key in ("seconds", "MiB"))
                print(
                    f"{backend} on {runs[0][side]['device']}, {side}: {seconds:.2f} s, {extra:.0f} MiB more", flush=True
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:] or ["tensorflow", "jax", "torch"])
