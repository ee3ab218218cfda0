"""One small model's weights in every format, each written by the format's own writer."""

import json

import numpy as np
import pytest
import tensorflow as tf

from sessinit.tests.helpers import KERASES, save_v1, session_of, v1
from sessinit.tests.models import stack

NAMES = ["a/kernel", "a/bias", "b/kernel", "b/bias"]
VALUES = {
    name: np.random.default_rng(i).random((3, 3) if "kernel" in name else 3, "f4") for i, name in enumerate(NAMES)
}


def keras_model(keras=None):
    model = stack(keras or next(iter(KERASES.values())), "a", "b")
    model.set_weights(list(VALUES.values()))
    return model


def object_checkpoint(folder):
    return tf.train.Checkpoint(model=keras_model()).write(str(folder / "m"))


def saved_model(folder):
    module = tf.Module()
    module.layers = {
        layer: {leaf: tf.Variable(VALUES[f"{layer}/{leaf}"], name=f"{layer}/{leaf}") for leaf in ("kernel", "bias")}
        for layer in "ab"
    }
    tf.saved_model.save(module, str(folder))
    return folder


def frozen(folder):
    with session_of(lambda: [tf.constant(value, name=name) for name, value in VALUES.items()]) as (
        session,
        _,
    ):
        v1.io.write_graph(session.graph_def, str(folder), "m", as_text=False)


def by_keras(name, method, generation=None, **options):
    def write(folder):
        keras = generation and (KERASES.get(generation) or pytest.skip(f"needs {generation}"))
        getattr(keras_model(keras), method)(str(folder / name), **options)
        return folder / name

    return write


def by_numpy(save, *arguments, **named):
    def write(folder):
        with open(folder / "m", "wb") as file:
            save(file, *arguments, **named)

    return write


def safetensors(path, values):
    pytest.importorskip("safetensors.numpy").save_file(values, path)


def torch_file(path, values, **options):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(value) for name, value in values.items()}, path, **options)


def sharded(write_shard):
    def write(folder):
        for layer in "ab":
            write_shard(folder / f"shard-{layer}", {name: value for name, value in VALUES.items() if name[0] == layer})
        (folder / "m").write_text(json.dumps({"weight_map": {name: f"shard-{name[0]}" for name in VALUES}}, indent=1))

    return write


# Each format's writer, and whether its values have a checksum.
FORMATS = {
    "checkpoint": (lambda folder: save_v1(folder / "m", VALUES), True),
    "object checkpoint": (object_checkpoint, True),
    "V1": (lambda folder: save_v1(folder / "m", VALUES, write_version=1), True),
    "SavedModel": (saved_model, True),
    "frozen": (frozen, False),
    "h5": (by_keras("m.h5", "save_weights", "keras2"), False),
    "weights.h5": (by_keras("m.weights.h5", "save_weights", "keras3"), False),
    "keras": (by_keras("m.keras", "save", "keras3"), True),
    "sharded keras": (by_keras("m.weights.json", "save_weights", "keras3", max_shard_size=50 / 2**30), False),
    "npz": (by_numpy(np.savez, **VALUES), True),
    "compressed npz": (by_numpy(np.savez_compressed, **VALUES), True),
    "npy": (by_numpy(np.save, VALUES), False),
    "safetensors": (lambda folder: safetensors(folder / "m", VALUES), False),
    "sharded safetensors": (sharded(safetensors), False),
    "torch": (lambda folder: torch_file(folder / "m", VALUES), True),
    "legacy torch": (
        lambda folder: torch_file(folder / "m", VALUES, _use_new_zipfile_serialization=False),
        False,
    ),
    "sharded torch": (sharded(torch_file), True),
}


def write(format, folder):
    folder.mkdir(exist_ok=True)
    return FORMATS[format][0](folder) or folder / "m"
