"""Ports from graphs whose constants, shapes or signatures could mislead."""

import itertools
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from sessinit import PortFrom, SessInitError, SmartInit, load_checkpoint_vars
from sessinit.tests.helpers import KERASES, assert_same, noise, randomise, v1, values_of

layers = keras.layers


def export(model, path):
    for layer in model.layers:
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    model.export(str(path))
    return path


@pytest.mark.parametrize("library", KERASES)
def test_a_normalization_replays_on_a_later_export(library, tmp_path):
    def network():
        layers = KERASES[library].layers
        return KERASES[library].Sequential([layers.Input((3,)), layers.Normalization(), layers.Dense(2)])

    report = PortFrom(export(randomise(network()), tmp_path / "first"), noise(4, 3)).init(network())
    later, twin, x = randomise(network()), network(), noise(4, 3)
    SmartInit(export(later, tmp_path / "later"), mapping=report.mapping).init(twin)
    np.testing.assert_allclose(twin(x), later(x), atol=1e-5)


@pytest.mark.parametrize("library", KERASES)
@pytest.mark.parametrize(("features", "units"), [(2, 3), (3, 2)])
def test_a_gru_whose_bias_has_the_shape_of_a_kernel(library, features, units, tmp_path):
    def network():
        layers = KERASES[library].layers
        return KERASES[library].Sequential([layers.Input((4, features)), layers.GRU(units)])

    original, twin = network(), network()
    original.set_weights([noise(*weight.shape) - 0.5 for weight in original.get_weights()])
    PortFrom(export(original, tmp_path / "saved"), noise(3, 4, features)).init(twin)
    np.testing.assert_equal(twin.get_weights(), original.get_weights())


def test_a_norm_without_a_scale_behind_a_parser(tmp_path):
    path, x = str(tmp_path / "saved"), noise(2, 3, 3, 2)
    with tf.Graph().as_default(), v1.Session() as session:
        records = v1.placeholder("string", name="records")
        image = tf.io.parse_example(records, {"image": tf.io.FixedLenFeature((3, 3, 2), "float32")})["image"]
        image = tf.identity(image)
        ones, stored = tf.constant(1.0, shape=[2]), [v1.Variable(noise(2)) for _ in range(3)]
        normed = v1.nn.fused_batch_norm(image, ones, *stored, is_training=False)[0]
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, path, {"image": image}, {"normed": normed})
        expected = session.run(normed, {image: x})
    twin = keras.Sequential([keras.Input((3, 3, 2)), keras.layers.BatchNormalization()])
    report = PortFrom(path, noise(2, 3, 3, 2)).init(twin)
    SmartInit(path, mapping=report.mapping).init(randomise(twin))
    np.testing.assert_allclose(twin(x), expected, atol=1e-5)
    with pytest.raises(SessInitError, match=r"takes strings.*PortFrom\(.*\{'ParseExample/\w+:0': \.\.\.\}"):
        PortFrom(path, {"records": x}).init(twin)


def test_no_file_is_read_for_a_shape(tmp_path):
    path, kernel, bias = tmp_path / "graph.pb", noise(4, 3), noise(3)
    with tf.Graph().as_default() as graph:
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(noise(2, 4))).get_next()
        size = tf.strings.to_number(tf.io.read_file(str(tmp_path / "size")), tf.int32)
        tf.add(tf.reshape(tf.abs(batch, "batch"), tf.stack([size, 4]), "x") @ kernel, bias, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    (tmp_path / "size").write_text("777")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    PortFrom(path, {"x": noise(2, 4)}, outputs="y").init(model)
    assert_same(values_of(model), [kernel, bias])
    with pytest.raises(SessInitError, match=r"'batch' has the shape \(2, 4\)"):
        PortFrom(path, {"batch": noise(2, 5)}, outputs="y").init(model)


def quantised(weight, dtype, mode, name, **options):
    """As TensorFlow's graph transforms leave a weight."""
    others = 0 if options.get("axis") == 1 else None
    with tf.Graph().as_default(), v1.Session() as session:
        made = tf.quantization.quantize(weight, weight.min(others), weight.max(others), dtype, mode, **options)
        codes, least, greatest = session.run(made)
    return tf.quantization.dequantize(tf.constant(codes, dtype), least, greatest, mode, name, **options)


def test_dequantize(tmp_path):
    kinds = itertools.product((tf.quint8, tf.qint8, tf.qint16), ("MIN_COMBINED", "MIN_FIRST", "SCALED"), [{}])
    kinds = [*kinds, (tf.qint8, "SCALED", {"narrow_range": True, "axis": 1}), (tf.quint8, "MIN_COMBINED", {"axis": 1})]
    with tf.Graph().as_default(), v1.Session() as session:
        weights = {
            f"w{index}": quantised(noise(5, 3) - 0.6, dtype, mode, f"w{index}", **options)
            for index, (dtype, mode, options) in enumerate(kinds)
        }
        (tmp_path / "frozen.pb").write_bytes(session.graph_def.SerializeToString())
        expected = session.run(weights)
    stored = load_checkpoint_vars(tmp_path / "frozen.pb")
    assert stored.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(stored[name], value, atol=1e-6, err_msg=name)


def test_quantised_weights_port_and_quantised_activations_do_not(tmp_path):
    path, x = tmp_path / "frozen.pb", noise(2, 4)
    with tf.Graph().as_default(), v1.Session() as session:
        kernel, bias = quantised(noise(4, 3) - 0.5, tf.quint8, "MIN_FIRST", "kernel"), noise(3)
        logits = tf.add(v1.placeholder("float32", (None, 4)) @ kernel, bias, "logits")
        tf.quantization.dequantize(tf.bitcast(tf.cast(logits, "uint8"), tf.quint8), 0, 1, name="rounded")
        path.write_bytes(session.graph_def.SerializeToString())
        expected = [session.run(kernel), bias]
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    report = PortFrom(path, x, outputs="logits", strict=True).init(model)
    SmartInit(path, mapping=report.mapping).init(randomise(model))
    for actual, value in zip(values_of(model), expected, strict=True):
        np.testing.assert_allclose(actual, value, atol=1e-6)
    with pytest.raises(SessInitError, match=r"quantised values, in Dequantize \(at 'rounded'\)"):
        PortFrom(path, x, outputs="rounded").init(model)


def test_a_session_with_partitions_and_with_variables_that_have_no_value():
    table, tokens = noise(9, 4), np.arange(6).reshape(2, 3)
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(9, 4), layers.Dense(3, use_bias=False)]
    )
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.get_variable("kernel", (4, 3), partitioner=v1.fixed_size_partitioner(2))
        rows, _ = v1.Variable(table, name="table"), v1.Variable(noise(3), name="spare")
        tf.matmul(tf.gather(rows, v1.placeholder("int32", (None, 3))), parts)
        session.run(v1.variables_initializer(list(parts)))
        with pytest.raises(SessInitError, match="no value for the variables table,"):
            PortFrom(session, tokens).init(model)
        session.run(rows.initializer)
        PortFrom(session, tokens).init(model)
        kernel = session.run(parts.as_tensor())
    assert_same(values_of(model), [table, kernel])


@pytest.mark.parametrize("library", KERASES)
def test_recurrent_layers_that_keras_has_unrolled(library, tmp_path):
    def network(keras, **options):
        layers, options = keras.layers, {"return_sequences": True, **options}
        body = [layers.LSTM(3, **options), layers.GRU(4, **options), layers.GRU(3, reset_after=False, **options)]
        return keras.Sequential([keras.Input((3, 3)), layers.Dense(3), *body, layers.SimpleRNN(3, **options)])

    original, twin = randomise(network(KERASES[library], unroll=True)), network(keras)
    PortFrom(export(original, tmp_path), noise(2, 3, 3)).init(twin)
    assert_same(values_of(twin), values_of(original))


def test_a_message_offers_a_port_of_the_file_only_if_it_has_a_graph(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False, name="fc")])
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.Variable(noise(3, 4), name="fc/kernel")
        tf.matmul(v1.placeholder("float32", (None, 4)), kernel, transpose_b=True)
        session.run(kernel.initializer)
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    with pytest.raises(SessInitError, match="another layout") as error:
        SmartInit(path).init(model)
    call = re.search(r"PortFrom\(.*?\)", str(error.value))[0]
    assert eval(call, {"PortFrom": PortFrom, "inputs": noise(2, 4)}).init(model).ok
    os.remove(path + ".meta")
    with pytest.raises(SessInitError, match=r"PortFrom\(original, inputs\) with the model"):
        SmartInit(path).init(model)


def test_a_constant_beside_variables_replays(tmp_path):
    table, kernel, tokens = noise(9, 4), noise(4, 3), np.arange(6).reshape(2, 3)
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(9, 4), layers.Dense(3, use_bias=False)]
    )
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder("int32", (None, 3))
        result = tf.gather(table, given) @ v1.Variable(kernel)
        session.run(v1.global_variables_initializer())
        checkpoint = v1.train.Saver().save(session, str(tmp_path / "model"))
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"tokens": given}, {"result": result})
    module = tf.Module()
    module.kernel = tf.Variable(kernel)
    module.call = tf.function(lambda x: tf.gather(table, x) @ module.kernel, [tf.TensorSpec((None, 3), "int32")])
    tf.saved_model.save(module, str(tmp_path / "module"), module.call)
    for path in (tmp_path / "saved", tmp_path / "module", checkpoint):
        mapping = PortFrom(path, tokens).init(model).mapping
        SmartInit(path, mapping=mapping, strict=True).init(randomise(model))
        assert_same(values_of(model), [table, kernel])
    os.remove(checkpoint + ".meta")
    with pytest.raises(SessInitError, match="lacks: constants/"):
        SmartInit(checkpoint, mapping=mapping).init(model)
