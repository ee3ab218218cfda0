"""timm's ResNet-18 in plain Keras 3, then fine-tuned with a new head. Downloads 45 MB."""

import keras
import numpy as np
from keras import layers

from sessinit import SmartInit

SOURCE = "hf://timm/resnet18.a1_in1k"  # its metadata does not say that it is from PyTorch


def conv_bn(x, filters, size, stride, conv, bn):
    # Weights cannot carry padding or epsilon: PyTorch pads both sides alike, and uses 1e-5.
    x = layers.Conv2D(filters, size, stride, use_bias=False, name=conv)(layers.ZeroPadding2D(size // 2)(x))
    return layers.BatchNormalization(epsilon=1e-5, name=bn)(x)


def block(x, filters, stride, name):
    y = layers.ReLU()(conv_bn(x, filters, 3, stride, f"{name}.conv1", f"{name}.bn1"))
    y = conv_bn(y, filters, 3, 1, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = conv_bn(x, filters, 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return layers.ReLU()(x + y)


def resnet18(classes):
    images = keras.Input((None, None, 3))
    x = layers.ReLU()(conv_bn(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        x = block(block(x, filters, min(stage, 2), f"layer{stage}.0"), filters, 1, f"layer{stage}.1")
    return keras.Model(images, layers.Dense(classes, name="fc")(layers.GlobalAveragePooling2D()(x)))


def stripes(count, rng):
    """Noisy stripes, horizontal or vertical."""
    labels = rng.integers(2, size=count)
    waves = np.sin(np.arange(64) * rng.uniform(0.2, 0.8, (count, 1)))
    images = np.where(labels[:, None, None], waves[:, :, None], waves[:, None, :])[..., None]
    return (images + rng.normal(0, 0.5, (count, 64, 64, 3))).astype("float32"), labels


def pretrained():
    model = resnet18(1000)
    SmartInit(SOURCE, layout="torch", strict=True).init(model).show()
    return model


def fine_tune():
    keras.utils.set_random_seed(0)
    model, rng = resnet18(2), np.random.default_rng(0)
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.compile(
        keras.optimizers.Adam(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    init = SmartInit(SOURCE, layout="torch", ignore="fc/*", strict=True)
    model.fit(*stripes(64, rng), epochs=8, callbacks=[init.as_callback()], verbose=0)
    return model.evaluate(*stripes(200, rng), verbose=0)[1]


if __name__ == "__main__":
    pretrained()
    print(f"With a new head: {fine_tune():.1%} on held-out stripes")
