"""Start `fit` from saved weights, on a model that is not built yet, with a head of another width."""

import tempfile

import keras
import numpy as np

from sessinit import SmartInit


class Net(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.body = keras.layers.Dense(16, activation="relu")
        self.head = keras.layers.Dense(classes)

    def call(self, x):
        return self.head(self.body(x))


x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
with tempfile.TemporaryDirectory() as folder:
    old = Net(classes=10)
    old(x)
    old.save_weights(f"{folder}/old.weights.h5")

    model = Net(classes=2)
    model.body.trainable = False
    model.compile("adam", "mse")
    callback = SmartInit(f"{folder}/old.weights.h5", ignore="head/*", strict=True).as_callback()
    model.fit(x, x[:, :2], callbacks=[callback], verbose=0)

callback.report.show()
np.testing.assert_array_equal(model.body(x), old.body(x))
print("The frozen body computes what the saved one did.")
