import json

import numpy as np
import pytest

from sessinit import PortFrom, SessInitError, SmartInit, compare, export, load_checkpoint_vars
from sessinit.tests import models
from sessinit.tests.helpers import ROOT, assert_close, assert_same, noise, randomise, refused, values_of

IMAGES, SEQUENCES = noise(2, 3, 8, 8) * 4 - 2, noise(2, 5, 8) * 4 - 2


def scrambled(torch, module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_(-0.3 * (name == "1.bias"), 0.4)
    return module


def torch_cnn(torch):
    nn = torch.nn
    features = [nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return scrambled(
        torch, nn.Sequential(*features, nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))
    )


def keras_cnn(keras, classes=5, epsilon=1e-5, activation="gelu", relu=True, padding="valid"):
    L = keras.layers
    layers = [
        L.ZeroPadding2D(int(padding == "valid")),
        L.Conv2D(4, 3, 2, padding, name="conv"),
        L.BatchNormalization(epsilon=epsilon, name="norm"),
        *[L.ReLU()] * relu,
        L.MaxPool2D(),
        L.Flatten(),
        L.Dense(8, activation, name="first"),
        L.Dense(8, "tanh", name="second"),
        L.Dense(classes, name="head"),
    ]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])


def torch_encoder(torch, depth=3):
    return scrambled(
        torch, torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), depth)
    )


def keras_encoder(keras, depth=3, heads=2):
    L = keras.layers
    x = inputs = keras.Input((None, 8))
    for _ in range(depth):
        x = L.LayerNormalization(epsilon=1e-5)(x + L.MultiHeadAttention(heads, 8 // heads)(x, x))
        x = L.LayerNormalization(epsilon=1e-5)(x + L.Dense(8)(L.Dense(12, "relu")(x)))
    return keras.Model(inputs, x)


def torch_recurrent(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(8, 4, batch_first=True, bidirectional=True)
            self.mix, self.lstm = torch.nn.Linear(8, 8), torch.nn.LSTM(8, 8, 2, batch_first=True)

        def forward(self, x):
            return self.lstm(self.mix(self.gru(x)[0]))[0][:, -1]

    return scrambled(torch, Net())


def keras_recurrent(keras):
    L = keras.layers
    layers = [L.Bidirectional(L.GRU(4, return_sequences=True)), L.TimeDistributed(L.Dense(8))]
    return keras.Sequential([*layers, L.LSTM(8, return_sequences=True), L.LSTM(8)])  # not built


def torch_gated(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gate, self.scale = (
                torch.nn.Linear(8, 4),
                torch.nn.Linear(8, 4),
                torch.nn.Parameter(torch.ones(4)),
            )

        def forward(self, x):
            return self.gate(x).sigmoid() * self.up(x) * self.scale

    return scrambled(torch, Net())


def keras_gated(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.fused, self.gain = keras.layers.Dense(8), self.add_weight(name="gain", shape=(4,))

        def call(self, x):
            both = self.fused(x)
            return keras.activations.sigmoid(both[..., :4]) * both[..., 4:] * self.gain

    return Net()


PAIRS = {
    "convolutions": (torch_cnn, keras_cnn, IMAGES),
    "attention": (torch_encoder, keras_encoder, SEQUENCES),
    "recurrent": (torch_recurrent, keras_recurrent, SEQUENCES),
    "fused": (torch_gated, keras_gated, SEQUENCES),
}


def assert_alike(torch, original, model, inputs):
    given = np.moveaxis(inputs, 1, -1) if inputs.ndim == 4 else inputs
    assert_close(model(given), original.eval()(torch.tensor(inputs)).detach(), 1e-4)


@pytest.mark.parametrize("name", PAIRS)
def test_port_replay_tune_and_carry_back(keras, torch, tmp_path, name):
    make_original, make_model, inputs = PAIRS[name]
    original, model, second = make_original(torch), make_model(keras), make_model(keras)
    PortFrom(original, inputs, strict=True).init(model).mapping.save(mapping := tmp_path / "mapping.json")
    assert original.training
    assert_alike(torch, original, model, fresh := inputs[::-1] * 0.7)
    torch.save({f"transformer.{key}": value for key, value in original.state_dict().items()}, tmp_path / "tuned.pt")
    second(np.moveaxis(inputs, 1, -1) if inputs.ndim == 4 else inputs)
    SmartInit(tmp_path / "tuned.pt", mapping=mapping, strict=True).init(second)
    assert_same(values_of(second), values_of(model))
    export(randomise(second), tmp_path / "back.npz", mapping=mapping)
    back = {key: torch.tensor(value) for key, value in load_checkpoint_vars(tmp_path / "back.npz").items()}
    assert not original.load_state_dict(back).missing_keys
    assert_alike(torch, original, second, fresh)


def test_an_untouched_model_gives_the_original_bits(keras, torch, tmp_path):
    original, model = torch_encoder(torch), keras_encoder(keras)
    export(model, tmp_path / "back.safetensors", mapping=PortFrom(original, SEQUENCES).init(model).mapping)
    back = load_checkpoint_vars(tmp_path / "back.safetensors")
    assert_same([back[name] for name in original.state_dict()], list(original.state_dict().values()))


def test_a_trained_bias_that_the_original_lacks_is_named(keras, torch, tmp_path):
    model = keras.Sequential([keras.layers.Dense(3, name="fc")])
    mapping = PortFrom(torch.nn.Linear(8, 3, bias=False), SEQUENCES).init(model).mapping
    with pytest.raises(SessInitError, match="fc/bias cannot be exported"):
        export(randomise(model), tmp_path / "back.npz", mapping=mapping)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["sequential", "nested unnamed", "subclassed unnamed"])
def test_a_keras_original(keras, writer, name):
    build, inputs = models.BUILDERS[name]
    original, model = randomise(build(writer)), build(keras)
    report = PortFrom(original, inputs, strict=True).init(model)
    assert {record.reason for record in report.loaded.values()} == {"run"}
    assert_close(model(inputs[::-1]), original(inputs[::-1]))


def test_a_new_head_and_a_plan(keras, torch):
    model = keras_cnn(keras, classes=3)
    before, port = values_of(model), PortFrom(torch_cnn(torch), IMAGES, ignore="head/*", strict=True)
    assert len(port.plan(model).loaded) == 10
    assert_same(values_of(model), before)
    assert "second, the last paired layer" in port.init(model).notes[-1]
    assert_same(values_of(model)[-2:], before[-2:])
    with refused(model, r"shapes differ: head has kernel \(8, 3\).* \(5, 8\)"):
        PortFrom(torch_cnn(torch), IMAGES).init(model)


def test_a_port_as_a_callback(keras, torch):
    original, model = torch_gated(torch), keras_gated(keras)
    model.predict(SEQUENCES, verbose=0, callbacks=[PortFrom(original, SEQUENCES).as_callback()])
    assert_alike(torch, original, model, SEQUENCES)


def test_a_poor_example_proves_nothing(keras, torch):
    with refused(model := keras_encoder(keras, 1), "all zeros"):
        PortFrom(torch_encoder(torch, 1), 0 * SEQUENCES).init(model)
    with refused(model, "too poor to prove .*key, .*query"):
        PortFrom(torch_encoder(torch, 1), SEQUENCES[:, :1]).init(model)


@pytest.mark.parametrize(
    ("change", "first", "cause"),
    [
        ({"epsilon": 1e-2}, "norm", "epsilon 0.01, .* 1e-05"),
        ({"activation": "relu"}, "first", "applies ReLU, and the original the exact GELU"),
        ({"activation": None}, "second", "activation is missing after first"),
        ({"relu": False}, "first", "activation is missing after norm"),
        ({"padding": "same"}, "conv", "padding differs"),
    ],
)
def test_a_difference_is_refused_and_named(keras, torch, change, first, cause):
    original, model, right = torch_cnn(torch), keras_cnn(keras, **change), keras_cnn(keras)
    with refused(model, cause) as caught:
        PortFrom(original, IMAGES).init(model)
    PortFrom(original, IMAGES).init(right)
    model.set_weights(right.get_weights())
    comparison = compare(original, model, IMAGES)
    assert (comparison.ok, comparison.first, comparison.cause) == (False, first, caught.value.comparison.cause)
    assert json.dumps(comparison.to_dict()) and "<svg" in comparison._repr_html_()


@pytest.mark.parametrize(
    ("layer", "spoil", "cause"),
    [
        ("second", np.transpose, "transposed"),
        ("second", lambda kernel: noise(*kernel.shape), "never loaded"),
        ("first", lambda kernel: kernel.reshape(4, 4, 8).swapaxes(0, 1).reshape(16, 8), "flatten order"),
    ],
)
def test_compare_names_a_wrong_load(keras, torch, layer, spoil, cause):
    PortFrom(original := torch_cnn(torch), IMAGES).init(model := keras_cnn(keras))
    assert compare(original, model, IMAGES).ok
    (kernel := model.get_layer(layer).kernel).assign(spoil(kernel.numpy()))
    comparison = compare(original, model, IMAGES)
    assert comparison.first == layer and cause in comparison.cause


def test_compare_names_the_input_layout(keras, torch):
    PortFrom(original := torch_cnn(torch), IMAGES).init(model := keras_cnn(keras))
    assert "input layout" in compare(original, model, IMAGES, IMAGES.reshape(2, 8, 8, 3)).cause


def test_another_number_of_heads_is_named(keras, torch):
    with refused(model := keras_encoder(keras, 1, heads=4), "4 attention heads, .* 2 attention heads"):
        PortFrom(torch_encoder(torch, 1), SEQUENCES).init(model)


def test_a_file_with_other_names_is_known_by_its_values(keras, torch):
    original, model, second = torch_encoder(torch), keras_encoder(keras), keras_encoder(keras)
    mapping = PortFrom(original, SEQUENCES).init(model).mapping
    renamed = {f"tensor{number}x": value for number, value in enumerate(original.state_dict().values())}
    SmartInit(renamed, mapping=mapping, strict=True).init(second)
    assert_same(values_of(second), values_of(model))
    with refused(second, "mapping needs"):
        SmartInit({name: value + 1 for name, value in renamed.items()}, mapping=mapping).init(second)


VERSION_1 = ROOT / "sessinit/tests/mapping_version_1.json"


def test_a_version_1_mapping_keeps_opening(keras):
    stored, model = {"qk.weight": noise(6, 3), "qk.bias": noise(6)}, models.stack(keras, None, None)
    SmartInit(stored, mapping=VERSION_1, strict=True).init(model)
    weight, bias = stored.values()
    assert_same(values_of(model), [weight[:3].T, bias[:3], weight[3:].T, np.zeros(3)])


def test_a_mapping_refuses_what_it_was_not_made_for(keras, tmp_path):
    stored, model = {"qk.weight": noise(6, 3), "qk.bias": noise(6)}, models.stack(keras, None, None)
    with refused(other := models.stack(keras, None), "another model"):
        SmartInit(stored, mapping=VERSION_1).init(other)
    with refused(model, r"the file has float32 \(9, 3\)"):
        SmartInit({**stored, "qk.weight": noise(9, 3)}, mapping=VERSION_1).init(model)
    (tmp_path / "newer.json").write_text(VERSION_1.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(SessInitError, match="Upgrade sessinit"):
        SmartInit(stored, mapping=tmp_path / "newer.json")
    (tmp_path / "cut.json").write_bytes(VERSION_1.read_text().encode("utf-16")[:101])
    with pytest.raises(SessInitError, match="malformed"):
        SmartInit(stored, mapping=tmp_path / "cut.json")


def test_a_function_cannot_be_saved(keras, tmp_path):
    report = SmartInit({"a/bias": noise(3)}, transform={"*": lambda value: -value}).init(models.stack(keras, "a"))
    with pytest.raises(SessInitError, match="function of your own"):
        report.mapping.save(tmp_path / "mapping.json")
