"""sessinit diff"""

import argparse
import math
from typing import Any

import numpy as np

from sessinit.cli.output import FINDING, Output, number_chunks, table
from sessinit.cli.selection import Ignored, select
from sessinit.core.text import natural_key
from sessinit.report.render import BOLD, GREEN, YELLOW
from sessinit.sources.locate import locate
from sessinit.sources.tensors import Refusal


def run(arguments: argparse.Namespace) -> Output:
    ignore = Ignored(arguments.ignore)
    shapes: list[dict[str, Any]] = []
    types: list[dict[str, Any]] = []
    values: list[dict[str, Any]] = []
    unread: list[dict[str, Any]] = []
    with locate(arguments.a).open() as first, locate(arguments.b).open() as second:
        a, b = select(first, arguments, True, ignore), select(second, arguments, False, ignore)
        ignore.require_all_hit()
        common = sorted(a.keys() & b.keys(), key=natural_key)
        for name in common:
            if a[name].shape != b[name].shape:
                shapes.append({"name": name, "a": list(a[name].shape), "b": list(b[name].shape)})
                continue
            if a[name].dtype != b[name].dtype:
                types.append({"name": name, "a": a[name].dtype, "b": b[name].dtype})
            try:
                if change := _compare(first.read(a[name].name), second.read(b[name].name)):
                    values.append({"name": name, **change})
            except Refusal as refusal:
                unread.append({"name": name, "cause": refusal.fact})
    only_a, only_b = (sorted(names, key=natural_key) for names in (a.keys() - b.keys(), b.keys() - a.keys()))
    equal = len(common) - len({item["name"] for item in (*shapes, *types, *values, *unread)})
    found = {"only_in_a": only_a, "only_in_b": only_b, "shapes": shapes, "dtypes": types, "values": values}
    found["not_compared"] = unread
    result = Output({"a": first.path, "b": second.path, **found, "equal": equal}, status=FINDING * any(found.values()))
    for title, rows in (
        (f"Only in {first.path}", [[name] for name in only_a]),
        (f"Only in {second.path}", [[name] for name in only_b]),
        ("Changed shape", [[item["name"], f"{tuple(item['a'])} -> {tuple(item['b'])}"] for item in shapes]),
        ("Changed dtype", [[item["name"], f"{item['a']} -> {item['b']}"] for item in types]),
        ("Changed values", [_value_row(item) for item in values]),
        ("Not compared; --ignore leaves them out", [[item["name"], item["cause"]] for item in unread]),
    ):
        if rows:
            result.say(f"{title} ({len(rows):,}):", f"{BOLD};{YELLOW}")
            result.lines += [("  " + line, "") for line in table(rows)]
    result.say(f"{equal:,} equal" if result.status else f"No difference in {equal:,} entries", GREEN)
    result.say_remarks(first.notes + second.notes, first.warnings + second.warnings)
    return result


def _value_row(item: dict[str, Any]) -> list[str]:
    largest = item["largest_difference"]
    size = "not by a finite amount" if largest is None else f"largest difference {largest:.4g}"
    return [item["name"], size, f"{item['changed']:,} of {item['size']:,} values"]


def _compare(a: np.ndarray, b: np.ndarray) -> dict[str, Any] | None:
    changed, largest = 0, 0.0
    if a.dtype.hasobject or b.dtype.hasobject:
        changed, largest = int((a.astype(object) != b.astype(object)).sum()), math.inf
    elif a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 would round large counters
        differs = a != b
        changed = int(differs.sum())
        if changed:
            x, y = a[differs], b[differs]
            largest = float((np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)).max())
    else:
        for x, y in zip(number_chunks(a), number_chunks(b), strict=True):
            differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
            if differs.any():
                changed += int(differs.sum())
                with np.errstate(all="ignore"):
                    gap = float(np.abs(x[differs] - y[differs]).max())
                largest = max(largest, math.inf if math.isnan(gap) else gap)
    if not changed:
        return None
    return {
        "changed": changed,
        "size": a.size,
        "largest_difference": largest if math.isfinite(largest) else None,
    }
