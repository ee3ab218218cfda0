"""Several sources in one load, variables that share storage, and tensorpack's ways around a load."""

import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SaverRestore, SaverRestoreRelaxed, SessInitError, SmartInit, save_checkpoint_vars, transforms
from sessinit.tests.helpers import assert_same, fresh, noise, refused, session_of, v1, values_of


def graph_of(*names, **options):
    return session_of(lambda: {name: v1.Variable(noise(2), name=name, **options) for name in names})


@pytest.mark.parametrize("kind", [SaverRestore, SaverRestoreRelaxed])
def test_one_stored_name_for_two_variables_is_a_conflict(kind, tmp_path):
    save_checkpoint_vars(stored := {"fc/W": noise(2)}, tmp_path / "m")
    with graph_of("teacher/fc/W", "fc/W") as (session, variables):
        before = session.run(variables)
        with pytest.raises(SessInitError, match='only="teacher"'):
            kind(tmp_path / "m", "teacher").init(session)
        kind(tmp_path / "m", "teacher", only="teacher").init(session)
        np.testing.assert_equal(session.run(variables), {**before, "teacher/fc/W": stored["fc/W"]})


def test_variables_that_share_storage_are_tied():
    first = tf.Variable(noise(2))
    model = {"a": first, "b": first.assign(first)}  # another object for the same handle
    with refused(model, "is shared"):
        SmartInit({"a": noise(2), "b": noise(2)}).init(model)
    assert not SmartInit({"b": noise(2)}, strict=True).init(model).missing


def test_ops_with_one_shared_name_are_tied():
    def build():
        first, second = (v1.Variable(noise(2), name=name) for name in "ab")
        second.handle.op._set_attr("shared_name", v1.AttrValue(s=b"a"))
        return first

    with session_of(build) as (session, first):
        with pytest.raises(SessInitError, match="is shared"):
            SmartInit({"a": noise(2), "b": noise(2)}).init(session)
        SmartInit(stored := {"b": noise(2)}, strict=True).init(session)
        assert_same([session.run(first)], [stored["b"]])


def test_a_source_that_sets_nothing_is_reported():
    first, second = SmartInit({"w": 1.0}), SmartInit({"w": 2.0})
    report = SmartInit([first, second]).init(fresh(w=()))
    assert "sets nothing" in report.warnings[0] and first.report is second.report is report


def test_two_networks_of_one_session_swap_at_any_size():
    size = 10 << 20

    def build():
        return [v1.Variable(tf.fill([size], value), name=name) for name, value in (("a", 1.0), ("b", 2.0))]

    with session_of(build) as (session, both):
        SmartInit(session, rename={"^[ab]$": lambda match: "ab"[match[0] == "a"]}).init(session)
        assert [set(np.unique(value)) for value in session.run(both)] == [{2}, {1}]


def test_a_long_chain_of_overlaps_keeps_each_layer_within_the_memory_bound():
    def chain(count, width):
        values = (np.full((count - index, width), index, "float32") for index in range(count))
        return SmartInit([{"w": value} for value in values], transform={"w": transforms.overlap()})

    chain(400, 1).init(model := fresh(w=(400, 1)))
    assert values_of(model)[0].ravel().tolist() == list(range(400))[::-1]
    init, model = chain(16, 1 << 18), fresh(w=(16, 1 << 18))
    tracemalloc.start()
    init.init(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (128 + 2 * 16) << 20


@pytest.mark.parametrize("hook", ["_match_vars", "_get_restore_dict", "saver"])
def test_a_subclass_that_relies_on_tensorpacks_insides_is_refused(hook, tmp_path):
    save_checkpoint_vars({"w": noise(2)}, tmp_path / "m")
    init, model = type("Mine", (SaverRestore,), {hook: lambda self: None})(tmp_path / "m"), fresh(w=(2,))
    with refused(model, f"relies on tensorpack's {hook}"):
        init.init(model)


@pytest.mark.parametrize("resource", [True, False])
def test_what_is_still_uninitialised_is_named(resource):
    with tf.Graph().as_default(), v1.Session() as session:
        _, ready, _ = (v1.Variable(1.0, name=name, use_resource=resource) for name in ("loaded", "ready", "empty"))
        session.run(ready.initializer)
        (warning,) = SmartInit({"loaded": 2.0}).init(session).warnings
        assert "no value yet: empty." in warning


def test_a_worker_waits_for_the_chiefs_load():
    server, is_loading, seen = tf.distribute.Server.create_local_server(), threading.Event(), {}
    has_started = threading.Event()

    def slowly(value):
        is_loading.set()
        has_started.wait(2)
        return value

    def task(is_chief):
        with tf.Graph().as_default():
            weight, init = v1.Variable(0.0, name="w"), SmartInit({"w": 5.0}, transform={"w": slowly})
            with v1.train.MonitoredTrainingSession(server.target, is_chief, hooks=[init.as_hook()]) as session:
                seen[is_chief] = float(session.run(weight)), init.report is not None
        has_started.set()

    chief = threading.Thread(target=task, args=(True,))
    chief.start()
    assert is_loading.wait(60)
    task(False)
    chief.join()
    assert seen == {True: (5, True), False: (5, False)}


def test_a_list_of_variables_is_one_source():
    saved = [tf.Variable(noise(2), name=name) for name in ("body/w", "old/w", "spare/w")]
    model = {name: tf.Variable(noise(2)) for name in ("body/w", "head/w")}
    head = model["head/w"].numpy()
    SmartInit(saved, only="body").init(model)
    assert_same(values_of(model), [saved[0].numpy(), head])
    assert SmartInit(saved, rename={"^old": "head"}).init(model).unused == ["spare/w"]
    assert_same(values_of(model), [saved[0].numpy(), saved[1].numpy()])
    with pytest.raises(SessInitError, match="Several variables in the list are called body/w"):
        SmartInit([*saved, tf.Variable(noise(2), name="body/w")])
    with pytest.raises(SessInitError, match="positions in place of names"):
        SmartInit([tf.constant(noise(2))], only="body")
