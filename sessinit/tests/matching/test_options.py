"""Names, options, chains and fitting, on plain variables."""

import fnmatch
import json
import pickle
import random
from collections.abc import Mapping

import numpy as np
import pytest
import tensorflow as tf

import sessinit
from sessinit import ChainInit, DictRestore, SaverRestore, SaverRestoreRelaxed, SessInitError, SmartInit
from sessinit.matching.patterns import Patterns
from sessinit.tests import models
from sessinit.tests.helpers import (
    assert_same,
    fresh,
    noise,
    python,
    randomise,
    refused,
    save_v1,
    session_of,
    v1,
    values_of,
)

BFLOAT16 = tf.bfloat16.as_numpy_dtype


def test_smart_init_returns_tensorpacks_classes(tmp_path):
    checkpoint = save_v1(tmp_path / "m", {"w": noise(1)})
    np.savez(tmp_path / "m.npz", w=noise(1))
    for given, options, expected in [
        (None, {}, sessinit.JustCurrentSession),
        ("", {}, sessinit.JustCurrentSession),
        (checkpoint, {}, SaverRestore),
        (checkpoint, {"ignore_mismatch": True}, SaverRestoreRelaxed),
        (tmp_path / "m.npz", {}, DictRestore),
        ({"w": 1}, {}, DictRestore),
        ((checkpoint, None), {}, ChainInit),
    ]:
        init = sessinit.get_model_loader(given, **options)
        assert type(init) is type(pickle.loads(pickle.dumps(init))) is expected
    restorer = SaverRestore(checkpoint + ".index", "p", ["a"])
    assert (restorer.path, restorer.prefix, restorer.ignore) == (checkpoint, "p", ["a:0"])


def test_importing_does_not_import_tensorflow():
    assert python("-c", "import sessinit, sys; print('tensorflow' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda: SmartInit(7),
        lambda: SmartInit(np.ones(3)),
        lambda: SmartInit({"w": 1}, rename={"(": ""}),
        lambda: SmartInit({"w": 1}, rename=["w"]),
        lambda: SmartInit({"w": 1}, layout="jax"),
        lambda: SmartInit({"w": 1}, transform={"w": 3}),
        lambda: SmartInit({"w": 1}, ignore=[3]),
        lambda: SmartInit(DictRestore({"w": 1}), prefix="a"),
        lambda: SmartInit({"w": 1}).init("model"),
        lambda: SmartInit({"w": 1}).init([np.ones(1)]),
        lambda: SmartInit({"w": None}).init(fresh(w=())),
        lambda: SmartInit({3: 1.0}).init(fresh(w=())),
        lambda: DictRestore("path"),
        lambda: ChainInit(["path"]),
    ],
)
def test_wrong_arguments(call):
    with pytest.raises(SessInitError):
        call()


@pytest.mark.parametrize("prefix", ["a", "a/"])
def test_prefix_is_whole_path_parts(prefix):
    model = fresh(a__w=(2,), ab__w=(2,), a_w=(2,))
    assert list(SmartInit({"w:0": noise(2)}, prefix=prefix).init(model).loaded) == ["a/w"]


def test_ignore():
    model = fresh(net__a=(2,), net__b=(2,), net__c=(2,), net__d=(2,))
    stored = {name: noise(2) for name in "abcd"}
    report = SmartInit(stored, prefix="net", ignore=["a:0", "net/[b]"], strict=True).init(model)
    assert (list(report.loaded), list(report.skipped)) == (["net/c", "net/d"], ["net/a", "net/b"])
    assert list(SmartInit(stored, prefix="net", ignore="net/c").plan(model).skipped) == ["net/c"]


def test_rename_rules_apply_in_order_before_prefix():
    model, value = fresh(p__c=(2,)), noise(2)
    SmartInit({"a": value}, rename={"^a": "b", "^b": "c"}, prefix="p").init(model)
    assert_same(values_of(model), [value])
    assert SmartInit({"P/C": value}, rename=str.lower).plan(model).loaded["p/c"].entry == "P/C"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"^x": "y"}}, "changes no name"),
        ({"rename": {"^b": "a"}}, "one name"),
        ({"rename": lambda name: 1 / 0}, "ZeroDivisionError"),
        ({"prefix": "nowhere"}, "nothing matches"),
        ({"strict": True}, "strict.*new"),
        ({"transform": {"typo": abs}}, "hits nothing"),
    ],
)
def test_faults_in_options(options, message):
    model = fresh(a=(2,), b=(2,), new=(2,))
    init = SmartInit({"a": noise(2), "b": noise(2)}, **options)
    with refused(model, message) as caught:
        init.init(model)
    assert init.plan(model).faults == caught.value.report.faults


@pytest.mark.parametrize("wrapper", ["state_dict/", "model/", "module.", "model/_orig_mod."])
def test_wrappers_are_stepped_through(wrapper):
    model, value = fresh(b=(2,)), noise(2)
    report = SmartInit({wrapper + "a": value, "epoch": 3}, rename={"^a": "b"}).init(model)
    assert_same(values_of(model), [value])
    assert wrapper in report.notes[0]
    assert list(SmartInit({"model/b": value}).plan(fresh(model__b=(2,))).loaded) == ["model/b"]


def test_chain(tmp_path):
    model = fresh(a=(2,), b=(2,), c=(2,))
    first, second = {"a": noise(2), "b": noise(2)}, {"b": noise(2), "c": noise(2)}
    path = save_v1(tmp_path / "m", first)
    report = SmartInit([path, second], strict=True).init(model)
    assert_same(values_of(model), [first["a"], *second.values()])
    assert [item.source for item in report.loaded.values()] == [path, "<dict>", "<dict>"]
    assert not report.missing and json.loads(json.dumps(report.to_dict()))["loaded"]["a"]["source"] == path
    with refused(model, "strict.*: c"):
        ChainInit([SmartInit(path), ChainInit([SmartInit({"a": noise(2)})])], strict=True).init(model)
    with refused(model, "does not fit"):
        SmartInit([{"a": noise(2)}, {"b": noise(3)}]).init(model)


def test_an_earlier_value_stands_when_the_later_is_skipped():
    model, value = {"w": tf.Variable(noise(2, dtype=np.float16))}, noise(2, dtype=np.float16)
    SmartInit([{"w": value}, {"w": np.float32([1e9, 1])}], ignore_mismatch=True).init(model)
    assert_same(values_of(model), [value])


@pytest.mark.parametrize(
    ("stored", "wanted", "exact", "relaxed"),
    [
        (noise(2, dtype="f2"), noise(2), True, True),
        (np.int32([1, 2]), np.int64([0, 0]), True, True),
        (noise(2, dtype="f8"), noise(2), False, True),
        (np.int64([1, 2]), np.int8([0, 0]), False, True),
        (np.float64([np.inf, np.nan]), noise(2), False, True),
        (np.int64([1, 200]), np.int8([0, 0]), False, False),
        (np.int32([-1, 2]), np.uint32([0, 0]), False, False),
        (np.float32([7e4, 1]), noise(2, dtype="f2"), False, False),
        (np.int64([1, 2]), noise(2), False, False),
        (noise(2), np.int32([0, 0]), False, False),
        (noise(2, dtype=BFLOAT16), noise(2, dtype="f2"), False, True),
        (np.array([7e4, 1], BFLOAT16), noise(2, dtype="f2"), False, False),
        (noise(1, 3, 1), noise(3), False, True),
        (noise(2, 3, 4), noise(6, 4), False, True),
        (noise(6), noise(2, 1, 3), False, True),
        (noise(2, 3), noise(3, 2), False, False),
        (noise(2, 6), noise(4, 3), False, False),
        (noise(1), noise(3), False, False),
    ],
)
def test_how_values_fit(stored, wanted, exact, relaxed, tmp_path):
    path = save_v1(tmp_path / "m", {"w": stored})
    for init, fits in (
        (SaverRestore(path), exact),
        (DictRestore({"w": stored}), relaxed),
        (SaverRestoreRelaxed(path), relaxed),
    ):
        model = {"w": tf.Variable(wanted)}
        if fits:
            report = init.init(model)
            assert_same(values_of(model), [stored.astype(wanted.dtype).reshape(wanted.shape)])
            assert report.loaded["w"].steps and bool(report.warnings) != exact
        elif isinstance(init, SaverRestoreRelaxed):
            assert list(init.init(model).skipped) == ["w"]
            assert_same(values_of(model), [wanted])
        else:
            with refused(model, "w: .*does not fit"):
                init.init(model)


def test_mappings_of_anything():
    model = {**fresh(a=(2,), b=(2,), c=(), d__e=(2,)), "step": tf.Variable(0), "text": tf.Variable("")}
    swapped = {"a": model["b"], "b": model["a"], "c": 1, "d": {"e": [0.5, 2], "setting": None}, "step": 7, "text": "é"}
    a, b = values_of(model)[:2]
    assert not SmartInit(swapped, strict=True).init(model).warnings
    assert_same(values_of(model), [b, a, 1, [0.5, 2], 7, "é".encode()])

    class Lazy(Mapping):
        __getitem__, __iter__, __len__ = (
            lambda self, key: tf.constant(a),
            lambda self: iter("a"),
            lambda self: 1,
        )

    SmartInit(Lazy()).init(model)
    assert_same(values_of(model)[:1], [a])


def test_a_shared_name_is_an_error_only_when_something_answers_to_it():
    twins, other = [tf.Variable(noise(2), name="w") for _ in "ab"], tf.Variable(noise(2), name="other")
    assert list(SmartInit({"other": noise(2)}).init([*twins, other]).loaded) == ["other"]
    with refused(dict(enumerate(twins)), "name of 2 variables"):
        SmartInit({"w": noise(2)}).init(twins)


@pytest.mark.parametrize("name", ["block1/proj/kernel", "net/block1/proj/kernel", "blocks/1/proj/kernel"])
def test_naming_schemes(keras, name):
    model, value = models.subclassed(keras), noise(4, 4)
    assert list(SmartInit({name: value}).init(model).loaded) == ["blocks/1/proj/kernel"]
    assert_same(values_of(model.blocks[1].proj)[:1], [value])


def test_one_scheme_for_a_whole_source(keras):
    stored = {"block0/proj/bias": noise(4), "block1/proj/bias": noise(4), "blocks/0/norm/beta": noise(4)}
    report = SmartInit(stored).init(models.subclassed(keras))
    assert (report.sources[0].scheme, report.unused) == ("layer names", ["blocks/0/norm/beta"])


def test_a_module_that_holds_a_keras_model(keras):
    holder, value = tf.Module(), noise(3, 3)
    holder.net = randomise(models.stack(keras, "fc"))
    SmartInit({"net/fc/kernel": value}).init(holder)
    assert_same(values_of(holder.net)[:1], [value])


def test_a_tied_variable_needs_equal_entries():
    module, value = tf.Module(), noise(2)
    module.embed = module.head = tf.Variable(noise(2))
    assert list(SmartInit({"embed": value, "head": value.copy()}).init(module).loaded) == ["embed"]
    differing = {"embed": noise(2), "head": noise(2)}
    with refused(module, "shared.*differ"):
        SmartInit(differing).init(module)
    SmartInit(differing, ignore="embed").init(module)
    assert_same(values_of(module), [differing["head"]])


def test_init_inside_a_trace_embeds_nothing():
    model, value = fresh(w=(300, 300)), noise(300, 300)

    @tf.function(autograph=False)
    def read():
        SmartInit({"w": value}).init(model)
        return model["w"] * 1

    assert_same([read()], [value])
    assert read.get_concrete_function().graph.as_graph_def().ByteSize() < 5000


def test_session_update_and_mismatch_logger(caplog):
    with session_of(lambda: [v1.Variable(noise(2), name=name) for name in "ab"]) as (session, variables):
        update, value, other = sessinit.SessionUpdate(session, variables), noise(1, 2), session.run(variables[1])
        update.update({"a:0": value})
        for wrong in ({"a:0": noise(2), "b:0": noise(3)}, {"c:0": noise(2)}):
            with pytest.raises(SessInitError):
                update.update(wrong)
        assert_same(session.run(variables), [value[0], other])
        assert_same([update.relaxed_value_for_var(value.astype("f8"), variables[0])], value)
        assert update.relaxed_value_for_var(noise(3), variables[0], ignore_mismatch=True) is None
    mismatches = sessinit.MismatchLogger("graph", "checkpoint")
    mismatches.add("w:0")
    mismatches.log()
    assert caplog.messages[-1] == "In the graph but not in the checkpoint: w"


def test_globs_match_as_fnmatch_does():
    rng, pieces = random.Random(0), ["a", "b", "/", "*", "?", "[ab]", "[!a]", "["]
    for _ in range(300):
        globs = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(6)]
        name = "".join(rng.choices("ab/[", k=rng.randint(0, 4)))
        expected = [glob for glob in globs if glob == name or fnmatch.fnmatchcase(name, glob)]
        assert Patterns(globs).matching([name]) == expected
