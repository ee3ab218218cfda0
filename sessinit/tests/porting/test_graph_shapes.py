"""The shapes that a graph does not declare are inferred without running what it may not run."""

import keras
import pytest
import tensorflow as tf

from sessinit import PortFrom, SessInitError
from sessinit.tests.helpers import assert_same, noise, v1, values_of


def test_no_file_is_read_for_a_shape(tmp_path):
    path, kernel, bias = tmp_path / "graph.pb", noise(4, 3), noise(3)
    with tf.Graph().as_default() as graph:
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(noise(2, 4))).get_next()
        size = tf.strings.to_number(tf.io.read_file(str(tmp_path / "size")), tf.int32)
        tf.add(tf.reshape(tf.abs(batch, "batch"), tf.stack([size, 4]), "x") @ kernel, bias, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    (tmp_path / "size").write_text("777")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    PortFrom(path, {"x": noise(2, 4)}, outputs="y").init(model)
    assert_same(values_of(model), [kernel, bias])
    with pytest.raises(SessInitError, match=r"'batch' has the shape \(2, 4\)"):
        PortFrom(path, {"batch": noise(2, 5)}, outputs="y").init(model)
