"""Each layer kind against live torch. Shapes are square, so that a wrong conversion would fit."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from sessinit import PortFrom, SessInitError, SmartInit, transforms
from sessinit.tests.helpers import assert_close, assert_same, fresh, noise, refused, values_of
from sessinit.tests.models import stack

torch = pytest.importorskip("torch")
nn = torch.nn


def scrambled(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(noise(*tensor.shape) - 0.5 * ("var" not in name)))
    return module.eval()


def saved(module, tmp_path):
    torch.save(scrambled(nn.ModuleDict({"layer": module})).state_dict(), tmp_path / "m.pt")
    return tmp_path / "m.pt"


def run_torch(module, x, channels_first):
    output = module(torch.from_numpy(np.moveaxis(x, -1, 1) if channels_first else x))
    output = (output[0] if isinstance(output, tuple) else output).detach().numpy()
    return np.moveaxis(output, 1, -1) if channels_first else output


def holding(layer):
    holder = tf.Module()
    holder.layer = layer
    return holder


def both_ways(kind):
    return lambda L: L.Bidirectional(getattr(L, kind)(4, return_sequences=True))


KERAS_KINDS = {
    "linear": (lambda: nn.Linear(4, 4), lambda L: L.Dense(4), 0),
    "conv1d": (lambda: nn.Conv1d(4, 4, 4), lambda L: L.Conv1D(4, 4), 1),
    "conv2d": (lambda: nn.Conv2d(4, 4, 4), lambda L: L.Conv2D(4, 4), 2),
    "conv3d": (lambda: nn.Conv3d(4, 4, 4), lambda L: L.Conv3D(4, 4), 3),
    "grouped": (lambda: nn.Conv2d(4, 2, 2, groups=2), lambda L: L.Conv2D(2, 2, groups=2), 2),
    "depthwise1d": (
        lambda: nn.Conv1d(4, 16, 4, groups=4),
        lambda L: L.DepthwiseConv1D(4, depth_multiplier=4),
        1,
    ),
    "depthwise2d": (
        lambda: nn.Conv2d(4, 16, 4, groups=4),
        lambda L: L.DepthwiseConv2D(4, depth_multiplier=4),
        2,
    ),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 4, 4), lambda L: L.Conv1DTranspose(4, 4), 1),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 4, 4), lambda L: L.Conv2DTranspose(4, 4), 2),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 4, 4), lambda L: L.Conv3DTranspose(4, 4), 3),
    "batch norm": (lambda: nn.BatchNorm2d(4), lambda L: L.BatchNormalization(epsilon=1e-5), 2),
    "group norm": (lambda: nn.GroupNorm(2, 4), lambda L: L.GroupNormalization(2, epsilon=1e-5), 2),
    "layer norm": (lambda: nn.LayerNorm(4), lambda L: L.LayerNormalization(epsilon=1e-5), 0),
    "layer norm, two axes": (
        lambda: nn.LayerNorm((4, 4)),
        lambda L: L.LayerNormalization([1, 2], epsilon=1e-5),
        0,
    ),
    "prelu": (lambda: nn.PReLU(4), lambda L: L.PReLU(shared_axes=[1, 2]), 2),
    "prelu, unshared": (lambda: nn.PReLU(4), lambda L: L.PReLU(), 2),
    "prelu, one slope": (lambda: nn.PReLU(), lambda L: L.PReLU(), 2),
    "rnn": (lambda: nn.RNN(4, 4, batch_first=True), lambda L: L.SimpleRNN(4, return_sequences=True), 0),
    "lstm": (lambda: nn.LSTM(4, 4, batch_first=True), lambda L: L.LSTM(4, return_sequences=True), 0),
    "gru": (lambda: nn.GRU(4, 4, batch_first=True), lambda L: L.GRU(4, return_sequences=True), 0),
    "bidirectional lstm": (lambda: nn.LSTM(4, 4, batch_first=True, bidirectional=True), both_ways("LSTM"), 0),
    "bidirectional gru": (lambda: nn.GRU(4, 4, batch_first=True, bidirectional=True), both_ways("GRU"), 0),
}


@pytest.mark.parametrize("kind", KERAS_KINDS)
def test_keras_layers(kind, keras, tmp_path):
    make_torch, make_keras, spatial = KERAS_KINDS[kind]
    module, layer, x = make_torch(), make_keras(keras.layers), noise(2, *[4] * max(spatial, 1), 4) - 0.5
    layer(x)
    report = SmartInit(saved(module, tmp_path), strict=True).init(holding(layer))
    assert_close(layer(x), run_torch(module, x, spatial), 1e-4)
    assert not report.warnings and set(report.unused) <= report.training_state


SONNET_KINDS = {
    "linear": lambda snt: snt.Linear(4),
    "conv1d": lambda snt: snt.Conv1D(4, 4, padding="VALID"),
    "conv2d": lambda snt: snt.Conv2D(4, 4, padding="VALID"),
    "conv3d": lambda snt: snt.Conv3D(4, 4, padding="VALID"),
    "depthwise2d": lambda snt: snt.DepthwiseConv2D(4, 4, padding="VALID"),
    "transposed2d": lambda snt: snt.Conv2DTranspose(4, 4, padding="VALID"),
    "batch norm": lambda snt: snt.BatchNorm(True, True),
    "group norm": lambda snt: snt.GroupNorm(2, slice(1, None), True, True),
    "layer norm": lambda snt: snt.LayerNorm(-1, True, True),
}


@pytest.mark.parametrize("kind", SONNET_KINDS)
def test_sonnet_layers(kind, snt, tmp_path):
    make_torch, _, spatial = KERAS_KINDS[kind]
    module, layer, x = make_torch(), SONNET_KINDS[kind](snt), noise(2, *[4] * max(spatial, 1), 4)
    with SmartInit(saved(module, tmp_path), strict=True).deferred(holding(layer)):
        output = layer(tf.constant(x), *[False] * (kind == "batch norm"))
    assert_close(output, run_torch(module, x, spatial), 1e-4)


def test_embedding(keras, tmp_path):
    module, layer, tokens = nn.Embedding(4, 4), keras.layers.Embedding(4, 4), np.array([[3, 0, 1]])
    layer(tokens)
    SmartInit(saved(module, tmp_path), strict=True).init(holding(layer))
    assert_close(layer(tokens), run_torch(module, tokens, False))


def test_a_stack_of_recurrent_layers(keras, tmp_path):
    module, x = nn.GRU(4, 4, 2, batch_first=True, bidirectional=True), noise(2, 5, 4)
    layers = [both_ways("GRU")(keras.layers) for _ in "ab"]
    layers[1](layers[0](x))
    SmartInit(saved(module, tmp_path), strict=True).init(holding(layers))
    assert_close(layers[1](layers[0](x)), run_torch(module, x, False), 1e-4)


@pytest.mark.parametrize("projections", ["fused", "other widths", "modules"])
def test_attention(projections, keras, tmp_path):
    width = 6 if projections == "other widths" else 4
    module = nn.MultiheadAttention(4, 2, batch_first=True, kdim=width, vdim=width)
    source, layer = saved(module, tmp_path), keras.layers.MultiHeadAttention(2, 2)
    if projections == "modules":
        source = torch.load(source)
        for leaf in ("weight", "bias"):
            thirds = source.pop(f"layer.in_proj_{leaf}").chunk(3)
            source |= {f"layer.{letter}_proj.{leaf}": third for letter, third in zip("qkv", thirds, strict=True)}
    query, key, value = noise(2, 3, 4) * 4, noise(2, 5, width) * 4, noise(2, 5, width)
    layer(query, value, key)
    assert not SmartInit(source, strict=True).init(holding(layer)).warnings
    assert_close(layer(query, value, key), module(*map(torch.from_numpy, (query, key, value)))[0].detach(), 1e-4)


def test_linear_after_flatten(keras):
    module, x = (
        scrambled(nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(18, 18))),
        noise(2, 3, 4, 2),
    )
    L = keras.layers
    model = keras.Sequential([keras.Input((3, 4, 2)), L.Conv2D(3, 2), L.Flatten(), L.Dense(18, name="fc")])
    transform = {"fc/kernel": transforms.flatten_to_channels_last(3, 2, 3)}
    report = SmartInit(module.state_dict(), transform=transform, strict=True).init(model)
    assert_close(model(x), run_torch(module, x, True), 1e-4)
    assert report.loaded["fc/kernel"].steps == (
        "Linear: transpose (1, 0)",
        "reorder rows from channels-first",
    )


def test_a_bare_matrix_is_never_guessed_at(tmp_path):
    module, model = nn.Linear(3, 3), fresh(layer__kernel=(3, 3), layer__bias=(3,))
    path = saved(module, tmp_path)
    with refused(model, 'layout={"layer/kernel": "linear"}'):
        SmartInit(path).init(model)
    weight, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
    for options, expected in (
        ({"layout": {"layer/*": "linear"}}, weight.T),
        ({"layout": {"layer.weight": "tensorflow"}}, weight),
        ({"transform": {"*/kernel": np.transpose}}, weight.T),
    ):
        SmartInit(path, strict=True, **options).init(model)
        assert_same(values_of(model), [expected, bias])


def test_the_layout_can_be_overridden_by_pattern(keras):
    model, stored = stack(keras, "c_fc", "head"), {"c_fc.weight": noise(3, 3), "head.weight": noise(3, 3)}
    assert SmartInit(stored).plan(model).hints[0].options == {"layout": "torch"}
    SmartInit(stored, layout={"c_*": "tensorflow"}).init(model)
    assert_same(values_of(model)[::2], [stored["c_fc.weight"], stored["head.weight"].T])


def test_a_registered_layer_kind(tmp_path):
    class Mine(tf.Module):
        def __init__(self):
            self.matrix, self.shift = tf.Variable(noise(3, 3)), tf.Variable(noise(3))

    transforms.register_torch_layer(Mine, {"matrix": ("weight", "linear"), "shift": ("bias", np.negative)})
    module, layer = nn.Linear(3, 3), Mine()
    SmartInit(saved(module, tmp_path), strict=True).init(holding(layer))
    assert_same(values_of(layer), [module.weight.detach().T, -module.bias.detach()])


@pytest.mark.parametrize("method", ["bicubic", "bilinear"])
@pytest.mark.parametrize("grid", [(7, 5), (2, 3)])
def test_position_grid_is_resized_as_torch_would(method, grid):
    stored, model = noise(1, 2 + 16, 3), fresh(position=(1, 2 + grid[0] * grid[1], 3))
    step = transforms.resize_position_grid(2, new_grid=grid, method=method)
    SmartInit({"position": stored}, transform={"position": step}).init(model)
    image = torch.from_numpy(stored[:, 2:].reshape(1, 4, 4, 3)).permute(0, 3, 1, 2)
    resized = nn.functional.interpolate(image, grid, mode=method).permute(0, 2, 3, 1).reshape(1, -1, 3)
    assert_close(model["position"], np.concatenate([stored[:, :2], resized], 1))


@pytest.mark.parametrize("home", ["model_state_dict", "model"])
def test_a_training_checkpoint_with_a_loss_beside_the_weights(home, keras, tmp_path):
    module = nn.ModuleDict({"fc": nn.Linear(3, 3)})
    state = {
        home: module.state_dict(),
        "optimizer": torch.optim.Adam(module.parameters()).state_dict(),
        "loss": torch.tensor(0.5),
        "arch": "mlp",
    }
    torch.save(state, tmp_path / "m")
    for source in (tmp_path / "m", state):
        model = stack(keras, "fc")
        SmartInit(source, strict=True).init(model)
        assert_same(values_of(model)[:1], [module.fc.weight.detach().T])


class Idioms(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.norm = nn.Embedding(8, 4), nn.RMSNorm(4)
        self.experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3))
        self.decay = nn.ParameterDict({"log_rate": nn.Parameter(torch.ones(4))})

    def forward(self, x):
        x = (x + self.places(torch.arange(3, 8))) * (1 + self.norm.weight)
        return torch.stack([expert(x) for expert in self.experts], -2) * self.decay["log_rate"].exp()


def with_idioms(keras, positions=5, experts=3, table=None):
    def layer(name, shape, call, conversion):
        class Own(keras.layers.Layer):
            def build(self, _):
                self.value = self.add_weight(name="value", shape=shape)

            def call(self, x):
                return call(x, self.value)

        transforms.register_torch_layer(Own, {"value": conversion})
        return Own(name=name)

    each_expert = functools.partial(tf.einsum, "bti,eio->bteo")
    layers = [
        layer("places", (positions, 4), tf.add, ("weight", table or transforms.skip_rows(3))),
        layer("norm", (4,), tf.multiply, ("weight", "one_plus")),
        layer("experts", (experts, 4, 4), each_expert, ("*.weight", "stacked_linear")),
        layer("decay", (4,), tf.multiply, ("log_rate", np.exp)),
    ]
    return keras.Sequential([keras.Input((positions, 4)), *layers])


@pytest.mark.parametrize("how", ["by names", "by running"])
def test_idioms_and_registered_functions_serve_rules_and_ports(keras, how):
    original, model, x = scrambled(Idioms()), with_idioms(keras), noise(2, 5, 4)
    init = SmartInit(original.state_dict(), strict=True) if how == "by names" else PortFrom(original, -x, strict=True)
    init.init(model)
    assert_close(model(x), run_torch(original, x, False), 1e-4)


def test_a_port_finds_a_tables_offset_and_a_load_by_names_does_not_guess_it(keras):
    original, x = scrambled(Idioms()), noise(2, 5, 4)
    with refused(model := with_idioms(keras, table="offset_table"), r"skip_rows\(offset\)"):
        SmartInit(original.state_dict()).init(model)
    PortFrom(original, -x).init(model)
    assert_close(model(x), run_torch(original, x, False), 1e-4)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [({"positions": 4}, r"places.*\(5, 4\)"), ({"experts": 2}, "holds 2 experts, and the source also has experts.2")],
)
def test_an_idiom_does_not_choose_a_part_of_a_larger_source(keras, sizes, cause):
    with refused(model := with_idioms(keras, **sizes), cause):
        SmartInit(scrambled(Idioms()).state_dict()).init(model)


@pytest.mark.parametrize("conversion", ["one_plus", {"w": "stacked"}, {"w": ("*.weight", "linear")}, {"w": "other"}])
def test_a_registration_that_could_not_work_is_refused(conversion):
    with pytest.raises(SessInitError, match=r"is none of|need a name with a \*"):
        transforms.register_torch_layer(type("Own", (), {}), conversion)
