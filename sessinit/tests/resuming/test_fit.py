"""AutoResume.fit, against one plain fit with the same seeds. A job is stopped by an exception, and made again."""

import contextlib
import json
import os
import random
import shutil
import signal
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit, average, open_weights
from sessinit.cli.main import main
from sessinit.tests.helpers import (
    KERASES,
    ROOT,
    assert_same,
    free_ports,
    noise,
    processes,
    python,
    refused,
    two_replicas,
    values_of,
)

X, Y = noise(14, 4), noise(14, 2)
KEPT = Path(__file__).parent / "save_version_1"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def newest_keras():
    return next(iter(KERASES.values()))


class KilledError(Exception):
    pass


def network(keras, optimizer=None, built=True, **options):
    keras.utils.set_random_seed(0)
    dropout = [keras.layers.Dropout(0.3)] if keras is KERASES.get("keras3") else []
    layers = [keras.layers.Dense(5, "tanh", name="body"), *dropout, keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers] if built else layers)
    model.compile(optimizer or keras.optimizers.SGD(0.1, 0.9), "mse", metrics=["mae"], **options)
    return model


def at_step(keras, count, action=None):
    """A callback that acts before the nth batch of this start, by default by killing the job."""
    seen = []

    def begin(batch, logs=None):
        seen.append(batch)
        if len(seen) == count:
            if action is None:
                raise KilledError
            action()

    callback = keras.callbacks.LambdaCallback()
    callback.on_train_batch_begin, callback.seen = begin, seen
    return callback


def everything(model):
    state = model.optimizer.variables
    return values_of(model) + [np.array(v.numpy()) for v in (state() if callable(state) else state)]


def compare(keras, job, *kills, **options):
    """`job(fit, killer)` returns its model and what else must be equal. Returns the last AutoResume."""
    model, expected = job(lambda model, *a, **k: model.fit(*a, **k), at_step(keras, 0))
    for count in kills:
        with pytest.raises(KilledError):
            job(AutoResume("run", **options).fit, at_step(keras, count))
    run = AutoResume("run", **options)
    resumed, actual = job(run.fit, at_step(keras, 0))
    assert_same(everything(resumed), everything(model))
    assert actual == expected
    return run


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def sequence(keras):
    class Batches(keras.utils.Sequence):
        order = np.arange(14)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            chosen = self.order[4 * index : 4 * index + 4]
            return X[chosen] + np.random.normal(size=4).astype("float32"), Y[chosen]

        def on_epoch_end(self):
            self.order = np.random.permutation(14)

    return Batches()


def augmented(keras):
    layer = keras.layers.GaussianNoise(0.3)
    return rows().shuffle(14).batch(4).map(lambda x, y: (layer(x, training=True), y))


DATA = {
    "arrays": lambda keras: {"x": X, "y": Y, "batch_size": 3, "validation_split": 0.2},
    "finite": lambda keras: {
        "x": rows().shuffle(14).batch(4).prefetch(2),
        "validation_data": rows().shuffle(9).batch(3),
    },
    "repeated": lambda keras: {"x": rows().shuffle(14).batch(4).repeat(), "steps_per_epoch": 4},
    "unknown": lambda keras: {"x": rows().filter(lambda x, y: True).shuffle(14).batch(4)},
    "augmented": lambda keras: {"x": augmented(keras)},
    "sequence": lambda keras: {"x": sequence(keras)},
}


@pytest.mark.parametrize(
    ("library", "kind"),
    [*(("keras3", kind) for kind in DATA), ("keras2", "arrays"), ("keras2", "finite"), ("keras2", "unknown")],
)
def test_the_data_goes_on_at_its_batch(library, kind, request):
    keras = request.getfixturevalue(library)

    def job(fit, killer):
        model = network(keras)
        history = fit(model, **DATA[kind](keras), epochs=4, verbose=0, callbacks=[killer])
        return model, (history.epoch, history.history)

    run = compare(keras, job, 13, save_every=5)
    assert run.report.resumed.step == 10 and run.report.resumed.epoch == 2 and not run.report.warnings
    has_bookmark = json.loads(Path(run.report.resumed.path).read_text())["save"]["bookmark"] is not None
    assert kind == "arrays" or has_bookmark == (kind in ("finite", "repeated", "unknown"))


def growing(keras):
    class Growing(keras.utils.Sequence):
        count = 2

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return X[index : index + 2], Y[index : index + 2]

        def on_epoch_end(self):
            self.count += 2

    return Growing()


def of_varying_length(keras):
    parts = [rows().take(3), rows().skip(3)]
    options = {"stop_on_empty_dataset": True, "rerandomize_each_iteration": True}
    return tf.data.Dataset.sample_from_datasets(parts, **options).batch(1)


def augmented_in_its_second_half(keras):
    layer = keras.layers.GaussianNoise(0.3)
    return rows().batch(7).concatenate(rows().batch(7).map(lambda x, y: (layer(x, training=True), y)))


@pytest.mark.parametrize(
    ("library", "data", "kill", "epochs"),
    [("keras2", growing, 11, 3), ("keras3", of_varying_length, 22, 8), ("keras3", augmented_in_its_second_half, 11, 3)],
)
def test_data_whose_epochs_differ(library, data, kill, epochs, request):
    keras = request.getfixturevalue(library)

    def job(fit, killer):
        model = network(keras)
        return model, fit(model, data(keras), epochs=epochs, verbose=0, callbacks=[killer]).history

    assert compare(keras, job, kill, save_every=5).report.resumed.step == (kill - 1) // 5 * 5


def test_eager_random_operations_go_on(newest_keras):
    def job(fit, killer):
        model = network(newest_keras)
        draw = newest_keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: tf.random.normal([2]))
        fit(model, X, Y, epochs=2, shuffle=False, verbose=0, callbacks=[draw, killer])
        return model, float(tf.random.normal([]))

    compare(newest_keras, job, 2)


def test_more_epochs_go_on_from_the_weights_that_swapped_averages_replaced(keras3):
    def train(fit, epochs):
        model = network(keras3, keras3.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
        fit(model, X, Y, epochs=epochs, shuffle=False, verbose=0, callbacks=[keras3.callbacks.SwapEMAWeights(True)])
        return everything(model)

    train(AutoResume("run").fit, 2)
    assert_same(train(AutoResume("run").fit, 4), train(keras3.Model.fit, 4))


def test_two_phases_with_callbacks(newest_keras):
    keras = newest_keras

    class Counting(keras.callbacks.Callback):
        draws = ()

        def on_epoch_end(self, epoch, logs):
            self.draws += (np.random.rand(), random.random())
            logs["score"] = [3, 2, 2.5, 2.6, 1, 1.5, 1.6, 1.7, 0][epoch]

        def get_state(self):
            return {"draws": self.draws}

        def set_state(self, state):
            self.draws = state["draws"]

    def job(fit, killer):
        model, data, counting = network(keras), rows().shuffle(14).batch(7), Counting()
        watch = {"monitor": "score", "mode": "min"}
        callbacks = [
            killer,
            counting,
            keras.callbacks.ReduceLROnPlateau(patience=2, **watch),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **watch),
            keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True, **watch),
            keras.callbacks.CSVLogger("log.csv", append=True),
        ]
        model.get_layer("body").trainable = False
        model.compile(keras.optimizers.SGD(0.1), "mse")
        first = fit(model, data, epochs=3, verbose=0, callbacks=callbacks)
        between = [value.tolist() for value in everything(model)]
        model.get_layer("body").trainable = True
        model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
        second = fit(model, data, initial_epoch=3, epochs=9, verbose=1, callbacks=callbacks)
        with open_weights("best.weights.h5") as best:
            written = [Path("log.csv").read_text(), {name: best[name].tolist() for name in best}]
        for name in ("log.csv", "best.weights.h5"):
            os.remove(name)
        return model, (first.history, between, second.epoch, second.history, counting.draws, written)

    compare(keras, job, 4, 11, keep=1)
    assert len(list(Path("run").glob("sessinit-0*.json"))) == 2


def test_more_epochs_go_on_from_before_the_averages_were_put_in_place(newest_keras):
    keras = newest_keras

    def job(fit, epochs):
        model = network(keras, keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), built=False)
        return model, fit(model, X, Y, 7, epochs, 0).history

    job(AutoResume("run", keep=1).fit, 2)
    model, history = job(lambda model, *arguments: model.fit(*arguments), 3)
    for _ in ("longer", "finished"):
        resumed, again = job(AutoResume("run", keep=1).fit, 3)
        assert_same(everything(resumed), everything(model))
        assert again == history


def test_lora_a_loss_scale_accumulators_and_swapped_averages(keras3):
    def job(fit, killer):
        inner = keras3.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=3)
        model = network(keras3)
        model.layers[0].enable_lora(2)
        model.compile(keras3.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2), "mse", steps_per_execution=2)
        callbacks = [killer, keras3.callbacks.SwapEMAWeights(swap_on_epoch=True)]
        return model, fit(model, X, Y, 2, 3, 0, callbacks).history

    compare(keras3, job, 6)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_optimizers_under_any_names(newest_keras, run_eagerly):
    keras = newest_keras

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.layers.Dense(2), keras.layers.Dense(2)]
            self.tx = {"a": keras.optimizers.SGD(0.1, 0.9), "b": keras.optimizers.SGD(0.2, 0.5)}

        def train_step(self, data):
            for part, optimizer in zip(self.parts, self.tx.values(), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((part(data[0]) - data[1]) ** 2)
                optimizer.apply_gradients(zip(tape.gradient(loss, part.weights), part.weights, strict=True))
            return {"last": loss}

    def job(fit, killer):
        keras.utils.set_random_seed(0)
        model = Pair()
        model.built = True
        model.compile(run_eagerly=run_eagerly)
        history = fit(model, X, Y, 7, 2, 0, [killer]).history
        return model, [float(value) for value in history["last"]]

    compare(keras, job, 3, save_every=1)


def test_under_a_mirrored_strategy(newest_keras):
    keras = newest_keras

    def job(fit, killer):
        with two_replicas().scope():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(2)])
            model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
        return model, fit(model, rows().shuffle(14).batch(4), epochs=2, verbose=0, callbacks=[killer]).history

    compare(keras, job, 7, save_every=3)


@pytest.mark.parametrize("every", [None, 1])
def test_without_rewinding_the_data_starts_afresh_at_the_saved_step(newest_keras, every):
    keras = newest_keras

    def job(fit, killer):
        model, data = network(keras), tf.data.Dataset.from_tensors((X, Y)).repeat(3)
        return model, fit(model, data, epochs=2, verbose=0, callbacks=[killer]).history

    run = compare(keras, job, 5, save_every=every, rewind_data=False)
    assert "rewind_data=False" in str(run.report)


def test_what_otherwise_gave_comes_back_without_it(newest_keras):
    keras = newest_keras

    def reader():
        text = keras.layers.TextVectorization(max_tokens=5, output_mode="count", pad_to_max_tokens=True)
        layers = [keras.Input((1,), dtype="string"), text, keras.layers.Reshape((5,)), keras.layers.Normalization()]
        model = keras.Sequential([*layers, keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    def job(run, epochs):
        model = reader()
        run.fit(model, tf.data.Dataset.from_tensors((texts, Y[:2])), epochs=epochs, verbose=0)
        return model(texts)

    pretrained, texts = reader(), tf.constant([["b c"], ["a d a"]])
    pretrained.layers[0].adapt(["a a a b", "b c d"])
    pretrained.layers[2].adapt(noise(8, 5))
    expected = job(AutoResume("whole", pretrained), 2)
    job(AutoResume("run", pretrained), 1)
    assert_same([job(AutoResume("run", "gone.keras"), 2)], [expected])
    SmartInit("run", strict=True).init(loaded := reader())
    assert_same([loaded(texts)], [expected])


def test_the_report_names_what_cannot_be_exact(keras2):
    def job(run, epochs):
        model = keras2.Sequential([keras2.Input((4,)), keras2.layers.Dropout(0.5), keras2.layers.Dense(2)])
        model.compile("sgd", "mse")
        run.fit(model, X, Y, epochs=epochs, verbose=0)
        return run.report

    assert job(AutoResume("run"), 1).resumed is None
    assert "dropout" in str(job(AutoResume("run"), 2))


def short_job(keras, folder="run", epochs=2, callbacks=(), model=None, **options):
    model = model or network(keras)
    AutoResume(folder, **options).fit(model, X, Y, 7, epochs, 0, list(callbacks))
    return model


def test_another_call_is_refused(newest_keras):
    keras = newest_keras
    short_job(keras)
    frozen, wider = network(keras), keras.Sequential([keras.Input((5,)), *network(keras, built=False).layers])
    frozen.layers[0].trainable = False
    wider.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    for model, options, cause in (
        (network(keras, keras.optimizers.Adam()), {}, "class=SGD"),
        (network(keras, keras.optimizers.SGD(0.5, 0.9)), {}, "learning_rate=0.1"),
        (frozen, {}, "trainable=True"),
        (wider, {}, "another model"),
        (network(keras), {"initial_epoch": 1}, "initial_epoch was 0"),
        (network(keras), {"epochs": 1}, "reached epoch 2"),
        (network(keras), {"batch_size": 2}, "rewind_data=False"),
    ):
        with refused(model, cause):
            AutoResume("run").fit(model, X, Y, **{"batch_size": 7, "epochs": 3, "verbose": 0, **options})
    with refused(model := network(keras), "run.fit"):
        model.fit(X, Y, epochs=3, verbose=0, callbacks=[AutoResume("run").as_callback()])
    os.mkdir("other")
    model.save_weights("other/01.weights.h5")
    with refused(model, "did not write"):
        short_job(keras, "other", model=model)


def test_damage_nan_and_leftovers(newest_keras):
    keras, model = newest_keras, network(newest_keras)
    poison = at_step(keras, 3, lambda: model.weights[0].assign(np.nan * model.weights[0]))
    short_job(keras, epochs=4, callbacks=[poison], model=model, keep=2)
    assert sorted(path.name[-6] for path in Path("run").glob("sessinit-0*.json")) == ["1", "4", "5"]
    Path("run/sessinit-000009.model.safetensors").write_bytes(b"cut")
    expected = everything(short_job(keras, epochs=4, keep=2))
    assert not np.isnan(expected[0]).any() and not list(Path("run").glob("*9.model*"))[1:]
    last = max(Path("run").glob("*.model.safetensors"))
    last.write_bytes(last.read_bytes()[:-1] + b"\7")
    assert main(["verify", "run"]) == 1
    run, model = AutoResume("run"), network(keras)
    run.fit(model, X, Y, 7, 4, 0)
    assert "checksum" in run.report.warnings[0]
    assert_same(everything(model), expected)
    for marker in Path("run").glob("sessinit-0*.json"):
        marker.write_text(marker.read_text().replace('"phase": 1', '"phase": 2'))
    with refused(model, "every checkpoint"):
        short_job(keras, model=model)


def test_nan_in_the_optimizer_alone_is_passed_over(keras3):
    def poison(epoch, logs):
        if epoch:
            model.optimizer.variables[-1].assign(np.nan * model.optimizer.variables[-1])

    model = network(keras3)
    writer = keras3.callbacks.ModelCheckpoint("other/{epoch}.weights.h5", save_weights_only=True)
    short_job(keras3, callbacks=[keras3.callbacks.LambdaCallback(on_epoch_end=poison), writer], model=model)
    for folder in ("run", "other"):
        report = AutoResume(folder).init(resumed := network(keras3))
        assert report.resumed.step == 2 and "NaN" in report.warnings[0]
        assert not any(np.isnan(value).any() for value in everything(resumed))


def test_a_failed_write_is_raised_and_a_second_job_is_refused(newest_keras):
    def second_job():
        with pytest.raises(SessInitError, match="another job"):
            short_job(newest_keras)
        os.mkdir("run/sessinit-000002.json")

    with pytest.raises(SessInitError, match="cannot be written"):
        short_job(newest_keras, epochs=9, callbacks=[at_step(newest_keras, 2, second_job)], keep=1)
    os.rmdir("run/sessinit-000002.json")
    assert AutoResume("run").init(network(newest_keras)).resumed.step == 2


def test_sigterm_saves_before_the_users_handler_runs(newest_keras):
    def handler(number, frame):
        raise KilledError

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        sender = at_step(newest_keras, 3, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(KilledError):
            short_job(newest_keras, callbacks=[sender], save_every=timedelta(hours=1))
        assert signal.getsignal(signal.SIGTERM) is handler
    counter = at_step(newest_keras, 0)
    short_job(newest_keras, callbacks=[counter])
    assert counter.seen == [1]


def test_a_remote_folder_and_the_save_as_a_source(newest_keras):
    folder = "ram://runs/a"
    short_job(newest_keras, folder, epochs=1, keep=1)
    saved = short_job(newest_keras, folder, keep=1)
    assert_same(everything(saved), everything(short_job(newest_keras, "whole")))
    for source in (folder, average([folder, "whole"])):
        SmartInit(source, strict=True).init(model := network(newest_keras, "adam"))
        assert_same(values_of(model), values_of(saved))
    AutoResume(folder).init(model := network(newest_keras))
    assert_same(everything(model), everything(saved))
    assert main(["ls", folder]) == main(["verify", folder]) == 0


def kept_job(keras, fit, *callbacks):
    """The job whose fifth step is in save_version_1."""
    layers = [keras.layers.Dense(5, "tanh", name="body"), keras.layers.Dense(2, name="head")]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), np.linspace(-1, 1, 48, dtype="float32").reshape(12, 4)
    model.set_weights([np.sin(np.arange(w.size) + w.size).reshape(w.shape) for w in model.get_weights()])
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    stopping = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    return model, fit(model, x, x[:, :2], 4, 3, 0, [stopping, *callbacks], shuffle=False).history


def test_a_save_of_version_1(keras3):
    shutil.copytree(KEPT, "run")
    stored = pytest.importorskip("safetensors.numpy").load_file(next(KEPT.glob("*.model.safetensors")))
    SmartInit("run", strict=True).init(model := network(keras3))
    assert_same(values_of(model), [stored[f"{a}/{b}"] for a in ("body", "head") for b in ("kernel", "bias")])
    counter = at_step(keras3, 0)
    resumed, history = kept_job(keras3, AutoResume("run").fit, counter)
    model, expected = kept_job(keras3, lambda model, *a, **k: model.fit(*a, **k))
    assert counter.seen == [2, 0, 1, 2]
    np.testing.assert_allclose(history["loss"], expected["loss"], 1e-4)
    np.testing.assert_allclose(values_of(resumed)[0], values_of(model)[0], atol=1e-5)


def test_two_workers_agree_on_the_save(keras2):
    """Keras 3's own fit fails on several workers, as it builds the model."""
    cluster = {"worker": [f"localhost:{port}" for port in free_ports(2)]}
    arguments = [ROOT / "sessinit/tests/programs/fit_worker.py", keras2.__name__, "run"]
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    with processes(*((arguments, {"TF_CONFIG": config}) for config in configs)) as workers:
        for worker in workers:
            outcome = json.loads(worker.communicate(timeout=200)[0])
            assert outcome["equal"] and outcome["step"] == 1 and "one shared folder" in outcome["error"]


def test_a_killed_job_ends_bit_equal(newest_keras):
    output = python(ROOT / "sessinit/tests/programs/killed_fit.py", newest_keras.__name__, 4, 1).stdout
    assert json.loads(output.splitlines()[-1])["kills"] == 4
