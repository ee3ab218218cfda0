import contextlib

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_close,
    assert_same,
    free_ports,
    noise,
    randomise,
    refused,
    two_replicas,
    v1,
    values_of,
)

X, Y = noise(8, 3), noise(8, 2)


@pytest.fixture
def pretrained(keras, tmp_path):
    model = randomise(models.subclassed(keras))
    model.save_weights(str(tmp_path / "m.weights.h5"))
    return model, SmartInit(tmp_path / "m.weights.h5", strict=True)


def compiled(keras, model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def fit(model, *callbacks, epochs=1):
    return model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)).history


@pytest.mark.parametrize("built", [True, False])
def test_fit_starts_from_the_weights_and_only_once(keras, pretrained, built):
    reference, init = pretrained
    model, callback = compiled(keras, models.subclassed(keras, built)), init.as_callback()
    expected = fit(compiled(keras, reference), epochs=3)["loss"]
    losses = (
        fit(model, callback)["loss"]
        + fit(model, callback)["loss"]
        + fit(compiled(keras, model), init.as_callback())["loss"]
    )
    assert_close(losses, expected)
    assert len(callback.report.loaded) == 13


@pytest.mark.parametrize("order", [1, -1])
def test_backup_and_restore_is_not_overwritten(keras, pretrained, order, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise InterruptedError

    def callbacks():
        return [init.as_callback(), keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))][::order]

    reference, init = pretrained
    with pytest.raises(InterruptedError):
        fit(compiled(keras, models.subclassed(keras)), *callbacks(), Crash(), epochs=4)
    resumed = fit(compiled(keras, models.subclassed(keras)), *callbacks(), epochs=4)
    assert_close(resumed["loss"], fit(compiled(keras, reference), epochs=4)["loss"][2:])


def test_a_fault_stops_fit(keras, pretrained):
    model = compiled(keras, models.subclassed(keras, build=False, classes=1))
    with pytest.raises(SessInitError, match="does not fit"):
        fit(model, pretrained[1].as_callback())


def test_each_callback_gives_its_own_predictions(keras, pretrained):
    reference, init = pretrained
    other, model = randomise(models.subclassed(keras)), compiled(keras, models.subclassed(keras))
    inits = {reference: init, other: SmartInit(other)}
    for source in (reference, other, reference, other):
        assert_close(model.predict(X, verbose=0, callbacks=[inits[source].as_callback()]), source(X))
    assert_close(fit(model, init.as_callback())["loss"], fit(compiled(keras, reference))["loss"])


@pytest.mark.parametrize("has_loaded", [True, False])
def test_a_callback_neither_replaces_training_nor_passes_it_off_as_its_own(keras, pretrained, has_loaded):
    model, callback = compiled(keras, models.subclassed(keras)), pretrained[1].as_callback()
    if has_loaded:
        model.evaluate(X, Y, verbose=0, callbacks=[callback])
    fit(model)
    with refused(model, "has trained"):
        model.predict(X, verbose=0, callbacks=[callback])


@pytest.mark.parametrize("run", ["fresh", "resumed", "trained before"])
def test_the_callbacks_of_a_fit_never_undo_its_training(keras, pretrained, run):
    model, callbacks = compiled(keras, models.subclassed(keras)), [pretrained[1].as_callback()]
    if run != "fresh":
        fit(model)
    model.fit(X, Y, initial_epoch=int(run == "resumed"), epochs=2, verbose=0, callbacks=callbacks)
    trained = values_of(model)
    with pytest.raises(SessInitError, match="has trained") if run == "trained before" else contextlib.nullcontext():
        model.evaluate(X, Y, verbose=0, callbacks=callbacks)
    assert_same(values_of(model), trained)


def test_fit_under_a_strategy(keras, pretrained):
    reference, init = pretrained
    with two_replicas().scope():
        model = models.subclassed(keras, build=False)
        model.compile(keras.optimizers.SGD(0.0), "mse")
    fit(model, init.as_callback())
    assert_same(values_of(model), values_of(reference))


def monitored(init, how, run, **options):
    with tf.Graph().as_default():
        weight, step = v1.get_variable("w", (3,)), v1.train.get_or_create_global_step()
        train = tf.group(weight.assign_add(tf.ones(3)), step.assign_add(1))
        way = (
            {"hooks": [init.as_hook()]} if how == "hook" else {"scaffold": v1.train.Scaffold(init_fn=init.as_init_fn())}
        )
        with v1.train.MonitoredTrainingSession(save_summaries_steps=None, **way, **options) as session:
            return run(session, weight, train)


def one_step(session, weight, train):
    start = session.run(weight)
    session.run(train)
    return start


both_ways = pytest.mark.parametrize("how", ["hook", "init_fn"])


@both_ways
def test_monitored_session_loads_on_a_fresh_start_only(how, tmp_path):
    value = noise(3)
    starts = [monitored(SmartInit({"w": value}), how, one_step, checkpoint_dir=str(tmp_path)) for _ in "ab"]
    assert_same([*starts, tf.train.load_variable(str(tmp_path / "model.ckpt-0"), "w")], [value, value + 1, value])


@both_ways
def test_a_recovered_session_is_not_overwritten(how, tmp_path):
    value, sessions = noise(3), []

    class Preempt(v1.train.SessionRunHook):
        armed = False

        def after_create_session(self, session, coord):
            sessions.append(session)

        def before_run(self, context):
            if Preempt.armed and len(sessions) == 1:
                raise tf.errors.AbortedError(None, None, "preempted")

    def run(session, weight, train):
        session.run(train)
        Preempt.armed = True
        return session.run(weight)

    result = monitored(
        SmartInit({"w": value}),
        how,
        run,
        checkpoint_dir=str(tmp_path),
        save_checkpoint_steps=1,
        chief_only_hooks=[Preempt()],
    )
    assert_same([result], [value + 1])
    assert len(sessions) == 2


@both_ways
def test_only_the_chief_loads(how):
    server, value = tf.distribute.Server({"local": [f"localhost:{free_ports(1)[0]}"]}), noise(3)

    def as_chief(session, weight, train):
        session.run(train)
        return monitored(SmartInit({"w": np.zeros(3, "f4")}), how, one_step, master=server.target, is_chief=False)

    assert_same([monitored(SmartInit({"w": value}), how, as_chief, master=server.target)], [value + 1])


@pytest.mark.parametrize("kind", ["MonitoredSession", "SingularMonitoredSession"])
def test_other_monitored_sessions_as_hook_and_as_target(kind):
    first, second = noise(3), noise(3)
    with tf.Graph().as_default():
        weight = v1.get_variable("w", (3,))
        with getattr(v1.train, kind)(hooks=[SmartInit({"w": first}).as_hook()]) as session:
            seen = session.run(weight)
            SmartInit({"w": second}).init(session)
            assert_same([seen, session.run(weight)], [first, second])
