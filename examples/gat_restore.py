"""Restore a tf_geometric GAT that has never been called. Its first traced call has the trained weights."""

import importlib.util
import os
import tempfile

if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf_geometric needs Keras 2

import numpy as np
import tensorflow as tf
import tf_geometric as tfg

from sessinit import SmartInit


class GAT(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.gat0 = tfg.layers.GAT(16, activation=tf.nn.relu, num_heads=4, attention_units=8)
        self.gat1 = tfg.layers.GAT(3, attention_units=1)

    def call(self, inputs):
        x, edges = inputs
        return self.gat1([self.gat0([x, edges]), edges])


rng = np.random.default_rng(0)
labels = rng.integers(3, size=60)
features = (np.eye(3, 8)[labels] + rng.normal(0, 0.5, (60, 8))).astype("float32")
edges = np.array(np.nonzero(rng.random((60, 60)) < np.where(labels == labels[:, None], 0.2, 0.01)), "int32")
graph = [tf.constant(features), tf.constant(edges)]

with tempfile.TemporaryDirectory() as folder:
    model, optimizer = GAT(), tf.keras.optimizers.Adam(0.01)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model, optimizer=optimizer), folder, 3)
    for step in range(1, 21):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(graph)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        if step % 5 == 0:
            manager.save(step)

    restored = GAT()
    with SmartInit(folder, strict=True).deferred(restored) as report:
        logits = tf.function(restored)(graph)

report.show()
np.testing.assert_array_equal(logits, tf.function(model)(graph))
print("The logits are identical.")
