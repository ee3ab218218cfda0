"""The versions of the mapping format. A mapping is written in the oldest one that holds all its steps."""

import dataclasses

from sessinit.core.conversions import Conversion

NEWEST = 2

# The tags and fields that release 0.2 reads. Any other is of version 2, so a new one needs no entry anywhere.
VERSION_1 = {
    "transpose": {"axes", "layer"},
    "reshape": {"shape"},
    "slice": {"axis", "start", "stop"},
    "skip rows": {"axis", "start", "stop"},
    "join": {"axis"},
    "stack": set(),
    "reorder": {"axis", "order", "meaning"},
    "reorder rows from channels-first": {"channels"},
    "flip": {"axes"},
    "repeat over positions": {"shape"},
    "sum": {"what"},
    "shift": {"amount", "start", "stop"},
    "fill": {"number", "shape", "dtype", "meaning"},
    "moving average": set(),
    "copy the overlap": {"shape"},
    "remap rows": {"axis", "rows"},
    "adapt input channels": {"axis", "channels"},
    "resize the position grid": {"class_tokens", "old", "new", "method"},
    "dequantise": {"block", "divides", "factor"},
    "unpack int4": {"axis", "size"},
    "spread over the groups": {"axis"},
    "multiply out the weight norm": set(),
    "divide by the spectral norm": {"axis"},
    "apply the pruning mask": set(),
}


def stored_fields(conversion: Conversion) -> dict[str, object]:
    """A field that has its default is left out, so a field that is added later costs only those who use it."""
    values = ((field, getattr(conversion, field.name)) for field in dataclasses.fields(conversion))
    return {field.name: value for field, value in values if value != field.default}


def version_of(conversion: Conversion) -> int:
    is_old = conversion.tag in VERSION_1 and stored_fields(conversion).keys() <= VERSION_1[conversion.tag]
    return 1 if is_old else NEWEST
