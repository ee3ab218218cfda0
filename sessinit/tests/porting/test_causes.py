"""The usual mistakes of hand-written ports. Each must be refused with its true cause."""

import re

import numpy as np
import pytest

from sessinit import PortFrom, compare
from sessinit.tests.helpers import KERASES, refused

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.skipif("keras3" not in KERASES, reason="needs Keras 3")
keras = KERASES.get("keras3")
rng = np.random.default_rng(0)
IMAGES, SEQUENCES = (rng.normal(size=shape).astype("float32") for shape in ((2, 3, 8, 8), (2, 5, 6)))
TEXT = {"input_ids": rng.integers(1, 20, (2, 5)), "attention_mask": np.array([[1] * 5, [1, 1, 1, 0, 0]])}


def trained(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            is_scale = tensor.ndim == 1 and name.endswith(("weight", "var"))
            tensor.uniform_(0.5, 1.5) if is_scale else tensor.normal_(0, 0.3)
    return module


def picker(mistake):
    return lambda name, wrong, right: wrong if name == mistake else right


def always_training(inner):
    """A Functional model would not do: up to Keras 3.15, it overrides a training=True that it was built with."""

    class AlwaysTraining(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x, training=True)

    return AlwaysTraining()


class Unet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.down, self.gn = nn.Conv2d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4)
        self.res, self.mix, self.fc = nn.Conv2d(4, 4, 3, padding=2, dilation=2), nn.Conv2d(8, 6, 1), nn.Linear(6, 3)

    def forward(self, x):
        skip = F.leaky_relu(self.bn(self.stem(x)), 0.1)
        x = self.gn(self.down(skip))
        x = F.interpolate(F.relu(x + self.res(x)), scale_factor=2, mode="bilinear")
        x = F.max_pool2d(F.silu(self.mix(torch.cat([skip, x], 1))), 2)
        return self.fc(x.mean((2, 3)))


def unet(mistake=""):
    pick = picker(mistake)
    L, image = keras.layers, keras.Input((8, 8, 3))
    x = pick("scaling", L.Rescaling(0.5, -1), L.Identity())(image)
    x = L.Conv2D(4, pick("kernel size", 5, 3), padding="same", use_bias=mistake != "bias")(pick("bgr", x[..., ::-1], x))
    norm = pick("norm kind", L.LayerNormalization, L.BatchNormalization)(epsilon=pick("epsilon", 1e-2, 1e-5))
    leaky = L.LeakyReLU(pick("slope", 0.3, 0.1))
    skip = norm(leaky(x)) if mistake == "norm last" else leaky(pick("training", always_training(norm), norm)(x))
    x = L.Conv2D(4, 3, 2, pick("padding", "same", "valid"))(pick("padding", L.Identity(), L.ZeroPadding2D())(skip))
    x = L.GroupNormalization(pick("groups", 4, 2), epsilon=1e-5)(x)
    branch = L.Conv2D(
        4, 3, padding="same", dilation_rate=pick("dilation", 1, 2), activation=pick("extra", "relu", None)
    )(x)
    x = L.ReLU()(branch if mistake == "residual" else pick("merge", L.Multiply, L.Add)()([x, branch]))
    x = L.UpSampling2D(interpolation=pick("interpolation", "nearest", "bilinear"))(x)
    x = L.Concatenate()(pick("concatenation", [x, skip], [skip, x]))
    x = L.Conv2D(6, 1, activation=pick("activation", "gelu", pick("no activation", None, "silu")))(x)
    x = pick("pooling", L.AveragePooling2D, L.MaxPooling2D)(pick("window", 4, 2))(x)
    x = pick("global pooling", L.GlobalMaxPooling2D, L.GlobalAveragePooling2D)()(x)
    x = pick("extra norm", L.LayerNormalization(), L.Identity())(x)
    return keras.Model(image, L.Dense(3, pick("softmax", "softmax", None))(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(20, 8), nn.Embedding(5, 8), nn.LayerNorm(8)
        self.qkv, self.out, self.last = nn.Linear(8, 24), nn.Linear(8, 8), nn.LayerNorm(8)
        self.gate, self.up, self.head = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 3)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) * 8**0.5 + self.places(torch.arange(5))
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, attention_mask[:, None, None] > 0)
        x = self.last(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.head(F.silu(self.gate(x)) * self.up(x))


def decoder(mistake=""):
    pick = picker(mistake)
    L, ops, heads = keras.layers, keras.ops, pick("heads", 4, 2)

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.words, self.places = L.Embedding(20, 8), L.Embedding(5, 8)
            self.norm, self.last = (L.LayerNormalization(epsilon=1e-5) for _ in range(2))
            self.q, self.k, self.v, self.out = (L.Dense(8) for _ in range(4))
            self.gate, self.up, self.head = L.Dense(12), L.Dense(12), L.Dense(3)

        def call(self, token_ids, padding_mask):
            x = self.words(token_ids) * pick("embedding scale", 1, 8**0.5)
            x += self.places(ops.arange(5)) * pick("positions", 0, 1)
            normal = self.norm(x)
            q, k, v = (ops.reshape(f(normal), (-1, 5, heads, 8 // heads)) for f in (self.q, self.k, self.v))
            scores = ops.einsum("bqhd,bkhd->bhqk", q, k) * pick("attention scale", 1, (8 // heads) ** -0.5)
            scores = ops.where(padding_mask[:, None, None] > pick("mask", -1, 0), scores, -1e9)
            scores = ops.where(pick("causal", np.tri(5), np.ones((5, 5))) > 0, scores, -1e9)
            attended = ops.reshape(ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), v), (-1, 5, 8))
            x = self.last(pick("residual", 0, x) + self.out(attended))
            return self.head(pick("gate", ops.gelu, ops.silu)(self.gate(x)) * self.up(x))

    return Model()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 4, batch_first=True, bidirectional=True), nn.GRU(8, 8, batch_first=True)
        self.attention, self.fc = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        x = 5 * self.gru(self.lstm(x)[0])[0]
        return F.log_softmax(self.fc(self.attention(x, x, x)[0].mean(1)), -1)


def tagger(mistake=""):
    pick = picker(mistake)
    L, given = keras.layers, keras.Input((5, 6))
    lstm = L.LSTM(4, pick("state", "relu", "tanh"), pick("gates", "hard_sigmoid", "sigmoid"), return_sequences=True)
    x = 5 * L.GRU(8, reset_after=mistake != "reset_after", return_sequences=True)(L.Bidirectional(lstm)(given))
    x = L.MultiHeadAttention(2, pick("key_dim", 8, 4))(x, x, use_causal_mask=mistake == "causal")
    x = L.Dense(3)(pick("last step", x[:, -1], pick("sum", keras.ops.sum, keras.ops.mean)(x, 1)))
    return keras.Model(given, L.Activation(pick("softmax", "softmax", "log_softmax"))(x))


def rotated(x, library, base=1e4, pairs="halves"):
    angles = (np.arange(5)[:, None, None] * base ** -np.array([0, 0.5])).astype("float32")
    cos, sin = (library.asarray(function(angles)) for function in (np.cos, np.sin))
    a, b = (x[..., :2], x[..., 2:]) if pairs == "halves" else (x[..., ::2], x[..., 1::2])
    return (torch.cat if library is torch else keras.ops.concatenate)([a * cos - b * sin, a * sin + b * cos], -1)


class Rotary(nn.Module):
    """It calls its first norm three times on one input, which is no difference."""

    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.v = nn.RMSNorm(6, 1e-6), nn.Linear(6, 8), nn.Linear(6, 4), nn.Linear(6, 4)
        self.out, self.gate, self.last = nn.Linear(8, 6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.act, self.conv, self.fc = nn.PReLU(), nn.Conv1d(6, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        q, k, v = (f(self.norm(x)).unflatten(-1, (-1, 4)) for f in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in (rotated(q, torch), rotated(k, torch), v))
        y = self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))
        y = self.act(self.last(x + self.gate(y))).transpose(1, 2)
        return self.fc(self.conv(F.pad(y, (1, 1), "reflect"))[..., 0])


def rotary(mistake=""):
    L, ops, given, pick = keras.layers, keras.ops, keras.Input((5, 6)), picker(mistake)
    normal = L.RMSNormalization(epsilon=1e-6)(given)
    q, k, v = (ops.reshape(L.Dense(4 * heads)(normal), (-1, 5, heads, 4)) for heads in (2, 1, 1))
    if mistake != "no rotation":
        q, k = (rotated(x, np, pick("base", 5e5, 1e4), pick("pairs", "neighbours", "halves")) for x in (q, k))
    weights = ops.softmax(ops.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 2)
    y = L.Dense(6)(L.Dense(6)(ops.reshape(ops.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0]), (-1, 5, 8))))
    y = pick("long skip", y, given + pick("branch", ops.relu(y), y))
    y = pick("no norm", y, pick("norm kind", L.RMSNormalization, L.LayerNormalization)(epsilon=1e-5)(y))
    y = pick("relu", L.ReLU(), L.PReLU(shared_axes=[1, 2]))(y)
    y = L.Conv1D(4, 3)(ops.pad(y, ((0, 0), (1, 1), (0, 0)), pick("border", "constant", "reflect")))
    return keras.Model(given, L.Dense(3)(y[:, 0]))


NETWORKS = {unet: (Unet, IMAGES), decoder: (Decoder, TEXT), tagger: (Tagger, SEQUENCES), rotary: (Rotary, SEQUENCES)}
CAUSES = {
    (unet, "scaling"): "Only the model runs rescaling",
    (unet, "bgr"): "channels are reversed",
    (unet, "kernel size"): r"shapes differ: .*\(5, 5, 3, 4\).*\(4, 3, 3, 3\)",
    (unet, "bias"): "has no bias",
    (unet, "norm kind"): "layer normalisation.* batch normalisation",
    (unet, "epsilon"): "epsilon 0.01",
    (unet, "training"): "training=True",
    (unet, "norm last"): "order differs: the model applies leaky ReLU .* before",
    (unet, "extra norm"): "Only the model runs layer_norm",
    (unet, "slope"): "slope 0.3, .* slope 0.1",
    (unet, "padding"): r"padding differs: .*\(0, 1\).*\(1, 1\)",
    (unet, "groups"): "groups=4.* groups=2",
    (unet, "dilation"): "dilation 1.* dilation 2",
    (unet, "extra"): "applies ReLU, and the original no activation",
    (unet, "residual"): "only the original adds the output of group_norm",
    (unet, "merge"): "original adds the inputs of multiply",
    (unet, "interpolation"): "nearest interpolation.* bilinear",
    (unet, "concatenation"): "reverse order",
    (unet, "activation"): "exact GELU, and the original SiLU",
    (unet, "no activation"): "missing .* SiLU",
    (unet, "pooling"): "average pooling.* max pooling",
    (unet, "window"): "window size 4",
    (unet, "global pooling"): "max pooling.* average pooling",
    (unet, "softmax"): "applies softmax",
    (decoder, "embedding scale"): "scale differs.* 2.828 times",
    (decoder, "positions"): "only the original adds the output of embedding",
    (decoder, "heads"): "4 attention heads, and the original 2",
    (decoder, "attention scale"): "scale of the scores is 1 in the model",
    (decoder, "mask"): "only the original masks the padding",
    (decoder, "causal"): "only the model has a causal mask",
    (decoder, "residual"): "only the original adds",
    (decoder, "gate"): "tanh GELU, and the original SiLU",
    (tagger, "state"): "activation relu",
    (tagger, "gates"): "hard_sigmoid",
    (tagger, "reset_after"): "reset_after=False",
    (tagger, "key_dim"): r"shapes differ.*\(8, 2, 8\)",
    (tagger, "causal"): "Only the model has a causal mask",
    (tagger, "sum"): "takes the sum .* its mean",
    (tagger, "softmax"): "applies softmax, and the original log-softmax",
    (tagger, "last step"): "takes the last position .* its mean",
    (rotary, "no rotation"): "no rotary embeddings, and the original rotary embeddings that pair halves",
    (rotary, "pairs"): "pair neighbours, .* pair halves",
    (rotary, "base"): "base 500,000, .* base 10,000",
    (rotary, "long skip"): "only the original adds the input of",
    (rotary, "branch"): "applies ReLU, and the original no activation",
    (rotary, "norm kind"): "rms normalisation, .* layer normalisation",
    (rotary, "no norm"): r"only the original runs last\.",
    (rotary, "relu"): "applies ReLU to .*, and the original its layer act",
    (rotary, "border"): "padding before .* mode is reflect",
}


@pytest.mark.parametrize("network", NETWORKS)
def test_the_right_twin_is_ported(network):
    make, example = NETWORKS[network]
    PortFrom(original := trained(make()), example, strict=True).init(model := network())
    assert compare(original, model, example).ok


@pytest.mark.parametrize(("network", "mistake"), CAUSES)
def test_a_mistake_is_named(network, mistake):
    make, example = NETWORKS[network]
    model = network(mistake)
    if not model.built:
        model(*TEXT.values())
    with refused(model, "outputs differ") as caught:
        PortFrom(trained(make()), example).init(model)
    assert re.search(CAUSES[network, mistake], caught.value.comparison.cause)


@pytest.mark.parametrize(
    ("widths", "cause"), [((8, 2), "Only the original runs 2"), ((8, 8, 8, 2), "Only the model runs d2")]
)
def test_a_layer_more_or_less_is_named(widths, cause):
    original = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2), nn.Tanh())
    layers = [keras.layers.Dense(width, "tanh", name=f"d{index}") for index, width in enumerate(widths)]
    with refused(model := keras.Sequential([keras.Input((5, 6)), *layers]), cause):
        PortFrom(original, SEQUENCES).init(model)


def test_an_activation_before_the_residual_sum_is_named():
    class Block(nn.Sequential):
        def forward(self, x):
            return (x + self[0](x)).relu()

    x = keras.Input((5, 6))
    with refused(model := keras.Model(x, x + keras.layers.Dense(6, "relu")(x)), "applies ReLU before it adds"):
        PortFrom(Block(nn.Linear(6, 6)), SEQUENCES).init(model)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [("no relu", "missing before second"), ("order", "runs mean before norm, and the model pool after it")],
)
def test_the_place_of_a_step_is_named(mistake, cause):
    class Original(nn.Sequential):
        def forward(self, x):
            return self[2](self[1]((x + self[0](x)).relu()).mean(1))

    L, given, pick = keras.layers, keras.Input((5, 6)), picker(mistake)
    x = L.Dense(4, name="second")(pick("no relu", lambda x: x, keras.ops.relu)(given + L.Dense(6)(given)))
    norm, pool = L.LayerNormalization(epsilon=1e-5, name="norm"), L.GlobalAveragePooling1D(name="pool")
    with refused(model := keras.Model(given, pool(norm(x)) if mistake == "order" else norm(pool(x))), cause):
        PortFrom(trained(Original(nn.Linear(6, 6), nn.Linear(6, 4), nn.LayerNorm(4))), SEQUENCES).init(model)


@pytest.mark.parametrize(
    ("mistake", "cause"), [("scale", "has 3 times the model's values"), ("no norm", "Only the original runs 1 ")]
)
def test_a_mistake_before_an_attention_is_named(mistake, cause):
    class Original(nn.Sequential):
        def forward(self, x):
            memory = self[1](self[0](3 * x, 3 * x, 3 * x)[0])
            return self[2](x + 1, memory, memory)[0]

    first, second = (nn.MultiheadAttention(6, 2, batch_first=True) for _ in range(2))
    L, given, pick = keras.layers, keras.Input((5, 6)), picker(mistake)
    memory = L.MultiHeadAttention(2, 3)(*[given * pick("scale", 1, 3)] * 2)
    memory = pick("no norm", memory, L.LayerNormalization(epsilon=1e-5)(memory))
    with refused(model := keras.Model(given, L.MultiHeadAttention(2, 3)(given + 1, memory)), cause):
        PortFrom(trained(Original(first, nn.LayerNorm(6), second)), SEQUENCES).init(model)


def test_a_failed_search_keeps_its_first_guess_for_a_free_parameter():
    """With another guess the model is no better, though the attention can then be filled blindly."""

    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.places = nn.Parameter(torch.ones(1, 1, 6)), nn.Parameter(torch.ones(1, 6, 6))
            self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 4, batch_first=True), 2)

        def forward(self, x):
            return self.blocks(torch.cat([self.token.expand(2, 1, 6), x], 1) + self.places)

    class TokenLast(keras.layers.Layer):
        def build(self, shape):
            self.token, self.places = self.add_weight((1, 1, 6), name="token"), self.add_weight((6, 6), name="places")

        def call(self, x):
            return keras.ops.concatenate([x, keras.ops.tile(self.token, (2, 1, 1))], 1) + self.places

    x = TokenLast()(given := keras.Input((5, 6), 2))
    model = keras.Model(given, keras.layers.MultiHeadAttention(2, 3, name="attention")(x, x))
    with refused(model, "arises between the input and attention/query"):
        PortFrom(trained(Original()), SEQUENCES).init(model)


def test_free_parameters_do_not_make_a_late_norm_a_missing_one():
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.places = nn.Parameter(torch.ones(1, 1, 6)), nn.Parameter(torch.ones(5, 6))
            self.norm, self.fc = nn.LayerNorm(6), nn.Linear(6, 6)

        def forward(self, x):
            return self.fc(self.norm(x * self.shift + self.places))

    class Own(keras.layers.Layer):
        def build(self, shape):
            self.shift, self.places = self.add_weight((1, 1, 6), name="shift"), self.add_weight((5, 6), name="places")

        def call(self, x):
            return x * self.shift + self.places

    model = keras.Sequential([keras.Input((5, 6)), Own(), keras.layers.Dense(6), keras.layers.LayerNormalization()])
    with refused(model, "order of the layers differs: the original runs norm"):
        PortFrom(trained(Original()), SEQUENCES).init(model)


def test_the_remedies_for_a_small_difference_work():
    original, model = trained(Unet()), unet("epsilon")
    with refused(model, "epsilon = 1e-05") as caught:
        PortFrom(original, IMAGES).init(model)
    comparison = caught.value.comparison
    PortFrom(original, IMAGES, tolerance=float(re.search(r"tolerance=(.*)\.$", comparison.remedy)[1])).init(model)
    model.get_layer(comparison.first).epsilon = 1e-5
    assert compare(original, model, IMAGES).ok


def test_an_unknown_cause_is_not_guessed():
    L = keras.layers
    model = keras.Sequential([keras.Input((5, 6)), L.Dense(4, name="a"), L.Lambda(keras.ops.sin), L.Dense(3, name="b")])
    original = nn.Sequential(nn.Linear(6, 4), nn.Softsign(), nn.Linear(4, 3))
    with refused(model, r"tolerance 1e-04\. The difference arises between a and b\. Compare"):
        PortFrom(original, SEQUENCES).init(model)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(6, 8, 3), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.gate, self.up, self.lstm = nn.Linear(8, 12), nn.Linear(8, 12), nn.LSTM(12, 4, batch_first=True)

    def forward(self, x):
        x = self.conv(F.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2)
        x = x + self.attention(*[self.norm(x)] * 3)[0]
        return F.normalize(x.mean(1)), self.lstm(F.silu(self.gate(x)) * self.up(x))[1][1][0]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("padding", r"padding differs: conv has \(1, 1\), and conv has \(2, 0\)"),
        ("key_dim", r"shapes differ.*\(8, 2, 8\)"),
        ("residual", "the model adds the output of norm, and the original the output of conv"),
        ("merge", "takes the sum of .* their product"),
        ("length", "Only the original applies L2 normalisation"),
        ("state", "result 1 of lstm, and the original result 2"),
        ("unknown", "The output '.*' differs. The difference arises between attention/"),
    ],
)
def test_a_mistake_outside_the_layers_is_named(mistake, cause):
    L, ops, given = keras.layers, keras.ops, keras.Input((5, 6))
    x = L.Conv1D(8, 3, padding="same" if mistake == "padding" else "causal", name="conv")(given)
    normed = L.LayerNormalization(epsilon=1e-5, name="norm")(x)
    attention = L.MultiHeadAttention(2, 8 if mistake == "key_dim" else 4, name="attention")
    x = (normed if mistake == "residual" else x) + attention(normed, normed)
    gate, up, mean = ops.silu(L.Dense(12)(x)), L.Dense(12)(x), ops.mean(x, 1)
    results = L.LSTM(4, return_sequences=True, return_state=True, name="lstm")(
        gate + up if mistake == "merge" else gate * up
    )
    pooled = {"length": mean, "unknown": ops.sin(mean)}.get(mistake, ops.normalize(mean))
    with refused(model := keras.Model(given, [pooled, results[1 if mistake == "state" else 2]]), cause):
        PortFrom(trained(Gated()), SEQUENCES).init(model)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.first, self.causal = nn.Embedding(21, 5), nn.Linear(5, 5), nn.Conv1d(5, 5, 3)
        self.point, self.across, self.norm = nn.Conv1d(5, 5, 1), nn.Linear(5, 5), nn.LayerNorm(5)

    def forward(self, ids):
        x = self.point(self.causal(F.pad(self.first(self.words(ids)).transpose(1, 2), (2, 0))))
        return self.norm(self.across(x)).mean(1)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("indices", "words is given other indices"),
        ("relu", "the model applies ReLU, and the original no activation"),
        ("scale", "the original has 0.5 times the model's values"),
        ("exchanged", "order of the layers differs: point has the shapes of point"),
        ("no transpose", "across is given the original's values in another order: the axes are transposed"),
        ("early pooling", "runs pool before norm, and the original mean after it"),
    ],
)
def test_a_mistake_is_not_taken_for_a_similar_one(mistake, cause):
    L, ids, pick = keras.layers, keras.Input((5,), dtype="int32"), picker(mistake)
    x = L.Embedding(21, 5, name="words")(pick("indices", ids + 1, ids))
    x = L.Dense(5, pick("relu", "relu", None))(x) * pick("scale", 2, 1)
    causal, point = L.Conv1D(5, 3, padding="causal"), L.Conv1D(5, 1, name="point")
    x = causal(point(x)) if mistake == "exchanged" else point(causal(x))
    x = L.Dense(5, name="across")(pick("no transpose", x, L.Permute((2, 1))(x)))
    norm, pool = L.LayerNormalization(epsilon=1e-5, name="norm"), L.GlobalAveragePooling1D(name="pool")
    with refused(model := keras.Model(ids, norm(pool(x)) if mistake == "early pooling" else pool(norm(x))), cause):
        PortFrom(trained(Mixed()), TEXT["input_ids"]).init(model)


@pytest.mark.parametrize("mistake", ["self-attention", "reversed"])
def test_a_layer_with_a_wrong_input_is_not_said_to_agree(mistake):
    class Original(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            y = self[1](y)[1][0] if mistake == "reversed" else self[1](y, x, x)[0]
            return self[2](y)

    L, given = keras.layers, keras.Input((5, 6))
    x = L.Dense(6, name="first")(given)
    if mistake == "reversed":
        inner, x = nn.GRU(6, 6, batch_first=True), L.GRU(6)(keras.ops.flip(x, 1))
    else:
        inner, x = nn.MultiheadAttention(6, 2, batch_first=True), L.MultiHeadAttention(2, 3)(x, x)
    with refused(model := keras.Model(given, L.Dense(3, name="head")(x)), "arises between first and head"):
        PortFrom(trained(Original(nn.Linear(6, 6), inner, nn.Linear(6, 3))), SEQUENCES).init(model)
