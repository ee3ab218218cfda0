"""Originals and examples as people have them."""

import collections
import dataclasses

import numpy as np
import pytest

from sessinit import PortFrom, SmartInit, compare
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, values_of

torch = pytest.importorskip("torch")
nn = torch.nn
SEQUENCES = noise(2, 5, 6) * 4 - 2
IDS, MASK = np.random.default_rng(0).integers(2, 20, (2, 5)), np.array([[1] * 5, [1, 1, 1, 0, 0]])
TEXT = collections.UserDict(input_ids=IDS * MASK, token_type_ids=0 * IDS, attention_mask=MASK)


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0, 0.5)
    return module


def outputs_of(original, *inputs):
    return original.eval()(*map(torch.tensor, inputs)).detach()


def dense_pair(keras, **options):
    L = keras.layers
    layers = [L.Dense(8, "relu", **options), L.LayerNormalization(epsilon=1e-5, **options), L.Dense(3, **options)]
    original = scrambled(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 3)))
    return original, keras.Sequential([keras.Input((None, 6)), *layers])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_original_is_run_in_float32_and_left_unchanged(keras, dtype):
    original, model = dense_pair(keras)
    memory = [(p.dtype, p.data_ptr()) for p in original.to(getattr(torch, dtype)).parameters()]
    PortFrom(original, SEQUENCES, strict=True).init(model)
    assert memory == [(p.dtype, p.data_ptr()) for p in original.parameters()]
    assert_close(model(SEQUENCES), outputs_of(original.float(), SEQUENCES), 1e-5)

    narrow, second = dense_pair(keras, dtype=dtype)[1], dense_pair(keras)[1]
    narrow.set_weights(model.get_weights())
    PortFrom(narrow, SEQUENCES, strict=True).init(second)
    assert_same(values_of(second), values_of(model))
    assert f"model computes in {dtype}" in compare(original, narrow, SEQUENCES, tolerance=1e-5).cause


class Encoder(nn.Module):
    """It numbers positions as RoBERTa does, after `offset` rows that it never reads."""

    def __init__(self, offset=2, rows=8):
        super().__init__()
        self.words, self.places, self.types = nn.Embedding(20, 4), nn.Embedding(offset + rows, 4), nn.Embedding(2, 4)
        self.attention, self.offset = nn.MultiheadAttention(4, 1, batch_first=True), offset

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        places = attention_mask.cumsum(1) * attention_mask + self.offset - 1
        x = self.words(input_ids) + self.places(places) + self.types(token_type_ids)
        return self.attention(x, x, x, attention_mask == 0)[0]


def encoder(keras, names=("token_ids", "padding_mask", "segment_ids"), order=(0, 1, 2), words=20, masks=True):
    L, inputs = keras.layers, [keras.Input((5,), dtype="int32", name=name) for name in names]
    ids, mask, segments = inputs
    places = L.Lambda(lambda value: value * 0 + np.arange(5, dtype="int32"))(ids)
    x = L.Embedding(words, 4, name="words")(ids) + L.Embedding(6, 4)(places) + L.Embedding(2, 4)(segments)
    result = L.MultiHeadAttention(1, 4)(x, x, attention_mask=mask[:, None] > 0 if masks else None)
    return keras.Model(dict(zip(names, inputs, strict=True)) if order is None else [inputs[i] for i in order], result)


@pytest.mark.parametrize(
    ("offset", "options"), [(2, {"order": None}), (3, {"order": (2, 0, 1)}), (7, {"names": "abc", "order": (1, 2, 0)})]
)
def test_a_padded_batch_from_a_tokenizer(keras, offset, options):
    original, model = scrambled(Encoder(offset)), encoder(keras, **options)
    PortFrom(original, TEXT, strict=True).init(model)
    (places,) = (value for value in values_of(model) if value.shape == (6, 4))
    assert_same([places], [original.places.weight[offset : offset + 6].detach()])


def test_a_model_that_reads_the_padding_is_refused(keras3):
    class Model(keras3.Model):
        def __init__(self):
            super().__init__()
            self.inner = encoder(keras3)

        def call(self, inputs):
            return self.inner([inputs["token_ids"], inputs["padding_mask"] * 0 + 1, inputs["segment_ids"]])

    with refused(model := Model(), "only the original masks the padding"):
        PortFrom(scrambled(Encoder()), TEXT).init(model)


def test_a_causal_mask_of_infinities_is_like_no_other_value(keras):
    class Original(nn.ModuleList):
        def forward(self, x):
            x = self[0](x, x, x)[0]
            return self[1](x, x, x, attn_mask=nn.Transformer.generate_square_subsequent_mask(5))[0]

    original = scrambled(Original(nn.MultiheadAttention(6, 2, batch_first=True) for _ in range(2)))
    x = given = keras.Input((5, 6))
    for is_causal in (False, True):
        x = keras.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=is_causal)
    PortFrom(original, SEQUENCES, strict=True).init(model := keras.Model(given, x))
    assert_close(model(fresh := SEQUENCES[::-1] * 0.7), outputs_of(original, fresh), 1e-4)


def test_a_table_with_added_tokens(keras, tmp_path):
    original, model, second = scrambled(Encoder()), encoder(keras, words=23), encoder(keras, words=23)
    added = model.get_layer("words").get_weights()[0][20:]
    report = PortFrom(original, TEXT, strict=True).init(model)
    assert "rows 20 to 22 of words/embeddings are new" in " ".join(report.notes)
    assert_same(model.get_layer("words").get_weights(), [np.concatenate([original.words.weight.detach(), added])])
    report.mapping.save(tmp_path / "mapping.json")
    SmartInit(original.state_dict(), mapping=tmp_path / "mapping.json", strict=True).init(second)
    assert compare(original, second, TEXT).ok


def test_integer_weights_own_layers_a_late_pooling_and_a_dataclass(keras3, tmp_path):
    L, ops, Result = keras3.layers, keras3.ops, dataclasses.make_dataclass("Result", ["logits"])

    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.norm, self.bias = nn.Embedding(5, 6), nn.LayerNorm(6), nn.Parameter(torch.ones(6))
            self.add_module("mix/Gemm", nn.Linear(6, 6, bias=False))
            self.register_buffer("position_ids", torch.arange(5)[None], persistent=False)

        def forward(self, x):
            x = self.get_submodule("mix/Gemm")(x + self.places(self.position_ids)).cumsum(1) + self.bias
            return Result(self.norm(x[:, -1]))

    class Mix(L.Layer):
        def build(self, shape):
            self.kernel, self.bias = self.add_weight((6, 6), name="kernel"), self.add_weight((6,), name="bias")

        def call(self, x):
            return ops.cumsum(x @ self.kernel, 1) + self.bias

    class Model(keras3.Model):
        def __init__(self):
            super().__init__()
            self.ids = self.add_weight((1, 5), "zeros", "int32", trainable=False, name="position_ids")
            self.places, self.mix, self.norm = L.Embedding(5, 6), Mix(), L.LayerNormalization(epsilon=1e-5)

        def call(self, x):
            return self.norm(self.mix(x + self.places(self.ids)))[:, -1]

    original, model, second = scrambled(Original()), Model(), Model()
    PortFrom(original, SEQUENCES, strict=True).init(model).mapping.save(tmp_path / "mapping.json")
    second(fresh := SEQUENCES[::-1] * 0.7)
    SmartInit(original.state_dict(), mapping=tmp_path / "mapping.json", strict=True).init(second)
    assert_close(second(fresh), original(torch.tensor(fresh)).logits.detach(), 1e-4)


def test_stacked_cells(keras):
    class Original(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    def network():
        return keras.Sequential([keras.Input((5, 6)), keras.layers.RNN([keras.layers.GRUCell(6) for _ in range(2)])])

    original, model, second = Original(6, 6, 2, batch_first=True), network(), network()
    PortFrom(original, SEQUENCES, strict=True).init(model)
    PortFrom(model, SEQUENCES, strict=True).init(second)
    assert_close(second(fresh := SEQUENCES[::-1] * 0.7), outputs_of(original, fresh), 1e-4)


def test_a_model_revived_from_a_saved_model(keras2, tmp_path):
    def network():
        return keras2.Sequential([keras2.Input((5, 6)), keras2.layers.SimpleRNN(4), keras2.layers.Dense(3)])

    (saved := randomise(network())).save(tmp_path / "saved")
    PortFrom(keras2.models.load_model(tmp_path / "saved"), SEQUENCES, strict=True).init(model := network())
    assert_same(values_of(model), values_of(saved))


def test_torchscript_is_ported_or_named(keras):
    original, model = dense_pair(keras)
    PortFrom(torch.jit.trace(original, torch.tensor(SEQUENCES)), SEQUENCES, strict=True).init(model)
    assert_close(model(SEQUENCES), outputs_of(original, SEQUENCES), 1e-4)
    with refused(model, "hidden in TorchScript"):
        PortFrom(torch.jit.trace(original.append(nn.Tanh()), torch.tensor(SEQUENCES)), SEQUENCES).init(model)


def test_settings_for_training_get_a_note(keras):
    def notes(rate, momentum):
        L = keras.layers
        layers = [
            L.Dense(4),
            L.BatchNormalization(-1, momentum, 1e-5, name="bn"),
            *[L.Dropout(rate, name="drop")] * bool(rate),
        ]
        report = PortFrom(original, SEQUENCES[0]).init(keras.Sequential([keras.Input((6,)), *layers]))
        return [note for note in report.notes if "training" in note]

    original = scrambled(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.25)))
    assert not notes(0.25, 0.9)
    assert notes(0.5, 0.99) == [
        "In training, the model has the dropout rate 0.5, and the original 0.25: drop.",
        "In training, the model has the momentum 0.99, and the original 0.9 (PyTorch's 0.1): bn.",
    ]
    assert "only the original has dropout at the rate 0.25" in notes(0, 0.9)[0]
