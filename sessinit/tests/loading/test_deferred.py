import contextlib

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, export
from sessinit.loading.load import Load
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_close,
    assert_same,
    noise,
    randomise,
    refused,
    save_as,
    two_replicas,
    values_of,
)
from sessinit.tests.models import train_step

X = tf.constant(noise(2, 3))


class Lazy(tf.Module):
    def __init__(self, width=3):
        super().__init__()
        self.width, self.weights = width, []

    def __call__(self, x):
        for index in range(2):
            if len(self.weights) == index:
                self.weights.append(tf.Variable(tf.random.normal((x.shape[-1], self.width))))
            x = tf.tanh(tf.matmul(x, self.weights[index]))
        return x


def first_call(model, mode, strategy=None):
    if mode == "eager":
        return model(X)
    if mode == "traced":
        return tf.function(model)(X)
    return tf.function(lambda: strategy.experimental_local_results(strategy.run(model, (X,))))()[-1]


@pytest.mark.parametrize("mode", ["eager", "traced", "mirrored", "mirrored outside"])
@pytest.mark.parametrize("kind", ["module", "subclassed", "sequential"])
def test_the_first_call_has_the_weights(kind, mode, keras, tmp_path):
    def build():
        if kind == "sequential":
            L = keras.layers
            # Keras 3 cannot build a Normalization inside a trace, with or without us.
            norm = L.Activation("tanh") if hasattr(keras, "ops") and mode != "eager" else L.Normalization()
            return keras.Sequential([L.Dense(3), L.Dropout(0.1), L.BatchNormalization(), norm, L.Dense(3)])
        return Lazy() if kind == "module" else models.subclassed(keras, build=False, named=False)

    saved = build()
    saved(X)
    randomise(saved)
    if kind == "sequential":
        getattr(saved.layers[3], "finalize_state", list)()
    path = save_as(saved, keras, "weights.h5" if kind == "subclassed" else "checkpoint", tmp_path)
    strategy = two_replicas() if "mirrored" in mode else None
    scope = strategy.scope if strategy else contextlib.nullcontext
    with scope():
        model = build()
    init = SmartInit(path, strict=True)
    with contextlib.ExitStack() as stack:
        if mode != "mirrored outside":
            stack.enter_context(scope())
        report = stack.enter_context(init.deferred(model))
        if mode == "mirrored outside":
            stack.enter_context(scope())
        output = first_call(model, mode, strategy)
    assert_close(output, saved(X))
    assert len(report.loaded) == len(values_of(saved)) and not report.warnings


@pytest.mark.parametrize("how", ["h5", "weights.h5", "keras"])
@pytest.mark.parametrize("named", [True, False])
def test_every_keras_file(how, named, writer, keras, tmp_path):
    saved, model = (
        randomise(models.subclassed(writer, named=named)),
        models.subclassed(keras, False, named=named),
    )
    with SmartInit(save_as(saved, writer, how, tmp_path), strict=True).deferred(model):
        assert_close(model(X), saved(X))


def test_a_chain_and_no_weight_in_the_trace():
    first, second = (
        {"weights/0": noise(3, 200), "weights/1": noise(200, 200)},
        {"weights/1": noise(200, 200) - 0.5},
    )
    model, calls = Lazy(200), []
    function = tf.function(model)
    init = SmartInit([first, SmartInit(second, transform={"*": lambda value: calls.append(1) or value})])
    with init.deferred(model):
        assert_close(function(X), np.tanh(np.tanh(X.numpy() @ first["weights/0"]) @ second["weights/1"]), 1e-4)
    assert function.get_concrete_function(X).graph.as_graph_def().ByteSize() < 10_000 and calls == [1]


def test_leaving_removes_every_hook():
    model, stored = Lazy(), {"weights/0": noise(3, 3), "weights/1": noise(3, 3)}
    with SmartInit(stored, ignore="weights/1").deferred(model) as report:
        model.weights.append(tf.Variable(noise(3, 3)))
        stranger = tf.Variable(1.0)
    model(X)
    assert_same(values_of(model)[:1], [stored["weights/0"]])
    assert list(report.skipped) == ["weights/1"] and not np.allclose(model.weights[1], stored["weights/1"])
    assert type(stranger) is type(model.weights[0]) is type(tf.Variable(1.0))


@pytest.mark.parametrize("mode", ["eager", "traced"])
def test_a_fault_on_creation_is_raised(keras, mode, tmp_path):
    path = save_as(models.subclassed(keras), keras, "weights.h5", tmp_path)
    for model, source in (
        (models.subclassed(keras, False, classes=5), path),
        (Lazy(), {"weights/0": noise(3, 3), "weights/1": noise(8)}),
    ):
        outputs = []
        with (
            pytest.raises(SessInitError, match="does not fit"),
            SmartInit(source, ignore="scale").deferred(model),
        ):
            outputs.append(first_call(model, mode))
        assert not outputs


def test_a_swallowed_fault_is_raised_on_leaving():
    model = Lazy()
    with (
        pytest.raises(SessInitError, match="does not fit"),
        SmartInit({"weights/0": noise(9, 2)}).deferred(model),
        contextlib.suppress(Exception),
    ):
        model(X)


def test_strict_applies_on_leaving():
    model = Lazy(width=2)
    with (
        pytest.raises(SessInitError, match=r"strict.*weights/1"),
        SmartInit({"weights/0": noise(3, 2)}, strict=True).deferred(model),
    ):
        model(X)


def test_a_use_before_the_load_is_raised():
    model = tf.Module()
    with pytest.raises(SessInitError, match="after a first use"), SmartInit({"w": 5.0}).deferred(model):
        w = tf.Variable(1.0)
        model.doubled = (2 * w).numpy()
        model.w = w


def test_a_guess_that_the_finished_model_refutes_is_an_error(keras, tmp_path):
    path = save_as(models.stack(keras, None, None, None), keras, "weights.h5", tmp_path)
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
    with pytest.raises(SessInitError, match="cannot tell"), SmartInit(path).deferred(model):
        model(X)


def test_plain_init_on_an_unbuilt_model_names_both_ways_out(keras, snt, tmp_path):
    path = save_as(models.subclassed(keras), keras, "weights.h5", tmp_path)
    partly = models.subclassed(keras, build=False)
    partly.stem(X)
    with refused(partly.stem, r"not fully built.*Build it first.*deferred"):
        SmartInit(path).init(partly)
    for model in (Lazy(), snt.nets.MLP([2]), keras.Sequential([keras.layers.Dense(3)])):
        with pytest.raises(SessInitError, match=r"Build it first.*deferred"):
            SmartInit({"w": noise(2)}).init(model)


def test_resuming_an_unbuilt_model_and_its_optimizer(keras, tmp_path):
    saved, optimizer = models.subclassed(keras), keras.optimizers.Adam(0.1)
    train_step(saved, optimizer)
    path = tf.train.Checkpoint(model=saved, optimizer=optimizer).save(str(tmp_path / "c"))
    model, new = models.subclassed(keras, build=False), keras.optimizers.Adam()
    with SmartInit(path).deferred(tf.train.Checkpoint(model=model, optimizer=new)) as report:
        model(X)
        train_step(model, new)
    train_step(saved, optimizer)
    assert_close(model(X), saved(X))
    assert not report.missing and not report.unused


def test_a_transform_runs_once_for_a_variable_that_exists():
    variable, value, calls = tf.Variable(noise(3)), noise(3), []
    with SmartInit({"w": value}, transform={"w": lambda v: calls.append(1) or -v}).deferred({"w": variable}):
        assert_same([variable.numpy()], [-value])
    assert len(calls) == 1


@pytest.mark.parametrize("suffix", [".weights.h5", ".npz"])
def test_the_whole_model_is_not_matched_again_for_each_layer(keras, tmp_path, monkeypatch, suffix):
    class Deep(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [keras.layers.Dense(3, name=f"layer{number}") for number in range(30)]

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    (saved := Deep())(x := noise(1, 3))
    path, rounds, whole_round = str(tmp_path / f"m{suffix}"), [], Load.round
    export(saved, path) if suffix == ".npz" else saved.save_weights(path)
    monkeypatch.setattr(Load, "round", lambda *given, **named: rounds.append(whole_round(*given, **named)))
    with SmartInit(path, strict=True).deferred(model := Deep()):
        assert_same([model(x)], [saved(x)])
    assert len(rounds) < 5
