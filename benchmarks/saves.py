"""What saving costs a training job: AutoResume.fit beside ModelCheckpoint and OrbaxCheckpoint.

"stall" trains a model with 1 GiB of state (weights and Adam's moments) and saves once. Its figure is how much longer
the steps around the save take than the same number without one. "step" is the time of a small model's step between
saves. Each figure is the median of RUNS (default 5) alternating runs in fresh processes.
Arguments name the cases to run. OrbaxCheckpoint needs orbax-checkpoint, and is left out without it.
"""

import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta

import numpy as np
from run import in_fresh_process, medians

STEPS = 8  # in an epoch of the stall case, which is long enough for a write in the background to end


def stall(side: str, folder: str) -> dict:
    import keras

    from sessinit import AutoResume

    class TimedError(Exception):
        pass

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            starts.append(time.perf_counter())
            if len(starts) == STEPS + 3:
                raise TimedError

    starts: list[float] = []
    layers = [keras.layers.Dense(2048, use_bias=False) for _ in range(22)]
    model = keras.Sequential([keras.Input((2048,)), *layers])
    model.compile("adam", "mse")
    x = np.ones((STEPS, 2048), "float32")
    arguments = {"x": x, "y": x, "batch_size": 1, "epochs": 2, "verbose": 0}
    peers = {
        "ModelCheckpoint": lambda: keras.callbacks.ModelCheckpoint(folder + "/last.weights.h5", save_weights_only=True),
        "OrbaxCheckpoint": lambda: keras.callbacks.OrbaxCheckpoint(folder + "/orbax"),
    }
    peer = peers[side]() if side in peers else None
    try:
        if side == "ours":
            AutoResume(folder).fit(model, **arguments, callbacks=[Clock()])
        else:
            model.fit(**arguments, callbacks=[Clock(), peer])
    except TimedError:
        if side == "OrbaxCheckpoint":  # whose write in the background fails once the interpreter is shutting down
            peer.wait_until_finished()
        # The copy of a snapshot is made by the next step, so the two steps after the save count too.
        lengths = np.diff(starts)
        return {"seconds": float(lengths[STEPS - 1 :].sum() - 3 * statistics.median(lengths[1 : STEPS - 1]))}
    raise SystemExit("the job ended too early")


def step(side: str, folder: str) -> dict:
    import keras

    from sessinit import AutoResume

    marks: list[float] = []

    def mark(epoch: int, logs: object) -> None:
        marks.append(time.perf_counter())

    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256, "relu") for _ in range(4))])
    model.compile("adam", "mse")
    x = np.ones((64 * 300, 256), "float32")
    arguments = {"batch_size": 64, "epochs": 8, "verbose": 0}
    arguments["callbacks"] = [keras.callbacks.LambdaCallback(on_epoch_begin=mark)]
    if side == "ours":
        AutoResume(folder, save_every=timedelta(hours=1)).fit(model, x, x, **arguments)
    else:
        model.fit(x, x, **arguments)
    return {"seconds": float(np.median(np.diff(marks)[1:])) / 300}


CASES = {
    "stall": (stall, ["ours", "ModelCheckpoint", *["OrbaxCheckpoint"] * bool(importlib.util.find_spec("orbax"))]),
    "step": (step, ["ours", "plain fit"]),
}


def main(names: list[str]) -> None:
    for name in names or CASES:
        samples: dict[str, list[dict]] = {side: [] for side in CASES[name][1]}
        for _ in range(int(os.environ.get("RUNS", 5))):
            for side, results in samples.items():
                results.append(in_fresh_process("saves.py", "--one", name, side))
        figures = (f"{side} {1000 * medians(results)['seconds']:.3f} ms" for side, results in samples.items())
        print(f"{name}: {', '.join(figures)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps(CASES[sys.argv[2]][0](sys.argv[3], temporary)))
    else:
        main(sys.argv[1:])
