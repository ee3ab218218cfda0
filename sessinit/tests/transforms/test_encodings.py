"""Stored values that are not the layer's weight, each checked against the library that wrote them."""

import importlib

import h5py
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, load_checkpoint_vars
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, session_of, values_of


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


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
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


def test_lora_factors_beside_a_weight_are_not_dropped(keras):
    stored = {"fc.weight": noise(3, 3), "fc.lora_A.weight": noise(1, 3), "fc.lora_B.weight": noise(3, 1)}
    with refused(model := models.stack(keras, "fc"), "merge_lora"):
        SmartInit(stored, layout="torch").init(model)


def legacy_file(path, weights, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(["layer"], "S"), **attributes)
        file.create_group("layer").attrs["weight_names"] = np.array(list(weights), "S")
        file["layer"].update(weights)
    return str(path)


def recurrent(keras, kind, **options):
    return keras.Sequential([keras.Input((5, 3)), getattr(keras.layers, kind)(4, name="layer", **options)])


@pytest.mark.parametrize(("kind", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_cudnn_layouts(keras, keras2, tmp_path, kind, gates):
    shapes = {"kernel": (3, 4 * gates), "recurrent_kernel": (4, 4 * gates), "bias": (8 * gates,)}
    stored = {f"layer/{name}:0": noise(*shape) - 0.5 for name, shape in shapes.items()}
    path = legacy_file(tmp_path / "m.h5", stored, keras_version="2.2.4", backend="tensorflow")
    (native := recurrent(keras2, kind)).load_weights(path)
    SmartInit(path, strict=True).init(model := recurrent(keras, kind))
    assert_close(model(x := noise(2, 5, 3)), native(x))


def test_keras_1_gates(keras, keras2, tmp_path):
    shapes = {"W": (3, 4), "U": (4, 4), "b": (4,)}
    stored = {f"layer_{part}_{gate}": noise(*shape) - 0.5 for gate in "icfo" for part, shape in shapes.items()}
    path = legacy_file(tmp_path / "m.h5", stored)
    (native := recurrent(keras2, "LSTM")).load_weights(path)
    model = recurrent(keras, "LSTM")
    assert "hard_sigmoid" in " ".join(SmartInit(path, strict=True).init(model).warnings)
    assert_close(model(x := noise(2, 5, 3)), native(x))


def test_a_tf1_lstm_cell(keras):
    x, kernel, bias = noise(2, 5, 3), noise(7, 16) - 0.5, noise(16) - 0.5
    state, nothing = np.zeros((2, 4), "f4"), np.zeros(4, "f4")
    with session_of(
        lambda: tf.raw_ops.BlockLSTM(
            seq_len_max=5,
            x=x.swapaxes(0, 1),
            cs_prev=state,
            h_prev=state,
            w=kernel,
            b=bias,
            wci=nothing,
            wcf=nothing,
            wco=nothing,
            cell_clip=-1,
        ).h[-1]
    ) as (session, output):
        expected = session.run(output)
    stored, model = {"layer/lstm_cell/kernel": kernel, "layer/lstm_cell/bias": bias}, recurrent(keras, "LSTM")
    assert "forget_bias" in " ".join(SmartInit(stored, strict=True).init(model).warnings)
    assert_close(model(x), expected)


def test_reset_after_is_named(keras, tmp_path):
    recurrent(keras, "GRU", reset_after=False).save_weights(str(tmp_path / "m.weights.h5"))
    with refused(model := recurrent(keras, "GRU"), "reset_after"):
        SmartInit(tmp_path / "m.weights.h5").init(model)


def test_theano_kernels_are_flipped(keras, tmp_path):
    kernel = noise(3, 3, 2, 4)
    model = keras.Sequential([keras.Input((5, 5, 2)), keras.layers.Conv2D(4, 3, use_bias=False, name="layer")])
    SmartInit(legacy_file(tmp_path / "m.h5", {"layer/kernel": kernel}, backend="theano")).init(model)
    assert_same(values_of(model), [kernel[::-1, ::-1]])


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
    saved, model = (randomise(models.stack(keras, *[None] * 6)) for _ in range(2))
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
