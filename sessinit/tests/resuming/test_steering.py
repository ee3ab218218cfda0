"""AutoResume.fit with callbacks that change something outside the model, against one plain fit."""

import importlib.util
import random
import time

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError
from sessinit.tests.helpers import KERASES, ROOT, assert_same, noise, python, values_of

X, Y = noise(12, 4), noise(12, 1)
keras = next(iter(KERASES.values()))


class KilledError(Exception):
    pass


def train(fit, data, callback, loss="mse", dies_at=None):
    keras.utils.set_random_seed(0)
    model, steps = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), []
    model.compile("sgd", loss)

    class Killer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            steps.append(batch)
            if len(steps) == dies_at:
                raise KilledError

    fit(model, data, epochs=4, callbacks=[callback, Killer()], verbose=0)
    return values_of(model)


def resumed(job, folder):
    """The job is killed in its third epoch. Returns its result and the report's notes."""
    with pytest.raises(KilledError):
        job(AutoResume(folder, save_every=1).fit, 8)
    run = AutoResume(folder, save_every=1)
    return job(run.fit, None), run.report.notes[1:]


def plain_fit(model, *arguments, **keywords):
    return model.fit(*arguments, **keywords)


def test_variables_outside_the_model(tmp_path):
    def job(fit, dies_at):
        beta, shift = tf.Variable(1.0), tf.Variable(0)

        class Annealing(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.sums = [tf.Variable(w) for w in self.model.get_weights()]

            def on_epoch_begin(self, epoch, logs=None):
                beta.assign(beta * 0.5)

            def on_epoch_end(self, epoch, logs=None):
                shift.assign_add(1)

            def on_train_batch_end(self, batch, logs=None):
                self.sums[0].assign_add(self.model.get_weights()[0])

        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).map(lambda x, y: (x, y + tf.cast(shift, y.dtype)))
        weights = train(fit, data.prefetch(2), callback := Annealing(), lambda a, b: beta * (a - b) ** 2, dies_at)
        return [*weights, callback.sums[0].numpy(), beta.numpy()]

    actual, notes = resumed(job, tmp_path)
    assert_same(actual, job(plain_fit, None))
    assert not notes


class Batches(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.level, self.weights = 0, np.ones(3)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4] + self.level


def test_a_curriculum(tmp_path):
    def job(fit, dies_at):
        class Curriculum(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                data.level += 1

        data = Batches()
        return [*train(fit, data, Curriculum(), dies_at=dies_at), np.array(data.level)]

    actual, notes = resumed(job, tmp_path)
    assert_same(actual, job(plain_fit, None))
    assert not notes


def test_a_batch_hook_draws_from_the_generator_that_shuffles(tmp_path):
    class Shuffled(Batches):
        def __getitem__(self, index):
            return X[4 * index : 4 * index + 4] * self.weights[index], Y[4 * index : 4 * index + 4]

        def on_epoch_end(self):
            self.weights = np.random.rand(3).astype("f4")

    def job(fit, dies_at):
        callback = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: np.random.rand())
        return [*train(fit, Shuffled(), callback, dies_at=dies_at), np.random.rand(1)]

    actual, notes = resumed(job, tmp_path)
    assert_same(actual, job(plain_fit, None))
    assert not notes


def test_a_batch_hook_draws_from_the_generator_that_shuffles_on_the_datas_thread(tmp_path):
    def job(fit, dies_at):
        callback = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: random.random())
        return [*train(fit, Batches(), callback, dies_at=dies_at), np.array(random.random())]

    actual, notes = resumed(job, tmp_path)
    assert_same(actual, job(plain_fit, None))
    assert not notes


@pytest.mark.parametrize("hook_draws", [True, False])
def test_data_that_draws_on_its_thread(hook_draws, tmp_path, caplog):
    class Slow(Batches):
        def __getitem__(self, index):
            time.sleep(0.05)
            return X[index : index + 4] + np.random.rand(4).astype("f4"), Y[index : index + 4]

    class Drawing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.draw()

        def draw(self):
            np.random.rand()

    def job(fit, dies_at):
        own = np.random.default_rng(0)
        waiting = keras.callbacks.LambdaCallback(
            on_batch_end=lambda _, logs: time.sleep(np.add(0.06, own.random() / 99))
        )
        return train(fit, Slow(), Drawing() if hook_draws else waiting, dies_at=dies_at)

    if hook_draws:
        with pytest.raises(SessInitError, match="numpy generator in turn with a batch hook"):
            resumed(job, tmp_path)
        assert "a restart of it will be refused" in caplog.text
        job(AutoResume(tmp_path, rewind_data=False).fit, None)
    else:
        assert_same(resumed(job, tmp_path)[0], job(plain_fit, None))


@pytest.mark.skipif(not importlib.util.find_spec("torch") or "keras3" not in KERASES, reason="needs Keras 3 on PyTorch")
def test_data_that_remembers_its_draws(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    python(ROOT / "sessinit/tests/programs/shared_generators.py", tmp_path)


def test_what_no_save_holds_is_named(tmp_path):
    def job(fit, dies_at):
        class Averages(keras.callbacks.Callback):
            def __init__(self):
                super().__init__()
                self.mean = [np.zeros(1)]

            def on_epoch_end(self, epoch, logs=None):
                self.mean[0] += 1
                self.late = tf.Variable(1.0)

        return train(fit, Batches(), Averages(), dies_at=dies_at)

    (note,) = resumed(job, tmp_path)[1]
    assert "Averages.mean" in note and "late" in note


def test_a_callback_that_disturbs_the_data_is_named(tmp_path):
    def reading(fit, dies_at):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, 1).batch(4)
        return train(fit, data, keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: list(data)), dies_at=dies_at)

    def changing(fit, dies_at):
        data = Batches()
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: data.weights.fill(2))
        return train(fit, data, callback, dies_at=dies_at)

    assert "shuffles the data anew" in resumed(reading, tmp_path / "a")[1][0]
    assert "changes the data's x.weights" in resumed(changing, tmp_path / "b")[1][0]
