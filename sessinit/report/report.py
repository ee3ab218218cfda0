"""The report that every load returns."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from sessinit.core.errors import SessInitError
from sessinit.mappings.mapping import WeightMapping
from sessinit.report import render
from sessinit.report.outcome import Outcome

if TYPE_CHECKING:
    from sessinit.backends.freezing import Freezer


class Report(Outcome):
    """What a load did, or would do. docs/api.md lists the fields.

    >>> report = SmartInit({"fc/bias": [1.0, 2.0], "spare": [3.0]}).init(model)
    >>> list(report.loaded), report.missing, report.unused
    (['fc/bias'], ['fc/kernel'], ['spare'])
    """

    _make_mapping: Callable[[], WeightMapping] = staticmethod(WeightMapping)

    _freezer: "Freezer | None" = None

    def freeze(self) -> None:
        """Set `trainable = False` on each Keras layer whose weights were all loaded, so that batch norm stops too."""
        self._require_freezer().freeze()

    def unfreeze(self) -> None:
        """Put back the flags that `freeze` changed. Compile the model again if it has trained since."""
        self._require_freezer().unfreeze()

    def _require_freezer(self) -> "Freezer":
        if not self.applied or self._freezer is None:
            raise SessInitError("This report is of no load into a live model, so it has no layers to freeze.")
        return self._freezer

    @property
    def mapping(self) -> WeightMapping:
        """The pairs and conversions, for `SmartInit(mapping=)` and `export`. `.save(path)` writes them as JSON."""
        return self._make_mapping()

    def __getstate__(self) -> dict[str, object]:
        # The way to the mapping leads through the live model and the user's functions, which a copy should not hold.
        return {**vars(self), "_make_mapping": self.mapping.as_data().itself, "_freezer": None}

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)

    def show(self, file: TextIO | None = None) -> None:
        """Print the report, in colour on a terminal."""
        stream = file or sys.stdout
        print(render.as_text(self, render.wants_colour(stream)), file=stream)
