"""Resuming from saves that do not hold the run's position: right, or refused."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit, best_checkpoint, save_checkpoint_vars
from sessinit.sources.remote.mirror import Mirror
from sessinit.tests.helpers import KERASES, assert_same, noise, randomise, refused

X, Y = noise(8, 4), noise(8, 2)
keras = next(iter(KERASES.values()))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")


def network(optimizer="sgd"):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="a"), keras.layers.Dense(2, name="b")])
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def saving(name, **options):
    return keras.callbacks.ModelCheckpoint(f"run/{name}.weights.h5", "loss", save_weights_only=True, **options)


def fit(*callbacks, model=None, folder="run", data=None, **options):
    resume, data = AutoResume(folder).as_callback(), data or tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    return (model or network()).fit(data, verbose=0, callbacks=[resume, *callbacks], **options).epoch, resume.report


def test_the_name_states_the_epoch():
    fit(saving("{epoch}"), initial_epoch=3, epochs=4)
    epochs, report = fit(saving("{epoch}"), initial_epoch=3, epochs=5)
    assert epochs == [4] and (report.resumed.epoch, report.resumed.step) == (4, 2)


def test_refusals_are_foreseen_at_the_first_start():
    unknown = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True).batch(4)
    _, report = fit(saving("last"), saving("best", save_best_only=True), data=unknown)
    assert len(report.warnings) == 2 and all("run.fit" in warning for warning in report.warnings)
    with refused(model := network(), "initial_epoch"):
        fit(saving("last"), model=model, data=unknown, epochs=2)
    with refused(model, "save_best_only"):
        fit(saving("last"), saving("best", save_best_only=True), model=model, epochs=2)
    assert fit(saving("last"), data=unknown, initial_epoch=1, epochs=2)[0] == [1]


def test_a_second_phase_keeps_its_rate_and_a_mistyped_folder_overwrites_nothing():
    model = network()
    fit(saving("{epoch}"), model=model)
    model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    fit(saving("{epoch}"), model=model, initial_epoch=1, epochs=2)
    assert float(model.optimizer.learning_rate) == 0.5
    with refused(model := network(), "would overwrite"):
        fit(saving("{epoch}"), model=model, folder="rnu")


def test_a_rate_that_the_file_lacks_and_swapped_averages_are_refused(keras2, keras3):
    for library, callback, cause in (
        (keras2, keras2.callbacks.ReduceLROnPlateau("loss"), "learning rate"),
        (keras3, keras3.callbacks.SwapEMAWeights(swap_on_epoch=True), "SwapEMAWeights"),
    ):
        model = library.Sequential([library.Input((4,)), library.layers.Dense(2)])
        model.compile("sgd", "mse")
        model.save_weights("run/1.weights.h5")
        with refused(model, cause):
            fit(callback, model=model, epochs=2)


def write(**values):
    for name, value in values.items():
        save_checkpoint_vars({"w": np.float32([value])}, f"run/{name}.npz")


def test_nan_an_abandoned_run_and_a_missing_otherwise():
    write(epoch1=1, epoch2=2, epoch3=np.nan)
    model = {"w": tf.Variable([0.0])}
    assert "NaN" in AutoResume("run", "gone.npz").init(model).warnings[0] and model["w"].numpy() == 2
    os.utime("run/epoch2.npz", (time.time() - 9999,) * 2)
    with refused(model, "two runs"):
        AutoResume("run").init(model)
    with refused(model, "gone.npz"):
        AutoResume("new", "gone.npz").init(model)


@pytest.mark.parametrize(("path", "cause"), [("7/_CHECKPOINT_METADATA", "Orbax"), ("a/b/02.keras", "further down")])
def test_saves_that_cannot_be_taken_are_no_fresh_start(path, cause):
    Path("run", path).parent.mkdir(parents=True)
    Path("run", path).write_text("{}")
    with refused(model := {"w": tf.Variable([0.0])}, cause):
        AutoResume("run").init(model)


def test_smart_init_chooses_as_auto_resume_does():
    write(**{"0.91-01": 1, "0.35-02": 2})
    assert SmartInit("run").init({"w": tf.Variable([0.0])}).sources[0].path.endswith("0.35-02.npz")


def test_a_file_of_zeros_is_passed_over():
    write(epoch1=1)
    Path("run/epoch2.npz").write_bytes(bytes(9000))
    assert AutoResume("run").init({"w": tf.Variable([0.0])}).resumed.epoch == 1


def test_a_sharded_save_without_its_index_is_passed_over(keras3):
    for epoch in (1, 2):
        randomise(network()).save_weights(f"run/{epoch}.weights.json", max_shard_size=1e-7)
    os.remove("run/2.weights.json")
    assert AutoResume("run").init(network()).resumed.path.endswith("1.weights.json")


def test_a_save_that_lacks_a_shard_is_passed_over(keras3):
    for epoch in (1, 2):
        randomise(network()).save_weights(f"run/{epoch}.weights.json", max_shard_size=5e-8)
    os.remove("run/2_00001.weights.h5")
    assert AutoResume("run").init(network()).resumed.path.endswith("1.weights.json")


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_save_in_an_unknown_format_is_never_passed_over(keras3, is_alone):
    if not is_alone:
        network().save_weights("run/1.weights.h5")
    Path("run/2.weights.h5").write_bytes(bytes(range(128, 256)) * 9)  # as if it were encrypted
    os.utime("run/2.weights.h5", (0, 1e9 if is_alone else time.time()))
    with refused(model := network(), "no weight file that sessinit knows"):
        AutoResume("run").init(model)


def test_a_saved_model_that_was_cut_off_in_its_variables_is_named():
    module = tf.Module()
    module.w = tf.Variable(noise(2))
    tf.saved_model.save(module, "run/epoch_1")
    os.makedirs("run/epoch_2/variables/variables_temp")
    report = AutoResume("run").init(module)
    assert "epoch_1" in report.resumed.path and any("epoch_2" in warning for warning in report.warnings)


@pytest.mark.parametrize("suffix", [".weights.json", ".index"])
def test_a_best_save_without_its_index_is_an_error(keras3, suffix):
    for name in ("1-0.5", "2-0.9"):
        if suffix == ".index":
            save_checkpoint_vars({"w": 0.0}, f"run/{name}")
        else:
            network().save_weights(f"run/{name}{suffix}", max_shard_size=5e-8)
    os.remove(f"run/2-0.9{suffix}")
    with pytest.raises(SessInitError, match="2-0"):
        best_checkpoint("run", "{epoch}-{acc}" + suffix, by="acc")


@pytest.mark.parametrize("kind", ["attribute", "list", "MultiOptimizer"])
def test_optimizers_are_found_by_what_they_are(keras3, kind):
    if kind == "MultiOptimizer" and not hasattr(keras3.optimizers, kind):
        pytest.skip("needs a newer Keras")

    def build():
        model, both = network(), [keras3.optimizers.Adam(name="one"), keras3.optimizers.SGD(0.1, 0.9)]
        if kind == "MultiOptimizer":
            model.compile(
                keras3.optimizers.MultiOptimizer(keras3.optimizers.OptimizerMap(both[0], {".*b/.*": both[1]}))
            )
            model.optimizer.build(model.weights)
        else:
            for optimizer, layer in zip(both, model.layers, strict=True):
                optimizer.build(layer.weights)
            model.tx, model.ty = (both, None) if kind == "list" else both
        return model, [variable for optimizer in both for variable in optimizer.variables]

    (saved, theirs), (model, ours) = build(), build()
    for variable in theirs:
        variable.assign(9 * noise(*variable.shape) + 1)
    saved.save_weights("run/1.weights.h5")
    AutoResume("run").init(model)
    assert_same(ours, theirs)


@pytest.mark.parametrize("failure", ["store", "temporary folder", "web page"])
def test_a_save_that_may_be_sound_is_never_passed_over(failure, tmp_path, monkeypatch):
    store = pytest.importorskip("fsspec").filesystem("memory")
    folder, read, write_copy = f"memory://{tmp_path.name}", type(store).cat_file, Mirror._write
    for epoch in (1, 2):
        save_checkpoint_vars({"w": np.float32([epoch])}, f"{folder}/epoch{epoch}.npz")

    def failing_read(self, path, **options):
        if "epoch2" in path:
            raise RuntimeError("No such file in the cache of the proxy")
        return read(self, path, **options)

    def failing_write(self, start, chunks):
        with self._on_disk():
            if "epoch2" in self._path:
                raise OSError("No space left on device")
        return write_copy(self, start, chunks)

    if failure == "store":
        monkeypatch.setattr(type(store), "cat_file", failing_read)
        monkeypatch.setattr("sessinit.sources.remote.store.TRIES", 1)
    elif failure == "temporary folder":
        monkeypatch.setattr(Mirror, "_write", failing_write)
    else:
        store.pipe(f"{folder}/epoch2.npz", b"<html>Please log in</html>")
    with refused(model := {"w": tf.Variable([0.0])}, "epoch2.npz"):
        AutoResume(folder).init(model)


@pytest.mark.parametrize("runs", [("fold1_ep", "fold2_ep"), ("lr0.01_", "lr0.001_")])
def test_two_runs_that_differ_in_a_number_are_refused(keras3, runs):
    for name, epochs in zip(runs, (2, 3), strict=True):
        network().fit(X, Y, epochs=epochs, verbose=0, callbacks=[saving(name + "{epoch}")])
    with refused(model := network(), "unrelated"):
        AutoResume("run").init(model)


def test_the_next_fold_does_not_resume_from_the_last_one(keras3):
    def fit(model, fold, epochs):
        callbacks = [AutoResume("run").as_callback(), saving(f"fold{fold}_ep{{epoch}}")]
        return model.fit(X, Y, epochs=epochs, verbose=0, callbacks=callbacks).epoch

    assert fit(network(), 1, 1) == [0] and fit(network(), 1, 2) == [1]
    with refused(model := network(), "is of another run"):
        fit(model, 2, 2)


def test_a_pattern_whose_numbers_touch_is_refused(keras3):
    network().save_weights("run/030.25.weights.h5")
    with pytest.raises(SessInitError, match="nothing between"):
        AutoResume("run", pattern="{epoch:02d}{loss:.2f}.weights.h5").init(network())
