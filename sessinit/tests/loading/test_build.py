"""`init.build(make_model)` must end exactly as a plain build and `init` do."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, export, transforms
from sessinit.backends.tensorflow import lazy_initialisers
from sessinit.tests import models
from sessinit.tests.helpers import assert_same, noise, randomise, two_replicas, values_of


def assert_as_plain(keras, init, make_model):
    keras.utils.set_random_seed(1)
    expected = init.init(plain := make_model())
    keras.utils.set_random_seed(1)
    model, report = init.build(make_model)
    assert_same(values_of(model), values_of(plain))
    assert len(report.loaded) == len(expected.loaded) > 0
    return model


@pytest.mark.parametrize("name", models.BUILDERS)
@pytest.mark.parametrize("ignore", [(), "*kernel"])
def test_built_in_layers(keras, tmp_path, name, ignore):
    build, _ = models.BUILDERS[name]
    randomise(build(keras)).save_weights(path := str(tmp_path / "m.weights.h5"))
    assert_as_plain(keras, SmartInit(path, ignore=ignore), lambda: build(keras))


def test_only_the_unloaded_initialisers_run(keras, monkeypatch):
    if not lazy_initialisers.is_available():
        pytest.skip("the fast paths are off")
    shapes, draw = [], keras.initializers.VarianceScaling.__call__

    def counted(self, shape, *arguments, **keywords):
        shapes.append(tuple(shape))
        return draw(self, shape, *arguments, **keywords)

    monkeypatch.setattr(keras.initializers.VarianceScaling, "__call__", counted)
    init = SmartInit([{"a/kernel": noise(3, 3)}, {"b/kernel": noise(3, 3)}])
    init.build(lambda: models.stack(keras, "a", "b", keras.layers.Dense(5)))
    assert shapes == [(3, 5)]


MEDDLING = {
    "copy": lambda a, b: b.kernel.assign(a.kernel),
    "scale": lambda a, b: b.kernel.assign(b.kernel * 0.1),
    "numpy": lambda a, b: b.set_weights(a.get_weights()),
    "call": lambda a, b: b.bias.assign(a(tf.ones((1, 3)))[0]),
    "trace": lambda a, b: b.bias.assign(tf.function(a)(tf.ones((1, 3)))[0]),
    "thread": lambda a, b: (t := threading.Thread(target=lambda: b.kernel.assign(a.kernel)), t.start(), t.join()),
}


@pytest.mark.parametrize("how", MEDDLING)
def test_code_that_uses_a_weight_while_building(keras, how):
    def make_model():
        model = models.stack(keras, "a", "b")
        MEDDLING[how](*model.layers)
        return model

    assert_as_plain(keras, SmartInit({"a/kernel": noise(3, 3)}), make_model)


def test_a_variable_that_is_filled_in_part(keras):
    init = SmartInit({"a/kernel": noise(2, 2)}, transform={"a/kernel": transforms.overlap()})
    assert_as_plain(keras, init, lambda: models.stack(keras, "a"))


def test_a_mapping_a_strategy_and_a_module(keras, tmp_path):
    def mirrored():
        with two_replicas().scope():
            return models.stack(keras, "a", "b")

    def module():
        made = tf.Module()
        made.a, made.gain = keras.layers.Dense(3), tf.Variable(lambda: tf.random.normal((2,)))
        made.a.build((None, 3))
        return made

    stored = {"a/kernel": noise(3, 3)}
    mapping = SmartInit(stored).init(models.stack(keras, "a", "b")).mapping
    assert_as_plain(keras, SmartInit(stored, mapping=mapping), mirrored)
    export(SmartInit(stored).build(module)[0], tmp_path / "m.npz")
    assert_same([np.load(tmp_path / "m.npz")["a/kernel"]], list(stored.values()))


def test_a_refused_load_leaves_no_placeholder_and_no_patch(keras):
    held = []
    keras.utils.set_random_seed(1)
    with pytest.raises(SessInitError, match="does not fit"):
        SmartInit({"a/kernel": noise(2, 2)}).build(lambda: held.append(models.stack(keras, "a")) or held[0])
    keras.utils.set_random_seed(1)
    assert_same(values_of(held[0]), values_of(plain := models.stack(keras, "a")))
    assert {type(getattr(w, "_value", w)) for w in held[0].weights + plain.weights} == {type(tf.Variable(0))}
