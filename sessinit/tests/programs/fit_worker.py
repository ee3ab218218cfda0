"""One of two workers. It runs a plain fit, then the same under AutoResume.fit, which a SIGTERM to the second worker
interrupts. It prints whether the two ended equal. Usage: fit_worker.py LIBRARY FOLDER."""

import importlib
import json
import signal
import sys

import numpy as np
import tensorflow as tf

from sessinit import AutoResume, SessInitError

strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras, folder, index = importlib.import_module(sys.argv[1]), sys.argv[2], strategy.cluster_resolver.task_id
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(16, 4)).astype("float32"), rng.normal(size=(16, 2)).astype("float32")


class Preempt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if index == 1 and batch == 0:
            signal.raise_signal(signal.SIGTERM)
        if batch == 1:
            raise InterruptedError


def job(fit, *callbacks):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16, seed=1).batch(4)
    history = fit(model, data, epochs=2, verbose=0, callbacks=list(callbacks))
    return history.history, [value.tolist() for value in model.get_weights()]


signal.signal(signal.SIGTERM, lambda number, frame: None)
expected = job(lambda model, *arguments, **keywords: model.fit(*arguments, **keywords))
try:
    job(AutoResume(folder).fit, Preempt())
except InterruptedError:
    try:
        job(AutoResume(folder + "-elsewhere" * index).fit)
    except SessInitError as error:
        run = AutoResume(folder)
        print(json.dumps({"equal": job(run.fit) == expected, "step": run.report.resumed.step, "error": str(error)}))
