"""LoRA factors in files that record their alpha. The model then computes what the saved one did, whatever its own."""

import re

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SessInitError, SmartInit, average, export
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, values_of

IDS, X = np.arange(6, dtype="int32").reshape(2, 3), noise(2, 3)


def network(keras, alpha=None):
    """Two nested layers have one name, and each layer has another alpha."""
    layers = keras.layers
    adapted = [
        layers.Embedding(7, 4, name="table"),
        layers.Conv1D(4, 2, name="conv"),
        layers.EinsumDense("abc,cde->abde", (None, 2, 3), name="heads"),
        layers.Dense(3, name="fc"),
        layers.Dense(3, name="fc"),
    ]
    blocks = [keras.Sequential([layer], name=name) for layer, name in zip(adapted[3:], ("one", "two"), strict=True)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *adapted[:3], *blocks])
    if alpha:
        for number, layer in enumerate(adapted):
            layer.enable_lora(3, lora_alpha=alpha + number)
    return randomise(model)


def dense(keras, alpha, mode=None):
    model = randomise(keras.Model(inputs := keras.Input((3,)), keras.layers.Dense(3, "tanh", name="fc")(inputs)))
    if mode:
        model.quantize(mode)
    model.layers[1].enable_lora(2, lora_alpha=alpha)
    model.layers[1].lora_kernel_b.assign(noise(2, 3))
    return model


SAVE = {
    "m.h5": lambda model, path: model.save(path),
    "export": lambda model, path: model.export(path, verbose=False),
    "saved model": tf.saved_model.save,
}


@pytest.mark.parametrize("name", SAVE)
def test_factors_are_copied_if_the_alpha_is_the_same_and_else_merged(keras3, tmp_path, name):
    tuned, path = network(keras3, 4), str(tmp_path / name)
    expected = np.array(tuned(IDS))
    SAVE[name](tuned, path)
    SmartInit(path, strict=True).init(model := network(keras3, 4))
    assert_same(values_of(model), values_of(tuned))
    for model in (network(keras3, 1), network(keras3)):
        SmartInit(path).init(model)
        assert_close(model(IDS), expected)


@pytest.mark.parametrize("name", ["m.h5", "export"])
def test_a_quantised_layer_takes_only_its_own_alpha(keras3, tmp_path, name):
    tuned, path = dense(keras3, 6, "int8"), str(tmp_path / name)
    tuned(X)
    SAVE[name](tuned, path)
    SmartInit(path, strict=True).init(model := dense(keras3, 6, "int8"))
    assert_same(values_of(model), values_of(tuned))
    with refused(model := dense(keras3, 2, "int8"), "LoRA factors cannot be merged"):
        SmartInit(path).init(model)


def test_a_quantised_einsum_layer_records_its_alpha(keras3, tmp_path):
    def heads(alpha):
        layer = keras3.layers.EinsumDense("ab,bcd->acd", (2, 4), name="heads")
        model = randomise(keras3.Model(inputs := keras3.Input((3,)), layer(inputs)))
        model.quantize("int8")
        layer.enable_lora(2, lora_alpha=alpha)
        return model

    heads(6).export(path := str(tmp_path / "export"), verbose=False)
    with refused(model := heads(2), "LoRA factors cannot be merged"):
        SmartInit(path).init(model)


@pytest.mark.parametrize(
    "names, product",
    [
        (("q_lora_a", "q_lora_b"), lambda a, b: tf.tanh(a) @ b),
        (("lora_kernel_a", "lora_kernel_b"), lambda a, b: tf.transpose(a @ b)),
        (("lora_kernel_a", "lora_kernel_b"), lambda a, b: tf.matmul(a, b, transpose_a=True)),
        (("lora_kernel_a", "lora_kernel_b"), lambda a, b: tf.einsum("or,ri->io", a, b)),
    ],
)
def test_factors_that_are_not_used_as_keras_does_are_refused(tmp_path, names, product):
    tuned, model = tf.Module(), tf.Module()
    for name in ("kernel", *names):
        setattr(tuned, name, tf.Variable(noise(3, 3), name=name))
    a, b = (getattr(tuned, name) for name in names)
    tuned.call = tf.function(lambda x: x @ (tuned.kernel + 2.0 * product(a, b)), [tf.TensorSpec([None, 3])])
    tf.saved_model.save(tuned, str(tmp_path))
    model.kernel = tf.Variable(noise(3, 3), name="kernel")
    with refused(model, "LoRA factors beside the weights"):
        SmartInit(tmp_path).init(model)


OWN_NAMES = [("w", "lora_a", "lora_b"), ("W", "LoRA_A", "LoRA_B"), ("kernel", "q_lora_down", "q_lora_up")]


@pytest.mark.parametrize("names", OWN_NAMES)
def test_a_users_own_factors_are_merged_as_the_graph_shows(tmp_path, names):
    tuned, model, x = tf.Module(), tf.Module(), noise(2, 3)
    base, a, b = (tf.Variable(noise(3, 3), name=name) for name in names)
    for name, variable in zip(names, (base, a, b), strict=True):
        setattr(tuned, name, variable)
    tuned.call = tf.function(lambda x: x @ (base + 2.0 * (a @ b)), [tf.TensorSpec([None, 3])])
    tf.saved_model.save(tuned, str(tmp_path))
    setattr(model, names[0], weight := tf.Variable(noise(3, 3), name=names[0]))
    SmartInit(tmp_path).init(model)
    assert_close(x @ weight, tuned.call(x))


@pytest.mark.parametrize("names", [*OWN_NAMES, ("base/kernel", "loraA", "loraB"), ("w", "lora/a", "lora/b")])
def test_a_users_own_factors_without_a_graph_are_refused(names):
    stored = {f"q/{name}": noise(3, 3) for name in names}
    model = {(base := f"q/{names[0]}"): tf.Variable(noise(3, 3))}
    with refused(model, "LoRA factors beside the weights of q,") as caught:
        SmartInit(stored).init(model)
    SmartInit(stored, ignore=re.search('ignore="(.*?)"', str(caught.value))[1]).init(model)
    assert_close(model[base], stored[base])


@pytest.mark.parametrize("other", ["lora_model/up/kernel", "lora_data", "flora_a", "k/lora_a"])
def test_other_names_with_lora_in_them_are_only_unused(other):
    report = SmartInit({"q/w": noise(3, 3), other: noise(3, 3)}).init({"q/w": tf.Variable(noise(3, 3))})
    assert list(report.unused) == [other]


@pytest.mark.parametrize("options", [{"ignore": "*/kernel"}, {"only": "*lora*"}])
def test_factors_load_without_their_weight_only_with_the_same_alpha(keras3, tmp_path, options):
    (tuned := dense(keras3, 6)).save(tmp_path / "m.h5")
    SmartInit(tmp_path / "m.h5", **options).init(model := dense(keras3, 6))
    assert_close(model.layers[1].lora_kernel_b, tuned.layers[1].lora_kernel_b)
    with refused(model := dense(keras3, 2), "another rank or alpha.*fc/kernel.*rank 2, alpha 6"):
        SmartInit(tmp_path / "m.h5", **options).init(model)


def test_plain_variables_take_the_factors_as_they_are(keras3, tmp_path):
    (tuned := dense(keras3, 6)).save(tmp_path / "m.h5")
    for source in (tuned, tmp_path / "m.h5"):
        model = dense(keras3, 6)
        SmartInit(source, strict=True).init({f"fc/{weight.name}": weight for weight in model.weights})
        assert_same(values_of(model), values_of(tuned))


def test_restoring_on_creation_takes_only_the_same_alpha(keras3, tmp_path):
    def first_output(tuned):
        tuned.save(tmp_path / "m.h5")
        model = keras3.Sequential([keras3.layers.Dense(3, "tanh", lora_rank=2, name="fc")])  # its alpha is its rank
        with SmartInit(tmp_path / "m.h5").deferred(model):
            return model(X)

    assert_close(first_output(tuned := dense(keras3, 2)), tuned(X))
    with pytest.raises(SessInitError, match="build it first"):
        first_output(dense(keras3, 6))


def test_factors_of_different_alphas_have_no_mean(keras3):
    average([dense(keras3, 6), dense(keras3, 6)])
    with pytest.raises(SessInitError, match="different alphas"):
        average([dense(keras3, 6), dense(keras3, 2)])


def test_a_runs_save_records_the_alpha(keras3, tmp_path):
    (tuned := dense(keras3, 6)).compile("adam", "mse")
    AutoResume(tmp_path).fit(tuned, X, noise(2, 3), epochs=2, verbose=0)
    plain = keras3.Model(inputs := keras3.Input((3,)), keras3.layers.Dense(3, "tanh", name="fc")(inputs))
    for model in (dense(keras3, 6), dense(keras3, 2), plain):
        SmartInit(tmp_path).init(model)
        assert_close(model(X), tuned(X))


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors", "m.ckpt"])
def test_an_export_holds_merged_weights(keras3, tmp_path, name):
    (tuned := network(keras3, 4)).compile("adam", "mse")
    tuned.optimizer.build(tuned.trainable_variables)
    assert not any("lora" in written for written in export(tuned, tmp_path / name).written)
    for model in (network(keras3, 4), network(keras3, 1), network(keras3)):
        SmartInit(tmp_path / name).init(model)
        assert_close(model(IDS), tuned(IDS))
