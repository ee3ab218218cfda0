"""Twins that have a batch norm more or less than their original."""

import keras
import pytest

from sessinit import PortFrom, SessInitError, compare
from sessinit.tests.helpers import assert_same, noise, randomise, values_of

L = keras.layers


def net(normed, use_bias=True, classes=3):
    norm = [L.BatchNormalization(name="bn")] if normed else []
    body = [L.Dense(5, use_bias=use_bias, name="body"), *norm, L.ReLU(), L.Dense(classes, name="head")]
    return keras.Sequential([keras.Input((4,)), *body])


def test_a_new_norm_that_is_ignored_leaves_the_bias_to_its_layer():
    original, model = randomise(net(False)), net(True, classes=2)
    PortFrom(original, noise(2, 4), ignore=["bn", "head"]).init(model)
    assert_same(values_of(model.layers[0]), values_of(original.layers[0]))
    assert model.get_layer("bn").trainable


def test_a_forgotten_norm_is_named():
    original, model, x = randomise(net(True)), net(False), noise(2, 4)
    for name in ("body", "head"):
        model.get_layer(name).set_weights(original.get_layer(name).get_weights())
    assert "bn" in compare(original, model, x).cause
    assert "a batch norm after body, and the model has none" in " ".join(PortFrom(original, x).init(model).notes)
    assert compare(original, model, x).ok
    with pytest.raises(SessInitError, match="bn") as error:
        PortFrom(randomise(net(True, use_bias=False)), x).init(net(False, use_bias=False))
    assert "use_bias" not in str(error.value)
