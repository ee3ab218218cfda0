"""Chain two pretrained networks into one model with a new head, and fine-tune it on very little data."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

from sessinit import SmartInit, save_checkpoint_vars

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
# Two sensors. Each sees one of four hidden patterns through much noise.
PATTERNS = {"sound": rng.normal(size=(4, 64)), "image": rng.normal(size=(4, 64))}


def readings(sensor, count):
    labels = rng.integers(4, size=count)
    return (PATTERNS[sensor][labels] + rng.normal(0, 2, (count, 64))).astype("float32") / 2, labels


def encoder(name):
    hidden = keras.layers.Dense(32, activation="relu", name="fc1")
    return keras.Sequential(
        [keras.Input((64,)), hidden, keras.layers.Dense(8, activation="tanh", name="fc2")], name=name
    )


def train(model, x, y, epochs):
    model.compile(
        keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)


def pretrained(sensor):
    body = encoder(sensor)
    train(keras.Sequential([body, keras.layers.Dense(4)]), *readings(sensor, 8000), epochs=3)
    return body


def combined():
    inputs = [keras.Input((64,)), keras.Input((64,))]
    features = keras.layers.Concatenate()([encoder(sensor)(x) for sensor, x in zip(PATTERNS, inputs, strict=True)])
    return keras.Model(inputs, keras.layers.Dense(4, name="head")(features))


def new_task(count):
    """One bit from each sensor's pattern."""
    (sound, first), (image, second) = readings("sound", count), readings("image", count)
    return [sound, image], first % 2 * 2 + second // 2


with tempfile.TemporaryDirectory() as folder:
    tf.train.Checkpoint(model=pretrained("sound")).save(f"{folder}/sound/ckpt")
    layers = pretrained("image").layers
    arrays = {f"{layer.name}/{name}": getattr(layer, name) for layer in layers for name in ("kernel", "bias")}
    save_checkpoint_vars(arrays, f"{folder}/image.npz")

    model = combined()
    init = SmartInit([SmartInit(f"{folder}/sound", prefix="sound"), SmartInit(f"{folder}/image.npz", prefix="image")])
    init.init(model).show()

few, held_out = new_task(32), new_task(2000)
accuracy = {}
for name, candidate in (("from scratch", combined()), ("fine-tuned", model)):
    train(candidate, *few, epochs=30)
    accuracy[name] = candidate.evaluate(*held_out, verbose=0)[1]
    print(f"{name}, 32 examples: {accuracy[name]:.1%} on held-out data")
print(f"gain: {100 * (accuracy['fine-tuned'] - accuracy['from scratch']):+.1f} points")
