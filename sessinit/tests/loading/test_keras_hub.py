"""KerasHub's presets and LoRA files, written here by KerasHub itself. It needs Keras 3.15."""

import runpy

import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, merge_lora
from sessinit.tests.helpers import ROOT, assert_close, assert_same, randomise, refused, values_of

hub, keras = pytest.importorskip("keras_hub.models", exc_type=ImportError), pytest.importorskip("keras")

IDS = np.random.default_rng(0).integers(1, 30, (2, 6))
X = {"token_ids": IDS, "segment_ids": 0 * IDS, "padding_mask": np.ones_like(IDS)}


def backbone(words=30):
    return hub.BertBackbone(words, 2, 2, 8, 16, max_sequence_length=8)


def classifier(classes=3):
    return hub.BertTextClassifier(backbone(), classes, preprocessor=None)


def wrapped(inner):
    return keras.Model(inner.input, keras.layers.Dense(3, name="mine")(inner(inner.input)["pooled_output"]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A task, and a folder with presets of it and of its backbone."""
    task, folder = randomise(classifier()), tmp_path_factory.mktemp("presets")
    task.save_to_preset(str(folder / "task"))
    task.backbone.save_to_preset(str(folder / "backbone"))
    return task, folder


def test_a_tasks_preset_loads_whole(saved):
    task, folder = saved
    SmartInit(folder / "task", strict=True).init(model := classifier())
    assert_same(values_of(model), values_of(task))


@pytest.mark.parametrize("preset", ["task", "backbone"])
def test_a_backbone_goes_wherever_it_has_one_place(saved, preset):
    task, folder = saved
    for wrap in (lambda inner: inner, wrapped, lambda inner: hub.BertMaskedLM(inner, preprocessor=None)):
        SmartInit(folder / preset).init(wrap(inner := backbone()))
        assert_same(values_of(inner), values_of(task.backbone))


def test_a_new_head_is_named_as_people_know_it(saved):
    task, folder = saved
    with refused(model := classifier(5), "logits/kernel") as caught:
        SmartInit(folder / "task").init(model)
    assert "vars/" not in str(caught.value) and "_backbone/" not in str(caught.value).replace("bert_backbone", "")
    SmartInit(folder / "task", strict=True, **caught.value.report.hints[0].options).init(model)
    assert_same(values_of(model.backbone), values_of(task.backbone))
    assert len(SmartInit(folder / "task", only="backbone").init(model).loaded) == len(model.backbone.weights)


def test_a_hint_for_a_backbone_also_serves_the_next_model(saved):
    task, folder = saved
    first, second = (hub.BertTextClassifier(backbone(40), 3, preprocessor=None) for _ in range(2))
    (hint,) = SmartInit(folder / "task").plan(first).hints
    assert '"backbone/token_embedding/embeddings"' in hint
    SmartInit(folder / "task", **hint.options).init(second)
    tables = [model.backbone.token_embedding.embeddings.numpy()[:30] for model in (second, task)]
    assert_same(tables[:1], tables[1:])


def test_a_lora_file_follows_its_base_or_is_merged(saved, tmp_path):
    preset, adapter = saved[1] / "task", str(tmp_path / "tuned.lora.h5")
    tuned, plain, model = classifier(), classifier(), classifier()
    for each in (tuned, model):
        each.backbone.enable_lora(2)
    SmartInit(preset).init(tuned)
    randomise({v.path: v for v in tuned.weights if "lora" in v.name})
    tuned.backbone.save_lora_weights(adapter)
    SmartInit([preset, adapter], strict=True).init(model)
    assert_close(model(X), tuned(X))
    with refused(plain, r"enable_lora\(2\)"):
        SmartInit([preset, adapter]).init(plain)
    SmartInit(merge_lora(preset, adapter), strict=True).init(plain)
    assert_close(plain(X), tuned(X))
    with pytest.raises(SessInitError, match="Only a model tells"):
        dict(merge_lora(preset, adapter))


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/lora_keras_hub.py"))
    assert "computes what the tuned one does" in capsys.readouterr().out
