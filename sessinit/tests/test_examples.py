"""The examples check their own results; these tests run them."""

import importlib.util
import re
import runpy

import numpy as np
import pytest

from sessinit.tests.helpers import ROOT, assert_close, noise, python


@pytest.mark.parametrize(
    ("example", "needs", "ending"),
    [
        ("keras_fit", [], "computes what the saved one did"),
        ("preempted_fit", [], "step 18, and the weights are bit-equal"),
        ("tf1_names", [], "bert_graph: 37 variables, and the outputs agree"),
        ("multi_worker", [], "Both workers hold"),
        ("tensorpack_trainer", ["tensorpack"], "after one step"),
        ("gat_restore", ["tf_geometric"], "logits are identical"),
        ("sonnet_restore", ["sonnet"], "epoch 3, step 6; 13 optimizer entries unused"),
        ("gcn_from_torch", ["torch_geometric"], "same logits"),
    ],
)
def test_example(example, needs, ending, request, tmp_path):
    if not all(map(importlib.util.find_spec, needs)):
        pytest.skip(f"needs {needs}")
    if example == "tensorpack_trainer":
        request.getfixturevalue("keras2")
    assert ending in python(ROOT / f"examples/{example}.py", cwd=tmp_path).stdout


def test_fine_tuning_gains():
    output = python(ROOT / "examples/finetune.py").stdout
    assert "Loaded 8 of 10 variables" in output and float(re.search(r"gain: (\S+)", output)[1]) > 15


def published(name):
    return runpy.run_path(str(ROOT / f"examples/published/{name}.py"))


def agree(actual, expected):
    expected = expected.detach().numpy()
    print(f"relative difference: {np.abs(actual - expected).max() / np.abs(expected).max():.1e}")
    assert_close(actual, expected, 1e-4)


@pytest.mark.download
def test_resnet18(torch):
    import timm

    example, images = published("resnet18"), noise(2, 96, 96, 3) * 4 - 2
    original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    agree(example["pretrained"]()(images).numpy(), original(torch.from_numpy(images).permute(0, 3, 1, 2)))
    assert example["fine_tune"]() > 0.9


@pytest.mark.download
def test_minilm(torch):
    import transformers

    example = published("minilm")
    tokens = example["tokenize"](["Weights travel between frameworks.", "Do they?"])
    given = torch.from_numpy(tokens).long()
    expected = transformers.AutoModel.from_pretrained(example["NAME"])(given, given > 0).last_hidden_state
    agree(example["pretrained"]()(tokens).numpy()[tokens > 0], expected[given > 0])


@pytest.mark.download
def test_minilm_from_onnx():
    pytest.importorskip("onnxruntime")
    assert "Loaded 101 of 101" in python(ROOT / "examples/published/minilm_onnx.py").stdout


@pytest.mark.download
def test_distilgpt2(torch):
    import transformers

    example, prompt = published("distilgpt2"), "The best way to learn a new language is"
    original = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["NAME"])
    model, tokens = example["pretrained"](), tokenizer(prompt, return_tensors="pt").input_ids
    agree(model(tokens.numpy()).numpy(), original(tokens).logits)
    assert example["continued"](model, prompt) == tokenizer.decode(
        original.generate(tokens, max_new_tokens=12, do_sample=False)[0]
    )
