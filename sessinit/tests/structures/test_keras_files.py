"""Keras's own files and checkpoints, written here by each generation and loaded into each."""

import json
import zipfile

import h5py
import numpy as np
import pytest

from sessinit import SessInitError, SmartInit, open_weights
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, save_as, values_of
from sessinit.tests.models import stack

X = noise(2, 3)


@pytest.mark.parametrize("how", ["h5", "weights.h5", "keras", "checkpoint", "export"])
@pytest.mark.parametrize("kind", models.BUILDERS)
def test_between_generations(kind, how, writer, keras, tmp_path):
    build, given = models.BUILDERS[kind]
    if kind.startswith("subclassed") and how == "checkpoint" and hasattr(writer, "ops"):
        pytest.skip("Keras 3 leaves layers in lists out of a checkpoint; see test_object_checkpoints")
    if how == "export" and not hasattr(writer, "ops") and kind not in ("sequential", "subclassed"):
        pytest.skip("Keras 2 takes half a minute to export recurrent layers")
    saved = randomise(build(writer))
    for layer in saved.layers:
        getattr(layer, "finalize_state", list)()
    model = build(keras)
    report = SmartInit(save_as(saved, writer, how, tmp_path), strict=True).init(model)
    assert_close(model(given), saved(given))
    assert not report.warnings and set(report.unused) <= report.training_state


@pytest.mark.parametrize("how", ["h5", "weights.h5", "keras", "checkpoint"])
class TestChangedModels:
    def skip_without_names(self, how, writer):
        if how == "weights.h5" and not hasattr(writer, "ops"):
            pytest.skip("this file stores no layer names")

    def test_chosen_names_win_over_position(self, how, writer, keras, tmp_path):
        self.skip_without_names(how, writer)
        saved, model = randomise(stack(writer, "a", "b", "c")), stack(keras, "c", "new", "a")
        report = SmartInit(save_as(saved, writer, how, tmp_path)).init(model)
        for name in "ac":
            assert_same(values_of(model.get_layer(name)), values_of(saved.get_layer(name)))
        assert report.missing == ["new/kernel", "new/bias"] and len(report.unused) == 2

    def test_a_layer_without_weights_changes_nothing(self, how, writer, keras, tmp_path):
        saved = randomise(stack(writer, None, None, None))
        model = stack(keras, None, keras.layers.Dropout(0.5), None, None)
        SmartInit(save_as(saved, writer, how, tmp_path), strict=True).init(model)
        assert_close(model(X), saved(X))

    def test_a_removed_unnamed_layer_is_a_doubt(self, how, writer, keras, tmp_path):
        model = stack(keras, None, None)
        with refused(model, "cannot tell which"):
            SmartInit(save_as(stack(writer, None, None, None), writer, how, tmp_path)).init(model)

    def test_shapes_may_settle_the_doubt(self, how, writer, keras, tmp_path):
        saved, model = randomise(stack(writer, None, None, writer.layers.Dense(7))), stack(keras, None, None)
        SmartInit(save_as(saved, writer, how, tmp_path), strict=True).init(model)
        assert_same(values_of(model), values_of(saved)[:4])

    def test_a_head_of_another_width(self, how, writer, keras, tmp_path):
        saved = randomise(stack(writer, "body", writer.layers.Dense(7, name="head")))
        model = stack(keras, "body", keras.layers.Dense(2, name="head"))
        path = save_as(saved, writer, how, tmp_path)
        with refused(model, r'(?s)\(3, 7\) does not fit \(3, 2\).*ignore="head/\*"'):
            SmartInit(path).init(model)
        report = SmartInit(path, ignore="head/*", strict=True).init(model)
        assert set(report.skipped) == {"head/kernel", "head/bias"}
        assert_same(values_of(model)[:2], values_of(saved)[:2])

    def test_a_renamed_layer(self, how, writer, keras, tmp_path):
        self.skip_without_names(how, writer)
        saved, model = randomise(stack(writer, "a", "old")), stack(keras, "a", "new")
        path = save_as(saved, writer, how, tmp_path)
        assert SmartInit(path).plan(model).hints[0].options == {"rename": {"^old/": "new/"}}
        SmartInit(path, rename={"^old/": "new/"}, strict=True).init(model)
        assert_close(model(X), saved(X))

    def test_a_backbone_into_a_classifier_and_back(self, how, writer, keras, tmp_path):
        saved = randomise(stack(writer, None, None))
        model = stack(keras, stack(keras, None, None, name="backbone"), keras.layers.Dense(5, name="head"))
        report = SmartInit(save_as(saved, writer, how, tmp_path), prefix="backbone").init(model)
        assert_close(model.layers[0](X), saved(X))
        assert report.missing == ["head/kernel", "head/bias"]
        backbone = stack(writer, None, None)
        SmartInit(save_as(model, keras, how, tmp_path), strict=True).init(backbone)
        assert_close(backbone(X), saved(X))


@pytest.mark.parametrize("how", ["h5", "keras"])
def test_no_name_in_common_is_refused(how, writer, keras, tmp_path):
    model = stack(keras, "c", "d")
    with refused(model, "nothing matches"):
        SmartInit(save_as(stack(writer, "a", "b"), writer, how, tmp_path)).init(model)


def test_positional_variables_must_agree_in_number(writer, keras, tmp_path):
    path = save_as(stack(writer, writer.layers.BatchNormalization(scale=False)), writer, "weights.h5", tmp_path)
    model = stack(keras, keras.layers.BatchNormalization())
    with refused(model, "by position only"):
        SmartInit(path).init(model)


def packing_layer(keras):
    class Packed(keras.layers.Layer):
        offset = 0.0

        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(3, 3))

        def call(self, x):
            return x @ self.w + self.offset

        def save_own_variables(self, store):
            store["packed"], store["offset"] = self.w.numpy().T * 2, np.float32(self.offset)

        def load_own_variables(self, store):
            self.offset = float(store["offset"][...])
            self.w.assign(np.array(store["packed"]).T / 2)

    return Packed(name="packed")


def test_load_own_variables(writer, keras, tmp_path):
    saved = randomise(stack(writer, packing_layer(writer), "fc"))
    saved.layers[0].offset = 0.25
    path = save_as(saved, writer, "weights.h5", tmp_path)
    narrow = stack(keras, packing_layer(keras), keras.layers.Dense(1, name="fc"))
    with refused(narrow, "does not fit"):
        SmartInit(path).init(narrow)
    assert narrow.layers[0].offset == 0
    model = stack(keras, packing_layer(keras), "fc")
    SmartInit(path, strict=True).init(model)
    assert_close(model(X), saved(X))


def test_lora_starts_from_the_loaded_kernel(keras3, tmp_path):
    saved, model = randomise(stack(keras3, "fc")), stack(keras3, "fc")
    model.layers[0].enable_lora(2)
    SmartInit(save_as(saved, keras3, "weights.h5", tmp_path)).init(randomise(model))
    assert_close(model(X), saved(X))


def test_sharded(keras3, keras, tmp_path):
    saved, model = randomise(models.sequential(keras3)), models.sequential(keras)
    saved.save_weights(tmp_path / "m.weights.json", max_shard_size=1700 / 2**30)
    SmartInit(tmp_path, strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


def test_windows_separators(keras, tmp_path):
    model, arrays = stack(keras, None, None), [noise(3, 3), noise(3), noise(3, 3), noise(3)]
    with h5py.File(tmp_path / "m", "w") as file:
        for index, array in enumerate(arrays):
            file[f"layers\\{('dense', 'dense_1')[index // 2]}/vars/{index % 2}"] = array
    SmartInit(tmp_path / "m", strict=True).init(model)
    assert_same(values_of(model), arrays)


def test_split_attributes_and_keras_1_names(keras, tmp_path):
    model, arrays = stack(keras, "a", "b"), [noise(3, 3), noise(3), noise(3, 3), noise(3)]
    with h5py.File(tmp_path / "old.keras", "w") as file:
        for index, layer in enumerate("ab"):
            file.attrs[f"layer_names{index}"] = [layer.encode()]
            for part, leaf in enumerate("Wb"):
                file.create_dataset(f"{layer}/{layer}_{leaf}_1:0", data=arrays[2 * index + part], compression="gzip")
                file[layer].attrs[f"weight_names{part}"] = [f"{layer}_{leaf}_1:0".encode()]
    SmartInit(tmp_path / "old.keras", strict=True).init(model)
    assert_same(values_of(model), arrays)


def test_a_recompressed_archive(keras, tmp_path):
    saved, model = randomise(stack(keras, "a")), stack(keras, "a")
    with (
        zipfile.ZipFile(save_as(saved, keras, "keras", tmp_path)) as old,
        zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        assert json.loads(old.read("config.json"))
        for name in old.namelist():
            new.writestr(name, old.read(name))
    SmartInit(tmp_path / "new", strict=True).init(model)
    assert_close(model(X), saved(X))


@pytest.mark.parametrize("kind", ["link", "virtual", "storage"])
def test_hdf5_may_not_point_outside(kind, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["w"] = noise(4)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(tmp_path / "other.h5", "w")
        elif kind == "storage":
            file.create_dataset("w", (4,), "f4", external=[(str(tmp_path / "other.h5"), 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "w", (4,))
            file.create_virtual_dataset("w", layout)
    with pytest.raises(SessInitError, match="outside the file"):
        open_weights(tmp_path / "m.h5")


@pytest.mark.parametrize("application", ["ResNet50", "MobileNetV2"])
def test_applications_there_and_back(application, keras2, keras3, tmp_path):
    old, new = (getattr(k.applications, application)(weights=None, input_shape=(32, 32, 3)) for k in (keras2, keras3))
    images = noise(1, 32, 32, 3)

    def scramble(model):
        for weight in model.weights:
            kernel = len(weight.shape) > 1
            weight.assign((noise(*weight.shape) - 0.5 * kernel) / np.prod(weight.shape[:-1], dtype="f4") ** 0.5)

    for how in ("h5", "weights.h5", "checkpoint"):
        for keras, saved, model in ((keras2, old, new), (keras3, new, old)):
            scramble(saved)
            SmartInit(save_as(saved, keras, how, tmp_path), strict=True).init(model)
            for layer in saved.layers[1:]:
                if layer.weights:
                    assert_same(values_of(model.get_layer(layer.name)), values_of(layer))
            assert_close(model(images), saved(images), 1e-4)
