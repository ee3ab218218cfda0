import logging

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import SaverRestore, SessInitError, SmartInit
from sessinit.backends.tensorflow import feed_runs
from sessinit.tests.helpers import assert_same, free_ports, noise, save_v1, saved_by, session_of, v1

both_kinds = pytest.mark.parametrize("resource", [True, False])


def graph_of(resource=True, **shapes):
    return lambda: {n: v1.Variable(noise(*shape), name=n, use_resource=resource) for n, shape in shapes.items()}


@both_kinds
def test_loads_into_a_finalised_graph_without_a_trace(resource, tmp_path):
    stored = {"a": noise(2, 3), "b": noise(3)}
    with session_of(graph_of(resource, a=(2, 3), b=(3,), new=(3,))) as (session, variables):
        graph, new = session.graph.as_graph_def(), session.run(variables["new"])
        report = SmartInit(save_v1(tmp_path / "m", {**stored, "old": noise(1)})).init(session)
        assert_same(session.run(list(variables.values())), [*stored.values(), new])
        assert session.graph.as_graph_def() == graph
    assert (list(report.loaded), report.missing, report.unused) == (["a", "b"], ["new"], ["old"])


@both_kinds
def test_a_wrong_shape_changes_nothing(resource, tmp_path):
    path = save_v1(tmp_path / "m", {"a": noise(3), "w": noise(6, 6), "x": noise(2, dtype=np.float64)})
    with session_of(graph_of(resource, a=(3,), w=(6, 7), x=(2,))) as (session, variables):
        before = session.run(list(variables.values()))
        with pytest.raises(SessInitError, match=r"(?s)w: .*\(6, 6\).*\(6, 7\).*x: .*float64"):
            SaverRestore(path).init(session)
        assert_same(session.run(list(variables.values())), before)


@both_kinds
def test_variables_made_from_one_constant_that_was_looked_at(resource):
    def build():
        start = tf.constant(noise(4))
        tf.get_static_value(start)
        return [v1.Variable(start, name=name, use_resource=resource) for name in "abc"]

    stored = {name: noise(4) for name in "abc"}
    with session_of(build) as (session, variables):
        SmartInit(stored).init(session)
        assert_same(session.run(variables), list(stored.values()))


def test_a_variable_never_shares_the_callers_array():
    memory = np.zeros(4096 + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:4096].view(np.float32)
    aligned[:] = expected = noise(1024)
    eager = tf.Variable(noise(1024))
    with session_of(graph_of(w=(1024,))) as (session, variables):
        SmartInit({"w": aligned}).init(session)
        SmartInit({"w": aligned}).init({"w": eager})
        aligned[:] = 0
        assert_same([session.run(variables["w"]), eager.numpy()], [expected, expected])


def test_a_copy_that_keeps_its_old_value_is_reported(caplog):
    def build():
        weight = v1.Variable(noise(3), name="w")
        with tf.control_dependencies([weight.initializer]):
            value = weight.read_value()
        v1.Variable(value, name="target", trainable=False)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(weight))

    with session_of(build) as (session, _):
        report = SmartInit({"w": noise(3)}).init(session)
    assert list(report.causes) == ["target"]
    assert "old value" in caplog.text and "Training state, 4 missing: beta1_power" in caplog.text


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("saved", [None, (3, 0), (2, 1)])
@pytest.mark.parametrize("loaded", [None, (4, 0), (3, 1)])
def test_any_partitioning_into_any_other(saved, loaded, version, tmp_path):
    def build(parts):
        table = v1.get_variable("table", (10, 7), partitioner=parts and v1.fixed_size_partitioner(*parts))
        return tf.convert_to_tensor(table), v1.train.Saver(write_version=version)

    with session_of(lambda: build(saved)) as (session, (table, saver)), session.as_default():
        expected, path = session.run(table), saved_by(saver, session, tmp_path / "m")
        sessinit.dump_session_params(tmp_path / "parts.npz")
    for source in (path, tmp_path / "parts.npz"):
        with session_of(lambda: build(loaded)) as (session, (table, _)):
            assert list(SmartInit(source, strict=True).init(session).loaded) == ["table"]
            assert_same([session.run(table)], [expected])


@both_kinds
def test_every_dtype(resource, tmp_path):
    names = "float16 bfloat16 float64 int8 uint16 int32 int64 bool complex64"
    stored = {name: (noise(2, 3) * 9).astype(tf.as_dtype(name).as_numpy_dtype) for name in names.split()}
    stored |= {"text": np.array([b"a\0", b""], object), "empty": noise(0, 3), "scalar": noise()}
    blank = {n: np.full(v.shape, b"x" if n == "text" else 0, v.dtype) for n, v in stored.items()}
    path = save_v1(tmp_path / "m", stored)
    with session_of(lambda: [v1.Variable(v, name=n, use_resource=resource) for n, v in blank.items()]) as (
        session,
        made,
    ):
        SmartInit(path, strict=True).init(session)
        assert_same(session.run(made), list(stored.values()))
    eager = {name: tf.Variable(value) for name, value in blank.items()}
    SmartInit(path, strict=True).init(eager)
    assert_same([variable.numpy() for variable in eager.values()], list(stored.values()))


def training_graph():
    weight = v1.get_variable("w", (3,))
    v1.get_variable("bn/mean/EMA", (3,), trainable=False)
    v1.get_variable("learning_rate", (), trainable=False)
    step = v1.train.AdamOptimizer(0.5).minimize(tf.reduce_sum(weight**2), v1.train.get_or_create_global_step())
    with tf.control_dependencies([step]):
        train = tf.train.ExponentialMovingAverage(0.5).apply([weight])
    return train, v1.train.Saver(), {variable.op.name: variable for variable in v1.global_variables()}


def test_weights_only_and_ema(tmp_path, caplog):
    with session_of(training_graph) as (session, (train, saver, variables)):
        session.run(train)
        saved, path = session.run(variables), saved_by(saver, session, tmp_path / "m")
    with session_of(training_graph) as (session, (_, _, variables)):
        expected = session.run(variables) | {
            "w": saved["w/ExponentialMovingAverage"],
            "w/ExponentialMovingAverage": saved["w/ExponentialMovingAverage"],
            "bn/mean/EMA": saved["bn/mean/EMA"],
        }
        assert "ema=True" in SmartInit(path, weights_only=True).plan(session).hints[0]
        SmartInit(path, weights_only=True, ema=True).init(session)
        assert_same(list(session.run(variables).values()), list(expected.values()))
        caplog.clear()
        SmartInit(path).init(session)
        assert_same(list(session.run(variables).values()), list(saved.values()))
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_uninitialised_variables_and_an_imported_graph(tmp_path):
    with session_of(lambda: (graph_of(w=(3,))(), v1.train.Saver())) as (session, (variables, saver)):
        expected, path = session.run(variables["w"]), saved_by(saver, session, tmp_path / "m")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(path + ".meta")
        SmartInit(path + ".meta").init(session)
        assert_same(session.run(v1.global_variables()), [expected])


def test_graph_variables_in_a_list_use_the_default_session():
    value = noise(3)
    with session_of(graph_of(w=(3,), other=(3,))) as (session, variables):
        with pytest.raises(SessInitError, match="no default session"):
            SmartInit({"w": value}).init([variables["w"]])
        with session.as_default():
            SmartInit({"w": value}, strict=True).init([variables["w"]])
        assert_same([session.run(variables["w"])], [value])
    with pytest.raises(SessInitError, match="closed"):
        SmartInit({"w": value}).init(session)


def test_an_object_checkpoint_loads_by_its_variable_names(tmp_path):
    saved = tf.Variable(noise(3), name="scope/w")
    path = tf.train.Checkpoint(anything=saved).save(str(tmp_path / "m"))
    with session_of(lambda: v1.get_variable("scope/w", (3,))) as (session, variable):
        SmartInit(path, strict=True).init(session)
        assert_same([session.run(variable)], [saved.numpy()])


def test_a_subclass_runs_at_its_place_in_the_chain():
    class Doubling(sessinit.SessionInit):
        def _setup_graph(self):
            self.op = [variable.assign(variable * 2) for variable in v1.global_variables()]

        def _run_init(self, sess):
            sess.run(self.op)

    a, b, later = noise(2), noise(2), noise(2)
    with tf.Graph().as_default() as graph:
        variables = graph_of(a=(2,), b=(2,))()
    session = v1.Session(graph=graph)
    report = SmartInit([{"a": a, "b": b}, Doubling(), {"b": later}]).init(session)
    assert_same(session.run(list(variables.values())), [a * 2, later])
    assert "Doubling" in str(report)
    with pytest.raises(SessInitError):
        SmartInit([Doubling(), {"b": noise(5)}]).init(session)
    assert_same(session.run(list(variables.values())), [a * 2, later])
    session.close()


@pytest.mark.parametrize("served", [False, True])
def test_a_run_is_prepared_without_the_graph_optimiser(served, monkeypatch):
    monkeypatch.delenv("SESSINIT_FAST_PATHS", raising=False)

    def build():
        variable, value = v1.Variable(noise(2)), tf.constant(noise(2))
        with tf.control_dependencies([tf.Assert(tf.constant(False), ["was not stripped"])]):
            return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    config = v1.ConfigProto(graph_options={"rewrite_options": {"debug_stripper": "ON"}})
    server = served and tf.distribute.Server({"local": [f"localhost:{free_ports(1)[0]}"]})
    with session_of(build, config, server.target if server else "") as (session, assign):
        session.run(assign)
        with pytest.raises(tf.errors.InvalidArgumentError, match="was not stripped"):
            feed_runs.prepare(session, [assign])(noise(2))


@both_kinds
@pytest.mark.parametrize(
    "graph_options",
    [
        {"place_pruned_graph": True},
        {"rewrite_options": {"disable_meta_optimizer": True}},
        {"rewrite_options": {"fail_on_optimizer_errors": True}},
        {"optimizer_options": {"global_jit_level": "ON_2", "cpu_global_jit": True}},
    ],
)
def test_any_session_configuration(resource, graph_options, capfd):
    stored = {name: noise(3) for name in "abcdef"}
    config = v1.ConfigProto(graph_options=graph_options)
    with session_of(graph_of(resource, **dict.fromkeys(stored, (3,))), config) as (session, variables):
        capfd.readouterr()
        SmartInit(stored).init(session)
        assert "_arg_" not in capfd.readouterr().err
        assert_same(session.run(list(variables.values())), list(stored.values()))


def test_a_session_that_names_its_feeds_otherwise(monkeypatch):
    monkeypatch.setattr(feed_runs, "_entrance", lambda session, tensor: "no_such_node")
    value = noise(3)
    with session_of(graph_of(w=(3,))) as (session, variables):
        SmartInit({"w": value}).init(session)
        assert_same([session.run(variables["w"])], [value])


def test_only_the_restorers_of_tensorpack_reach_beyond_their_prefix(tmp_path):
    path = save_v1(tmp_path / "m", {"a": np.float32(1), "head": np.float32(2)})
    with session_of(lambda: [v1.Variable(0.0, name=name) for name in ("p/a", "head")]) as (session, variables):
        SmartInit(path, prefix="p").init(session)
        assert session.run(variables) == [1, 0]
        assert "own names: head" in SaverRestore(path, prefix="p").init(session).notes[0]
        assert session.run(variables) == [1, 2]
