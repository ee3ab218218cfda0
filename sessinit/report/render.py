"""An outcome as text, log records and HTML. Every name passes through `printable` or `escape` here."""

import contextlib
import html
import logging
import os
import sys
from typing import TextIO

from sessinit.core.text import printable
from sessinit.core.warnings import WarningText
from sessinit.report.outcome import Outcome
from sessinit.report.paragraphs import Paragraph, fold_faults, headline, paragraphs

logger = logging.getLogger("sessinit")

BOLD, RED, GREEN, YELLOW, CYAN = "1", "31", "32", "33", "36"
_HTML_ROWS = 1000


def wants_colour(stream: TextIO) -> bool:
    is_terminal = hasattr(stream, "isatty") and stream.isatty()
    return bool(is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb")


def paint(text: str, code: str, colour: bool) -> str:
    return f"\x1b[{code}m{printable(text)}\x1b[0m" if colour and code else printable(text)


def _colour_of(paragraph: Paragraph) -> str:
    return CYAN if paragraph.is_hint else {logging.ERROR: RED, logging.WARNING: YELLOW}.get(paragraph.level, "")


def as_text(outcome: Outcome, colour: bool = False) -> str:
    lines = [paint(headline(outcome), f"{BOLD};{GREEN if outcome.ok else RED}", colour)]
    for paragraph in paragraphs(outcome):
        lines.append("  " + paint(paragraph.title + ":" * bool(paragraph.rows), _colour_of(paragraph), colour))
        lines += ["    " + printable(line) for line in paragraph.folded()]
    return "\n".join(lines)


def as_error(outcome: Outcome) -> str:
    origin = ", ".join(dict.fromkeys(source.path for source in outcome.sources))
    lines = [f"Nothing was loaded{origin and ' from ' + origin}; the model is unchanged."]
    lines += [f"  - {fault}" for fault in fold_faults(outcome.problems)]
    lines += [f"  Hint: {hint}" for hint in outcome.hints]
    if outcome.sides:  # a reader's notes may say why the names do not meet
        lines += [f"  Note: {note}" for note in outcome.notes]
    lines += [f"  {line}" for line in outcome.sides]
    if outcome.comparison:
        lines += [f"  {line}" for line in outcome.comparison.table()]
    return "\n".join(map(printable, lines))


def _loggers(in_session: bool) -> list[logging.Logger]:
    # A tensorpack run keeps only its own logger's records. Without a handler, ours would print them a second time.
    if in_session and "tensorpack.utils.logger" in sys.modules:
        return [logging.getLogger("tensorpack"), *[logger] * logger.hasHandlers()]
    return [logger]


def log(outcome: Outcome, in_session: bool = False) -> None:
    for each in _loggers(in_session):
        _emit(each, logging.INFO, headline(outcome))
        for paragraph in paragraphs(outcome):
            if each.isEnabledFor(paragraph.level):
                rows = ": " + "; ".join(paragraph.folded()) if paragraph.rows else ""
                _emit(each, paragraph.level, paragraph.title + rows)


def warn(warning: WarningText, in_session: bool = False) -> None:
    """Log a warning that is no part of a report's log."""
    for each in _loggers(in_session):
        _emit(each, logging.WARNING, warning)


def _emit(to: logging.Logger, level: int, text: str) -> None:
    with contextlib.suppress(ValueError):  # which logging lets through when stderr is closed
        to.log(level, "%s", printable(text))


def as_html(outcome: Outcome) -> str:
    def escape(text: str) -> str:
        return html.escape(printable(text))

    def block(paragraph: Paragraph, opened: bool) -> str:
        tint = {RED: "#d32f2f", YELLOW: "#b26a00", CYAN: "#0288d1"}.get(_colour_of(paragraph), "inherit")
        title = f'<span style="color:{tint}">{escape(paragraph.title)}</span>'
        if not paragraph.rows:
            return f"<div>{title}</div>"
        cell = '<td style="text-align:left;padding:0 1em;font-family:monospace">{}</td>'
        rows = paragraph.rows[:_HTML_ROWS] + [("...", "see to_dict()")] * (len(paragraph.rows) > _HTML_ROWS)
        table = "".join("<tr>" + "".join(cell.format(escape(text)) for text in row) + "</tr>" for row in rows)
        return f"<details{' open' * opened}><summary>{title}</summary><table>{table}</table></details>"

    loaded = [
        (outcome.shown.get(name, name), f"from {item.entry} in {item.source}, by {item.reason}")
        for name, item in outcome.loaded.items()
    ]
    parts = [f"<div><b>{escape(headline(outcome))}</b></div>"]
    parts += [block(s, s.level >= logging.WARNING and len(s.rows) <= 8) for s in paragraphs(outcome)]
    if loaded:
        title = f"{'Loaded' if outcome.applied else 'Matched'} ({len(loaded):,})"
        parts.append(block(Paragraph(title, rows=loaded), False))
    # The classes keep MathJax away from names with dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.6">{"".join(parts)}</div>'
