import io
import json
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from sessinit import SmartInit
from sessinit.tests.helpers import assert_same, fresh, noise, refused, values_of

LEAVES = {
    "attn/query/kernel": (4, 4),
    "attn/key/kernel": (4, 4),
    "attn/query/bias": (4,),
    "norm/gamma": (4,),
    "norm/beta": (4,),
}
SHAPES = {f"backbone/block{i}/{leaf}": shape for i in (0, 1, 2, 10) for leaf, shape in LEAVES.items()}
SHAPES |= {"backbone/stem/kernel": (3, 4), "backbone/stem/bias": (4,)}
RENAMINGS = [
    ("^backbone/", ""),
    ("^backbone/", "resnet_v2/"),
    ("^", "tower0/"),
    ("^", "a/b/"),
    ("kernel$", "W"),
    ("bias$", "biases"),
    ("gamma$", "scale"),
    ("beta$", "offset"),
    ("block", "layer_"),
    (r"block(\d+)", r"h/\1"),
    ("/attn/", "/self_attention/"),
    ("/attn/", "/"),
    ("/norm/", "/LayerNorm/"),
    ("$", "/value"),
    ("/", "."),
]


def pasted(hint):
    return eval(f"dict({re.search(r'[a-z]+=.*(?= would)', hint)[0]})")


@settings(max_examples=150)
@given(st.sets(st.integers(0, len(RENAMINGS) - 1), min_size=1, max_size=3))
def test_hints_undo_a_systematic_renaming(chosen):
    model, names = {name: tf.Variable(noise(*shape)) for name, shape in SHAPES.items()}, list(SHAPES)
    for index in sorted(chosen):
        names = [re.sub(*RENAMINGS[index], name) for name in names]
    stored = {name: noise(*shape) for name, shape in zip(names, SHAPES.values(), strict=True)}
    hints = SmartInit(stored).plan(model).hints
    assert len(hints) == 1
    SmartInit(stored, strict=True, **pasted(hints[0])).init(model)
    assert_same(values_of(model), list(stored.values()))


@pytest.mark.parametrize(
    ("stored", "hint"),
    [
        ({"fc/kernel": (2, 3), "fc/bias": (3,)}, 'prefix="net" would match 2 more'),
        (
            {"tower0/net/fc/kernel": (2, 3), "tower0/net/fc/bias": (3,)},
            'rename={"^tower0/": ""} would match 2 more',
        ),
        ({"net/fc/W": (2, 3)}, 'rename={"/W$": "/kernel"} would match 1 more'),
        ({"net/fc/kernel": (3, 2)}, "this looks transposed"),
        ({"net/fc/kernel": (2, 5), "net/fc/bias": (5,)}, 'ignore="net/fc/*"'),
        ({"net/fc/bias/ExponentialMovingAverage": (3,)}, "ema=True would match 1 more"),
    ],
)
def test_hints_are_in_the_error_and_never_applied(stored, hint):
    model = fresh(net__fc__kernel=(2, 3), net__fc__bias=(3,))
    with refused(model, re.escape(hint)):
        SmartInit({name: noise(*shape) for name, shape in stored.items()}).init(model)


def test_no_hint_where_two_answers_are_equally_good():
    assert not SmartInit({"n/foo": noise(2), "n/qux": noise(2)}).plan(fresh(n__left=(2,), n__right=(2,))).hints


def test_a_large_mismatch_fits_one_screen(caplog):
    leaves = [
        f"{layer}/{leaf}" for layer in ("attn/q", "attn/k", "attn/v", "mlp/up", "mlp/down") for leaf in ("w", "b")
    ]
    model = {f"block{i}/{leaf}": tf.Variable(noise(2)) for i in range(24) for leaf in leaves} | fresh(stem=(480,))
    stored = {f"old{i}/{leaf}": noise(3) for i in range(24) for leaf in leaves} | {"stem": noise(480)}
    text = str(SmartInit(stored).init(model))
    assert text.startswith("Loaded 1 of 241 variables (50% of the parameters) from <dict>\n")
    assert len(text.splitlines()) < 20 and "block{0..23}/attn/q/*  (48)" in text
    assert "block{0..23}" in caplog.text and "old{0..23}" in caplog.text


def test_names_stay_text(caplog):
    name = "\x1b[31m<script>\n\u202e"
    report = SmartInit({"w": noise(1), name: noise(7)}).init(fresh(w=(1,)))
    for text in (str(report), report._repr_html_(), caplog.text):
        assert r"\x1b[31m" in text and not set(text) & {"\x1b", "\u202e"}
    assert "<script>" not in report._repr_html_() and "<details" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["unused"] == [name]


@pytest.mark.parametrize("terminal", [True, False])
def test_colour_only_on_a_terminal(terminal, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    SmartInit({"w": np.float32(1)}).init(fresh(w=())).show(stream)
    assert ("\x1b[" in stream.getvalue()) == terminal


def test_faults_are_records():
    report = SmartInit([{"w": noise(3)}, {"v": noise(2)}]).plan(fresh(w=(2,), v=(2,)))
    (problem,) = report.problems
    assert (problem.kind, problem.variable, problem.entry, problem.source) == ("misfit", "w", "w", "<dict>")
    assert report.faults == [f"<dict>: w: {problem.cause} (from 'w'). {problem.remedy}"]
    assert json.loads(json.dumps(report.to_dict()))["problems"][0]["kind"] == "misfit"
