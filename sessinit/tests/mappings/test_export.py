"""An export, followed by a replay, gives the model's values again."""

import json

import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, export, load_checkpoint_vars, transforms
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, fresh, noise, randomise, values_of


def assert_round_trip(model, blank, mapping, path):
    result = export(model, path, mapping=mapping)
    SmartInit(path, mapping=mapping).init(blank)
    assert_same(values_of(blank), values_of(model))
    return result


def test_a_chain_is_exported_as_one_file(tmp_path):
    model = fresh(a=(2,), b=(2,), c=(2,))
    sources = [
        {"a": noise(2), "b": noise(2), "c": noise(2)},
        SmartInit({"b": noise(2), "x": noise(2)}, rename={"x": "c"}),
    ]
    mapping = SmartInit(sources).init(model).mapping
    result = assert_round_trip(randomise(model), fresh(a=(2,), b=(2,), c=(2,)), mapping, tmp_path / "back.npz")
    assert (result.written, result.missing) == (["a", "b", "x"], ["c"])


def test_the_export_of_a_partial_load_keeps_its_automatic_names(tmp_path):
    shapes = {"dense__kernel": (2, 2), "dense_2__kernel": (2, 2)}
    model, stored = fresh(**shapes), {f"{name}/kernel": noise(2, 2) for name in ("dense", "dense_1", "dense_2")}
    assert_round_trip(model, fresh(**shapes), SmartInit(stored).init(model).mapping, tmp_path / "back.npz")


def test_a_list_of_integers_comes_back_as_the_variables_type(tmp_path):
    model = fresh(w=(2,))
    assert_round_trip(model, fresh(w=(2,)), SmartInit({"w": [1, 2]}).init(model).mapping, tmp_path / "back")


def written_mapping(path, variable, **tensors):
    source = {"written_by": "", "variables": {"w": variable}, "tensors": {}, "ties": {}}
    for name, (shape, dtype) in tensors.items():
        source["tensors"][name] = {"shape": shape, "dtype": dtype, "role": "weight"}
    path.write_text(json.dumps({"format": "sessinit mapping", "version": 1, "sources": [source], "not_loaded": []}))
    return path


def test_joined_tensors_are_widened_together(tmp_path):
    joined = {"shape": [2], "from": [{"from": "q"}, {"from": "k"}], "steps": [{"do": "join", "axis": 0}]}
    mapping = written_mapping(tmp_path / "m.json", joined, q=([1], "float16"), k=([1], "float16"))
    model = fresh(w=(2,))
    model["w"].assign([0.5, 0.1])
    assert_round_trip(model, fresh(w=(2,)), mapping, tmp_path / "back.npz")


@pytest.mark.parametrize("step", ["slice", "skip rows"])
def test_a_huge_tensor_is_refused_before_it_is_made(step, tmp_path):
    cut = {"shape": [2], "from": "t", "steps": [{"do": step, "axis": 0, "start": 2**45 - 2, "stop": 2**45}]}
    mapping = written_mapping(tmp_path / "m.json", cut, t=([2**45], "float32"))
    with pytest.raises(SessInitError, match="holds only 0%"):
        export(fresh(w=(2,)), tmp_path / "back.npz", mapping=mapping)


def classifier(keras, body=None):
    L = keras.layers
    body = body or L.Dense(4, name="body")
    head = [L.Conv1D(4, 2, name="conv"), L.BatchNormalization(name="norm"), L.Dense(4, name="head")]
    return randomise(keras.Sequential([keras.Input((5, 3)), body, *head]))


def test_a_new_head_gets_pytorchs_names_and_layouts(keras, tmp_path):
    torch = pytest.importorskip("torch")
    nn, model = torch.nn, classifier(keras)
    old = nn.ModuleDict({"body": nn.Linear(3, 4), "fc": nn.Linear(4, 9)})
    mapping = SmartInit(old, ignore="fc").init(model).mapping
    path, names = tmp_path / "back.safetensors", {"conv": "mix", "norm": "bn", "head": "fc"}
    result = export(model, path, mapping=mapping, names=names)
    assert not result.missing and not result.warnings
    new = nn.ModuleDict(
        {"body": old.body, "mix": nn.Conv1d(4, 4, 2), "bn": nn.BatchNorm1d(4, 1e-3), "fc": nn.Linear(4, 4)}
    )
    new.eval().load_state_dict({name: torch.tensor(value) for name, value in load_checkpoint_vars(path).items()})
    x = noise(2, 5, 3)
    assert_close(model(x), new.fc(new.bn(new.mix(new.body(torch.tensor(x)).mT)).mT).detach())
    result.mapping.save(tmp_path / "m.json")
    SmartInit(path, mapping=tmp_path / "m.json", strict=True).init(second := classifier(keras))
    assert_same(values_of(second), values_of(model))


def test_a_grown_table_is_exported_whole_with_its_tied_name(keras, tmp_path):
    nn = pytest.importorskip("torch").nn
    old = nn.ModuleDict({"words": nn.Embedding(4, 2), "out": nn.Linear(2, 4, bias=False)})
    old.out.weight = old.words.weight
    model = keras.Sequential([keras.Input((3,)), keras.layers.Embedding(6, 2, name="words")])
    mapping = SmartInit(old, transform={"*": transforms.overlap()}).init(model).mapping
    with pytest.raises(SessInitError, match="with names="):
        export(model, tmp_path / "back.npz", mapping=mapping)
    export(model, tmp_path / "back.npz", mapping=mapping, names={"words": "words"})
    back = load_checkpoint_vars(tmp_path / "back.npz")
    assert_same([back["words.weight"], back["out.weight"]], values_of(model) * 2)


def test_a_backbones_mapping_serves_the_model_around_it(keras, tmp_path):
    backbone = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(4, name="body")], name="backbone")
    mapping = SmartInit({"body/kernel": noise(3, 4), "body/bias": noise(4)}).init(backbone).mapping
    model, path = classifier(keras, backbone), tmp_path / "back.npz"
    result = export(model, path, mapping=mapping, names={"head": "logits", "conv/bias": "offset"})
    assert result.written == ["body/kernel", "body/bias", "logits/kernel", "logits/bias", "offset"]
    assert "conv/kernel" in result.warnings[0]
    np.testing.assert_array_equal(load_checkpoint_vars(path)["logits/kernel"], model.get_layer("head").kernel.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"b": "new"}}, "does not show the layout"),
        ({"names": {"c": "new"}, "layout": "torch"}, "'c' in names= is no weight"),
        ({"names": {"b": "a"}, "layout": "tensorflow"}, "Two tensors would have the name a/kernel"),
        ({"names": {"b": "x", "b/bias": "y"}, "layout": "torch"}, "two names"),
        ({"names": ["b"]}, "names must be"),
        ({"names": {"b": "x"}, "layout": "flax"}, "layout must be"),
        ({"names": {"b": "x"}, "mapping": None}, "needs mapping="),
    ],
)
def test_unclear_names_are_refused(keras, tmp_path, options, message):
    model = models.stack(keras, "a", "b")
    mapping = SmartInit({"a/kernel": noise(3, 3)}, transform={"*": transforms.transpose()}).init(model).mapping
    with pytest.raises(SessInitError, match=message):
        export(model, tmp_path / "back.npz", **{"mapping": mapping, **options})
    assert not list(tmp_path.iterdir())
