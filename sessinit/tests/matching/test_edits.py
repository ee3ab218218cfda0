"""A saved model and an edited one. Whatever loads, also by following the hints, puts no value in a wrong place."""

import random

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, load_checkpoint_vars, save_checkpoint_vars
from sessinit.tests import models
from sessinit.tests.helpers import assert_close, assert_same, noise, randomise, refused, values_of, with_all_hints

SUFFIXES = [".keras", ".weights.h5", ".h5", ".ckpt", ".npz"]
MAY_BE_REFUSED = {3, 4, 18, 22, 27}  # the seeds whose edit leaves two answers; any other refusal is a regression


def build(keras, spec):
    """`spec`: each layer's identity, kind and name. Returns the model, and its layers by identity."""
    kinds = {"dense": lambda **name: keras.layers.Dense(3, **name), "norm": keras.layers.LayerNormalization}
    layers = {identity: kinds[kind](name=name) for identity, kind, name in spec}
    return randomise(keras.Sequential([keras.Input((3,)), *layers.values()])), layers


def save(model, folder, suffix):
    path = str(folder / f"m{suffix}")
    if suffix == ".npz":
        leaf = {id(w): w.name.rpartition("/")[2].removesuffix(":0") for w in model.weights}
        np.savez(path, **{f"{layer.name}/{leaf[id(w)]}": w.numpy() for layer in model.layers for w in layer.weights})
    else:
        {".ckpt": tf.train.Checkpoint(model=model).write, ".weights.h5": model.save_weights}.get(suffix, model.save)(
            path
        )
    return path


def edited(chance, spec):
    spec, at = list(spec), chance.randrange(len(spec))
    edit = chance.choice(["none", "insert", "remove", "rename", "move"])
    if edit == "insert":
        spec.insert(at, ("new", "dense", chance.choice(["new", None])))
    elif edit == "remove":
        del spec[at]
    elif edit == "rename" and spec[at][2]:
        spec[at] = (*spec[at][:2], "renamed")
    elif edit == "move" and all(name for _, _, name in spec):
        spec.insert(chance.randrange(len(spec)), spec.pop(at))
    return spec


@pytest.mark.parametrize("seed", range(40))
def test_no_edit_and_no_hint_leads_to_a_wrong_value(keras, tmp_path, seed):
    chance = random.Random(seed)
    named = chance.choice([0, 0.5, 1])
    spec = [
        (n, chance.choice(["dense", "dense", "norm"]), f"part{n}" if chance.random() < named else None)
        for n in range(5)
    ]
    (saved, old), (model, new) = build(keras, spec), build(keras, after := edited(chance, spec))
    before = {identity: values_of(layer) for identity, layer in new.items()}
    try:
        with_all_hints(save(saved, tmp_path, chance.choice(SUFFIXES)), model)
    except SessInitError:
        assert after != spec and seed in MAY_BE_REFUSED
    for identity, layer in new.items():
        is_untouched = np.array_equal(values_of(layer)[0], before[identity][0])
        assert_same(values_of(layer), before[identity] if is_untouched and after != spec else values_of(old[identity]))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_layer_among_its_like_has_two_answers(keras, tmp_path, suffix):
    path = save(models.stack(keras, None, None), tmp_path, suffix)
    with refused(model := models.stack(keras, None, None, None), "cannot tell which"):
        SmartInit(path).init(model)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".ckpt"])
def test_what_was_read_into_a_dict_loads_again(keras, tmp_path, suffix):
    saved, model = randomise(models.nested(keras)), models.nested(keras)
    SmartInit(load_checkpoint_vars(save(saved, tmp_path, suffix)), strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


def in_a_subclass(keras, order):
    """Its attributes are made in this order. Keras lists those after "layers" by position, not by attribute."""
    dense = keras.layers.Dense
    parts = {"a": lambda: dense(3), "x": lambda: dense(3), "y": lambda: dense(3), "z": lambda: dense(3, name="z")}
    parts["s"] = lambda: keras.Sequential([dense(3)])

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            for attribute in order:
                setattr(self, attribute, parts[attribute]())

        def call(self, x):
            return sum(getattr(self, attribute)(x) for attribute in order)

        def get_config(self):
            return {}

    (model := Net())(noise(1, 3))
    return randomise(model)


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5"])
@pytest.mark.parametrize(("before", "after"), [("xyz", "yzx"), ("xay", "ayx"), ("xsy", "syx")])
def test_equal_layers_are_not_paired_once_another_has_come_between(keras3, tmp_path, suffix, before, after):
    if (suffix, before) == (".h5", "xay"):
        pytest.skip("this file has no attributes, so it shows three equal layers on both sides")
    path = save(saved := in_a_subclass(keras3, before), tmp_path, suffix)
    with refused(model := in_a_subclass(keras3, after), "created in another order"):
        SmartInit(path).init(model)
    SmartInit(path, strict=True).init(model := in_a_subclass(keras3, before))
    assert_same(values_of(model), values_of(saved))


def test_a_doubt_is_not_escaped_by_a_guess_at_an_inner_place(keras3, tmp_path):
    def network(branches):
        x = keras3.Input((3,))
        summed = keras3.layers.Add()([x, *(keras3.layers.Dense(3)(x) for _ in range(branches))])
        fork = keras3.Model(x, keras3.layers.LayerNormalization()(summed))
        return randomise(keras3.Sequential([keras3.Input((3,)), fork, keras3.layers.Dense(3)]))

    path = save(network(2), tmp_path, ".h5")
    with refused(model := network(1), "cannot tell which"):
        with_all_hints(path, model)


def test_order_does_not_carry_a_layer_out_of_a_named_one(keras3, tmp_path):
    def network(at):
        layers = [keras3.layers.Dense(3) for _ in range(4)]
        inner = [*layers[:at], keras3.Sequential(layers[at : at + 2], name="inner"), *layers[at + 2 :]]
        return randomise(keras3.Sequential([keras3.Input((3,)), keras3.Sequential(inner, name="outer")]))

    path = save(network(2), tmp_path, ".h5")
    with refused(model := network(1), "cannot tell which"):
        SmartInit(path).init(model)


def test_a_shared_layer_that_took_its_holders_name(keras3, tmp_path):
    class Holder(keras3.Model):
        def __init__(self, first, second):
            super().__init__(name="unit")
            self.first, self.second = first, second

        def call(self, x):
            return self.second(self.first(x))

    def network():
        shared, second, middle = (keras3.layers.Dense(3, name=name) for name in ("shared", "other", "middle"))
        model = keras3.Sequential([Holder(shared, second), middle, shared], name="net")
        model(tf.zeros((1, 3)))
        return randomise(model)

    saved, model = network(), network()
    SmartInit(save(saved, tmp_path, ".ckpt"), strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


def test_a_shared_layers_second_path_does_not_contest_a_variables_own_name(keras3):
    def network():
        shared, own = (keras3.layers.Dense(3, name="part") for _ in range(2))
        model = keras3.Sequential([shared, Pair(own, shared, name="inner")], name="net")
        model(noise(1, 3))
        return randomise(model)

    class Pair(keras3.layers.Layer):
        def __init__(self, first, second, name):
            super().__init__(name=name)
            self.first, self.second = first, second

        def call(self, x):
            return self.second(self.first(x))

    saved, model = network(), network()
    SmartInit({weight.path: weight.numpy() for weight in saved.weights}, strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


def test_counters_that_fit_two_sets_of_layers_fill_neither(keras3):
    """The model was renamed, so only the names of its Functional part's variables are as they were saved."""

    class Net(keras3.Model):
        def __init__(self, name):
            super().__init__(name=name)
            self.own, self.inner = keras3.layers.Dense(3), functional(keras3, keras3.layers.Dense(3))

        def call(self, x):
            return self.inner(self.own(x))

    saved, model = Net("old"), Net("new")
    saved(x := noise(1, 3)), model(x)
    with refused(model, "would get different values"):
        SmartInit({weight.path: weight.numpy() for weight in saved.weights}).init(model)


def functional(keras, *layers):
    x = y = keras.Input((3,))
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


def test_a_layer_that_was_never_saved_does_not_take_a_namesakes_values(keras3, tmp_path):
    class Net(keras3.Model):
        def __init__(self):
            super().__init__()
            shared = keras3.layers.Dense(3, name="part")
            self.body, self.again = functional(keras3, shared), shared
            self.extra = {"key": keras3.layers.Dense(3, name="part")}  # which a checkpoint leaves out

        def call(self, x):
            return self.extra["key"](self.again(self.body(x)))

    saved, model = Net(), Net()
    saved(x := noise(1, 3)), model(x)
    report = SmartInit(save(randomise(saved), tmp_path, ".ckpt")).init(model)
    assert report.missing == ["extra/key/kernel", "extra/key/bias"]
    assert_same(values_of(model.again), values_of(saved.again))


def test_two_layers_of_one_name_within_one_saved_layer(keras, tmp_path):
    def network():
        first = functional(keras, keras.layers.Dense(3, name="part"), keras.layers.Dense(3))
        second = functional(keras, keras.layers.BatchNormalization(name="part"))
        return randomise(functional(keras, functional(keras, first, second)))

    saved, model = network(), network()
    SmartInit(save(saved, tmp_path, ".h5"), strict=True).init(model)
    assert_same(values_of(model), values_of(saved))


def test_order_does_not_carry_a_layer_out_of_an_unnamed_sub_model(keras3, tmp_path):
    def network(at):
        layers = [keras3.layers.Dense(3), keras3.layers.LayerNormalization(), keras3.layers.Dense(3)]
        layers[at] = functional(keras3, layers[at])
        return randomise(functional(keras3, keras3.Sequential(layers)))

    path = save(network(2), tmp_path, ".h5")
    with refused(model := network(0), "outside their own sub-model"):
        SmartInit(path).init(model)


def test_a_subclass_is_not_found_by_order_alone_in_a_corner_of_a_checkpoint(keras3, tmp_path):
    class Parts(keras3.Model):
        def __init__(self, with_stem):
            super().__init__()
            self.stem = functional(keras3, keras3.layers.Dense(3)) if with_stem else keras3.layers.Identity()
            self.heads = {"a": keras3.layers.Dense(3)}  # which Keras 3 leaves out of a checkpoint
            self(noise(1, 3))

        def call(self, x):
            return self.heads["a"](self.stem(x))

    path = save(randomise(Parts(True)), tmp_path, ".ckpt")
    with refused(model := Parts(False), "nothing matches"):
        SmartInit(path).init(model)


def test_the_report_has_the_reason_and_the_variable(keras):
    model = models.stack(keras, "a", "b")
    loaded = SmartInit({"a/bias": noise(3), "c/bias": noise(3)}, rename={"^c": "b"}).init(model).loaded
    assert [
        (record.reason, record.variable is layer.bias)
        for record, layer in zip(loaded.values(), model.layers, strict=True)
    ] == [
        ("name", True),
        ("stated", True),
    ]


def test_a_hint_covers_the_square_kernels_too(keras):
    layers = [keras.layers.Dense(3, name="a"), keras.layers.Dense(2, name="b")]
    model, stored = (
        keras.Sequential([keras.Input((3,)), *layers]),
        {"net.a.weight": noise(3, 3), "net.b.weight": noise(2, 3)},
    )
    with_all_hints(stored | {"net.a.bias": np.zeros(3, "f4"), "net.b.bias": np.zeros(2, "f4")}, model)
    assert_close(model(x := noise(2, 3)), x @ stored["net.a.weight"].T @ stored["net.b.weight"].T)


def test_equal_faults_are_folded(keras):
    model = models.stack(keras, *(f"layer{number}" for number in range(60)))
    with refused(model, "layer0") as caught:
        SmartInit({f"layer{number}/kernel": noise(2, 2) for number in range(60)}).init(model)
    assert len(str(caught.value)) < 1000


def used_in_order(keras, order, **settings):
    layers = [keras.layers.Dense(3, activation="tanh", **settings) for _ in order]
    x = inputs = keras.Input((3,))
    for index in order:
        x = layers[index](x)
    return randomise(keras.Model(inputs, x))


def as_dict(model):
    return {getattr(weight, "path", weight.name): weight.numpy() for weight in model.weights}


@pytest.mark.parametrize("restart", [False, True], ids=["other counters", "the same counters"])
@pytest.mark.parametrize("form", [lambda model: model.weights, as_dict], ids=["list", "dict"])
def test_a_flat_source_that_shows_another_order_of_use_is_refused(keras, form, restart):
    def made(order):
        if restart:
            keras.backend.clear_session()
        return used_in_order(keras, order)

    saved, twin, other = made([1, 0, 2]), made([1, 0, 2]), made([0, 1, 2])
    SmartInit(form(saved)).init(twin)
    x = noise(2, 3)
    assert_close(twin(x), saved(x))
    with refused(other, "used in another order"):
        SmartInit(form(saved)).init(other)
    with refused(twin, "used in another order"):
        SmartInit(form(other)).init(twin)
    SmartInit(dict(sorted(as_dict(saved).items()))).init(made([1, 0, 2]))  # sorted names show no order


def test_the_order_of_use_counts_without_biases_too(keras):
    saved, model = (used_in_order(keras, order, use_bias=False) for order in ([1, 0], [0, 1]))
    for source in (saved.weights, as_dict(saved)):
        with refused(model, "used in another order"):
            SmartInit(source).init(model)


def test_a_stated_swap_is_no_other_order(keras):
    keras.backend.clear_session()
    saved = used_in_order(keras, [0, 1, 2])
    keras.backend.clear_session()
    model = used_in_order(keras, [0, 2, 1])
    SmartInit(as_dict(saved), rename={"dense_2": "T", "dense_1": "dense_2", "T": "dense_1"}).init(model)
    assert_same(values_of(model), values_of(saved))


@pytest.mark.parametrize("side", ["source", "model"])
@pytest.mark.parametrize("frozen", [1, 2])
def test_a_frozen_layer_does_not_hide_another_order_of_use(keras, side, frozen):
    saved, model = used_in_order(keras, [1, 0]), used_in_order(keras, [0, 1])
    (saved if side == "source" else model).layers[frozen].trainable = False
    with refused(model, "used in another order"):
        SmartInit(saved.weights).init(model)


@pytest.mark.parametrize("ours, theirs", [("/kernel", "/W"), ("/", "%"), ("dense", "linear")])
def test_a_rule_that_keeps_the_counters_does_not_hide_another_order_of_use(keras, ours, theirs):
    keras.backend.clear_session()
    saved = used_in_order(keras, [1, 0])
    keras.backend.clear_session()
    model = used_in_order(keras, [0, 1])
    stored = {name.replace(ours, theirs): value for name, value in as_dict(saved).items()}
    with refused(model, "used in another order"):
        SmartInit(stored, rename={theirs: ours}).init(model)


def test_the_order_of_a_safetensors_file_is_no_order_of_use(keras, tmp_path):
    keras.backend.clear_session()
    saved, model = (used_in_order(keras, range(12), use_bias=False) for _ in range(2))
    stored = {"step": np.zeros((), "int64"), **dict(sorted(as_dict(saved).items()))}
    save_checkpoint_vars(stored, path := tmp_path / "m.safetensors")
    SmartInit(path).init(model)
    assert_same(values_of(model), values_of(saved))


@pytest.mark.parametrize("form", [".keras", ".h5", "checkpoint", "live"])
def test_a_layers_name_finds_the_attribute_of_that_name(keras, tmp_path, form):
    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.spread, self.mean = keras.layers.Dense(2), keras.layers.Dense(2)

        def call(self, x):
            return [self.mean(x), self.spread(x)]

    given, x, path = keras.Input((3,)), noise(4, 3), str(tmp_path / f"m{form}")
    saved = randomise(keras.Model(given, [keras.layers.Dense(2, name=name)(given) for name in ("mean", "spread")]))
    if form == "checkpoint":
        tf.train.Checkpoint(model=saved).write(path)
    elif form != "live":
        saved.save(path)
    (model := Heads())(x)
    SmartInit(saved if form == "live" else path, strict=True).init(model)
    assert_close(np.array(model(x)), np.array(saved(x)))


def test_indices_that_a_fused_activation_has_shifted_are_refused(keras, torch):
    nn, x = torch.nn, noise(4, 3)
    original = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model = keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, each) for each in ("tanh", "tanh", None))])
    with refused(model, "indices seem shifted"):
        SmartInit(original.state_dict()).init(model)
    SmartInit(original.state_dict(), rename={"^2": "1", "^4": "2"}, strict=True).init(model)
    assert_close(model(x), original(torch.tensor(x)).detach())
    shorter = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.ReLU(), keras.layers.Dense(3)])
    assert list(SmartInit(original.state_dict()).init(shorter).unused) == ["4.weight", "4.bias"]
