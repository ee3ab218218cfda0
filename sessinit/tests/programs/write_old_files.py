"""Writes a file of tests/old_files with the Keras that is installed, and that Keras's output for it.

    KERAS_BACKEND=theano THEANO_FLAGS=cxx=,optimizer=None python write_old_files.py keras2_theano

| File | Written on Python 3.6 with |
|---|---|
| keras1_theano | keras 1.2.2, theano 0.9.0 |
| keras1_tensorflow | keras 1.2.2, tensorflow 1.4.0 |
| keras2_theano | keras 2.2.4, theano 1.0.4 |
"""

import sys

import keras
import numpy as np
from keras import layers

if keras.__version__ < "2":
    chain = [
        layers.Convolution2D(4, 3, 3, dim_ordering="tf", input_shape=(6, 6, 2), name="image"),
        layers.Deconvolution2D(4, 3, 3, (2, 6, 6, 4), dim_ordering="tf", name="up"),
        layers.Reshape((36, 4)),
        layers.Convolution1D(3, 3, name="line"),
        layers.LSTM(4, return_sequences=True, name="lstm"),
        layers.GRU(3, name="gru"),
    ]
else:
    chain = [
        layers.Conv2D(4, 3, input_shape=(6, 6, 2), name="image"),
        layers.Conv2DTranspose(3, 3, strides=2, name="up"),
        layers.SeparableConv2D(2, 3, name="separable"),
        layers.DepthwiseConv2D(3, name="each"),
        layers.Reshape((25, 2)),
        layers.Conv1D(3, 3, name="line"),
        layers.LocallyConnected1D(2, 3, strides=10, name="local"),
    ]
model, chance = keras.models.Sequential(chain), np.random.RandomState(0)
model.set_weights([chance.uniform(-0.5, 0.5, weight.shape).astype("float32") for weight in model.get_weights()])
x = chance.uniform(-1, 1, (2, 6, 6, 2)).astype("float32")
model.save_weights(sys.argv[1] + ".h5")
np.savez(sys.argv[1], x=x, y=model.predict(x))
