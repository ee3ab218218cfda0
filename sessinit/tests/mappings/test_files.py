"""A mapping as a file: its version, and what a reader refuses."""

import json
from dataclasses import dataclass

import pytest

from sessinit import SessInitError, SmartInit, export, transforms
from sessinit.core.conversions import KINDS, Conversion, Flip
from sessinit.core.entries import Entry
from sessinit.core.value import convert
from sessinit.mappings.mapping import Item, Section, WeightMapping, as_mapping
from sessinit.tests.helpers import fresh, noise


@pytest.fixture
def later_steps():
    """A new tag, and an old one with a new field."""

    @dataclass(frozen=True)
    class Lookup(Conversion):
        tag = "look up for a test"
        table: tuple[float, ...]

    @dataclass(frozen=True)
    class WiderFlip(Flip):
        twice: bool = False

    yield Lookup, WiderFlip
    del KINDS[Lookup.tag]
    KINDS[Flip.tag] = Flip


def test_only_a_new_tag_or_field_makes_version_2(later_steps, tmp_path):
    lookup, flip = later_steps
    entry, path = Entry("w", (2,), "float32", label="w"), tmp_path / "m.json"
    for step, version in [(flip((0,)), 1), (flip((0,), twice=True), 2), (lookup((0.5, 1)), 2)]:
        WeightMapping([Section([Item("w", (2,), convert(step, entry))], [entry], {})]).save(path)
        assert json.loads(path.read_text())["version"] == version
        assert ("twice" in path.read_text()) == getattr(step, "twice", False)
        assert as_mapping(path).items[0].value.conversion == step
    path.write_text(path.read_text().replace('"version": 2', '"version": 1'))
    with pytest.raises(SessInitError, match="steps that version 1 does not"):
        as_mapping(path)


def edited(folder, where, changes):
    """A model, and the path of its mapping with `changes` made to one of its objects."""
    model, path = fresh(w=(64, 64)), folder / "m.json"
    SmartInit({"w": noise(64, 64)}, transform={"w": transforms.transpose()}).init(model).mapping.save(path)
    data = json.loads(path.read_text())
    (source,) = data["sources"]
    variable = source["variables"]["w"]
    objects = {"top": data, "source": source, "variable": variable, "tensor": source["tensors"]["w"]}
    {**objects, "step": variable["steps"][0]}[where].update(changes)
    path.write_text(json.dumps(data))
    return model, path


CUT = {"do": "slice", "axis": 0, "start": 0, "stop": 64}
JOIN = {"do": "join", "axis": 0}
FLIP = {"do": "flip", "axes": [0]}
GRID = {"do": "resize the position grid", "class_tokens": 0, "old": [4096, 1], "new": [4096, 1], "method": "bicubic"}
COLUMN = {"do": "reshape", "shape": [4096, 1]}


@pytest.mark.parametrize(
    ("where", "changes", "message"),
    [
        *((where, {"extra": 1}, "unknown key 'extra'") for where in ("top", "source", "variable", "tensor", "step")),
        ("variable", {"from": [{"from": "w", "step": []}]}, "the variable 'w': a value has the unknown key 'step'"),
        ("variable", {"from": "v"}, "not among the tensors"),
        ("variable", {"steps": [{"do": "flip"}]}, "lacks the key 'axes'"),
        ("variable", {"steps": [{**CUT, "stop": 3}]}, r"its steps give \(3, 64\)"),
        ("variable", {"steps": [FLIP] * 101}, "depth limit"),
        ("variable", {"from": [{"from": "w", "steps": [FLIP] * 60}], "steps": [FLIP] * 60}, "depth limit"),
        ("variable", {"from": [{"from": "w"}] * 600, "steps": [JOIN, CUT]}, "memory limit"),
        ("variable", {"from": [{"from": "w", "steps": [{**CUT, "stop": 0}]}] * 600 + [{"from": "w"}], "steps": [JOIN]},
         "memory limit"),
        ("variable", {"steps": [COLUMN, GRID]}, "memory limit"),
        ("variable", {"steps": [COLUMN, {**GRID, "method": "nearest"}]}, "'nearest' is unknown"),
        ("step", {"do": "turn"}, "'turn' is unknown"),
        ("step", {"axes": [True, False]}, "no int"),
        ("source", {"ties": {"v": "u"}}, "the tie 'v'"),
        ("top", {"not_loaded": "w"}, "no list"),
        ("top", {"version": 3, "extra": 1}, "Upgrade sessinit"),
    ],
)  # fmt: skip
def test_an_unsound_mapping_is_refused_as_it_is_read(where, changes, message, tmp_path):
    model, path = edited(tmp_path, where, changes)
    with pytest.raises(SessInitError, match=message):
        SmartInit({"w": noise(64, 64)}, mapping=path)
    with pytest.raises(SessInitError, match=message):
        export(model, tmp_path / "out.npz", mapping=path)


def test_a_key_may_not_occur_twice(tmp_path):
    _, path = edited(tmp_path, "top", {})
    path.write_text(path.read_text().replace('"from": "w"', '"steps": [], "from": "w"'))
    with pytest.raises(SessInitError, match="'steps' occurs twice"):
        as_mapping(path)
