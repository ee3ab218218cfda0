"""Ports from graphs whose constants, shapes or signatures could mislead."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from sessinit import PortFrom, SessInitError, SmartInit
from sessinit.tests.helpers import KERASES, noise, randomise, v1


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
    with pytest.raises(SessInitError, match="takes strings"):
        PortFrom(path, {"records": x}).init(twin)
