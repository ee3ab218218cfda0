"""A restartable job: restartable.py PRETRAINED RUN_DIR OUTPUT [STEP_TO_HANG_AT]."""

import sys
import time

import keras
import numpy as np
import tensorflow as tf

from sessinit import AutoResume, SmartInit

pretrained, run_dir, output, *hang_at = sys.argv[1:]
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="a"), keras.layers.Dense(3, name="b")])
optimizer = keras.optimizers.Adam(0.01)
batches = iter(tf.data.Dataset.range(100).shuffle(50, seed=1))
rng = tf.random.Generator.from_seed(2)
state = tf.train.Checkpoint(model=model, optimizer=optimizer, step=tf.Variable(0), batches=batches, rng=rng)
AutoResume(run_dir, otherwise=SmartInit(pretrained, weights_only=True, strict=True)).init(state)
manager = tf.train.CheckpointManager(state, run_dir, max_to_keep=2)
print("start", int(state.step), flush=True)
while state.step < 12:
    x = rng.normal((4, 3)) + float(next(batches)) / 100
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
    if state.step.assign_add(1) % 3 == 0:
        manager.save()
    if [str(int(state.step))] == hang_at:
        print("waiting", flush=True)
        time.sleep(120)
np.savez(output, *model.get_weights())
