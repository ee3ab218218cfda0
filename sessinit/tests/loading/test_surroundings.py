"""A load depends on nothing around it: the process, the thread, the working directory, or what a variable held."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf

from sessinit import AutoResume, SmartInit, save_checkpoint_vars, transforms
from sessinit.tests.helpers import ROOT, assert_same, fresh, noise, python, values_of

LARGE = (3000, 3000)  # past the size that is read once and held, so that it is written in place


def test_a_forked_worker_and_a_thread_that_outlives_the_script_both_load():
    assert python(ROOT / "sessinit/tests/programs/late_loads.py").stdout.split() == ["forked", "late"]


def test_what_a_variable_held_has_no_bearing():
    stored = {"shapeless": noise(*LARGE), "spoilt": noise(*LARGE)}
    model = {"shapeless": tf.Variable(0.0, shape=tf.TensorShape(None)), "spoilt": tf.Variable(tf.fill(LARGE, np.nan))}
    SmartInit(stored, only="shapeless").init(model)
    tf.debugging.enable_check_numerics()
    try:
        SmartInit(stored, only="spoilt").init(model)
    finally:
        tf.debugging.disable_check_numerics()
    assert_same(values_of(model), list(stored.values()))


def test_a_closed_stderr(monkeypatch, tmp_path):
    with open(tmp_path / "log", "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
    assert list(SmartInit({"w": 1.0, "spare": 2.0}, progress=True).init(fresh(w=())).loaded) == ["w"]


def test_neither_a_strategy_nor_its_report_keeps_a_model_alive():
    init, model = SmartInit({"w": 2.0}), tf.Module()
    model.w = tf.Variable(0.0)
    gc.disable()
    try:
        report, variable = init.init(model), weakref.ref(model.w)
        assert init.report is report and report.loaded["w"].variable is model.w
        del model
        assert variable() is None and len(report.mapping.sections[0].items) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (transforms.overlap(), (6, 3)),
        (transforms.transpose(), (2, 4)),
        (transforms.reshape(), (2, 4)),
        (transforms.adapt_input_channels(), (1, 2)),
        (transforms.flatten_to_channels_last(2), (4, 2)),
        (transforms.resize_position_grid(0), (9, 2)),
        (transforms.remap_vocabulary(list("abcd"), list("dx")), (2, 2)),
    ],
)
def test_a_strategy_with_a_built_in_step_can_be_pickled(step, shape):
    init = SmartInit({"w": noise(4, 2)}, transform={"w": step})
    first, second = ({"w": tf.Variable(tf.zeros(shape))} for _ in "ab")
    init.init(first)
    pickle.loads(pickle.dumps(init)).init(second)
    assert_same(values_of(first), values_of(second))


@pytest.mark.parametrize(
    "make", [SmartInit, AutoResume, lambda folder: AutoResume(folder, pattern=folder + "/model-{step}")]
)
def test_a_relative_path_means_the_same_file_after_chdir(make, tmp_path, monkeypatch):
    for value, home in enumerate("ab"):
        save_checkpoint_vars({"w": float(value)}, tmp_path / home / "run/model-1")
    monkeypatch.chdir(tmp_path / "a")
    init = make("run")
    monkeypatch.chdir(tmp_path / "b")
    init.init(model := fresh(w=()))
    assert model["w"] == 0
