"""LoRA, freezing, and hints that keep what was learnt. A model that could learn before a load can learn after it."""

import collections
import fnmatch
import re

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, export, transforms
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, values_of, with_all_hints
from sessinit.tests.models import stack

X, IDS = noise(8, 3), np.arange(8).reshape(4, 2) % 5


def with_lora(model, rank=2, **options):
    for layer in model.layers:
        layer.enable_lora(rank, **options)
    return model


def factors(model, side=""):
    return [v for v in model.weights if "lora" in v.name and v.name.endswith(side)]


def train(model, x=X):
    model.compile("sgd", "mse")
    model.fit(x, np.ones(model(x).shape), epochs=2, verbose=0)


@pytest.mark.parametrize("how", ["file", "live", "dict"])
def test_lora_can_learn_after_a_load(keras3, tmp_path, how):
    base, model = randomise(stack(keras3, "a", "b")), with_lora(stack(keras3, "a", "b"))
    base.save_weights(tmp_path / "base.weights.h5")
    by_name = {f"{layer.name}/{v.name}": v.numpy() for layer in base.layers for v in layer.weights}
    source = {"file": tmp_path / "base.weights.h5", "live": base, "dict": by_name}[how]
    before = [v.numpy() for v in factors(model)]
    report = SmartInit(source).init(model)
    assert_same([v.numpy() for v in factors(model)], before)
    assert len(report.missing) == 4 and all("LoRA" in report.causes[name] for name in report.missing)
    train(model)
    assert all(v.numpy().any() for v in factors(model, "_b"))
    SmartInit(source).init(model)  # takes the update back, and leaves the way open to another
    assert_close(model(X), base(X))
    assert all(v.numpy().any() for v in factors(model, "_a"))


@pytest.mark.parametrize("target", [None, {"rank": 2, "lora_alpha": 6}, {"rank": 2}, {"rank": 1}])
def test_a_live_lora_model_gives_what_it_computes_with(keras3, target):
    tuned, model = randomise(with_lora(stack(keras3, "a", "b"), lora_alpha=6)), stack(keras3, "a", "b")
    SmartInit(tuned).init(with_lora(model, **target) if target else model)
    assert_close(model(X), tuned(X))


@pytest.mark.parametrize("nested", [False, True])
def test_a_legacy_file_keeps_the_factors_of_unnamed_layers(keras3, tmp_path, nested):
    def build(lora=True):
        body = with_lora(stack(keras3, None, None)) if lora else stack(keras3, None, None)
        return stack(keras3, body, None) if nested else body

    for saved, model in ((randomise(build()), build()), (randomise(build(lora=False)), build())):
        saved.save(tmp_path / "model.h5")
        assert not SmartInit(tmp_path / "model.h5").init(model).unused
        assert_close(model(X), saved(X))


def test_a_mapping_neither_drops_nor_rescales_an_update(keras3):
    plain, tuned, other = (stack(keras3, "a") for _ in range(3))
    randomise(with_lora(tuned, lora_alpha=6)), randomise(with_lora(other))
    for made_from, made_for, source, model in (
        (plain, plain, tuned, plain),
        (other, plain, tuned, plain),
        (tuned, tuned, tuned, other),
    ):
        mapping = SmartInit(made_from).plan(made_for).mapping
        with refused(model, "LoRA factors"):
            SmartInit(source, mapping=mapping).init(model)
    for model in (plain, with_lora(stack(keras3, "a"), lora_alpha=6)):
        SmartInit(tuned, mapping=SmartInit(tuned).plan(model).mapping).init(model)
        assert_close(model(X), tuned(X))


def test_an_export_keeps_the_tuning(keras3, tmp_path):
    stored, model = {"a/kernel": noise(3, 3), "a/bias": noise(3)}, stack(keras3, "a")
    mapping = SmartInit(stored).init(model).mapping
    export(randomise(with_lora(model)), tmp_path / "tuned.npz", mapping=mapping)
    SmartInit(tmp_path / "tuned.npz", strict=True).init(plain := stack(keras3, "a"))
    assert_close(plain(X), model(X))


def table(keras, rows):
    return keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(rows, 3, name="tokens")])


def test_lora_on_a_larger_table(keras3, tmp_path):
    base, model = randomise(table(keras3, 5)), with_lora(table(keras3, 7))
    base.save_weights(tmp_path / "base.weights.h5")
    with_all_hints(tmp_path / "base.weights.h5", model)
    assert_close(model(IDS), base(IDS))
    train(model, IDS)
    assert factors(model, "_b")[0].numpy().any()


def test_a_listed_pattern_covers_only_what_is_missing(keras3):
    names = ["stem", "expand", "project", "mix", "gate", "pool", "neck", "top"]
    stored = {f"{name}/{leaf}": noise(*shape) for name in names for leaf, shape in (("kernel", (3, 3)), ("bias", (3,)))}
    model = with_lora(stack(keras3, *names))
    with refused(model, "strict") as caught:
        SmartInit(stored, strict=True).init(model)
    patterns = re.findall(r"[\w/]*\*[\w/*]*", str(caught.value) + str(caught.value.report))
    assert patterns and not [name for name in stored for pattern in patterns if fnmatch.fnmatchcase(name, pattern)]
    assert len(SmartInit(stored, strict=True, ignore=patterns).init(model).loaded) == len(stored)


def test_freezing_stops_batch_norm_and_survives_a_save(keras, tmp_path):
    def build(head):
        body = stack(keras, "fixed", keras.layers.BatchNormalization(name="norm"), name="body")
        return stack(keras, body, head)

    model = build("new")
    model.layers[0].layers[0].trainable = False
    model.compile("sgd", "mse")
    flags = [v.trainable for v in model.weights], len(model.trainable_weights)
    report = SmartInit(randomise(build("old")), only="body").init(model)
    report.freeze()
    before = values_of(model.layers[0]), values_of(model.layers[1])
    model.fit(X, X, verbose=0)
    assert_same(values_of(model.layers[0]), before[0])
    assert not np.array_equal(values_of(model.layers[1])[0], before[1][0])
    model.save(tmp_path / "model.keras")
    assert len(keras.models.load_model(tmp_path / "model.keras").trainable_weights) == 2
    report.unfreeze()
    assert ([v.trainable for v in model.weights], len(model.trainable_weights)) == flags


def test_only_whole_layers_of_a_real_load_are_frozen(keras):
    model, stored = table(keras, 7), {"tokens/embeddings": noise(5, 3)}
    init = SmartInit(stored, transform={"*": transforms.overlap()})
    with pytest.raises(SessInitError, match="no layers to freeze"):
        init.plan(model).freeze()
    init.init(model).freeze()
    assert model.trainable_weights
    with pytest.raises(SessInitError, match="Only Keras layers"):
        SmartInit({"w": 1.0}).init({"w": tf.Variable(0.0)}).freeze()


def test_hints_keep_a_stem_and_a_grid_and_leave_out_the_head(keras):
    def build(channels, size, classes):
        x = given = keras.Input((size, size, channels))
        x = keras.layers.Conv2D(5, 2, strides=2, name="stem")(x)
        body = keras.Model(given, keras.layers.Dense(classes, name="head")(x))
        body.position_embedding = body.add_weight(name="position_embedding", shape=(1, 1 + size**2 // 4, 5))
        return randomise(body)

    saved, model = build(3, 4, 9), build(1, 6, 2)
    (hint,) = SmartInit(saved).plan(model).hints
    assert "adapt_input_channels()" in hint and "resize_position_grid(1)" in hint and "head" in hint
    eval(f"SmartInit(saved, strict=True, {hint.partition(' would ')[0]})").init(model)
    assert_close(model.get_layer("stem").kernel[:, :, 0], np.sum(saved.get_layer("stem").kernel, 2))


@pytest.mark.parametrize("norm", [False, True])
def test_a_linear_behind_a_flatten(keras, torch, norm):
    nn, layers = torch.nn, keras.layers
    parts = {"conv": nn.Conv2d(2, 4, 3), "flat": nn.Flatten(), "bn": nn.BatchNorm1d(48), "fc": nn.Linear(48, 3)}
    ours = [layers.Conv2D(4, 3, name="conv"), layers.Flatten(), layers.BatchNormalization(epsilon=1e-5, name="bn")]
    if not norm:
        del parts["bn"], ours[-1]
    original, x = nn.Sequential(collections.OrderedDict(parts)), torch.randn(5, 2, 6, 5)
    original(x)  # which gives the norm statistics
    model = keras.Sequential([keras.Input((6, 5, 2)), *ours, layers.Dropout(0.5), layers.Dense(3, name="fc")])
    with refused(model, "follows a Flatten"):
        SmartInit(original).init(model)
    with_all_hints(original, model)
    assert_close(model(x.permute(0, 2, 3, 1).numpy()), original.eval()(x).detach())


@pytest.mark.parametrize("cuts", [(1,), (2,), (1, 2), (2, 3), "op"])
def test_a_flatten_shows_through_sub_models(keras, cuts):
    layers = keras.layers
    flatten = (lambda x: getattr(keras, "ops", tf).reshape(x, (-1, 12))) if cuts == "op" else layers.Flatten()
    parts = [layers.MaxPooling1D(1), flatten, layers.Dropout(0.5), layers.Dense(3, use_bias=False, name="fc")]
    if cuts != "op":
        parts = [keras.Sequential(parts[a:b], name=f"part{a}") for a, b in zip((0, *cuts), (*cuts, 4), strict=True)]
    x = given = keras.Input((4, 3))
    for part in parts:
        x = part(x)
    name = "fc.weight" if cuts == "op" else f"{parts[-1].name}.fc.weight"
    with refused(model := keras.Model(given, x), r"flatten_to_channels_last\(3\)"):
        SmartInit({name: noise(3, 12)}, layout="torch").init(model)


def test_only_a_step_that_reorders_answers_for_a_layout(keras):
    stored, wider = {"fc.weight": noise(2, 12)}, {"*": transforms.overlap()}
    layers = [keras.layers.Flatten(), keras.layers.Dense(3, use_bias=False, name="fc")]
    model, bare = keras.Sequential([keras.Input((2, 2, 3)), *layers]), {"fc/weight": tf.Variable(noise(12, 3))}
    with refused(model, "follows a Flatten"):
        SmartInit(stored, layout="torch", transform=wider).init(model)
    with refused(bare, "no layer of a known kind"):
        SmartInit(stored, layout="torch", transform=wider).init(bare)
    for target, step in ((model, transforms.flatten_to_channels_last(3)), (bare, transforms.transpose())):
        SmartInit(stored, layout="torch", transform={"*": [step, transforms.overlap()]}).init(target)
    assert_close(values_of(bare)[0][:, :2], stored["fc.weight"].T)
    assert_close(values_of(model)[0][:, :2], stored["fc.weight"].reshape(2, 3, 4).T.reshape(12, 2))


SPELLINGS = {
    "slim": ["conv/weights", "conv/biases", *(f"bn/{n}" for n in ("gamma", "beta", "moving_mean", "moving_variance"))],
    "tensorpack": ["conv/W", "conv/b", "bn/gamma", "bn/beta", "bn/mean/EMA", "bn/variance/EMA"],
    "flax": [
        *(f"params/{name}" for name in ("conv/kernel", "conv/bias", "bn/scale", "bn/bias")),
        *(f"batch_stats/bn/{name}" for name in ("mean", "var")),
    ],
}


@pytest.mark.parametrize("library", SPELLINGS)
def test_one_hint_finishes_a_known_spelling(keras, library):
    layers = [keras.layers.Conv2D(4, 3, name="conv"), keras.layers.BatchNormalization(name="bn")]
    model = keras.Sequential([keras.Input((5, 5, 2)), *layers])
    stored = {name: noise(*v.shape) for name, v in zip(SPELLINGS[library], model.weights, strict=True)}
    SmartInit(stored, strict=True, **SmartInit(stored).plan(model).hints[0].options).init(model)
    assert_same(values_of(model), list(stored.values()))


def test_messages_name_leaves(keras, tmp_path):
    stack(keras, "fc", keras.layers.BatchNormalization(name="norm")).save(tmp_path / "model.keras")
    text = str(SmartInit(tmp_path / "model.keras").plan(stack(keras, keras.layers.Dense(2, name="fc"))))
    assert "norm/moving_mean" in text and "from 'fc/kernel'" in text and "vars/" not in text


def test_full_names_win_over_a_wrapper(keras):
    model = stack(keras, stack(keras, "head", name="model"), "head", name="classifier")
    stored = {"model/head/kernel": noise(3, 3), "model/head/bias": noise(3)}
    SmartInit(stored).init(model)
    assert_same(values_of(model.layers[0]), list(stored.values()))


@pytest.mark.parametrize("suffix", ["weights.h5", "keras"])
def test_a_backbone_finds_its_one_place(keras, tmp_path, suffix):
    saved = randomise(stack(keras, None, None))
    (saved.save if suffix == "keras" else saved.save_weights)(path := str(tmp_path / f"backbone.{suffix}"))
    model = stack(keras, stack(keras, None, None), keras.layers.Dense(2))
    SmartInit(path).init(model)
    assert_same(values_of(model.layers[0]), values_of(saved))
    with refused(towers := stack(keras, stack(keras, None, None), stack(keras, None, None)), "prefix="):
        SmartInit(path).init(towers)


def test_one_shard_leads_to_its_index(keras3, tmp_path):
    saved, model = randomise(stack(keras3, "a", "b", "c")), stack(keras3, "a", "b", "c")
    saved.save_weights(tmp_path / "model.weights.json", max_shard_size=60 / 2**30)
    SmartInit(tmp_path / "model_00001.weights.h5", strict=True).init(model)
    assert_same(values_of(model), values_of(saved))
