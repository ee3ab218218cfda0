import copy
import json

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, average, load_checkpoint_vars, merge_lora, save_checkpoint_vars
from sessinit.cli.main import main
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, fresh, noise, randomise, save_as, session_of, values_of


@pytest.mark.parametrize("name", models.BUILDERS)
def test_a_live_model_is_copied(keras, writer, name):
    build, inputs = models.BUILDERS[name]
    teacher, student = randomise(build(writer)), build(keras)
    for layer in teacher.layers:
        getattr(layer, "finalize_state", bool)()
    SmartInit(teacher, strict=True).init(student)
    assert_close(student(inputs), expected := teacher(inputs))
    randomise(teacher)
    assert_close(student(inputs), expected)


def test_a_live_session_and_a_live_torch_module(keras, torch):
    with session_of(lambda: tf.compat.v1.get_variable("w", (3,))) as (session, variable):
        SmartInit(session).init(model := fresh(w=(3,)))
        assert_same(values_of(model), [session.run(variable)])
    module, model, x = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 3)}), models.stack(keras, "fc"), noise(2, 3)
    SmartInit(module, strict=True).init(model)
    assert_close(model(x), module["fc"](torch.tensor(x)).tanh().detach())


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras", ""])
def test_an_average_loads_wherever_its_files_would(keras, tmp_path, suffix):
    saved, paths = [randomise(models.nested(keras, named=False)) for _ in range(3)], []
    for number, model in enumerate(saved):
        paths.append(str(tmp_path / f"{number}{suffix}"))
        {".keras": model.save, "": tf.train.Checkpoint(model=model).write}.get(suffix, model.save_weights)(paths[-1])
    SmartInit(average(paths, [1, 2, 5]), strict=True).init(model := models.nested(keras, named=False))
    means = [np.average(values, 0, [1, 2, 5]).astype("f4") for values in zip(*map(values_of, saved), strict=True)]
    assert_same(values_of(model), means)


def test_an_average_is_summed_wide_and_takes_counters_from_the_last():
    sources = [{"w": np.float16([6e4, n]), "global_step": np.float32(n), "ids": np.int32([n])} for n in (1, 3)]
    assert {name: value.tolist() for name, value in average(sources).items()} == {
        "w": [6e4, 2],
        "global_step": 3,
        "ids": [3],
    }


def test_convert_averages_large_tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = noise(2500, 1000), noise(2500, 1000)
    save_checkpoint_vars({"w": first}, "a.npz")
    save_checkpoint_vars({"w": second}, "b.safetensors")
    assert main(["convert", "a.npz", "b.safetensors", "c.npz"]) == 2
    assert main(["convert", "--average", "a.npz", "b.safetensors", "a.npz", "--overwrite"]) == 0
    assert_same([load_checkpoint_vars("a.npz")["w"]], [((first.astype("f8") + second) / 2).astype("f4")])


@pytest.mark.parametrize(
    ("other", "weights", "match"),
    [
        ({"v": noise(2)}, None, "'w' is float32 .* and absent"),
        ({"w": noise(3)}, None, r"\(2,\) and float32 \(3,\)"),
        ({"w": noise(2, dtype="f2")}, None, "float16"),
        ({"w": noise(2)}, [1], "2 sources and 1 weights"),
        ({"w": noise(2)}, [0, 0], "not all zero"),
    ],
)
def test_unlike_sources_are_named(other, weights, match):
    with pytest.raises(SessInitError, match=match):
        average([{"w": noise(2)}, other], weights)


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


def test_odd_adapters(tmp_path):
    base = {"fc.weight": noise(2, 3)}
    write_adapter(tmp_path, noise(0, 3), noise(2, 0))
    assert_same(list(merge_lora(base, tmp_path).values()), [base["fc.weight"]])
    with pytest.raises(SessInitError, match="quantised"):
        merge_lora({"fc.qweight": np.ones((1, 2), "i4")}, tmp_path)
    write_adapter(tmp_path, noise(1, 3), noise(2, 1), alpha_pattern={"(": 1})
    with pytest.raises(SessInitError, match="no regular expression"):
        merge_lora(base, tmp_path)


@pytest.mark.parametrize("how", ["live", "h5", "flat"])
def test_an_average_takes_automatic_names_as_counters(keras, tmp_path, how):
    saved = sources = [randomise(models.stack(keras, *[None] * 3)) for _ in range(2)]
    if how == "flat":
        sources = [
            {f"{layer.name}/{leaf}": getattr(layer, leaf).numpy() for layer in m.layers for leaf in ("kernel", "bias")}
            for m in saved
        ]
    elif how == "h5":
        folders = [tmp_path / name for name in "ab"]
        sources = [folder.mkdir() or save_as(m, keras, how, folder) for m, folder in zip(saved, folders, strict=True)]
    SmartInit(average(sources), strict=True).init(model := models.stack(keras, *[None] * 3))
    assert_close(values_of(model)[2], (values_of(saved[0])[2] + values_of(saved[1])[2]) / 2)


def test_an_average_pairs_chosen_names_wherever_they_stand(keras, tmp_path):
    first, second = (randomise(models.stack(keras, *names)) for names in (("h_1", "h_2"), ("h_2", "h_1")))
    first.save(tmp_path / "a.keras")
    second.save(tmp_path / "b.keras")
    SmartInit(average([tmp_path / "a.keras", tmp_path / "b.keras"])).init(model := models.stack(keras, "h_1", "h_2"))
    assert_close(values_of(model)[0], (values_of(first)[0] + values_of(second)[2]) / 2)


def test_an_average_never_crosses_vocabularies(tmp_path):
    def saved(name, *words):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert(words, tf.range(len(words), dtype=tf.int64))
        return tf.train.Checkpoint(table=table, rows=tf.Variable(noise(2, 2))).write(str(tmp_path / name))

    assert len(average([saved("a", "x", "y"), saved("b", "x", "y")])) == 4
    with pytest.raises(SessInitError, match="vocabularies"):
        average([saved("a", "x", "y"), saved("b", "y", "x")])


def test_an_average_knows_the_automatic_names_of_the_programs_own_layers(keras, tmp_path):
    class OwnDense(keras.layers.Dense): ...

    def make():
        both_ways = keras.layers.Bidirectional(keras.layers.SimpleRNN(2))
        return randomise(keras.Sequential([keras.Input((2, 3)), OwnDense(3), OwnDense(3), both_ways]))

    saved, folders = [make(), make()], [tmp_path / name for name in "ab"]
    paths = [folder.mkdir() or save_as(m, keras, "h5", folder) for m, folder in zip(saved, folders, strict=True)]
    for sources in (paths, saved):
        SmartInit(average(sources), strict=True).init(model := make())
        assert_close(values_of(model)[2], (values_of(saved[0])[2] + values_of(saved[1])[2]) / 2)


def test_an_average_takes_attributes_as_chosen():
    def holder(*names):
        return tf.train.Checkpoint(**{name: tf.train.Checkpoint(w=tf.Variable(noise(2))) for name in names})

    with pytest.raises(SessInitError, match="dense_1"):
        average([holder("dense_1", "dense_2"), holder("dense_2", "dense_3")])
