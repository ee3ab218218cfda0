"""Values as JSON: {"from": a name or a list of values, "steps": [{"do": a kind of conversion, ...its fields}]}."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from sessinit.core.conversions import KINDS, Conversion
from sessinit.core.errors import require
from sessinit.core.stored import Entry, Shape
from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms import encodings, surgery  # noqa: F401  (defining a conversion enters it in KINDS)

_PLAIN = {"int": (int,), "float": (int, float), "str": (str,), "bool": (bool,)}


def to_json(value: Value) -> dict[str, Any]:
    if isinstance(value, Entry):
        return {"from": value.name}
    fields = dataclasses.asdict(value.conversion)
    step = {"do": value.conversion.tag, **{name: field for name, field in fields.items() if field != ""}}
    if len(value.inputs) != 1:
        return {"from": [to_json(inner) for inner in value.inputs], "steps": [step]}
    inner = to_json(value.inputs[0])
    return {"from": inner["from"], "steps": [*inner.get("steps", ()), step]}


def from_json(data: dict[str, Any], entries: Mapping[str, Entry], target: Shape) -> Value:
    origin = data["from"]
    values: list[Value]
    values = [entries[origin]] if isinstance(origin, str) else [from_json(inner, entries, target) for inner in origin]
    for step in data.get("steps", ()):
        result = convert(_conversion(step), *values)
        # No sound conversion makes more than its inputs or the variable hold, so a mapping cannot ask for memory.
        most = max(math.prod(target), sum(math.prod(known_shape(value)) for value in values))
        require(math.prod(known_shape(result)) <= most, f"'{step['do']}' makes too large a value")
        values = [result]
    (value,) = values
    return value


def _conversion(step: dict[str, Any]) -> Conversion:
    require(step["do"] in KINDS, f"the step '{step['do']}' is unknown")
    cls, given = KINDS[step["do"]], {name: value for name, value in step.items() if name != "do"}
    for field in dataclasses.fields(cls):
        if field.name not in given:
            continue
        value, plain = given[field.name], _PLAIN.get(getattr(field.type, "__name__", str(field.type)))
        sound = type(value) in plain if plain else isinstance(value, list) and all(type(n) is int for n in value)
        require(sound, f"the {field.name} of '{step['do']}' is {value!r}")
        given[field.name] = value if plain else tuple(value)
    return cls(**given)
