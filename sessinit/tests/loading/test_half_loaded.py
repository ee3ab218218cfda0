"""Partial loads go on, unless the rest lies unused in the source or nothing shows whose the values are."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SmartInit, export, transforms
from sessinit.tests.helpers import assert_same, noise, randomise, refused, values_of
from sessinit.tests.models import stack


def named(*names):
    return {name: noise(3, 3) if name.endswith(("kernel", "W", "weight")) else noise(3) for name in names}


def layers(*scopes):
    return [f"{scope}/{leaf}" for scope in scopes for leaf in ("kernel", "bias")]


def variables(*names):
    return {name: tf.Variable(value) for name, value in named(*names).items()}


@pytest.mark.parametrize(
    ("stored", "live"),
    [
        (["fc/W", "fc/bias"], layers("fc")),
        (["fc/qweight", "fc/bias"], layers("fc")),
        (["W", "bias"], ["kernel", "bias"]),
        (["bn/gamma", "bn/mean/EMA"], ["bn/gamma", "bn/moving_mean"]),
        (["bn/gamma", "bn/moving_mean"], ["bn/gamma", "bn/mean/EMA"]),
        (["a/q", "a/key", "b/q"], ["a/q", "a/k", "b/q"]),
    ],
)
def test_a_layer_is_not_filled_in_part_while_its_other_values_lie_unused(stored, live):
    source, model = named(*stored), variables(*live)
    with refused(model, "filled only in part"):
        SmartInit(source).init(model)
    (spare,) = set(stored) - set(live)
    assert SmartInit(source, ignore=spare).init(model).missing == sorted(set(live) - set(stored))


def test_a_half_layer_is_judged_over_the_chain():
    model, whole, half = variables(*layers("fc")), named(*layers("fc")), named("fc/W", "fc/bias")
    with refused(model, "filled only in part"):
        SmartInit([whole, half]).init(model)
    SmartInit([half, {"fc/kernel": whole["fc/kernel"]}]).init(model)
    assert_same(values_of(model), [whole["fc/kernel"], half["fc/bias"]])


@pytest.mark.parametrize(
    ("stored", "live"),
    [
        (["encoder/a", "encoder/b"], ["a", "b"]),
        (["encoder/a"], ["a"]),
        (["a", "b"], ["encoder/a", "encoder/b"]),
        (["encoder/a", "encoder/b"], ["backbone/a", "backbone/b"]),
    ],
)
def test_the_rest_is_not_left_under_a_prefix_and_the_hint_fetches_it(stored, live):
    source, model = named(*layers(*stored, "head")), variables(*layers(*live, "head"))
    with refused(model, "lie unused") as caught:
        SmartInit(source).init(model)
    SmartInit(source, **caught.value.report.hints[0].options).init(model)
    assert_same(values_of(model), list(source.values()))


@pytest.mark.parametrize(
    ("stored", "live", "options"),
    [
        (layers("body", "head"), layers("body", "new_head"), {}),
        (layers("body", "head/a", "head/b"), layers("body", "new_head/a", "new_head/b"), {}),
        (layers("body", "fc"), layers("body", "head/fc"), {}),
        (["net/body", "net/old_head"], ["net/body", "net/new_head"], {}),
        (["body", "old_head"], ["body", "new_head"], {}),
        (["body/kernel", "spare"], layers("body"), {}),
        (layers("a", "b", "head"), layers("a", "b", "head"), {"rename": {"^(a|b)/": r"old/\1/"}}),
    ],
)
def test_a_new_head_and_extra_tensors_go_on(stored, live, options):
    report = SmartInit(named(*stored), **options).init(variables(*live))
    assert report.loaded and report.missing and report.unused


def test_no_hint_undoes_a_rule():
    source, model = named(*layers("online", "target")), variables(*layers("online", "target"))
    assert not SmartInit(source, rename={"^target/": "unwanted/", "^online/": "target/"}).plan(model).hints
    assert not SmartInit(named(*layers("fc")), prefix="teacher").plan(variables(*layers("fc"))).hints
    wide = {"w": tf.Variable(noise(2, 3))}
    assert not SmartInit({"w": noise(2, 3)}, transform={"w": transforms.transpose()}).plan(wide).hints


def listed(count):
    model = tf.Module()
    model.blocks = [tf.Module() for _ in range(count)]
    for block in model.blocks:
        block.w = tf.Variable(noise(2, 2))
    return model


@pytest.mark.parametrize("form", ["checkpoint", "npz", "live"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_list_of_another_length_needs_to_be_told_what_changed(form, count, tmp_path):
    source = saved = listed(3)
    if form == "checkpoint":
        source = tf.train.Checkpoint(model=saved).write(str(tmp_path / "m"))
    elif form == "npz":
        export(saved, source := tmp_path / "m.npz")
    model = listed(count)
    with refused(model, "cannot tell which"):
        SmartInit(source).init(model)
    SmartInit(source, ignore=f"blocks/{max(count, 3) - 1}", strict=True).init(model)
    assert_same(values_of(model)[:3], values_of(saved)[:count])


@pytest.mark.parametrize("gone", [0, 1])
def test_ignore_says_which_item_is_gone(gone, tmp_path):
    saved, model = listed(3), listed(2)
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "m"))
    SmartInit(path, ignore=f"model/blocks/{gone}", strict=True).init(model)
    assert_same(values_of(model), [value for index, value in enumerate(values_of(saved)) if index != gone])


def test_rename_moves_the_items_of_a_flat_list(tmp_path):
    saved, model = listed(3), listed(2)
    export(saved, tmp_path / "m.npz")
    moves = {"^blocks/0/": "gone/", "^blocks/1/": "blocks/0/", "^blocks/2/": "blocks/1/"}
    SmartInit(tmp_path / "m.npz", rename=moves, strict=True).init(model)
    assert_same(values_of(model), values_of(saved)[1:])


@pytest.mark.parametrize("name", ["m", "m.npz"])
def test_rename_makes_room_for_an_inserted_item(name, tmp_path):
    saved, model, path = listed(3), listed(4), str(tmp_path / name)
    export(saved, path) if name.endswith(".npz") else tf.train.Checkpoint(model=saved).write(path)
    assert SmartInit(path, rename={"blocks/2/": "blocks/3/"}).init(model).missing == ["blocks/2/w"]
    assert_same([values_of(model)[index] for index in (0, 1, 3)], values_of(saved))


def test_a_checkpoint_does_not_pair_layers_whose_names_all_differ(keras, tmp_path):
    saved, model = randomise(stack(keras, "query", "key")), stack(keras, "k", "q")
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "m"))
    with refused(model, "nothing matches"):
        SmartInit(path).init(model)
    SmartInit(path, rename={"query/": "q/", "key/": "k/"}, strict=True).init(model)
    assert_same(model.get_layer("q").get_weights(), saved.get_layer("query").get_weights())


@pytest.mark.parametrize(("then", "now"), [((1, 7, 2, 4), (7, 1, 2, 4)), ((8, 4, 2), (8, 1, 8)), ((1, 6), (6, 1))])
def test_a_reshape_of_equal_rank_must_be_stated(then, now, tmp_path):
    stored, model = {"w": noise(*then)}, {"w": tf.Variable(noise(*now))}
    with refused(model, r"transforms.reshape\(\)"):
        SmartInit(stored).init(model)
    SmartInit(stored, transform={"w": transforms.reshape()}).init(model)
    assert_same(values_of(model), [stored["w"].reshape(now)])


def test_a_saved_mapping_still_makes_the_reshape_that_it_records(tmp_path):
    (tmp_path / "m.json").write_text(
        '{"format": "sessinit mapping", "version": 1, "not_loaded": [], "sources": [{"written_by": "", "ties": {},'
        '"variables": {"w": {"shape": [6, 1], "from": "w"}},'
        '"tensors": {"w": {"shape": [1, 6], "dtype": "float32", "role": "weight"}}}]}'
    )
    stored, model = {"w": noise(1, 6)}, {"w": tf.Variable(noise(6, 1))}
    SmartInit(stored, mapping=tmp_path / "m.json").init(model)
    assert_same(values_of(model), [stored["w"].T])


def test_integers_go_into_a_float_weight_only_through_a_transform():
    stored, model = {"w": np.int8([[1, 127]])}, {"w": tf.Variable(noise(1, 2))}
    with refused(model, "integers, with no scales"):
        SmartInit(stored).init(model)
    SmartInit(stored, transform={"w": lambda codes: codes / np.float32(127)}).init(model)
    assert model["w"][0, 1] == 1
