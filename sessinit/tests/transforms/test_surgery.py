import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit
from sessinit import transforms as T
from sessinit.tests.helpers import assert_close, assert_same, fresh, noise, refused, session_of, v1, values_of


def test_steps_compose():
    stored, model = noise(2, 3, 4), fresh(w=(4, 6))
    report = SmartInit({"w": stored}, transform={"w": [T.transpose(2, 0, 1), np.negative, T.reshape(4, -1)]}).init(
        model
    )
    assert_same(values_of(model), [-stored.transpose(2, 0, 1).reshape(4, 6)])
    assert "transpose (2, 0, 1), transform negative, reshape" in str(report)


@pytest.mark.parametrize(
    "step",
    [
        lambda value: 1 / 0,
        lambda value: value[:1],
        np.ravel,
        lambda value: None,
        T.transpose(),
        T.reshape(5),
        T.transpose(0, 2),
    ],
)
def test_a_failing_transform_changes_nothing(step):
    model = fresh(a=(2,), w=(2, 3))
    init = SmartInit({"a": noise(2), "w": noise(2, 3)}, transform={"w": step})
    assert not init.plan(model).ok
    with refused(model, "w: "):
        init.init(model)


def test_a_function_runs_once_and_cannot_harm_the_source():
    stored, calls = {f"w{i}": noise(1500, 1500) for i in range(8)}, []
    model, expected = fresh(**dict.fromkeys(stored, (1500, 1500))), [value * 2 for value in stored.values()]

    def double(value):
        calls.append(1)
        value *= 2
        return value

    SmartInit(stored, transform={"*": double}).init(model)
    assert_same(values_of(model), expected)
    assert len(calls) == 8 and stored["w0"].max() < 1


def test_split_and_join():
    fused, parts = {"b0/qkv/w": noise(2, 6)}, fresh(b0__q__w=(2, 1), b0__k__w=(2, 2), b0__v__w=(2, 3))
    names = ["*/q/w", "*/k/w", "*/v/w"]
    report = SmartInit(fused, transform={"*/qkv/w": T.split(*names, axis=-1, sizes=(1, 2, 3))}, strict=True).init(parts)
    assert_same(values_of(parts), np.split(fused["b0/qkv/w"], [1, 3], 1))
    assert not report.unused
    model = fresh(b0__qkv__w=(2, 6))
    assert not SmartInit(parts, transform={"*/qkv/w": T.join(*names, axis=1)}).init(model).unused
    assert_same(values_of(model), list(fused.values()))
    with refused(parts, "does not split"):
        SmartInit(fused, transform={"*/qkv/w": T.split(*names, axis=0)}).init(parts)


def test_overlap_keeps_the_fresh_values_or_an_earlier_sources():
    stored, earlier, model = noise(4, 2), noise(3, 5), fresh(w=(3, 5))
    init = SmartInit({"w": stored}, transform={"w": T.overlap()})
    for chain, rest in ((init, values_of(model)[0]), (SmartInit([{"w": earlier}, init]), earlier)):
        chain.init(model)
        assert_same(values_of(model), [np.hstack([stored[:3], rest[:, 2:]])])


def test_overlap_in_a_partitioned_session():
    def build():
        return tf.convert_to_tensor(v1.get_variable("w", (6, 2), partitioner=v1.fixed_size_partitioner(2)))

    stored = noise(4, 2)
    with session_of(build) as (session, table):
        before = session.run(table)
        SmartInit({"w": stored}, transform={"w": T.overlap()}).init(session)
        assert_same([session.run(table)], [np.vstack([stored, before[4:]])])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "end"), [("\n", "\n"), ("\r\n", ""), ("\r\n", "\r\n\r\n")])
def test_vocabulary(encoding, newline, end, tmp_path):
    (tmp_path / "old").write_bytes((newline.join(["the", " ", "猫\u2028", "gone"]) + end).encode(encoding))
    stored, model = noise(2, 4), fresh(w=(2, 4))
    new_row = values_of(model)[0][:, 1]
    step = T.remap_vocabulary(tmp_path / "old", ["猫\u2028", "new", b"the", " "], axis=1)
    SmartInit({"w": stored}, transform={"w": step}).init(model)
    assert_same(values_of(model), [np.stack([stored[:, 2], new_row, stored[:, 0], stored[:, 1]], 1)])


def test_bad_vocabularies():
    with pytest.raises(SessInitError, match="duplicate tokens: 'a'"):
        T.remap_vocabulary(["a", "b", "a"], ["a"])
    model = fresh(w=(1, 2))
    with refused(model, "2 tokens for 3 rows"):
        SmartInit({"w": noise(3, 2)}, transform={"w": T.remap_vocabulary(["a", "b"], ["a"])}).init(model)


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_input_channels_keep_the_response_to_grey(channels):
    stored, grey, model = noise(3, 3, 3, 2), noise(1, 5, 5, 1), fresh(w=(3, 3, channels, 2))
    SmartInit({"w": stored}, transform={"w": T.adapt_input_channels()}).init(model)
    expected = tf.nn.conv2d(grey.repeat(3, -1), stored, 1, "VALID")
    assert_close(tf.nn.conv2d(grey.repeat(channels, -1), model["w"], 1, "VALID"), expected)
