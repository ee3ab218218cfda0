"""A weight's slots and averages follow it, and an optimizer's step comes back only with its moments."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SaverRestore, SessInitError, SmartInit, transforms
from sessinit.tests.helpers import assert_same, noise, saved_by, session_of, v1, values_of
from sessinit.tests.models import stack

SHADOW = "/ExponentialMovingAverage"


@contextlib.contextmanager
def trainer(names, optimizer="Adam", resource=True, shape=(2, 3)):
    with tf.Graph().as_default(), v1.Session() as session:
        weights = [v1.Variable(noise(*shape), name=name, use_resource=resource) for name in names]
        loss = tf.add_n([tf.reduce_sum(weight**2) for weight in weights])
        step = v1.train.AdamOptimizer(0.1, name=optimizer).minimize(loss)
        with tf.control_dependencies([step]):
            step = tf.train.ExponentialMovingAverage(0.5).apply(weights)
        session.run(v1.variables_initializer(weights))  # the shadow of a reference variable reads it too early
        session.run(v1.global_variables_initializer())
        yield session, (step, {variable.op.name: variable for variable in v1.global_variables()}, v1.train.Saver())


def trained(folder, *arguments, **options):
    """The path and the values of a checkpoint after two steps."""
    with trainer(*arguments, **options) as (session, (step, variables, saver)):
        session.run(step), session.run(step)
        return saved_by(saver, session, folder / "model", write_meta_graph=False), session.run(variables)


def after(init, *arguments, **options):
    """The values before and after the load, and its report."""
    with trainer(*arguments, **options) as (session, (_, variables, _)):
        before = session.run(variables)
        report = init.init(session)
        return before, session.run(variables), report


def with_state(weight, optimizer="Adam"):
    return [weight + ending for ending in ("", f"/{optimizer}", f"/{optimizer}_1", SHADOW)]


def assert_moved(now, stored, new, old, optimizer="Adam", change=lambda value: value):
    assert_same([now[n] for n in with_state(new, optimizer)], [change(stored[n]) for n in with_state(old, optimizer)])


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("optimizer", ["Adam", "mine"])
def test_state_follows_a_rule_that_names_only_the_weight(optimizer, resource, tmp_path):
    path, stored = trained(tmp_path, ["a/W", "b/W"], optimizer, resource)
    swap = {"^a/W$": "@", "^b/W$": "a/W", "^@$": "b/W"}
    _, now, report = after(SmartInit(path, rename=swap, strict=True), ["a/W", "b/W"], optimizer, resource)
    assert_moved(now, stored, "a/W", "b/W", optimizer)
    assert_moved(now, stored, "b/W", "a/W", optimizer)
    assert now["beta1_power"] == stored["beta1_power"] and not report.missing and not report.unused


def test_state_follows_a_hint(tmp_path):
    path, stored = trained(tmp_path, ["fc/W"])
    with trainer(["fc/kernel"]) as (session, _):
        (hint,) = SmartInit(path).plan(session).hints
    _, now, _ = after(SmartInit(path, **hint.options), ["fc/kernel"])
    assert_moved(now, stored, "fc/kernel", "fc/W")


@pytest.mark.parametrize(
    ("step", "shape", "change"),
    [
        (transforms.transpose(), (3, 2), np.transpose),
        (transforms.remap_vocabulary(["a", "b"], ["b", "a"]), (2, 3), np.flipud),
    ],
)
def test_state_moves_with_its_weights_numbers(step, shape, change, tmp_path):
    path, stored = trained(tmp_path, ["w"])
    _, now, _ = after(SmartInit(path, transform={"w": step}), ["w"], shape=shape)
    assert_moved(now, stored, "w", "w", change=change)
    assert now["beta1_power"] == stored["beta1_power"]


@pytest.mark.parametrize("how", ["ignore", "only", "function", "later source"])
def test_state_that_cannot_follow_starts_afresh_and_so_does_the_step(how, tmp_path):
    path, stored = trained(tmp_path, ["body", "head"])
    init = {
        "ignore": SmartInit(path, ignore="head"),
        "only": SmartInit(path, only=["body", "beta*"]),
        "function": SmartInit(path, transform={"head*": lambda value: value * 2}),
        "later source": SmartInit([path, {"head": noise(2, 3)}]),
    }[how]
    before, now, _ = after(init, ["body", "head"])
    assert_moved(now, stored, "body", "body")
    fresh = ["head/Adam", "head/Adam_1", "beta1_power", "beta2_power"]
    assert_same([now[name] for name in fresh], [before[name] for name in fresh])
    assert_same([now["head" + SHADOW]], [now["head"]])


def test_the_state_may_come_from_a_source_of_its_own(tmp_path):
    _, stored = trained(tmp_path, ["w"])
    _, now, _ = after(SmartInit([{"w": stored["w"]}, {n: v for n, v in stored.items() if n != "w"}]), ["w"])
    np.testing.assert_equal(now, stored)


def test_each_of_two_optimizers_keeps_its_own_powers():
    def build():
        for name in ("generator", "critic"):
            v1.train.AdamOptimizer().minimize(v1.Variable(1.0, name=name) ** 2)
        return {variable.op.name: variable for variable in v1.global_variables()}

    with session_of(build) as (session, variables):
        report = SmartInit(dict.fromkeys(variables, 0.5), ignore="critic").init(session)
        assert {"beta1_power", "generator/Adam"} <= report.loaded.keys() and "beta1_power_1" in report.skipped
        assert session.run(variables["beta1_power_1"]) == np.float32(0.9)


def test_a_session_tells_what_is_a_weight():
    def build():
        weights = [v1.Variable(1.0, name=name) for name in ("learning_rate", "w")]
        v1.Variable(0, name="global_step"), v1.Variable(0, False, name="AccumGrad/counter")
        v1.Variable(1.0, False, name="w/mask")
        v1.train.MomentumOptimizer(0.1, 0.9, name="mine").minimize(tf.add_n(weights))

    with session_of(build) as (session, _):
        report = SmartInit({"w": 2.0}).plan(session)
    assert set(report.missing) - report.training_state == {"learning_rate", "w/mask"}
    assert "w/mine" in str(report).partition("Training state")[2]


@pytest.mark.parametrize("slots", ["exist", "come later"])
def test_a_new_heads_first_step_has_the_usual_length(keras, slots, tmp_path):
    def step(model, optimizer):
        weights = model.trainable_variables
        optimizer.apply_gradients(zip([tf.ones(weight.shape) for weight in weights], weights, strict=True))

    saved, model, optimizers = stack(keras, "body", "head"), stack(keras, "body", "new"), keras.optimizers
    old, new = optimizers.Adam(0.01), optimizers.Adam(0.01)
    step(saved, old)
    old.iterations.assign(10_000)
    if slots == "exist":
        new.build(model.trainable_variables)
    path = tf.train.Checkpoint(model=saved, optimizer=old).write(str(tmp_path / "m"))
    SmartInit(path).init(tf.train.Checkpoint(model=model, optimizer=new))
    before = values_of(model)[2]
    step(model, new)
    np.testing.assert_allclose(before - values_of(model)[2], 0.01, 1e-3)


def table_graph(with_saver=True, with_iterator=False):
    def build():
        v1.Variable(1.0, name="w")
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1, name="ids")
        if with_iterator:
            iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9))
            v1.add_to_collection(
                v1.GraphKeys.SAVEABLE_OBJECTS, v1.data.experimental.make_saveable_from_iterator(iterator)
            )
        return (
            table.insert(["a"], tf.constant([7], tf.int64)),
            table.lookup(tf.constant("a")),
            with_saver and v1.train.Saver(),
        )

    return session_of(build)


def test_a_sessions_table_comes_back_or_the_load_is_refused(tmp_path):
    with table_graph() as (first, (insert, _, saver)):
        first.run(insert)
        path = saved_by(saver, first, tmp_path / "model-1", write_meta_graph=False)
        for init in (AutoResume(tmp_path), SmartInit(first)):
            with table_graph() as (session, (_, lookup, _)):
                assert not init.init(session).unused and session.run(lookup) == 7
    with table_graph(with_saver=False) as (session, _):
        with pytest.raises(SessInitError, match=r"Make a tf\.train\.Saver"):
            SaverRestore(path).init(session)
        assert list(SaverRestore(path, ignore="ids").init(session).loaded) == ["w"]


def test_a_resume_that_would_lose_an_iterators_position_is_refused(tmp_path):
    with table_graph(with_iterator=True) as (session, (_, _, saver)):
        saved_by(saver, session, tmp_path / "model-1", write_meta_graph=False)
        with pytest.raises(SessInitError, match=r"only a tf\.train\.Saver"):
            AutoResume(tmp_path).init(session)
        assert "w" in SmartInit(tmp_path).init(session).loaded
