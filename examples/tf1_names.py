"""Checkpoints with the names of tf-slim's ResNet and of Google's BERT, ported into Keras without a rule.

The two TensorFlow 1 graphs are small stand-ins with the published names. Each load is checked against its graph.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from sessinit import PortFrom

v1 = tf.compat.v1


def variable(name, *shape):
    centre = 1.0 if name.endswith(("gamma", "variance")) else 0.0
    return v1.get_variable(name, shape, initializer=v1.random_uniform_initializer(centre - 0.4, centre + 0.4))


def slim_graph(images):
    def conv(x, name, size, filters):
        x = tf.nn.conv2d(x, variable(f"{name}/weights", size, size, x.shape[-1], filters), 1, "SAME")
        parts = [
            variable(f"{name}/BatchNorm/{part}", filters)
            for part in ("moving_mean", "moving_variance", "beta", "gamma")
        ]
        return tf.nn.batch_normalization(x, *parts, 1e-5)

    with v1.variable_scope("resnet_v1_50"):
        x = tf.nn.relu(conv(images, "conv1", 7, 4))
        for unit in (1, 2):
            with v1.variable_scope(f"block1/unit_{unit}/bottleneck_v1"):
                y = tf.nn.relu(conv(tf.nn.relu(conv(x, "conv1", 1, 4)), "conv2", 3, 4))
                x = tf.nn.relu(conv(y, "conv3", 1, 8) + (conv(x, "shortcut", 1, 8) if unit == 1 else x))
        pooled = tf.reduce_mean(x, (1, 2), keepdims=True)
        return tf.nn.conv2d(pooled, variable("logits/weights", 1, 1, 8, 5), 1, "SAME") + variable("logits/biases", 5)


def keras_resnet():
    def conv(x, name, size, filters):
        x = layers.Conv2D(filters, size, padding="same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(epsilon=1e-5, name=f"{name}_BatchNorm")(x)

    images = keras.Input((8, 8, 3))
    x = layers.ReLU()(conv(images, "conv1", 7, 4))
    for unit in ("block1_unit_1", "block1_unit_2"):
        y = layers.ReLU()(conv(layers.ReLU()(conv(x, f"{unit}_conv1", 1, 4)), f"{unit}_conv2", 3, 4))
        shortcut = conv(x, f"{unit}_shortcut", 1, 8) if unit.endswith("1") else x
        x = layers.ReLU()(conv(y, f"{unit}_conv3", 1, 8) + shortcut)
    return keras.Model(images, layers.Conv2D(5, 1, name="logits")(layers.GlobalAveragePooling2D(keepdims=True)(x)))


def bert_graph(tokens):
    def dense(x, name, units):
        return x @ variable(f"{name}/kernel", x.shape[-1], units) + variable(f"{name}/bias", units)

    def norm(x, name):
        moments = tf.nn.moments(x, -1, keepdims=True)
        return tf.nn.batch_normalization(x, *moments, variable(f"{name}/beta", 8), variable(f"{name}/gamma", 8), 1e-12)

    with v1.variable_scope("bert/embeddings"):
        x = tf.gather(variable("word_embeddings", 20, 8), tokens) + variable("position_embeddings", 5, 8)
        x = norm(x + variable("token_type_embeddings", 2, 8)[0], "LayerNorm")
    for number in range(2):
        with v1.variable_scope(f"bert/encoder/layer_{number}"):
            q, k, v = (tf.reshape(dense(x, f"attention/self/{n}", 8), (-1, 5, 2, 4)) for n in ("query", "key", "value"))
            mixed = tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 2), v)
            x = norm(
                x + dense(tf.reshape(mixed, (-1, 5, 8)), "attention/output/dense", 8), "attention/output/LayerNorm"
            )
            y = tf.nn.gelu(dense(x, "intermediate/dense", 16), approximate=True)
            x = norm(x + dense(y, "output/dense", 8), "output/LayerNorm")
    return x


class Block(layers.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.first_norm = layers.LayerNormalization(epsilon=1e-12, name="attention_output_LayerNorm")
        self.expand = layers.Dense(16, name="intermediate_dense")
        self.contract = layers.Dense(8, name="output_dense")
        self.second_norm = layers.LayerNormalization(epsilon=1e-12, name="output_LayerNorm")

    def call(self, x):
        x = self.first_norm(x + self.attention(x, x))
        return self.second_norm(x + self.contract(tf.nn.gelu(self.expand(x), approximate=True)))


class Bert(keras.Model):
    def __init__(self):
        super().__init__()
        self.word = layers.Embedding(20, 8, name="word")
        self.position = layers.Embedding(5, 8, name="position")
        self.token_type = layers.Embedding(2, 8, name="token_type")
        self.norm = layers.LayerNormalization(epsilon=1e-12, name="LayerNorm")
        self.blocks = [Block(f"layer_{number}") for number in range(2)]

    def call(self, tokens):
        x = self.norm(self.word(tokens) + self.position(tf.range(5)) + self.token_type(0 * tokens))
        for block in self.blocks:
            x = block(x)
        return x


def check(graph, model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        with tf.Graph().as_default(), v1.Session() as session:
            outputs = graph(v1.placeholder(inputs.dtype, (None, *inputs.shape[1:]), "inputs"))
            session.run(v1.global_variables_initializer())
            expected = session.run(outputs, {"inputs:0": inputs})
            checkpoint = v1.train.Saver().save(session, folder + "/model.ckpt")
        report = PortFrom(checkpoint, inputs, strict=True).init(model)
    error = np.abs(model(inputs) - expected).max() / np.abs(expected).max()
    assert error < 1e-5, error
    print(f"{graph.__name__}: {len(report.loaded)} variables, and the outputs agree")


rng = np.random.default_rng(0)
check(slim_graph, keras_resnet(), rng.normal(size=(2, 8, 8, 3)).astype("float32"))
check(bert_graph, Bert(), rng.integers(20, size=(2, 5)).astype("int32"))
