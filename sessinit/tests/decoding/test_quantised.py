"""Quantised weights, each written by its own library and compared with what that library makes of them."""

import json
import types

import ml_dtypes
import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, load_checkpoint_vars, save_checkpoint_vars, transforms
from sessinit.cli.main import main
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, values_of

TOKENS = np.arange(24).reshape(6, 4) % 11


def network(keras, width=7, table=6):
    """Each kind of layer that Keras quantises, with odd widths, one unit and two."""
    layers, tokens = keras.layers, keras.Input((4,), dtype="int32")
    block = keras.Sequential(
        [
            layers.Dense(width, name="odd"),
            layers.EinsumDense("btd,ndh->btnh", (4, 2, 3), bias_axes="nh", name="heads"),
            layers.EinsumDense("btnh,ndh->btnd", (4, 2, 5), name="experts"),
            layers.EinsumDense("btnd,dnf->btf", (4, 2), name="two"),
            layers.Dense(1, use_bias=False, name="one"),
            layers.Dense(table, name="last"),
        ],
        name="block",
    )
    return keras.Model(tokens, block(layers.Embedding(11, table, name="table")(tokens)))


def config_of(keras, mode):
    """These leave the inputs in floats, so that the outputs can be compared closely."""
    if mode == "int8":
        return keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
    return keras.quantizers.Int4QuantizationConfig(block_size=None if mode == "int4" else 4)


MODES = ["int8", "int4", "int4 by group"]


@pytest.mark.parametrize("mode", MODES)
def test_keras_modes_at_every_width(keras3, tmp_path, mode):
    (saved := randomise(network(keras3))).quantize(config=config_of(keras3, mode))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    for source in (path, saved, load_checkpoint_vars(path)):
        SmartInit(source, strict=True).init(model := network(keras3))
        assert_close(model(TOKENS), saved(TOKENS))


@pytest.mark.parametrize("mode", MODES)
def test_an_untied_reversible_embedding(keras3, tmp_path, mode):
    def make():
        table = keras3.layers.ReversibleEmbedding(11, 7, tie_weights=False)
        tokens = keras3.Input((4,), dtype="int32")
        return keras3.Model(tokens, table(table(tokens), reverse=True))

    (saved := randomise(make())).save_weights(floats := tmp_path / "floats.weights.h5")
    saved.quantize(config=config_of(keras3, mode))
    saved.save_weights(codes := tmp_path / "codes.weights.h5")
    SmartInit(codes, strict=True).init(model := make())
    assert_close(model(TOKENS), saved(TOKENS))
    (model := make()).quantize(config=config_of(keras3, mode))
    SmartInit(floats, strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


@pytest.mark.parametrize(("mode", "saved_width", "width"), [("int8", 4, 8), ("int4", 8, 4)])
def test_codes_of_a_table_of_another_width_are_refused(keras3, tmp_path, mode, saved_width, width):
    saved, model = (
        keras3.Sequential([keras3.Input((4,)), keras3.layers.Embedding(11, n)]) for n in (saved_width, width)
    )
    saved.quantize(config=config_of(keras3, mode))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    with refused(model, f"{mode} codes of a layer of another size"):
        SmartInit(path).init(model)
    model.quantize(config=config_of(keras3, "int4" if mode == "int8" else "int8"))
    for source in (path, saved):
        with refused(model, f"{mode} codes of a layer of another size"):
            SmartInit(source).init(model)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_wide_table_keeps_its_codes(keras3, tmp_path, mode):
    saved, model, floats = (keras3.Sequential([keras3.Input((4,)), keras3.layers.Embedding(11, 4096)]) for _ in "abc")
    for each in (saved, model):
        each.quantize(config=config_of(keras3, mode))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    for each in (model, floats):
        SmartInit(path, strict=True).init(each)
    assert_same(values_of(model), values_of(saved))
    assert_close(floats(TOKENS), saved(TOKENS))


@pytest.mark.parametrize("bits", [2, 3, 4, 8, "awq"])
def test_keras_gptq_and_awq(keras3, tmp_path, bits):
    saved = randomise(network(keras3))
    structure = {"pre_block_layers": [saved.get_layer("table")], "sequential_blocks": [saved.get_layer("block")]}
    settings = {"dataset": list(TOKENS[:, None]), "tokenizer": lambda text: text, "num_samples": 2, "group_size": 4}
    settings |= {"sequence_length": 4, "quantization_layer_structure": structure}
    if bits == "awq":
        saved.quantize(config=keras3.quantizers.AWQConfig(num_grid_points=2, **settings))
    else:
        saved.quantize(config=keras3.quantizers.GPTQConfig(weight_bits=bits, activation_order=True, **settings))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    model = network(keras3)
    if keras3.__version__.startswith("3.15."):
        with refused(model, "lack their zero points"):
            SmartInit(path).init(model)
    else:
        SmartInit(path, strict=True).init(model)
        assert_close(model(TOKENS), saved(TOKENS))
    with refused(saved, r"call quantize\(\) afterwards"):
        SmartInit(model).init(saved)


def dense(keras, inputs=8, units=7, **options):
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(units, name="fc", **options)])


@pytest.mark.parametrize("mode", ["ternary", "float8"])
def test_keras_ternary_and_float8(keras3, tmp_path, mode):
    if mode == "ternary" and keras3.__version__.startswith("3.15."):
        pytest.skip("this mode came with Keras 3.16")
    (saved := randomise(dense(keras3))).quantize(mode)
    saved.save_weights(path := tmp_path / "m.weights.h5")
    SmartInit(path, strict=True).init(model := dense(keras3))
    assert_close(model(x := noise(2, 8)), saved(x), 0.1 if mode == "float8" else 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_floats_are_quantised_on_their_way_in(keras3, tmp_path, mode):
    model, floats = randomise(network(keras3)), network(keras3)
    floats.set_weights(model.get_weights())
    model.save_weights(path := tmp_path / "m.weights.h5")
    model.quantize(config=config_of(keras3, mode))
    expected = model.get_weights()

    def load(source, **options):
        model.set_weights([np.zeros_like(value) for value in expected])
        report = SmartInit(source, strict=True, **options).init(model)
        assert_same(model.get_weights(), expected)
        return report

    assert not load(path).unused
    load(floats, mapping=load(floats).mapping)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", MODES)
def test_torch_weights_go_into_a_quantised_layer(keras3, mode, dtype):
    stored = {"fc.weight": (noise(7, 8) - 0.5).astype(getattr(ml_dtypes, dtype, dtype)), "fc.bias": np.zeros(7, "f4")}
    options = {"layout": "torch", "strict": True, "transform": {"fc/kernel": lambda kernel: -kernel}}
    SmartInit(stored, **options).init(expected := dense(keras3, dtype=dtype))
    expected.quantize(config=config_of(keras3, mode))
    (model := dense(keras3, dtype=dtype)).quantize(config=config_of(keras3, mode))
    SmartInit(stored, **options).init(model)
    assert_same(values_of(model), values_of(expected))
    with refused(model, "does not fit"):
        SmartInit({"fc.weight": noise(8, 8)}, layout="torch").init(model)
    with refused(model, "as a whole"):
        SmartInit(stored, layout="torch", ignore="*/kernel_scale").init(model)


@pytest.mark.parametrize("mode", ["int8", "int4 by group"])
def test_a_backbone_finds_its_place_where_one_side_is_quantised(keras3, tmp_path, mode):
    def backbone():
        return keras3.Sequential([keras3.Input((8,)), *(keras3.layers.Dense(n, use_bias=False) for n in (6, 4))])

    def task(inner):
        return keras3.Sequential([keras3.Input((8,)), inner, keras3.layers.Dense(3)])

    (saved := randomise(backbone())).save_weights(tmp_path / "floats.weights.h5")
    saved.quantize(config=config_of(keras3, mode))
    saved.save_weights(tmp_path / "codes.weights.h5")
    (model := task(inner := backbone())).quantize(config=config_of(keras3, mode))
    SmartInit(tmp_path / "floats.weights.h5").init(model)
    assert_same(values_of(inner), values_of(saved))
    SmartInit(tmp_path / "codes.weights.h5").init(task(inner := backbone()))
    assert_close(inner(x := noise(2, 8)), saved(x))


def test_codes_go_into_a_layer_of_another_mode(keras3, tmp_path):
    (saved := randomise(dense(keras3))).quantize(config=config_of(keras3, "int4 by group"))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    (model := dense(keras3)).quantize(config=config_of(keras3, "int8"))
    for source in (path, saved):
        SmartInit(source, strict=True).init(randomise(model))
        assert_close(model(x := noise(2, 8)), saved(x), 0.02)


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("saved_mode", ["int8", "int4"])
def test_one_unit_has_the_same_shapes_in_both_modes(keras3, tmp_path, saved_mode, mode):
    (saved := randomise(dense(keras3, units=1))).quantize(config=config_of(keras3, saved_mode))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    SmartInit(path).init(expected := dense(keras3, units=1))
    expected.quantize(config=config_of(keras3, mode))
    (model := dense(keras3, units=1)).quantize(config=config_of(keras3, mode))
    for source in (path, saved):
        SmartInit(source, strict=True).init(randomise(model))
        assert_close(model(x := noise(4, 8)), expected(x))
    if mode == saved_mode:
        assert_same(values_of(model), values_of(saved))
        for each in (saved, model):
            each.layers[0].enable_lora(2)
        SmartInit(randomise(saved), strict=True).init(model)
        assert_same(values_of(model), values_of(saved))


def test_a_quantised_file_serves_a_new_head_and_a_layer_with_lora(keras3, tmp_path):
    (saved := randomise(dense(keras3))).quantize(config=config_of(keras3, "int8"))
    saved.save_weights(path := tmp_path / "m.weights.h5")
    assert SmartInit(path, ignore_mismatch=True).plan(dense(keras3, units=3)).ok
    SmartInit(path).init(model := dense(keras3, lora_rank=2))
    assert_close(model(x := noise(2, 8)), saved(x))


def written(folder, tensors, config=None):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file({f"fc.{name}": t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder / "model.safetensors"


def kernel_from(keras, path, shape, **options):
    SmartInit(path, layout="torch", strict=True, **options).init(model := dense(keras, *shape[::-1], use_bias=False))
    return model.get_weights()[0].T


@pytest.mark.parametrize(
    ("kind", "grid", "settings"),
    [
        ("int", (1,), {"strategy": "tensor"}),
        ("int", (64, 1), {"strategy": "channel", "symmetric": False}),
        ("int", (64, 4), {"strategy": "group", "group_size": 16}),
        ("float", (64, 1), {"strategy": "channel"}),
        ("float", (2, 2), {"strategy": "block", "block_structure": [48, 40]}),  # ragged, and 32 would fit too
        ("mx", (64, 2), {"strategy": "group", "group_size": 32}),
    ],
)
def test_compressed_tensors(keras3, torch, tmp_path, kind, grid, settings):
    library = pytest.importorskip("compressed_tensors.quantization")
    name = "mxfp8-quantized" if kind == "mx" else "naive-quantized"
    compressor = pytest.importorskip("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(name)
    weights = library.QuantizationArgs(num_bits=8, type="int" if kind == "int" else "float", **settings)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    plain = {"weight": torch.tensor(noise(64, 64) - 0.5), "weight_scale": 2.0 ** -torch.randint(5, 8, grid)}
    if "symmetric" in settings:
        plain["weight_zero_point"] = torch.randint(-9, 9, grid, dtype=torch.int8)
    stored = compressor.compress(plain, scheme)
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": settings}}}
    expected = compressor.decompress(stored, scheme)["weight"].float()
    assert_close(kernel_from(keras3, written(tmp_path, stored, config), (64, 64)), expected)


def test_the_fp8_of_transformers(keras3, torch, tmp_path):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "float"}
    holder = types.SimpleNamespace(quantization_config=types.SimpleNamespace(**config))
    weight = torch.tensor((noise(256, 256) - 0.5) * np.arange(1, 257, dtype="f4"))
    codes, scales = library.Fp8Quantize(holder).convert({"fc.weight": weight}).values()
    expected = library.Fp8Dequantize(holder).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    stored = {"weight": codes[:200, :130], "weight_scale_inv": scales}  # ragged, as DeepSeek's are
    path = written(tmp_path, stored, config)
    assert_close(kernel_from(keras3, path, (200, 130)), expected[:200, :130])
    halved = kernel_from(keras3, path, (200, 130), transform={"*": lambda kernel: kernel / 2})
    assert_close(halved, expected[:200, :130] / 2)


def test_bitsandbytes(keras3, torch, tmp_path):
    library, weight = pytest.importorskip("bitsandbytes"), torch.tensor(noise(8, 64) - 0.5)
    layer = library.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    stored = layer.to("cpu").state_dict()
    expected = library.functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"])
    assert_close(kernel_from(keras3, written(tmp_path, stored), (8, 64)), expected)
    with pytest.raises(SessInitError, match="tile order"):
        kernel_from(keras3, written(tmp_path, {**stored, "weight_format": torch.tensor(2).byte()}), (8, 64))
    layer = library.nn.Linear4bit(64, 8, bias=False, quant_type="nf4", quant_storage=torch.bfloat16)
    layer.load_state_dict({"weight": weight})
    with pytest.raises(SessInitError, match="bitsandbytes' 4 bits"):
        kernel_from(keras3, written(tmp_path, layer.to("cpu").state_dict()), (8, 64), ignore_mismatch=True)


CODES, SCALES = np.ones((6, 6), "i1"), np.ones((6, 1), "f4")


@pytest.mark.parametrize(
    ("stored", "method", "match"),
    [
        ({"weight": CODES}, None, "no scales"),
        ({"weight": CODES, "weight_scale": SCALES}, "eetq", "eetq"),
        ({"weight": CODES, "weight_scale": SCALES, "weight_g_idx": np.ones(6, "i4")}, None, "weight_g_idx"),
        ({"weight": CODES, "weight_scale": SCALES, "pre_quant_scale": np.ones(6, "f4")}, None, "pre_quant_scale"),
        ({"weight": CODES, "weight_scale": SCALES.astype("u1")}, None, "no scheme"),
        ({"weight": CODES, "weight_scale_inv": SCALES}, None, "no scheme"),
        ({"weight": CODES, "weight_scale": np.ones((2, 2), "f4")}, None, "size of its blocks"),
        ({"qweight": CODES.astype("i4"), "scales": SCALES}, None, "GPTQ or AWQ"),
        ({"weight_packed": CODES.astype("i4"), "weight_scale": SCALES}, None, "weight_packed"),
    ],
)
def test_what_only_resembles_a_row_is_refused(keras, tmp_path, stored, method, match):
    save_checkpoint_vars({f"fc.{name}": value for name, value in stored.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": method and {"quant_method": method}}))
    with refused(model := dense(keras, 6, 6), match):
        SmartInit(tmp_path, layout="torch", transform={"*": transforms.reshape()}).init(model)


def test_convert_keeps_codes_with_their_scales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = {"fc.weight": noise(6, 6).astype(ml_dtypes.float8_e4m3fn), "fc.weight_scale": noise(6, 1)}
    save_checkpoint_vars(stored, "m.safetensors")
    for options in (["--dtype", "float16"], ["--ignore", "*scale"], ["--rename", "weight", "kernel"]):
        assert main(["convert", "m.safetensors", "new.safetensors", *options]) == 2
    assert main(["convert", "m.safetensors", "new.safetensors", "--rename", "^fc", "head"]) == 0
