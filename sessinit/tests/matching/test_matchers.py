"""The matchers on listings that are made by hand. They need no TensorFlow."""

import re

import pytest

from sessinit.core import live
from sessinit.core.entries import Entry
from sessinit.core.faults import Kind
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.matching.options import make_options
from sessinit.planning.planner import make_plan
from sessinit.transforms import split


def plan(stored, wanted, **options):
    """Each side is names with spaces between them, and a size after a colon where it is not 3."""

    def parsed(text):
        return [(name, (int(size or 3),)) for name, _, size in (word.partition(":") for word in text.split())]

    listing = Listing(
        "file", "npz", {name: Entry(name, shape, "float32", label=name) for name, shape in parsed(stored)}
    )
    variables = [
        Variable(name, shape, "float32", identity=index, own_name=name)
        for index, (name, shape) in enumerate(parsed(wanted))
    ]
    return make_plan(
        listing, Model(variables, [live.VARIABLE_NAMES], layer_kinds=frozenset({"dense"})), make_options(options)
    )


def pairs(made):
    return {a.variable.name: (a.value.entries[0].name, a.reason) for a in made.assignments}


def test_each_pair_has_its_reason():
    made = plan("a/w old/w dense_4/w dense_5/w", "a/w new/w dense/w dense_1/w", rename={"^old": "new"})
    assert pairs(made) == {
        "a/w": ("a/w", "name"),
        "new/w": ("old/w", "stated"),
        "dense/w": ("dense_4/w", "order"),
        "dense_1/w": ("dense_5/w", "order"),
    }


def test_equal_counters_are_no_evidence():
    assert pairs(plan("dense_1/w dense_2/w", "dense_2/w dense_3/w"))["dense_2/w"][0] == "dense_1/w"


def test_two_answers_make_no_pair():
    made = plan("dense_7/w dense_8/w", "dense/w dense_1/w dense_2/w")
    assert not made.assignments and [fault.kind for fault in made.faults] == [Kind.AMBIGUOUS]


def test_a_shape_can_leave_one_answer():
    made = plan("dense_7/w dense_8/w:5", "dense/w dense_1/w:9 dense_2/w:5")
    assert {name: entry for name, (entry, _) in pairs(made).items()} == {
        "dense/w": "dense_7/w",
        "dense_2/w": "dense_8/w",
    }


def test_an_equal_shape_alone_is_no_evidence():
    assert [fault.kind for fault in plan("encoder/w", "decoder/w").faults] == [Kind.NO_MATCH]


@pytest.mark.parametrize(
    "rule", ["^ab?c", "^ab*c", "^ab{0}c", "^x|ac", "(?i)^AC", "^ab(?#b)?c", "c", "^a[c]", r"^a\.?c"]
)
def test_a_rule_applies_however_it_begins(rule):
    new = re.sub(rule, "new", "ac/w")
    assert pairs(plan("ac/w", new, rename={rule: "new"})) == {new: ("ac/w", "stated")}


def test_a_rule_sees_what_the_rules_before_it_made():
    assert set(pairs(plan("a/w b/w", "d/w e/w", rename={"^b/": "e/", "^a/": "c/", "^c/": "d/"}))) == {"d/w", "e/w"}


def test_a_split_does_not_choose_between_two_entries_of_one_name():
    options = {"transform": {"qk": split("q", "k", axis=0)}}
    assert "no single qk" in plan("qk:6 old:6", "q k", rename={"old": "qk"}, **options).faults[1].cause
    made = plan("qk:6 old:6", "q k", rename={"old": "qk"}, ignore="qk", **options)
    assert pairs(made) == {"q": ("old", "stated"), "k": ("old", "stated")} and not made.faults
