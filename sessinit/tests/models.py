"""Small models, the same in every Keras generation. The first five are those of the corpus."""

import numpy as np
import tensorflow as tf

from sessinit.tests.helpers import noise, v1


def sequential(keras):
    L = keras.layers
    layers = [
        keras.Input((8, 8, 3)),
        L.Conv2D(4, 3, padding="same", activation="relu", name="conv"),
        L.BatchNormalization(name="bn"),
        L.MaxPooling2D(2, name="pool"),
        L.Flatten(name="flat"),
        L.Dense(6, activation="relu", name="fc1"),
        L.Dense(6, activation="tanh", name="fc2"),
        L.Dense(6, name="fc3"),
    ]
    return keras.Sequential(layers, name="seq")


def nested(keras, named=True):
    L = keras.layers

    def name(text):
        return {"name": text} if named else {}

    inner = [
        L.Dense(4, activation="tanh", **name("fc1")),
        L.BatchNormalization(**name("bn")),
        L.Dense(4, **name("fc2")),
    ]
    tokens = keras.Input((5,), dtype="int32", name="tokens")
    x = L.LSTM(3, return_sequences=True, **name("lstm"))(L.Embedding(11, 4, **name("embed"))(tokens))
    x = L.Bidirectional(L.GRU(2, **name("gru")), **name("bi"))(x)
    x = keras.Sequential([keras.Input((4,)), *inner], **name("encoder"))(x)
    return keras.Model(tokens, L.Dense(2, **name("head"))(x), **name("func"))


def subclassed(keras, build=True, classes=2, named=True):
    def name(text):
        return {"name": text} if named else {}

    class Block(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.proj = keras.layers.Dense(4, activation="tanh", **name("proj"))
            self.norm = keras.layers.LayerNormalization(**name("norm"))

        def call(self, x):
            return self.norm(self.proj(x))

    class Net(keras.Model):
        def __init__(self):
            super().__init__(**name("net"))
            self.stem = keras.layers.Dense(4, **name("stem"))
            self.blocks = [Block(**name("block0")), Block(**name("block1"))]
            self.head = keras.layers.Dense(classes, **name("head"))
            self.scale = self.add_weight(name="scale", shape=(classes,))

        def call(self, x):
            return self.head(self.blocks[1](self.blocks[0](self.stem(x)))) * self.scale

    model = Net()
    if build:
        model(noise(1, 3))
    return model


def sonnet_net(snt):
    class Net(snt.Module):
        def __init__(self):
            super().__init__(name="net")
            self.conv = snt.Conv2D(4, 3, name="conv")
            self.bn = snt.BatchNorm(True, True, name="bn")
            self.mlp = snt.nets.MLP([5, 5, 2], name="mlp")

        def __call__(self, x, training=False):
            return self.mlp(tf.reduce_mean(tf.nn.relu(self.bn(self.conv(x), is_training=training)), (1, 2)))

    return Net()


def graph_convnet(use_resource=True):
    def get(name, *shape):
        return v1.get_variable(name, shape, use_resource=use_resource, trainable="EMA" not in name)

    images = v1.placeholder(tf.float32, (None, 8, 8, 3))
    x = tf.nn.conv2d(images, get("conv0/W", 3, 3, 3, 4), 1, "SAME") + get("conv0/b", 4)
    statistics = [get(f"conv0/bn/{name}", 4) for name in ("mean/EMA", "variance/EMA", "beta", "gamma")]
    x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.batch_normalization(x, *statistics, 1e-5)), 2, 2, "VALID")
    x = tf.nn.relu(tf.reshape(x, (-1, 64)) @ get("fc0/W", 64, 6) + get("fc0/b", 6))
    return images, x @ get("linear/W", 6, 6) + get("linear/b", 6)


def mixed(keras):
    """Automatic names, parallel branches of equal shape, a shared layer, a frozen part, and the awkward layers."""
    L = keras.layers
    x = inputs = keras.Input((4, 4, 4))
    x = L.Add()([L.Conv2D(4, 1)(x), L.Activation("tanh")(L.Conv2D(4, 1)(x)), L.DepthwiseConv2D(1)(x)])
    x = L.Reshape((16, 4))(L.BatchNormalization(scale=False)(L.SeparableConv2D(4, 1)(x)))
    x = L.Normalization()(L.MultiHeadAttention(2, 2)(x, x))
    shared = L.Dense(4)
    inner = keras.Sequential([keras.Input((16, 4)), L.Dense(4), L.TimeDistributed(L.Dense(4)), L.Dense(4), L.PReLU()])
    inner.layers[0].trainable = False
    return keras.Model(inputs, L.SimpleRNN(3)(shared(inner(shared(x)))))


def stack(keras, *layers, name=None):
    """Dense layers of one shape, each given by its name or None."""
    made = [
        keras.layers.Dense(3, activation="tanh", name=item) if item is None or isinstance(item, str) else item
        for item in layers
    ]
    return keras.Sequential([keras.Input((3,)), *made], name=name)


BUILDERS = {
    "sequential": (sequential, noise(2, 8, 8, 3)),
    "nested": (nested, np.arange(10, dtype=np.int32).reshape(2, 5)),
    "nested unnamed": (lambda keras: nested(keras, named=False), np.arange(10, dtype=np.int32).reshape(2, 5)),
    "subclassed": (subclassed, noise(2, 3)),
    "subclassed unnamed": (lambda keras: subclassed(keras, named=False), noise(2, 3)),
    "mixed": (mixed, noise(2, 4, 4, 4)),
}


STEP_INPUT = noise(4, 3)


def train_step(model, optimizer, order=1):
    variables = (getattr(model, "trainable_variables", None) or model.weights)[::order]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(STEP_INPUT) ** 2)
    gradients = tape.gradient(loss, variables)
    if hasattr(optimizer, "apply_gradients"):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    else:
        optimizer.apply(gradients, list(variables))
