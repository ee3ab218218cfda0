"""The report that every load returns."""

import sys
from typing import TextIO

from sessinit.report import render
from sessinit.report.outcome import Outcome


class Report(Outcome):
    """What a load did, or would do.

    loaded: {variable: (source, entry, steps)}. missing: in the model, not in the source.
    unused: in the source, not in the model. skipped: {name: reason}.
    """

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)

    def show(self, file: TextIO | None = None) -> None:
        """Print the report, in colour on a terminal."""
        stream = file or sys.stdout
        print(render.as_text(self, render.wants_colour(stream)), file=stream)
