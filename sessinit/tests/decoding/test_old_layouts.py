"""The layouts of cuDNN, Keras 1, TensorFlow 1 and Theano."""

import importlib
import json
import os

import h5py
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, open_weights, save_checkpoint_vars, transforms
from sessinit.cli.main import main
from sessinit.tests.helpers import (
    ROOT,
    assert_close,
    noise,
    randomise,
    refused,
    saved_by,
    session_of,
    v1,
)

OLD_FILES = ROOT / "sessinit/tests/old_files"


def legacy_file(path, weights, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(["layer"], "S"), **attributes)
        file.create_group("layer").attrs["weight_names"] = np.array(list(weights), "S")
        file["layer"].update(weights)
    return str(path)


def recurrent(keras, kind, **options):
    return keras.Sequential([keras.Input((5, 3)), getattr(keras.layers, kind)(4, name="layer", **options)])


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cudnn_layouts(keras, keras2, tmp_path, kind):
    """Its layers are built and saved on any machine, but run only on a GPU. Keras 2's loader converts them too."""
    layers = importlib.import_module(f"{keras2.__name__}.src.layers.rnn.cudnn_{kind.lower()}")
    saved = keras2.Sequential([keras2.Input((5, 3)), getattr(layers, f"CuDNN{kind}")(4, name="layer")])
    randomise(saved).save_weights(path := str(tmp_path / "m.h5"))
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


def convolving(keras, cls, filters, channels, **options):
    return keras.Sequential([keras.Input((6, 6, channels)), cls(filters, 3, name="layer", **options)])


@pytest.mark.parametrize("shown_by, filters, channels", [("bias", 5, 4), ("shape", 3, 4), ("config", 3, 3)])
def test_keras_1_kernels_with_their_channels_first(keras, tmp_path, shown_by, filters, channels):
    kernel, layer = noise(filters, channels, 3, 3), {"name": "layer", "dim_ordering": "th"}
    config = json.dumps([{"class_name": "Convolution2D", "config": layer}] if shown_by == "config" else {})
    path = legacy_file(tmp_path / "m.h5", {"layer_W": kernel, "layer_b": noise(filters)}, model_config=config)
    for cls, axes in ((keras.layers.Conv2D, (2, 3, 1, 0)), (keras.layers.Conv2DTranspose, (2, 3, 0, 1))):
        with refused(model := convolving(keras, cls, filters, channels), 'dim_ordering="th"'):
            SmartInit(path).init(model)
        SmartInit(path, transform={"*kernel": transforms.transpose(2, 3, 1, 0)}).init(model)
        assert_close(model.get_weights()[0], kernel.transpose(axes)[::-1, ::-1])
    assert main(["convert", path, str(tmp_path / "m.npz")]) == 2


def test_a_keras_1_kernel_that_fits_in_both_orders_needs_its_own_stated(keras, tmp_path):
    path = legacy_file(tmp_path / "m.h5", {"layer_W": (kernel := noise(3, 3, 3, 3)), "layer_b": noise(3)})
    with refused(model := convolving(keras, keras.layers.Conv2D, 3, 3), "nothing shows the dim_ordering"):
        SmartInit(path).init(model)
    for axes in ((0, 1, 2, 3), (2, 3, 1, 0)):
        SmartInit(path, transform={"*kernel": transforms.transpose(axes)}).init(model)
        assert_close(model.get_weights()[0], kernel.transpose(axes)[::-1, ::-1])


def test_a_transposed_convolution_of_keras_1_is_swapped_or_refused(keras, tmp_path, capsys):
    class Up(keras.layers.Conv2DTranspose):
        pass

    path = legacy_file(tmp_path / "m.h5", {"layer_W:0": (kernel := noise(3, 3, 4, 4)), "layer_b:0": noise(4)})
    SmartInit(path).init(model := convolving(keras, Up, 4, 4))
    assert_close(model.get_weights()[0], kernel.swapaxes(2, 3))
    assert main(["convert", path, str(tmp_path / "m.npz")]) == 2
    assert "transposed convolution" in capsys.readouterr().err
    with pytest.raises(SessInitError, match="transposed convolution"):
        save_checkpoint_vars(open_weights(path), str(tmp_path / "m.npz"))
    plain = legacy_file(tmp_path / "plain.h5", {"convolution2d_1_W:0": kernel})
    assert main(["convert", plain, str(tmp_path / "m.npz")]) == 0


def keras_1_file(path, weights):
    """`weights`: by the layer's name and then the letter that Keras 1 puts after it."""
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = [layer.encode() for layer in weights]
        for layer, own in weights.items():
            file.create_group(layer).attrs["weight_names"] = [f"{layer}_{letter}".encode() for letter in own]
            for letter, value in own.items():
                file[layer][f"{layer}_{letter}"] = value
    return path


def test_a_slash_in_a_name_does_not_hide_keras_1(keras2, tmp_path):
    kernel = noise(3, 3, 4, 4)
    path = keras_1_file(tmp_path / "m.h5", {"dec/up1": {"W:0": kernel, "b:0": noise(4)}})
    model = keras2.Sequential([keras2.Input((6, 6, 4)), keras2.layers.Conv2DTranspose(4, 3, name="dec/up1")])
    SmartInit(path).init(model)
    assert_close(model.get_weights()[0], kernel.swapaxes(2, 3))


def test_old_kernels_are_turned_for_plain_variables_too(tmp_path):
    first, second = noise(3, 3, 4, 4), noise(3, 3, 4, 4)
    stored = {"conv": {"W": first, "b": noise(4)}, "deconvolution2d_1": {"W": second, "b": noise(4)}}
    model = {"down": tf.Variable(0 * first), "up": tf.Variable(0 * second)}
    rename = {".*conv_W": "down", ".*_1_W": "up"}
    SmartInit(keras_1_file(tmp_path / "m.h5", stored), rename=rename).init(model)
    assert_close(model["down"], first[::-1, ::-1])
    assert_close(model["up"], second[::-1, ::-1].swapaxes(2, 3))


def test_a_dense_behind_keras_1s_channels_first_is_refused_until_it_is_reordered(keras, tmp_path):
    kernel, matrix, x, layers = noise(5, 4, 1, 1), noise(20, 2), noise(3, 2, 2, 4), keras.layers
    stored = {"c": {"W:0": kernel, "b:0": np.zeros(5, "f")}, "d": {"W:0": matrix, "b:0": np.zeros(2, "f")}}
    path, steps = keras_1_file(tmp_path / "m.h5", stored), {"c/kernel": transforms.transpose(2, 3, 1, 0)}
    body = layers.Conv2D(5, 1, name="c"), layers.Flatten(), layers.Dense(2, name="d")
    with refused(model := keras.Sequential([keras.Input((2, 2, 4)), *body]), "Keras 1 flattens"):
        SmartInit(path, transform=steps).init(model)
    SmartInit(path, transform={**steps, "d/kernel": transforms.flatten_to_channels_last(5)}).init(model)
    image = np.einsum("bhwi,oi->bohw", x, kernel[:, :, 0, 0])
    assert_close(model(x), image.reshape(3, 20) @ matrix, 1e-4)


def assert_as_written(model, source, name):
    """programs/write_old_files.py made these files, with the old libraries themselves."""
    SmartInit(source, strict=True).init(model)
    with np.load(OLD_FILES / f"{name}.npz") as written:
        assert_close(model(written["x"]), written["y"])


@pytest.mark.parametrize("name", ["keras1_theano", "keras1_tensorflow"])
def test_files_of_keras_1(keras, name):
    layers, gates = keras.layers, {"recurrent_activation": old_hard_sigmoid}
    chain = [
        layers.Conv2D(4, 3, name="image"),
        layers.Conv2DTranspose(4, 3, name="up"),
        layers.Reshape((36, 4)),
        layers.Conv1D(3, 3, name="line"),
        layers.LSTM(4, return_sequences=True, name="lstm", **gates),
        layers.GRU(3, reset_after=False, name="gru", **gates),
    ]
    assert_as_written(keras.Sequential([keras.Input((6, 6, 2)), *chain]), OLD_FILES / f"{name}.h5", name)


def test_a_file_of_keras_2_on_theano(keras2, tmp_path):
    layers, path = keras2.layers, OLD_FILES / "keras2_theano.h5"
    chain = [
        layers.Conv2D(4, 3, name="image"),
        layers.Conv2DTranspose(3, 3, strides=2, name="up"),
        layers.SeparableConv2D(2, 3, name="separable"),
        layers.DepthwiseConv2D(3, name="each"),
        layers.Reshape((25, 2)),
        layers.Conv1D(3, 3, name="line"),
        layers.LocallyConnected1D(2, 3, strides=10, name="local"),
    ]
    model = keras2.Sequential([keras2.Input((6, 6, 2)), *chain])
    assert_as_written(model, path, "keras2_theano")
    assert main(["convert", str(path), str(tmp_path / "m.npz")]) == 0
    assert_as_written(randomise(model), tmp_path / "m.npz", "keras2_theano")
