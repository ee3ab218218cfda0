"""The report that every load returns."""

import sys
from collections.abc import Callable
from typing import TextIO

from sessinit.mappings.mapping import WeightMapping
from sessinit.report import render
from sessinit.report.outcome import Outcome


class Report(Outcome):
    """What a load did, or would do. docs/api.md lists the fields.

    >>> report = SmartInit({"fc/bias": [1.0, 2.0], "spare": [3.0]}).init(model)
    >>> list(report.loaded), report.missing, report.unused
    (['fc/bias'], ['fc/kernel'], ['spare'])
    """

    _make_mapping: Callable[[], WeightMapping] = staticmethod(WeightMapping)

    @property
    def mapping(self) -> WeightMapping:
        """The pairs and conversions, for `SmartInit(mapping=)` and `export`. `.save(path)` writes them as JSON."""
        return self._make_mapping()

    def __getstate__(self) -> dict[str, object]:
        # The way to the mapping leads through the live model and the user's functions, which a copy should not hold.
        return {**vars(self), "_make_mapping": self.mapping.as_data().itself}

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)

    def show(self, file: TextIO | None = None) -> None:
        """Print the report, in colour on a terminal."""
        stream = file or sys.stdout
        print(render.as_text(self, render.wants_colour(stream)), file=stream)
