"""Models that were changed before the load: a larger vocabulary, or quantised layers."""

import numpy as np
import pytest

from sessinit import SmartInit
from sessinit.tests.helpers import assert_close, randomise, refused

IDS = np.arange(8).reshape(4, 2) % 5


def language_model(keras, words=5):
    layers = keras.layers
    inner = [layers.Embedding(words, 4, name="table"), layers.LayerNormalization(name="norm")]
    inner += [layers.Dense(6, name="up"), layers.Dense(4, name="down"), layers.Dense(words, name="scores")]
    return keras.Sequential([keras.Input((2,)), *inner])


def wrapped(keras, inner):
    return keras.Sequential([keras.Input((2,)), inner, keras.layers.Dense(2, name="head")])


def test_one_hint_keeps_the_table_and_the_scores_of_a_wrapped_model(keras3, tmp_path):
    original, path = randomise(language_model(keras3)), tmp_path / "lm.weights.h5"
    original.save_weights(path)
    model = wrapped(keras3, inner := language_model(keras3, 7))
    with refused(model, "does not fit") as caught:
        SmartInit(path).init(model)
    SmartInit(path, **caught.value.report.hints[0].options).init(model)
    assert_close(inner(IDS)[..., :5], original(IDS))


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_wrapped_model_is_found_if_either_side_is_quantised(keras3, tmp_path, mode):
    original, path = randomise(language_model(keras3)), tmp_path / "lm.weights.h5"
    original.save_weights(path)
    (inner := language_model(keras3)).quantize(mode)
    SmartInit(path).init(wrapped(keras3, inner))
    original.quantize(mode)
    assert_close(inner(IDS), original(IDS))
    original.save_weights(path)
    SmartInit(path).init(wrapped(keras3, inner := language_model(keras3)))
    SmartInit(path).init(alone := language_model(keras3))
    assert_close(inner(IDS), alone(IDS))
