"""Stored values that look like a plain weight, or like a row of the table of encodings, and are neither."""

import json

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, save_checkpoint_vars, transforms
from sessinit.tests.helpers import assert_close, assert_same, noise, refused, saved_by, session_of, v1

FLOATS = noise(192, 192)
FP8, SCALE = FLOATS.astype(ml_dtypes.float8_e4m3fn), np.float32([0.5])


def dense(keras):
    return keras.Sequential([keras.Input((192,)), keras.layers.Dense(192, use_bias=False, name="fc")])


def written(folder, stored, config=None):
    save_checkpoint_vars({f"fc.{name}": value for name, value in stored.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder / "model.safetensors"


@pytest.mark.parametrize(
    ("stored", "method", "match"),
    [
        ({"weight": FP8, "weight_scale": noise(2, 2)}, None, "size of its blocks"),  # 96 or 128
        ({"weight": FP8, "weight_scale": noise(3)}, None, "do not fit"),  # one for each of q, k and v, of any sizes
        ({"weight": FP8}, "fp8", "another shard"),
        ({"weight": FP8, "weights_scaling_factor": SCALE}, None, "weights_scaling_factor"),
        ({"weight": FP8, "weight_amax": SCALE}, None, "weight_amax"),
        ({"weight": FP8, "weight_quantizer.scale": SCALE}, None, "quantizer"),
        ({"weight": FP8, "weight.scale": SCALE}, None, "scale"),
        ({"weight": FLOATS, "weight_scale": SCALE}, "bitnet", "weight_scale"),
        ({"weight": FLOATS, "weight_scale_inv": noise(2, 2)}, None, "weight_scale_inv"),
    ],
)
def test_scales_are_neither_guessed_nor_dropped(keras, tmp_path, stored, method, match):
    with refused(model := dense(keras), match):
        SmartInit(written(tmp_path, stored, method and {"quant_method": method}), layout="torch").init(model)


@pytest.mark.parametrize(
    ("stored", "method", "ignore"),
    [
        ({"weight": FP8, "input_scale": SCALE}, None, ()),
        ({"weight": FLOATS, "weight_scale": SCALE}, "compressed-tensors", ()),  # calibrated, and not yet compressed
        ({"weight": FLOATS, "weight_scale": SCALE}, None, "*weight_scale"),
    ],
)
def test_plain_weights_beside_scales(keras, tmp_path, stored, method, ignore):
    path = written(tmp_path, stored, method and {"quant_method": method})
    SmartInit(path, layout="torch", ignore=ignore).init(model := dense(keras))
    assert_same(model.get_weights(), [stored["weight"].astype("f4").T])


def test_a_weight_with_the_name_of_an_activation_keeps_its_scale():
    model = {"w_q": tf.Variable(FLOATS)}
    SmartInit({"w_q": FP8, "w_q_scale": SCALE, "w_q_input_scale": SCALE}).init(model)
    assert_close(model["w_q"], FP8.astype("f4") / 2)


def test_a_preset_among_the_groups_does_not_hide_the_config(keras, tmp_path):
    config = {"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}, "transform_config": {"a": 1}}
    with refused(model := dense(keras), "rotated"):
        SmartInit(written(tmp_path, {"weight": FP8, "weight_scale": SCALE}, config), layout="torch").init(model)


@pytest.mark.parametrize("operator", ["Mul", "Slice", "Cast"])
def test_float8_that_an_onnx_graph_scales_in_its_own_way(keras, tmp_path, operator):
    onnx = pytest.importorskip("onnx")
    node = onnx.helper.make_node
    nodes = {
        "Mul": [node("Cast", ["fc.weight"], ["t"], to=1), node("Mul", ["t", "scale"], ["w"])],
        "Slice": [node("Slice", ["fc.weight", "from", "to"], ["t"]), node("DequantizeLinear", ["t", "scale"], ["w"])],
        "Cast": [node("Cast", ["fc.weight"], ["w"], to=1)],
    }[operator]
    codes = onnx.helper.make_tensor("fc.weight", onnx.TensorProto.FLOAT8E4M3FN, FP8.shape, FP8.tobytes(), raw=True)
    others = {"scale": SCALE, "from": np.int64([0]), "to": np.int64([192])}
    tensors = [codes, *(onnx.numpy_helper.from_array(value, name) for name, value in others.items())]
    graph = onnx.helper.make_graph([*nodes, node("MatMul", ["x", "w"], ["y"])], "graph", [], [], tensors)
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "m.onnx")
    if operator == "Cast":
        SmartInit(path).init(model := dense(keras))
        assert_same(model.get_weights(), [FP8.astype("f4")])
    else:
        with refused(model := dense(keras), operator):
            SmartInit(path, layout="torch" if operator == "Mul" else None).init(model)


def lstm(keras):
    return keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4, name="rnn")])


@pytest.mark.parametrize("scope", ["cell", "lstm_cell"])
@pytest.mark.parametrize("order", ["iofj", "ojfi", "ifoj"])
def test_a_tf1_cell_with_another_order_of_gates(keras, tmp_path, scope, order):
    def graph():
        kernel, bias = v1.get_variable(f"rnn/{scope}/kernel", (7, 16)), v1.get_variable(f"rnn/{scope}/bias", 16)
        gates = dict(zip(order, tf.split(tf.nn.bias_add(noise(2, 7) @ kernel, bias), 4, 1), strict=True))
        state = noise(2, 4) * tf.sigmoid(gates["f"] + 1) + tf.sigmoid(gates["i"]) * tf.tanh(gates["j"])
        return tf.tanh(state) * tf.sigmoid(gates["o"]), v1.train.Saver()

    with session_of(graph) as (session, (_, saver)):
        path = saved_by(saver, session, tmp_path / "ckpt")
    options = {"rename": {f"rnn/{scope}": "rnn/lstm_cell"}, "transform": {"*bias": transforms.forget_bias(1)}}
    with refused(model := lstm(keras), "order of its gates"):
        SmartInit(path, **options).init(model)


def test_a_tf1_cell_with_layer_norms(keras):
    scope = "rnn/layer_norm_basic_lstm_cell"
    stored = {f"{scope}/kernel": noise(7, 16), f"{scope}/input/gamma": noise(4), f"{scope}/input/beta": noise(4)}
    with refused(model := lstm(keras), "order of its gates"):
        SmartInit(stored, rename={"layer_norm_basic_": ""}).init(model)


def test_cudnn_kernels_are_known_by_a_bias_that_the_layer_does_not_take(keras):
    stored = {"rnn/kernel": noise(3, 16), "rnn/recurrent_kernel": noise(4, 16), "rnn/bias": noise(32)}
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4, use_bias=False, name="rnn")])
    with refused(model, "cuDNN"):
        SmartInit(stored, rename={"rnn/": "rnn/lstm_cell/"}).init(model)
