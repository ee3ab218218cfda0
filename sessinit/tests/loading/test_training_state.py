"""A weight's slots and averages follow it, and an optimizer's step comes back only with its moments."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.training import moving_averages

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


def saved_and_loaded(tmp_path, old, new, make_init=SmartInit, steps=2):
    """Each of `old` and `new` builds a graph and returns its step. Gives the stored values, and those around a load."""
    with tf.Graph().as_default(), v1.Session() as session:
        step, variables = old(), {variable.op.name: variable for variable in v1.global_variables()}
        session.run(v1.global_variables_initializer())
        for _ in range(steps):
            session.run(step)
        path = saved_by(v1.train.Saver(), session, tmp_path / f"model{steps}", write_meta_graph=False)
        stored = session.run(variables)
    with tf.Graph().as_default(), v1.Session() as session:
        _, variables = new(), {variable.op.name: variable for variable in v1.global_variables()}
        session.run(v1.global_variables_initializer())
        before = session.run(variables)
        report = make_init(path).init(session)
        return stored, before, session.run(variables), report


def trained_by(make_optimizer, *names, **options):
    def build():
        weights = [v1.get_variable(name, (4, 2), **options) for name in names]
        loss = tf.add_n([tf.reduce_sum(tf.convert_to_tensor(weight) ** 2) for weight in weights])
        trained = [v for v in v1.trainable_variables() if any(name in v.op.name.split("/") for name in names)]
        return make_optimizer().apply_gradients(zip(tf.gradients(loss, trained), trained, strict=True))

    return build


def in_scope(scope, build):
    def scoped():
        with v1.variable_scope(scope):
            return build()

    return scoped


def rate(value):
    return v1.get_variable("learning_rate", initializer=value, trainable=False)


OPTIMIZERS = {
    "sgd": lambda value, **name: v1.train.GradientDescentOptimizer(rate(value), **name),
    "momentum": lambda value, **name: v1.train.MomentumOptimizer(rate(value), 0.9, **name),
    "adam": lambda value, **name: v1.train.AdamOptimizer(rate(value), **name),
    "rmsprop": lambda value, **name: v1.train.RMSPropOptimizer(rate(value), **name),
}


@pytest.mark.parametrize("name", [{}, {"name": "opt"}])
@pytest.mark.parametrize(("then", "now"), itertools.product(OPTIMIZERS, repeat=2))
def test_only_the_same_kind_of_optimizer_takes_the_state(tmp_path, then, now, name):
    old, new = (trained_by(functools.partial(OPTIMIZERS[k], r, **name), "w") for k, r in ((then, 0.01), (now, 0.5)))
    stored, before, loaded, _ = saved_and_loaded(tmp_path, old, new)
    assert_same(loaded, stored if then == now else before | {"w": stored["w"]})


@pytest.mark.parametrize(("scope", "options"), [("", {"only": ["a", "b"]}), ("tower", {"prefix": "tower"})])
def test_powers_follow_when_all_moments_do(tmp_path, scope, options):
    old = trained_by(v1.train.AdamOptimizer, "a", "b")
    stored, _, loaded, _ = saved_and_loaded(tmp_path, old, in_scope(scope, old), lambda p: SmartInit(p, **options))
    assert loaded[f"{scope}/beta1_power".lstrip("/")] == stored["beta1_power"]


def test_powers_of_another_run_or_optimizer_stay_out(tmp_path):
    a, b, both = (trained_by(v1.train.AdamOptimizer, *names) for names in ("a", "b", "ab"))
    saved_and_loaded(tmp_path, a, a, steps=1)
    for old, new, make_init in [
        (b, both, lambda path: SmartInit([tmp_path / "model1", path])),
        (lambda: [a(), b()], b, SmartInit),
    ]:
        stored, before, loaded, _ = saved_and_loaded(tmp_path, old, new, make_init)
        assert_same([loaded["b/Adam"], loaded["beta1_power"]], [stored["b/Adam"], before["beta1_power"]])


def test_a_named_keras_optimizer_in_a_scope(tmp_path, keras2):
    old, new = (
        in_scope("net", trained_by(functools.partial(keras2.optimizers.legacy.Adam, 0.1, beta, name="gen"), "a", "b"))
        for beta in (0.5, 0.9)
    )
    stored, before, loaded, _ = saved_and_loaded(tmp_path, old, new, lambda path: SmartInit(path, weights_only=True))
    assert_same(loaded, before | {name: stored[name] for name in ("net/a", "net/b")})
    stored, _, loaded, _ = saved_and_loaded(tmp_path, old, new, lambda path: SmartInit(path, ignore="net/a"))
    assert loaded["net/gen/iter"] == 0 and (loaded["net/gen/net/b/m"] == stored["net/gen/net/b/m"]).all()


def test_slots_of_a_partitioned_variable_in_a_scope(tmp_path):
    build = in_scope("net", trained_by(v1.train.AdamOptimizer, "w", partitioner=v1.fixed_size_partitioner(2)))
    stored, _, loaded, _ = saved_and_loaded(tmp_path, build, build)
    assert_same(loaded, stored)


def test_a_debiased_average_follows_with_its_step(tmp_path):
    def build():
        mean = v1.get_variable("mean", (2,), trainable=False)
        return moving_averages.assign_moving_average(mean, [5.0, 6.0], 0.9, zero_debias=True)

    old, new = in_scope("a", build), in_scope("b", build)
    stored, _, loaded, _ = saved_and_loaded(tmp_path, old, new, lambda p: SmartInit(p, rename={"^a/mean$": "b/mean"}))
    assert_same(list(loaded.values()), list(stored.values()))


def test_only_can_name_the_averages(tmp_path):
    path, stored = trained(tmp_path, ["w"])
    before, now, report = after(SmartInit(path, only="*" + SHADOW), ["w"])
    assert_same(now, before | {"w" + SHADOW: stored["w" + SHADOW]})
    assert not after(SmartInit(path, ignore="head"), ["w", "head"])[2].warnings + report.warnings


def test_an_imported_graph_resumes_its_table(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        table, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0), tf.constant([3], tf.int64)
        tf.identity(table.lookup(key) * v1.Variable(2.0), name="out")
        session.run([v1.global_variables_initializer(), table.insert(key, [7.0])])
        path = v1.train.Saver().save(session, str(tmp_path / "model"), global_step=1)
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(path + ".meta")
        AutoResume(tmp_path).init(session)
        assert session.run("out:0") == 14
