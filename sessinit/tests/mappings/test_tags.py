"""The steps of mapping version 1. Files hold these words, so they never change."""

import dataclasses

from sessinit.mappings.serial import KINDS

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
    assert {tag: " ".join(field.name for field in dataclasses.fields(KINDS[tag])) for tag in VERSION_1} == VERSION_1
