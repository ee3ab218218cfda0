"""convert keeps a layout, applies it, or refuses."""

import pytest

from sessinit import SmartInit
from sessinit.cli.main import main
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_same,
    noise,
    refused,
    values_of,
)


def test_convert_records_a_layout_or_refuses(keras, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"fc.weight": (weight := torch.tensor(noise(3, 3)))}, "m.pt")
    rules = ["--rename", r"\.weight", "/kernel"]
    assert main(["convert", "m.pt", "m.npz", *rules]) == 2
    assert main(["convert", "m.pt", "m.npz"]) == main(["convert", "m.pt", "m.safetensors", *rules]) == 0
    SmartInit("m.safetensors").init(model := models.stack(keras, "fc"))
    assert_same(values_of(model)[:1], [weight.T])
    with refused(model, "states no layout"):
        SmartInit("m.npz", rename={r"\.weight": "/kernel"}).init(model)


def test_convert_applies_the_layout_of_a_graph(keras, tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    stored, node = {"a.weight": noise(3, 3), "b.weight": noise(3, 3)}, onnx.helper.make_node
    nodes = [node("MatMul", ["x", "a.weight"], ["h"]), node("Gemm", ["h", "b.weight"], ["y"], transB=1)]
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in stored.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "graph", [], [], tensors)), "m.onnx")
    assert main(["convert", "m.onnx", "m.safetensors"]) == 0
    SmartInit("m.safetensors").init(model := models.stack(keras, "a", "b"))
    assert_same(values_of(model)[::2], [stored["a.weight"], stored["b.weight"].T])


def test_convert_records_that_a_kernel_is_flaxs(keras, tmp_path, monkeypatch):
    msgpack, kernel = pytest.importorskip("msgpack"), noise(2, 3, 3)
    monkeypatch.chdir(tmp_path)
    array = msgpack.ExtType(1, msgpack.packb((kernel.shape, "float32", kernel.tobytes())))
    (tmp_path / "m.msgpack").write_bytes(msgpack.packb({"up": {"kernel": array}}))
    assert [main(["convert", "m.msgpack", name]) for name in ("m.npz", "m.safetensors")] == [2, 0]
    with refused(
        model := keras.Sequential([keras.Input((4, 3)), keras.layers.Conv1DTranspose(3, 2, name="up")]), "Flax"
    ):
        SmartInit("m.safetensors").init(model)
