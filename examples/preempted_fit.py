"""A Keras job that is stopped twice, and ends exactly where a job that was left alone does."""

import os
import tempfile

import keras
import numpy as np

from sessinit import AutoResume, SmartInit

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(64, 4)).astype("float32"), rng.normal(size=(64, 2)).astype("float32")


class PreemptedError(Exception):
    pass


def network():
    layers = [keras.layers.Dense(16, "relu", name="body"), keras.layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((4,)), *layers])


def job(run, stop_in_epoch=None):
    def preempt(epoch, logs):
        if epoch == stop_in_epoch:
            raise PreemptedError

    os.makedirs(run, exist_ok=True)
    model = network()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 12)), "mse")
    callbacks = [
        AutoResume(run, otherwise=SmartInit("pretrained.keras")).as_callback(),
        keras.callbacks.ModelCheckpoint(run + "/{epoch:02d}-{val_loss:.2f}.keras"),
        keras.callbacks.LambdaCallback(on_epoch_begin=preempt),
    ]
    history = model.fit(X, Y, epochs=6, shuffle=False, validation_data=(X, Y), verbose=0, callbacks=callbacks)
    return model, history.epoch


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    network().save("pretrained.keras")
    undisturbed, _ = job("calm")
    for epoch in (2, 4):
        try:
            job("rough", stop_in_epoch=epoch)
        except PreemptedError:
            print(f"Stopped after {epoch} epochs.")
    resumed, epochs = job("rough")
    os.chdir("/")

assert all(map(np.array_equal, resumed.get_weights(), undisturbed.get_weights()))
print(f"The last start ran the epochs {epochs}, and the weights are bit-equal.")
