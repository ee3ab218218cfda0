"""merge_lora, compared with the merge of PEFT itself."""

import copy
import json

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, merge_lora, save_checkpoint_vars
from sessinit.tests.helpers import assert_close, assert_same, noise, values_of


def adapted(folder, **settings):
    torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    base = transformers.GPT2ForSequenceClassification(config)
    base.transformer.save_pretrained(folder / "base")  # without the task's wrapper, as GPT-2 is published
    settings = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_alpha": 3, **settings}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"h.1.attn.c_attn": 4}, "alpha_pattern": {"mlp.c_proj": 7}},
        {"modules_to_save": ["score", "ln_f"], "bias": "lora_only"},
        {"target_modules": ["wte", "c_attn"]},
        {"alpha_pattern": {"h.0.attn.c.proj": 5, r"h\.\d\.attn\.c_(proj|attn)": 7, "c_proj": 9}, "lora_alpha": 2},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_lora_agrees_with_the_merge_of_peft(tmp_path, settings):
    merged = adapted(tmp_path, **settings).merge_and_unload().state_dict()
    expected = {name.removeprefix("transformer."): value for name, value in merged.items()}
    with merge_lora(tmp_path / "base", tmp_path / "adapter") as ours:
        assert expected.keys() - ours.keys() == (set() if "modules_to_save" in settings else {"score.weight"})
        for name, value in ours.items():
            np.testing.assert_allclose(value, expected[name], 1e-5, 1e-6, err_msg=name)


@pytest.mark.parametrize("change", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}])
def test_other_adapters_are_refused(tmp_path, change):
    save_checkpoint_vars(
        {"fc.lora_A.weight": noise(1, 2), "fc.lora_B.weight": noise(2, 1)}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 1}))
    with pytest.raises(SessInitError, match=r"has no fc\.weight"):
        merge_lora({"other.weight": noise(2, 2)}, tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 1, **change}))
    with pytest.raises(SessInitError, match=next(iter(change))):
        merge_lora({"fc.weight": noise(2, 2)}, tmp_path)


def trained(model, folder, **settings):
    """Saves an adapter with random factors, and returns the weights that peft merges."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder)
    return model.merge_and_unload().state_dict()


def assert_merged(ours, expected):
    assert len(ours) > 1
    for name, value in ours.items():
        np.testing.assert_allclose(value, expected[name], 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("GPT2ForSequenceClassification", {"target_modules": ["attn.c_proj", "score"]}),  # both are square
        ("GPT2LMHeadModel", {"target_modules": ["attn.c_proj", "lm_head"]}),
        ("GPT2LMHeadModel", {"target_modules": ["wte", "lm_head"]}),
        ("GPT2LMHeadModel", {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_lora_on_conv1d_layers_and_heads(tmp_path, task, settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, num_labels=8)
    (base := getattr(transformers, task)(config)).save_pretrained(tmp_path / "base")
    expected = trained(base, tmp_path / "adapter", **settings)
    with merge_lora(tmp_path / "base", tmp_path / "adapter") as ours:
        assert ours.keys() == expected.keys()
        assert_merged(ours, expected)


def test_lora_that_a_tied_head_shares_is_added_once(torch, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes))
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True, init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    with merge_lora(tmp_path / "base", tmp_path / "adapter") as ours:
        assert_close(ours["model.embed_tokens.weight"], tuned.get_input_embeddings()(torch.arange(20)).detach())
        assert_close(ours["lm_head.weight"], tuned.get_output_embeddings()(torch.eye(8)).detach().T)


def test_a_table_that_was_untied_from_a_head_which_the_file_lacks(tmp_path):
    transformers = pytest.importorskip("transformers")
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    base.save_pretrained(tmp_path / "base")
    trained(base, tmp_path / "adapter", target_modules=["c_attn"], modules_to_save=["wte"], task_type="CAUSAL_LM")
    with pytest.raises(SessInitError, match="has untied the two"):
        merge_lora(tmp_path / "base", tmp_path / "adapter")


def test_lora_on_attention_and_on_square_layers_of_both_kinds(torch, tmp_path):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layers = {"attn": torch.nn.MultiheadAttention(4, 2), "plain": torch.nn.Linear(4, 4), "turned": conv1d(4, 4)}
    base = torch.nn.ModuleDict(layers)
    expected = trained(copy.deepcopy(base), tmp_path, target_modules=list(layers), alpha_pattern={"attn": 5})
    assert_merged(merge_lora(base, tmp_path), expected)
    with pytest.raises(SessInitError, match="is square"):
        merge_lora(base.state_dict(), tmp_path)


def write_adapter(folder, down, up, **config):
    save_checkpoint_vars({"fc.lora_A.weight": down, "fc.lora_B.weight": up}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2, **config}))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_lora_is_rounded_only_to_the_variables_precision(tmp_path, dtype):
    base, down, up = noise(300, 4, dtype="f2"), noise(2, 4), noise(300, 2) / 1000
    save_checkpoint_vars({"fc.weight": base}, tmp_path / "base.safetensors")
    write_adapter(tmp_path, down, up)
    model = {"fc.weight": tf.Variable(tf.zeros((300, 4), dtype))}
    assert not SmartInit(merge_lora(tmp_path / "base.safetensors", tmp_path)).init(model).warnings
    assert_close(values_of(model)[0], (base + up @ down).astype(dtype), 1e-6)


def test_rank_zero_a_quantised_base_and_a_broken_pattern(tmp_path):
    base = {"fc.weight": noise(2, 3)}
    write_adapter(tmp_path, noise(0, 3), noise(2, 0))
    assert_same(list(merge_lora(base, tmp_path).values()), [base["fc.weight"]])
    with pytest.raises(SessInitError, match="quantised"):
        merge_lora({"fc.qweight": np.ones((1, 2), "i4")}, tmp_path)
    write_adapter(tmp_path, noise(1, 3), noise(2, 1), alpha_pattern={"(": 1})
    with pytest.raises(SessInitError, match="no regular expression"):
        merge_lora(base, tmp_path)
