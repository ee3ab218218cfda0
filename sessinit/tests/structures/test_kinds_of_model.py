"""Less common models and ways of saving them."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SmartInit
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_close,
    assert_same,
    noise,
    randomise,
    save_as,
    session_of,
    two_replicas,
    v1,
    values_of,
)
from sessinit.tests.models import stack

X = noise(4, 3)


def containers(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            Dense = keras.layers.Dense
            self.towers = {"z": Dense(3), "a": Dense(3)}
            self.branches = {"z": Dense(3), "a": Dense(3)}
            self.grid = [[Dense(3), Dense(3)], [Dense(3)]]
            self.tied = self.also = Dense(3)
            self.inner = keras.Sequential([Dense(3), self.tied])
            self.loose = [self.add_weight(shape=(3,)), self.add_weight(shape=(3,))]
            self.unused = Dense(3)

        def call(self, x):
            for layer in (
                *self.towers.values(),
                *self.branches.values(),
                *self.grid[0],
                *self.grid[1],
                self.tied,
                self.inner,
            ):
                x = tf.tanh(layer(x))
            return x * self.loose[0] + self.loose[1]

    model = Net()
    model(X)
    return model


@pytest.mark.parametrize("how", ["h5", "weights.h5"])
def test_containers_shared_and_unused_layers(how, writer, keras, tmp_path):
    if how == "h5" and hasattr(writer, "ops"):
        pytest.skip("Keras 3 cannot write a model with two weights of its own in the old format")
    saved = randomise(containers(writer))
    keras.layers.Dense(1)  # so that the two sides' automatic names cannot agree by chance
    model = containers(keras)
    if how == "h5" and not hasattr(writer, "ops"):
        for number, variable in enumerate(saved.loose):  # or Keras 2 cannot write them
            variable._handle_name = f"Variable_{number}:0"
    SmartInit(save_as(saved, writer, how, tmp_path), strict=True).init(model)
    assert_close(model(X), saved(X))


@pytest.mark.parametrize("kind", ["sequential", "subclassed"])
def test_tf_saved_model_save(kind, writer, keras, tmp_path):
    build, given = models.BUILDERS[kind]
    saved, model = randomise(build(writer)), build(keras)
    tf.saved_model.save(saved, str(tmp_path))
    SmartInit(tmp_path, strict=True).init(model)
    assert_close(model(given), saved(given))


@pytest.mark.parametrize("how", ["weights.h5", "keras", "h5", "checkpoint"])
def test_a_trained_model_with_metrics_and_preprocessing(how, writer, keras, tmp_path):
    def build(keras):
        L = keras.layers
        layers = [L.IntegerLookup(vocabulary=[5, 7]), L.Embedding(3, 3), L.Dropout(0.1), L.GRU(2), L.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    saved, model, tokens = build(writer), build(keras), np.array([[5, 7], [7, 1]])
    saved.fit(tokens, noise(2, 1), verbose=0)
    report = SmartInit(save_as(saved, writer, how, tmp_path), strict=True).init(model)
    assert_close(model(tokens), saved(tokens))
    assert not report.missing and set(report.unused) <= report.training_state


@pytest.mark.parametrize("setting", ["plain", "mirrored", "loss scale"])
def test_resume_with_fit(keras, setting, tmp_path):
    def job():
        mirrored = setting == "mirrored"
        with two_replicas().scope() if mirrored else contextlib.nullcontext():
            model, optimizer = stack(keras, None, None), keras.optimizers.Adam(0.05)
            if setting == "loss scale":
                optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
            model.compile(optimizer, "mse")
            return model, tf.train.Checkpoint(model=model, optimizer=optimizer)

    (saved, state), (model, target) = job(), job()
    saved.fit(X, X, epochs=2, verbose=0)
    state.save(str(tmp_path / "ckpt"))
    AutoResume(tmp_path).init(target)
    for each in (saved, model):
        each.fit(X, X, epochs=2, verbose=0, shuffle=False)
    assert_close(model(X), saved(X))


def test_a_built_sonnet_model_by_name_and_by_structure(snt, tmp_path):
    images = noise(2, 6, 6, 3)
    saved, by_graph, by_name = (models.sonnet_net(snt) for _ in "abc")
    for net in (saved, by_graph, by_name):
        net(images * (1 + (net is saved)), training=True)
    path = tf.train.Checkpoint(module=saved, other=tf.Variable(noise(2))).save(str(tmp_path / "c"))
    SmartInit(path, strict=True).init(by_graph)
    SmartInit({**{v.name: v for v in saved.variables}, "other": noise(2)}, strict=True).init(by_name)
    assert_same([by_graph(images), by_name(images)], [saved(images)] * 2)


@pytest.mark.parametrize("how", ["h5", "checkpoint"])
def test_a_keras_file_into_a_session(how, keras2, tmp_path):
    saved = randomise(stack(keras2, "a", "b"))
    with session_of(lambda: [v1.get_variable(w.name[:-2], w.shape) for w in saved.weights]) as (session, variables):
        SmartInit(save_as(saved, keras2, how, tmp_path), strict=True).init(session)
        assert_same(session.run(variables), values_of(saved))


def test_a_keras_model_in_a_graph(keras2, tmp_path):
    saved = randomise(stack(keras2, None, None))
    path, expected = save_as(saved, keras2, "h5", tmp_path), values_of(saved)
    with tf.Graph().as_default(), v1.Session() as session:
        model = stack(keras2, None, None)
        SmartInit(path, strict=True).init(model)
        assert_same(session.run(model.weights), expected)


def test_a_list_of_models_and_keras_variables(keras):
    first, second = stack(keras, "fc", name="first"), stack(keras, "fc", name="second")
    stored = {"first/fc/bias": noise(3), "second/fc/bias": noise(3)}
    SmartInit(stored).init([first, second])
    assert_same([values_of(first)[1], values_of(second)[1]], list(stored.values()))
    SmartInit({"b": stored["second/fc/bias"]}).init({"b": first.weights[1]})
    assert_same(values_of(first)[1:], [stored["second/fc/bias"]])


def test_a_subclass_into_a_sequential_with_its_layer_names(keras3, keras, tmp_path):
    saved, model = (
        randomise(models.subclassed(keras3)),
        stack(keras, *(keras.layers.Dense(n, name=name) for n, name in ((4, "stem"), (2, "head")))),
    )
    SmartInit(save_as(saved, keras3, "weights.h5", tmp_path), strict=True).init(model)
    assert_same(values_of(model), values_of(saved.stem) + values_of(saved.head))
