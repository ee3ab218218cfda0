"""Applying `split` and `join` to named values."""

import re
from collections.abc import Callable, Mapping

from sessinit.core.errors import SessInitError, require, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.value import Value
from sessinit.transforms.regroup import Regroup, join_values, split_value

Named = dict[str, list[Value]]


def regroup(
    values: Named, rules: Mapping[str, Regroup], spell: Callable[[str], str]
) -> tuple[list[Fault], list[Fault]]:
    """Changes `values`. Returns the faults of rules that find nothing, and those of rules that cannot be applied."""
    idle, faults = [], []
    for pattern, how in rules.items():
        whole, pieces = spell(pattern), [spell(name) for name in how.names]
        rule = f"transform '{pattern}' ({'join' if how.joins else 'split'})"
        if any(piece.count("*") != whole.count("*") for piece in pieces):
            faults.append(Fault(Kind.OPTION, f"{rule}: each name needs as many * as the pattern has"))
            continue
        lead = pieces[0] if how.joins else whole
        expression = re.compile("(.*)".join(map(re.escape, lead.split("*"))))
        matches = [match for name in values if (match := expression.fullmatch(name))]
        if not matches:
            remedy = f"After renaming, the names are like {some(values, 3)}."
            idle.append(Fault(Kind.OPTION, f"{rule} finds no '{lead}'", remedy))
        for match in matches:
            try:
                _apply(values, how, *(_filled(template, match.groups()) for template in (whole, *pieces)))
            except SessInitError as error:
                faults.append(Fault(Kind.OPTION, f"{rule} on {match[0]}: {error}"))
    return idle, faults


def _apply(values: Named, how: Regroup, whole: str, *pieces: str) -> None:
    if how.joins:
        absent = [piece for piece in pieces if len(values.get(piece, ())) != 1]
        require(not absent, f"there is no single {some(absent)}")
        made = {whole: join_values([values.pop(piece)[0] for piece in pieces], how.axis)}
    else:
        made = dict(zip(pieces, split_value(values.pop(whole)[0], len(pieces), how.axis, how.sizes), strict=True))
    for name, value in made.items():
        values.setdefault(name, []).append(value)


def _filled(template: str, captured: tuple[str, ...]) -> str:
    return "".join(literal + text for literal, text in zip(template.split("*"), (*captured, ""), strict=True))
