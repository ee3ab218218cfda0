"""What an `ignore` pattern covers, and when it is an error."""

import numpy as np
import pytest
import tensorflow as tf

from sessinit import SaverRestore, SmartInit, load_checkpoint_vars, save_checkpoint_vars
from sessinit.cli.main import main
from sessinit.tests.helpers import assert_same, fresh, noise, randomise, refused, values_of
from sessinit.tests.models import stack

NAMES = ["body/w", "head/w", "head/out/w", "head2/w"]


@pytest.mark.parametrize("separator", ["/", "."])
@pytest.mark.parametrize("pattern", ["head", "head/", "h?ad"])
def test_a_name_covers_its_scope_and_no_longer_name(pattern, separator):
    stored = {name.replace("/", separator): noise(2) for name in NAMES}
    model = {name: tf.Variable(noise(2)) for name in stored}
    before = values_of(model)
    SmartInit(stored, ignore=pattern, strict=True).init(model)
    new = list(stored.values())
    assert_same(values_of(model), [new[0], before[1], before[2], new[3]])


@pytest.mark.parametrize("pattern", ["heads/*", "hea", "w"])
def test_a_pattern_that_hits_nothing_is_refused(pattern, tmp_path):
    model = fresh(body__w=(2,), head__w=(2,))
    save_checkpoint_vars({name: noise(2) for name in model}, tmp_path / "m")
    for init in (SmartInit(tmp_path / "m", ignore=[pattern]), SaverRestore(tmp_path / "m", ignore=pattern)):
        with refused(model, "hits nothing"):
            init.init(model)


@pytest.mark.parametrize(
    "pattern", ["global_step", "*/Adam*", "optimizer/*", "learning_rate:0", "*.num_batches_tracked"]
)
def test_a_name_of_training_state_may_stay_idle(pattern):
    report = SmartInit({"w": noise(2)}, ignore=pattern).init(fresh(w=(2,)))
    assert list(report.loaded) == ["w"] and not report.warnings


def test_only_literal_names_may_stay_idle_in_tensorpacks_list(tmp_path):
    model = fresh(w=(2,))
    save_checkpoint_vars({"w": noise(2)}, tmp_path / "m")
    with refused(model, "hits nothing"):
        SaverRestore(tmp_path / "m", ignore=["linear/*"]).init(model)
    assert "linear/W" in SaverRestore(tmp_path / "m", ignore=["linear/W"]).init(model).warnings[0]


def test_a_list_needs_a_hit_in_one_source_only():
    model = fresh(a=(2,), b=(2,))
    assert SmartInit([{"a": noise(2), "old": noise(2)}, {"b": noise(2)}], ignore="old", strict=True).init(model).ok


def numbered(keras, first, *widths):
    layers = [keras.layers.Dense(width, name=f"dense_{first + index}") for index, width in enumerate(widths)]
    return randomise(keras.Sequential([keras.Input((3,)), *layers], name="net"))


@pytest.mark.parametrize("widths", [(4, 5, 2), (4, 5)])
def test_a_counter_that_means_two_layers_is_refused(keras3, widths, tmp_path):
    saved, model = numbered(keras3, 1, 4, 5, 2), numbered(keras3, 3, *widths)
    saved.save(tmp_path / "m.keras")
    with refused(model, "one layer in the source and another in the model") as caught:
        SmartInit(tmp_path / "m.keras", ignore="dense_3").init(model)
    assert '"layers/dense_2" for the stored layer' in str(caught.value)
    SmartInit(tmp_path / "m.keras", ignore="layers/dense_2", strict=True).init(model)
    assert_same(values_of(model)[:4], values_of(saved)[:4])


@pytest.mark.parametrize("given", [{"kernel": (3, 3)}, {"bias": (3,)}])
@pytest.mark.parametrize("patterns", ["head", ["head/kernel", "head/bias"]])
def test_strict_wants_the_rest_of_what_a_later_source_begins(keras, given, patterns):
    model = stack(keras, "body", "head")
    old = {
        f"{layer}/{leaf}": noise(*[3] * rank)
        for layer in ("body", "head")
        for leaf, rank in (("kernel", 2), ("bias", 1))
    }
    head = {leaf: noise(*shape) for leaf, shape in given.items()}
    (other,) = {"head/kernel", "head/bias"} - {"head/" + leaf for leaf in given}
    with refused(model, f"strict is set.*{other}"):
        SmartInit([SmartInit(old, ignore=patterns), SmartInit(head, prefix="head")], strict=True).init(model)
    chain = [SmartInit(old, ignore=patterns), SmartInit(head, prefix="head", ignore=other)]
    assert list(SmartInit(chain, strict=True).init(model).skipped) == [other]


def test_the_command_line_takes_scopes_and_writes_nothing_after_a_miss(tmp_path, capsys):
    source, out = str(tmp_path / "in.npz"), tmp_path / "out.npz"
    np.savez(source, **{name: noise(2) for name in NAMES})
    assert (
        main(["convert", source, str(out), "--ignore", "heads"]) == main(["diff", source, source, "--ignore", "x"]) == 2
    )
    assert "hits nothing" in capsys.readouterr().err and not out.exists()
    assert main(["convert", source, str(out), "--ignore", "head", "--ignore", "global_step"]) == 0
    assert list(load_checkpoint_vars(out)) == ["body/w", "head2/w"]
