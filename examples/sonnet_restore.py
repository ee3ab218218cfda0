"""Restore a Sonnet convnet and its counters from a folder that holds only ckpt-N.index and its data."""

import os
import tempfile

import numpy as np
import sonnet as snt
import tensorflow as tf

from sessinit import SmartInit


class ConvNet(snt.Module):
    def __init__(self):
        super().__init__()
        self.conv = snt.Conv2D(8, 3, name="conv")
        self.norm = snt.BatchNorm(create_scale=True, create_offset=True, name="norm")
        self.logits = snt.Linear(2, name="logits")

    def __call__(self, images, training):
        return self.logits(snt.flatten(tf.nn.relu(self.norm(self.conv(images), is_training=training))))


images = tf.random.stateless_normal((32, 8, 8, 1), (0, 0))
labels = tf.cast(tf.reduce_mean(images, (1, 2, 3)) > 0, tf.int32)

with tempfile.TemporaryDirectory() as folder:
    model, optimizer = ConvNet(), snt.optimizers.Adam(0.01)
    state = tf.train.Checkpoint(model=model, optimizer=optimizer, epoch=tf.Variable(0), global_step=tf.Variable(0))
    for _ in range(3):
        for batch in (slice(16), slice(16, 32)):
            with tf.GradientTape() as tape:
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels[batch], model(images[batch], True))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            state.global_step.assign_add(1)
        state.epoch.assign_add(1)
    state.save(f"{folder}/ckpt")
    os.remove(f"{folder}/checkpoint")
    exported = model(images, False).numpy()

    restored = tf.train.Checkpoint(model=ConvNet(), epoch=tf.Variable(0), global_step=tf.Variable(0))
    with SmartInit(folder, strict=True).deferred(restored) as report:
        predictions = restored.model(images, False)

report.show()
np.testing.assert_array_equal(predictions, exported)
unused = sum(name.startswith("optimizer/") for name in report.unused)
epoch, step = int(restored.epoch), int(restored.global_step)
print(f"Equal predictions at epoch {epoch}, step {step}; {unused} optimizer entries unused.")
