"""A two-phase Keras job that is stopped twice, and ends exactly where a job that was left alone does."""

import os
import tempfile

import keras
import numpy as np
import tensorflow as tf

from sessinit import AutoResume

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(64, 4)).astype("float32"), rng.normal(size=(64, 2)).astype("float32")


class PreemptedError(Exception):
    pass


def network():
    layers = [keras.layers.Dense(16, "relu", name="body"), keras.layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((4,)), *layers])


def job(folder, stop_in_epoch=None):
    def preempt(epoch, logs):
        if epoch == stop_in_epoch:
            raise PreemptedError

    keras.utils.set_random_seed(0)
    run = AutoResume(folder, otherwise="pretrained.keras", save_every=3)
    model, data = network(), tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(64).batch(16)
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=preempt),
        keras.callbacks.ReduceLROnPlateau("loss", patience=1),
        keras.callbacks.ModelCheckpoint(folder + "/best.keras", "loss", save_best_only=True),
    ]
    model.get_layer("body").trainable = False
    model.compile(keras.optimizers.SGD(0.05), "mse")
    run.fit(model, data, epochs=3, verbose=0, callbacks=callbacks)
    model.get_layer("body").trainable = True
    model.compile(keras.optimizers.SGD(0.005, momentum=0.9), "mse")
    run.fit(model, data, initial_epoch=3, epochs=6, verbose=0, callbacks=callbacks)
    return model, run.report


with tempfile.TemporaryDirectory() as home:
    os.chdir(home)
    network().save("pretrained.keras")
    undisturbed, _ = job("calm")
    for epoch in (1, 4):
        try:
            job("rough", stop_in_epoch=epoch)
        except PreemptedError:
            print(f"Stopped in epoch {epoch + 1}.")
    resumed, report = job("rough")
    os.chdir("/")

assert all(map(np.array_equal, resumed.get_weights(), undisturbed.get_weights()))
print(f"The last start went on from step {report.resumed.step}, and the weights are bit-equal.")
