"""The mean of several sources, and the sources that have none."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, average, load_checkpoint_vars, save_checkpoint_vars
from sessinit.cli.main import main
from sessinit.tests import models
from sessinit.tests.helpers import (
    KERASES,
    assert_close,
    assert_same,
    noise,
    randomise,
    refused,
    save_as,
    values_of,
)


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras", ""])
def test_an_average_loads_wherever_its_files_would(keras, tmp_path, suffix):
    saved, paths = [randomise(models.nested(keras, named=False)) for _ in range(3)], []
    for number, model in enumerate(saved):
        paths.append(str(tmp_path / f"{number}{suffix}"))
        {".keras": model.save, "": tf.train.Checkpoint(model=model).write}.get(suffix, model.save_weights)(paths[-1])
    SmartInit(average(paths, [1, 2, 5]), strict=True).init(model := models.nested(keras, named=False))
    means = [np.average(values, 0, [1, 2, 5]).astype("f4") for values in zip(*map(values_of, saved), strict=True)]
    assert_same(values_of(model), means)


def test_an_average_is_summed_wide_and_takes_counters_from_the_last():
    sources = [{"w": np.float16([6e4, n]), "global_step": np.float32(n), "ids": np.int32([n])} for n in (1, 3)]
    assert {name: value.tolist() for name, value in average(sources).items()} == {
        "w": [6e4, 2],
        "global_step": 3,
        "ids": [3],
    }


def test_convert_averages_large_tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = noise(2500, 1000), noise(2500, 1000)
    save_checkpoint_vars({"w": first}, "a.npz")
    save_checkpoint_vars({"w": second}, "b.safetensors")
    assert main(["convert", "a.npz", "b.safetensors", "c.npz"]) == 2
    assert main(["convert", "--average", "a.npz", "b.safetensors", "a.npz", "--overwrite"]) == 0
    assert_same([load_checkpoint_vars("a.npz")["w"]], [((first.astype("f8") + second) / 2).astype("f4")])


@pytest.mark.parametrize(
    ("other", "weights", "match"),
    [
        ({"v": noise(2)}, None, "'w' is float32 .* and absent"),
        ({"w": noise(3)}, None, r"\(2,\) and float32 \(3,\)"),
        ({"w": noise(2, dtype="f2")}, None, "float16"),
        ({"w": noise(2)}, [1], "2 sources and 1 weights"),
        ({"w": noise(2)}, [0, 0], "not all zero"),
    ],
)
def test_unlike_sources_are_named(other, weights, match):
    with pytest.raises(SessInitError, match=match):
        average([{"w": noise(2)}, other], weights)


@pytest.mark.parametrize("how", ["live", "h5", "flat"])
def test_an_average_takes_automatic_names_as_counters(keras, tmp_path, how):
    saved = sources = [randomise(models.stack(keras, *[None] * 3)) for _ in range(2)]
    if how == "flat":
        sources = [
            {f"{layer.name}/{leaf}": getattr(layer, leaf).numpy() for layer in m.layers for leaf in ("kernel", "bias")}
            for m in saved
        ]
    elif how == "h5":
        folders = [tmp_path / name for name in "ab"]
        sources = [folder.mkdir() or save_as(m, keras, how, folder) for m, folder in zip(saved, folders, strict=True)]
    SmartInit(average(sources), strict=True).init(model := models.stack(keras, *[None] * 3))
    assert_close(values_of(model)[2], (values_of(saved[0])[2] + values_of(saved[1])[2]) / 2)


def test_an_average_pairs_chosen_names_wherever_they_stand(keras, tmp_path):
    first, second = (randomise(models.stack(keras, *names)) for names in (("h_1", "h_2"), ("h_2", "h_1")))
    first.save(tmp_path / "a.keras")
    second.save(tmp_path / "b.keras")
    SmartInit(average([tmp_path / "a.keras", tmp_path / "b.keras"])).init(model := models.stack(keras, "h_1", "h_2"))
    assert_close(values_of(model)[0], (values_of(first)[0] + values_of(second)[2]) / 2)


def test_an_average_never_crosses_vocabularies(tmp_path):
    def saved(name, *words):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert(words, tf.range(len(words), dtype=tf.int64))
        return tf.train.Checkpoint(table=table, rows=tf.Variable(noise(2, 2))).write(str(tmp_path / name))

    assert len(average([saved("a", "x", "y"), saved("b", "x", "y")])) == 4
    with pytest.raises(SessInitError, match="vocabularies"):
        average([saved("a", "x", "y"), saved("b", "y", "x")])


def test_an_average_knows_the_automatic_names_of_the_programs_own_layers(keras, tmp_path):
    class OwnDense(keras.layers.Dense): ...

    def make():
        both_ways = keras.layers.Bidirectional(keras.layers.SimpleRNN(2))
        return randomise(keras.Sequential([keras.Input((2, 3)), OwnDense(3), OwnDense(3), both_ways]))

    saved, folders = [make(), make()], [tmp_path / name for name in "ab"]
    paths = [folder.mkdir() or save_as(m, keras, "h5", folder) for m, folder in zip(saved, folders, strict=True)]
    for sources in (paths, saved):
        SmartInit(average(sources), strict=True).init(model := make())
        assert_close(values_of(model)[2], (values_of(saved[0])[2] + values_of(saved[1])[2]) / 2)


def test_an_average_takes_attributes_as_chosen():
    def holder(*names):
        return tf.train.Checkpoint(**{name: tf.train.Checkpoint(w=tf.Variable(noise(2))) for name in names})

    with pytest.raises(SessInitError, match="dense_1"):
        average([holder("dense_1", "dense_2"), holder("dense_2", "dense_3")])


def state(torch, change, seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(6, 6), "head": torch.nn.Linear(6, 2)})
    change(model["fc"])
    return model.state_dict()


@pytest.mark.parametrize("scheme", ["pruning", "hook", "parametrisation"])
def test_masks_and_spectral_vectors_have_no_mean(scheme):
    torch, prune = pytest.importorskip("torch"), pytest.importorskip("torch.nn.utils.prune")
    change = {
        "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        "hook": torch.nn.utils.spectral_norm,
        "parametrisation": torch.nn.utils.parametrizations.spectral_norm,
    }[scheme]
    keras = next(iter(KERASES.values()))
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6, name="fc"), keras.layers.Dense(2, name="head")])
    first, second = state(torch, change, 0), state(torch, change, 1)
    with refused(model, "pruning mask|spectral norm's vector"):
        SmartInit(average([first, second])).init(model)
    SmartInit(average([first, second]), ignore="fc").init(model)
    np.testing.assert_allclose(model.get_weights()[2].T, (first["head.weight"] + second["head.weight"]) / 2, 1e-6)
    SmartInit(first).init(model)
    kernel = model.get_weights()[0]
    SmartInit(average([first, first]), strict=True).init(model)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def test_packed_codes_have_no_mean():
    packed = {"fc.weight": np.ones((8, 1), "uint8"), "fc.weight.absmax": np.ones(1, "float32")}
    with pytest.raises(SessInitError, match="quantised codes"):
        average([packed, packed])
