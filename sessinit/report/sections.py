"""The one layout of an outcome that the log, the terminal and a notebook all render."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sessinit.core.errors import some
from sessinit.core.text import counted
from sessinit.report.folding import fold
from sessinit.report.outcome import Outcome


@dataclass
class Section:
    title: str
    level: int
    rows: list[tuple[str, str]] = field(default_factory=list)  # a name, and a remark on it

    def folded(self) -> list[str]:
        by_remark: dict[str, list[str]] = {}
        for name, remark in self.rows:
            by_remark.setdefault(remark, []).append(name)
        lines = [
            name + (f"  ({count:,})" if count > 1 else "") + (f": {remark}" if remark else "")
            for remark, names in by_remark.items()
            for name, count in fold(names, max(2, 8 // len(by_remark)))
        ]
        return _first(lines, 10)


def _first(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"... and {len(lines) - most + 1:,} more"]


def headline(outcome: Outcome) -> str:
    share = math.floor(1000 * outcome.parameters_loaded / outcome.parameters) / 10 if outcome.parameters else 0
    verb = "Loaded" if outcome.applied else "Would load" if outcome.ok else "Nothing loaded; matched"
    origin = some(dict.fromkeys(source.path for source in outcome.sources), 3) or "no source"
    count = f"{len(outcome.loaded):,} of {counted(outcome.variables, 'variable')}"
    return f"{verb} {count} ({share:g}% of the parameters) from {origin}"


def fold_faults(faults: Iterable[str]) -> list[str]:
    """Faults of the form "name: cause" that differ only in numbers become one."""
    groups: dict[str, list[str]] = {}
    faults = list(faults)
    for fault in faults:
        cause = re.sub(r"\(from '[^']*'", "", fault.partition(": ")[2]) if len(faults) > 20 else fault
        groups.setdefault(cause or fault, []).append(fault)
    lines = []
    for group in groups.values():
        others = ", ".join(name for name, _ in fold((fault.partition(": ")[0] for fault in group[1:]), 4))
        lines.append(group[0] + (f" Likewise {len(group) - 1:,} more: {others}." if others else ""))
    return lines


def sections(outcome: Outcome) -> Iterator[Section]:
    def weights(names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in outcome.training_state]

    for source in outcome.sources:
        origin = f"{source.path}: " if len(outcome.sources) > 1 else ""
        yield Section(
            f"{origin}{source.format}, {counted(source.variables, 'variable')} by {source.scheme}",
            logging.INFO,
        )
    for fault in fold_faults(outcome.faults):
        yield Section(f"Error: {fault}", logging.ERROR)
    converted = [(name, ", ".join(item.steps)) for name, item in outcome.loaded.items() if item.steps]
    missing = [(name, outcome.causes.get(name, "")) for name in weights(outcome.missing)]
    for title, level, rows in (
        ("Missing, in the model but not in the source", logging.WARNING, missing),
        (
            "Unused, in the source but not in the model",
            logging.WARNING,
            [(n, "") for n in weights(outcome.unused)],
        ),
        ("Skipped", logging.INFO, [(name, outcome.skipped[name]) for name in weights(outcome.skipped)]),
        ("Converted", logging.INFO, converted),
    ):
        if rows:
            yield Section(f"{title} ({len(rows):,})", level, rows)
    kinds = {"missing": outcome.missing, "unused": outcome.unused, "left alone": outcome.skipped}
    state = {kind: count for kind, names in kinds.items() if (count := len(names) - len(weights(names)))}
    if state:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in state.items())
        yield Section(f"Training state: {counts}", logging.WARNING if "missing" in state else logging.INFO)
    yield from (Section(f"Warning: {warning}", logging.WARNING) for warning in _first(outcome.warnings, 12))
    yield from (Section(f"Note: {note}", logging.INFO) for note in outcome.notes)
    yield from (Section(f"Hint: {hint}", logging.WARNING if missing else logging.INFO) for hint in outcome.hints)
