import json
import os
import time

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit
from sessinit.sources.spans import Span
from sessinit.tests.helpers import KERASES, ROOT, assert_same, noise, python, randomise, refused, values_of

X, Y = noise(16, 4), noise(16, 2)
FORMATS = [".keras", ".weights.h5", ".h5"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")


def network(keras, optimizer=None, built=True, order="ab"):
    layers = [keras.layers.Dense(4, name=name) for name in order] + [keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers] if built else layers)
    model.compile(optimizer or keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 16)), "mse")
    return model


def fit(model, epochs, *callbacks, batch_size=4):
    return model.fit(X, Y, batch_size, epochs, verbose=0, shuffle=False, callbacks=list(callbacks)).epoch


def saving(keras, suffix, **options):
    return keras.callbacks.ModelCheckpoint("run/{epoch:02d}" + suffix, save_weights_only="weights" in suffix, **options)


def save(model, path):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    (model.save_weights if "weights.h5" in path else model.save)(path)


def state_of(optimizer):
    variables = optimizer.variables
    return [np.array(variable.numpy()) for variable in (variables() if callable(variables) else variables)]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("built", [True, False])
def test_fit_goes_on_as_if_it_had_not_stopped(keras, suffix, built):
    whole = network(keras, built=built)
    fit(whole, 2, saving(keras, suffix))
    whole.fit(X, Y, 4, 4, verbose=0, shuffle=False, initial_epoch=2)
    model, callback = network(keras, built=built), AutoResume("run").as_callback()
    assert fit(model, 4, callback) == [2, 3]
    assert_same(values_of(model) + state_of(model.optimizer), values_of(whole) + state_of(whole.optimizer))
    assert not callback.report.warnings
    assert fit(model, 1) == [0]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "Adam", "AdamW", "Adagrad", "Lion"])
def test_init_brings_back_the_optimizer(keras, suffix, kind):
    saved, model = (network(keras, getattr(keras.optimizers, kind)(0.01, use_ema=True)) for _ in range(2))
    saved.train_on_batch(X, Y)
    saved.optimizer.learning_rate.assign(0.25)
    save(saved, "run/1" + suffix)
    report = AutoResume("run").init(model)
    assert_same(state_of(model.optimizer), state_of(saved.optimizer))
    assert (float(model.optimizer.learning_rate) == 0.25) != ("learning_rate" in " ".join(report.warnings))


def test_a_legacy_optimizer(keras2):
    saved, model = (network(keras2, keras2.optimizers.legacy.Adam(rate)) for rate in (0.25, 0.5))
    saved.train_on_batch(X, Y)
    saved.save("run/1.h5")
    AutoResume("run").init(model)
    assert_same(state_of(model.optimizer), state_of(saved.optimizer))
    assert float(model.optimizer.learning_rate) == 0.25


def test_smart_init_means_weights_alone(keras):
    fit(network(keras), 1, saving(keras, ".keras"))
    model = network(keras)
    SmartInit("run/01.keras").init(model)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("suffix", [*FORMATS, ".ckpt"])
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_across_a_loss_scale(keras, suffix, before, after):
    def job(scaled):
        adam = keras.optimizers.Adam(0.05)
        return network(keras, keras.mixed_precision.LossScaleOptimizer(adam) if scaled else adam), adam

    (saved, old), (model, new) = job(before), job(after)
    fit(saved, 1)
    tf.train.Checkpoint(model=saved).write("run/1.ckpt") if suffix == ".ckpt" else save(saved, "run/1" + suffix)
    report = AutoResume("run").init(model)
    assert_same(state_of(new), state_of(old))
    if before and after:
        assert_same(state_of(model.optimizer), state_of(saved.optimizer))
    elif after:
        assert "scale" in " ".join(report.warnings)


def test_an_optimizer_that_does_not_fit_is_refused(keras):
    fit(network(keras), 1, saving(keras, ".keras"))
    other_kind, moved, frozen = network(keras, "adamax"), network(keras, order="ba"), network(keras)
    frozen.layers[0].trainable = False
    for model in (other_kind, moved, frozen):
        with refused(model, "compile the model as it was saved"):
            AutoResume("run").init(model)
        assert int(model.optimizer.iterations) == 0


def test_a_file_without_an_optimizer_is_refused(keras2):
    network(keras2).save_weights("run/1.h5")
    with refused(model := network(keras2), "without its optimizer"):
        AutoResume("run").init(model)


def test_another_batch_size_keeps_the_epoch(keras):
    fit(network(keras), 2, saving(keras, ".keras"))
    assert fit(network(keras), 3, AutoResume("run").as_callback(), batch_size=8) == [2]


def test_the_step_gives_the_epoch_where_the_name_has_none(keras):
    fit(network(keras), 2, keras.callbacks.ModelCheckpoint("run/last.keras"))
    assert fit(network(keras), 3, AutoResume("run").as_callback()) == [2]


def test_a_save_within_an_epoch_repeats_it_with_a_warning(keras):
    fit(network(keras), 2, saving(keras, ".keras", save_freq=7))
    callback = AutoResume("run").as_callback()
    assert fit(network(keras), 2, callback) == [1]
    assert "starts again" in " ".join(callback.report.warnings)


FOLDERS = [
    ["01-0.93.keras", "02-0.50.keras"],
    ["0.93-9.keras", "0.50-10.keras"],
    ["w.01--0.10.keras", "w.02-0.50.keras", "best.keras", "pretrained_resnet50.keras"],
    ["loss0.9_epoch9.keras", "loss0.1_epoch10.keras", "best-11.keras"],
    ["9/model.keras", "10/model.keras"],
    ["e9/model.weights.h5", "e10/model.weights.h5", "export/model.keras"],
    ["saves/1.keras", "saves/2.keras"],
]


@pytest.mark.parametrize("names", FOLDERS, ids=lambda names: names[1])
def test_folders_that_people_have(keras, names):
    models = [randomise(network(keras)) for _ in names]
    for model, name in zip(models, names, strict=True):
        save(model, f"run/{name}")
    np.save("run/history.npy", [0.9, 0.5])
    AutoResume("run").init(model := network(keras))
    assert_same(values_of(model), values_of(models[1]))


def test_the_stored_step_beats_the_name(keras):
    model = network(keras)
    for name in ("9", "2"):
        fit(model, 1)
        model.save(f"run/{name}.keras")
    assert "2.keras" in AutoResume("run").init(network(keras)).notes[0]


@pytest.mark.parametrize("names", [["gen_1.keras", "disc_1.keras"], ["0.5.keras", "0.7.keras"], ["1_9.h5", "2_8.h5"]])
def test_an_ambiguous_folder_asks_for_a_pattern(keras, names):
    for name in names:
        network(keras).save(f"run/{name}")
    with refused(model := network(keras), "pattern="):
        AutoResume("run").init(model)


@pytest.mark.parametrize("pattern", ["run/{loss:d}_{epoch}.keras", "{loss}_{epoch:02d}.keras"])
def test_a_pattern_settles_it(keras, pattern):
    for name in ("1_9", "2_8", "other"):
        network(keras).save(f"run/{name}.keras")
    assert "1_9" in AutoResume("run", pattern=pattern).init(network(keras)).notes[0]


def test_an_interrupted_save_without_checksums(keras3):
    def interrupt(store):
        raise KeyboardInterrupt

    model = network(keras3)
    model.save_weights("run/1.weights.h5")
    model.layers[1].save_own_variables = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.save_weights("run/2.weights.h5")
    assert "1.weights" in AutoResume("run").init(network(keras3)).notes[0]
    os.remove("run/1.weights.h5")
    with refused(model := network(keras3), "interrupted|damaged"):
        AutoResume("run").init(model)


def test_only_a_first_save_that_nobody_writes_allows_a_fresh_start(keras):
    model = network(keras)
    with open("run/01.keras", "wb") as file:
        file.write(b"PK\3\4")
    with refused(model, "still being written") as caught:
        AutoResume("run").init(model)
    assert "empty the folder" not in str(caught.value)
    os.utime("run/01.keras", (time.time() - 60,) * 2)
    assert "Passed over" in AutoResume("run").init(model).warnings[0]
    os.rename("run/01.keras", "run/07.keras")
    with refused(model, "damaged"):
        AutoResume("run").init(model)


def test_a_dangling_link_is_no_fresh_start(keras):
    os.symlink("unmounted/run", "link")
    for folder in ("link", "link/inner"):
        with pytest.raises(SessInitError, match="cannot be looked into"):
            AutoResume(folder).init(network(keras))


def test_a_save_is_checked_once_and_may_be_rotated_meanwhile(monkeypatch):
    saved, state = (tf.train.Checkpoint(w=tf.Variable(noise(100))) for _ in range(2))
    manager, compare, checked = tf.train.CheckpointManager(saved, "run", 1), Span._compare, []
    manager.save()

    def rotate(span, value):
        if span.name.startswith("w/"):
            checked.append(span.file.path)
            manager.save()
        compare(span, value)

    monkeypatch.setattr(Span, "_compare", rotate)
    AutoResume("run").init(state)
    assert len(checked) == 1
    assert_same([state.w.numpy()], [saved.w.numpy()])


@pytest.mark.parametrize("built", [True, False])
def test_the_callback_serves_evaluate_and_predict(keras, built):
    saved = randomise(network(keras))
    saved.save("best.keras")
    predicted = network(keras, built=built).predict(X, verbose=0, callbacks=[SmartInit("best.keras").as_callback()])
    if not built and keras is KERASES.get("keras2"):
        with pytest.raises(SessInitError, match="Build it first"):
            network(keras, built=False).evaluate(X, Y, verbose=0, callbacks=[SmartInit("best.keras").as_callback()])
        built = True
    loss = network(keras, built=built).evaluate(X, Y, verbose=0, callbacks=[SmartInit("best.keras").as_callback()])
    assert_same([predicted, loss], [saved.predict(X, verbose=0), saved.evaluate(X, Y, verbose=0)])


def reader(keras, mode):
    text = keras.layers.TextVectorization(max_tokens=6, output_mode=mode, pad_to_max_tokens=mode != "int")
    last = keras.layers.Embedding(6, 2) if mode == "int" else keras.layers.Dense(2)
    return keras.Sequential([keras.Input((1,), dtype="string"), text, last])


@pytest.mark.parametrize("mode", ["int", "count", "tf_idf"])
def test_a_vocabulary_comes_back(keras, mode):
    saved, model, text = reader(keras, mode), reader(keras, mode), tf.constant([["b c"], ["a d"]])
    saved.layers[0].adapt(["a a a b", "b c d e"])
    saved.save("text.keras")
    SmartInit("text.keras").plan(model)
    assert "a" not in model.layers[0].get_vocabulary()
    assert not SmartInit("text.keras", strict=True).init(model).warnings
    assert_same([model(text)], [saved(text)])


def test_a_file_that_cannot_hold_a_vocabulary_says_so(keras):
    saved = reader(keras, "int")
    saved.layers[0].adapt(["a a b"])
    saved.save_weights("text.weights.h5")
    assert "vocabulary" in " ".join(SmartInit("text.weights.h5").init(reader(keras, "int")).warnings)


@pytest.mark.parametrize("suffix", FORMATS)
def test_ema_takes_the_averages_of_a_keras_file(keras, suffix):
    saved, model = network(keras, keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)), network(keras)
    for _ in range(3):
        saved.train_on_batch(X, Y)
    save(saved, "run/1" + suffix)
    SmartInit("run/1" + suffix, ema=True).init(model)
    assert_same(values_of(model), [average.numpy() for average in saved.optimizer._model_variables_moving_average])


@pytest.mark.parametrize(("generation", "suffix"), [("keras3", ".weights.h5"), ("keras2", ".ckpt")])
def test_a_killed_job_ends_bit_equal(generation, suffix, request):
    library = request.getfixturevalue(generation).__name__
    output = python(ROOT / "sessinit/tests/programs/preempted.py", library, suffix, 3, 1).stdout
    assert json.loads(output.splitlines()[-1])["kills"] == 3
