"""Kills a job under AutoResume.fit at seeded moments, restarts it until it ends, and compares it with a plain fit.

Usage: killed_fit.py LIBRARY KILLS SEED. Each start is a fork of this process, which never runs TensorFlow.
"""

import importlib
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from sessinit import AutoResume, SmartInit, open_weights

LIBRARY, KILLS, SEED = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
keras = importlib.import_module(LIBRARY)
for module in ("sessinit.resuming.exact.phase", "sessinit.trainers.keras_callback"):
    importlib.import_module(module)  # once, and not in each start
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(32, 4)).astype("float32"), rng.normal(size=(32, 2)).astype("float32")
Y += X[:, :2]
PRETRAINED = {"body/kernel": rng.normal(size=(4, 8)).astype("float32"), "body/bias": np.ones(8, "float32")}
# How each kind of kill ends the process, and the most events that it waits for.
TRAPS = {
    "batch": (signal.SIGALRM, 12),
    "sigterm": (signal.SIGTERM, 8),
    "save": (signal.SIGKILL, 24),
    "epoch end": (signal.SIGALRM, 3),
}


class Trap(keras.callbacks.Callback):
    def __init__(self, kind="", countdown=0, delay=0):
        super().__init__()
        self.kind, self.countdown, self.delay = kind, countdown, delay
        sys.addaudithook(self.on_audit)

    def arrive(self, kind):
        self.countdown -= kind == self.kind
        if kind == self.kind and self.countdown == 0:
            if TRAPS[kind][0] == signal.SIGALRM:  # which ends the process wherever it is by then
                signal.setitimer(signal.ITIMER_REAL, self.delay)
            else:
                os.kill(os.getpid(), TRAPS[kind][0])

    def on_audit(self, event, arguments):
        is_write = event in ("os.rename", "os.remove") or (event == "open" and "x" in str(arguments[1]))
        if is_write and "sessinit-" in str(arguments[0]):
            self.arrive("save")

    def on_train_batch_begin(self, batch, logs=None):
        self.arrive("batch")
        self.arrive("sigterm")

    def on_epoch_end(self, epoch, logs=None):
        self.arrive("epoch end")  # just before the best file and the log are written


def job(fit, trap):
    keras.utils.set_random_seed(0)
    dropout = [keras.layers.Dropout(0.2)] if hasattr(keras, "ops") else []  # tf_keras's cannot be saved
    body, head = keras.layers.Dense(8, "tanh", name="body"), keras.layers.Dense(2, use_bias=False)
    model = keras.Sequential([keras.Input((4,)), body, *dropout, head])
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    data = {"x": rows.take(24).shuffle(24).batch(6), "validation_data": rows.skip(24).batch(8), "verbose": 0}
    data["callbacks"] = [
        trap,
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.CSVLogger("log.csv", append=True),
    ]
    body.trainable = False
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse")
    first = fit(model, epochs=5, **data)
    body.trainable = True
    model.compile(keras.optimizers.Adam(0.05), "mse")
    second = fit(model, initial_epoch=5, epochs=40, **data)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert second.epoch[-1] < 39 and "0.025" in Path("log.csv").read_text(), "it must stop early, at a lower rate"
    with open_weights("best.weights.h5") as best:
        arrays = [*model.get_weights(), *(v.numpy() for v in model.optimizer.variables), *best.values()]
    result = [first.history, second.history, Path("log.csv").read_text(), [np.array(a).tobytes() for a in arrays]]
    Path("result").write_text(repr(result))


def plain_fit(model, **arguments):
    if "initial_epoch" not in arguments:
        SmartInit(PRETRAINED).init(model)
    return model.fit(**arguments)


def start(folder, fit, kind="", *trap):
    """Whether the job came to its end."""
    os.makedirs(folder, exist_ok=True)
    child = os.fork()
    if not child:
        try:
            os.chdir(folder)
            job(fit or AutoResume("run", PRETRAINED, save_every=3, keep=2).fit, Trap(kind, *trap))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0 or (kind and code == -TRAPS[kind][0]), f"the job ended with {code}: {os.listdir(folder + '/run')}"
    return code == 0


def main():
    chance, counts = random.Random(SEED), Counter(kills=0, runs=0)
    assert start("plain", plain_fit)
    while counts["kills"] < KILLS:
        folder = f"job{counts['runs']}"
        while True:
            kind = list(TRAPS)[counts["kills"] % len(TRAPS)] if counts["kills"] < KILLS else ""
            if start(folder, None, kind, chance.randint(1, TRAPS[kind][1] if kind else 1), chance.uniform(1e-4, 0.03)):
                break
            counts.update(["kills", kind])
        assert Path(folder, "result").read_text() == Path("plain/result").read_text(), counts
        assert len(os.listdir(folder + "/run")) <= 2 + 3 * 4, os.listdir(folder + "/run")
        counts["runs"] += 1
        print(json.dumps(counts), flush=True)


with tempfile.TemporaryDirectory() as home:
    os.chdir(home)
    main()
