"""The steps of mapping version 1. Files hold these words, so they never change."""

import dataclasses

from sessinit.mappings import steps_json
from sessinit.mappings.steps_json import KINDS

VERSION_1 = {
    "transpose": "axes layer",
    "reshape": "shape",
    "slice": "axis start stop",
    "skip rows": "axis start stop",
    "join": "axis",
    "stack": "",
    "reorder": "axis order meaning",
    "reorder rows from channels-first": "channels",
    "flip": "axes",
    "repeat over positions": "shape",
    "sum": "what",
    "shift": "amount start stop",
    "fill": "number shape dtype meaning",
    "moving average": "",
    "copy the overlap": "shape",
    "remap rows": "axis rows",
    "adapt input channels": "axis channels",
    "resize the position grid": "class_tokens old new method",
    "dequantise": "block divides factor",
    "unpack int4": "axis size",
    "spread over the groups": "axis",
    "multiply out the weight norm": "",
    "divide by the spectral norm": "axis",
    "apply the pruning mask": "",
}


def test_the_tags_and_fields_of_version_1_stand():
    assert {tag: set(fields.split()) for tag, fields in VERSION_1.items()} == steps_json.VERSION_1
    for tag, pinned in steps_json.VERSION_1.items():
        fields = dataclasses.fields(KINDS[tag])
        needed = {field.name for field in fields if field.default is dataclasses.MISSING}
        assert needed <= pinned <= {field.name for field in fields}, tag


def test_the_defaults_of_version_1_stand():
    """A file leaves out the fields that have them."""
    defaults = {
        (tag, field.name): field.default
        for tag, pinned in steps_json.VERSION_1.items()
        for field in dataclasses.fields(KINDS[tag])
        if field.name in pinned and field.default is not dataclasses.MISSING
    }
    assert defaults == {
        ("transpose", "layer"): "",
        ("reorder", "meaning"): "",
        ("sum", "what"): "the two biases",
        ("fill", "meaning"): "",
        ("dequantise", "divides"): False,
        ("dequantise", "factor"): 1.0,
    }
