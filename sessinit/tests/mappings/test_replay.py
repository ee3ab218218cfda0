"""A replay gives the values of the load that made the mapping, or is refused."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SessInitError, SmartInit, export, load_checkpoint_vars, transforms
from sessinit.tests import models
from sessinit.tests.helpers import assert_same, fresh, noise, randomise, refused, save_as, values_of

OVERLAP = {"table": transforms.overlap()}


def saved(report, folder):
    report.mapping.save(path := folder / "m.json")
    return path


def test_a_chain_is_laid_over_in_the_same_order(tmp_path):
    sources = [{"table": noise(rows, 2)} for rows in (4, 3, 1)]
    first, second = fresh(table=(4, 2)), fresh(table=(4, 2))
    path = saved(SmartInit([sources[0], SmartInit(sources[1:], transform=OVERLAP)]).init(first), tmp_path)
    assert not SmartInit([sources[0], None, sources[1:]], mapping=path, strict=True).init(second).warnings
    base, middle, top = (source["table"] for source in sources)
    assert_same(values_of(second), [np.concatenate([top, middle[1:], base[3:]])])
    assert '"version": 1' in path.read_text()
    with refused(second, "chain of 3 sources, and table got parts from several"):
        SmartInit(sources[2], mapping=path).init(second)
    with pytest.raises(SessInitError, match="chain of 3 sources, and the list has 2"):
        SmartInit(sources[1:], mapping=path)


@pytest.mark.parametrize("options", [{}, {"transform": {"w": np.negative}}, {"ignore": "w"}])
def test_a_source_that_has_no_effect_is_no_fault(options, tmp_path):
    base, top, model = {"w": noise(2)}, {"w": noise(2)}, fresh(w=(2,))
    path = saved(SmartInit([SmartInit(base, **options), top]).init(fresh(w=(2,))), tmp_path)
    SmartInit([base, top], mapping=path, strict=True).init(model)
    assert_same(values_of(model), [top["w"]])


def test_a_file_says_when_nothing_lies_under_a_part(tmp_path):
    base, top, model = {"table": noise(4, 2)}, {"table": noise(1, 2)}, fresh(table=(4, 2))
    chain = SmartInit([SmartInit(base, ignore="table"), SmartInit(top, transform=OVERLAP)])
    path, (before,) = saved(chain.init(fresh(table=(4, 2))), tmp_path), values_of(model)
    SmartInit([base, top], mapping=path).init(model)
    assert_same(values_of(model), [np.concatenate([top["table"], before[1:]])])


@pytest.mark.parametrize("first_name", ["table", "other_name"])
def test_a_chain_of_release_0_2_replays_what_it_recorded(tmp_path, first_name):
    def as_that_release_saved_it(rows):
        """It listed each variable under its last source alone, and so wrote the same where the first ignored it."""
        sources = [{first_name: noise(3, 2), "w": noise(2)}, {"table": noise(rows, 2)}]
        chain = [SmartInit(sources[0], ignore=first_name), SmartInit(sources[1], transform=OVERLAP)]
        path = saved(SmartInit(chain).init(fresh(table=(4, 2), w=(2,))), tmp_path)
        path.write_text(path.read_text().replace('"not_loaded": ["table"]', '"not_loaded": []'))
        return sources, path

    model, (sources, path) = fresh(table=(4, 2), w=(2,)), as_that_release_saved_it(5)
    SmartInit(sources, mapping=path, strict=True).init(model)
    assert_same(values_of(model), [whole := sources[1]["table"][:4], sources[0]["w"]])
    sources, path = as_that_release_saved_it(1)
    with refused(model, "did not record whether an earlier one gave the rest"):
        SmartInit(sources, mapping=path).init(model)
    SmartInit(sources, mapping=path, ignore="table", strict=True).init(model)
    assert_same(values_of(model), [whole, sources[0]["w"]])


def test_a_deferred_chain_records_what_it_overrode(keras, tmp_path):
    sources = [{"head/bias": noise(2)}, {"head/bias": noise(1)}]
    first, second = models.subclassed(keras, build=False), models.subclassed(keras)
    with SmartInit([sources[0], SmartInit(sources[1], transform={"*": transforms.overlap()})]).deferred(
        first
    ) as report:
        first(noise(1, 3))
    SmartInit(sources, mapping=saved(report, tmp_path)).init(second)
    assert_same([second.head.bias.numpy()], [np.array([sources[1]["head/bias"][0], sources[0]["head/bias"][1]])])


def test_one_file_does_not_stand_for_two_with_the_same_names():
    one, other, model = {"w": noise(2)}, {"w": noise(2)}, fresh(a__w=(2,), b__w=(2,))
    mapping = SmartInit([SmartInit(one, prefix="a"), SmartInit(other, prefix="b")]).init(model).mapping
    with refused(model, "several of them gave w"):
        SmartInit(one, mapping=mapping).init(model)


@pytest.mark.parametrize("how", ["keras", "h5"])
def test_chosen_names_decide_and_places_do_not(keras, tmp_path, how):
    def file_of(*names):
        model, folder = randomise(models.stack(keras, *names)), tmp_path / "".join(names)
        folder.mkdir()
        return model, save_as(model, keras, how, folder)

    model = models.stack(keras, "a", "b")
    mapping = SmartInit(file_of("a", "b")[1]).init(model).mapping
    turned, path = file_of("b", "a")
    SmartInit(path, mapping=mapping).init(model)
    assert_same(values_of(model), values_of(turned)[2:] + values_of(turned)[:2])
    other, path = file_of("b", "c")
    with refused(model, "contradict the mapping" if how == "keras" else "mapping needs"):
        SmartInit(path, mapping=mapping).init(model)
    SmartInit(path, mapping=mapping, rename={"^c/": "a/"}).init(model)
    assert_same(values_of(model), values_of(other)[2:] + values_of(other)[:2])


def branched(keras, shortcut_first=True):
    given = keras.Input((3,))
    layers = [keras.layers.Dense(3) for _ in range(3)]
    shortcut, inner, outer = layers if shortcut_first else layers[::-1]
    return randomise(keras.Model(given, keras.layers.Add()([shortcut(given), outer(inner(given))])))


@pytest.mark.parametrize("how", ["keras", "weights.h5", "h5", "checkpoint"])
def test_a_files_places_never_pass_for_automatic_names(keras, tmp_path, how):
    original, first, second, tuned = (branched(keras) for _ in range(4))
    mapping = SmartInit(save_as(original, keras, how, tmp_path), strict=True).init(first).mapping
    export(first, back := tmp_path / "back.safetensors", mapping=mapping)
    of_the_export = SmartInit(back, mapping=mapping, strict=True).init(second).mapping
    assert_same(values_of(second), values_of(original))
    SmartInit(save_as(tuned, keras, how, tmp_path), mapping=mapping, strict=True).init(second)
    assert_same(values_of(second), values_of(tuned))
    if how != "h5":  # whose keys have the counters of one process
        SmartInit(save_as(original, keras, how, tmp_path), mapping=of_the_export, strict=True).init(second)
        assert_same(values_of(second), values_of(original))


def test_automatic_names_that_contradict_the_places_are_refused(keras, tmp_path):
    model = branched(keras)
    mapping = SmartInit(save_as(branched(keras), keras, "keras", tmp_path)).init(model).mapping
    with refused(model, "contradict the mapping"):
        SmartInit(save_as(branched(keras, False), keras, "keras", tmp_path), mapping=mapping).init(model)


@pytest.mark.parametrize(
    ("then", "now", "fits"),
    [
        (["fc.w"], ["bert.fc.w"], True),
        (["bert.fc.w"], ["fc.w"], True),
        (["model/fc.w"], ["state_dict/module.fc.w"], True),
        (["encoder/fc/w"], ["decoder/fc/w"], False),
        (["fc/w", "ema/fc/w"], ["ema/fc/w"], False),
        (["fc/w"], ["teacher/fc/w", "student/fc/w"], False),
    ],
)
def test_a_wrapper_may_come_or_go_but_is_no_other_part(then, now, fits):
    model, stored = fresh(v=(2,)), {name: noise(2) for name in now}
    mapping = SmartInit({name: noise(2) for name in then}, rename={f"^{then[0]}$": "v"}).init(model).mapping
    if fits:
        SmartInit(stored, mapping=mapping).init(model)
        assert_same(values_of(model), [stored[now[0]]])
    else:
        with refused(model, "the mapping (needs|fits several)"):
            SmartInit(stored, mapping=mapping).init(model)


def test_names_that_differ_only_in_spelling_stay_apart():
    names = ["norm.gamma", "norm.weight", "_w", "w", "dense/w", "dense_0/w"]
    stored = {name: noise(2) for name in names}
    first, second = ({name: tf.Variable(noise(2)) for name in names} for _ in range(2))
    SmartInit(stored, mapping=SmartInit(stored).init(first).mapping, strict=True).init(second)
    assert_same(values_of(second), list(stored.values()))


def test_tensors_that_were_tied_must_still_be_equal():
    torch = pytest.importorskip("torch")
    original = torch.nn.ModuleDict({"a": torch.nn.LayerNorm(2, bias=False), "b": torch.nn.LayerNorm(2, bias=False)})
    original.b.weight = original.a.weight
    model, value = fresh(v=(2,)), noise(2)
    mapping = SmartInit(original, rename={r"^a\.weight": "v"}).init(model).mapping
    SmartInit({"a.weight": value, "b.weight": value.copy()}, mapping=mapping).init(model)
    assert_same(values_of(model), [value])
    with refused(model, "differ"):
        SmartInit({"a.weight": noise(2), "b.weight": noise(2)}, mapping=mapping).init(model)


def test_a_converted_file_with_layer_names_is_not_read_by_places(keras, tmp_path):
    original, model = branched(keras), branched(keras)
    path = save_as(original, keras, "keras", tmp_path)
    by_place = SmartInit(dict(load_checkpoint_vars(path))).init(model).mapping
    in_order = sorted((layer for layer in original.layers if layer.weights), key=lambda x: (len(x.name), x.name))
    named = {f"{layer.name}/vars/{i}": value for layer in in_order for i, value in enumerate(layer.get_weights())}
    with refused(model, "mapping needs"):
        SmartInit(named, mapping=by_place).init(model)
