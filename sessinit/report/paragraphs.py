"""An outcome as a headline and paragraphs, which the log, the terminal and a notebook all render."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sessinit.core.errors import some
from sessinit.core.text import counted
from sessinit.report.name_lists import fold, folded
from sessinit.report.outcome import Outcome, Problem

_REASONS = {"stated": "a stated rule", "name": "name", "place": "place", "order": "order", "run": "a run"}
_FAULT_LINES = 4
_FAULT_LENGTH = 1000


@dataclass
class Paragraph:
    title: str
    level: int = logging.INFO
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
    by_kind: dict[tuple[str, str], dict[str, list[Problem]]] = {}
    for problem in {str(problem): problem for problem in problems}.values():
        gist = problem.cause if problem.variable else str(problem)
        by_kind.setdefault((problem.source, problem.kind), {}).setdefault(gist, []).append(problem)
    lines = []
    for by_gist in by_kind.values():
        groups = list(by_gist.values())
        shown = groups[: max(1, _FAULT_LINES // len(by_kind))]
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


def paragraphs(outcome: Outcome) -> Iterator[Paragraph]:
    for source in outcome.sources:
        origin = f"{source.path}: " if len(outcome.sources) > 1 else ""
        yield Paragraph(f"{origin}{source.format}, {counted(source.variables, 'variable')} by {source.scheme}")
    for fault in fold_faults(outcome.problems):
        yield Paragraph(f"Error: {fault}", logging.ERROR)
    if reasons := Counter(item.reason for item in outcome.loaded.values()):
        yield Paragraph("Paired by " + ", ".join(f"{_REASONS[why]} ({n:,})" for why, n in reasons.items()))
    yield from _lists_of_names(outcome)
    for warning in _first(outcome.warnings, 12):
        yield Paragraph(f"Warning: {warning}", logging.WARNING)
    for note in outcome.notes:
        yield Paragraph(f"Note: {note}")
    level = logging.INFO if outcome.training_state.issuperset(outcome.missing) else logging.WARNING
    for hint in outcome.hints:
        yield Paragraph(f"Hint: {hint}", level, is_hint=True)
    if outcome.sides:
        yield Paragraph(outcome.sides[0].rstrip("."), rows=[(row, "") for row in outcome.sides[1:]])


def _lists_of_names(outcome: Outcome) -> Iterator[Paragraph]:
    """The weights that are missing, unused, skipped or converted, and then one line for each kind of training state."""
    converted = [(name, ", ".join(item.steps)) for name, item in outcome.loaded.items() if item.steps]
    others = [*outcome.missing, *outcome.unused, *outcome.skipped]
    if not converted and not others:
        return
    everything = [outcome.shown.get(name, name) for name in (*outcome.loaded, *others)]

    def weights(names: Iterable[str], remarks: Mapping[str, str]) -> list[tuple[str, str]]:
        return [(name, remarks.get(name, "")) for name in names if name not in outcome.training_state]

    for title, level, rows in (
        ("Missing, in the model but not in the source", logging.WARNING, weights(outcome.missing, outcome.causes)),
        ("Unused, in the source but not in the model", logging.WARNING, weights(outcome.unused, {})),
        ("Skipped", logging.INFO, weights(outcome.skipped, outcome.skipped)),
        ("Converted", logging.INFO, converted),
    ):
        if rows:
            shown = [(outcome.shown.get(name, name), text) for name, text in rows]
            yield Paragraph(f"{title} ({len(rows):,})", level, shown, among=everything)
    for kind, listed in (("missing", outcome.missing), ("unused", outcome.unused), ("left alone", outcome.skipped)):
        if state := [name for name in listed if name in outcome.training_state]:
            level = logging.WARNING if kind == "missing" else logging.INFO
            yield Paragraph(f"Training state, {len(state):,} {kind}: {folded(state, 8, everything)}", level)
