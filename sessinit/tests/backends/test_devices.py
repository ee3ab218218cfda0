"""Values go where the variables live. The tests marked gpu skip without one."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import SmartInit
from sessinit.backends import fast_paths
from sessinit.backends.tensorflow import host_buffers
from sessinit.tests.helpers import assert_same, noise, python, session_of, two_replicas, v1, values_of


def on_gpu(*devices):
    enough = len(tf.config.list_physical_devices("GPU")) >= len(set(devices))
    return pytest.param(
        devices,
        marks=[pytest.mark.gpu, pytest.mark.skipif(not enough, reason="needs more GPUs")],
        id=str(devices),
    )


placements = pytest.mark.parametrize(
    "devices", [("CPU:0", "CPU:1"), ("XLA_CPU:0",), on_gpu("GPU:0"), on_gpu("GPU:0", "GPU:1")]
)
DTYPES = ["float32", "float16", "bfloat16", "int32", "int64"]


def stored_for(devices, dtypes=DTYPES):
    return {
        f"{device}/{dtype}/{len(shape)}".replace(":", "_"): (
            device,
            (noise(*shape) * 99).astype(tf.as_dtype(dtype).as_numpy_dtype),
        )
        for device in devices
        for dtype in dtypes
        if dtype != "int32" or "GPU" not in device  # a GPU has no kernel for such a variable
        for shape in ((), (200, 200))
    }


@placements
def test_eager(devices):
    stored, model = stored_for(devices), {}
    for name, (device, value) in stored.items():
        with tf.device(f"/device:{device}"):
            model[name] = tf.Variable(np.zeros_like(value))
    places = [variable.device for variable in model.values()]
    tf.config.set_soft_device_placement(False)
    try:
        SmartInit({name: value for name, (_, value) in stored.items()}, strict=True).init(model)
    finally:
        tf.config.set_soft_device_placement(True)
    assert_same(values_of(model), [value for _, value in stored.values()])
    assert [variable.device for variable in model.values()] == places
    assert all(place.endswith(device) for place, (device, _) in zip(places, stored.values(), strict=True))


@placements
@pytest.mark.parametrize("resource", [True, False])
def test_session(devices, resource):
    if not resource and "XLA" in devices[0]:
        pytest.skip("XLA devices have no reference variables")
    # A GPU has no kernels for reference variables of the other two.
    stored = stored_for(devices, DTYPES if resource or "CPU" in devices[0] else ["float32", "float16", "int64"])

    def build():
        made = []
        for name, (device, value) in stored.items():
            with tf.device(f"/device:{device}"):
                made.append(v1.Variable(np.zeros_like(value), name=name, use_resource=resource))
        return made

    with session_of(build, v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=False)) as (
        session,
        variables,
    ):
        SmartInit({name: value for name, (_, value) in stored.items()}, strict=True).init(session)
        assert_same(session.run(variables), [value for _, value in stored.values()])


@pytest.mark.gpu
def test_int32_stays_where_tensorflow_puts_it():
    with tf.device("GPU:0"):
        counter = tf.Variable([0, 0], dtype=tf.int32)
    place = counter.device
    SmartInit({"counter": np.int32([1, 2])}).init({"counter": counter})
    assert (counter.numpy().tolist(), counter.device) == ([1, 2], place)


@placements
def test_the_explicit_device_policy(devices):
    with tf.device(f"/device:{devices[-1]}"):
        model = {"w": tf.Variable(noise(3))}
    tf.config.experimental.set_device_policy("explicit")
    try:
        SmartInit({"w": [1.0, 2.0, 3.0]}).init(model)
    finally:
        tf.config.experimental.set_device_policy(None)
    assert_same(values_of(model), [[1, 2, 3]])


def test_a_failing_device_keeps_its_message():
    model = {"w": tf.Variable(noise(3))}
    model["w"]._handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name="of_another_type")
    tf.raw_ops.AssignVariableOp(resource=model["w"].handle, value=np.int64([1, 2, 3]))
    with pytest.raises(sessinit.SessInitError, match=r"InvalidArgumentError: .*dtype"):
        SmartInit({"w": noise(3)}).init(model)


def test_doctor():
    found = json.loads(python("-m", "sessinit", "doctor", "--json").stdout)
    assert all(outcomes == {"eager": "ok", "session": "ok"} for outcomes in found["devices"].values())
    assert found["devices"] and set(found["fast_paths"].values()) == {fast_paths.allowed()}


MEMORY_PROGRAM = """
import pathlib, re, sys, tensorflow as tf, sessinit, sessinit.loading.immediate

def kibibytes(key):
    return int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

with tf.device("CPU:0"):
    model = {f"w{i}": tf.Variable(tf.fill((1024, 1024), 0.5)) for i in range(96)}
source = sessinit.average([sys.argv[1]] * 2) if sys.argv[2] == "average" else sys.argv[1]
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kibibytes("VmRSS")
assert len(sessinit.SmartInit(source).init(model).loaded) == 96
print((kibibytes("VmHWM") - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "how"), [("m", "plain"), ("m.npz", "average")])
def test_the_memory_bound_on_the_cpu(tmp_path, name, how):
    sessinit.save_checkpoint_vars(dict.fromkeys((f"w{i}" for i in range(96)), noise(1024, 1024)), tmp_path / name)
    assert int(python("-c", MEMORY_PROGRAM, tmp_path / name, how).stdout) < 128 + 2 * 4


@pytest.mark.gpu
def test_no_second_copy_of_the_model_on_the_gpu(tmp_path):
    stored = {f"w{i}": noise(1024, 1024) for i in range(128)}
    sessinit.save_checkpoint_vars(stored, tmp_path / "m")
    with tf.device("GPU:0"):
        model = {name: tf.Variable(tf.zeros((1024, 1024))) for name in stored}
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    SmartInit(tmp_path / "m").init(model)
    assert tf.config.experimental.get_memory_info("GPU:0")["peak"] - before < 128 << 20
    assert_same(values_of(model), list(stored.values()))


def test_mirrored():
    strategy = two_replicas()
    on_read = {"synchronization": tf.VariableSynchronization.ON_READ, "trainable": False}
    with strategy.scope():
        model = {
            "w": tf.Variable(noise(200, 200)),
            "mean": tf.Variable(noise(2), aggregation=tf.VariableAggregation.MEAN, **on_read),
            "sum": tf.Variable([1, 1], aggregation=tf.VariableAggregation.SUM, **on_read),
        }
    stored = {"w": noise(200, 200), "mean": noise(2), "sum": np.int32([7, 3])}
    SmartInit(stored).init(model)
    assert_same(values_of(model), list(stored.values()))
    model["w"].values[0].assign_add(tf.ones((200, 200)))
    assert_same([model["w"].values[1].numpy(), model["mean"].values[1].numpy()], [stored["w"], stored["mean"]])


def test_mixed_precision_under_a_strategy(keras):
    with two_replicas().scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, dtype="mixed_float16", name="fc")])
    stored = {"fc/kernel": noise(3, 3), "fc/bias": noise(3)}
    assert not SmartInit(stored).init(model).warnings
    assert_same(values_of(model), list(stored.values()))


class TestHostBuffers:
    @pytest.fixture(autouse=True)
    def on_the_cpu(self, monkeypatch):
        monkeypatch.delenv(fast_paths.VARIABLE, raising=False)
        with tf.device("CPU:0"):
            yield

    def test_the_array_is_the_variables_memory_and_keeps_it_alive(self):
        variable = tf.Variable(noise(300, 300))
        _, array = host_buffers.memory_of(variable, (300, 300))
        array[:] = expected = noise(300, 300)
        assert_same([variable.numpy()], [expected])
        del variable, _
        tf.fill((300, 300), 1.0)
        assert_same([array], [expected])

    def test_only_for_local_host_memory_of_the_right_size(self):
        with tf.device("/device:XLA_CPU:0"):
            assert host_buffers.memory_of(tf.Variable(noise(3)), (3,)) is None
        assert host_buffers.memory_of(tf.Variable(noise(3), shape=[None]), (4,)) is None

    @pytest.mark.parametrize("direct", [True, False])
    def test_whatever_shared_the_old_buffer_is_spared(self, direct, monkeypatch):
        if not direct:
            monkeypatch.setattr(host_buffers, "_works", lambda: False)
        old = noise(2200, 2200)
        start = tf.constant(old)
        model = {name: tf.Variable(start) for name in ("twin", "snapshot", "sparse", "left")}
        model["snapshot"].assign_add(tf.zeros_like(start))
        snapshot = model["snapshot"].read_value()
        model["sparse"].sparse_read([0])
        stored = {name: noise(2200, 2200) for name in list(model)[:3]}
        SmartInit(stored).init(model)
        assert (host_buffers.memory_of(model["sparse"], (2200, 2200)) is not None) == direct
        assert_same([*values_of(model), start.numpy(), snapshot.numpy()], [*stored.values(), old, old, old])
        address = model["twin"].read_value()._numpy().ctypes.data
        model["twin"].assign_add(start)
        assert_same([model["twin"].numpy(), start.numpy()], [stored["twin"] + old, old])
        if direct:  # the first update must not have to copy it
            assert model["twin"].read_value()._numpy().ctypes.data == address


@pytest.mark.parametrize("fast", ["1", "0"])
def test_every_dtype_reaches_its_variable_as_a_tensor_and_as_an_array(fast, tmp_path, monkeypatch):
    monkeypatch.setenv(fast_paths.VARIABLE, fast)

    def variables(start):
        made = {}
        for shape in [(), (0,), (3,), (1 << 15,)]:
            numbers = (np.arange(np.prod(shape, dtype=int)).reshape(shape) + start) % 100
            values = [np.asarray(numbers % 2, bool), np.asarray(numbers).astype("S").astype(object)]
            kinds = (tf.bfloat16, tf.float16, tf.complex64, tf.uint16, tf.int64, tf.uint64, tf.qint8, tf.qint32)
            values += [np.asarray(numbers).astype(kind.as_numpy_dtype) for kind in kinds]
            for value in values:
                made[f"v{len(made)}"] = tf.Variable(tf.constant(value), trainable=False)
        return made

    saved, model = variables(1), variables(2)
    SmartInit(tf.train.Checkpoint(**saved).write(str(tmp_path / "m")), strict=True).init(tf.train.Checkpoint(**model))
    for name, variable in saved.items():
        np.testing.assert_array_equal(model[name].read_value().numpy(), variable.read_value().numpy(), name)
