"""Real files from real writers. SESSINIT_CORPUS names the folder that holds manifest.json."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, get_checkpoint_path, open_weights
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, session_of

CORPUS = Path(os.environ.get("SESSINIT_CORPUS", ""))
CASES = json.loads((CORPUS / "manifest.json").read_text()) if os.environ.get("SESSINIT_CORPUS") else []


def cases(*starts):
    """The cases whose model's description starts in one of these ways; without any, all of them."""
    chosen = [case for case in CASES if not starts or ("io" in case and case["model"].startswith(starts))]
    return pytest.mark.parametrize("case", chosen, ids=[case["case"] for case in chosen])


def io_of(case):
    with np.load(CORPUS / case["io"]) as io:
        return io["input"], io["output"]


def sha(array):
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()


@cases()
def test_opens_with_the_manifests_values(case):
    with open_weights(CORPUS / case["path"]) as weights:
        assert set(weights) == set(case["tensors"])
        for name, expected in case["tensors"].items():
            value = weights[name]
            assert list(value.shape) == expected["shape"]
            if expected["sha256"]:
                assert (value.dtype.name, sha(value)) == (expected["dtype"].lstrip("q"), expected["sha256"])
    if "resolves_to" in case:
        assert get_checkpoint_path(CORPUS / case["path"]) == str(CORPUS / case["resolves_to"])


@cases("Graph mode")
@pytest.mark.parametrize("use_resource", [True, False])
def test_reproduces_in_a_session(case, use_resource):
    given, expected = io_of(case)
    with session_of(lambda: models.graph_convnet(use_resource)) as (session, (images, output)):
        SmartInit(CORPUS / case["path"], strict=True).init(session)
        assert_close(session.run(output, {images: given}), expected)


@cases("Graph mode")
def test_tf1_checkpoint_into_keras(case, keras):
    L = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            L.Conv2D(4, 3, padding="same", name="conv0"),
            L.BatchNormalization(epsilon=1e-5, name="bn"),
            *(L.ReLU(), L.MaxPooling2D(2), L.Flatten()),
            L.Dense(6, activation="relu", name="fc0"),
            L.Dense(6, name="linear"),
        ]
    )
    rename = {"/W$": "/kernel", "/b$": "/bias", "^conv0/bn": "bn", r"(\w+)/EMA$": r"moving_\1"}
    SmartInit(CORPUS / case["path"], rename=rename, strict=True).init(model)
    given, expected = io_of(case)
    assert_close(model(given), expected)


def keras_model(case, keras, build=True):
    description = case["model"]
    if description.startswith("class Block"):
        return models.subclassed(keras, build)
    if description.startswith("Functional"):
        return models.nested(keras)
    if "12 x Dense" in description:
        return models.stack(keras, *[None] * 12)
    if "bfloat16" in description:
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, dtype="bfloat16", name="fc")])
    return models.sequential(keras)


@cases("Sequential", "Functional", "class Block")
def test_reproduces_in_keras(case, keras):
    model = keras_model(case, keras)
    report = SmartInit(CORPUS / case["path"]).init(model)
    if not case.get("io_reproducible", True):
        assert report.missing == ["scale"]
        return
    given, expected = io_of(case)
    assert not report.missing and not report.warnings
    assert_close(tf.cast(model(given), tf.float32), expected, 1e-2 if "bfloat16" in case["model"] else 1e-5)


@cases("class Block")
@pytest.mark.parametrize("traced", [False, True])
def test_reproduces_on_the_first_call(case, keras, traced):
    model = keras_model(case, keras, build=False)
    given, expected = io_of(case)
    with SmartInit(CORPUS / case["path"]).deferred(model) as report:
        output = (tf.function(model) if traced else model)(tf.constant(given))
    if case.get("io_reproducible", True):
        assert_close(output, expected)
    assert len(report.loaded) == 12 + case.get("io_reproducible", True)


@cases("snt.Module")
def test_reproduces_in_sonnet(case, snt):
    given, expected = io_of(case)
    model = models.sonnet_net(snt)
    with SmartInit(CORPUS / case["path"], strict=True).deferred(model):
        assert_close(model(given), expected)


@cases("nn.Module: features")
def test_torch_convnet_reproduces(case, keras):
    L = keras.layers

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            convolution, norm = L.Conv2D(4, 3, padding="same"), L.BatchNormalization(epsilon=1e-5)
            self.features = keras.Sequential([convolution, norm, L.ReLU(), L.MaxPooling2D(2)])
            self.fc1, self.fc2 = L.Dense(4, activation="tanh"), L.Dense(2)

        def call(self, x):
            return self.fc2(self.fc1(tf.reduce_mean(self.features(x), (1, 2))))

    given, expected = io_of(case)
    model, images = Net(), given.transpose(0, 2, 3, 1)
    model(images)
    report = SmartInit(CORPUS / case["path"], strict=True).init(model)
    assert set(report.unused) <= report.training_state
    assert_close(model(images), expected, 3e-2 if "bfloat16" in case["model"] else 1e-5)


@cases("nn.Module: lstm")
def test_torch_rnn_reproduces(case, keras):
    layers = [
        keras.layers.LSTM(3, return_sequences=True, name="lstm"),
        keras.layers.GRU(3, return_sequences=True, name="gru"),
    ]
    model = keras.Sequential([keras.Input((5, 3)), *layers])
    SmartInit(CORPUS / case["path"], strict=True).init(model)
    given, expected = io_of(case)
    assert_close(model(given), expected)


@cases("nn.Module: embed")
def test_torch_tied_weights_reproduce(case, keras):
    L = keras.layers
    layers = [
        L.Embedding(11, 4, name="embed"),
        L.LayerNormalization(epsilon=1e-5, name="norm"),
        L.Dense(11, use_bias=False, name="head"),
    ]
    model = keras.Sequential([keras.Input((5,), dtype="int64"), *layers])
    SmartInit(CORPUS / case["path"], strict=True, layout="torch").init(model)
    given, expected = io_of(case)
    assert_close(model(given), expected)
