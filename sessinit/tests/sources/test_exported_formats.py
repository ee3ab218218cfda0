"""Formats of other runtimes, written by their own libraries where those are small enough to test with."""

import argparse
import json
import os
import pickle
import random
import shutil
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, load_checkpoint_vars, open_weights, save_checkpoint_vars
from sessinit.sources.files import File
from sessinit.tests.helpers import ROOT, assert_close, assert_same, noise, python, refused

ARRAYS = {"fc/kernel": noise(40, 32), "fc/bias": noise(32), "count": np.arange(3, dtype="int32")}


def write_onnx(folder, external=False):
    onnx = pytest.importorskip("onnx")
    tensors = [onnx.numpy_helper.from_array(ARRAYS[name], name) for name in ("fc/kernel", "fc/bias")]
    tensors.append(onnx.helper.make_tensor("count", onnx.TensorProto.INT32, [3], [0, 1, 2]))
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors))
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def write_gguf(folder, kind="F32"):
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(folder / "m.gguf", "test"), gguf.GGMLQuantizationType[kind]
    writer.add_array("words", ["a", "bc"])
    writer.add_tensor("fc/kernel", gguf.quantize(ARRAYS["fc/kernel"], kind), raw_dtype=kind)
    for name in ("fc/bias", "count"):
        writer.add_tensor(name, ARRAYS[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "m.gguf"


def flax_array(array):
    msgpack = pytest.importorskip("msgpack")
    return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


def write_flax(folder):
    msgpack, packed = pytest.importorskip("msgpack"), flax_array
    halves = dict(zip("01", map(packed, np.split(ARRAYS["fc/kernel"].ravel(), 2)), strict=True))
    kernel = {"__msgpack_chunked_array__": True, "shape": {"0": 40, "1": 32}, "chunks": halves}
    tree = {"fc": {"kernel": kernel, "bias": packed(ARRAYS["fc/bias"])}, "note": "x", "count": packed(ARRAYS["count"])}
    (folder / "m.msgpack").write_bytes(msgpack.packb(tree))
    return folder / "m.msgpack"


def write_tfjs(folder):
    data = b"".join(array.tobytes() for array in ARRAYS.values())
    paths = [f"group1-shard{number}of2.bin" for number in (1, 2)]
    (folder / paths[0]).write_bytes(data[:1001])
    (folder / paths[1]).write_bytes(data[1001:])
    weights = [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in ARRAYS.items()]
    (folder / "model.json").write_text(json.dumps({"weightsManifest": [{"paths": paths, "weights": weights}]}))
    return folder / "model.json"


def write_pickle(folder, protocol=4):
    tree = {
        "fc": {"kernel": np.asfortranarray(ARRAYS["fc/kernel"]), "bias": ARRAYS["fc/bias"]},
        "count": ARRAYS["count"],
    }
    (folder / "m.pkl").write_bytes(pickle.dumps(tree, protocol))
    return folder / "m.pkl"


WRITERS = {
    "onnx": write_onnx,
    "external onnx": lambda folder: write_onnx(folder, external=True),
    "gguf": write_gguf,
    "flax": write_flax,
    "tfjs": write_tfjs,
    **{f"pickle {protocol}": lambda folder, p=protocol: write_pickle(folder, p) for protocol in (0, 2, 4, 5)},
}


@pytest.mark.parametrize("format", WRITERS)
def test_the_file_and_its_folder_give_the_arrays(tmp_path, format):
    for path in (WRITERS[format](tmp_path), tmp_path):
        values = load_checkpoint_vars(path)
        assert list(values) == list(ARRAYS)
        assert_same(list(values.values()), list(ARRAYS.values()))


@pytest.mark.parametrize("format", WRITERS)
def test_mutated_files_give_values_or_our_error(tmp_path, format):
    path, chance = WRITERS[format](tmp_path), random.Random(0)
    sound, refusals = path.read_bytes(), 0
    for _ in range(150):
        data = bytearray(sound[: chance.choice([len(sound), len(sound), chance.randrange(len(sound))])] or b"\0")
        for _ in range(chance.randint(1, 3)):
            data[chance.choice([1, -1]) * chance.randrange(min(len(data), 200))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            load_checkpoint_vars(path)
        except SessInitError:
            refusals += 1
    assert refusals > 30


@pytest.mark.parametrize("format", ["onnx", "gguf", "flax", "pickle 4"])
def test_damage_in_a_large_file_is_found_without_reading_it(tmp_path, format, monkeypatch):
    path, counts = WRITERS[format](tmp_path), []
    sound, read_into = path.read_bytes(), File.read_into

    def counting(file, buffer, offset):
        counts.append(len(buffer))
        assert sum(counts) < 33 << 20 and len(counts) < 40_000
        read_into(file, buffer, offset)

    monkeypatch.setattr(File, "read_into", counting)
    for length in range(4, 200, 3):
        counts.clear()
        path.write_bytes(sound[:length] + b"\x10")
        os.truncate(path, 400 << 20)
        with pytest.raises(SessInitError):
            open_weights(path)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "BF16", "F16"])
def test_gguf_is_dequantised(tmp_path, kind):
    gguf = pytest.importorskip("gguf")
    path = write_gguf(tmp_path, kind)
    theirs = gguf.GGUFReader(path).tensors[0]
    assert_same(
        [load_checkpoint_vars(path)["fc/kernel"].astype("f4")], [gguf.dequantize(theirs.data, theirs.tensor_type)]
    )


def test_quantised_tfjs(tmp_path):
    (tmp_path / "shard").write_bytes(bytes([0, 2]))
    weight = {
        "name": "w",
        "shape": [2],
        "dtype": "float32",
        "quantization": {"dtype": "uint8", "scale": 0.5, "min": -1},
    }
    (tmp_path / "model.json").write_text(json.dumps({"weightsManifest": [{"paths": ["shard"], "weights": [weight]}]}))
    assert load_checkpoint_vars(tmp_path)["w"].tolist() == [-1, 0]


def test_tfjs_with_strings_as_a_browser_saves_it(tmp_path):
    (tmp_path / "m.weights.bin").write_bytes(b"\2\0\0\0hi\0\0\0\0" + ARRAYS["fc/bias"].tobytes())
    weights = [{"name": "text", "shape": [2], "dtype": "string"}, {"name": "w", "shape": [32], "dtype": "float32"}]
    manifest = [{"paths": ["./m.weights.bin"], "weights": weights}]
    (tmp_path / "model.json").write_text(json.dumps({"weightsManifest": manifest}))
    values = load_checkpoint_vars(tmp_path)
    assert values["text"].tolist() == [b"hi", b""]
    assert_same([values["w"]], [ARRAYS["fc/bias"]])


def test_a_pickle_of_jax_parameters_beside_settings(tmp_path):
    def call(module, name, *arguments):
        return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + b"tR"

    def pickled(value):
        return pickle.dumps(value, 3)[2:-1]

    kernel = ARRAYS["fc/kernel"].astype(ml_dtypes.bfloat16)
    array = call("jax._src.array", "_reconstruct_array", *map(pickled, (*kernel.__reduce__(), {"weak_type": False})))
    frozen = call("flax.core.frozen_dict", "FrozenDict", b"}" + pickled("w") + array + b"s")
    settings = pickled(argparse.Namespace(rate=0.1))
    (tmp_path / "m").write_bytes(b"\x80\x03}(" + pickled("params") + frozen + pickled("args") + settings + b"u.")
    report = SmartInit(tmp_path / "m").init(model := {"params/w": tf.Variable(noise(40, 32))})
    assert_same([model["params/w"].numpy()], [kernel.astype("float32")])
    assert "args (argparse.Namespace)" in report.notes[0]


def test_a_broken_package_is_blamed_and_not_the_file(tmp_path, monkeypatch):
    path = write_flax(tmp_path)
    (tmp_path / "msgpack.py").write_text("raise AttributeError('too old')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "msgpack")
    with pytest.raises(SessInitError, match="msgpack, which is installed but fails to import"):
        load_checkpoint_vars(path)


def test_external_data_stays_in_the_folder(tmp_path):
    path = write_onnx(tmp_path, external=True)
    path.write_bytes(path.read_bytes().replace(b"m.data", b"../m.d"))
    with pytest.raises(SessInitError, match="outside its folder"):
        load_checkpoint_vars(path)


def test_an_export_does_not_make_a_folder_ambiguous(tmp_path):
    write_pickle(tmp_path)
    save_checkpoint_vars({"w": 1.0}, tmp_path / "m.npz")
    assert list(load_checkpoint_vars(tmp_path)) == ["w"]


def test_flax_lists_are_listed(tmp_path):
    msgpack = pytest.importorskip("msgpack")
    (tmp_path / "m").write_bytes(msgpack.packb({"layers": [{"w": flax_array(v)} for v in ARRAYS.values()], "rate": 1}))
    values = load_checkpoint_vars(tmp_path / "m")
    assert list(values) == ["layers/0/w", "layers/1/w", "layers/2/w"]
    assert_same(list(values.values()), list(ARRAYS.values()))


@pytest.mark.parametrize("layout", ["flax", {"up/kernel": "flax"}, "tensorflow", {"up/kernel": "tensorflow"}])
def test_a_flax_transposed_convolution_needs_its_layout(tmp_path, keras, layout):
    msgpack = pytest.importorskip("msgpack")
    x, kernel, matrix = noise(2, 3, 3, 4), noise(2, 2, 4, 4), noise(4, 4)
    tree = {"up": {"kernel": flax_array(kernel)}, "fc": {"kernel": flax_array(matrix)}}
    (tmp_path / "m").write_bytes(msgpack.packb(tree))
    up = keras.layers.Conv2DTranspose(4, 2, 2, use_bias=False, name="up")
    model = keras.Sequential([keras.Input((3, 3, 4)), up, keras.layers.Dense(4, use_bias=False, name="fc")])
    with refused(model, "transpose_kernel"):
        SmartInit(tmp_path / "m").init(model)
    SmartInit(tmp_path / "m", layout=layout, strict=True).init(model)
    applied = kernel[::-1, ::-1] if "flax" in str(layout) else kernel.swapaxes(2, 3)
    assert_close(model(x), np.einsum("nijc,abco->niajbo", x, applied).reshape(2, 6, 6, 4) @ matrix, 1e-4)


def test_sharded_tf_model(tmp_path):
    index = {}
    for number, (name, value) in enumerate(ARRAYS.items()):
        index[f"tf_model/{name}:0"] = f"tf_model-{number}.h5"
        with h5py.File(tmp_path / f"tf_model-{number}.h5", "w") as file:
            file[f"{name}:0"], file.attrs["layer_names"] = value, [f"{name}:0".encode()]
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": index}))
    assert_same(list(load_checkpoint_vars(tmp_path).values()), list(ARRAYS.values()))


@pytest.mark.parametrize(
    ("content", "match"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "LFS"), (b"<html>", "HTML"), (b"<html>" + b" " * 9000, "HTML")],
    ids=["pointer", "page", "long page"],
)
def test_a_placeholder_for_any_shard_is_named(tmp_path, content, match):
    save_checkpoint_vars(ARRAYS, tmp_path / "m")
    save_checkpoint_vars({"a": 1.0}, tmp_path / "a.safetensors")
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}))
    tfjs = write_tfjs(tmp_path)
    for path, shard in (
        ("m", "m.data-00000-of-00001"),
        ("index.json", "b.safetensors"),
        (tfjs, "group1-shard2of2.bin"),
    ):
        (tmp_path / shard).write_bytes(content)
        with pytest.raises(SessInitError, match=match):
            load_checkpoint_vars(tmp_path / path)


def test_another_package_adds_a_format(tmp_path):
    example = shutil.copytree(ROOT / "examples/format_plugin", tmp_path / "source")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", example)
    (tmp_path / "m.txt").write_text("# text weights\nfc/bias 1.5 2.5\n")
    program = "import sys, sessinit; print(sessinit.load_checkpoint_vars(sys.argv[1])['fc/bias'].tolist())"
    result = python("-c", program, tmp_path / "m.txt", env={"PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}"})
    assert result.stdout.strip() == "[1.5, 2.5]"
