"""Small random models of transformers, ported into KerasHub and keras.applications. keras-hub needs Keras 3.15."""

import numpy as np
import pytest

from sessinit import PortFrom, SessInitError, SmartInit, export, load_checkpoint_vars
from sessinit.tests.helpers import assert_close, assert_same, noise, values_of, with_all_hints

hub = pytest.importorskip("keras_hub.models", exc_type=ImportError)
torch, hf, keras = map(pytest.importorskip, ("torch", "transformers", "keras"))

IDS, OTHER_IDS = np.random.default_rng(0).integers(3, 40, (2, 2, 6))
MASK, PICTURE = np.ones_like(IDS), noise(2, 32, 32, 3) * 4 - 2
THEIRS = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
THEIRS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"vocabulary_size": 40, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24}
PLAIN, GROUPED = {**SIZES, "num_heads": 4}, {**SIZES, "num_query_heads": 4, "num_key_value_heads": 2}

TEXT = {"input_ids": IDS}, {"token_ids": IDS, "padding_mask": MASK}, None
SEGMENTS = {**TEXT[0], "token_type_ids": IDS % 2}, {**TEXT[1], "segment_ids": IDS % 2}, "sequence_output"
TRANSLATION = (
    {"input_ids": IDS, "decoder_input_ids": OTHER_IDS},
    {
        "encoder_token_ids": IDS,
        "encoder_padding_mask": MASK,
        "decoder_token_ids": OTHER_IDS,
        "decoder_padding_mask": MASK,
    },
    "decoder_sequence_output",
)
SIGHT = {"pixel_values": PICTURE.transpose(0, 3, 1, 2)}, PICTURE, None
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 24))
}


def keras_resnet():
    return keras.applications.ResNet50(weights=None, include_top=False, input_shape=(32, 32, 3))


ARCHITECTURES = {
    "bert": (hf.BertConfig(**THEIRS, hidden_act="gelu_new"), lambda: hub.BertBackbone(**PLAIN), SEGMENTS),
    "gpt2": (hf.GPT2Config(**THEIRS, n_inner=24), lambda: hub.GPT2Backbone(**PLAIN), TEXT),
    "llama": (hf.LlamaConfig(**THEIRS, num_key_value_heads=2), lambda: hub.LlamaBackbone(**GROUPED), TEXT),
    "gemma": (
        hf.GemmaConfig(**THEIRS, num_key_value_heads=2, head_dim=8),
        lambda: hub.GemmaBackbone(**GROUPED | {"intermediate_dim": 48}, head_dim=8),
        TEXT,
    ),
    "bloom": (
        hf.BloomConfig(vocab_size=40, hidden_size=16, n_layer=2, n_head=4),
        lambda: hub.BloomBackbone(**PLAIN | {"intermediate_dim": 64}),
        TEXT,
    ),
    "t5": (
        hf.T5Config(vocab_size=40, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4),
        lambda: hub.T5Backbone(**PLAIN, key_value_dim=4, activation="relu", use_gated_activation=False),
        TRANSLATION,
    ),
    "bart": (hf.BartConfig(vocab_size=40, d_model=16, **BART), lambda: hub.BartBackbone(**PLAIN), TRANSLATION),
    "mixtral": (
        hf.MixtralConfig(**THEIRS, num_key_value_heads=2, num_local_experts=3, rms_norm_eps=1e-6, rope_theta=1e4),
        lambda: hub.MixtralBackbone(**GROUPED, num_experts=3, top_k=2),
        TEXT,
    ),
    "vit": (
        hf.ViTConfig(**THEIRS, image_size=32, patch_size=8, layer_norm_eps=1e-6),
        lambda: hub.ViTBackbone((32, 32, 3), 8, 2, 4, 16, 24),
        SIGHT,
    ),
    "resnet": (hf.ResNetConfig(downsample_in_bottleneck=True), keras_resnet, SIGHT),
}


def original_of(config):
    torch.manual_seed(1)
    original = hf.AutoModel.from_config(config, attn_implementation="eager").eval()
    for name, tensor in original.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(-0.2, 0.2).add_(not name.endswith(("bias", "mean")))
        elif tensor.ndim:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return original


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_port_replay_export_and_hints(name, tmp_path):
    config, make_model, (theirs, ours, key) = ARCHITECTURES[name]
    original, model, replayed, hinted = original_of(config), make_model(), make_model(), make_model()
    report = PortFrom(original, theirs, ours).init(model)
    expected = original(**{name: torch.tensor(value) for name, value in theirs.items()}).last_hidden_state.detach()
    assert_close(
        model(ours)[key] if key else model(ours), expected.movedim(1, -1) if expected.ndim == 4 else expected, 1e-4
    )

    report.mapping.save(mapping := tmp_path / "mapping.json")
    stored = original.state_dict()
    replayed.set_weights([np.zeros_like(value) for value in replayed.get_weights()])
    loaded = SmartInit(stored, mapping=mapping).init(replayed).loaded
    assert_same(
        [loaded[key].variable.numpy() for key in report.loaded], [r.variable.numpy() for r in report.loaded.values()]
    )

    export(replayed, tmp_path / "back.safetensors", mapping=mapping)
    for key, value in load_checkpoint_vars(tmp_path / "back.safetensors").items():
        unread = 2 if "embed_positions" in key else 0
        assert_same([value[unread:]], [stored[key][unread:]])

    before = values_of(hinted)
    try:
        with_all_hints(stored, hinted)
    except SessInitError as error:
        assert len(str(error)) < 3200
    for now, then, right in zip(values_of(hinted), before, values_of(model), strict=True):
        assert np.array_equal(now, then) or np.array_equal(now, right)


def test_another_stride_is_refused():
    with pytest.raises(SessInitError, match="conv3_block1_1_conv has the stride 2"):
        PortFrom(original_of(hf.ResNetConfig()), SIGHT[0]).init(keras_resnet())
