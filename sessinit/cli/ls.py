"""sessinit ls"""

import argparse
import math
from collections import Counter
from typing import Any

from sessinit.cli.output import FINDING, Output, size_text, statistics, table
from sessinit.core.text import counted, natural_key
from sessinit.matching.patterns import Patterns
from sessinit.report.render import BOLD
from sessinit.sources.locate import locate
from sessinit.sources.tensors import refusals_saying


def run(arguments: argparse.Namespace) -> Output:
    with locate(arguments.path).open() as source, refusals_saying("Leave out --stats, or give a PATTERN for others."):
        entries = sorted(source.entries.values(), key=lambda entry: natural_key(entry.label))
        if pattern := arguments.pattern:
            patterns = Patterns([pattern])
            entries = [e for e in entries if patterns.matching([e.label, e.name]) or pattern in e.label]
        rows: list[dict[str, Any]] = [
            {"name": e.label, "key": e.name, "shape": list(e.shape), "dtype": e.dtype, "role": e.role} for e in entries
        ]
        if arguments.stats:
            for row in rows:
                row.update(statistics(source.read(row["key"])))
    by_role: Counter[str] = Counter()
    for entry in entries:
        by_role[entry.role] += math.prod(entry.shape)
    totals = {
        "entries": len(entries),
        "values": by_role.total(),
        "bytes": sum(entry.nbytes for entry in entries),
    }
    result = Output({"path": source.path, "format": source.format, "entries": rows, "totals": totals})
    result.say(f"{source.path}: {source.format}", BOLD)
    columns = ["name", "shape", "dtype", "role", *["min", "max", "mean", "nan", "inf"] * arguments.stats]
    cells = [[_cell(row[column]) for column in columns] for row in rows]
    header, *lines = table([columns, *(_as_tree(cells) if arguments.tree else cells)])
    result.lines += [(header, BOLD), *((line, "") for line in lines)]
    shares = ", ".join(f"{count:,} {role}" for role, count in by_role.most_common())
    size = size_text(totals["bytes"])
    result.say(
        f"{counted(len(entries), 'entry')}, {size}, {counted(totals['values'], 'value')}"
        + f" ({shares})" * (len(by_role) > 1),
        BOLD,
    )
    result.say_remarks(source.notes, source.warnings)
    if pattern and not entries:
        result.status = FINDING
    return result


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return str(tuple(value))
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _as_tree(rows: list[list[str]]) -> list[list[str]]:
    lines = []
    above: list[str] = []
    split = [(row[0].replace(".", "/").split("/"), row[1:]) for row in rows]
    for (*scopes, leaf), rest in sorted(split, key=lambda item: [natural_key(part) for part in item[0]]):
        for depth, scope in enumerate(scopes):
            if above[: depth + 1] != scopes[: depth + 1]:
                lines.append(["  " * depth + scope + "/", *[""] * len(rest)])
        lines.append(["  " * len(scopes) + leaf, *rest])
        above = scopes
    return lines
