"""`ema=True` takes the moving averages or refuses, and a model's own averages follow a load."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit
from sessinit.tests.helpers import assert_same, fresh, noise, randomise, refused, two_replicas, values_of
from sessinit.tests.models import stack

X, Y = noise(8, 3), noise(8, 3)
SHADOW = "w/ExponentialMovingAverage"


@pytest.mark.parametrize("names", [["w", SHADOW + "_1"], [SHADOW + "_1"], [SHADOW]])
def test_a_numbered_or_lone_shadow_is_the_average(names):
    stored, model = {name: noise(2) for name in names}, fresh(w=(2,))
    SmartInit(stored, ema=True).init(model)
    assert_same(values_of(model), [stored[names[-1]]])


def test_of_two_averages_the_user_chooses():
    stored, model = {name: noise(2) for name in ("w", SHADOW, SHADOW + "_1")}, fresh(w=(2,))
    with refused(model, "several moving averages"):
        SmartInit(stored, ema=True).init(model)
    SmartInit(stored, ema=True, ignore=SHADOW).init(model)
    assert_same(values_of(model), [stored[SHADOW + "_1"]])


@pytest.mark.parametrize("others", [[], ["v", "v/ExponentialMovingAverage"], ["shadow_params/0"]])
def test_the_plain_weights_never_stand_in(others):
    model = fresh(w=(2,))
    with refused(model, "ema=True, but"):
        SmartInit({name: noise(2) for name in ["w", *others]}, ema=True).init(model)


def trained(keras, optimizer):
    model = randomise(stack(keras, "a", "b"))
    model.compile(optimizer, "mse")
    for _ in range(3):
        model.train_on_batch(X, Y)
    return model


def test_without_a_config_the_values_show_whether_slots_are_averages(keras3, tmp_path):
    path, model = tmp_path / "m.weights.h5", stack(keras3, "a", "b")
    for optimizer in (keras3.optimizers.SGD(0.1, 0.9), keras3.optimizers.Adam(gradient_accumulation_steps=2)):
        trained(keras3, optimizer).save_weights(path)
        with refused(model, "ema=True, but"):
            SmartInit(path, ema=True).init(model)
    saved = trained(keras3, keras3.optimizers.SGD(0.1, 0.9, use_ema=True))
    saved.save_weights(path)
    SmartInit(path, ema=True).init(model)
    assert_same(values_of(model), [average.numpy() for average in saved.optimizer._model_variables_moving_average])


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", "live"])
@pytest.mark.parametrize("frozen", ["", "c"])
def test_averages_find_their_weights_whatever_is_frozen(keras3, suffix, frozen, tmp_path):
    source = saved = stack(keras3, "a", "b", "c")
    saved.get_layer("a").trainable = False
    saved.compile(keras3.optimizers.SGD(0.1, 0.9, use_ema=True), "mse")
    for _ in range(3):
        saved.train_on_batch(X, Y)
    if suffix != "live":
        (saved.save if suffix == ".keras" else saved.save_weights)(source := tmp_path / f"m{suffix}")
    model = stack(keras3, "a", "b", "c")
    for name in frozen:
        model.get_layer(name).trainable = False
    SmartInit(source, ema=True, strict=True).init(model)
    averages = [average.numpy() for average in saved.optimizer._model_variables_moving_average]
    assert_same(values_of(model), [*values_of(saved)[:2], *averages])


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("is_built", [True, False])
def test_a_step_does_not_come_back_to_averages_that_are_still_zero(keras3, momentum, is_built, tmp_path):
    saved, model = trained(keras3, keras3.optimizers.SGD(0.0, momentum)), stack(keras3, "a", "b")
    path = tf.train.Checkpoint(model=saved, optimizer=saved.optimizer).write(str(tmp_path / "m"))
    model.compile(keras3.optimizers.SGD(0.0, momentum, use_ema=True), "mse")
    if is_built:
        model.optimizer.build(model.trainable_variables)
    SmartInit(path).init(tf.train.Checkpoint(model=model, optimizer=model.optimizer))
    model.fit(X, Y, verbose=0)
    for actual, expected in zip(values_of(model), values_of(saved), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.parametrize("how", ["model", "checkpoint", "loss scale", "mirrored"])
def test_the_next_fit_does_not_end_on_the_old_averages(keras, how):
    with (two_replicas() if how == "mirrored" else tf.distribute.get_strategy()).scope():
        optimizer = keras.optimizers.SGD(0.0, use_ema=True)
        if how == "loss scale":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        model = stack(keras, "a", "b")
        model.compile(optimizer, "mse")
    model.fit(X, Y, verbose=0)
    source = randomise(stack(keras, "a", "b"))
    SmartInit(source).init(tf.train.Checkpoint(model=model, optimizer=optimizer) if how == "checkpoint" else model)
    model.fit(X, Y, verbose=0)
    for actual, expected in zip(values_of(model), values_of(source), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5)
