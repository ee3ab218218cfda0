"""`only=`, variables in `only` and `ignore`, and the calls that replace TensorFlow's own partial loaders."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, transforms
from sessinit.tests import models
from sessinit.tests.helpers import assert_same, fresh, noise, randomise, refused, save_v1, v1, values_of


@pytest.mark.parametrize("form", ["scope", "glob", "variables", "ignored variables"])
def test_what_lies_outside_is_neither_loaded_nor_missing(keras, form, tmp_path):
    saved, model = randomise(models.subclassed(keras)), models.subclassed(keras, classes=5)
    saved.save_weights(path := str(tmp_path / "m.weights.h5"))
    options = {
        "scope": {"only": ["stem", "blocks"]},
        "glob": {"only": ["ste?/*", "block*"]},
        "variables": {"only": [model.stem.weights, *(block.weights for block in model.blocks)]},
        "ignored variables": {"ignore": [model.head.weights, model.scale]},
    }[form]
    head = values_of(model.head)
    report = SmartInit(path, strict=True, **options).init(model)
    assert not report.missing and len(report.skipped) == 3
    for ours, theirs in zip([model.stem, *model.blocks], [saved.stem, *saved.blocks], strict=True):
        assert_same(values_of(ours), values_of(theirs))
    assert_same(values_of(model.head), head)


def test_a_pattern_means_the_models_names_first_and_else_the_stored_ones():
    stored, model = {"online/w": noise(2), "old/w": noise(2)}, fresh(online__w=(2,), new__w=(2,))
    assert list(SmartInit(stored, rename={"^old": "new"}, only="old").plan(model).loaded) == ["new/w"]
    swap = {"^online": "new", "^old": "online"}
    assert list(SmartInit(stored, rename=swap, only="online").plan(model).loaded) == ["online/w"]


def test_only_is_never_idle():
    stored, model = {"a": noise(2)}, fresh(a=(2,), b=(2,))
    for only, message in (("c", "hits nothing"), ("b", "nothing matches"), (tf.Variable(1.0), "target does not")):
        with refused(model, message):
            SmartInit(stored, only=only).init(model)
    with pytest.raises(SessInitError, match="is empty"):
        SmartInit(stored, only=[])
    with pytest.raises(SessInitError, match="cannot be added"):
        SmartInit([SmartInit(stored)], only=model["a"])


def test_only_works_on_creation(keras):
    saved, model = randomise(models.subclassed(keras)), models.subclassed(keras, build=False, classes=5)
    with SmartInit(saved, only="stem", strict=True).deferred(model) as report:
        model(noise(1, 3))
    assert list(report.loaded) == ["stem/kernel", "stem/bias"]
    assert_same(values_of(model.stem), values_of(saved.stem))


def outcome(names, prepare=lambda variables: None, load=lambda session, variables: None):
    """The values of a graph whose variables start at -1. `prepare` runs before they are initialised."""
    with tf.Graph().as_default(), v1.Session() as session:
        start = v1.constant_initializer(-1)
        variables = {name: v1.get_variable(name, shape, initializer=start) for name, shape in names.items()}
        prepare(variables)
        session.run(v1.global_variables_initializer())
        load(session, variables)
        return session.run(variables)


def assert_alike(names, make_init, **original):
    expected = outcome(names, **original)
    np.testing.assert_equal(outcome(names, load=lambda session, vs: make_init(vs).init(session)), expected)
    assert {(value == -1).all() for value in expected.values()} == {True, False}


@pytest.fixture
def path(tmp_path):
    return save_v1(tmp_path / "model", {name: noise(4, 2) for name in ("old/a", "old/b", "new/a", "head")})


GRAPH = dict.fromkeys(("new/a", "new/b", "head"), (4, 2))


def test_the_assignment_maps_of_init_from_checkpoint(path):
    def theirs(make_map):
        return lambda variables: v1.train.init_from_checkpoint(path, make_map(variables))

    assert_alike(
        GRAPH,
        lambda _: SmartInit(path, rename={"^new/": "unwanted/", "^old/": "new/"}, only="new", strict=True),
        prepare=theirs(lambda _: {"old/": "new/"}),
    )
    assert_alike(
        GRAPH,
        lambda variables: SmartInit(path, rename={"^old/b$": "new/b"}, only=variables["new/b"]),
        prepare=theirs(lambda variables: {"old/b": variables["new/b"]}),
    )
    assert_alike(
        dict.fromkeys(("tower/old/a", "tower/head", "head"), (4, 2)),
        lambda _: SmartInit(path, prefix="tower", only="tower", strict=True),
        prepare=theirs(lambda _: {"/": "tower/"}),
    )


def test_warm_start(path, tmp_path):
    assert_alike(
        GRAPH,
        lambda _: SmartInit(path, only="new", rename={"^old/b$": "new/b"}, strict=True),
        prepare=lambda _: v1.train.warm_start(path, "new/.*", var_name_to_prev_var_name={"new/b": "old/b"}),
    )
    old, new = tmp_path / "old.txt", tmp_path / "new.txt"
    old.write_text("a\nb\nc\n"), new.write_text("c\nx\na\nb\n")
    info = v1.train.VocabInfo(str(new), 4, 2, str(old), backup_initializer=lambda shape: -tf.ones(shape))
    remap = transforms.remap_vocabulary(old, new, num_oov_buckets=2, old_num_oov_buckets=1)
    assert_alike(
        {**GRAPH, "head": (6, 2)},
        lambda _: SmartInit(path, only="head", transform={"head": remap}),
        prepare=lambda _: v1.train.warm_start(path, "head", {"head": info}),
    )


def test_slims_assign_from_checkpoint_fn(path):
    slim = pytest.importorskip("tf_slim")
    assert_alike(
        GRAPH,
        lambda variables: SmartInit(path, only=[variables["new/a"]], strict=True),
        load=lambda session, variables: slim.assign_from_checkpoint_fn(path, [variables["new/a"]])(session),
    )


def test_a_stored_name_that_fills_nothing_is_an_error():
    stored = {"enc/fc": noise(2), "head": noise(2)}
    model = {"fc": tf.Variable(noise(2)), "head": tf.Variable(noise(2))}
    with refused(model, "nothing matches. It has enc/fc"):
        SmartInit(stored, only="enc").init(model)
