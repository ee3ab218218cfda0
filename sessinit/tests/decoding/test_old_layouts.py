"""The layouts of cuDNN, Keras 1, TensorFlow 1 and Theano."""

import importlib
import os

import h5py
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, transforms
from sessinit.cli.main import main
from sessinit.tests.helpers import (
    assert_close,
    noise,
    randomise,
    refused,
    saved_by,
    session_of,
    v1,
)


def legacy_file(path, weights, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(["layer"], "S"), **attributes)
        file.create_group("layer").attrs["weight_names"] = np.array(list(weights), "S")
        file["layer"].update(weights)
    return str(path)


def recurrent(keras, kind, **options):
    return keras.Sequential([keras.Input((5, 3)), getattr(keras.layers, kind)(4, name="layer", **options)])


@pytest.mark.parametrize(("kind", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_cudnn_layouts(keras, keras2, tmp_path, kind, gates):
    shapes = {"kernel": (3, 4 * gates), "recurrent_kernel": (4, 4 * gates), "bias": (8 * gates,)}
    stored = {f"layer/{name}:0": noise(*shape) - 0.5 for name, shape in shapes.items()}
    path = legacy_file(tmp_path / "m.h5", stored, keras_version="2.2.4", backend="tensorflow")
    (native := recurrent(keras2, kind)).load_weights(path)
    SmartInit(path, strict=True).init(model := recurrent(keras, kind))
    assert_close(model(x := noise(2, 5, 3)), native(x))


def old_hard_sigmoid(x):
    return tf.clip_by_value(0.2 * x + 0.5, 0, 1)


def test_keras_1_gates(keras, keras2, tmp_path):
    shapes = {"W": (3, 4), "U": (4, 4), "b": (4,)}
    stored = {f"layer_{part}_{gate}": noise(*shape) - 0.5 for gate in "icfo" for part, shape in shapes.items()}
    path = legacy_file(tmp_path / "m.h5", stored)
    (native := recurrent(keras2, "LSTM", recurrent_activation="hard_sigmoid")).load_weights(path)
    with refused(model := recurrent(keras, "LSTM"), "hard_sigmoid of Keras 1 and 2, and the layer has sigmoid"):
        SmartInit(path).init(model)
    model = recurrent(keras, "LSTM", recurrent_activation=old_hard_sigmoid)
    assert not SmartInit(path, strict=True).init(model).warnings
    assert_close(model(x := noise(2, 5, 3)), native(x))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_the_gate_activation_in_an_old_config_is_compared(keras2, keras3, tmp_path, suffix):
    def make(keras, gate):
        return keras.Sequential(
            [keras.Input((5, 3)), keras.layers.Bidirectional(keras.layers.GRU(4, recurrent_activation=gate))]
        )

    (saved := randomise(make(keras2, "hard_sigmoid"))).save(path := str(tmp_path / f"m{suffix}"))
    with refused(model := make(keras3, "hard_sigmoid"), "has the hard_sigmoid of Keras 3"):
        SmartInit(path).init(model)
    with keras3.saving.custom_object_scope({"old_hard_sigmoid": old_hard_sigmoid}):  # Bidirectional copies its layer
        SmartInit(path, strict=True).init(model := make(keras3, old_hard_sigmoid))
    assert_close(model(x := noise(2, 5, 3)), saved(x))


@pytest.mark.parametrize("form", ["while", "old while", "unrolled", "fused"])
def test_a_tf1_lstm_cell(keras, keras2, tmp_path, form, monkeypatch):
    cells = importlib.import_module(f"{keras2.__name__}.src.layers.rnn.legacy_cells")
    control_flow = importlib.import_module("tensorflow.python.ops.control_flow_util")
    monkeypatch.setattr(control_flow, "ENABLE_CONTROL_FLOW_V2", form != "old while")
    x = noise(2, 5, 3)

    def output():
        if form == "fused":
            kernel, bias = (v1.get_variable(f"rnn/lstm_cell/{n}", s) for n, s in (("kernel", (7, 16)), ("bias", 16)))
            states = dict.fromkeys(("cs_prev", "h_prev"), np.zeros((2, 4), "f4"))
            peepholes = dict.fromkeys(("wci", "wcf", "wco"), np.zeros(4, "f4"))
            settings = {"seq_len_max": 5, "cell_clip": -1, "forget_bias": 0.5}
            return tf.raw_ops.BlockLSTM(x=x.swapaxes(0, 1), w=kernel, b=bias, **states, **peepholes, **settings).h[-1]
        cell = cells.LSTMCell(4, forget_bias=0.5)
        if form == "unrolled":
            return v1.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32)[1].h
        return v1.nn.dynamic_rnn(cell, tf.constant(x), dtype=tf.float32)[1].h

    with session_of(lambda: (output(), v1.train.Saver())) as (session, (last, saver)):
        expected, path = session.run(last), saved_by(saver, session, tmp_path / "ckpt")
    options = {"rename": {"^rnn": "layer"}, "strict": True}
    model = recurrent(keras, "LSTM")
    assert not SmartInit(path, **options).init(model).warnings
    assert_close(model(x), expected)
    os.remove(path + ".meta")
    with refused(model := recurrent(keras, "LSTM"), "forget_bias"):
        SmartInit(path, **options).init(model)
    for statement in (transforms.forget_bias(0.5), lambda bias: bias + np.repeat(np.float32([0, 0.5, 0, 0]), 4)):
        SmartInit(path, transform={"*lstm_cell/bias": statement}, **options).init(randomise(model))
        assert_close(model(x), expected)


def test_reset_after_is_named(keras, tmp_path):
    recurrent(keras, "GRU", reset_after=False).save_weights(str(tmp_path / "m.weights.h5"))
    with refused(model := recurrent(keras, "GRU"), "reset_after"):
        SmartInit(tmp_path / "m.weights.h5").init(model)


def test_theano_kernels_are_flipped(keras, tmp_path):
    kernel, x = noise(3, 1, 1), noise(1, 6, 1)
    path = legacy_file(tmp_path / "m.h5", {"layer/kernel": kernel}, backend="theano")
    converted = str(tmp_path / "m.npz")
    assert main(["convert", path, converted]) == 0
    for source in (path, converted):
        model = keras.Sequential([keras.Input((6, 1)), keras.layers.Conv1D(1, 3, use_bias=False, name="layer")])
        SmartInit(source, transform={"*": transforms.overlap()}).init(model)
        assert_close(np.ravel(model(x)), np.convolve(x.ravel(), kernel.ravel(), "valid"))
