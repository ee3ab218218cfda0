"""A PyTorch Linear behind a Flatten, wherever the model's connections show it."""

import numpy as np
import pytest

from sessinit import SmartInit
from sessinit.tests.helpers import assert_close, noise, refused


def state_dict(inputs=12):
    return {"fc.weight": noise(2, inputs), "fc.bias": noise(2)}


def chain(keras, shape, *layers, functional=False):
    x = given = keras.Input(shape)
    if not functional:
        return keras.Sequential([given, *layers])
    for layer in layers:
        x = layer(x)
    return keras.Model(given, x)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("inside", ["flatten", "dense", "both"])
def test_sub_models_are_looked_through(keras, inside, functional):
    layers, stored, x = keras.layers, state_dict(), noise(5, 2, 2, 3)
    first, second = layers.Flatten(), layers.Dense(2, name="fc")
    if inside != "dense":
        first = chain(keras, (2, 2, 3), first, functional=True) if functional else keras.Sequential([first])
    if inside != "flatten":
        second = chain(keras, (12,), second, functional=True) if functional else keras.Sequential([second])
    model = chain(keras, (2, 2, 3), first, layers.ReLU(), second, functional=functional)
    options = {"layout": "torch", "prefix": "" if inside == "flatten" else second.name}
    with refused(model, "follows a Flatten") as caught:
        SmartInit(stored, **options).init(model)
    SmartInit(stored, **options, **caught.value.report.hints[0].options).init(model)
    flat = np.maximum(x, 0).transpose(0, 3, 1, 2).reshape(5, 12)
    assert_close(model(x), flat @ stored["fc.weight"].T + stored["fc.bias"])


def test_an_image_beside_other_inputs_is_refused_without_a_hint(keras):
    layers, inputs = keras.layers, [keras.Input((3,)), keras.Input((2, 2, 3))]
    joined = layers.Concatenate()([inputs[0], layers.Flatten()(inputs[1])])
    model = keras.Model(inputs, layers.Dense(2, name="fc")(joined))
    with refused(model, "with a function") as caught:
        SmartInit(state_dict(15), layout="torch").init(model)
    assert not caught.value.report.hints


def test_a_flatten_that_gives_pytorchs_order_needs_no_step(keras):
    layers, stored, x = keras.layers, state_dict(), noise(5, 4, 3)
    flatten = layers.Flatten(data_format="channels_first")
    model = chain(keras, (4, 3), layers.MaxPooling1D(1), flatten, layers.Dense(2, name="fc"))
    SmartInit(stored, layout="torch").init(model)
    assert_close(model(x), x.transpose(0, 2, 1).reshape(5, 12) @ stored["fc.weight"].T + stored["fc.bias"])
