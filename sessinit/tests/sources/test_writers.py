"""What is written, and what is refused because no format would record it."""

import pytest

from sessinit import SessInitError, SmartInit, average, export, open_weights, save_checkpoint_vars
from sessinit.tests.helpers import KERASES, assert_same, noise, refused


@pytest.mark.parametrize("name", ["m.gguf", "m.msgpack", "m.PKL", "m.tflite", "m.tar.gz"])
def test_a_suffix_that_is_not_written_is_refused(tmp_path, name):
    with pytest.raises(SessInitError, match="does not write"):
        save_checkpoint_vars({"w": noise(3)}, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.npz", "m.ckpt"])
def test_overwriting_keeps_the_mode(tmp_path, name):
    save_checkpoint_vars({"w": noise(3)}, tmp_path / name)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    save_checkpoint_vars({"w": 1.0}, tmp_path / name)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_layout_that_only_a_graph_shows_is_not_dropped(tmp_path):
    onnx = pytest.importorskip("onnx")
    kernel, path = noise(4, 4), tmp_path / "m.onnx"
    node = onnx.helper.make_node("Gemm", ["x", "fc/kernel"], ["y"], transB=1)
    graph = onnx.helper.make_graph([node], "g", [], [], [onnx.numpy_helper.from_array(kernel, "fc/kernel")])
    onnx.save(onnx.helper.make_model(graph), path)
    with open_weights(path) as weights:
        with pytest.raises(SessInitError, match="only this file shows the layout of fc/kernel"):
            save_checkpoint_vars(weights, tmp_path / "out.safetensors")
        save_checkpoint_vars(dict(weights), tmp_path / "out.safetensors")
    with open_weights(tmp_path / "out.safetensors") as weights:
        assert_same([weights["fc/kernel"]], [kernel])


def test_a_saved_average_keeps_flax_s_layout(tmp_path):
    path, keras = str(tmp_path / "m.safetensors"), next(iter(KERASES.values()))
    pytest.importorskip("safetensors.numpy").save_file({"up/kernel": noise(3, 4, 4)}, path, {"format": "flax"})
    save_checkpoint_vars(average([path, path]), tmp_path / "soup.safetensors")
    model = keras.Sequential([keras.Input((5, 4)), keras.layers.Conv1DTranspose(4, 3, use_bias=False, name="up")])
    with refused(model, "Flax transposed convolution"):
        SmartInit(tmp_path / "soup.safetensors").init(model)


def test_an_export_by_a_mapping_keeps_flax_s_layout(keras, tmp_path):
    path, exported = tmp_path / "m.safetensors", tmp_path / "exported.safetensors"
    pytest.importorskip("safetensors.numpy").save_file({"up/kernel": noise(3, 4, 4)}, path, {"format": "flax"})
    model = keras.Sequential([keras.Input((5, 4)), keras.layers.Conv1DTranspose(4, 3, use_bias=False, name="up")])
    export(model, exported, mapping=SmartInit(path, layout="flax").init(model).mapping)
    with refused(model, "Flax"):
        SmartInit(exported).init(model)
