"""The one layout of an outcome that the log, the terminal and a notebook all render."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sessinit.core.errors import some
from sessinit.core.text import counted
from sessinit.report.folding import fold, folded
from sessinit.report.outcome import Outcome, Problem

_REASONS = {"stated": "a stated rule", "name": "name", "place": "place", "order": "order", "run": "a run"}
_FAULT_LINES = 4
_FAULT_LENGTH = 1000


@dataclass
class Section:
    title: str
    level: int
    rows: list[tuple[str, str]] = field(default_factory=list)  # a name, and a remark on it
    is_hint: bool = False
    among: Collection[str] = ()  # all the names that a pattern could cover

    def folded(self) -> list[str]:
        by_remark: dict[str, list[str]] = {}
        for name, remark in self.rows:
            by_remark.setdefault(remark, []).append(name)
        lines = [
            name + (f"  ({count:,})" if count > 1 else "") + (f": {remark}" if remark else "")
            for remark, names in by_remark.items()
            for name, count in fold(names, max(2, 8 // len(by_remark)), self.among)
        ]
        return _first(lines, 10)


def _first(lines: Sequence[str], most: int) -> list[str]:
    return list(lines) if len(lines) <= most else [*lines[: most - 1], f"... and {len(lines) - most + 1:,} more"]


def headline(outcome: Outcome) -> str:
    share = math.floor(1000 * outcome.parameters_loaded / outcome.parameters) / 10 if outcome.parameters else 0
    verb = "Loaded" if outcome.applied else "Would load" if outcome.ok else "Nothing loaded; matched"
    origin = some(dict.fromkeys(source.path for source in outcome.sources), 3) or "no source"
    count = f"{len(outcome.loaded):,} of {counted(outcome.variables, 'variable')}"
    return f"{verb} {count} ({share:g}% of the parameters) from {origin}"


def fold_faults(problems: Iterable[Problem]) -> list[str]:
    """One line for all faults that differ only in their variable, and only a few lines for each kind."""
    by_sort: dict[tuple[str, str], dict[str, list[Problem]]] = {}
    for problem in {str(problem): problem for problem in problems}.values():
        gist = problem.cause if problem.variable else str(problem)
        by_sort.setdefault((problem.source, problem.kind), {}).setdefault(gist, []).append(problem)
    lines = []
    for by_gist in by_sort.values():
        groups = list(by_gist.values())
        shown = groups[: max(1, _FAULT_LINES // len(by_sort))]
        lines += [_cut(str(group[0])) + _others("Likewise", group[1:]) for group in shown]
        lines[-1] += _others("Of the same kind are", [fault for group in groups[len(shown) :] for fault in group])
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _FAULT_LENGTH else f"{text[: _FAULT_LENGTH - 300]} ... {text[-290:]}"


def _others(lead: str, faults: list[Problem]) -> str:
    if not faults:
        return ""
    names = folded([fault.variable for fault in faults if fault.variable], 3)
    return f" {lead} {len(faults):,} more{': ' + names if names else ''}."


def sections(outcome: Outcome) -> Iterator[Section]:
    def weights(names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in outcome.training_state]

    for source in outcome.sources:
        origin = f"{source.path}: " if len(outcome.sources) > 1 else ""
        yield Section(
            f"{origin}{source.format}, {counted(source.variables, 'variable')} by {source.scheme}",
            logging.INFO,
        )
    for fault in fold_faults(outcome.problems):
        yield Section(f"Error: {fault}", logging.ERROR)
    if reasons := Counter(item.reason for item in outcome.loaded.values()):
        yield Section("Paired by " + ", ".join(f"{_REASONS[why]} ({n:,})" for why, n in reasons.items()), logging.INFO)
    names = (*outcome.loaded, *outcome.missing, *outcome.unused, *outcome.skipped)
    everything = [outcome.shown.get(name, name) for name in names]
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
            shown = [(outcome.shown.get(name, name), text) for name, text in rows]
            yield Section(f"{title} ({len(rows):,})", level, shown, among=everything)
    for kind, listed in (("missing", outcome.missing), ("unused", outcome.unused), ("left alone", outcome.skipped)):
        if state := [name for name in listed if name in outcome.training_state]:
            level = logging.WARNING if kind == "missing" else logging.INFO
            yield Section(f"Training state, {len(state):,} {kind}: {folded(state, 8, everything)}", level)
    yield from (Section(f"Warning: {warning}", logging.WARNING) for warning in _first(outcome.warnings, 12))
    yield from (Section(f"Note: {note}", logging.INFO) for note in outcome.notes)
    level = logging.WARNING if missing else logging.INFO
    yield from (Section(f"Hint: {hint}", level, is_hint=True) for hint in outcome.hints)
    if outcome.sides:
        yield Section(outcome.sides[0].rstrip("."), logging.INFO, [(row, "") for row in outcome.sides[1:]])
