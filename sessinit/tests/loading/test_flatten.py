"""A PyTorch Linear beside a flattened image, whether the model's connections show it or only its sizes do."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, transforms
from sessinit.tests.helpers import assert_close, noise, refused


def state_dict(inputs=12):
    return {"fc.weight": noise(2, inputs), "fc.bias": noise(2)}


def chain(keras, shape, *layers, functional=False):
    x = given = keras.Input(shape)
    if not functional:
        return keras.Sequential([given, *layers])
    for layer in layers:
        x = layer(x)
    return keras.Model(given, x)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("inside", ["flatten", "dense", "both"])
def test_sub_models_are_looked_through(keras, inside, functional):
    layers, stored, x = keras.layers, state_dict(), noise(5, 2, 2, 3)
    first, second = layers.Flatten(), layers.Dense(2, name="fc")
    if inside != "dense":
        first = chain(keras, (2, 2, 3), first, functional=True) if functional else keras.Sequential([first])
    if inside != "flatten":
        second = chain(keras, (12,), second, functional=True) if functional else keras.Sequential([second])
    model = chain(keras, (2, 2, 3), first, layers.ReLU(), second, functional=functional)
    options = {"layout": "torch", "prefix": "" if inside == "flatten" else second.name}
    with refused(model, "follows a Flatten") as caught:
        SmartInit(stored, **options).init(model)
    SmartInit(stored, **options, **caught.value.report.hints[0].options).init(model)
    flat = np.maximum(x, 0).transpose(0, 3, 1, 2).reshape(5, 12)
    assert_close(model(x), flat @ stored["fc.weight"].T + stored["fc.bias"])


def test_an_image_beside_other_inputs_is_refused_without_a_hint(keras):
    layers, inputs = keras.layers, [keras.Input((3,)), keras.Input((2, 2, 3))]
    joined = layers.Concatenate()([inputs[0], layers.Flatten()(inputs[1])])
    model = keras.Model(inputs, layers.Dense(2, name="fc")(joined))
    with refused(model, "with a function") as caught:
        SmartInit(state_dict(15), layout="torch").init(model)
    assert not caught.value.report.hints


def test_a_flatten_that_gives_pytorchs_order_needs_no_step(keras):
    layers, stored, x = keras.layers, state_dict(), noise(5, 4, 3)
    flatten = layers.Flatten(data_format="channels_first")
    model = chain(keras, (4, 3), layers.MaxPooling1D(1), flatten, layers.Dense(2, name="fc"))
    SmartInit(stored, layout="torch").init(model)
    assert_close(model(x), x.transpose(0, 2, 1).reshape(5, 12) @ stored["fc.weight"].T + stored["fc.bias"])


def subclass(keras, *layers, between=lambda x: x):
    """The first layer, then `between`, then the others, in code that no connection shows."""

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            for layer in layers:
                setattr(self, layer.name, layer)

        def call(self, x):
            x = between(layers[0](x))
            for layer in layers[1:]:
                x = layer(x)
            return x

    return Net()


def lenet(torch):
    nn = torch.nn
    parts = {"conv": nn.Conv2d(2, 3, 2), "flat": nn.Flatten(), "norm": nn.LayerNorm(12), "fc": nn.Linear(12, 2)}
    original = nn.Sequential(collections.OrderedDict(parts))
    original.load_state_dict({name: torch.tensor(noise(*v.shape)) for name, v in original.state_dict().items()})
    x = noise(5, 3, 3, 2)
    return original, x, original(torch.tensor(x).permute(0, 3, 1, 2)).detach()


@pytest.mark.parametrize("how", ["layer", "code", "lambda"])
def test_a_flatten_that_no_connection_shows_is_refused(keras, torch, how):
    layers, (original, x, expected) = keras.layers, lenet(torch)
    conv, rest = (
        layers.Conv2D(3, 2, name="conv"),
        [layers.LayerNormalization(-1, 1e-5, name="norm"), layers.Dense(2, name="fc")],
    )
    if how == "lambda":
        model = chain(keras, (3, 3, 2), conv, layers.Lambda(lambda x: tf.reshape(x, (-1, 12))), *rest)
    elif how == "layer":
        model = subclass(keras, conv, layers.Flatten(), *rest)
    else:
        model = subclass(keras, conv, *rest, between=lambda x: tf.reshape(x, (-1, 12)))
    model(x)
    with refused(model, "channels first") as caught:
        SmartInit(original.state_dict()).init(model)
    names = [problem.variable for problem in caught.value.report.problems]
    assert len(names) == 3
    SmartInit(original.state_dict(), transform=dict.fromkeys(names, transforms.flatten_to_channels_last(3))).init(model)
    assert_close(model(x), expected, 1e-4)


def test_a_subclass_that_flattens_its_input_is_refused(keras):
    model = subclass(keras, keras.layers.Flatten(), keras.layers.Dense(2, name="fc"))
    model(noise(5, 2, 2, 3))
    with refused(model, "may be the image"):
        SmartInit(state_dict(), layout="torch").init(model)


def test_pooled_channels_need_no_step(keras):
    layers, stored = keras.layers, {**state_dict(3), "conv.weight": noise(3, 2, 1, 1), "conv.bias": noise(3)}
    model = subclass(keras, layers.Conv2D(3, 1, name="conv"), layers.Dense(2, name="fc"), between=lambda x: x[:, 0, 0])
    model(x := noise(5, 2, 2, 2))
    SmartInit(stored, layout="torch").init(model)
    pooled = x[:, 0, 0] @ stored["conv.weight"][:, :, 0, 0].T + stored["conv.bias"]
    assert_close(model(x), pooled @ stored["fc.weight"].T + stored["fc.bias"])


def test_a_vector_that_becomes_an_image_is_refused(keras, torch):
    nn, layers, x = torch.nn, keras.layers, noise(5, 2)
    parts = {"fc": nn.Linear(2, 12), "image": nn.Unflatten(1, (3, 2, 2)), "conv": nn.ConvTranspose2d(3, 2, 2)}
    original = nn.Sequential(collections.OrderedDict(parts))
    body = layers.Dense(12, name="fc"), layers.Reshape((2, 2, 3)), layers.Conv2DTranspose(2, 2, name="conv")
    model = chain(keras, (2,), *body)
    with refused(model, "may become the image"):
        SmartInit(original.state_dict()).init(model)
    reorder = {"fc/*": lambda value: value.reshape(-1, 3, 4).swapaxes(1, 2).reshape(value.shape)}
    SmartInit(original.state_dict(), transform=reorder).init(model)
    assert_close(model(x), original(torch.tensor(x)).permute(0, 2, 3, 1).detach())


def test_every_head_on_an_image_is_named_wherever_it_is_declared(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.mean, self.spread, self.conv = keras.layers.Dense(2), keras.layers.Dense(2), keras.layers.Conv2D(3, 1)

        def call(self, x):
            flat = tf.reshape(self.conv(x), (-1, 12))
            return self.mean(flat) + self.spread(flat)

    (model := Net())(noise(5, 2, 2, 2))
    stored = {name.replace("fc", head): value for head in ("mean", "spread") for name, value in state_dict().items()}
    with refused(model, "may be the image") as caught:
        SmartInit({**stored, "conv.weight": noise(3, 2, 1, 1), "conv.bias": noise(3)}, layout="torch").init(model)
    assert {problem.entry for problem in caught.value.report.problems} == {"mean.weight", "spread.weight"}
    assert "transform={" not in str(caught.value)  # sizes alone prove no step


def test_both_directions_behind_a_reshape_that_keeps_time_are_refused(keras, torch):
    nn, layers = torch.nn, keras.layers
    original = nn.ModuleDict({"conv": nn.Conv2d(2, 3, 1), "rnn": nn.LSTM(6, 4, bidirectional=True)})
    rnn = layers.Bidirectional(layers.LSTM(4), name="rnn")
    model = chain(keras, (5, 2, 2), layers.Conv2D(3, 1, name="conv"), layers.Reshape((5, 6)), rnn)
    with refused(model, "may be the image") as caught:
        SmartInit(original.state_dict()).init(model)
    entries = {problem.entry for problem in caught.value.report.problems}
    assert entries == {"rnn.weight_ih_l0", "rnn.weight_ih_l0_reverse"}
