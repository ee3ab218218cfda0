"""Stored values that are not the layer's weight, each checked against the library that wrote them."""

import importlib

import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, load_checkpoint_vars
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_close,
    assert_same,
    noise,
    randomise,
    refused,
    values_of,
)


def quantisable(keras, kind):
    layers = {
        "dense": lambda: keras.layers.Dense(6, name="layer"),
        "einsum": lambda: keras.layers.EinsumDense("abc,cde->abde", (3, 2, 4), bias_axes="de", name="layer"),
        "einsum out": lambda: keras.layers.EinsumDense("abc,bcd->ad", (6,), name="layer"),
        "heads first": lambda: keras.layers.EinsumDense("btd,ndh->btnh", (3, 2, 4), name="layer"),
        "embedding": lambda: keras.layers.Embedding(7, 6, name="layer"),
    }
    inputs = np.arange(6).reshape(2, 3) if kind == "embedding" else noise(2, 3, 8)
    model = keras.Sequential([layers[kind]()])
    model(inputs)
    return model, inputs


@pytest.mark.parametrize(("mode", "suffix"), [("int8", ".keras"), ("int4", ".weights.h5")])
@pytest.mark.parametrize("kind", ["dense", "einsum", "einsum out", "heads first", "embedding"])
def test_keras_codes_become_the_weights_that_they_stand_for(keras3, tmp_path, kind, mode, suffix):
    (saved, inputs), (model, _) = quantisable(keras3, kind), quantisable(keras3, kind)
    before = randomise(saved)(inputs)
    saved.quantize(mode)
    (saved.save if suffix == ".keras" else saved.save_weights)(tmp_path / f"m{suffix}")
    SmartInit(tmp_path / f"m{suffix}", strict=True).init(model)
    assert_close(model(inputs), saved(inputs), 0.03)  # Keras also rounds the inputs
    assert_close(model(inputs), before, 0.03 if mode == "int8" else 0.3)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_torch_codes_with_their_scales(keras, torch, tmp_path, dtype):
    codes, scale = (torch.tensor(noise(3, 3)) * 100).to(getattr(torch, dtype)), torch.tensor(noise(3, 1)) / 100
    torch.save({"fc.weight": codes, "fc.weight_scale": scale, "fc.bias": torch.zeros(3)}, tmp_path / "m.pt")
    SmartInit(tmp_path / "m.pt", strict=True).init(model := models.stack(keras, "fc"))
    assert_close(model.get_weights()[0], (codes.float() * scale).T)
    torch.save({"fc.weight": codes, "fc.absmax": scale}, tmp_path / "m.pt")
    with refused(model, "quantised codes"):
        SmartInit(tmp_path / "m.pt").init(model)


def test_dynamically_quantised_torch(keras, torch, tmp_path):
    module = torch.ao.quantization.quantize_dynamic(torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 3)}))
    torch.save(module.state_dict(), tmp_path / "m.pt")
    SmartInit(tmp_path / "m.pt", strict=True).init(model := models.stack(keras, "fc"))
    assert_same(values_of(model), [module["fc"].weight().dequantize().T, module["fc"].bias().detach()])


@pytest.mark.parametrize("home", ["utils", "utils.parametrizations"])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("transposed", [False, True])
def test_reparametrised_weights(keras, torch, home, norm, transposed):
    layer = (torch.nn.ConvTranspose1d if transposed else torch.nn.Conv1d)(3, 3, 2)
    module = torch.nn.ModuleDict({"c": getattr(importlib.import_module(f"torch.nn.{home}"), norm)(layer)}).eval()
    for parameter in module.parameters():
        parameter.data.normal_()
    kind = keras.layers.Conv1DTranspose if transposed else keras.layers.Conv1D
    model, x = keras.Sequential([keras.Input((5, 3)), kind(3, 2, name="c")]), noise(2, 5, 3)
    SmartInit(module.state_dict(), strict=True).init(model)
    assert_close(model(x), module["c"](torch.tensor(x).mT).mT.detach())


def linear_kernel(keras, layer):
    SmartInit({f"fc.{name}": t for name, t in layer.state_dict().items()}).init(model := models.stack(keras, "fc"))
    return model.get_weights()[0].T


@pytest.mark.parametrize("kind", ["other axis", "old other axis", "stacked", "pruned", "pruned norm"])
def test_stacked_and_turned_parametrisations(keras, torch, kind):
    torch.manual_seed(0)
    old, new, layer = torch.nn.utils, torch.nn.utils.parametrizations, torch.nn.Linear(3, 3)
    prune = importlib.import_module("torch.nn.utils.prune").l1_unstructured
    {
        "other axis": lambda: new.spectral_norm(layer, dim=1),
        "old other axis": lambda: old.spectral_norm(layer, dim=1),
        "stacked": lambda: new.spectral_norm(new.spectral_norm(new.weight_norm(layer, dim=1)), dim=1),
        "pruned": lambda: prune(layer, "weight", 0.5),
        "pruned norm": lambda: prune(old.weight_norm(layer), "weight_v", 2),
    }[kind]()
    layer(torch.ones(3))  # a step of the power iteration
    assert_close(linear_kernel(keras, layer.eval()), (layer(torch.eye(3)) - layer.bias).detach().T)


def test_an_unknown_parametrisation_is_named(keras, torch):
    with pytest.raises(SessInitError, match="remove_parametrizations"):
        linear_kernel(keras, torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(3, 3)))


def test_torch_names_need_a_layout(keras):
    stored, rules = {"fc.weight": noise(3, 3), "fc.bias": noise(3)}, {"weight": "kernel", r"\.": "/"}
    with refused(model := models.stack(keras, "fc"), "states no layout"):
        SmartInit(stored, rename=rules).init(model)
    for layout, kernel in (("torch", stored["fc.weight"].T), ("tensorflow", stored["fc.weight"])):
        SmartInit(stored, rename=rules, layout=layout).init(model)
        assert_same(values_of(model), [kernel, stored["fc.bias"]])


def test_set_weights_is_not_advised_for_other_arrays(keras, torch, tmp_path):
    model = models.stack(keras, "fc")
    torch.save(list(torch.nn.Linear(3, 3).parameters()), tmp_path / "m.pt")
    np.savez(tmp_path / "m.npz", noise(4, 3), noise(4))
    np.savez(tmp_path / "square.npz", noise(3, 3), noise(3))
    for name in ("m.pt", "m.npz", "square.npz"):
        with refused(model, "positions") as caught:
            SmartInit(tmp_path / name).init(model)
        assert "model.set_weights" not in str(caught.value)


def test_lora_factors_beside_a_weight_are_not_dropped(keras):
    stored = {"fc.weight": noise(3, 3), "fc.lora_A.weight": noise(1, 3), "fc.lora_B.weight": noise(3, 1)}
    with refused(model := models.stack(keras, "fc"), "merge_lora"):
        SmartInit(stored, layout="torch").init(model)


@pytest.mark.parametrize(("equation", "shape"), [("btd,dnh->btnh", (3, 2, 4)), ("btd,ndh->btnh", (3, 2, 4))])
def test_torch_into_einsum_dense(keras, torch, equation, shape):
    module, x = torch.nn.ModuleDict({"q": torch.nn.Linear(8, 8)}), noise(2, 3, 8)
    model = keras.Sequential([keras.Input((3, 8)), keras.layers.EinsumDense(equation, shape, bias_axes="nh", name="q")])
    SmartInit(module.state_dict(), strict=True).init(model)
    assert_close(model(x), module["q"](torch.tensor(x)).detach().reshape(2, *shape))


@pytest.mark.parametrize(
    ("plain", "averaged"), [("params", "params_ema"), ("state_dict", "state_dict_ema"), ("model", "ema")]
)
def test_ema_under_the_usual_torch_keys(keras, plain, averaged):
    stored = {key: {"fc.weight": noise(3, 3), "fc.bias": noise(3)} for key in (plain, averaged)}
    SmartInit(stored, layout="torch", ema=True, strict=True).init(model := models.stack(keras, "fc"))
    assert_same(values_of(model), [stored[averaged]["fc.weight"].T, stored[averaged]["fc.bias"]])


def test_arrays_by_position_are_named_and_the_way_out_works(keras, tmp_path):
    def make():
        layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), *map(keras.layers.Dense, (4, 4, 4))]
        return randomise(keras.Sequential([keras.Input((3,)), *layers]))

    saved, model = make(), make()
    np.savez(path := tmp_path / "m.npz", *saved.get_weights())
    with refused(model, r"set_weights\(list\(load_checkpoint_vars\(path\).values\(\)\)\)"):
        SmartInit(path).init(model)
    model.set_weights(list(load_checkpoint_vars(path).values()))
    assert_same(values_of(model), values_of(saved))


def test_predict_uses_a_loaded_normalization(keras):
    model, x = keras.Sequential([keras.Input((3,)), keras.layers.Normalization(name="n")]), noise(2, 3)
    model.predict(x, verbose=0)
    SmartInit({"n/mean": [1.0, 2, 3], "n/variance": [4.0, 4, 4]}).init(model)
    assert_close(model.predict(x, verbose=0), (x - [1, 2, 3]) / 2)
