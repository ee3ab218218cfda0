"""Kills a real `fit` at seeded moments, restarts it until it ends, and compares it with a run that was left alone.

Usage: preempted.py LIBRARY SUFFIX KILLS SEED. Each attempt is a fork of this process, which never runs TensorFlow.
"""

import importlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

from sessinit import AutoResume, SmartInit

LIBRARY, SUFFIX, KILLS, SEED = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
EPOCHS = 5
keras = importlib.import_module(LIBRARY)
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(32, 4)).astype("float32"), rng.normal(size=(32, 2)).astype("float32")
PRETRAINED = {"a/kernel": rng.normal(size=(4, 16)).astype("float32")}


class Trap(keras.callbacks.Callback):
    """Sets an alarm, whose default action ends the process at once, wherever it is."""

    def __init__(self, event, countdown, delay):
        super().__init__()
        self.event, self.countdown, self.delay = event, countdown, delay

    def arrive(self, event):
        self.countdown -= event == self.event
        if event == self.event and self.countdown == 0:
            signal.setitimer(signal.ITIMER_REAL, self.delay)

    def on_train_batch_end(self, batch, logs=None):
        self.arrive("batch")

    def on_epoch_end(self, epoch, logs=None):
        Path("saving").touch()
        self.arrive("save")


def job(run, trap):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(16, "tanh", name="a"), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 20), use_ema=True), "mse")
    os.makedirs(run, exist_ok=True)
    callbacks = [
        AutoResume(run, otherwise=SmartInit(PRETRAINED)).as_callback(),
        trap,
        keras.callbacks.ModelCheckpoint(
            run + "/{epoch:02d}-{loss:.2f}" + SUFFIX, save_weights_only=SUFFIX in (".weights.h5", ".ckpt")
        ),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: Path("saving").unlink()),
    ]
    model.fit(X, Y, batch_size=8, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=callbacks)
    signal.setitimer(signal.ITIMER_REAL, 0)
    np.savez(run + "-result.npz", *model.get_weights(), *(variable.numpy() for variable in model.optimizer.variables))


def attempt(run, *trap):
    """Whether the job came to its end."""
    child = os.fork()
    if not child:
        try:
            job(run, Trap(*trap))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGALRM), f"the job failed with {sorted(os.listdir(run))}"
    return code == 0


def main():
    chance, counts = random.Random(SEED), {"kills": 0, "during saves": 0, "runs": 0}
    assert attempt("whole", "", 0, 0)
    expected = list(np.load("whole-result.npz").values())
    while counts["kills"] < KILLS:
        run = f"run{counts['runs']}"
        while True:
            event = chance.choice(["batch", "save", "save"]) if counts["kills"] < KILLS else ""
            countdown = chance.randint(1, 6 if event == "batch" else 2)
            if attempt(run, event, countdown, chance.uniform(0.0001, 0.02)):
                break
            counts["kills"] += 1
            counts["during saves"] += Path("saving").exists()
            Path("saving").unlink(missing_ok=True)
            if not any(name.startswith("02") for name in os.listdir(run)):
                time.sleep(2)  # as a real restart takes longer; a first save that is newer may still be being written
        actual = list(np.load(run + "-result.npz").values())
        assert all(np.array_equal(a, b) for a, b in zip(actual, expected, strict=True)), sorted(os.listdir(run))
        counts["runs"] += 1
    print(json.dumps(counts))


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    main()
