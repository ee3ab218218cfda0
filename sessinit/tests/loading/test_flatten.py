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


def refused_entries(model, stored, message="may be"):
    with refused(model, message) as caught:
        SmartInit(stored, layout="torch").init(model)
    assert not caught.value.report.hints  # nothing here proves a step
    return {problem.entry for problem in caught.value.report.problems}


def linear(name, inputs, outputs):
    return {f"{name}.weight": noise(outputs, inputs), f"{name}.bias": noise(outputs)}


def convolution(inputs, outputs):
    return {"conv.weight": noise(outputs, inputs, 1, 1), "conv.bias": noise(outputs)}


def in_code(keras, call, **layers):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            for name, layer in layers.items():
                setattr(self, name, layer)

        def call(self, x):
            return call(self, x)

    return Net()


def test_an_autoencoder_that_reshapes_in_code_is_refused_at_both_ends(keras):
    def call(net, x):
        return tf.reshape(net.decode(net.encode(tf.reshape(x, (-1, 12)))), (-1, 2, 2, 3))

    model = in_code(keras, call, encode=keras.layers.Dense(5), decode=keras.layers.Dense(12))
    model(noise(5, 2, 2, 3))
    stored = {**linear("encode", 12, 5), **linear("decode", 5, 12)}
    assert refused_entries(model, stored) == {"encode.weight", "decode.weight", "decode.bias"}


@pytest.mark.parametrize("shape", [(3, 5, 5), (5, 5, 1), (1, 1, 6), (5, 6)])
def test_an_input_without_channels_last_needs_no_step(keras, shape):
    width, x = int(np.prod(shape)), noise(4, *shape)
    model = in_code(keras, lambda net, x: net.fc(tf.reshape(x, (-1, width))), fc=keras.layers.Dense(2))
    model(x)
    SmartInit(stored := state_dict(width), layout="torch").init(model)
    assert_close(model(x), x.reshape(4, -1) @ stored["fc.weight"].T + stored["fc.bias"], 1e-4)


def test_patches_of_the_input_are_refused(keras):
    patches = keras.layers.Lambda(lambda x: tf.nn.space_to_depth(x, 2), output_shape=(2, 2, 12))
    model = chain(keras, (4, 4, 3), patches, keras.layers.Dense(2, name="fc"), functional=True)
    assert refused_entries(model, state_dict()) == {"fc.weight"}


@pytest.mark.parametrize("pooled", [False, True])
def test_an_image_that_code_joins_with_features_is_refused_unless_it_was_pooled(keras, pooled):
    def call(net, inputs):
        image = net.conv(inputs[0])
        flat = tf.reduce_mean(image, (1, 2)) if pooled else tf.reshape(image, (-1, 18))
        return net.fc(tf.concat([flat, net.tower(inputs[1])], 1))

    layers, inputs = keras.layers, [noise(5, 2, 3, 2), noise(5, 2)]
    model = in_code(keras, call, conv=layers.Conv2D(3, 1), tower=layers.Dense(7), fc=layers.Dense(2))
    model(inputs)
    stored = {**convolution(2, 3), **linear("tower", 2, 7), **state_dict(10 if pooled else 25)}
    if pooled:
        assert len(SmartInit(stored, layout="torch").init(model).loaded) == 6
    else:
        assert refused_entries(model, stored) == {"fc.weight"}


def test_columns_that_an_operation_makes_into_steps_are_refused(keras):
    reshape = keras.ops.reshape if hasattr(keras, "ops") else tf.reshape
    conv, fc = keras.layers.Conv2D(3, 1, name="conv"), keras.layers.Dense(2, name="fc")
    model = chain(keras, (5, 2, 2), conv, lambda x: reshape(x, (-1, 5, 6)), fc, functional=True)
    assert refused_entries(model, {**convolution(2, 3), **state_dict(6)}) == {"fc.weight"}


@pytest.mark.parametrize("between", ["Reshape", "LayerNormalization", "Permute"])
def test_no_step_is_offered_where_the_original_may_have_moved_its_axes(keras, between):
    layers, arguments = keras.layers, {"Reshape": [(4, 3)], "Permute": [(2, 1, 3)]}.get(between, [])
    body = layers.Conv2D(3, 1, name="conv"), getattr(layers, between)(*arguments, name="between"), layers.ReLU()
    model = chain(keras, (2, 2, 2), *body, layers.Flatten(), layers.Dense(2, name="fc"))
    norm = {"between.weight": noise(3), "between.bias": noise(3)} if between == "LayerNormalization" else {}
    assert refused_entries(model, {**convolution(2, 3), **norm, **state_dict()}, "with a function") == {"fc.weight"}


def test_channels_that_are_moved_first_need_no_step(keras):
    layers, stored, x = keras.layers, state_dict(27), noise(5, 3, 3, 3)
    model = chain(keras, (3, 3, 3), layers.Permute((3, 1, 2)), layers.Flatten(), layers.Dense(2, name="fc"))
    SmartInit(stored, layout="torch").init(model)
    assert_close(model(x), x.transpose(0, 3, 1, 2).reshape(5, 27) @ stored["fc.weight"].T + stored["fc.bias"], 1e-4)


@pytest.mark.parametrize("how", ["layer", "code"])
def test_a_tables_row_that_becomes_an_image_is_refused(keras, how):
    layers, ids = keras.layers, np.arange(4)
    table, conv = layers.Embedding(5, 12, name="table"), layers.Conv2D(2, 1, name="conv")
    if how == "layer":
        model = chain(keras, (), table, layers.Reshape((2, 2, 3)), conv)
    else:
        model = subclass(keras, table, conv, between=lambda x: tf.reshape(x, (-1, 2, 2, 3)))
    model(ids)
    assert refused_entries(model, {"table.weight": noise(5, 12), **convolution(3, 2)}, "may become") == {"table.weight"}


def test_a_norm_over_a_whole_image_of_equal_sizes_is_refused(keras):
    layers = keras.layers
    model = chain(keras, (3, 3, 2), layers.Conv2D(3, 1, name="conv"), layers.LayerNormalization([1, 2, 3], name="norm"))
    stored = {**convolution(2, 3), "norm.weight": noise(3, 3, 3), "norm.bias": noise(3, 3, 3)}
    assert refused_entries(model, stored, "first axis last") == {"norm.weight", "norm.bias"}
    SmartInit(stored, layout="torch", transform={"norm/*": lambda value: np.moveaxis(value, 0, -1)}).init(model)
    assert_close(model.layers[1].gamma, stored["norm.weight"].transpose(1, 2, 0))
