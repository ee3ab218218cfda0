"""Values as JSON: {"from": a name or a list of values, "steps": [{"do": a kind of conversion, ...its fields}]}."""

import dataclasses
import functools
import math
import typing
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from sessinit.core import dtypes, limits
from sessinit.core.conversions import KINDS, Conversion
from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import require, some
from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms import encodings, folded_norms, surgery  # noqa: F401  (defining a conversion enters it in KINDS)

# A value may hold this many numbers at once on its way, or this many times as many as its variable or its tensors.
FREE_NUMBERS, GROWTH = 1 << 21, 8

_JSON_TYPES = {int: (int,), float: (int, float), str: (str,), bool: (bool,)}

NEWEST = 2  # a mapping is written in the oldest version of the format that holds all its steps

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


def _stored_fields(conversion: Conversion) -> dict[str, object]:
    """A field that has its default is left out, so a field that is added later costs only those who use it."""
    values = ((field, getattr(conversion, field.name)) for field in dataclasses.fields(conversion))
    return {field.name: value for field, value in values if value != field.default}


def version_of(conversion: Conversion) -> int:
    is_old = conversion.tag in VERSION_1 and _stored_fields(conversion).keys() <= VERSION_1[conversion.tag]
    return 1 if is_old else NEWEST


def to_json(value: Value) -> dict[str, Any]:
    if isinstance(value, Entry):
        return {"from": value.name}
    step = {"do": value.conversion.tag, **_stored_fields(value.conversion)}
    if len(value.inputs) != 1:
        return {"from": [to_json(inner) for inner in value.inputs], "steps": [step]}
    inner = to_json(value.inputs[0])
    return {"from": inner["from"], "steps": [*inner.get("steps", ()), step]}


def from_json(data: dict[str, Any], entries: Mapping[str, Entry], target: Shape) -> Value:
    """Raises ValueError unless the value fits `target`, within the limits of depth and memory."""
    value = _value(data, entries, limits.DEPTH)
    shape = known_shape(value)
    is_unknown = not target or 0 in target  # as a variable whose shape is not fixed is recorded
    require(is_unknown or math.prod(shape) == math.prod(target), f"its steps give {shape}, and its shape is {target}")
    most = max(FREE_NUMBERS, GROWTH * math.prod(target), sum(map(_allowance, value.entries)))
    peak = _peak(value)
    require(peak <= most, f"its steps hold {peak:,} numbers at once, past the memory limit of {most:,}")
    return value


def require_keys(data: object, what: str, needed: Collection[str], optional: Collection[str] = ()) -> None:
    require(isinstance(data, dict), f"{what} is no JSON object")
    assert isinstance(data, dict)
    unknown = [repr(key) for key in data if key not in needed and key not in optional]
    require(not unknown, f"{what} has the unknown key {some(unknown)}; its keys are {', '.join([*needed, *optional])}")
    absent = [repr(key) for key in needed if key not in data]
    require(not absent, f"{what} lacks the key {some(absent)}")


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. By itself, `json` would keep the last of two equal keys."""
    data = dict(pairs)
    if len(data) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice")
    return data


def typed(value: Any, kind: Any, what: str) -> Any:
    """The JSON value as `kind`: an int, float, str or bool, or a tuple of any number of one such kind."""
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), f"{what} is no list")
        inner = typing.get_args(kind)[0]
        return tuple(typed(item, inner, what) for item in value)
    if type(value) not in _JSON_TYPES[kind]:
        raise ValueError(f"{what} has {value!r:.40}, which is no {kind.__name__}")
    return value


def _value(data: dict[str, Any], entries: Mapping[str, Entry], depth_left: int) -> Value:
    require_keys(data, "a value", ["from"], ["steps"])
    origin, steps = data["from"], data.get("steps", [])
    require(isinstance(origin, (str, list)), "'from' is neither a name nor a list")
    require(isinstance(steps, list), "'steps' is no list")
    require(len(steps) <= depth_left, f"its steps go past the depth limit of {limits.DEPTH}")
    values: list[Value]
    if isinstance(origin, str):
        require(origin in entries, f"it comes from {origin!r}, which is not among the tensors")
        values = [entries[origin]]
    else:
        require(bool(steps), "it comes from a list, and no step makes one value of that")
        values = [_value(inner, entries, depth_left - len(steps)) for inner in origin]
    for step in steps:
        values = [convert(_conversion(step), *values)]
        shape = known_shape(values[0])
        require(len(shape) <= limits.RANK and min(shape, default=0) >= 0, f"'{step['do']}' gives an impossible shape")
    return values[0]


def _conversion(step: dict[str, Any]) -> Conversion:
    require(isinstance(step, dict) and "do" in step, "a step lacks the key 'do'")
    tag = step["do"]
    require(tag in KINDS, f"the step {tag!r} is unknown; if a newer sessinit wrote it, upgrade")
    cls, types = KINDS[tag], _field_types(tag)
    needed = [field.name for field in dataclasses.fields(cls) if field.default is dataclasses.MISSING]
    require_keys(step, f"the step '{tag}'", ["do", *needed], [name for name in types if name not in needed])
    return cls(**{name: typed(step[name], types[name], f"the {name} of '{tag}'") for name in types if name in step})


@functools.cache
def _field_types(tag: str) -> dict[str, Any]:
    hints = typing.get_type_hints(KINDS[tag])
    return {field.name: hints[field.name] for field in dataclasses.fields(KINDS[tag])}


def _allowance(entry: Entry) -> int:
    """Integers may be packed codes, four to a byte, which are held together with their scales."""
    return GROWTH * (entry.nbytes if dtypes.kind(entry.dtype) == "int" else math.prod(entry.shape))


def _peak(value: Value) -> int:
    """How many numbers are held at once, roughly. A slice is a view, so it keeps all of its input."""
    size = math.prod(known_shape(value))
    if isinstance(value, Entry):
        return size
    return max(size, value.conversion.scratch_size(), sum(map(_peak, value.inputs)))
